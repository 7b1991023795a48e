//! Runs the steps of one sequence one after another, and ends the sequence.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard};

use super::states::{StateValues, StepInputs};
use crate::actors::StateCharge;
use crate::engine::inline_task::InlineTask;
use crate::engine::request::Request;
use crate::engine::version::Version;
use crate::error::{Error, Result, ensure, error};
use crate::process::deadline;
use crate::registry::{OpenSequence, Replica, SequenceLease, next_id};
use crate::scheduler::{Deadlines, Promise, Timer};
use crate::tensor::Tensor;

/// The steps of one sequence that have no answer yet.
pub struct StepQueue {
    progress: Mutex<Progress>,
    replica: Arc<Replica>,
    deadlines: Deadlines,
}

/// No promise is fulfilled, and no task is woken or dropped, under the lock of this.
#[derive(Default)]
struct Progress {
    steps: VecDeque<Step>,
    input_bytes: u64,
    /// Holds the state. `None` once the sequence has ended.
    runner: Option<InlineTask>,
    end_reason: Option<Error>,
    idle_timer: Option<Timer>,
    on_end: Option<Box<dyn FnOnce() + Send>>,
}

struct Step {
    id: u64,
    /// `None` once the step runs.
    work: Option<(Request, StepInputs)>,
    input_bytes: u64,
    promise: Promise<Vec<Tensor>>,
    /// Keeps the step's deadline while it waits for earlier steps.
    _timer: Option<Timer>,
}

/// What only a sequence's running step touches.
pub struct StepRunner {
    pub version: Arc<Version>,
    pub states: StateValues,
    pub charge: StateCharge,
    pub lease: SequenceLease,
}

impl StepQueue {
    pub fn new(replica: Arc<Replica>, deadlines: Deadlines) -> Arc<Self> {
        Arc::new(Self { progress: Mutex::default(), replica, deadlines })
    }

    pub fn start(self: &Arc<Self>, runner: StepRunner) {
        let mut task = Some(InlineTask::new(self.clone().run(runner)));
        let mut progress = self.progress.lock();
        if progress.end_reason.is_none() {
            progress.runner = task.take();
            progress.idle_timer = Some(self.idle_timer());
        }
    }

    #[cfg(feature = "server")]
    pub fn has_ended(&self) -> bool {
        self.progress.lock().end_reason.is_some()
    }

    /// Has `on_end` called when the sequence ends, or now if it has.
    #[cfg(feature = "server")]
    pub fn set_on_end(&self, on_end: Box<dyn FnOnce() + Send>) {
        let mut progress = self.progress.lock();
        if progress.end_reason.is_none() {
            progress.on_end = Some(on_end);
        } else {
            drop(progress);
            on_end();
        }
    }

    /// Adds a step behind the others. The sequence's waiting steps have the limits of the model's queue.
    pub fn push(self: &Arc<Self>, request: Request, inputs: StepInputs, promise: Promise<Vec<Tensor>>) -> Result<()> {
        let input_bytes = inputs.iter().flatten().map(|input| input.as_bytes().len() as u64).sum();
        let options = &self.replica.options;
        let mut progress = self.progress.lock();
        progress.end_reason.clone().map_or(Ok(()), Err)?;
        let waiting = progress.steps.len();
        let has_room = waiting < options.queue_capacity && progress.input_bytes + input_bytes <= options.queue_bytes;
        ensure!(waiting == 0 || has_room, Overloaded, "the sequence has {waiting} steps waiting already");

        let id = next_id();
        let _timer = request.options().deadline.filter(|_| waiting > 0).map(|deadline| {
            let late = error!(DeadlineExceeded, "the sequence's earlier steps did not end in time");
            self.timer(deadline, move |queue| queue.time_out(id, late))
        });
        progress.steps.push_back(Step { id, work: Some((request, inputs)), input_bytes, promise, _timer });
        progress.input_bytes += input_bytes;
        progress.idle_timer = None;
        let waker = progress.runner.as_ref().map(InlineTask::waker);
        drop(progress);
        if let Some(waker) = waker {
            waker.wake();
        }
        Ok(())
    }

