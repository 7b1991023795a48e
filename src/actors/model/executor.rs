//! The state of a model actor's batches: the one that runs, the one that is staged behind it, and how long they take.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::context::ModelActorContext;
use super::loaded_model::LoadedModel;
use crate::backend::{BatchedInput, IoSlot, RunControl, RunDriver, Staged, Submitted};
use crate::options::Priority;
use crate::process::{Awaiting, Spin};
use crate::registry::ModelInfo;
use crate::scheduler::{Batch, BatchLayout, BatchTimes, GatePermit, LatencyModel, RequestRows};
use crate::telemetry::Trace;

pub struct BatchExecutor {
    pub model: LoadedModel,
    /// The batch that follows the one being answered. It may be on the device already.
    pub prefetched: Option<(ActiveBatch, BatchState)>,
    /// The I/O slot of the latest batch.
    pub io_slot: IoSlot,
    pub latency: LatencyModel,
    /// `None` if the latest batch was not worth a spin-wait.
    pub last_answer: Option<LastAnswer>,
    pub info: Arc<ModelInfo>,
    pub context: Rc<ModelActorContext>,
}

/// Where a new batch stands to the model's running one, whose I/O slot it does not take.
#[derive(Clone, Copy)]
pub enum BatchPlace {
    /// No batch is running.
    Alone,
    /// The batch in this slot is on a GPU, and is expected to finish at this time.
    Behind(IoSlot, Instant),
    /// The batch in this slot is on the CPU, and pauses for any above its priority.
    Ahead(IoSlot, Priority),
}

/// A batch, from its forming to its answers.
pub struct ActiveBatch {
    pub batch: Batch,
    pub io_slot: IoSlot,
    pub permit: Option<GatePermit>,
    pub control: Arc<RunControl>,
    /// The number of time slices that the run is cut into.
    pub slices: usize,
    pub expected: BatchTimes,
    pub spent: BatchTimes,
    pub formed: Instant,
    /// The first request's span for this run.
    pub span: Option<Trace>,
}

/// How far a batch has come on its way to the device.
pub enum BatchState {
    Formed(Vec<BatchedInput>),
    Staged(Staged),
    Submitted(Submitted),
}

/// Whether the next batch may be formed and staged while this one runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Prefetch {
    Allowed,
    Forbidden,
}

#[derive(Clone, Copy)]
pub struct LastAnswer {
    pub time: Instant,
    /// The request came so soon after the answer before it that the next one is likely to come as soon.
    pub was_back_to_back: bool,
}

impl BatchExecutor {
    pub fn new(model: LoadedModel, info: Arc<ModelInfo>, context: Rc<ModelActorContext>) -> Self {
        let latency = LatencyModel::default();
        Self { model, prefetched: None, io_slot: IoSlot::default(), latency, last_answer: None, info, context }
    }

    pub fn has_prefetched(&self) -> bool {
        self.prefetched.is_some()
    }

    /// Answers the prefetched batch, or else a new one from the queue. Another batch may be prefetched meanwhile.
    pub fn run_next_batch(&mut self) {
        if let Some((batch, state)) = self.prefetched.take().or_else(|| self.form_batch_at_gate(BatchPlace::Alone)) {
            self.run_batch(batch, state, Prefetch::Allowed);
        }
    }

    /// Answers the prefetched batch, if there is one, and leaves none under way.
    pub fn finish_prefetched_batch(&mut self) {
        if let Some((batch, state)) = self.prefetched.take() {
            self.run_batch(batch, state, Prefetch::Forbidden);
        }
    }

    pub fn run_batch(&mut self, mut batch: ActiveBatch, state: BatchState, prefetch: Prefetch) {
        let is_wanted = self.context.handle.takes_requests() && batch.has_unanswered();
        if !is_wanted && !matches!(state, BatchState::Submitted(_)) {
            self.model.abort_run(batch.io_slot);
            return self.requeue(batch.batch.parts);
        }

        let finished = match batch.span.take() {
            Some(span) => span.in_scope(|| self.run_on_device(&mut batch, state, prefetch)),
            None => self.run_on_device(&mut batch, state, prefetch),
        };
        self.io_slot = batch.io_slot;
        if finished.is_err() {
            batch.permit = None;
            self.model.abort_run(batch.io_slot);
        } else if prefetch == Prefetch::Allowed {
            self.prefetch_ahead_of_lower_priority(&batch);
        }
        // The device works on the next batch while this one is read back and answered.
        self.submit_prefetched(batch.permit.take());
        let readback_start = Instant::now();
        let outputs = finished.and_then(|finished| self.model.call(|runner| runner.read_outputs(finished)));
        batch.spent.readback += readback_start.elapsed();
        self.respond(batch, outputs);

        if self.model.is_broken()
            && let Some((next, _)) = self.prefetched.take()
        {
            self.requeue(next.batch.parts);
        }
    }

    /// Spin-waits for a moment if a request is expected. Returns whether the actor should go on doing so rather than
    /// sleep, as a device's latest model does under `keep_clocks_up`.
    pub fn spin_for_request(&self) -> bool {
        let Some(last_answer) = self.last_answer else { return false };
        let context = &self.context;
        let quiet = context.engine.options.keep_clocks_up.filter(|_| context.device_info().is_hardware_gpu());
        let stays_awake = quiet.is_some_and(|quiet| context.lease.activity.is_latest(context.handle.id, quiet));
        if !stays_awake && !last_answer.was_back_to_back {
            return false;
        }
        let spin = Spin::after(if stays_awake { Instant::now() } else { last_answer.time }, Awaiting::NextRequest);
        let has_request = spin.until(|| context.replica().queue.highest_priority().is_some());
        let is_contended = !has_request && !spin.has_expired();
        stays_awake && !is_contended && !self.model.is_broken()
    }

    pub fn batch_layout(&self) -> Option<&BatchLayout> {
        self.info.batch_layout.as_ref().ok()
    }

    pub fn requeue(&self, parts: Vec<RequestRows>) {
        self.context.handle.remove_requests(&parts);
        self.context.replica().queue.requeue(parts);
    }
}

impl ActiveBatch {
    pub fn is_profiled(&self) -> bool {
        self.control.is_profiled
    }

    pub fn has_unanswered(&self) -> bool {
        self.batch.parts.iter().any(|part| !part.request.is_answered())
    }

    pub fn expected_slice_time(&self) -> Duration {
        self.expected.device / self.slices as u32
    }
}
