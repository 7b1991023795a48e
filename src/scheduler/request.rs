//! One inference request, from its admission to its one answer.

use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tracing::debug_span;

use super::batch_layout::{BatchLayout, RequestShape};
use super::priority::Urgency;
use super::reply::Reply;
use crate::backend::{BatchedInput, Charge, MemoryAccount};
use crate::error::{Error, Result, ensure};
use crate::options::Priority;
use crate::stats::KernelTime;
use crate::telemetry::Trace;
use crate::tensor::Tensor;

const NO_DEADLINE: u64 = u64::MAX;

#[derive(Clone, Copy, Debug, Default)]
pub struct RequestOptions {
    pub priority: Priority,
    pub deadline: Option<Instant>,
    /// If the queue is full, the request waits and is not refused.
    pub wait_for_room: bool,
    /// The request runs alone, and its kernels are timed.
    pub profile: bool,
    /// The number of chains that the request is a step of.
    pub chain_depth: u8,
}

/// The model actor, the watchdog, a supervisor and the caller may all race to answer a request. They do so through
/// the [`Queue`](super::Queue), which lets only the first through.
pub struct QueuedRequest {
    pub created: Instant,
    pub options: RequestOptions,
    pub shape: RequestShape,
    pub reply: Reply<Vec<Tensor>>,
    /// The result of a request with [`RequestOptions::profile`].
    pub kernel_times: Mutex<Vec<KernelTime>>,
    pub(super) input_bytes: u64,
    /// Set once the request may no longer wait in the queue. It is then the answer, unless a run has begun.
    pub(super) queue_timeout: OnceLock<Error>,
    /// A [`Position`]. Only the queue writes it, under its lock.
    position: AtomicU8,
    /// In nanoseconds after `created`. The caller may set it when the request is in the queue already.
    deadline: AtomicU64,
    has_begun: AtomicBool,
    is_answered: AtomicBool,
    /// Dropped with the answer, so that an expired request holds no memory while it is still in the backlog.
    payload: Mutex<Option<Payload>>,
}

/// How the queue counts a request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Position {
    /// The request has not been admitted, or has been answered.
    Outside,
    WaitingForRoom,
    /// The request counts against the queue's capacity, because some of its rows are in the backlog.
    HoldsRoom,
    /// The request's last rows are in a batch.
    RoomReleased,
}

struct Payload {
    inputs: Vec<Tensor>,
    /// The outputs so far of a request that is split over several batches.
    partial_outputs: Vec<PartialOutputs>,
    rows_done: usize,
    /// The memory of all partial outputs, and of the answer that they are joined into.
    charge: Option<Charge>,
    /// Work for the request that no model actor does. Dropping it cancels that work.
    work: Option<Box<dyn Send>>,
    /// The span of the time in the queue, and then of the run.
    phase_span: Trace,
    /// The span of the whole request, under the caller's.
    span: Trace,
}

struct PartialOutputs {
    first_row: usize,
    tensors: Vec<Tensor>,
}

impl QueuedRequest {
    /// The `inputs` are in the graph's order, and have been checked.
    pub fn new(inputs: Vec<Tensor>, shape: RequestShape, options: RequestOptions, span: Trace) -> Arc<Self> {
        let created = Instant::now();
        let input_bytes = inputs.iter().map(|input| input.as_bytes().len() as u64).sum();
        let phase_span = span.child(|| debug_span!("queue"));
        let payload =
            Payload { inputs, partial_outputs: Vec::new(), rows_done: 0, charge: None, work: None, phase_span, span };
        let request = Arc::new(Self {
            created,
            options,
            shape,
            reply: Reply::default(),
            kernel_times: Mutex::default(),
            input_bytes,
            queue_timeout: OnceLock::new(),
            position: AtomicU8::new(Position::Outside as u8),
            deadline: AtomicU64::new(NO_DEADLINE),
            has_begun: AtomicBool::new(false),
            is_answered: AtomicBool::new(false),
            payload: Mutex::new(Some(payload)),
        });
        if let Some(deadline) = options.deadline {
            request.set_deadline(deadline);
        }
        request
    }

    /// Returns whether the deadline has changed.
    pub(super) fn set_deadline(&self, deadline: Instant) -> bool {
        let nanos = deadline.saturating_duration_since(self.created).as_nanos().try_into().unwrap_or(NO_DEADLINE);
        self.deadline.swap(nanos, Ordering::Relaxed) != nanos
    }

    pub fn is_answered(&self) -> bool {
        self.is_answered.load(Ordering::Acquire)
    }

    /// Says whether any of the request's rows are in a batch, or have been run.
    pub(super) fn has_begun(&self) -> bool {
        self.has_begun.load(Ordering::Relaxed)
    }

