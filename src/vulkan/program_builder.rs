//! Builds a model's programs, packs their weights and compiles their pipelines. None of this takes device memory.

use std::collections::HashSet;
use std::sync::Arc;

use super::api::PipelineDesc;
use super::device_weights::DeviceWeights;
use super::guard::GUARD_BYTES;
use super::kernels::{KernelTarget, optional_kernels, plan_config};
use super::precompute::max_precomputed_bytes;
use super::program::Program;
use super::program_cache::ProgramKey;
use super::resources::DeviceResources;
use crate::backend::{FaultSite, Shapes};
use crate::collections::{self, CollectSmall};
use crate::device::Precision;
use crate::error::{Error, Result};
use crate::graph::{Graph, Op, ValueId};
use crate::plan::{Gemm, Kernel, Plan, PlanConfig, Stage, Step, Weight, plan_stage};
use crate::signature::Axis;
use crate::tensor::Tensor;
use crate::weights::{OnRepack, PackOptions, PackedModel};

/// The sizes that `precompile` tries in turn for the dynamic axes after the first, to find a shape that the model accepts.
/// The later ones are for graphs that declare a dynamic image size but work at only one.
const LIKELY_SIZES: [usize; 16] = [64, 224, 32, 16, 8, 3, 1, 640, 320, 512, 256, 384, 416, 128, 96, 300];

/// The values that `precompile` tries in turn for the sizes that data decides.
const LIKELY_LENGTHS: [usize; 3] = [64, 2, 1];
/// Each condition doubles the stages that might follow, so `precompile` looks behind only this many.
const MAX_FOLLOWED_STAGES: usize = 16;

pub struct ProgramBuilder {
    pub packed_model: PackedModel,
    pub target: KernelTarget,
    /// The reason for each node that some plan has left to the CPU, sorted.
    pub fallbacks: Arc<[String]>,
    /// The constants that must not be stripped from the graph, such as those that the CPU reads during runs.
    kept_constants: HashSet<ValueId>,
    /// Set once planning itself has needed the elements of a large constant. No constant is stripped from then on.
    keeps_all_constants: bool,
    resources: Arc<DeviceResources>,
}

/// A plan for made-up input shapes.
struct TrialPlan {
    plan: Plan,
    later_stages: Vec<Plan>,
    shapes: Vec<Vec<usize>>,
    /// The size that the dynamic axes after the first were given.
    size: usize,
}

impl ProgramBuilder {
    pub fn new(resources: Arc<DeviceResources>, target: KernelTarget, graph: Arc<Graph>) -> Self {
        Self {
            // Unpacked from an f16 node's weights, such a constant would be too coarse for an f32 node.
            kept_constants: read_in_both_precisions(&graph),
            packed_model: PackedModel::new(graph),
            target,
            fallbacks: Arc::default(),
            keeps_all_constants: false,
            resources,
        }
    }

    /// Packs the weights and compiles the pipelines ahead of the first request, by planning for made-up shapes. If the
    /// model has dynamic axes, every variant of each kernel is compiled. Returns the smallest shapes tried and their
    /// program, or `None` if the model accepts none of them and so must do all this at its first request.
    pub fn precompile(
        &mut self,
        weights: &mut DeviceWeights,
        on_repack: OnRepack,
    ) -> Result<Option<(Vec<Vec<usize>>, Program)>> {
        let Some(shapes) = self.made_up_shapes(1, 1) else { return Ok(None) };
        let is_static = self.made_up_shapes(2, 2).as_ref() == Some(&shapes);
        if is_static {
            let key = ProgramKey::Inputs(shapes.clone());
            let program = self.program(&key, weights, on_repack).map_err(Error::blame_model)?;
            let later_programs = self.programs_of(self.later_stages(&program.plan))?;
            if !later_programs.is_empty() {
                self.pack_and_compile(&later_programs, weights, on_repack, true)?;
            }
            return Ok(Some((shapes, program)));
        }

        // Some copies are needed only at batch size 1, and some only above it.
        let mut trials: Vec<_> = [1, 2].into_iter().filter_map(|batch| self.first_accepted(batch)).collect_small();
        let mut variations = Vec::new();
        for trial in &mut trials {
            variations.append(&mut self.with_other_norm_fusion(trial));
            variations.append(&mut trial.later_stages);
        }
        variations.extend(trials.first().and_then(|trial| self.with_odd_width(trial)));
        let smallest_shapes = trials.first().map(|trial| trial.shapes.clone());

        let programs =
            self.programs_of(trials.into_iter().map(|trial| trial.plan).chain(variations).collect_small())?;
        self.pack_and_compile(&programs, weights, on_repack, true)?;
        Ok(smallest_shapes.zip(programs.into_iter().next()))
    }

