//! A model on a scripted device.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::{Call, MODEL_BYTES, ScriptedDevice};
use crate::backend::{
    BatchedInput, Charge, FaultSite, HostMemory, IoSlot, LiveObject, ObjectKind, Release, Runner, RunnerStatus, Shapes,
};
use crate::device::{Precision, Tier};
use crate::error::{Result, ensure};
use crate::tensor::Tensor;
use crate::weights::PackedModel;

pub struct ScriptedRunner {
    device: Arc<ScriptedDevice>,
    arithmetic: Box<dyn Runner>,
    precision: Precision,
    weights: Option<(Charge, LiveObject)>,
    working: Option<(Charge, u64)>,
    /// By I/O slot.
    rows: [usize; 2],
    /// The slices of the run in flight that have not landed.
    slices: usize,
    busy: bool,
    _live: LiveObject,
}

impl ScriptedRunner {
    pub(super) fn new(
        device: Arc<ScriptedDevice>,
        arithmetic: Box<dyn Runner>,
        precision: Precision,
        live: LiveObject,
    ) -> Self {
        let (weights, working, rows, slices, busy) = Default::default();
        Self { device, arithmetic, precision, weights, working, rows, slices, busy, _live: live }
    }

    fn working_bytes(&self) -> u64 {
        self.working.as_ref().map_or(0, |working| working.1)
    }

    fn needed_bytes(&self, io_slot: IoSlot) -> u64 {
        self.rows[io_slot.index()] as u64 * self.device.script.row_bytes.load(Ordering::SeqCst)
    }
}

impl Runner for ScriptedRunner {
    fn select(&mut self, io_slot: IoSlot, shapes: &Shapes) -> bool {
        self.rows[io_slot.index()] = shapes.iter().flatten().next().copied().unwrap_or(1);
        self.weights.is_some()
            && self.working_bytes() >= self.needed_bytes(io_slot)
            && self.arithmetic.select(io_slot, shapes)
    }

    fn prepare(&mut self, io_slot: IoSlot, shapes: &Shapes) -> Result<()> {
        self.select(io_slot, shapes);
        Ok(())
    }

    fn appetite(&self, io_slot: IoSlot) -> u64 {
        MODEL_BYTES + self.needed_bytes(io_slot)
    }

    fn allocate(&mut self, io_slot: IoSlot) -> Result<()> {
        let ScriptedDevice { account, script, diagnostics, .. } = &*self.device;
        self.device.pass(FaultSite::Allocate)?;
        if self.weights.is_none() {
            let others = account.status().memory_bytes / MODEL_BYTES;
            ensure!(others < script.room.load(Ordering::SeqCst), OutOfMemory, "the scripted device is full");
            self.weights = Some((account.charge(MODEL_BYTES)?, diagnostics.leaks.track(ObjectKind::Buffer)));
        }
        let needed = self.needed_bytes(io_slot);
        if self.working_bytes() < needed {
            self.working = None;
            self.working = Some((account.charge(needed)?, needed));
        }
        self.arithmetic.allocate(io_slot)
    }

    fn upload(&mut self) -> Result<()> {
        self.arithmetic.upload()
    }

    fn stage(&mut self, io_slot: IoSlot, inputs: Vec<BatchedInput>) -> Result<()> {
        self.device.pass(FaultSite::Allocate)?;
        self.arithmetic.stage(io_slot, inputs)
    }

    fn launch(&mut self, io_slot: IoSlot, slices: usize) -> Result<()> {
        let left = std::mem::take(&mut self.slices);
        if left == 0 {
            self.device.script.note(Call::Run(self.rows[io_slot.index()]));
        }
        self.device.pass(FaultSite::Submit)?;
        self.slices = if left == 0 { slices } else { left };
        self.busy = true;
        Ok(())
    }

    fn is_busy(&self) -> bool {
        self.busy
    }

    fn land(&mut self, io_slot: IoSlot) -> Result<bool> {
        let left = std::mem::take(&mut self.slices).saturating_sub(1);
        self.busy = false;
        self.device.pass(FaultSite::Wait)?;
        self.slices = left;
        Ok(left == 0 && self.arithmetic.land(io_slot)?)
    }

    fn collect(&mut self, io_slot: IoSlot) -> Result<Vec<Tensor>> {
        self.arithmetic.collect(io_slot)
    }

    fn release(&mut self, what: Release) -> Result<()> {
        self.working = None;
        if what == Release::All && self.weights.take().is_some() {
            self.device.script.note(Call::Park);
        }
        self.arithmetic.release(what)
    }

    fn packed_model(&self) -> PackedModel {
        self.arithmetic.packed_model()
    }

    fn status(&self) -> RunnerStatus {
        RunnerStatus {
            precision: self.precision,
            tier: Some(Tier::Portable),
            parked: self.weights.is_none(),
            weight_bytes: if self.weights.is_some() { MODEL_BYTES } else { 0 },
            working_bytes: self.working_bytes(),
            host_memory: HostMemory::default(),
            fallbacks: Arc::default(),
            ..self.arithmetic.status()
        }
    }
}

impl Drop for ScriptedRunner {
    fn drop(&mut self) {
        self.device.script.note(Call::Unload);
        self.device.script.pause(Some(FaultSite::Allocate));
    }
}
