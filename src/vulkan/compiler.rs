//! A device that only compiles, for tests of drivers that can run nothing and so would fail the self-check.

use std::collections::HashSet;
use std::sync::Arc;

use super::api::{Context, Lanes, Listing, Physical, PipelineDesc, Pipelines};
use super::kernels::{Target, copies, empty};
use super::program::Program;
use crate::backend::{DeviceDesc, Diagnostics, Overrides, Shapes};
use crate::cpu::CpuPool;
use crate::device::{Adapter, Precision};
use crate::error::{Result, error};
use crate::graph::Graph;
use crate::plan::{Narrowing, Storage, plan};

pub struct Compiler {
    pipelines: Pipelines,
    context: Arc<Context>,
    /// Each tier in which the device could run a model in f16.
    f16_targets: Vec<Target>,
}

impl Compiler {
    /// With `native_lanes`, the kernels for NVIDIA's fragment layout are included, whatever the driver.
    pub fn open(adapter: &Adapter, native_lanes: bool) -> Result<Self> {
        let physical = Physical::all()?.into_iter().find(|physical| physical.adapter == *adapter);
        let physical = physical.ok_or_else(|| error!(DeviceUnavailable, "{} is no longer listed", adapter.name))?;
        let traits = physical.traits;
        let portable = Target::portable(traits, Storage::F16);
        let mut f16_targets = vec![portable];
        if traits.fragment.is_some() {
            let matrix = Target { fragment: traits.fragment, ..portable };
            f16_targets.push(matrix);
            f16_targets.extend(native_lanes.then_some(Target { lanes: Some(Lanes::Native), ..matrix }));
        }
        let diagnostics = Diagnostics::new(Overrides { captures_listings: true, ..Overrides::default() }, false);
        let context =
            Context::new(physical, traits.fragment.is_some(), &DeviceDesc { diagnostics, ..DeviceDesc::default() })?;
        Ok(Self { pipelines: Pipelines::new(&context, None)?, context, f16_targets })
    }

    /// Every variant of every kernel that `graph` needs at `shapes`, in each precision and tier.
    pub fn pipelines_of(&self, graph: &Graph, shapes: &Shapes, cpu_pool: &CpuPool) -> Result<HashSet<PipelineDesc>> {
        let mut targets = vec![Target::portable(self.context.physical.traits, Storage::F32)];
        for narrowing in [None, Some(Precision::F16)].into_iter().filter_map(|asked| Narrowing::of(graph, asked)) {
            targets.extend(self.f16_targets.iter().map(|&target| Target { narrowing, ..target }));
        }
        let mut wanted = HashSet::from([empty()]);
        for target in &targets {
            let plan = plan(graph, shapes, target.capabilities(0), &|op, inputs| cpu_pool.evaluate(op, inputs))?;
            let launches = Program::new(plan, target)?.launches.into_iter().flatten();
            wanted.extend(launches.flat_map(|launch| launch.variants));
            wanted.extend(copies(target));
        }
        Ok(wanted)
    }

    /// Compiles a pipeline as an engine does, and gives what the driver's compiler made of it.
    pub fn compile(&self, desc: &PipelineDesc) -> Result<Vec<Listing>> {
        self.pipelines.compile(desc)?.listings(&self.context)
    }
}