    /// Builds the program for `key`, with any weights and pipelines that it is the first to need.
    pub fn program(&mut self, key: &ProgramKey, weights: &mut DeviceWeights, on_repack: OnRepack) -> Result<Program> {
        let stage = match key {
            ProgramKey::Inputs(shapes) => &Stage::first(self.packed_model.stripped_graph(), shapes),
            ProgramKey::LaterStage(stage) => stage,
        };
        let plan = match self.plan_stage(stage, self.config()) {
            Err(error) if error.is_stripped_constant() && !self.keeps_all_constants => {
                self.packed_model.restore_constants()?;
                self.keeps_all_constants = true;
                self.plan_stage(stage, self.config())?
            }
            plan => plan?,
        };
        let program = Program::new(plan, &self.target, self.resources.tiles.as_ref())?;
        self.pack_and_compile(std::slice::from_ref(&program), weights, on_repack, false)?;
        Ok(program)
    }

    fn programs_of(&self, plans: Vec<Plan>) -> Result<Vec<Program>> {
        plans.into_iter().map(|plan| Program::new(plan, &self.target, self.resources.tiles.as_ref())).collect_small()
    }

    /// Plans for the stages that might follow `first`, each with the first of [`LIKELY_LENGTHS`] that it accepts.
    fn later_stages(&self, first: &Plan) -> Vec<Plan> {
        let following = |plan: &Plan| {
            let next = plan.next_stage.as_ref()?;
            LIKELY_LENGTHS.into_iter().find_map(|size| {
                let plans = next
                    .guesses(self.packed_model.stripped_graph(), size)
                    .into_iter()
                    .filter_map(|stage| self.plan_stage(&stage, self.config()).ok());
                Some(plans.collect_small::<Vec<_>>()).filter(|plans| !plans.is_empty())
            })
        };
        let mut plans = following(first).unwrap_or_default();
        let mut followed = 0;
        while followed < plans.len().min(MAX_FOLLOWED_STAGES) {
            plans.append(&mut following(&plans[followed]).unwrap_or_default());
            followed += 1;
        }
        plans
    }

    /// Plans for the first of [`LIKELY_SIZES`] that the model accepts, in its later stages too if there is such a size.
    fn first_accepted(&self, batch: usize) -> Option<TrialPlan> {
        let mut accepted_in_part = None;
        for size in LIKELY_SIZES {
            let shapes = self.made_up_shapes(batch, size)?;
            let Ok(plan) = self.plan(&shapes, self.config()) else { continue };
            let trial = TrialPlan { later_stages: self.later_stages(&plan), plan, shapes, size };
            if trial.plan.next_stage.is_none() || !trial.later_stages.is_empty() {
                return Some(trial);
            }
            accepted_in_part.get_or_insert(trial);
        }
        accepted_in_part
    }

