//! Runs the requests that have a `sequence_id`, as steps of the engine's sequences.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use tokio::task::coop::unconstrained;

use super::api_error::{ApiError, Result, api_error, require};
use super::outputs::{check_outputs, select_outputs};
use super::repository::{Repository, ServedModel};
use super::request::{InferenceRequest, InferenceResult, OutputRequest, SequenceId, SequenceStep};
use crate::error::error;
use crate::{Outputs, Pending, Sequence};

/// The open sequences. One leaves the table as it ends, so the engine's limit on sequences bounds this too.
#[derive(Clone, Default)]
pub struct SequenceTable(Arc<Mutex<HashMap<SequenceKey, Arc<Slot>>>>);

/// The model's name, the version as the client names it, and the id.
type SequenceKey = (String, String, SequenceId);
/// The lock is fair, so steps keep their order even if the first must wait for its model to load.
type Slot = tokio::sync::Mutex<Option<Arc<Sequence>>>;

/// Keeps a slot in the table while a request uses it.
struct SlotGuard<'a> {
    table: &'a SequenceTable,
    key: &'a SequenceKey,
    slot: Option<Arc<Slot>>,
}

impl SequenceTable {
    /// Returns the result with the model that gave it. Dropping the future ends the sequence.
    pub async fn infer(
        &self,
        repository: &Repository,
        [name, version]: [&str; 2],
        step: SequenceStep,
        request: InferenceRequest,
    ) -> Result<(InferenceResult, ServedModel)> {
        let arrived = Instant::now();
        let key = (name.to_owned(), version.to_owned(), step.id.clone());
        let guard =
            SlotGuard { table: self, key: &key, slot: Some(self.0.lock().entry(key.clone()).or_default().clone()) };
        let mut slot = unconstrained(guard.slot.as_ref().ok_or_else(|| not_open(&key))?.lock()).await;
        if step.starts {
            *slot = None;
            let served = repository.model_for_inference(name, version, request.deadline(arrived)).await?;
            *slot = Some(self.open(&served, &key)?);
        }
        let sequence = if step.ends { slot.take() } else { slot.clone() }.ok_or_else(|| not_open(&key))?;
        let served = repository.served(sequence.model().clone());
        let started = start_step(&served, &sequence, &step, &request, arrived);
        drop(slot);
        // The model's queue does not bound the steps that wait in sequences, so the request keeps its permit.
        let InferenceRequest { inputs, outputs, permit: _permit, .. } = request;
        drop(inputs);

        let answer = match started {
            Ok(pending) => pending.await.map_err(ApiError::from),
            Err(error) => Err(error).inspect_err(|_| served.model.metrics().record_rejection()),
        };
        // Otherwise the next step would begin the sequence, and neither the client nor the model would know.
        if step.starts && answer.is_err() {
            sequence.end(error!(SequenceLost, "the sequence's first step has failed"));
        }
        let tensors = answer?;
        let outputs = select_outputs(&served, &tensors, outputs)?;
        Ok((InferenceResult { model_version: tensors.version(), outputs }, served))
    }

    fn open(&self, served: &ServedModel, key: &SequenceKey) -> Result<Arc<Sequence>> {
        let has_only_controls = served.config.sequences.as_ref().is_some_and(|inputs| inputs.states.is_empty());
        let sequence =
            if has_only_controls { served.model.open_sequence_with([]) } else { served.model.open_sequence() }?;
        let table = Arc::downgrade(&self.0);
        let key = key.clone();
        sequence.set_on_end(Box::new(move || {
            if let Some(table) = table.upgrade() {
                Self(table).remove_if_unused(&key);
            }
        }));
        Ok(Arc::new(sequence))
    }

    /// Removes a slot that no request uses, unless it has an open sequence.
    fn remove_if_unused(&self, key: &SequenceKey) {
        let mut slots = self.0.lock();
        let is_unused = |slot: &Arc<Slot>| {
            Arc::strong_count(slot) == 1
                && slot.try_lock().is_ok_and(|it| it.as_deref().is_none_or(Sequence::has_ended))
        };
        let removed = if slots.get(key).is_some_and(is_unused) { slots.remove(key) } else { None };
        drop(slots);
        drop(removed);
    }
}

impl Drop for SlotGuard<'_> {
    fn drop(&mut self) {
        self.slot = None;
        self.table.remove_if_unused(self.key);
    }
}

fn start_step(
    served: &ServedModel,
    sequence: &Sequence,
    step: &SequenceStep,
    request: &InferenceRequest,
    arrived: Instant,
) -> Result<Pending<Outputs>> {
    require!(request.bytes.is_empty(), Invalid, "a step of a sequence takes no BYTES input");
    check_outputs(served, &request.outputs)?;
    for OutputRequest { name, .. } in &request.outputs {
        require!(sequence.returns(name), Invalid, "output {name:?} is a state, and stays in the sequence");
    }
    let mut inputs = served.config.shapes.inputs_for_model(&request.inputs)?;
    for control in served.config.sequences.iter().flat_map(|sequences| &sequences.controls) {
        inputs.push((&control.name, control.value(step, served.model.inputs())?));
    }
    Ok(served.request(request.priority, request.timeout, request.grpc_timeout, arrived).step(sequence, inputs))
}

fn not_open((name, _, id): &SequenceKey) -> ApiError {
    api_error!(
        Invalid,
        "model {name:?} has no open sequence {id}: it has ended, been idle for too long, or is on another server. \
         Set \"sequence_start\" to begin one"
    )
}
