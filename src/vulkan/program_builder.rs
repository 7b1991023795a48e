//! Makes a model's programs, with the packed weights and the pipelines that they need. It takes no device memory.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use super::device_weights::DeviceWeights;
use super::guard;
use super::kernels::{KernelTarget, copies};
use super::precompute::Precomputer;
use super::program::Program;
use super::resources::DeviceResources;
use crate::backend::Shapes;
use crate::device::Precision;
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::graph::{Graph, Op, ValueId};
use crate::plan::{Gemm, Kernel, Plan, PlanConfig, Step, plan};
use crate::signature::Axis;
use crate::tensor::Tensor;
use crate::weights::{OnRepack, PackOptions, PackedModel};

/// Tried in turn for the dynamic axes after the first, to find some shape that a model takes. The later ones are for
/// graphs that leave the picture's size open and yet work at one size only.
const LIKELY_SIZES: [usize; 16] = [64, 224, 32, 16, 8, 3, 1, 640, 320, 512, 256, 384, 416, 128, 96, 300];

pub struct ProgramBuilder {
    pub packed_model: PackedModel,
    pub target: KernelTarget,
    pub fallbacks: Arc<[String]>,
    /// The constants that the packed model must leave in the graph, such as those that the host reads during runs.
    kept: HashSet<ValueId>,
    /// Planning itself reads a large constant, so all stay.
    keeps_all: bool,
    resources: Arc<DeviceResources>,
}

impl ProgramBuilder {
    pub fn new(resources: Arc<DeviceResources>, target: KernelTarget, graph: Arc<Graph>) -> Self {
        let read_in = |precision| -> HashSet<ValueId> {
            let nodes = graph.nodes().iter().filter(|node| node.precision == precision);
            nodes.flat_map(|node| node.inputs.iter().flatten().copied()).collect()
        };
        // Unpacked from the f16 that one node may have, a constant would be too coarse for the other.
        let kept = &read_in(Precision::F16) & &read_in(Precision::F32);
        Self {
            packed_model: PackedModel::new(graph),
            target,
            fallbacks: Arc::default(),
            kept,
            keeps_all: false,
            resources,
        }
    }

    /// Packs the weights and compiles the pipelines, by planning for made-up shapes. Where shapes vary, that is every
    /// variant of each kernel. A model that takes none of the shapes tried does all this at its first request.
    pub fn warm_up(
        &mut self,
        weights: &mut DeviceWeights,
        on_repack: OnRepack,
    ) -> Result<Option<(Vec<Vec<usize>>, Program)>> {
        let Some(shapes) = self.made_up_shapes(1, 1) else { return Ok(None) };
        if self.made_up_shapes(2, 2).as_ref() == Some(&shapes) {
            let program = self.program(&shapes, weights, on_repack).map_err(Error::blame_model)?;
            return Ok(Some((shapes, program)));
        }
        // Some copies are needed only at batch 1, and some only beyond it.
        let likely = |batch| {
            let mut guesses = LIKELY_SIZES.iter().filter_map(|&size| self.made_up_shapes(batch, size));
            guesses.find_map(|shapes| Some((self.plan(&shapes).ok()?, shapes)))
        };
        let (mut plans, shapes): (Vec<_>, Vec<_>) = [1, 2].into_iter().filter_map(likely).unzip();
        let others: Vec<_> = plans.iter().zip(&shapes).flat_map(|(plan, it)| self.with_other_norms(plan, it)).collect();
        plans.extend(others);
        plans.extend(plans.first().zip(shapes.first()).and_then(|(plan, it)| self.with_odd_sizes(plan, it)));
        let programs = plans.into_iter().map(|plan| Program::new(plan, &self.target)).collect::<Result<Vec<_>>>()?;
        self.provide(&programs, weights, on_repack, true)?;
        Ok(shapes.into_iter().zip(programs).next())
    }

    pub fn program(&mut self, shapes: &Shapes, weights: &mut DeviceWeights, on_repack: OnRepack) -> Result<Program> {
        let plan = match self.plan(shapes) {
            Err(error) if error.kind() == ErrorKind::Internal && !self.keeps_all => {
                self.packed_model.restore_constants()?;
                self.keeps_all = true;
                self.plan(shapes)
            }
            plan => plan,
        };
        let program = Program::new(plan?, &self.target)?;
        self.provide(std::slice::from_ref(&program), weights, on_repack, false)?;
        Ok(program)
    }

    /// Products take their norms only in small requests. These plans have the kernels that `plan` lacks for that reason.
    fn with_other_norms(&self, plan: &Plan, shapes: &Shapes) -> Vec<Plan> {
        let capabilities = self.capabilities();
        let other_limit = |step: &Step| match step.kernel {
            Kernel::Gemm(Gemm { norm: Some(_), .. }) => Some(0),
            Kernel::Normalize { is_bare: true, .. } if capabilities.max_fused_norm_outputs > 0 => Some(usize::MAX),
            _ => None,
        };
        let limits: BTreeSet<_> = plan.steps().filter_map(other_limit).collect();
        let plan_with =
            |max_fused_norm_outputs| self.plan_for(shapes, PlanConfig { max_fused_norm_outputs, ..capabilities });
        limits.into_iter().flat_map(plan_with).collect()
    }

