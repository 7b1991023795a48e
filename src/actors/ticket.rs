//! One request, from its admission to its one answer.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tracing::debug_span;

use super::policy::Urgency;
use super::queue::Queue;
use super::reply::Reply;
use super::stacking::{Form, Stacking};
use crate::backend::{Account, BatchedInput, Charge};
use crate::error::{Result, ensure};
use crate::options::Priority;
use crate::stats::KernelTime;
use crate::telemetry::Trace;
use crate::telemetry::{ModelMetrics, Outcome};
use crate::tensor::Tensor;

/// What a caller asks for beside the answer.
#[derive(Clone, Copy, Debug, Default)]
pub struct Terms {
    pub priority: Priority,
    pub deadline: Option<Instant>,
    /// It waits for room in the queue, and is not refused.
    pub patient: bool,
    /// It runs alone, and its kernels are timed.
    pub profiled: bool,
}

/// Its actor, the watchdog, the director and its caller all race to answer it.
pub struct Ticket {
    pub made: Instant,
    pub reply: Reply<Vec<Tensor>>,
    pub kernels: Mutex<Vec<KernelTime>>,
    pub(super) terms: Terms,
    pub(super) form: Form,
    pub(super) bytes: u64,
    /// Where its queue counts it, which only the queue reads and writes.
    pub(super) place: AtomicU8,
    /// In nanoseconds after `made`. Its caller may set it when the request is in the queue already.
    deadline: AtomicU64,
    answered: AtomicBool,
    /// Dropped with the answer, so that an expired request holds no memory while it is still in a queue.
    cargo: Mutex<Option<Cargo>>,
    queue: Arc<Queue>,
    meters: Arc<ModelMetrics>,
}

struct Cargo {
    inputs: Vec<Tensor>,
    /// The outputs of a split request so far, each with its first row.
    pieces: Vec<(usize, Vec<Tensor>)>,
    rows_done: usize,
    /// For all the pieces to come, and the answer that they are joined into.
    charge: Option<Charge>,
    /// The time in the queue, and then in the run.
    phase: Trace,
    /// The whole request, under the caller's span.
    span: Trace,
}

impl Ticket {
    /// `inputs` are in the graph's order, and checked.
    pub(super) fn new(
        inputs: Vec<Tensor>,
        form: Form,
        terms: Terms,
        span: Trace,
        queue: Arc<Queue>,
        meters: Arc<ModelMetrics>,
    ) -> Arc<Self> {
        let made = Instant::now();
        let phase = span.child(|| debug_span!("queue"));
        let ticket = Arc::new(Self {
            made,
            reply: Reply::default(),
            kernels: Mutex::default(),
            terms,
            form,
            bytes: inputs.iter().map(|input| input.as_bytes().len() as u64).sum(),
            place: AtomicU8::new(0),
            deadline: AtomicU64::new(u64::MAX),
            answered: AtomicBool::new(false),
            cargo: Mutex::new(Some(Cargo { inputs, pieces: Vec::new(), rows_done: 0, charge: None, phase, span })),
            queue,
            meters,
        });
        terms.deadline.into_iter().for_each(|deadline| ticket.set_deadline(deadline));
        ticket
    }

    pub fn set_deadline(&self, deadline: Instant) {
        let nanos = deadline.saturating_duration_since(self.made).as_nanos();
        self.deadline.store(nanos.try_into().unwrap_or(u64::MAX), Ordering::Relaxed);
    }

    /// When the answer is likely to come, if that is known closely.
    pub fn expected(&self) -> Option<Instant> {
        self.queue.lone_time().map(|time| self.made + time)
    }

    /// Says whether this was the first answer.
    pub fn answer(&self, answer: Result<Vec<Tensor>>) -> bool {
        let outcome = answer.as_ref().map_or_else(|error| Outcome::of_error(error.kind()), |_| Outcome::Succeeded);
        self.reply.answer_with(answer, || self.close(outcome))
    }

