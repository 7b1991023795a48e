//! For tests: a device that only compiles pipelines. It serves drivers that cannot run anything, and so would fail the
//! self-check.

use std::collections::HashSet;
use std::sync::Arc;

use super::api::{CompilerListing, DeviceContext, MmaSupport, PhysicalDevice, PipelineDesc, Pipelines};
use super::kernels::{IntegerKernels, KernelTarget, empty, optional_kernels, plan_config};
use super::program::Program;
use crate::backend::{DeviceDesc, Diagnostics, Shapes, TestOverrides};
use crate::cpu::CpuPool;
use crate::device::{Adapter, Precision, Tier};
use crate::error::{Result, error};
use crate::graph::Graph;
use crate::plan::{Narrowing, Storage, plan};

pub struct Compiler {
    pipelines: Pipelines,
    context: Arc<DeviceContext>,
    /// Each tier in which the device could run a model in f16.
    f16_targets: Vec<KernelTarget>,
}

impl Compiler {
    /// With `native_mma`, the kernels for NVIDIA's fragment layout are included whatever the driver.
    pub fn open(adapter: &Adapter, native_mma: bool) -> Result<Self> {
        let physical = PhysicalDevice::all()?.into_iter().find(|physical| physical.adapter == *adapter);
        let physical = physical.ok_or_else(|| error!(DeviceUnavailable, "{} is no longer listed", adapter.name))?;
        let caps = physical.caps;
        let portable = KernelTarget::portable(caps, Storage::F16);
        let mut f16_targets = vec![portable];
        if caps.coopmat.is_some() {
            let matrix = KernelTarget { coopmat: caps.coopmat, ..portable };
            f16_targets.push(matrix);
            f16_targets.extend(native_mma.then_some(KernelTarget { mma: Some(MmaSupport::Native), ..matrix }));
        }
        let diagnostics =
            Diagnostics::new(TestOverrides { captures_listings: true, ..TestOverrides::default() }, false);
        let context = DeviceContext::new(
            physical,
            if caps.coopmat.is_some() { Tier::Matrix } else { Tier::Portable },
            &DeviceDesc { diagnostics, ..DeviceDesc::default() },
        )?;
        Ok(Self { pipelines: Pipelines::new(&context, None)?, context, f16_targets })
    }

    /// Every variant of every kernel that `graph` needs at `shapes`, in each precision and tier.
    pub fn pipelines_of(&self, graph: &Graph, shapes: &Shapes, cpu_pool: &CpuPool) -> Result<HashSet<PipelineDesc>> {
        let mut targets = vec![KernelTarget::portable(self.context.physical.caps, Storage::F32)];
        for narrowing in [None, Some(Precision::F16)].into_iter().filter_map(|asked| Narrowing::of(graph, asked)) {
            targets.extend(self.f16_targets.iter().map(|&target| KernelTarget { narrowing, ..target }));
        }
        if graph.quantizes_activations() {
            for target in targets.clone() {
                let offered = IntegerKernels::offered(&target.caps, Tier::Matrix);
                targets.extend(offered.map(|kernels| KernelTarget { integers: Some(kernels), ..target }));
            }
        }
        let mut wanted = HashSet::from([empty()]);
        for target in &targets {
            let plan = plan(graph, shapes, plan_config(target), &|op, inputs| cpu_pool.evaluate(op, inputs))?;
            let launches = Program::new(plan, target, None)?.launches.into_iter().flatten();
            wanted.extend(launches.flat_map(|launch| launch.variants));
            wanted.extend(optional_kernels(target));
        }
        Ok(wanted)
    }

    /// Compiles a pipeline as an engine does, and returns the compiler's listings.
    pub fn compile(&self, desc: &PipelineDesc) -> Result<Vec<CompilerListing>> {
        self.pipelines.compile(desc)?.listings(&self.context)
    }
}
