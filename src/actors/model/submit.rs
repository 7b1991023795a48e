//! Running a batch on the device: stage its inputs, then submit and wait for one time slice after another.
//!
//! The I/O slots are double-buffered. While one batch runs, the next is formed and staged in the other slot. That is done
//! as late as possible, so that the next batch has the most time to grow. On the CPU, the other slot is for a more
//! urgent batch, which overtakes the running one.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use super::executor::{ActiveBatch, BatchExecutor, BatchPlace, BatchState, Prefetch};
use crate::backend::{BatchedInput, Bound, FaultSite, Finished, RunDriver, RunStep, Staged, Submitted, shapes_of};
use crate::error::Result;
use crate::scheduler::{GatePermit, Urgency};

/// How much a sleep may overrun.
const SLEEP_SLACK: Duration = Duration::from_micros(150);

impl BatchExecutor {
    /// Takes a batch from its `state` to the end of its work on the device. The batch may still have its permit then.
    pub fn run_on_device(
        &mut self,
        batch: &mut ActiveBatch,
        state: BatchState,
        prefetch: Prefetch,
    ) -> Result<Finished> {
        let mut submitted = match state {
            BatchState::Formed(inputs) => {
                let bound = self.bind(batch, &inputs)?;
                let staged = self.stage(batch, bound, inputs)?;
                self.submit_in_turn(batch, staged)?
            }
            BatchState::Staged(staged) => self.submit_in_turn(batch, staged)?,
            BatchState::Submitted(submitted) => submitted,
        };
        loop {
            let submit_time = submitted.time();
            if batch.control.may_be_overtaken {
                self.run_overtaking_batches(batch);
            } else if prefetch == Prefetch::Allowed && self.prefetched.is_none() {
                self.prefetch_next(batch, &submitted);
            }
            let step = self.model.call_driver(|runner| runner.wait(submitted));
            batch.spent.device += submit_time.elapsed();
            let staged = match self.work_between_slices(batch, step?)? {
                ControlFlow::Continue(staged) => staged,
                ControlFlow::Break(finished) => return Ok(finished),
            };
            batch.control.ensure_wanted()?;
            submitted = self.submit_in_turn(batch, staged)?;
        }
    }

    /// Does what a run needs of the host before its next slice. The device is free for other models meanwhile.
    fn work_between_slices(
        &mut self,
        batch: &mut ActiveBatch,
        mut step: RunStep,
    ) -> Result<ControlFlow<Finished, Staged>> {
        loop {
            if !matches!(step, RunStep::Finished(_) | RunStep::SubmitAgain(_)) {
                batch.permit = None;
            }
            step = match step {
                RunStep::Finished(finished) => return Ok(ControlFlow::Break(finished)),
                RunStep::SubmitAgain(staged) => {
                    let permit = batch.permit.take();
                    batch.permit = self.try_take_turn(batch, permit);
                    return Ok(ControlFlow::Continue(staged));
                }
                RunStep::CpuNodes(run) => {
                    let start = Instant::now();
                    let next = self.model.call(|runner| runner.run_cpu_nodes(run));
                    batch.spent.device += start.elapsed();
                    next?
                }
                RunStep::NextStage(run) => self.model.plan_next_stage(run)?,
                RunStep::OutOfMemory(run) => {
                    // An attempt that found no room says nothing of how long a run takes.
                    batch.spent.device = Duration::ZERO;
                    RunStep::SubmitAgain(self.model.ensure_resident(run)?)
                }
            };
        }
    }

    /// Until `running` has ended in the CPU's background, runs the model's more urgent requests as they come.
    fn run_overtaking_batches(&mut self, running: &mut ActiveBatch) {
        let context = self.context.clone();
        let queue = &context.replica().queue;
        let priority = running.control.priority;
        while queue.wait_for_priority_above(priority, &mut || self.is_busy() && context.handle.takes_requests()) {
            // An actor has one place at the gate.
            running.permit = None;
            running.control.mark_preempted();
            if let Some((batch, state)) = self.form_batch_at_gate(BatchPlace::Ahead(running.io_slot, priority)) {
                self.run_batch(batch, state, Prefetch::Forbidden);
            }
        }
    }

    fn is_busy(&mut self) -> bool {
        self.model.call_driver(|runner| Ok(runner.is_busy())) == Ok(true)
    }

    /// Stages the next batch as soon as `finished` has left a GPU, if less urgent work would otherwise get in between.
    pub fn prefetch_ahead_of_lower_priority(&mut self, finished: &ActiveBatch) {
        if self.prefetched.is_some() || finished.is_profiled() || !self.context.device_info().is_gpu() {
            return;
        }
        let queued = self.context.replica().queue.highest_priority();
        if queued.is_some_and(|priority| self.context.lease.gate.has_work_below(priority)) && self.may_form_batch() {
            self.prefetch_behind(finished, Instant::now());
        }
    }

    /// Submits the staged next batch, if the gate is free. `last_permit` is that of the batch before.
    pub fn submit_prefetched(&mut self, last_permit: Option<GatePermit>) {
        let Some((batch, BatchState::Staged(_))) = &self.prefetched else { return };
        if self.model.is_broken() || !self.context.handle.takes_requests() || !batch.has_unanswered() {
            return;
        }
        let permit = self.try_take_turn(batch, last_permit);
        if permit.is_some()
            && let Some((mut batch, BatchState::Staged(staged))) = self.prefetched.take()
        {
            batch.permit = permit;
            let state = self.submit(&batch, staged).map(BatchState::Submitted);
            self.set_prefetched(batch, state);
        }
    }