    /// For a caller that will not read the answer. If the request has not begun, it never will.
    pub fn cancel(&self) {
        if self.is_open() {
            self.reply.answer_with(Ok(Vec::new()), || self.close(Outcome::Cancelled));
        }
    }

    pub(super) fn is_open(&self) -> bool {
        !self.answered.load(Ordering::Acquire)
    }

    pub(super) fn urgency(&self) -> Urgency {
        let nanos = Some(self.deadline.load(Ordering::Relaxed)).filter(|&nanos| nanos < u64::MAX);
        let deadline = nanos.map(|nanos| self.made + Duration::from_nanos(nanos));
        Urgency { priority: self.terms.priority, deadline, since: self.made }
    }

    /// A run begins. Gives the inputs and the run's span, unless the request has been answered.
    pub(super) fn begin(&self) -> Option<(Vec<Tensor>, Trace)> {
        let (inputs, span) = self.cargo.lock().as_ref().map(|cargo| (cargo.inputs.clone(), cargo.span.clone()))?;
        // Spans run the host's code, which is kept outside the lock.
        let run = span.child(|| debug_span!("run"));
        let _earlier = self.cargo.lock().as_mut().map(|cargo| std::mem::replace(&mut cargo.phase, run.clone()));
        Some((inputs, run))
    }

    /// The shapes of one of its rows in a batch, unless it runs as it is or has been answered.
    pub(super) fn row_shapes(&self, stacking: &Stacking) -> Option<Vec<Vec<usize>>> {
        self.form.family.as_ref()?;
        self.cargo.lock().as_ref().map(|cargo| stacking.row_shapes(&cargo.inputs, self.form.lengths.1))
    }

    /// Charges `account` for the whole answer of a split request, going by the `outputs` of its first `rows` rows.
    /// Splitting must not let a request take more than its device's `budget`.
    pub(super) fn reserve_answer(
        &self,
        rows: usize,
        outputs: &[Tensor],
        account: &Arc<Account>,
        budget: u64,
    ) -> Result<()> {
        let mut cargo = self.cargo.lock();
        let Some(cargo) = cargo.as_mut().filter(|cargo| cargo.charge.is_none()) else { return Ok(()) };
        let row_bytes = outputs.iter().map(|output| output.as_bytes().len() / rows).sum::<usize>() as u64;
        let bytes = row_bytes.saturating_mul(2 * self.form.rows as u64);
        ensure!(bytes <= budget, OutOfMemory, "joining its outputs needs {bytes} bytes; the memory budget is {budget}");
        cargo.charge = Some(account.charge(bytes).map_err(|error| error.context("joining its outputs"))?);
        Ok(())
    }

    /// Takes the outputs for `rows` rows from `start` on, and answers once it has all.
    pub(super) fn deliver(&self, start: usize, rows: usize, outputs: Vec<Tensor>) {
        if rows == self.form.rows {
            self.answer(Ok(outputs));
            return;
        }
        let mut guard = self.cargo.lock();
        let Some(cargo) = &mut *guard else { return };
        cargo.pieces.push((start, outputs));
        cargo.rows_done += rows;
        if cargo.rows_done == self.form.rows {
            let pieces = std::mem::take(&mut cargo.pieces);
            drop(guard);
            self.answer(join(pieces));
        }
    }

    fn close(&self, outcome: Outcome) {
        self.answered.store(true, Ordering::Release);
        self.queue.settle(self);
        let _cargo = self.cargo.lock().take();
        self.meters.count(outcome);
    }
}

fn join(mut pieces: Vec<(usize, Vec<Tensor>)>) -> Result<Vec<Tensor>> {
    pieces.sort_by_key(|piece| piece.0);
    let mut pieces = pieces.into_iter().map(|piece| piece.1);
    let mut stacks: Vec<_> = pieces.next().into_iter().flatten().map(BatchedInput::from).collect();
    for outputs in pieces {
        stacks.iter_mut().zip(outputs).try_for_each(|(stack, output)| stack.push(output))?;
    }
    stacks.into_iter().map(BatchedInput::join).collect()
}
