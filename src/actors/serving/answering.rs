//! The end of a batch: each request gets its rows or the error, or goes back to the queue for another try.

use std::time::Instant;

use super::{Flight, LINGER, Serving};
use crate::actors::backlog::{Batch, Part};
use crate::actors::ticket::Ticket;
use crate::error::{Error, ErrorKind, Result};
use crate::tensor::Tensor;

impl Serving {
    pub(super) fn finish(&mut self, mut flight: Flight, mut outputs: Result<Vec<Tensor>>) {
        flight.pass = None;
        flight.span = None;
        if flight.is_profiled() && outputs.is_ok() {
            outputs = self.profile(&flight.batch.parts[0]).and(outputs);
        }
        let Flight { batch, begun, spent, .. } = flight;
        let now = Instant::now();
        self.lodging.publish();
        if let Some(cause) = &self.lodging.broken {
            self.instance.fail(cause);
        }
        if let Some(limit) = outputs.as_ref().err().and_then(|error| self.retry_limit(&batch, error)) {
            let keep_whole = batch.parts.len() > 1;
            let lowered = |part: Part| Part {
                limit: part.limit.min(if keep_whole { limit.max(part.rows.len()) } else { limit }),
                ..part
            };
            return self.give_back(batch.parts.into_iter().map(lowered).collect());
        }

        let meters = &self.instance.model.meters;
        meters.batch(
            batch.parts.iter().map(|part| (part.rows.len(), begun.saturating_duration_since(part.ticket.made))),
            now - begun,
        );
        if outputs.is_ok() {
            self.pace.record(batch.size(), spent, now);
        }
        // A long run on the host gains little from polling, and needs the cores.
        let is_polled = self.instance.generation.identity.is_hardware() || now - begun < LINGER;
        let made = batch.parts.first().map(|part| part.ticket.made).filter(|_| is_polled);
        self.instance.model.queue.note_time(made.map(|made| now - made));
        self.answered = made.map(|made| (now, self.answered.is_some_and(|(before, _)| made < before + LINGER)));
        let mut start = 0;
        for Part { ticket, rows, .. } in &batch.parts {
            let own = start..start + rows.len();
            let form = &ticket.form;
            start = own.end;
            let is_all = own.len() == batch.rows && form.lengths.0 == batch.length;
            let answer = match (&mut outputs, self.stacking()) {
                (Ok(outputs), Some(stacking)) if !is_all => stacking.unstack(outputs, batch.rows, own, form.lengths.0),
                (Ok(outputs), _) => Ok(std::mem::take(outputs)),
                (Err(error), _) => Err(error.clone()),
            };
            match answer.and_then(|outputs| self.reserve_answer(ticket, rows.len(), &outputs).map(|()| outputs)) {
                Ok(outputs) => ticket.deliver(rows.start, rows.len(), outputs),
                Err(error) => drop(ticket.answer(Err(error))),
            }
        }
        self.instance.let_go(&batch.parts);
    }

    /// Counts the whole answer of a split request, as soon as the `outputs` of some `rows` show its size.
    fn reserve_answer(&self, ticket: &Ticket, rows: usize, outputs: &[Tensor]) -> Result<()> {
        if rows == ticket.form.rows {
            return Ok(());
        }
        // A GPU's budget is for its own memory, and the pieces are on the host.
        let generation = &self.instance.generation;
        let budget = if generation.identity.is_gpu() { None } else { generation.status().budget_bytes };
        ticket.reserve_answer(rows, outputs, &self.shared.partial_answers, budget.unwrap_or(u64::MAX))
    }

    /// After a failure, the size of the batches in which its requests try again, so that a bad one fails alone.
    fn retry_limit(&self, batch: &Batch, error: &Error) -> Option<usize> {
        match error.kind() {
            ErrorKind::DeviceLost | ErrorKind::Stopped => None,
            // The actor was dismissed while it waited for memory, or another batch made it panic.
            ErrorKind::ModelUnavailable => Some(usize::MAX),
            // Each panic costs a restart, and those are limited.
            _ if batch.parts.len() > 1 && self.lodging.broken.is_some() => Some(1),
            _ if batch.parts.len() > 1 => Some(batch.parts.iter().map(|part| part.rows.len()).sum::<usize>() / 2),
            ErrorKind::OutOfMemory if batch.rows > 1 => Some(batch.rows / 2),
            _ => None,
        }
    }

    fn profile(&mut self, part: &Part) -> Result<()> {
        let Some((inputs, _)) = part.ticket.begin() else { return Ok(()) };
        *part.ticket.kernels.lock() = self.lodging.call(|runner| runner.profile(inputs))?;
        Ok(())
    }
}
