//! Forming a batch: when it leaves the queue, and with which requests.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::executor::{ActiveBatch, BatchExecutor, BatchPlace, BatchState};
use crate::backend::{BatchedInput, RunControl};
use crate::error::{ensure, error};
use crate::options::Priority;
use crate::process::deadline;
use crate::scheduler::{Batch, BatchGrowth, BatchLimits, BatchTimes, QueuedRequest, engine_stopped};

/// While `batch_delay` holds a batch back, the queue is checked this often.
const DELAY_CHECK_PERIOD: Duration = Duration::from_millis(1);
/// A run on the CPU that is known to be shorter than this is not worth a thread that lets other batches overtake it.
const MIN_OVERTAKEN_TIME: Duration = Duration::from_millis(5);

impl BatchExecutor {
    /// Waits for a turn on the device, and only then forms a batch. So batches grow with the load, and need no timer.
    pub fn form_batch_at_gate(&mut self, place: BatchPlace) -> Option<(ActiveBatch, BatchState)> {
        let handle = &self.context.handle;
        while let Some(delay) = self.remaining_batch_delay()
            && handle.takes_requests()
        {
            std::thread::sleep(delay.min(DELAY_CHECK_PERIOD));
        }
        if !handle.takes_requests() {
            return None;
        }
        let queued = handle.replica.queue.lock_backlog().summary()?;
        let expected_time = self.latency.estimate(queued.shape).unwrap_or_default().device;
        let permit = self.context.lease.gate.acquire(handle.id, queued.urgency, expected_time);
        let (mut batch, inputs) = self.form_batch(place)?;
        permit.set_expected_time(batch.expected_slice_time());
        batch.permit = Some(permit);
        Some((batch, BatchState::Formed(inputs)))
    }

    /// How much longer the model's `batch_delay` holds back a batch that is not full.
    pub fn remaining_batch_delay(&self) -> Option<Duration> {
        let replica = self.context.replica();
        let mut delay = replica.options.batching.delay;
        if delay.is_zero() {
            return None;
        }
        let layout = self.batch_layout()?;
        let queue = &replica.queue;
        if !queue.can_grow() || self.model.has_eviction_request() || queue.lock_backlog().fills_a_batch(layout) {
            return None;
        }
        let urgency = queue.lock_backlog().summary()?.urgency;
        if let Some(end) = urgency.deadline {
            // A request spends at most half of its time waiting for others.
            delay = delay.min(end.saturating_duration_since(urgency.since) / 2);
        }
        deadline(urgency.since, delay).checked_duration_since(Instant::now())
    }

    /// Takes the next batch from the queue, and merges its inputs.
    pub fn form_batch(&mut self, place: BatchPlace) -> Option<(ActiveBatch, Vec<BatchedInput>)> {
        let formed = Instant::now();
        let mut batch = self.take_from_queue(formed, place)?;
        let handle = &self.context.handle;
        handle.add_requests(&batch.parts);

        let mut requests = Vec::with_capacity(batch.parts.len());
        let mut span = None;
        batch.parts.retain(|part| {
            // A request may have expired or been cancelled a moment ago.
            let Some((inputs, run_span)) = part.request.begin_run() else {
                handle.remove_requests(std::slice::from_ref(part));
                return false;
            };
            requests.push((inputs, part.rows.clone()));
            span.get_or_insert(run_span);
            true
        });
        let first = batch.parts.first()?;
        let inputs = match self.batch_layout() {
            Some(layout) if first.request.shape.batch_key.is_some() => {
                layout.merge_inputs(&requests, batch.rows, batch.length)
            }
            layout => {
                let inputs = requests.into_iter().flat_map(|(inputs, _)| inputs).collect();
                let inputs = if let Some(layout) = layout { layout.unmerged_inputs(inputs) } else { Ok(inputs) };
                inputs.map(|inputs: Vec<_>| inputs.into_iter().map(BatchedInput::from).collect())
            }
        };

        let expected = self.latency.estimate(batch.shape()).unwrap_or_default();
        let slices = self.context.lease.gate.slice_count(handle.id, first.urgency.priority, expected.device);
        let spent = BatchTimes { staging: formed.elapsed(), ..BatchTimes::default() };
        let control = Arc::new(self.run_control(&batch, place));
        let io_slot = match place {
            BatchPlace::Alone => self.io_slot,
            BatchPlace::Behind(running, _) | BatchPlace::Ahead(running, _) => running.other(),
        };
        let batch = ActiveBatch { batch, io_slot, permit: None, control, slices, expected, spent, formed, span };
        match inputs {
            Ok(inputs) => Some((batch, inputs)),
            Err(error) => {
                self.respond(batch, Err(error));
                None
            }
        }
    }