    async fn run(self: Arc<Self>, mut runner: StepRunner) {
        loop {
            let next_work = || self.progress.lock().steps.front_mut().and_then(|step| step.work.take());
            // `push` wakes the task.
            let (request, inputs) = poll_fn(|_| next_work().map_or(Poll::Pending, Poll::Ready)).await;
            let answer = runner.run(&self.replica, request, inputs).await;
            self.answer_from(self.progress.lock(), 0, answer);
        }
    }

    fn time_out(self: &Arc<Self>, id: u64, late: Error) {
        let progress = self.progress.lock();
        if let Some(position) = progress.steps.iter().position(|step| step.id == id && step.work.is_some()) {
            self.answer_from(progress, position, Err(late));
        }
    }

    /// Answers the step at `position`. After a failure the steps behind it fail too, since they have counted on it.
    fn answer_from(self: &Arc<Self>, mut progress: MutexGuard<Progress>, position: usize, answer: Result<Vec<Tensor>>) {
        let count = progress.steps.len();
        let end = if answer.is_ok() { count.min(position + 1) } else { count };
        let answered: Vec<_> = progress.steps.drain(position..end).collect();
        progress.input_bytes -= answered.iter().map(|step| step.input_bytes).sum::<u64>();
        if progress.steps.is_empty() && progress.end_reason.is_none() {
            progress.idle_timer = Some(self.idle_timer());
        }
        drop(progress);
        let for_later =
            answer.as_ref().err().map(|error| error.clone().context("an earlier step of the sequence failed"));
        let answers = std::iter::once(answer).chain(for_later.into_iter().cycle().map(Err));
        for (step, answer) in answered.into_iter().zip(answers) {
            step.promise.fulfil(answer);
        }
    }

    fn idle_timer(self: &Arc<Self>) -> Timer {
        let timeout = self.replica.options.sequences.idle_timeout;
        self.timer(deadline(Instant::now(), timeout), move |queue| {
            let progress = queue.progress.lock();
            // A step may have come since the watchdog took up this timer.
            if progress.idle_timer.as_ref().is_some_and(Timer::is_due) {
                end(progress, error!(SequenceLost, "the sequence has ended, because it had no step for {timeout:?}"));
            }
        })
    }

    fn timer(self: &Arc<Self>, time: Instant, action: impl FnOnce(&Arc<Self>) + Send + 'static) -> Timer {
        let queue = Arc::downgrade(self);
        let fire = move || {
            if let Some(queue) = queue.upgrade() {
                action(&queue);
            }
        };
        self.deadlines.set(time, Box::new(fire))
    }
}

impl OpenSequence for StepQueue {
    fn end(&self, reason: Error) {
        end(self.progress.lock(), reason);
    }
}

/// The first reason stands.
fn end(mut progress: MutexGuard<Progress>, reason: Error) {
    let reason = progress.end_reason.clone().unwrap_or(reason);
    let ended = Progress { end_reason: Some(reason.clone()), ..Progress::default() };
    let Progress { steps, runner, on_end, .. } = std::mem::replace(&mut *progress, ended);
    drop(progress);
    drop(runner);
    for step in steps {
        step.promise.fulfil(Err(reason.clone()));
    }
    if let Some(on_end) = on_end {
        on_end();
    }
}

impl StepRunner {
    /// Gives all the model's outputs. The state changes only if the step succeeds.
    async fn run(&mut self, replica: &Arc<Replica>, request: Request, inputs: StepInputs) -> Result<Vec<Tensor>> {
        let inputs = self.states.complete(inputs)?;
        let outputs = request.infer_on_replica(&self.version, replica, inputs).await?;
        let next = self.states.next(&outputs)?;
        let bytes = next.iter().map(|tensor| tensor.as_bytes().len() as u64).sum();
        self.charge.resize(bytes)?;
        self.lease.set_state_bytes(bytes);
        self.states.set(next);
        Ok(outputs)
    }
}
