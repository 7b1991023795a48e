//! A model's runner on its actor's thread: the calls into it, its memory under the budget, and its published status.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::context::ModelActorContext;
use crate::actors::threads::OnDrop;
use crate::backend::{
    Allocated, BatchedInput, Bound, IoSlot, NeedsMemory, NeedsPlan, Release, RunControl, RunDriver, RunStep, Runner,
    RunnerStatus, Shapes, shapes_of,
};
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::options::Priority;
use crate::process::{self, catch_panic, log, log_once};
use crate::registry::ModelSource;
use crate::residency::{Allocator, MemoryHolder, ParkedEntry, Registration};
use crate::scheduler::Notifier;
use crate::tensor::Tensor;

/// The fields drop in this order, also in an unwind, so the memory is free before the arbiter hears of it.
pub struct LoadedModel {
    _arm_stall_timer: OnDrop,
    runner: Runner,
    _disarm_stall_timer: OnDrop,
    registration: Rc<Registration>,
    parked: Option<ParkedEntry>,
    /// As last published.
    status: RunnerStatus,
    /// Why the runner can no longer be used: it has panicked, or its device is lost.
    failure: Option<Error>,
    /// Set once the load is over. From then on the stall limit holds, and an upload counts as a page-in.
    is_serving: bool,
    source: Arc<ModelSource>,
    context: Rc<ModelActorContext>,
}

impl LoadedModel {
    pub fn new(
        runner: Runner,
        source: Arc<ModelSource>,
        context: Rc<ModelActorContext>,
        on_eviction: Notifier,
    ) -> Self {
        let replica = context.replica();
        let registration = context.lease.arbiter.register(MemoryHolder {
            actor: context.handle.id,
            model_id: replica.model.id,
            is_pinned: replica.options.pinned,
            queue: replica.queue.clone(),
            on_eviction,
        });
        let status = runner.status();
        let registration = Rc::new(registration);
        let stall_limit = context.device_info().stall_limit;
        let [to_arm, to_disarm] = [(); 2].map(|()| context.handle.clone());
        Self {
            _arm_stall_timer: OnDrop::new(move || to_arm.arm_stall_timer(stall_limit)),
            runner,
            _disarm_stall_timer: OnDrop::new(move || to_disarm.disarm_stall_timer()),
            registration,
            parked: None,
            status,
            failure: None,
            is_serving: false,
            source,
            context,
        }
    }

    /// Uploads the weights, and runs each set of warm-up inputs without waiting at the device gate.
    pub fn finish_loading(&mut self, warm_ups: Vec<Vec<Tensor>>) -> Result<RunnerStatus> {
        self.ensure_resident(self.runner.first_upload())?;
        for inputs in warm_ups {
            self.warm_up(inputs).map_err(|error| error.context("warming up"))?;
        }
        self.publish_status();
        self.is_serving = true;
        Ok(self.status.clone())
    }

    /// Makes a call into the runner that may reach the driver. If it exceeds the stall limit, the device counts as lost.
    pub fn call_driver<T>(&mut self, work: impl FnOnce(&mut Runner) -> Result<T>) -> Result<T> {
        self.call_within(self.context.device_info().stall_limit, work)
    }

    pub fn is_broken(&self) -> bool {
        self.failure.is_some()
    }

    /// Has the supervisor replace this actor if its runner is broken.
    pub fn report_if_broken(&self) {
        if let Some(cause) = &self.failure {
            self.context.fail(cause);
        }
    }

    /// Binds `io_slot` to `shapes` if that needs no new plan and no more memory.
    pub fn try_bind(&mut self, io_slot: IoSlot, shapes: &Shapes) -> Result<Option<Bound>> {
        self.call(|runner| Ok(runner.try_bind(io_slot, shapes)))
    }

    /// Binds `io_slot` to `shapes`, planning, evicting other models and uploading as needed.
    pub fn bind(&mut self, io_slot: IoSlot, shapes: &Shapes) -> Result<Bound> {
        let bound = self.call_as_in_load(|runner| runner.plan(io_slot, shapes)).and_then(|planned| {
            // New shapes that fit in the memory that the model holds need not wait at the arbiter.
            match self.try_bind(io_slot, shapes)? {
                Some(bound) => Ok(bound),
                None => self.allocate_and_upload(planned),
            }
        });
        self.after_memory_change();
        bound
    }