    /// Gives a permit for the batch's next slice if that takes no wait. The actor's `last_permit` ends either way.
    fn try_take_turn(&self, batch: &ActiveBatch, last_permit: Option<GatePermit>) -> Option<GatePermit> {
        let urgency = self.urgency(batch);
        match last_permit {
            Some(permit) => permit.try_renew(urgency, batch.expected_slice_time()),
            None => self.context.lease.gate.try_acquire(self.context.handle.id, urgency, batch.expected_slice_time()),
        }
    }

    /// Binds the batch's I/O slot to its shapes. New shapes need a plan, and a parked model needs its weights.
    fn bind(&mut self, batch: &mut ActiveBatch, inputs: &[BatchedInput]) -> Result<Bound> {
        let shapes = shapes_of(inputs);
        if let Some(bound) = self.model.try_bind(batch.io_slot, &shapes)? {
            return Ok(bound);
        }
        // Planning, compiling and waiting for memory must hold up no other model.
        batch.permit = None;
        self.model.bind(batch.io_slot, &shapes)
    }

    fn stage(&mut self, batch: &mut ActiveBatch, bound: Bound, inputs: Vec<BatchedInput>) -> Result<Staged> {
        let start = Instant::now();
        let staged = self.model.call_driver(|runner| {
            self.context.engine.diagnostics.faults.check(FaultSite::Run)?;
            runner.stage(bound, inputs, batch.control.clone())
        })?;
        batch.spent.staging += start.elapsed();
        Ok(staged)
    }

    /// Waits at the device gate, unless the batch has a permit, and submits its next slice.
    fn submit_in_turn(&mut self, batch: &mut ActiveBatch, staged: Staged) -> Result<Submitted> {
        if batch.permit.is_none() {
            let gate = &self.context.lease.gate;
            batch.permit = Some(gate.acquire(self.context.handle.id, self.urgency(batch), batch.expected_slice_time()));
        }
        self.submit(batch, staged)
    }

    fn submit(&mut self, batch: &ActiveBatch, staged: Staged) -> Result<Submitted> {
        let submitted = self.model.call_driver(|runner| runner.submit(staged, batch.slices))?;
        self.context.lease.activity.note_work(self.context.handle.id, submitted.time() + batch.expected_slice_time());
        Ok(submitted)
    }

    /// A batch inherits the priority of any more urgent request that waits behind it.
    fn urgency(&self, batch: &ActiveBatch) -> Urgency {
        let parts = &batch.batch.parts;
        let own = parts[0].urgency.priority;
        let priority = self.context.replica().queue.highest_priority().map_or(own, |queued| queued.max(own));
        let deadline = parts.iter().filter_map(|part| part.urgency.deadline).min();
        Urgency { priority, deadline, since: batch.formed }
    }

    /// While a slice of `running` is on the device, forms and stages the next batch if the time for that comes.
    fn prefetch_next(&mut self, running: &ActiveBatch, submitted: &Submitted) {
        if running.expected.device.is_zero() || running.is_profiled() {
            return;
        }
        let submit_time = submitted.time();
        let run_end = submit_time + running.expected.device.saturating_sub(running.spent.device);
        // A sleep past the end of a submission would idle the device. The run would then be expected to take longer, and
        // the next sleep would be longer too.
        let slice_time = if submitted.is_cut_short() { Duration::ZERO } else { running.expected_slice_time() };
        let slice_end = run_end.min(submit_time + slice_time);
        if self.sleep_until_prefetch(running, slice_end, run_end) {
            self.prefetch_behind(running, run_end);
        }
    }

    fn may_form_batch(&self) -> bool {
        self.remaining_batch_delay().is_none() && self.context.handle.takes_requests()
    }

    /// Forms and stages the batch that follows `running`, which leaves the device at `run_end`.
    fn prefetch_behind(&mut self, running: &ActiveBatch, run_end: Instant) {
        let Some((mut batch, inputs)) = self.form_batch(BatchPlace::Behind(running.io_slot, run_end)) else { return };
        let state = match self.model.try_bind(batch.io_slot, &shapes_of(&inputs)) {
            Ok(Some(bound)) => self.stage(&mut batch, bound, inputs).map(BatchState::Staged),
            // Planning and allocating must wait until the device has finished.
            Ok(None) => Ok(BatchState::Formed(inputs)),
            Err(error) => Err(error),
        };
        self.set_prefetched(batch, state);
    }

    /// Sleeps until there is just enough time to stage the queued rows before `run_end`. Returns false if the slice ends
    /// before that.
    fn sleep_until_prefetch(&mut self, running: &ActiveBatch, slice_end: Instant, run_end: Instant) -> bool {
        let max_rows = self.info.max_batch().unwrap_or(1);
        loop {
            let rows = self.context.replica().queue.queued_rows().min(max_rows);
            // A lone caller is never kept waiting by a sleep.
            let is_alone = rows == 0 && running.batch.parts.len() == 1;
            if is_alone || !self.is_busy() {
                return false;
            }
            let staging_time = running.expected.staging.mul_f64(rows as f64 / running.batch.rows as f64);
            let earliest_wake = Instant::now() + SLEEP_SLACK;
            let is_time = rows > 0 && earliest_wake + 2 * staging_time >= run_end;
            if is_time && self.may_form_batch() {
                return true;
            }
            if earliest_wake >= slice_end {
                return false;
            }
            std::thread::sleep((slice_end - earliest_wake).min(SLEEP_SLACK.max(running.expected.device / 32)));
        }
    }

    fn set_prefetched(&mut self, batch: ActiveBatch, state: Result<BatchState>) {
        match state {
            Ok(state) => self.prefetched = Some((batch, state)),
            Err(error) => self.respond(batch, Err(error)),
        }
    }
}