    /// A run stops once all its requests have been answered, or if it holds up a shutdown.
    fn run_control(&self, batch: &Batch, place: BatchPlace) -> RunControl {
        let priority = batch.parts[0].urgency.priority;
        let requests: Vec<_> = batch.parts.iter().map(|part| part.request.clone()).collect();
        let engine = self.context.engine.clone();
        let mut control = RunControl::new(priority, move || {
            ensure!(requests.iter().any(|request| !request.is_answered()), Stopped, "no caller waits for the run");
            if engine.stops_runs() { Err(engine_stopped()) } else { Ok(()) }
        });
        let may_be_long = || self.latency.upper_bound(batch.shape()).is_none_or(|it| it.device >= MIN_OVERTAKEN_TIME);
        let is_alone_on_cpu = matches!(place, BatchPlace::Alone) && !self.context.device_info().is_gpu();
        control.may_be_overtaken = is_alone_on_cpu && priority < Priority::High && may_be_long();
        control.is_profiled = batch.parts[0].request.options.profile;
        control
    }

    /// Sheds the requests that can no longer be on time, and takes a batch of the others.
    fn take_from_queue(&mut self, now: Instant, place: BatchPlace) -> Option<Batch> {
        let (device_free, overtaken) = match place {
            BatchPlace::Alone => (None, None),
            BatchPlace::Behind(_, end) => (Some(end), None),
            BatchPlace::Ahead(_, priority) => (None, Some(priority)),
        };
        let replica = self.context.replica();
        let is_gpu = self.context.device_info().is_gpu();
        let layout = self.info.batch_layout.as_ref().ok();
        let start = device_free.unwrap_or(now).max(now);
        let total = |times: Option<BatchTimes>| {
            let times = times.unwrap_or_default();
            // Staging takes no extra time as far as it overlaps with the batch on the device.
            times.staging.saturating_sub(start - now) + times.device + times.readback
        };
        let growth = if is_gpu { BatchGrowth::Flat } else { BatchGrowth::Proportional };
        let latency = |shape| total(self.latency.recent_estimate(shape, growth, now));
        let limits = BatchLimits { layout, round_up_size: is_gpu, start, latency: &latency, overtaken };
        let mut max_useful_rows = |request: &QueuedRequest| {
            // A GPU gains from any batch that fits.
            let row_shapes = layout.filter(|_| !is_gpu).and_then(|layout| request.row_shapes(layout));
            row_shapes.map_or(usize::MAX, |shapes| self.model.max_useful_rows(&shapes))
        };

        let mut backlog = replica.queue.lock_backlog();
        let min_latency = |shape| total(self.latency.lower_bound(shape, now));
        let late = backlog.shed_late(&limits, self.latency.longest(), &min_latency);
        let batch = backlog.take_batch(&limits, &mut max_useful_rows);
        drop(backlog);
        if !late.is_empty() {
            let name = replica.name();
            let error = error!(DeadlineExceeded, "model \"{name}\" could not have answered in the time that was left");
            replica.queue.answer_all(late.iter().map(|part| (&*part.request, Err(error.clone()))));
        }
        batch.inspect(|batch| replica.queue.mark_batched(&batch.parts))
    }
}
