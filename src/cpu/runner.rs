//! One model on the CPU: an interpreter with all its weights packed, and the memory that its runs need.

use std::sync::Arc;

use super::budget::WeightCharge;
use super::device::CpuDevice;
use super::estimate::{MemoryEstimate, PeakCache};
use super::interpreter::Interpreter;
use super::memory::{WorkingMemory, counted_bytes};
use super::tiles::TilePlan;
use crate::backend::{BatchedInput, HostMemory, IoSlot, LiveObject, ObjectKind, Release, Runner, RunnerStatus, Shapes};
use crate::device::Precision;
use crate::error::{Result, error};
use crate::graph::{Graph, ValueId};
use crate::tensor::Tensor;
use crate::weights::PackedModel;

/// A batch may always take this much working memory, and as much as the model's weights. Merging saves the overhead of
/// a run and the reading of the weights, and both are small beside a batch of that size.
const BATCH_BYTES: u64 = 32 << 20;
/// Many threads need a larger batch to have enough work each.
const BATCH_BYTES_FOR_EACH_THREAD: u64 = 4 << 20;

pub struct CpuRunner {
    /// `None` while the model is parked.
    interpreter: Option<Interpreter>,
    memory: Arc<WorkingMemory>,
    peaks: PeakCache,
    packed_model: PackedModel,
    runs: [Run; 2],
    nodes: Vec<usize>,
    inputs: Vec<ValueId>,
    outputs: Vec<ValueId>,
    weight_bytes: u64,
    fallbacks: Arc<[String]>,
    weights: Option<WeightCharge>,
    device: Arc<CpuDevice>,
    _live: LiveObject,
}

/// The run in one I/O slot.
#[derive(Default)]
struct Run {
    inputs: Vec<BatchedInput>,
    outputs: Vec<Tensor>,
    /// The working memory that it is known to need.
    working_bytes: u64,
    /// Set if it would not fit in one piece.
    tiles: Option<TilePlan>,
    /// It found no room, and starts again after `allocate`.
    needs_memory: bool,
}

impl CpuRunner {
    pub fn new(device: Arc<CpuDevice>, graph: Arc<Graph>, precision: Option<Precision>) -> Result<Self> {
        let memory = WorkingMemory::recycling(device.cpu_pool.budget(), Some(device.diagnostics.clone()));
        let interpreter = Interpreter::packed(device.cpu_pool.clone(), graph.clone(), memory.clone())?;
        let note = (precision == Some(Precision::F16)).then(|| "f16 was asked for; the CPU computes in f32".into());
        Ok(Self {
            nodes: (0..graph.nodes().len()).collect(),
            inputs: graph.inputs().iter().map(|port| port.value).collect(),
            outputs: graph.outputs().iter().map(|port| port.value).collect(),
            weight_bytes: interpreter.weight_bytes() as u64,
            fallbacks: note.into_iter().collect(),
            interpreter: Some(interpreter),
            memory,
            peaks: PeakCache::default(),
            packed_model: PackedModel::new(graph),
            runs: Default::default(),
            weights: None,
            _live: device.diagnostics.leaks.track(ObjectKind::Runner),
            device,
        })
    }

    /// The working memory that the budget leaves to this model alone.
    fn room(&self) -> u64 {
        self.device.cpu_pool.budget().bytes().saturating_sub(self.weight_bytes)
    }

    fn estimate(&mut self, shapes: &Shapes) -> u64 {
        if !self.device.cpu_pool.budget().is_limited() {
            return 0;
        }
        self.peaks.get(shapes, || MemoryEstimate::of_graph(self.packed_model.stripped_graph(), shapes))
    }

    /// Notes that the run in `io_slot` needs `bytes`. If they could never fit, it is tiled where that helps.
    fn require(&mut self, io_slot: IoSlot, bytes: u64, shapes: &Shapes) {
        let room = self.room();
        let run = &mut self.runs[io_slot.index()];
        run.working_bytes = bytes;
        if bytes > room && run.tiles.is_none() {
            run.tiles = TilePlan::plan(self.packed_model.stripped_graph(), shapes, room);
            run.working_bytes = run.tiles.as_ref().map_or(bytes, |tiles| tiles.peak_bytes);
        }
    }

    fn compute(&mut self, io_slot: IoSlot) -> Result<Vec<Tensor>> {
        let run = &self.runs[io_slot.index()];
        let interpreter = self.interpreter.as_mut().ok_or_else(|| error!(Internal, "a parked model was run"))?;
        let merged = run.inputs.iter().filter(|input| input.pieces().len() > 1);
        let _merged =
            self.memory.charge_scratch(merged.map(|it| counted_bytes(it.pieces()[0].dtype(), it.shape())).sum())?;
        let given = self.inputs.iter().zip(&run.inputs).map(|(&id, input)| Ok((id, input.clone().join()?.into())));
        interpreter.compute(&self.nodes, given.collect::<Result<_>>()?, &self.outputs, run.tiles.as_ref())
    }
}

