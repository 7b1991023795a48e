//! One model on a Vulkan device: its programs, its device memory, and the runs in its two I/O slots.

use std::rc::Rc;
use std::sync::Arc;

use super::api::Stream;
use super::counters::OnDevice;
use super::device_weights::DeviceWeights;
use super::gpu_run::GpuRun;
use super::guard;
use super::host_copy::{WriteTiming, prewake_for_read};
use super::io_map::IoMap;
use super::kernels::KernelTarget;
use super::program::{Bindings, Program};
use super::program_builder::ProgramBuilder;
use super::program_cache::{CachedProgram, ProgramCache, ProgramKey, Tuning, UntunedProgram};
use super::resources::DeviceResources;
use super::tuner::{Tuner, TuningProgress};
use super::workspace::Workspace;
use crate::backend::{
    BatchExecution, BatchedInput, IoSlot, LiveObject, ModelMemory, ObjectKind, Planning, Release, RunControl,
    RunProgress, RunnerStatus, Shapes,
};
use crate::cpu::Interpreter;
use crate::device::Precision;
use crate::error::{Result, ensure, error};
use crate::graph::Graph;
use crate::plan::Storage;
use crate::stats::KernelTime;
use crate::tensor::Tensor;
use crate::weights::{OnRepack, PackedModel};

pub struct VulkanRunner {
    /// Dropped first, so that the work in flight has finished before anything is freed.
    stream: Stream,
    on_device: Option<OnDevice>,
    programs: ProgramCache,
    /// By I/O slot.
    runs: [GpuRun; 2],
    workspace: Workspace,
    weights: DeviceWeights,
    is_resident: bool,
    saturated_runs: u64,
    /// Runs the nodes that are left to the CPU. The graph is the one that the interpreter was made for.
    interpreter: Option<(Arc<Graph>, Interpreter)>,
    program_builder: ProgramBuilder,
    resources: Arc<DeviceResources>,
    _free_spares: FreeSparesOnDrop,
    _live: LiveObject,
}

/// An unload gives the driver back the memory that parked models have set aside, this model's included.
struct FreeSparesOnDrop(Arc<DeviceResources>);

impl Drop for FreeSparesOnDrop {
    fn drop(&mut self) {
        self.0.context.free_spares();
    }
}

impl VulkanRunner {
    pub(super) fn new(resources: Arc<DeviceResources>, target: KernelTarget, graph: Arc<Graph>) -> Result<Self> {
        resources.context.ensure_not_lost()?;
        Ok(Self {
            stream: Stream::new(&resources.context)?,
            on_device: None,
            programs: ProgramCache::default(),
            runs: Default::default(),
            workspace: Workspace::default(),
            weights: DeviceWeights::default(),
            is_resident: false,
            saturated_runs: 0,
            interpreter: None,
            program_builder: ProgramBuilder::new(resources.clone(), target, graph),
            _free_spares: FreeSparesOnDrop(resources.clone()),
            _live: resources.context.diagnostics.leaks.track(ObjectKind::Runner),
            resources,
        })
    }

    /// Plans, packs and compiles for the smallest shapes that the model is found to take, and binds the default I/O
    /// slot to them. Nothing runs.
    pub(super) fn precompile(&mut self, on_repack: OnRepack) -> Result<()> {
        if let Some((shapes, program)) = self.program_builder.precompile(&mut self.weights, on_repack)? {
            self.bind_new_program(IoSlot::default(), ProgramKey::Inputs(shapes), program);
        }
        Ok(())
    }

    fn bind_new_program(&mut self, io_slot: IoSlot, key: ProgramKey, program: Program) {
        // A run that has further stages brings their weights too, so that it need not stop for an upload.
        let weight_chunks = match program.plan.next_stage {
            Some(_) => self.program_builder.packed_model.chunks().len(),
            None => self.weights.chunks_for(program.plan.weights()),
        };
        let cached = CachedProgram { program: Rc::new(program), weight_chunks };
        self.programs.insert(key, cached.clone());
        self.runs[io_slot.index()].program = Some(cached);
    }

    /// Binds `io_slot` to the program for `key`, which is made if the cache lacks it.
    fn bind(&mut self, io_slot: IoSlot, key: ProgramKey) -> Result<()> {
        self.resources.context.ensure_not_lost()?;
        match self.programs.find(&|own| *own == key) {
            Some(cached) => self.runs[io_slot.index()].program = Some(cached),
            None => {
                let program = self.program_builder.program(&key, &mut self.weights, &drop)?;
                self.bind_new_program(io_slot, key, program);
            }
        }
        Ok(())
    }

    /// Says whether the program of `io_slot` has its weights and its working memory.
    fn has_memory(&self, io_slot: IoSlot) -> bool {
        self.runs[io_slot.index()].program.as_ref().is_some_and(|cached| {
            let has_weights = self.is_resident && self.weights.are_uploaded(cached.weight_chunks);
            has_weights && self.workspace.holds(io_slot, &cached.program.plan)
        })
    }

