//! One model on the CPU: an interpreter with all its weights packed, and the memory that its runs need.

use std::sync::Arc;

use super::background::BackgroundRun;
use super::budget::WeightCharge;
use super::estimate::{MemoryEstimate, PeakCache};
use super::interpreter::Interpreter;
use super::memory::WorkingMemory;
use super::resources::CpuResources;
use super::tiles::TilePlan;
use crate::backend::{
    BatchExecution, BatchedInput, HostMemory, IoSlot, LiveObject, ModelMemory, ObjectKind, Planning, Release,
    RunControl, RunProgress, RunnerStatus, Shapes, shapes_of,
};
use crate::device::Precision;
use crate::error::{Result, error};
use crate::graph::Graph;
use crate::tensor::Tensor;
use crate::weights::{OnRepack, PackedModel};

/// A batch may always take this much working memory, and as much as the model's weights. Merging saves the overhead of
/// a run and the reading of the weights, and both are small beside a batch of that size.
const BATCH_BYTES: u64 = 32 << 20;
/// Many threads need a larger batch to have enough work each.
const BATCH_BYTES_FOR_EACH_THREAD: u64 = 4 << 20;

pub struct CpuRunner {
    /// By I/O slot. The second slot is for a batch that overtakes the one in the first. Dropped first, so that a run in
    /// the background has stopped before anything is freed.
    runs: [CpuRun; 2],
    /// By I/O slot.
    memories: [Arc<WorkingMemory>; 2],
    /// `None` while the model is parked.
    interpreter: Option<Interpreter>,
    peaks: PeakCache,
    packed_model: PackedModel,
    weight_bytes: u64,
    fallbacks: Arc<[String]>,
    weights: Option<WeightCharge>,
    resources: Arc<CpuResources>,
    _live: LiveObject,
}

/// The run in one I/O slot.
#[derive(Default)]
struct CpuRun {
    inputs: Vec<BatchedInput>,
    /// `None` between runs.
    control: Option<Arc<RunControl>>,
    background: Option<BackgroundRun<Attempt>>,
    /// The end of a run in the background, until it is waited for.
    attempt: Option<Attempt>,
    outputs: Vec<Tensor>,
    /// The working memory that the run is known to need.
    working_bytes: u64,
    /// Set if the run would not fit in memory without tiling.
    tiles: Option<Arc<TilePlan>>,
}

/// How one attempt at a run has ended.
enum Attempt {
    Ended(Result<Vec<Tensor>>),
    /// The run could not reserve the memory that it is known to need.
    NotStarted,
    /// The run has stopped midway, and needs at least this many bytes.
    NeedsMemory(u64),
}

impl CpuRun {
    fn join_background(&mut self) {
        if let Some(background) = self.background.take() {
            self.attempt = background.join();
        }
    }
}

impl CpuRunner {
    pub fn new(
        resources: Arc<CpuResources>,
        graph: Arc<Graph>,
        precision: Option<Precision>,
        on_repack: OnRepack,
    ) -> Result<Self> {
        let memory = WorkingMemory::recycling(resources.cpu_pool.budget(), Some(resources.diagnostics.clone()));
        let mut packed_model = PackedModel::new(graph);
        let interpreter =
            Interpreter::packed(resources.cpu_pool.clone(), &mut packed_model, memory.clone(), on_repack)?;
        let note = (precision == Some(Precision::F16)).then(|| "f16 was asked for; the CPU computes in f32".into());
        Ok(Self {
            weight_bytes: interpreter.weight_bytes() as u64,
            fallbacks: note.into_iter().collect(),
            interpreter: Some(interpreter),
            memories: [memory.sibling(), memory],
            peaks: PeakCache::default(),
            packed_model,
            runs: Default::default(),
            weights: None,
            _live: resources.diagnostics.leaks.track(ObjectKind::Runner),
            resources,
        })
    }

