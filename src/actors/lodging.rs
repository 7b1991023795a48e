//! A model's runner on its actor's thread: every call into it, its memory under the budget, and what others see of it.

use std::sync::Arc;

use super::attic::Shelf;
use super::blueprint::Blueprint;
use super::instance::Instance;
use super::residents::{Lease, Occupant};
use super::shared::Shared;
use crate::backend::{BatchedInput, Device, IoSlot, Release, Runner, RunnerStatus, Shapes};
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::process::catch_panic;
use crate::process::{self, log};
use crate::tensor::Tensor;

/// Fields drop in this order, also in an unwind: the memory is free before anyone is told so.
pub struct Lodging {
    runner: Box<dyn Runner>,
    lease: Arc<Lease>,
    shelf: Option<Shelf>,
    /// As last published.
    pub status: RunnerStatus,
    /// Why the runner can no longer be used: it has panicked, or its device is lost.
    pub broken: Option<Error>,
    /// Whether the load is over. From then on the stall limit holds, and coming to the device is a page-in.
    pub serving: bool,
    blueprint: Arc<Blueprint>,
    device: Arc<dyn Device>,
    instance: Arc<Instance>,
    shared: Arc<Shared>,
}

impl Lodging {
    pub fn new(
        runner: Box<dyn Runner>,
        lease: Lease,
        blueprint: Arc<Blueprint>,
        device: Arc<dyn Device>,
        instance: Arc<Instance>,
        shared: Arc<Shared>,
    ) -> Self {
        let status = runner.status();
        let lease = Arc::new(lease);
        Self { runner, lease, shelf: None, status, broken: None, serving: false, blueprint, device, instance, shared }
    }

    /// Calls the runner unless it is broken, and notes if this breaks it.
    pub fn call<T>(&mut self, work: impl FnOnce(&mut dyn Runner) -> Result<T>) -> Result<T> {
        self.check()?;
        process::halt_if_exited();
        let outcome = catch_panic(|| work(&mut *self.runner));
        let panicked = outcome.is_err();
        outcome.flatten().map_err(|error| {
            let error = self.instance.diagnose(error, &*self.device);
            if panicked || error.kind() == ErrorKind::DeviceLost {
                self.broken = Some(error.clone());
            }
            error
        })
    }

    /// Gets `io_slot` ready to be staged: for these shapes, or for those that it was last turned to.
    pub fn settle(&mut self, io_slot: IoSlot, shapes: Option<&Shapes>) -> Result<()> {
        let outcome = self.move_in(io_slot, shapes);
        self.watch(true);
        // A new shape may have packed weights anew, even if it then failed. This copies none of them.
        self.blueprint.keep(self.runner.packed_model());
        self.publish();
        outcome
    }

    /// Whether the run in `io_slot` has stopped for want of memory, which [`settle`](Self::settle) gets.
    pub fn needs_memory(&self, io_slot: IoSlot) -> bool {
        self.runner.needs_memory(io_slot)
    }

    /// Runs made-up inputs during the load, without waiting for a turn on the device.
    pub fn warm_up(&mut self, inputs: Vec<Tensor>) -> Result<()> {
        let io_slot = IoSlot::default();
        let shapes: Vec<_> = inputs.iter().map(|input| input.shape().to_vec()).collect();
        self.settle(io_slot, Some(&shapes))?;
        self.call(|runner| runner.stage(io_slot, inputs.into_iter().map(BatchedInput::from).collect()))?;
        while !self.call(|runner| runner.launch(io_slot, 1).and_then(|()| runner.land(io_slot)))? {
            if self.needs_memory(io_slot) {
                self.settle(io_slot, None)?;
            }
        }
        self.call(|runner| runner.collect(io_slot)).map(drop)
    }

    /// Gives the working memory on the host back to the system.
    pub fn trim(&mut self) {
        // A broken runner's memory comes back with its unload.
        if self.broken.is_none() {
            self.runner.trim();
            self.publish();
        }
    }

    /// Frees what the failed run in `io_slot` still holds of the host's memory.
    pub fn abandon(&mut self, io_slot: IoSlot) {
        self.runner.abandon(io_slot);
    }

    /// The most rows of these shapes that are worth running together.
    pub fn batch_limit(&mut self, row: &Shapes) -> usize {
        self.call(|runner| Ok(runner.batch_limit(row))).unwrap_or(1)
    }

