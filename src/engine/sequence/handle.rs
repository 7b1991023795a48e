//! A sequence's handle: opening a sequence, and sending its steps.

use std::fmt;
use std::sync::{Arc, Weak};

use super::states::{BoundState, StateValues};
use super::steps::{StepQueue, StepRunner};
use crate::engine::model::Model;
use crate::engine::outputs::Outputs;
use crate::engine::pending::Pending;
use crate::engine::request::{NamedInput, Request, borrow_inputs, check_inputs};
use crate::engine::version::Version;
use crate::error::{Result, ensure, error};
use crate::options::State;
use crate::registry::OpenSequence;
use crate::scheduler::{Promise, Refusal};
use crate::tensor::Tensor;

/// A series of requests to one model, which keeps the model's [states](State) from each step for the next.
///
/// Steps run in the order of their calls, on the version and the replica that the sequence began with. A caller need not
/// wait for one step before it sends the next. The sequence ends once this handle and its steps have been dropped.
///
/// ```no_run
/// # use vkserve::{Engine, ModelSpec, State, Tensor};
/// # let engine = Engine::builder().start()?;
/// # let chunks: Vec<Tensor> = Vec::new();
/// let detector = engine.load("voice", ModelSpec::file("silero_vad.onnx")).wait()?;
/// let call = detector.open_sequence_with([State::new("state", "stateN")])?;
/// for chunk in chunks {
///     let outputs = call.infer([("input", chunk), ("sr", Tensor::scalar(16_000_i64))]).wait()?;
///     println!("{:?}", outputs["output"]);
/// }
/// # Ok::<(), vkserve::Error>(())
/// ```
pub struct Sequence(Arc<SequenceCore>);

struct SequenceCore {
    /// Describes the sequence's version.
    model: Model,
    version: u64,
    states: Arc<[BoundState]>,
    steps: Arc<StepQueue>,
}

/// Ends the sequence unless the step's answer has been taken. Its caller could not know whether the step had run.
struct UnansweredStep(Option<Arc<SequenceCore>>);

impl Model {
    /// Opens a sequence with the states of [`ModelSpec::state`](crate::ModelSpec::state). If there are none, an exported
    /// decoder's KV cache is the state: each input `past_key_values.*` is fed from the output `present.*`.
    ///
    /// Fails with `InvalidInput` if the model has no state, and with `Overloaded` at its limit of open sequences.
    pub fn open_sequence(&self) -> Result<Sequence> {
        self.open(&|version| {
            let info = version.info()?;
            let states = match &version.replicas[0].options.sequences.states[..] {
                [] => BoundState::of_kv_cache(info),
                states => BoundState::all(info, states)?,
            };
            let name = self.name();
            ensure!(!states.is_empty(), InvalidInput, "model \"{name}\" has no KV cache, and no `state` option");
            Ok(states)
        })
    }

    /// As [`Self::open_sequence`], with these states and no others.
    pub fn open_sequence_with(&self, states: impl IntoIterator<Item = State>) -> Result<Sequence> {
        let states = Vec::from_iter(states);
        self.open(&|version| BoundState::all(version.info()?, &states))
    }

    fn open(&self, states_of: &dyn Fn(&Version) -> Result<Vec<BoundState>>) -> Result<Sequence> {
        self.core.owner.check()?;
        self.core.check_running()?;
        let control = &self.core.control;
        loop {
            let version = self.route.find(self.named_version)?;
            let states: Arc<[_]> = states_of(&version)?.into();
            let replica = version.with_fewest_sequences();
            let steps = StepQueue::new(replica.clone(), control.deadlines().clone());
            let limit = replica.options.sequences.max_open;
            let lease = match replica.sequences.open(Arc::downgrade(&steps) as Weak<_>, limit, self.name()) {
                Ok(lease) => lease,
                // The version has been replaced since `find`.
                Err(Refusal::Retired) => continue,
                Err(Refusal::Error(error)) => return Err(error),
            };
            let model = self.describing(&version)?;
            let values = StateValues::new(model.info.clone(), states.clone());
            let number = version.number;
            steps.start(StepRunner { version, states: values, charge: control.empty_state_charge(), lease });
            return Ok(Sequence(Arc::new(SequenceCore { model, version: number, states, steps })));
        }
    }
}