    /// The working memory that the budget leaves to this model alone.
    fn available_bytes(&self) -> u64 {
        self.resources.cpu_pool.budget().bytes().saturating_sub(self.weight_bytes)
    }

    fn estimate(&mut self, shapes: &Shapes) -> u64 {
        if !self.resources.cpu_pool.budget().is_limited() {
            return 0;
        }
        self.peaks.get(shapes, || MemoryEstimate::of_graph(self.packed_model.stripped_graph(), shapes))
    }

    /// Notes that the run in `io_slot` needs `bytes`. If they could never fit, it is tiled where that helps.
    fn require(&mut self, io_slot: IoSlot, bytes: u64, shapes: &Shapes) {
        let available_bytes = self.available_bytes();
        let run = &mut self.runs[io_slot.index()];
        run.working_bytes = bytes;
        if bytes > available_bytes && run.tiles.is_none() {
            run.tiles = TilePlan::plan(self.packed_model.stripped_graph(), shapes, available_bytes).map(Arc::new);
            run.working_bytes = run.tiles.as_ref().map_or(bytes, |tiles| tiles.peak_bytes);
        }
    }

    /// Returns a function that makes one attempt at the run in `io_slot`, on any thread.
    fn attempt(&self, io_slot: IoSlot) -> Result<impl FnOnce() -> Attempt + Send + use<>> {
        let memory = self.memories[io_slot.index()].clone();
        let interpreter = self.interpreter.as_ref().ok_or_else(|| error!(Internal, "a parked model was run"))?;
        let interpreter = interpreter.with_memory(memory.clone());
        let run = &self.runs[io_slot.index()];
        let inputs = run.inputs.clone();
        let control = run.control.clone().unwrap_or_default();
        let tiles = run.tiles.clone();
        let working_bytes = run.working_bytes;
        Ok(move || {
            if !memory.try_reserve(working_bytes) {
                return Attempt::NotStarted;
            }
            let outputs = interpreter.compute_batch(&inputs, tiles.as_deref(), &control);
            match memory.end_run() {
                Some(bytes) if outputs.is_err() => Attempt::NeedsMemory(bytes),
                _ => Attempt::Ended(outputs),
            }
        })
    }
}

impl Planning for CpuRunner {
    fn plan(&mut self, io_slot: IoSlot, shapes: &Shapes) -> Result<()> {
        self.try_bind(io_slot, shapes);
        Ok(())
    }

    fn try_bind(&mut self, io_slot: IoSlot, shapes: &Shapes) -> bool {
        self.runs[io_slot.index()] = CpuRun::default();
        let bytes = self.estimate(shapes);
        self.require(io_slot, bytes, shapes);
        self.weights.is_some() && self.interpreter.is_some()
    }

    fn max_useful_rows(&mut self, row_shapes: &Shapes) -> usize {
        let for_threads = BATCH_BYTES_FOR_EACH_THREAD * self.resources.cpu_pool.threads() as u64;
        let batch_bytes = BATCH_BYTES.max(for_threads).max(self.weight_bytes).min(self.available_bytes() / 2);
        let rows = batch_bytes.checked_div(self.estimate(row_shapes)).and_then(|rows| usize::try_from(rows).ok());
        rows.unwrap_or(usize::MAX).max(1)
    }
}

impl ModelMemory for CpuRunner {
    fn required_bytes(&self, io_slot: IoSlot) -> u64 {
        self.weight_bytes.saturating_add(self.runs[io_slot.index()].working_bytes)
    }

    fn allocate(&mut self, io_slot: IoSlot) -> Result<()> {
        let budget = self.resources.cpu_pool.budget();
        let run = &mut self.runs[io_slot.index()];
        let timeout = self.resources.stall_limit;
        let memory = &self.memories[io_slot.index()];
        memory.release();
        if self.weights.is_some() {
            memory.reserve(budget.charge(run.working_bytes, timeout)?);
        } else {
            let (weights, working) = budget.charge_with_weights(self.weight_bytes, run.working_bytes, timeout)?;
            self.weights = Some(weights);
            memory.reserve(working);
        }
        Ok(())
    }