    /// Prepares the memory of `io_slot` for the inputs of a stage.
    fn clear_workspace(&mut self, io_slot: IoSlot) -> Result<()> {
        if self.guards_memory() {
            guard::poison(&mut self.stream, &mut self.workspace, io_slot)?;
        }
        self.workspace.header(io_slot)?.clear();
        Ok(())
    }

    /// Writes the inputs of a stage after the first.
    fn begin_later_stage(&mut self, io_slot: IoSlot) -> Result<()> {
        self.clear_workspace(io_slot)?;
        let run = &mut self.runs[io_slot.index()];
        let program = run.program()?;
        IoMap { workspace: &mut self.workspace, io_slot, plan: &program.plan }.write_stage_inputs(&mut run.values)?;
        run.begin_stage();
        Ok(())
    }

    fn profile_stage(&mut self, io_slot: IoSlot) -> Result<()> {
        let pipelines = &self.resources.pipelines;
        let bindings = Bindings { pipelines, weights: &self.weights, workspace: &mut self.workspace, io_slot };
        let run = &mut self.runs[io_slot.index()];
        run.kernel_times.append(&mut run.program()?.profile(&mut self.stream, bindings)?);
        Ok(())
    }

    fn guards_memory(&self) -> bool {
        self.resources.context.diagnostics.guard_memory
    }

    /// Reads the results of the current segment, and runs the nodes that follow it on the CPU.
    fn finish_segment(&mut self, io_slot: IoSlot, program: &Program) -> Result<()> {
        let run = &mut self.runs[io_slot.index()];
        let Some(segment) = program.plan.segments.get(run.segment) else { return Ok(()) };
        let cpu_pool = &self.resources.cpu_pool;
        let mut io_map = IoMap { workspace: &mut self.workspace, io_slot, plan: &program.plan };
        io_map.read_downloads(segment, &mut run.values, cpu_pool)?;
        if !segment.host_nodes.is_empty() {
            let graph = self.program_builder.packed_model.stripped_graph();
            self.interpreter.take_if(|(own_graph, _)| !Arc::ptr_eq(own_graph, graph));
            let new_interpreter = || (graph.clone(), Interpreter::new(cpu_pool.clone(), graph.clone()));
            let (_, interpreter) = self.interpreter.get_or_insert_with(new_interpreter);
            let inputs = segment.host_inputs.iter().map(|&value| Ok((value, run.values.get(value)?)));
            let inputs = inputs.collect::<Result<_>>()?;
            let control = run.control.clone().unwrap_or_default();
            let results = interpreter.run(&segment.host_nodes, inputs, &segment.host_outputs, &control)?;
            run.values.extend(segment.host_outputs.iter().copied().zip(results));
        }
        run.begin_segment(run.segment + 1);
        Ok(())
    }
}

impl Planning for VulkanRunner {
    fn plan(&mut self, io_slot: IoSlot, shapes: &Shapes) -> Result<()> {
        self.bind(io_slot, ProgramKey::Inputs(shapes.to_vec()))
    }

    fn plan_next_stage(&mut self, io_slot: IoSlot) -> Result<RunProgress> {
        let run = &mut self.runs[io_slot.index()];
        let program = run.program()?;
        let next = program.plan.next_stage.as_ref().ok_or_else(|| error!(Internal, "the run has no further stage"))?;
        let stage = next.resolve(&|value| run.values.get(value))?;
        run.awaits_stage_inputs = true;
        self.bind(io_slot, ProgramKey::LaterStage(stage))?;
        Ok(if self.has_memory(io_slot) { RunProgress::SubmitAgain } else { RunProgress::OutOfMemory })
    }

    fn try_bind(&mut self, io_slot: IoSlot, shapes: &Shapes) -> bool {
        // Guarding memory makes staging use the stream, which the other I/O slot may be using. A further stage there may
        // evict this slot's program, or release its memory.
        if self.guards_memory() || self.runs[io_slot.other().index()].has_further_stage() {
            return false;
        }
        let Some(cached) = self.programs.get(shapes) else { return false };
        self.runs[io_slot.index()].program = Some(cached);
        self.has_memory(io_slot)
    }