impl Sequence {
    /// Starts the next step, with each input that is not a state. A state that is given too replaces the sequence's own.
    /// The answer lacks the outputs that feed states, unless they are [returned](State::returned).
    ///
    /// A step that fails leaves the state as it was, and the steps that were sent behind it fail too. Dropping a step
    /// before its answer has been taken ends the sequence. A sequence that has ended answers `SequenceLost`, or with the
    /// error of its model's unload.
    pub fn infer<N: AsRef<str>>(&self, inputs: impl IntoIterator<Item = (N, Tensor)>) -> Pending<Outputs> {
        self.0.model.request().step(self, inputs)
    }

    /// The [version](crate::ModelSpec::version) of the model that runs every step.
    pub fn version(&self) -> u64 {
        self.0.version
    }

    /// The model, which describes the sequence's version.
    pub fn model(&self) -> &Model {
        &self.0.model
    }
}

#[cfg(feature = "server")]
impl Sequence {
    pub(crate) fn end(&self, reason: crate::Error) {
        self.0.steps.end(reason);
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.0.steps.has_ended()
    }

    /// Has `on_end` called, on any thread, once the sequence has ended.
    pub(crate) fn set_on_end(&self, on_end: Box<dyn FnOnce() + Send>) {
        self.0.steps.set_on_end(on_end);
    }

    /// Says whether a step's answer has this output.
    pub(crate) fn returns(&self, output: &str) -> bool {
        let position = self.0.model.outputs().iter().position(|info| info.name() == output);
        position.is_some_and(|position| self.0.returns(position))
    }
}

impl Request {
    /// As [`Sequence::infer`], with these options. The sequence must be one of this request's model.
    pub fn step<N: AsRef<str>>(
        &self,
        sequence: &Sequence,
        inputs: impl IntoIterator<Item = (N, Tensor)>,
    ) -> Pending<Outputs> {
        self.step_borrowed(&sequence.0, &borrow_inputs(&Vec::from_iter(inputs)))
    }

    fn step_borrowed(&self, sequence: &Arc<SequenceCore>, inputs: &[NamedInput]) -> Pending<Outputs> {
        let model = &sequence.model;
        model.core.call(|_| {
            let is_own = Arc::ptr_eq(&self.model().route, &model.route);
            ensure!(is_own, InvalidInput, "the sequence belongs to model \"{}\"", model.name());
            let is_state = |input| sequence.states.iter().any(|state| state.input == input);
            let (promise, reply) = Promise::with_reply();
            // The limit on sequences bounds the steps in the model's queue, so they wait for room there.
            let request = self.with_fixed_deadline().wait_for_room(true);
            check_inputs(model.inputs(), inputs, &is_state)
                .and_then(|inputs| sequence.steps.push(request, inputs, promise))
                .inspect_err(|error| model.metrics.refuse(error))?;
            let sequence = sequence.clone();
            let mut unanswered = UnansweredStep(Some(sequence.clone()));
            Ok(async move {
                let answer = reply.receive().await;
                unanswered.mark_answered();
                let outputs = Outputs::new(sequence.model.info.clone(), sequence.version, answer?);
                Ok(outputs.retaining(&|output| sequence.returns(output)))
            })
        })
    }
}

impl SequenceCore {
    fn returns(&self, output: usize) -> bool {
        let mut feeds = self.states.iter().filter(|state| state.output == output).peekable();
        feeds.peek().is_none() || feeds.any(|state| state.is_returned)
    }
}

impl Drop for SequenceCore {
    fn drop(&mut self) {
        // Ending takes locks, which may have been held at a fork.
        if self.model.core.owner.is_forked() {
            return std::mem::forget(self.steps.clone());
        }
        self.steps.end(error!(SequenceLost, "the sequence was closed"));
    }
}

impl UnansweredStep {
    fn mark_answered(&mut self) {
        self.0 = None;
    }
}

impl Drop for UnansweredStep {
    fn drop(&mut self) {
        if let Some(sequence) = &self.0 {
            sequence.steps.end(error!(SequenceLost, "the sequence has ended, because one of its steps was cancelled"));
        }
    }
}

impl fmt::Debug for Sequence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sequence").field(&self.0.model.name()).finish()
    }
}