    pub fn is_asked(&self) -> bool {
        self.lease.asked().is_some()
    }

    /// Gives up what another model has asked for, if one has.
    pub fn oblige(&mut self) {
        if let Some(what) = self.lease.asked() {
            self.release(what);
        }
    }

    /// Tells the model's handles of any change.
    pub fn publish(&mut self) {
        let status = self.runner.status();
        if self.status == status {
            return;
        }
        let model = &self.instance.model;
        let before = std::mem::replace(&mut self.status, status.clone());
        let host_memory_changed = before.host_memory.bytes != status.host_memory.bytes;
        let moved = self.serving && before.parked != status.parked;
        let parked = status.parked;
        if moved {
            if parked { &model.meters.evictions } else { &model.meters.page_ins }.increment();
        }
        if status.saturated_runs > before.saturated_runs && model.meters.count_saturation() {
            log!(
                warn,
                model = model.name,
                "a value was too large for f16 and was stored as ±65504, so answers may be wrong; f32 avoids that"
            );
        }
        model.update(self.instance.serial, status);
        self.instance.generation.mirror_memory();
        if host_memory_changed && self.instance.generation.identity.is_gpu() {
            self.shared.mirror_cpu_memory();
        }
        if moved {
            log!(
                debug,
                model = model.name,
                "the model {}",
                if parked { "was parked" } else { "is back on its device" }
            );
        }
    }

    fn check(&self) -> Result<()> {
        match &self.broken {
            Some(cause) if cause.kind() == ErrorKind::DeviceLost => Err(cause.clone()),
            Some(cause) => Err(error!(ModelUnavailable, "the model must be restarted: {cause}")),
            None => Ok(()),
        }
    }

    fn move_in(&mut self, io_slot: IoSlot, shapes: Option<&Shapes>) -> Result<()> {
        let need = self.call(|runner| {
            let Some(shapes) = shapes else { return Ok(Some(runner.appetite(io_slot))) };
            runner.prepare(io_slot, shapes)?;
            Ok((!runner.select(io_slot, shapes)).then(|| runner.appetite(io_slot)))
        })?;
        // A new shape that fits what the model holds waits in no line.
        let Some(need) = need else { return Ok(()) };
        let capacity = self.device.status().capacity_bytes;
        let limit = self.instance.generation.identity.stall_limit;
        self.watch(false);
        self.lease.clone().lodge(&mut Seeker(self, io_slot), need, capacity, limit)?;
        self.watch(true);
        self.shelf = None;
        self.call(|runner| runner.upload())
    }

    fn release(&mut self, what: Release) {
        self.watch(true);
        if let Err(error) = self.call(|runner| runner.release(what)) {
            log!(warn, model = self.instance.model.name, "the model could not make room: {error}");
        }
        self.watch(false);
        self.publish();
        // A broken runner's memory comes back with its unload, which the asker then goes on waiting for.
        self.report(self.broken.is_none());
        if self.status.parked && self.shelf.is_none() {
            self.blueprint.keep(self.runner.packed_model());
            self.shelf = Some(self.shared.attic.store(self.runner.packed_model()));
        }
    }

    /// Tells the device's other models what they could ask this one for. They take its spare host memory by themselves.
    fn report(&self, released: bool) {
        let status = self.runner.status();
        self.lease.report(status.weight_bytes, status.device_working_bytes(), released);
    }

    /// Waiting for other models is no stall of the device.
    fn watch(&self, working: bool) {
        if working && self.serving { self.instance.work() } else { self.instance.rest() }
    }
}

struct Seeker<'a>(&'a mut Lodging, IoSlot);

impl Occupant for Seeker<'_> {
    fn allocate(&mut self) -> Result<()> {
        let Self(lodging, io_slot) = self;
        lodging.watch(true);
        let outcome = lodging.call(|runner| runner.allocate(*io_slot));
        lodging.watch(false);
        lodging.report(false);
        outcome
    }

    fn release(&mut self, what: Release) {
        self.0.release(what);
    }

    fn persist(&self) -> Result<()> {
        self.0.check()?;
        ensure!(!self.0.instance.is_dismissed(), ModelUnavailable, "the model was taken off its device");
        Ok(())
    }
}
