//! A model on a scripted device.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::{MODEL_BYTES, ScriptedCall, ScriptedDevice};
use crate::backend::{
    BackendRunner, BatchExecution, BatchedInput, Charge, FaultSite, HostMemory, IoSlot, LiveObject, ModelMemory,
    ObjectKind, Planning, Release, RunControl, RunProgress, RunnerStatus, Shapes,
};
use crate::device::{Precision, Tier};
use crate::error::{Result, ensure};
use crate::tensor::Tensor;
use crate::weights::PackedModel;

pub struct ScriptedRunner {
    device: Arc<ScriptedDevice>,
    /// Computes the answers.
    arithmetic: Box<dyn BackendRunner>,
    precision: Precision,
    weights: Option<(Charge, LiveObject)>,
    working: Option<Charge>,
    /// The size of the first input's first axis, by I/O slot.
    rows: [usize; 2],
    /// The slices of the run in flight that have not finished.
    slices_left: usize,
    is_busy: bool,
    _live: LiveObject,
}

impl ScriptedRunner {
    pub(super) fn new(
        device: Arc<ScriptedDevice>,
        arithmetic: Box<dyn BackendRunner>,
        precision: Precision,
        live: LiveObject,
    ) -> Self {
        Self {
            device,
            arithmetic,
            precision,
            weights: None,
            working: None,
            rows: [0; 2],
            slices_left: 0,
            is_busy: false,
            _live: live,
        }
    }

    fn working_bytes(&self) -> u64 {
        self.working.as_ref().map_or(0, Charge::bytes)
    }

    fn needed_bytes(&self, io_slot: IoSlot) -> u64 {
        self.rows[io_slot.index()] as u64 * self.device.script.row_bytes.load(Ordering::SeqCst)
    }
}

impl Planning for ScriptedRunner {
    fn plan(&mut self, io_slot: IoSlot, shapes: &Shapes) -> Result<()> {
        self.device.pass(FaultSite::Plan)?;
        self.try_bind(io_slot, shapes);
        Ok(())
    }

    fn try_bind(&mut self, io_slot: IoSlot, shapes: &Shapes) -> bool {
        self.rows[io_slot.index()] = shapes.iter().flatten().next().copied().unwrap_or(1);
        self.weights.is_some()
            && self.working_bytes() >= self.needed_bytes(io_slot)
            && self.arithmetic.try_bind(io_slot, shapes)
    }
}

impl ModelMemory for ScriptedRunner {
    fn required_bytes(&self, io_slot: IoSlot) -> u64 {
        MODEL_BYTES + self.needed_bytes(io_slot)
    }

    fn allocate(&mut self, io_slot: IoSlot) -> Result<()> {
        let ScriptedDevice { account, script, diagnostics, .. } = &*self.device;
        self.device.pass(FaultSite::Allocate)?;
        if self.weights.is_none() {
            let others = account.status().memory_bytes / MODEL_BYTES;
            ensure!(others < script.max_models.load(Ordering::SeqCst), OutOfMemory, "the scripted device is full");
            self.weights = Some((account.charge(MODEL_BYTES)?, diagnostics.leaks.track(ObjectKind::Buffer)));
        }
        let needed = self.needed_bytes(io_slot);
        if self.working_bytes() < needed {
            self.working = None;
            self.working = Some(account.charge(needed)?);
        }
        self.arithmetic.allocate(io_slot)
    }

    fn upload(&mut self) -> Result<()> {
        self.arithmetic.upload()
    }

    fn release(&mut self, release: Release) -> Result<()> {
        self.working = None;
        if release == Release::All && self.weights.take().is_some() {
            self.device.script.note(ScriptedCall::Park);
        }
        self.arithmetic.release(release)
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

impl BatchExecution for ScriptedRunner {
    fn stage(&mut self, io_slot: IoSlot, inputs: Vec<BatchedInput>, _: Arc<RunControl>) -> Result<()> {
        self.device.pass(FaultSite::Allocate)?;
        // The arithmetic stands for submitted work, which nothing can stop.
        self.arithmetic.stage(io_slot, inputs, Arc::default())
    }

    fn submit(&mut self, io_slot: IoSlot, slices: usize) -> Result<()> {
        let left = std::mem::take(&mut self.slices_left);
        if left == 0 {
            self.device.script.note(ScriptedCall::Run(self.rows[io_slot.index()]));
        }
        self.device.pass(FaultSite::Submit)?;
        self.slices_left = if left == 0 { slices } else { left };
        self.is_busy = true;
        Ok(())
    }

    fn is_busy(&self) -> bool {
        self.is_busy
    }

    fn wait(&mut self, io_slot: IoSlot) -> Result<RunProgress> {
        let left = std::mem::take(&mut self.slices_left).saturating_sub(1);
        self.is_busy = false;
        self.device.pass(FaultSite::Wait)?;
        self.slices_left = left;
        if left > 0 { Ok(RunProgress::SubmitAgain) } else { self.arithmetic.wait(io_slot) }
    }

    fn read_outputs(&mut self, io_slot: IoSlot) -> Result<Vec<Tensor>> {
        self.arithmetic.read_outputs(io_slot)
    }

    fn abort_run(&mut self, io_slot: IoSlot) {
        self.slices_left = 0;
        self.arithmetic.abort_run(io_slot);
    }
}

impl Drop for ScriptedRunner {
    fn drop(&mut self) {
        self.device.script.note(ScriptedCall::Unload);
        self.device.script.pause(Some(FaultSite::Allocate));
    }
}