impl Runner for CpuRunner {
    fn select(&mut self, io_slot: IoSlot, shapes: &Shapes) -> bool {
        self.runs[io_slot.index()] = Run::default();
        let bytes = self.estimate(shapes);
        self.require(io_slot, bytes, shapes);
        self.weights.is_some() && self.interpreter.is_some()
    }

    fn prepare(&mut self, io_slot: IoSlot, shapes: &Shapes) -> Result<()> {
        self.select(io_slot, shapes);
        Ok(())
    }

    fn appetite(&self, io_slot: IoSlot) -> u64 {
        self.weight_bytes.saturating_add(self.runs[io_slot.index()].working_bytes)
    }

    fn allocate(&mut self, io_slot: IoSlot) -> Result<()> {
        let budget = self.device.cpu_pool.budget();
        let run = &mut self.runs[io_slot.index()];
        let timeout = self.device.stall_limit;
        self.memory.release();
        if self.weights.is_some() {
            self.memory.reserve(budget.charge(run.working_bytes, timeout)?);
        } else {
            let (weights, working) = budget.charge_with_weights(self.weight_bytes, run.working_bytes, timeout)?;
            self.weights = Some(weights);
            self.memory.reserve(working);
        }
        run.needs_memory = false;
        Ok(())
    }

    fn upload(&mut self) -> Result<()> {
        if self.interpreter.is_none() {
            self.packed_model = PackedModel::new(self.packed_model.full_graph()?);
            let graph = self.packed_model.stripped_graph().clone();
            self.interpreter = Some(Interpreter::packed(self.device.cpu_pool.clone(), graph, self.memory.clone())?);
        }
        Ok(())
    }

    fn stage(&mut self, io_slot: IoSlot, inputs: Vec<BatchedInput>) -> Result<()> {
        self.runs[io_slot.index()].inputs = inputs;
        Ok(())
    }

    fn launch(&mut self, _: IoSlot, _: usize) -> Result<()> {
        Ok(())
    }

    fn land(&mut self, io_slot: IoSlot) -> Result<bool> {
        if !self.memory.try_reserve(self.runs[io_slot.index()].working_bytes) {
            self.runs[io_slot.index()].needs_memory = true;
            return Ok(false);
        }
        let outputs = self.compute(io_slot);
        let shortage = self.memory.end_run().filter(|_| outputs.is_err());
        let run = &mut self.runs[io_slot.index()];
        if let Some(bytes) = shortage {
            run.needs_memory = true;
            let shapes: Vec<_> = run.inputs.iter().map(|input| input.shape().to_vec()).collect();
            self.require(io_slot, bytes, &shapes);
            return Ok(false);
        }
        run.inputs.clear();
        run.outputs = outputs?;
        Ok(true)
    }

    fn needs_memory(&self, io_slot: IoSlot) -> bool {
        self.runs[io_slot.index()].needs_memory
    }

    fn collect(&mut self, io_slot: IoSlot) -> Result<Vec<Tensor>> {
        Ok(std::mem::take(&mut self.runs[io_slot.index()].outputs))
    }

    fn abandon(&mut self, io_slot: IoSlot) {
        self.runs[io_slot.index()] = Run::default();
        self.memory.cancel_reservation();
    }

    fn batch_limit(&mut self, row: &Shapes) -> usize {
        let for_threads = BATCH_BYTES_FOR_EACH_THREAD * self.device.cpu_pool.threads() as u64;
        let batch_bytes = BATCH_BYTES.max(for_threads).max(self.weight_bytes).min(self.room() / 2);
        let rows = batch_bytes.checked_div(self.estimate(row)).and_then(|rows| usize::try_from(rows).ok());
        rows.unwrap_or(usize::MAX).max(1)
    }

    fn trim(&mut self) {
        self.memory.trim();
    }

    fn release(&mut self, what: Release) -> Result<()> {
        self.memory.release();
        if what == Release::All {
            self.weights = None;
            if self.interpreter.take().is_some() {
                self.packed_model = PackedModel::of_constants(self.packed_model.stripped_graph().clone())?;
            }
        }
        Ok(())
    }

    fn packed_model(&self) -> PackedModel {
        self.packed_model.clone()
    }

    fn status(&self) -> RunnerStatus {
        let host_memory = HostMemory::read(self.memory.gauge());
        RunnerStatus {
            precision: Precision::F32,
            tier: None,
            parked: self.weights.is_none(),
            weight_bytes: if self.weights.is_some() { self.weight_bytes } else { 0 },
            working_bytes: host_memory.bytes,
            host_memory,
            plans: 0,
            dispatches: 0,
            saturated_runs: 0,
            fallbacks: self.fallbacks.clone(),
        }
    }
}
