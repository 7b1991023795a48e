//! Forming a batch: when it leaves the queue, and with which requests.

use std::time::{Duration, Instant};

use super::{Flight, Serving};
use crate::actors::backlog::Outlook;
use crate::actors::policy::Times;
use crate::actors::ticket::Ticket;
use crate::backend::{BatchedInput, IoSlot};
use crate::error::error;
use crate::process::deadline;

/// The longest sleep while a batch is held back to grow, after which the queue is looked at again.
const GLANCE: Duration = Duration::from_millis(1);

impl Serving {
    /// A batch is formed only once the device has room for it, so it grows with the load and needs no timer.
    pub(super) fn form_at_gate(&mut self) -> Option<Flight> {
        while let Some(wait) = self.delay().filter(|_| !self.instance.is_dismissed()) {
            std::thread::sleep(wait.min(GLANCE));
        }
        let (urgency, size) = self.instance.model.queue.backlog().survey().filter(|_| !self.instance.is_dismissed())?;
        let expected = self.pace.guess(size).unwrap_or_default().device;
        let pass = self.instance.generation.gate.enter(self.instance.serial, urgency, expected);
        let mut flight = self.form(self.io_slot, None)?;
        pass.expect(flight.slice_time());
        flight.pass = Some(pass);
        Some(flight)
    }

    /// How much longer the model's `batch_delay` holds back a batch that is not full.
    pub(super) fn delay(&self) -> Option<Duration> {
        let queue = &self.instance.model.queue;
        let delay = self.instance.model.options.batching.delay;
        let stacking = self.stacking().filter(|_| !delay.is_zero())?;
        if !queue.can_grow() || self.lodging.is_asked() || queue.backlog().fills_a_batch(stacking) {
            return None;
        }
        let (urgency, _) = queue.backlog().survey()?;
        // A request with a deadline spends half of its time here at most.
        let delay = urgency.deadline.map_or(delay, |end| delay.min(end.saturating_duration_since(urgency.since) / 2));
        deadline(urgency.since, delay).checked_duration_since(Instant::now())
    }

    /// Takes the next batch from the queue. `behind` is when the batch on the device is expected to land.
    pub(super) fn form(&mut self, io_slot: IoSlot, behind: Option<Instant>) -> Option<Flight> {
        let model = &self.instance.model;
        let begun = Instant::now();
        let time = |size| {
            let Times { staging, device, reading } = self.pace.trusted(size, begun).unwrap_or_default();
            device + reading + if behind.is_some() { Duration::ZERO } else { staging }
        };
        let rounds = self.instance.generation.identity.is_gpu();
        let start = behind.unwrap_or(begun).max(begun);
        let stacking = self.description.stacking.as_ref().ok();
        let is_gpu = self.instance.generation.identity.is_gpu();
        let mut most_rows = |ticket: &Ticket| {
            // A GPU gains from any batch that fits.
            let row = stacking.filter(|_| !is_gpu).and_then(|stacking| ticket.row_shapes(stacking));
            row.map_or(usize::MAX, |row| self.lodging.batch_limit(&row))
        };
        let outlook = Outlook { stacking, rounds, start, time: &time };
        let (batch, hopeless) = model.queue.backlog().take(&outlook, &mut most_rows);
        for part in hopeless {
            let late =
                error!(DeadlineExceeded, "model \"{}\" could not have answered in the time that was left", model.name);
            part.ticket.answer(Err(late));
        }
        let mut batch = batch?;
        model
            .queue
            .take(batch.parts.iter().filter(|part| part.rows.end == part.ticket.form.rows).map(|part| &part.ticket));
        // Timing a run's kernels uses the first I/O slot.
        let io_slot = if batch.parts[0].ticket.terms.profiled { IoSlot::default() } else { io_slot };
        self.instance.take_on(&batch.parts);

        let mut requests = Vec::with_capacity(batch.parts.len());
        let mut span = None;
        batch.parts.retain(|part| {
            let Some((inputs, run)) = part.ticket.begin() else {
                self.instance.let_go(std::slice::from_ref(part));
                return false;
            };
            requests.push((inputs, part.rows.clone()));
            span.get_or_insert(run);
            true
        });
        let lead = batch.parts.first()?;
        let inputs = match self.stacking().filter(|_| lead.ticket.form.family.is_some()) {
            Some(stacking) => stacking.stack(&requests, batch.rows, batch.length),
            None => Ok(requests.into_iter().flat_map(|request| request.0).map(BatchedInput::from).collect()),
        };
        let expected = self.pace.guess(batch.size()).unwrap_or_default();
        let slices = self.instance.generation.gate.slices(self.instance.serial, lead.urgency.priority, expected.device);
        let pass = None;
        let launched = None;
        let spent = Times { staging: begun.elapsed(), ..Times::default() };
        let flight = Flight { batch, io_slot, inputs: None, pass, launched, slices, expected, spent, begun, span };
        match inputs {
            Ok(inputs) => Some(Flight { inputs: Some(inputs), ..flight }),
            Err(error) => {
                self.finish(flight, Err(error));
                None
            }
        }
    }
}
