//! One loaded model: its device memory, a bounded cache of programs by input shapes, and the runs in its two I/O slots.

use std::rc::Rc;
use std::sync::Arc;

use super::api::{Commands, Stream};
use super::copying::expect_tensor;
use super::device::Shared;
use super::kernels::Target;
use super::planner::Planner;
use super::precompute::PRECOMPUTED_BYTES;
use super::program::{Bindings, Program};
use super::slot::Slot;
use super::transfer::{Values, Window};
use super::weights::Weights;
use super::{guard, saturation};
use crate::backend::{
    BatchedInput, Custodian, IoSlot, LiveObject, ObjectKind, Release, Runner, RunnerStatus, Shapes, Stash,
};
use crate::cpu::Interpreter;
use crate::device::Precision;
use crate::error::{Result, error};
use crate::graph::Graph;
use crate::plan::{Storage, View};
use crate::stats::KernelTime;
use crate::tensor::Tensor;

const MOST_PROGRAMS: usize = 64;

pub struct VulkanRunner {
    /// It comes first, so that what is in flight has landed before anything is freed.
    stream: Stream,
    /// The most recently used is last.
    programs: Vec<Cached>,
    runs: [Run; 2],
    slot: Slot,
    weights: Weights,
    resident: bool,
    saturated_runs: u64,
    /// For the nodes that are left to the host, with the graph that it was made for.
    interpreter: Option<(Arc<Graph>, Interpreter)>,
    planner: Planner,
    shared: Arc<Shared>,
    _spares: Spares,
    _live: LiveObject,
}

struct Cached {
    shapes: Vec<Vec<usize>>,
    program: Rc<Program>,
    bales: usize,
    /// By I/O slot.
    recordings: [Option<Recording>; 2],
}

struct Recording {
    /// The slot's generation and the number of slices that it was made for.
    key: (u64, usize),
    /// By stage.
    submissions: Rc<[Vec<Rc<Commands>>]>,
}

/// Where the run in one I/O slot stands.
#[derive(Default)]
struct Run {
    program: Option<Rc<Program>>,
    /// How many of the stash's bales the program reads.
    bales: usize,
    values: Values,
    stage: usize,
    /// How many of the stage's submissions have been launched, and how many there are.
    submitted: (usize, usize),
}