    fn upload(&mut self) -> Result<()> {
        if self.interpreter.is_none() {
            self.packed_model = PackedModel::new(self.packed_model.full_graph()?);
            let cpu_pool = self.resources.cpu_pool.clone();
            self.interpreter =
                Some(Interpreter::packed(cpu_pool, &mut self.packed_model, self.memories[0].clone(), &drop)?);
        }
        Ok(())
    }

    fn release(&mut self, release: Release) -> Result<()> {
        self.runs.iter_mut().for_each(CpuRun::join_background);
        self.memories.iter().for_each(|memory| memory.release());
        if release == Release::All {
            self.weights = None;
            if self.interpreter.take().is_some() {
                self.packed_model = PackedModel::of_constants(self.packed_model.full_graph()?)?;
            }
        }
        Ok(())
    }

    fn trim_host_memory(&mut self) {
        self.memories.iter().for_each(|memory| memory.trim());
    }

    fn packed_model(&self) -> PackedModel {
        self.packed_model.clone()
    }

    fn status(&self) -> RunnerStatus {
        let host_memory = HostMemory::read(self.memories[0].gauge());
        RunnerStatus {
            precision: Precision::F32,
            tier: None,
            parked: self.weights.is_none(),
            weight_bytes: if self.weights.is_some() { self.weight_bytes } else { 0 },
            working_bytes: host_memory.bytes,
            host_memory,
            plans: 0,
            untuned_plans: 0,
            dispatches: 0,
            saturated_runs: 0,
            fallbacks: self.fallbacks.clone(),
        }
    }
}

impl BatchExecution for CpuRunner {
    fn stage(&mut self, io_slot: IoSlot, inputs: Vec<BatchedInput>, control: Arc<RunControl>) -> Result<()> {
        let run = &mut self.runs[io_slot.index()];
        run.inputs = inputs;
        run.control = Some(control);
        Ok(())
    }

    /// Only a run that may be overtaken starts here. Any other happens in `wait`.
    fn submit(&mut self, io_slot: IoSlot, _: usize) -> Result<()> {
        if let Some(control) = self.runs[io_slot.index()].control.as_ref().filter(|control| control.may_be_overtaken) {
            let background = BackgroundRun::spawn(control.clone(), &self.resources.diagnostics, self.attempt(io_slot)?);
            self.runs[io_slot.index()].background = background;
        }
        Ok(())
    }

    fn is_busy(&self) -> bool {
        self.runs.iter().filter_map(|run| run.background.as_ref()).any(|background| !background.is_done())
    }

    fn wait(&mut self, io_slot: IoSlot) -> Result<RunProgress> {
        self.runs[io_slot.index()].join_background();
        let attempt = match self.runs[io_slot.index()].attempt.take() {
            Some(attempt) => attempt,
            None => self.attempt(io_slot)?(),
        };
        let run = &mut self.runs[io_slot.index()];
        match attempt {
            Attempt::Ended(outputs) => {
                *run = CpuRun { outputs: outputs?, ..CpuRun::default() };
                Ok(RunProgress::Finished)
            }
            Attempt::NotStarted => Ok(RunProgress::OutOfMemory),
            Attempt::NeedsMemory(bytes) => {
                let shapes = shapes_of(&run.inputs);
                self.require(io_slot, bytes, &shapes);
                Ok(RunProgress::OutOfMemory)
            }
        }
    }

    fn read_outputs(&mut self, io_slot: IoSlot) -> Result<Vec<Tensor>> {
        Ok(std::mem::take(&mut self.runs[io_slot.index()].outputs))
    }

    fn abort_run(&mut self, io_slot: IoSlot) {
        self.runs[io_slot.index()] = CpuRun::default();
        self.memories[io_slot.index()].cancel_reservation();
    }
}