    /// A first layer joins pixels only where its stride divides the width, and then its kernels skip channels. This plan
    /// has the kernels for other widths.
    fn with_odd_sizes(&self, plan: &Plan, shapes: &Shapes) -> Option<Plan> {
        let skips = |step: &Step| matches!(step.kernel, Kernel::Gemm(it) if it.skipped_channels != [0; 2]);
        plan.steps().any(skips).then_some(())?;
        let size = LIKELY_SIZES.into_iter().find(|&size| self.made_up_shapes(1, size).as_deref() == Some(shapes))?;
        self.plan(&self.made_up_shapes(1, size + 1).filter(|odd| odd != shapes)?).ok()
    }

    fn made_up_shapes(&self, batch: usize, size: usize) -> Option<Vec<Vec<usize>>> {
        let guess = |(at, axis): (usize, &Axis)| axis.size().unwrap_or(if at == 0 { batch } else { size });
        let fill = |axes: &[Axis]| axes.iter().enumerate().map(guess).collect();
        self.packed_model.stripped_graph().inputs().iter().map(|port| port.info.shape().map(fill)).collect()
    }

    fn capabilities(&self) -> PlanConfig {
        self.target.capabilities(if self.resources.context.diagnostics.guard_memory { guard::GUARD_BYTES } else { 0 })
    }

    fn plan(&self, shapes: &Shapes) -> Result<Plan> {
        self.plan_for(shapes, self.capabilities())
    }

    /// Fails with `Internal` if it needs the elements of a hollow constant.
    fn plan_for(&self, shapes: &Shapes, capabilities: PlanConfig) -> Result<Plan> {
        let whole = |tensor: &Tensor| {
            ensure!(!tensor.is_stripped(), Internal, "a constant was stripped of its elements");
            Ok(())
        };
        let precomputer = Precomputer::new(&self.resources.cpu_pool, self.resources.context.budget.bytes);
        let evaluate = |op: &Op, inputs: &[Option<Tensor>]| {
            inputs.iter().flatten().try_for_each(whole)?;
            precomputer.evaluate(op, inputs)
        };
        let plan = plan(self.packed_model.stripped_graph(), shapes, capabilities, &evaluate)?;
        plan.known.iter().map(|known| &known.1).chain(plan.literals.iter().map(|it| &it.0)).try_for_each(whole)?;
        Ok(plan)
    }

    /// Makes the weights and pipelines that `programs` need, and notes what they leave to the CPU.
    fn provide(
        &mut self,
        programs: &[Program],
        weights: &mut DeviceWeights,
        on_repack: OnRepack,
        every_variant: bool,
    ) -> Result<()> {
        let plans = programs.iter().map(|program| &program.plan);
        let graph = self.packed_model.stripped_graph().clone();
        let host_nodes = plans.clone().flat_map(|plan| &plan.stages).flat_map(|stage| &stage.host_nodes);
        self.kept.extend(host_nodes.flat_map(|&node| graph.nodes()[node].inputs.iter().flatten()));
        let mut seen = HashSet::new();
        let wanted = plans.clone().flat_map(Plan::weights);
        let missing: Vec<_> = wanted.filter(|&weight| !weights.is_packed(weight) && seen.insert(weight)).collect();
        let mut read = missing.iter().map(|weight| weight.source).chain(self.kept.iter().copied());
        let restores = read.any(|value| graph.constant(value).is_some_and(Tensor::is_stripped));
        let has_room = graph.load_headroom_bytes() > 0;
        drop(graph);

        let launches = programs.iter().flat_map(|program| program.launches.iter().flatten());
        let copies = if every_variant { copies(&self.target) } else { Vec::new() };
        let all = every_variant && self.target.caps.variant.is_none();
        let pipelines =
            launches.flat_map(|it| if all { &it.variants[..] } else { std::slice::from_ref(it.pipeline()) });
        let mut pack = || {
            if missing.is_empty() && !restores {
                return Ok(());
            }
            if restores {
                self.packed_model.restore_constants()?;
            }
            let packing = PackOptions {
                limit: self.target.capabilities(0).buffer_bytes,
                on_repack,
                packers: &|jobs| self.resources.cpu_pool.for_each(jobs, |job| job()),
                spill: Some(&self.resources.spill),
            };
            let packed = self.packed_model.pack(&missing, |it| self.keeps_all || self.kept.contains(&it), &packing);
            weights.index(&self.packed_model);
            packed
        };
        // Compilers take memory too. Where the constants have left none to spare, they start once packing has freed some.
        if !has_room {
            pack()?;
        }
        self.resources.pipelines.prepare(pipelines.chain(&copies), || if has_room { pack() } else { Ok(()) })?;

        let reasons: BTreeSet<_> = plans.flat_map(|plan| &plan.fallbacks).chain(&*self.fallbacks).cloned().collect();
        self.fallbacks = reasons.into_iter().collect();
        Ok(())
    }
}