    /// Norms are fused into matmuls only in small requests. Returns the plans that make the other choice than `trial`.
    fn with_other_norm_fusion(&self, trial: &TrialPlan) -> Vec<Plan> {
        let config = self.config();
        let is_fused = |step: &Step| matches!(step.kernel, Kernel::Gemm(Gemm { norm: Some(_), .. }));
        let is_fusable = |step: &Step| matches!(step.kernel, Kernel::Normalize { is_non_affine: true, .. });
        let mut plans = Vec::new();
        if trial.plan.steps().any(is_fused) {
            plans.extend(self.plan(&trial.shapes, PlanConfig { max_fused_norm_outputs: 0, ..config }).ok());
        }
        if config.max_fused_norm_outputs > 0 && trial.plan.steps().any(is_fusable) {
            plans.extend(self.plan(&trial.shapes, PlanConfig { max_fused_norm_outputs: usize::MAX, ..config }).ok());
        }
        plans
    }

    /// A first convolution merges neighbouring pixels only if its stride divides the image's width. If `trial` does
    /// that, returns a plan for an image that is one pixel larger, which has the kernels for other widths.
    fn with_odd_width(&self, trial: &TrialPlan) -> Option<Plan> {
        let merges_pixels = |step: &Step| matches!(step.kernel, Kernel::Gemm(gemm) if gemm.skipped_channels != [0; 2]);
        let is_batch_of_one = self.made_up_shapes(1, trial.size)? == trial.shapes;
        if !is_batch_of_one || !trial.plan.steps().any(merges_pixels) {
            return None;
        }
        let shapes = self.made_up_shapes(1, trial.size + 1).filter(|shapes| *shapes != trial.shapes)?;
        self.plan(&shapes, self.config()).ok()
    }

    /// The inputs' shapes with `batch` for a dynamic first axis and `size` for the other dynamic axes. Returns `None`
    /// if an input's rank is unknown.
    fn made_up_shapes(&self, batch: usize, size: usize) -> Option<Vec<Vec<usize>>> {
        let guess = |(index, axis): (usize, &Axis)| axis.size().unwrap_or(if index == 0 { batch } else { size });
        let mut shapes = Vec::new();
        for port in self.packed_model.stripped_graph().inputs() {
            shapes.push(port.info.shape()?.iter().enumerate().map(guess).collect_small());
        }
        Some(shapes)
    }

    fn config(&self) -> PlanConfig {
        PlanConfig {
            max_precomputed_bytes: max_precomputed_bytes(&self.resources),
            guard_bytes: if self.resources.context.diagnostics.guard_memory { GUARD_BYTES } else { 0 },
            ..plan_config(&self.target)
        }
    }

    fn plan(&self, shapes: &Shapes, config: PlanConfig) -> Result<Plan> {
        self.plan_stage(&Stage::first(self.packed_model.stripped_graph(), shapes), config)
    }

    /// Fails with [`Error::stripped_constant`] if the plan needs the elements of such a constant.
    fn plan_stage(&self, stage: &Stage, config: PlanConfig) -> Result<Plan> {
        self.resources.context.diagnostics.faults.check(FaultSite::Plan)?;
        let evaluate = |op: &Op, inputs: &[Option<Tensor>]| {
            inputs.iter().flatten().try_for_each(ensure_not_stripped)?;
            self.resources.cpu_pool.evaluate(op, inputs)
        };
        let plan = plan_stage(self.packed_model.stripped_graph(), stage, config, &evaluate)?;
        plan.known.iter().try_for_each(|(_, tensor)| ensure_not_stripped(tensor))?;
        plan.literals.iter().try_for_each(|(tensor, _)| ensure_not_stripped(tensor))?;
        Ok(plan)
    }

