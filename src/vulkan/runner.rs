//! One loaded model: its device memory, a bounded cache of programs by input shapes, and the runs in its two I/O slots.

use std::rc::Rc;
use std::sync::Arc;

use super::api::{CommandBuffer, Stream};
use super::device_weights::DeviceWeights;
use super::host_copy::prewake_for_read;
use super::io_map::{HostValues, IoMap};
use super::kernels::KernelTarget;
use super::precompute::PRECOMPUTED_BYTES;
use super::program::{Bindings, Program};
use super::program_builder::ProgramBuilder;
use super::resources::DeviceResources;
use super::workspace::Workspace;
use super::{guard, saturation};
use crate::backend::{BatchedInput, IoSlot, LiveObject, ObjectKind, Release, Runner, RunnerStatus, Shapes};
use crate::cpu::Interpreter;
use crate::device::Precision;
use crate::error::{Result, error};
use crate::graph::Graph;
use crate::plan::{Storage, View};
use crate::stats::KernelTime;
use crate::tensor::Tensor;
use crate::weights::{OnRepack, PackedModel};

const MOST_PROGRAMS: usize = 64;

pub struct VulkanRunner {
    /// It comes first, so that what is in flight has landed before anything is freed.
    stream: Stream,
    /// The most recently used is last.
    programs: Vec<Cached>,
    runs: [Run; 2],
    workspace: Workspace,
    weights: DeviceWeights,
    resident: bool,
    saturated_runs: u64,
    /// For the nodes that are left to the host, with the graph that it was made for.
    interpreter: Option<(Arc<Graph>, Interpreter)>,
    program_builder: ProgramBuilder,
    resources: Arc<DeviceResources>,
    _spares: Spares,
    _live: LiveObject,
}

struct Cached {
    shapes: Vec<Vec<usize>>,
    program: Rc<Program>,
    chunks: usize,
    /// By I/O slot.
    recordings: [Option<Recording>; 2],
}

struct Recording {
    /// The slot's generation and the number of slices that it was made for.
    key: (u64, usize),
    /// By stage.
    submissions: Rc<[Vec<Rc<CommandBuffer>>]>,
}

/// Where the run in one I/O slot stands.
#[derive(Default)]
struct Run {
    program: Option<Rc<Program>>,
    /// How many of the packed model's chunks the program reads.
    chunks: usize,
    values: HostValues,
    stage: usize,
    /// How many of the stage's submissions have been launched, and how many there are.
    submitted: (usize, usize),
}

/// An unload gives the driver back what parked models have set aside, its own included.
struct Spares(Arc<DeviceResources>);

impl Drop for Spares {
    fn drop(&mut self) {
        self.0.context.free_spares();
    }
}

impl Cached {
    /// The size of the tensors that its plan holds on the host.
    fn precomputed_bytes(&self) -> u64 {
        let plan = &self.program.plan;
        let tensors = plan.literals.iter().map(|(tensor, _)| tensor).chain(plan.known.iter().map(|(_, tensor)| tensor));
        tensors.map(|tensor| tensor.as_bytes().len() as u64).sum()
    }
}

impl Run {
    fn program(&self) -> Result<Rc<Program>> {
        self.program.clone().ok_or_else(|| error!(Internal, "no program was selected"))
    }

    fn largest_download(&self) -> Option<&View> {
        let downloads = &self.program.as_ref()?.plan.stages.get(self.stage)?.downloads;
        downloads.iter().map(|download| &download.view).max_by_key(|view| view.layout.len())
    }
}

impl VulkanRunner {
    pub(super) fn new(resources: Arc<DeviceResources>, target: KernelTarget, graph: Arc<Graph>) -> Result<Self> {
        resources.context.ensure_not_lost()?;
        Ok(Self {
            stream: Stream::new(&resources.context)?,
            programs: Vec::new(),
            runs: Default::default(),
            workspace: Workspace::default(),
            weights: DeviceWeights::default(),
            resident: false,
            saturated_runs: 0,
            interpreter: None,
            program_builder: ProgramBuilder::new(resources.clone(), target, graph),
            _spares: Spares(resources.clone()),
            _live: resources.context.diagnostics.leaks.track(ObjectKind::Runner),
            resources,
        })
    }

    /// Leaves the default I/O slot at the smallest shapes that the model was found to take.
    pub(super) fn warm_up(&mut self, on_repack: OnRepack) -> Result<()> {
        if let Some((shapes, program)) = self.program_builder.warm_up(&mut self.weights, on_repack)? {
            self.keep(IoSlot::default(), shapes, program);
        }
        Ok(())
    }

    fn keep(&mut self, io_slot: IoSlot, shapes: Vec<Vec<usize>>, program: Program) {
        let mut precomputed: u64 = self.programs.iter().map(Cached::precomputed_bytes).sum();
        // The latest program stays, since the other I/O slot may be using it.
        while self.programs.len() == MOST_PROGRAMS || (self.programs.len() > 1 && precomputed > PRECOMPUTED_BYTES) {
            precomputed -= self.programs.remove(0).precomputed_bytes();
        }
        let run = &mut self.runs[io_slot.index()];
        run.chunks = self.weights.chunks_for(program.plan.weights());
        let program = run.program.insert(Rc::new(program)).clone();
        self.programs.push(Cached { shapes, program, chunks: run.chunks, recordings: Default::default() });
    }