    pub fn abort_run(&mut self, io_slot: IoSlot) {
        self.runner.abort_run(io_slot);
    }

    pub fn max_useful_rows(&mut self, row_shapes: &Shapes) -> usize {
        self.call(|runner| Ok(runner.max_useful_rows(row_shapes))).unwrap_or(1)
    }

    /// Takes a step in measuring the model's kernels, and says whether there was one. A failure costs only speed, unless
    /// it breaks the runner.
    pub fn tune(&mut self) -> bool {
        let has_tuned = self.call_driver(Runner::tune).unwrap_or_else(|error| {
            log!(debug, model = self.context.replica().name(), "a plan was not tuned: {error}");
            false
        });
        self.publish_status();
        self.report_if_broken();
        has_tuned
    }

    /// Gives the working memory on the host back to the system. A broken runner does so only when it is dropped.
    pub fn trim_host_memory(&mut self) {
        if !self.is_broken() {
            self.runner.trim_host_memory();
            self.publish_status();
        }
    }

    pub fn has_eviction_request(&self) -> bool {
        self.registration.requested_release().is_some()
    }

    /// Releases what another model has asked for, if one has.
    pub fn handle_eviction(&mut self) {
        if let Some(release) = self.registration.requested_release() {
            self.release(release);
        }
        self.report_if_broken();
    }

    pub fn status(&self) -> &RunnerStatus {
        &self.status
    }

    /// Brings the replica's statistics, the metrics and the log up to date with the runner.
    pub fn publish_status(&mut self) {
        let status = self.runner.status();
        if self.status == status {
            return;
        }
        let before = std::mem::replace(&mut self.status, status.clone());
        let context = &self.context;
        let replica = context.replica();
        let metrics = &replica.model.metrics;
        let was_parked = self.is_serving && status.parked && !before.parked;
        let was_paged_in = self.is_serving && !status.parked && before.parked;
        if was_parked {
            metrics.evictions.increment();
        } else if was_paged_in {
            metrics.page_ins.increment();
        }
        if status.saturated_runs > before.saturated_runs && metrics.count_saturation() {
            log!(
                warn,
                model = replica.name(),
                "a value was too large for f16 and was stored as ±65504, so answers may be wrong; f32 avoids that"
            );
        }
        replica.update_status(context.handle.id, status);
        context.handle.session.update_memory_gauges();
        if before.host_memory.bytes != self.status.host_memory.bytes && context.device_info().is_gpu() {
            context.engine.update_cpu_memory_gauges();
        }
        if was_parked || was_paged_in {
            let change = if was_parked { "was parked" } else { "is back on its device" };
            log!(debug, model = replica.name(), "the model {change}");
        }
    }

    fn warm_up(&mut self, inputs: Vec<Tensor>) -> Result<()> {
        let inputs: Vec<_> = inputs.into_iter().map(BatchedInput::from).collect();
        let bound = self.bind(IoSlot::default(), &shapes_of(&inputs))?;
        let handle = self.context.handle.clone();
        let control = RunControl::new(Priority::Normal, move || {
            ensure!(!handle.is_stopping(), ModelUnavailable, "the load was cancelled");
            Ok(())
        });
        let staged = self.call(|runner| runner.stage(bound, inputs, Arc::new(control)))?;
        self.run_to_end(staged).map(drop)
    }

    /// Makes a call that compiles, or moves all the weights. That may take as long as the model's load.
    fn call_as_in_load<T>(&mut self, work: impl FnOnce(&mut Runner) -> Result<T>) -> Result<T> {
        self.call_within(self.context.replica().options.timeout.max(self.context.device_info().stall_limit), work)
    }

    /// A load has its own timeout, so the stall timer runs only while the model serves.
    fn call_within<T>(&mut self, limit: Duration, work: impl FnOnce(&mut Runner) -> Result<T>) -> Result<T> {
        if self.is_serving {
            self.context.handle.arm_stall_timer(limit);
        }
        let result = self.call(work);
        self.context.handle.disarm_stall_timer();
        result
    }

    fn ensure_not_broken(&self) -> Result<()> {
        match &self.failure {
            Some(cause) if cause.kind() == ErrorKind::DeviceLost => Err(cause.clone()),
            Some(cause) => Err(error!(ModelUnavailable, "the model must be restarted: {cause}")),
            None => Ok(()),
        }
    }