/// An unload gives the driver back what parked models have set aside, its own included.
struct Spares(Arc<Shared>);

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
    pub(super) fn new(shared: Arc<Shared>, target: Target, graph: Arc<Graph>) -> Result<Self> {
        shared.context.ensure_not_lost()?;
        Ok(Self {
            stream: Stream::new(&shared.context)?,
            programs: Vec::new(),
            runs: Default::default(),
            slot: Slot::default(),
            weights: Weights::default(),
            resident: false,
            saturated_runs: 0,
            interpreter: None,
            planner: Planner::new(shared.clone(), target, graph),
            _spares: Spares(shared.clone()),
            _live: shared.context.diagnostics.leaks.track(ObjectKind::Runner),
            shared,
        })
    }

    /// Leaves the default I/O slot at the smallest shapes that the model was found to take.
    pub(super) fn warm_up(&mut self, custodian: Custodian) -> Result<()> {
        if let Some((shapes, program)) = self.planner.warm_up(&mut self.weights, custodian)? {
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
        run.bales = self.weights.bales_for(program.plan.weights());
        let program = run.program.insert(Rc::new(program)).clone();
        self.programs.push(Cached { shapes, program, bales: run.bales, recordings: Default::default() });
    }

    /// Says whether there is a program for `shapes`.
    fn find(&mut self, io_slot: IoSlot, shapes: &Shapes) -> bool {
        let Some(at) = self.programs.iter().rposition(|cached| cached.shapes == shapes) else { return false };
        let run = &mut self.runs[io_slot.index()];
        let cached = &self.programs[at];
        run.program = Some(cached.program.clone());
        run.bales = cached.bales;
        self.programs[at..].rotate_left(1);
        true
    }

    fn submissions(
        &mut self,
        io_slot: IoSlot,
        program: &Rc<Program>,
        slices: usize,
    ) -> Result<Rc<[Vec<Rc<Commands>>]>> {
        let cached = self.programs.iter_mut().rfind(|cached| Rc::ptr_eq(&cached.program, program));
        let kept = &mut cached.ok_or_else(|| error!(Internal, "a program has gone"))?.recordings[io_slot.index()];
        let key = (self.slot.generation(), slices);
        if let Some(recording) = kept.as_ref().filter(|recording| recording.key == key) {
            return Ok(recording.submissions.clone());
        }
        let bindings =
            Bindings { pipelines: &self.shared.pipelines, weights: &self.weights, slot: &mut self.slot, io_slot };
        let submissions = program.record(&self.stream, bindings, slices)?.into();
        Ok(kept.insert(Recording { key, submissions }).submissions.clone())
    }

    /// Reads the results of the I/O slot's stage, and runs the nodes that follow it on the host.
    fn finish_stage(&mut self, io_slot: IoSlot, program: &Program) -> Result<()> {
        let run = &mut self.runs[io_slot.index()];
        let Some(stage) = program.plan.stages.get(run.stage) else { return Ok(()) };
        Window { slot: &mut self.slot, io_slot, plan: &program.plan }.read(
            stage,
            &mut run.values,
            &self.shared.cpu_pool,
        )?;
        if !stage.host_nodes.is_empty() {
            let graph = self.planner.stash.skeleton();
            self.interpreter.take_if(|(own, _)| !Arc::ptr_eq(own, graph));
            let made = || (graph.clone(), Interpreter::new(self.shared.cpu_pool.clone(), graph.clone()));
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
        !self.shared.context.diagnostics.guard_memory
            && self.find(io_slot, shapes)
            && self.resident
            && self.weights.are_uploaded(self.runs[io_slot.index()].bales)
            && self.runs[io_slot.index()]
                .program
                .as_ref()
                .is_some_and(|program| self.slot.holds(io_slot, &program.plan))
    }

    fn prepare(&mut self, io_slot: IoSlot, shapes: &Shapes) -> Result<()> {
        self.shared.context.ensure_not_lost()?;
        if !self.find(io_slot, shapes) {
            let program = self.planner.program(shapes, &mut self.weights, &drop)?;
            self.keep(io_slot, shapes.to_vec(), program);
        }
        Ok(())
    }

    fn appetite(&self, io_slot: IoSlot) -> u64 {
        let run = &self.runs[io_slot.index()];
        let working = run.program.iter().flat_map(|program| program.plan.region_bytes);
        self.planner.stash.bales()[..run.bales].iter().map(|bale| bale.bytes).chain(working).sum::<usize>() as u64
    }

    fn allocate(&mut self, io_slot: IoSlot) -> Result<()> {
        self.stream.land()?;
        let run = &self.runs[io_slot.index()];
        self.weights.allocate(&self.shared.context, &self.planner.stash.bales()[..run.bales])?;
        run.program.as_ref().map_or(Ok(()), |program| self.slot.fit(&self.shared.context, io_slot, &program.plan))
    }

    fn upload(&mut self) -> Result<()> {
        self.weights.upload(&self.shared, &mut self.stream, self.planner.stash.bales())?;
        self.resident = true;
        Ok(())
    }

    fn stage(&mut self, io_slot: IoSlot, inputs: Vec<BatchedInput>) -> Result<()> {
        self.shared.context.ensure_not_lost()?;
        let run = &mut self.runs[io_slot.index()];
        let program = run.program()?;
        if self.shared.context.diagnostics.guard_memory {
            guard::poison(&mut self.stream, &mut self.slot, io_slot)?;
        }
        saturation::clear(&mut self.slot, io_slot)?;
        let mut window = Window { slot: &mut self.slot, io_slot, plan: &program.plan };
        run.values = window.begin(self.planner.stash.skeleton(), inputs, &self.shared.cpu_pool)?;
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
        all.get(done).map_or(Ok(()), |commands| self.stream.launch(commands.clone()))
    }

    fn is_busy(&self) -> bool {
        self.stream.is_busy()
    }

    fn land(&mut self, io_slot: IoSlot) -> Result<bool> {
        let run = &self.runs[io_slot.index()];
        if run.submitted.0 < run.submitted.1 {
            return self.stream.land().map(|()| false);
        }
        self.stream.land_with_notice(|| {
            run.largest_download().into_iter().for_each(|it| expect_tensor(it, &self.shared.cpu_pool))
        })?;
        let program = run.program()?;
        let next = run.stage + 1;
        // The last stage is left to `collect`, when the device has other work again.
        let Some(stage) = program.plan.stages.get(next) else {
            if self.shared.context.diagnostics.guard_memory {
                guard::inspect(&mut self.stream, &mut self.slot, io_slot, &program.plan)?;
            }
            return Ok(true);
        };
        self.finish_stage(io_slot, &program)?;
        Window { slot: &mut self.slot, io_slot, plan: &program.plan }
            .resume(stage, &mut self.runs[io_slot.index()].values)?;
        Ok(false)
    }

    fn collect(&mut self, io_slot: IoSlot) -> Result<Vec<Tensor>> {
        let finished = self.finish_stage(io_slot, &*self.runs[io_slot.index()].program()?);
        let values = std::mem::take(&mut self.runs[io_slot.index()].values);
        finished?;
        if self.planner.target.saturates() {
            let in_weights = self.planner.stash.bales().iter().any(|bale| bale.saturated);
            let saturated = in_weights || values.saturated || saturation::has_happened(&mut self.slot, io_slot)?;
            self.saturated_runs += u64::from(saturated);
        }
        self.planner.stash.skeleton().outputs().iter().map(|port| values.get(port.value)).collect()
    }

    fn release(&mut self, what: Release) -> Result<()> {
        self.stream.land()?;
        self.programs.iter_mut().for_each(|cached| cached.recordings = Default::default());
        self.slot.release();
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

    fn stash(&self) -> Stash {
        self.planner.stash.clone()
    }

    fn status(&self) -> RunnerStatus {
        let target = &self.planner.target;
        let host_memory = self.interpreter.as_ref().map(|(_, it)| it.host_memory()).unwrap_or_default();
        RunnerStatus {
            precision: if target.storage == Storage::F16 { Precision::F16 } else { Precision::F32 },
            tier: Some(target.tier()),
            parked: !self.resident,
            weight_bytes: self.weights.bytes() as u64,
            working_bytes: self.slot.bytes() as u64 + host_memory.bytes,
            host_memory,
            plans: self.programs.len(),
            dispatches: self.programs.last().map_or(0, |cached| cached.program.launches.iter().map(Vec::len).sum()),
            saturated_runs: self.saturated_runs,
            fallbacks: self.planner.fallbacks.clone(),
        }
    }

    fn profile(&mut self, inputs: Vec<Tensor>) -> Result<Vec<KernelTime>> {
        self.run(inputs)?;
        let io_slot = IoSlot::default();
        let bindings =
            Bindings { pipelines: &self.shared.pipelines, weights: &self.weights, slot: &mut self.slot, io_slot };
        self.runs[io_slot.index()].program()?.profile(&mut self.stream, bindings)
    }
}