    fn tune(&mut self) -> Result<bool> {
        let DeviceResources { pipelines, counter_policy, tiles: Some(tiles), .. } = &*self.resources else {
            return Ok(false);
        };
        let Some(_measuring) = tiles.try_begin_measuring() else { return Ok(false) };
        let Some(UntunedProgram { key, program, io_slot, tuning }) = self.programs.next_untuned() else {
            return Ok(false);
        };
        // After an error the program stays as it is.
        let state = std::mem::replace(tuning, Tuning::Finished);
        ensure!(self.workspace.holds(io_slot, &program.plan), OutOfMemory, "its working memory has shrunk");
        self.workspace.header(io_slot)?.clear();
        let bindings = Bindings { pipelines, weights: &self.weights, workspace: &mut self.workspace, io_slot };
        let target = &self.program_builder.target;
        let mut tuner = match state {
            Tuning::Running(tuner) => tuner,
            _ => Tuner::new(program, target, &bindings, tiles)?,
        };
        let _on_device = counter_policy.begin_submission();
        match tuner.run_round(program, target, &mut self.stream, bindings)? {
            TuningProgress::Continues => *tuning = Tuning::Running(tuner),
            TuningProgress::Finished(winners) => {
                tiles.add(&winners);
                if program.has_slower_tiles(tiles) {
                    let key = key.clone();
                    let program = self.program_builder.program(&key, &mut self.weights, &drop)?;
                    self.programs.replace(&key, program);
                }
            }
        }
        Ok(true)
    }
}

impl ModelMemory for VulkanRunner {
    fn required_bytes(&self, io_slot: IoSlot) -> u64 {
        let run = &self.runs[io_slot.index()];
        let chunks = &self.program_builder.packed_model.chunks()[..run.weight_chunks()];
        let weight_bytes: usize = chunks.iter().map(|chunk| chunk.bytes).sum();
        let working_bytes = run.program.as_ref().map_or(0, |cached| cached.program.plan.region_bytes.iter().sum());
        (weight_bytes + working_bytes) as u64
    }

    fn allocate(&mut self, io_slot: IoSlot) -> Result<()> {
        self.stream.wait()?;
        let context = &self.resources.context;
        let run = &self.runs[io_slot.index()];
        let chunks = &self.program_builder.packed_model.chunks()[..run.weight_chunks()];
        self.weights.allocate(&self.resources, chunks)?;
        match &run.program {
            Some(cached) => self.workspace.fit(context, io_slot, &cached.program.plan),
            None => Ok(()),
        }
    }

    fn upload(&mut self) -> Result<()> {
        self.weights.upload(&self.resources, &mut self.stream, self.program_builder.packed_model.chunks())?;
        self.is_resident = true;
        Ok(())
    }

    fn release(&mut self, release: Release) -> Result<()> {
        self.stream.wait()?;
        self.programs.clear_recordings();
        self.workspace.release();
        if release == Release::All {
            self.weights.release();
            self.is_resident = false;
            self.interpreter = None;
        }
        Ok(())
    }

    fn trim_host_memory(&mut self) {
        if let Some((_, interpreter)) = &mut self.interpreter {
            interpreter.trim();
        }
    }

    fn packed_model(&self) -> PackedModel {
        self.program_builder.packed_model.clone()
    }

    fn status(&self) -> RunnerStatus {
        let target = &self.program_builder.target;
        let host_memory =
            self.interpreter.as_ref().map(|(_, interpreter)| interpreter.host_memory()).unwrap_or_default();
        RunnerStatus {
            precision: if target.storage == Storage::F16 { Precision::F16 } else { Precision::F32 },
            tier: Some(target.tier()),
            parked: !self.is_resident,
            weight_bytes: self.weights.bytes() as u64,
            working_bytes: self.workspace.bytes() as u64 + host_memory.bytes,
            host_memory,
            plans: self.programs.len(),
            untuned_plans: self.programs.count_untuned(),
            dispatches: self.programs.most_recent().map_or(0, |program| program.launches.iter().map(Vec::len).sum()),
            saturated_runs: self.saturated_runs,
            fallbacks: self.program_builder.fallbacks.clone(),
        }
    }
}

impl BatchExecution for VulkanRunner {
    fn stage(&mut self, io_slot: IoSlot, inputs: Vec<BatchedInput>, control: Arc<RunControl>) -> Result<()> {
        self.resources.context.ensure_not_lost()?;
        let program = self.runs[io_slot.index()].program()?;
        self.clear_workspace(io_slot)?;
        let graph = self.program_builder.packed_model.stripped_graph();
        let mut io_map = IoMap { workspace: &mut self.workspace, io_slot, plan: &program.plan };
        let run = &mut self.runs[io_slot.index()];
        let timing = if self.stream.is_busy() { WriteTiming::Overlapped } else { WriteTiming::Awaited };
        run.values = io_map.write_inputs(graph, inputs, &self.resources.cpu_pool, timing)?;
        run.control = Some(control);
        run.kernel_times.clear();
        run.begin_stage();
        Ok(())
    }