    /// Says whether there is a program for `shapes`.
    fn find(&mut self, io_slot: IoSlot, shapes: &Shapes) -> bool {
        let Some(at) = self.programs.iter().rposition(|cached| cached.shapes == shapes) else { return false };
        let run = &mut self.runs[io_slot.index()];
        let cached = &self.programs[at];
        run.program = Some(cached.program.clone());
        run.chunks = cached.chunks;
        self.programs[at..].rotate_left(1);
        true
    }

    fn submissions(
        &mut self,
        io_slot: IoSlot,
        program: &Rc<Program>,
        slices: usize,
    ) -> Result<Rc<[Vec<Rc<CommandBuffer>>]>> {
        let cached = self.programs.iter_mut().rfind(|cached| Rc::ptr_eq(&cached.program, program));
        let kept = &mut cached.ok_or_else(|| error!(Internal, "a program has gone"))?.recordings[io_slot.index()];
        let key = (self.workspace.generation(), slices);
        if let Some(recording) = kept.as_ref().filter(|recording| recording.key == key) {
            return Ok(recording.submissions.clone());
        }
        let bindings = Bindings {
            pipelines: &self.resources.pipelines,
            weights: &self.weights,
            workspace: &mut self.workspace,
            io_slot,
        };
        let submissions = program.record(&self.stream, bindings, slices)?.into();
        Ok(kept.insert(Recording { key, submissions }).submissions.clone())
    }

    /// Reads the results of the I/O slot's stage, and runs the nodes that follow it on the host.
    fn finish_stage(&mut self, io_slot: IoSlot, program: &Program) -> Result<()> {
        let run = &mut self.runs[io_slot.index()];
        let Some(stage) = program.plan.stages.get(run.stage) else { return Ok(()) };
        IoMap { workspace: &mut self.workspace, io_slot, plan: &program.plan }.read_outputs(
            stage,
            &mut run.values,
            &self.resources.cpu_pool,
        )?;
        if !stage.host_nodes.is_empty() {
            let graph = self.program_builder.packed_model.stripped_graph();
            self.interpreter.take_if(|(own, _)| !Arc::ptr_eq(own, graph));
            let made = || (graph.clone(), Interpreter::new(self.resources.cpu_pool.clone(), graph.clone()));
            let (_, interpreter) = self.interpreter.get_or_insert_with(made);
            let given = stage.host_inputs.iter().map(|&value| Ok((value, run.values.get(value)?)));
            let results = interpreter.run(&stage.host_nodes, given.collect::<Result<_>>()?, &stage.host_outputs)?;
            run.values.extend(stage.host_outputs.iter().copied().zip(results));
        }
        run.stage += 1;
        run.submitted = (0, 0);
        Ok(())
    }
}

impl Runner for VulkanRunner {
    fn select(&mut self, io_slot: IoSlot, shapes: &Shapes) -> bool {
        // Guarding memory takes the stream.
        !self.resources.context.diagnostics.guard_memory
            && self.find(io_slot, shapes)
            && self.resident
            && self.weights.are_uploaded(self.runs[io_slot.index()].chunks)
            && self.runs[io_slot.index()]
                .program
                .as_ref()
                .is_some_and(|program| self.workspace.holds(io_slot, &program.plan))
    }

    fn prepare(&mut self, io_slot: IoSlot, shapes: &Shapes) -> Result<()> {
        self.resources.context.ensure_not_lost()?;
        if !self.find(io_slot, shapes) {
            let program = self.program_builder.program(shapes, &mut self.weights, &drop)?;
            self.keep(io_slot, shapes.to_vec(), program);
        }
        Ok(())
    }

    fn appetite(&self, io_slot: IoSlot) -> u64 {
        let run = &self.runs[io_slot.index()];
        let working = run.program.iter().flat_map(|program| program.plan.region_bytes);
        self.program_builder.packed_model.chunks()[..run.chunks]
            .iter()
            .map(|chunk| chunk.bytes)
            .chain(working)
            .sum::<usize>() as u64
    }

    fn allocate(&mut self, io_slot: IoSlot) -> Result<()> {
        self.stream.wait()?;
        let run = &self.runs[io_slot.index()];
        self.weights.allocate(&self.resources.context, &self.program_builder.packed_model.chunks()[..run.chunks])?;
        run.program
            .as_ref()
            .map_or(Ok(()), |program| self.workspace.fit(&self.resources.context, io_slot, &program.plan))
    }

    fn upload(&mut self) -> Result<()> {
        self.weights.upload(&self.resources, &mut self.stream, self.program_builder.packed_model.chunks())?;
        self.resident = true;
        Ok(())
    }

