//! A batch on the device: staged, let through the gate a slice at a time, launched and landed.
//!
//! Meanwhile the next is staged in the other lane, as late as still lets it follow at once.

use std::time::{Duration, Instant};

use super::{Flight, Serving};
use crate::actors::policy::Urgency;
use crate::backend::FaultSite;
use crate::error::Result;

/// What a sleep may overrun by.
const SLACK: Duration = Duration::from_micros(150);

impl Serving {
    /// Takes a batch through to the end of its work on the device.
    pub(super) fn fly(&mut self, flight: &mut Flight, more: bool) -> Result<()> {
        let lane = flight.io_slot;
        if !self.stage(flight)? {
            // Planning, compiling and waiting for memory hold up no other model.
            flight.pass = None;
            self.lodging.settle(lane, Some(&flight.shapes()))?;
            self.write(flight)?;
        }
        loop {
            if flight.launched.is_none() {
                if flight.pass.is_none() {
                    let (urgency, expected) = self.bid(flight);
                    flight.pass = Some(self.instance.generation.gate.enter(self.instance.serial, urgency, expected));
                }
                self.launch(flight)?;
            }
            if more && self.next.is_none() {
                self.anticipate(flight);
            }
            let is_last = self.lodging.call(|runner| runner.land(lane))?;
            flight.spent.device += flight.launched.take().map(|launched| launched.elapsed()).unwrap_or_default();
            flight.pass = None;
            if is_last {
                return Ok(());
            }
            if self.lodging.needs_memory(lane) {
                // An attempt that found no room says nothing of how long a run takes.
                flight.spent.device = Duration::ZERO;
                self.lodging.settle(lane, None)?;
            }
        }
    }

    /// Stages a batch if the runner is ready for it, and says whether it is staged.
    fn stage(&mut self, flight: &mut Flight) -> Result<bool> {
        if flight.inputs.is_some() && self.lodging.call(|runner| Ok(runner.select(flight.io_slot, &flight.shapes())))? {
            self.write(flight)?;
        }
        Ok(flight.inputs.is_none())
    }

    fn write(&mut self, flight: &mut Flight) -> Result<()> {
        let start = Instant::now();
        let inputs = flight.inputs.take().unwrap_or_default();
        self.lodging.call(|runner| {
            self.shared.diagnostics.faults.check(FaultSite::Run)?;
            runner.stage(flight.io_slot, inputs)
        })?;
        flight.spent.staging += start.elapsed();
        Ok(())
    }

    fn launch(&mut self, flight: &mut Flight) -> Result<()> {
        let start = Instant::now();
        self.lodging.call(|runner| runner.launch(flight.io_slot, flight.slices))?;
        flight.launched = Some(start);
        self.instance.generation.activity.note(self.instance.serial, start + flight.slice_time());
        Ok(())
    }

    /// What a batch's next slice asks of the gate. It stands in for any more urgent request that waits behind it.
    fn bid(&self, flight: &Flight) -> (Urgency, Duration) {
        let parts = &flight.batch.parts;
        let behind = self.instance.model.queue.demand().1;
        let deadline = parts.iter().filter_map(|part| part.urgency.deadline).min();
        let priority = behind.map_or(parts[0].urgency.priority, |behind| behind.max(parts[0].urgency.priority));
        (Urgency { priority, deadline, since: flight.begun }, flight.slice_time())
    }

    /// While a slice is on the device, forms and stages the next batch if the time for that comes.
    fn anticipate(&mut self, flight: &Flight) {
        let Some(launched) = flight.launched.filter(|_| !flight.expected.device.is_zero()) else { return };
        let end = launched + flight.expected.device.saturating_sub(flight.spent.device);
        let slice_end = end.min(launched + flight.slice_time());
        let lane = flight.io_slot.other();
        loop {
            let rows = self.instance.model.queue.demand().0.min(self.stacking().map_or(1, |it| it.max_rows));
            // A lone caller is never kept waiting by a sleep.
            let is_alone = rows == 0 && flight.batch.parts.len() == 1;
            if is_alone || flight.is_profiled() || self.lodging.call(|runner| Ok(runner.is_busy())) != Ok(true) {
                return;
            }
            let lead = 2 * flight.expected.staging.mul_f64(rows as f64 / flight.batch.rows as f64);
            let now = Instant::now() + SLACK;
            if rows > 0 && now + lead >= end && self.delay().is_none() && !self.instance.is_dismissed() {
                break;
            } else if now >= slice_end {
                return;
            }
            std::thread::sleep((slice_end - now).min(SLACK.max(flight.expected.device / 32)));
        }
        let Some(mut next) = self.form(lane, Some(end)) else { return };
        match if next.is_profiled() { Ok(false) } else { self.stage(&mut next) } {
            Ok(_) => self.next = Some(next),
            Err(error) => self.finish(next, Err(error)),
        }
    }

    /// Launches the staged batch if the gate is free, so that the device works while the last one is answered.
    pub(super) fn follow(&mut self) {
        let is_ready = |next: &mut Flight| next.inputs.is_none() && next.is_awaited();
        let is_wanted = self.lodging.broken.is_none() && self.next.is_some() && !self.instance.is_dismissed();
        let Some(mut next) = self.next.take_if(|next| is_wanted && is_ready(next)) else { return };
        let (urgency, expected) = self.bid(&next);
        next.pass = self.instance.generation.gate.try_enter(self.instance.serial, urgency, expected);
        match if next.pass.is_some() { self.launch(&mut next) } else { Ok(()) } {
            Ok(()) => self.next = Some(next),
            Err(error) => self.finish(next, Err(error)),
        }
    }
}