    fn note_error(&mut self, error: Error, is_panic: bool) -> Error {
        let error = self.context.classify(error);
        if is_panic || error.kind() == ErrorKind::DeviceLost {
            self.failure = Some(error.clone());
        }
        error
    }

    fn allocate_and_upload<Next>(&mut self, run: NeedsMemory<Next>) -> Result<Next> {
        let allocated = self.allocate(run.io_slot())?;
        self.call_as_in_load(|runner| runner.upload(run, allocated))
    }

    /// Allocates through the device's arbiter, which may wait for other models.
    fn allocate(&mut self, io_slot: IoSlot) -> Result<Allocated> {
        let bytes = self.call(|runner| Ok(runner.required_bytes(io_slot)))?;
        let capacity = self.context.lease.device.status().capacity_bytes.unwrap_or(u64::MAX);
        let timeout = self.context.device_info().stall_limit;
        let registration = self.registration.clone();
        let mut request = AllocationRequest { model: self, io_slot, allocated: None };
        registration.reserve(&mut request, bytes, capacity, timeout)?;
        let allocated =
            request.allocated.ok_or_else(|| error!(Internal, "the model is not registered with its device"))?;
        self.parked = None;
        Ok(allocated)
    }

    fn after_memory_change(&mut self) {
        // New shapes may have repacked some weights, even if they then failed. This copies none of them.
        self.source.replace_weights(self.runner.packed_model());
        self.publish_status();
    }

    fn release(&mut self, release: Release) {
        if let Err(error) = self.call_driver(|runner| runner.release(release)) {
            let replica = self.context.replica();
            log_once!(key: (replica.id, error.kind()), warn, model = replica.name(), "the model could not make room: {error}");
        }
        self.publish_status();
        // A broken runner's memory comes back with its unload, and the other model goes on waiting for that.
        self.report_holding(!self.is_broken());
        if self.status.parked && self.parked.is_none() {
            self.source.replace_weights(self.runner.packed_model());
            self.parked = Some(self.context.engine.parked.insert(self.runner.packed_model()));
        }
    }

    /// Tells the arbiter what this model could release. Spare host memory is left out, since others take it unasked.
    fn report_holding(&self, has_released: bool) {
        let status = self.runner.status();
        self.registration.report(status.weight_bytes, status.device_working_bytes(), has_released);
    }
}

impl RunDriver for LoadedModel {
    /// Calls the runner unless it is broken, and notes if this call breaks it. The call may take any time.
    fn call<T>(&mut self, work: impl FnOnce(&mut Runner) -> Result<T>) -> Result<T> {
        self.ensure_not_broken()?;
        process::block_if_process_exited();
        match catch_panic(|| work(&mut self.runner)) {
            Ok(Ok(value)) => Ok(value),
            Ok(Err(error)) => Err(self.note_error(error, false)),
            Err(panic) => Err(self.note_error(panic, true)),
        }
    }

    fn plan_next_stage(&mut self, run: NeedsPlan) -> Result<RunStep> {
        let next = self.call_as_in_load(|runner| runner.plan_next_stage(run));
        self.after_memory_change();
        next
    }

    /// This evicts other models if it must.
    fn ensure_resident<Next>(&mut self, run: NeedsMemory<Next>) -> Result<Next> {
        let next = self.allocate_and_upload(run);
        self.after_memory_change();
        next
    }
}

/// A model that waits at the arbiter for the memory of a run.
struct AllocationRequest<'a> {
    model: &'a mut LoadedModel,
    io_slot: IoSlot,
    allocated: Option<Allocated>,
}

impl Allocator for AllocationRequest<'_> {
    fn allocate(&mut self) -> Result<()> {
        let allocated = self.model.call_driver(|runner| runner.allocate(self.io_slot));
        self.model.report_holding(false);
        self.allocated = Some(allocated?);
        Ok(())
    }

    fn release(&mut self, release: Release) {
        self.model.release(release);
    }

    fn ensure_still_needed(&self) -> Result<()> {
        self.model.ensure_not_broken()?;
        ensure!(!self.model.context.handle.is_stopping(), ModelUnavailable, "the model was taken off its device");
        Ok(())
    }
}