    fn stage(&mut self, io_slot: IoSlot, inputs: Vec<BatchedInput>) -> Result<()> {
        self.resources.context.ensure_not_lost()?;
        let run = &mut self.runs[io_slot.index()];
        let program = run.program()?;
        if self.resources.context.diagnostics.guard_memory {
            guard::poison(&mut self.stream, &mut self.workspace, io_slot)?;
        }
        if self.program_builder.target.saturates() {
            saturation::clear(&mut self.workspace, io_slot)?;
        }
        let mut io_map = IoMap { workspace: &mut self.workspace, io_slot, plan: &program.plan };
        run.values = io_map.write_inputs(
            self.program_builder.packed_model.stripped_graph(),
            inputs,
            &self.resources.cpu_pool,
        )?;
        run.stage = 0;
        run.submitted = (0, 0);
        Ok(())
    }

    fn launch(&mut self, io_slot: IoSlot, slices: usize) -> Result<()> {
        let program = self.runs[io_slot.index()].program()?;
        let submissions = self.submissions(io_slot, &program, slices)?;
        let run = &mut self.runs[io_slot.index()];
        let done = run.submitted.0;
        let all = submissions.get(run.stage).map_or(&[][..], Vec::as_slice);
        run.submitted = (done + 1, all.len());
        all.get(done).map_or(Ok(()), |commands| self.stream.submit(commands.clone()))
    }

    fn is_busy(&self) -> bool {
        self.stream.is_busy()
    }

    fn land(&mut self, io_slot: IoSlot) -> Result<bool> {
        let run = &self.runs[io_slot.index()];
        if run.submitted.0 < run.submitted.1 {
            return self.stream.wait().map(|()| false);
        }
        self.stream.wait_with_notice(|| {
            run.largest_download().into_iter().for_each(|it| prewake_for_read(it, &self.resources.cpu_pool))
        })?;
        let program = run.program()?;
        let next = run.stage + 1;
        // The last stage is left to `collect`, when the device has other work again.
        let Some(stage) = program.plan.stages.get(next) else {
            if self.resources.context.diagnostics.guard_memory {
                guard::inspect(&mut self.stream, &mut self.workspace, io_slot, &program.plan)?;
            }
            return Ok(true);
        };
        self.finish_stage(io_slot, &program)?;
        IoMap { workspace: &mut self.workspace, io_slot, plan: &program.plan }
            .write_stage_inputs(stage, &mut self.runs[io_slot.index()].values)?;
        Ok(false)
    }

    fn collect(&mut self, io_slot: IoSlot) -> Result<Vec<Tensor>> {
        let finished = self.finish_stage(io_slot, &*self.runs[io_slot.index()].program()?);
        let values = std::mem::take(&mut self.runs[io_slot.index()].values);
        finished?;
        if self.program_builder.target.saturates() {
            let in_weights = self.program_builder.packed_model.chunks().iter().any(|chunk| chunk.saturated);
            let saturated = in_weights || values.saturated || saturation::has_happened(&mut self.workspace, io_slot)?;
            self.saturated_runs += u64::from(saturated);
        }
        self.program_builder.packed_model.stripped_graph().outputs().iter().map(|port| values.get(port.value)).collect()
    }

    fn release(&mut self, what: Release) -> Result<()> {
        self.stream.wait()?;
        self.programs.iter_mut().for_each(|cached| cached.recordings = Default::default());
        self.workspace.release();
        if what == Release::All {
            self.weights.release();
            self.resident = false;
            self.interpreter = None;
        }
        Ok(())
    }

    fn trim(&mut self) {
        self.interpreter.iter_mut().for_each(|(_, interpreter)| interpreter.trim());
    }

    fn packed_model(&self) -> PackedModel {
        self.program_builder.packed_model.clone()
    }

    fn status(&self) -> RunnerStatus {
        let target = &self.program_builder.target;
        let host_memory = self.interpreter.as_ref().map(|(_, it)| it.host_memory()).unwrap_or_default();
        RunnerStatus {
            precision: if target.storage == Storage::F16 { Precision::F16 } else { Precision::F32 },
            tier: Some(target.tier()),
            parked: !self.resident,
            weight_bytes: self.weights.bytes() as u64,
            working_bytes: self.workspace.bytes() as u64 + host_memory.bytes,
            host_memory,
            plans: self.programs.len(),
            dispatches: self.programs.last().map_or(0, |cached| cached.program.launches.iter().map(Vec::len).sum()),
            saturated_runs: self.saturated_runs,
            fallbacks: self.program_builder.fallbacks.clone(),
        }
    }

    fn profile(&mut self, inputs: Vec<Tensor>) -> Result<Vec<KernelTime>> {
        self.run(inputs)?;
        let io_slot = IoSlot::default();
        let bindings = Bindings {
            pipelines: &self.resources.pipelines,
            weights: &self.weights,
            workspace: &mut self.workspace,
            io_slot,
        };
        self.runs[io_slot.index()].program()?.profile(&mut self.stream, bindings)
    }
}
