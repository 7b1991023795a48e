//! The end of a batch: each request gets its rows or the error, or is requeued for another try in a smaller batch.

use std::ops::Range;
use std::time::Instant;

use super::executor::{ActiveBatch, BatchExecutor, LastAnswer};
use crate::error::{Error, ErrorKind, Result};
use crate::process::Awaiting;
use crate::scheduler::{Batch, QueuedRequest, RequestRows};
use crate::tensor::Tensor;

/// Whether the requests of a batch go back to the queue.
enum Retry {
    No,
    Unchanged,
    /// The requests run again in batches of at most so many rows.
    WithMaxRows(usize),
}

impl BatchExecutor {
    pub fn respond(&mut self, mut active: ActiveBatch, mut outputs: Result<Vec<Tensor>>) {
        active.permit = None;
        active.span = None;
        if active.is_profiled() && outputs.is_ok() {
            outputs = self.time_kernels(&active).and(outputs);
        }
        let now = Instant::now();
        self.model.publish_status();
        self.model.report_if_broken();
        match outputs
            .as_ref()
            .map_or_else(|error| self.retry_after(&active.batch, error), |it| isolate_nan(&active.batch, it))
        {
            Retry::No => {}
            Retry::Unchanged => return self.requeue(active.batch.parts),
            Retry::WithMaxRows(max_rows) => return self.retry_smaller(active.batch, max_rows),
        }
        self.record_times(&active, outputs.is_ok(), now);

        let batch = &active.batch;
        let mut first_row = 0;
        let mut answers = Vec::with_capacity(batch.parts.len());
        for RequestRows { request, rows, .. } in &batch.parts {
            let batch_rows = first_row..first_row + rows.len();
            first_row = batch_rows.end;
            let own_outputs = match &mut outputs {
                Ok(outputs) => self.outputs_for(request, batch_rows, batch, outputs),
                Err(error) => Err(error.clone()),
            };
            let answer = match own_outputs {
                Ok(tensors) => request.add_outputs(rows.start, rows.len(), tensors),
                Err(error) => Some(Err(error)),
            };
            answers.extend(answer.map(|answer| (&**request, answer)));
        }
        self.context.replica().queue.answer_all(answers);
        self.context.handle.remove_requests(&batch.parts);
    }

    /// The part of a batch's `outputs` that belongs to `request`, which has these `rows` of the batch.
    fn outputs_for(
        &self,
        request: &QueuedRequest,
        rows: Range<usize>,
        batch: &Batch,
        outputs: &mut Vec<Tensor>,
    ) -> Result<Vec<Tensor>> {
        let row_count = rows.len();
        let is_whole_batch = row_count == batch.rows && request.shape.length == batch.length;
        let tensors = match self.batch_layout() {
            Some(layout) if !is_whole_batch => layout.split_outputs(outputs, batch.rows, rows, request.shape.length)?,
            _ => std::mem::take(outputs),
        };
        let is_split_request = row_count < request.shape.rows;
        if is_split_request {
            // A GPU's budget is for its own memory, and partial outputs are on the host.
            let session = &self.context.handle.session;
            let budget = if session.device.is_gpu() { None } else { session.status().budget_bytes };
            request.reserve_answer(
                row_count,
                &tensors,
                &self.context.engine.partial_answers,
                budget.unwrap_or(u64::MAX),
            )?;
        }
        Ok(tensors)
    }

    /// Updates the metrics, the latency model, and what the spin-waits of the actor and its callers go by.
    fn record_times(&mut self, active: &ActiveBatch, has_succeeded: bool, now: Instant) {
        let replica = self.context.replica();
        let parts = &active.batch.parts;
        let run_time = now - active.formed;
        let rows_and_queue_time =
            |part: &RequestRows| (part.rows.len(), active.formed.saturating_duration_since(part.request.created));
        replica.model.metrics.batch(parts.iter().map(rows_and_queue_time), run_time);
        // A run that was stopped would have taken longer still, which is news if it has outlasted what is known.
        let has_overrun = || {
            let known = self.latency.lower_bound(active.batch.shape(), now).unwrap_or_default();
            active.control.was_stopped() && active.spent.device > known.device
        };
        if !active.control.was_preempted() && (has_succeeded || has_overrun()) {
            self.latency.record(active.batch.shape(), active.spent, now);
        }

        let window = Awaiting::NextRequest.window();
        // A long run on the CPU gains little from a spin-wait, and needs the cores.
        if !self.context.device_info().is_hardware_gpu() && run_time >= window {
            replica.queue.note_latency(None);
            self.last_answer = None;
            return;
        }
        let created = parts[0].request.created;
        replica.queue.note_latency(Some(now - created));
        let was_back_to_back = self.last_answer.is_some_and(|last| created < last.time + window);
        self.last_answer = Some(LastAnswer { time: now, was_back_to_back });
    }

    /// A failed batch is bisected, so that a bad request fails alone.
    fn retry_after(&self, batch: &Batch, error: &Error) -> Retry {
        let is_merged = batch.parts.len() > 1;
        let is_indivisible = self.batch_layout().is_some_and(|layout| layout.keeps_requests_whole);
        match error.kind() {
            ErrorKind::DeviceLost | ErrorKind::Stopped => Retry::No,
            // This comes from `LoadedModel`: from `ensure_still_needed` if the actor was stopped while it waited for
            // memory, or from `ensure_not_broken` if another batch has made it panic.
            ErrorKind::ModelUnavailable => Retry::Unchanged,
            // Each panic costs a restart, and restarts are limited. So there is no bisecting.
            _ if is_merged && self.model.is_broken() => Retry::WithMaxRows(1),
            _ if is_merged => Retry::WithMaxRows(batch.parts.iter().map(|part| part.rows.len()).sum::<usize>() / 2),
            ErrorKind::OutOfMemory if batch.rows > 1 && !is_indivisible => Retry::WithMaxRows(batch.rows / 2),
            _ => Retry::No,
        }
    }

    fn retry_smaller(&self, mut batch: Batch, max_rows: usize) {
        // A request is split only once it has failed on its own.
        let keep_requests_whole = batch.parts.len() > 1;
        for part in &mut batch.parts {
            let limit = if keep_requests_whole { max_rows.max(part.rows.len()) } else { max_rows };
            part.max_batch_rows = part.max_batch_rows.min(limit);
        }
        self.requeue(batch.parts);
    }

    fn time_kernels(&mut self, active: &ActiveBatch) -> Result<()> {
        let request = &active.batch.parts[0].request;
        if !request.is_answered() {
            *request.kernel_times.lock() = self.model.call_driver(|runner| runner.time_kernels(active.io_slot))?;
        }
        Ok(())
    }
}

/// Packed texts meet in products with zero, through which one text's NaN would reach the others. So a batch with such
/// a result is bisected, until that text runs alone.
fn isolate_nan(batch: &Batch, outputs: &[Tensor]) -> Retry {
    let texts: usize = batch.parts.iter().map(|part| part.rows.len()).sum();
    let is_shared = texts > 1 && batch.parts[0].request.shape.is_packed();
    // Folding, unlike stopping at the first, is vectorised.
    let is_finite = |values: &[f32]| values.iter().fold(true, |all, value| all & value.is_finite());
    let is_spoilt = is_shared && !outputs.iter().all(|output| output.as_slice().is_ok_and(is_finite));
    if is_spoilt { Retry::WithMaxRows(texts / 2) } else { Retry::No }
}