    /// Gives the inputs and a span for a run that begins, unless the request has been answered.
    pub fn begin_run(&self) -> Option<(Vec<Tensor>, Trace)> {
        let guard = self.payload.lock();
        let payload = guard.as_ref()?;
        let inputs = payload.inputs.clone();
        let span = payload.span.clone();
        drop(guard);
        // Opening and closing a span runs the application's code, so neither is done under the lock.
        let run_span = span.child(|| debug_span!("run"));
        let replace_span = |payload: &mut Payload| std::mem::replace(&mut payload.phase_span, run_span.clone());
        let _queue_span = self.payload.lock().as_mut().map(replace_span);
        Some((inputs, run_span))
    }

    /// Keeps `work` until the request has its answer, whoever gives that.
    pub fn hold_until_answered(&self, work: Box<dyn Send>) {
        let mut work = Some(work);
        if let Some(payload) = &mut *self.payload.lock() {
            payload.work = work.take();
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        let nanos = self.deadline.load(Ordering::Relaxed);
        (nanos != NO_DEADLINE).then(|| self.created + Duration::from_nanos(nanos))
    }

    /// The input shapes of a batch that holds one row of this request. Gives `None` if the request cannot be batched,
    /// or has been answered.
    pub fn row_shapes(&self, layout: &BatchLayout) -> Option<Vec<Vec<usize>>> {
        self.shape.batch_key.as_ref()?;
        self.payload.lock().as_ref().map(|payload| layout.row_shapes(&payload.inputs, &self.shape))
    }

    /// Charges `account` for the whole answer of a split request, going by the `outputs` of its first `rows` rows.
    /// Splitting must not let a request take more than its device's `budget`.
    pub fn reserve_answer(
        &self,
        rows: usize,
        outputs: &[Tensor],
        account: &Arc<MemoryAccount>,
        budget: u64,
    ) -> Result<()> {
        let mut guard = self.payload.lock();
        let Some(payload) = guard.as_mut().filter(|payload| payload.charge.is_none()) else { return Ok(()) };
        let row_bytes = outputs.iter().map(|output| output.as_bytes().len() / rows).sum::<usize>() as u64;
        let bytes = row_bytes.saturating_mul(2 * self.shape.rows as u64);
        ensure!(bytes <= budget, OutOfMemory, "joining its outputs needs {bytes} bytes; the memory budget is {budget}");
        payload.charge = Some(account.charge(bytes).map_err(|error| error.context("joining its outputs"))?);
        Ok(())
    }

    /// Takes the outputs of some rows. Returns the whole answer once every row has its outputs.
    pub fn add_outputs(&self, first_row: usize, rows: usize, tensors: Vec<Tensor>) -> Option<Result<Vec<Tensor>>> {
        if rows == self.shape.rows {
            return Some(Ok(tensors));
        }
        let mut guard = self.payload.lock();
        let payload = guard.as_mut()?;
        let index = payload.partial_outputs.partition_point(|earlier| earlier.first_row < first_row);
        payload.partial_outputs.insert(index, PartialOutputs { first_row, tensors });
        payload.rows_done += rows;
        if payload.rows_done < self.shape.rows {
            return None;
        }
        let partial_outputs = std::mem::take(&mut payload.partial_outputs);
        drop(guard);
        Some(concatenate(partial_outputs))
    }

    /// Returns true to exactly one caller, which must then send the reply.
    pub(super) fn claim_answer(&self) -> bool {
        !self.is_answered.swap(true, Ordering::AcqRel)
    }

    /// Frees the inputs, and closes the spans.
    pub(super) fn drop_payload(&self) {
        let payload = self.payload.lock().take();
        drop(payload);
    }

    pub(super) fn urgency(&self) -> Urgency {
        Urgency { priority: self.options.priority, deadline: self.deadline(), since: self.created }
    }

    pub(super) fn set_begun(&self, has_begun: bool) {
        self.has_begun.store(has_begun, Ordering::Relaxed);
    }

    pub(super) fn position(&self) -> Position {
        const ALL: [Position; 4] =
            [Position::Outside, Position::WaitingForRoom, Position::HoldsRoom, Position::RoomReleased];
        ALL[usize::from(self.position.load(Ordering::Relaxed))]
    }

    pub(super) fn set_position(&self, position: Position) {
        self.position.store(position as u8, Ordering::Relaxed);
    }
}

fn concatenate(partial_outputs: Vec<PartialOutputs>) -> Result<Vec<Tensor>> {
    let mut parts = partial_outputs.into_iter().map(|part| part.tensors);
    let first = parts.next().unwrap_or_default();
    let mut outputs: Vec<_> = first.into_iter().map(BatchedInput::from).collect();
    for tensors in parts {
        for (output, tensor) in outputs.iter_mut().zip(tensors) {
            output.push(tensor)?;
        }
    }
    outputs.into_iter().map(BatchedInput::join).collect()
}
