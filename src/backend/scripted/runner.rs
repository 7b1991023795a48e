//! A model on a scripted device.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::{Call, MODEL_BYTES, ScriptedDevice};
use crate::backend::{
    Charge, HostMemory, Lane, Live, Object, Release, Runner, RunnerStatus, Shapes, Site, Stack, Stash,
};
use crate::device::{Precision, Tier};
use crate::error::{Result, ensure};
use crate::tensor::Tensor;

pub struct ScriptedRunner {
    device: Arc<ScriptedDevice>,
    arithmetic: Box<dyn Runner>,
    precision: Precision,
    weights: Option<(Charge, Live)>,
    working: Option<(Charge, u64)>,
    /// By lane.
    rows: [usize; 2],
    /// The slices of the run in flight that have not landed.
    slices: usize,
    busy: bool,
    _live: Live,
}

impl ScriptedRunner {
    pub(super) fn new(
        device: Arc<ScriptedDevice>,
        arithmetic: Box<dyn Runner>,
        precision: Precision,
        live: Live,
    ) -> Self {
        let (weights, working, rows, slices, busy) = Default::default();
        Self { device, arithmetic, precision, weights, working, rows, slices, busy, _live: live }
    }

    fn working_bytes(&self) -> u64 {
        self.working.as_ref().map_or(0, |working| working.1)
    }

    fn needed_bytes(&self, lane: Lane) -> u64 {
        self.rows[lane.index()] as u64 * self.device.script.row_bytes.load(Ordering::SeqCst)
    }
}

impl Runner for ScriptedRunner {
    fn select(&mut self, lane: Lane, shapes: &Shapes) -> bool {
        self.rows[lane.index()] = shapes.iter().flatten().next().copied().unwrap_or(1);
        self.weights.is_some()
            && self.working_bytes() >= self.needed_bytes(lane)
            && self.arithmetic.select(lane, shapes)
    }

    fn prepare(&mut self, lane: Lane, shapes: &Shapes) -> Result<()> {
        self.select(lane, shapes);
        Ok(())
    }

    fn appetite(&self, lane: Lane) -> u64 {
        MODEL_BYTES + self.needed_bytes(lane)
    }

    fn allocate(&mut self, lane: Lane) -> Result<()> {
        let ScriptedDevice { account, script, seams, .. } = &*self.device;
        self.device.pass(Site::Allocate)?;
        if self.weights.is_none() {
            let others = account.status().memory_bytes / MODEL_BYTES;
            ensure!(others < script.room.load(Ordering::SeqCst), OutOfMemory, "the scripted device is full");
            self.weights = Some((account.charge(MODEL_BYTES)?, seams.track(Object::Buffer)));
        }
        let needed = self.needed_bytes(lane);
        if self.working_bytes() < needed {
            self.working = None;
            self.working = Some((account.charge(needed)?, needed));
        }
        self.arithmetic.allocate(lane)
    }

    fn upload(&mut self) -> Result<()> {
        self.arithmetic.upload()
    }

    fn stage(&mut self, lane: Lane, inputs: Vec<Stack>) -> Result<()> {
        self.device.pass(Site::Allocate)?;
        self.arithmetic.stage(lane, inputs)
    }

    fn launch(&mut self, lane: Lane, slices: usize) -> Result<()> {
        let left = std::mem::take(&mut self.slices);
        if left == 0 {
            self.device.script.note(Call::Run(self.rows[lane.index()]));
        }
        self.device.pass(Site::Submit)?;
        self.slices = if left == 0 { slices } else { left };
        self.busy = true;
        Ok(())
    }

    fn is_busy(&self) -> bool {
        self.busy
    }

    fn land(&mut self, lane: Lane) -> Result<bool> {
        let left = std::mem::take(&mut self.slices).saturating_sub(1);
        self.busy = false;
        self.device.pass(Site::Wait)?;
        self.slices = left;
        Ok(left == 0 && self.arithmetic.land(lane)?)
    }

    fn collect(&mut self, lane: Lane) -> Result<Vec<Tensor>> {
        self.arithmetic.collect(lane)
    }

    fn release(&mut self, what: Release) -> Result<()> {
        self.working = None;
        if what == Release::All && self.weights.take().is_some() {
            self.device.script.note(Call::Park);
        }
        self.arithmetic.release(what)
    }

    fn stash(&self) -> Stash {
        self.arithmetic.stash()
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
        self.device.script.pause(Some(Site::Allocate));
    }
}