    /// Packs the weights and compiles the pipelines that `programs` need, and records their CPU fallbacks.
    fn pack_and_compile(
        &mut self,
        programs: &[Program],
        weights: &mut DeviceWeights,
        on_repack: OnRepack,
        every_variant: bool,
    ) -> Result<()> {
        let mut unpacked = Vec::new();
        let mut seen = HashSet::new();
        for program in programs {
            self.keep_host_inputs(&program.plan);
            for weight in program.plan.weights() {
                if !weights.is_packed(weight) && seen.insert(weight) {
                    unpacked.push(weight);
                }
            }
        }
        let optional = if every_variant { optional_kernels(&self.target) } else { Vec::new() };
        let mut pipelines = pipelines_of(programs, every_variant && self.target.caps.forced_variant.is_none());
        pipelines.extend(&optional);

        // Packing normally overlaps the compiles. But compilers take memory too, so if the constants have left none to
        // spare, packing goes first and frees some.
        let resources = self.resources.clone();
        if self.packed_model.stripped_graph().load_headroom_bytes() > 0 {
            resources.pipelines.compile_missing(&pipelines, &mut || self.pack(&unpacked, weights, on_repack))?;
        } else {
            self.pack(&unpacked, weights, on_repack)?;
            resources.pipelines.compile_missing(&pipelines, &mut || Ok(()))?;
        }

        let mut fallbacks = self.fallbacks.to_vec();
        for program in programs {
            fallbacks.extend_from_slice(&program.plan.fallbacks);
        }
        collections::sort(&mut fallbacks);
        fallbacks.dedup();
        self.fallbacks = fallbacks.into();
        Ok(())
    }

    /// Marks the inputs of the nodes that `plan` leaves to the CPU, so that no constant among them is stripped.
    fn keep_host_inputs(&mut self, plan: &Plan) {
        let nodes = self.packed_model.stripped_graph().nodes();
        for segment in &plan.segments {
            for &index in &segment.host_nodes {
                for &input in nodes[index].inputs.iter().flatten() {
                    self.kept_constants.insert(input);
                }
            }
        }
    }

    /// Packs `unpacked`. First restores the graph's constants if one that is needed has already been stripped.
    fn pack(&mut self, unpacked: &[&Arc<Weight>], weights: &mut DeviceWeights, on_repack: OnRepack) -> Result<()> {
        let graph = self.packed_model.stripped_graph();
        let is_stripped = |value: ValueId| graph.constant(value).is_some_and(Tensor::is_stripped);
        if unpacked.iter().any(|weight| is_stripped(weight.source))
            || self.kept_constants.iter().any(|&value| is_stripped(value))
        {
            self.packed_model.restore_constants()?;
        } else if unpacked.is_empty() {
            return Ok(());
        }
        let options = PackOptions {
            max_chunk_bytes: self.target.caps.max_buffer_bytes(),
            on_repack,
            run_jobs: &|jobs| self.resources.cpu_pool.for_each(jobs, |job| job()),
            spill: Some(&self.resources.spill),
        };
        let is_kept = |value| self.keeps_all_constants || self.kept_constants.contains(&value);
        let outcome = self.packed_model.pack(unpacked, &is_kept, &options);
        // The chunks that were finished before a failure stay in the model, so they are indexed either way.
        weights.index(&self.packed_model);
        outcome
    }
}

/// The values that both an f16 node and an f32 node read.
fn read_in_both_precisions(graph: &Graph) -> HashSet<ValueId> {
    let read_in = |precision: Precision| {
        let mut values = HashSet::new();
        for node in graph.nodes().iter().filter(|node| node.precision == precision) {
            for &input in node.inputs.iter().flatten() {
                values.insert(input);
            }
        }
        values
    };
    let read_in_f32 = read_in(Precision::F32);
    let mut values = read_in(Precision::F16);
    values.retain(|value| read_in_f32.contains(value));
    values
}

fn pipelines_of(programs: &[Program], every_variant: bool) -> Vec<&PipelineDesc> {
    let mut pipelines = Vec::new();
    for program in programs {
        for launch in program.launches.iter().flatten() {
            if every_variant {
                pipelines.extend(&launch.variants);
            } else {
                pipelines.push(launch.pipeline());
            }
        }
    }
    pipelines
}

fn ensure_not_stripped(tensor: &Tensor) -> Result<()> {
    if tensor.is_stripped() { Err(Error::stripped_constant()) } else { Ok(()) }
}