    fn submit(&mut self, io_slot: IoSlot, slices: usize) -> Result<()> {
        if self.runs[io_slot.index()].awaits_stage_inputs {
            self.begin_later_stage(io_slot)?;
        }
        let run = &mut self.runs[io_slot.index()];
        let synchronisation = match run.synchronisation {
            Some(decided) => decided,
            None => run.choose_synchronisation(&self.resources, self.workspace.header(io_slot)?, slices)?,
        };
        let pipelines = &self.resources.pipelines;
        let bindings = Bindings { pipelines, weights: &self.weights, workspace: &mut self.workspace, io_slot };
        let submissions = self.programs.submissions(&run.program()?, &self.stream, bindings, synchronisation)?;
        run.synchronisation = Some(synchronisation);
        let of_segment = submissions.get(run.segment).map_or(&[][..], Vec::as_slice);
        let next = of_segment.get(run.submitted);
        run.submitted += 1;
        run.submission_count = submissions.iter().map(Vec::len).sum();
        run.has_more_submissions = run.submitted < of_segment.len();
        if let Some(commands) = next {
            self.stream.submit(commands.clone(), run.priority())?;
            self.on_device = Some(self.resources.counter_policy.begin_submission());
        }
        Ok(())
    }

    fn is_busy(&self) -> bool {
        self.stream.is_busy()
    }

    fn is_cut_short(&self, io_slot: IoSlot, slices: usize) -> bool {
        let run = &self.runs[io_slot.index()];
        let segments = run.program.as_ref().map_or(0, |cached| cached.program.plan.segments.len());
        let has_more = run.has_more_submissions || run.segment + 1 < segments;
        run.has_further_stage() || (run.submission_count > slices && has_more)
    }

    fn wait(&mut self, io_slot: IoSlot) -> Result<RunProgress> {
        let _on_device = self.on_device.take();
        let run = &mut self.runs[io_slot.index()];
        if run.has_more_submissions {
            self.stream.wait()?;
            return Ok(RunProgress::SubmitAgain);
        }
        self.stream.wait_with_notice(|| {
            if let Some(view) = run.largest_download() {
                prewake_for_read(view, &self.resources.cpu_pool);
            }
        })?;
        let program = run.program()?;
        let segment = run.segment;
        if run.restart_if_counters_failed(&self.resources, self.workspace.header(io_slot)?)? {
            // Kernels may have reported errors in inputs that were never written.
            let mut io_map = IoMap { workspace: &mut self.workspace, io_slot, plan: &program.plan };
            io_map.clear_error_words(&program.plan.segments[segment])?;
            return Ok(RunProgress::SubmitAgain);
        }
        if segment + 1 < program.plan.segments.len() {
            return Ok(RunProgress::CpuNodes);
        }
        if self.guards_memory() {
            guard::inspect(&mut self.stream, &mut self.workspace, io_slot, &program.plan)?;
        }
        if program.plan.next_stage.is_none() {
            // The last segment is finished by `read_outputs`, when the device has the next batch to work on.
            return Ok(RunProgress::Finished);
        }
        let run = &mut self.runs[io_slot.index()];
        run.values.saturated |= self.workspace.header(io_slot)?.has_saturated();
        if run.control.as_ref().is_some_and(|control| control.is_profiled) {
            self.profile_stage(io_slot)?;
        }
        Ok(RunProgress::CpuNodes)
    }

    fn run_cpu_nodes(&mut self, io_slot: IoSlot) -> Result<RunProgress> {
        let program = self.runs[io_slot.index()].program()?;
        self.finish_segment(io_slot, &program)?;
        let run = &mut self.runs[io_slot.index()];
        let Some(segment) = program.plan.segments.get(run.segment) else { return Ok(RunProgress::NextStage) };
        let mut io_map = IoMap { workspace: &mut self.workspace, io_slot, plan: &program.plan };
        io_map.write_segment_inputs(segment, &mut run.values)?;
        Ok(RunProgress::SubmitAgain)
    }

    fn read_outputs(&mut self, io_slot: IoSlot) -> Result<Vec<Tensor>> {
        let program = self.runs[io_slot.index()].program()?;
        let finished = self.finish_segment(io_slot, &program);
        // The values are freed also after an error.
        let values = self.runs[io_slot.index()].end();
        finished?;
        let model = &self.program_builder.packed_model;
        if self.program_builder.target.saturates() {
            let in_weights = model.chunks().iter().any(|chunk| chunk.saturated);
            let saturated = in_weights || values.saturated || self.workspace.header(io_slot)?.has_saturated();
            self.saturated_runs += u64::from(saturated);
        }
        model.stripped_graph().outputs().iter().map(|port| values.get(port.value)).collect()
    }

    fn abort_run(&mut self, io_slot: IoSlot) {
        self.runs[io_slot.index()].end();
    }

    fn time_kernels(&mut self, io_slot: IoSlot) -> Result<Vec<KernelTime>> {
        self.profile_stage(io_slot)?;
        Ok(std::mem::take(&mut self.runs[io_slot.index()].kernel_times))
    }
}
