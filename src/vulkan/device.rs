//! Opens a Vulkan device, picks its tier by the self-check, and loads models on it.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::api::{DeviceContext, PhysicalDevice, Pipelines, Staging};
use super::kernels::KernelTarget;
use super::resources::DeviceResources;
use super::runner::VulkanRunner;
use super::self_check::self_check;
use crate::backend::{BackendRunner, Device, DeviceDesc, DeviceStatus, KeepAlive};
use crate::cpu::CpuPool;
use crate::device::{Adapter, Precision, Tier};
use crate::error::{ErrorKind, Result, bail, error};
use crate::graph::Graph;
use crate::plan::{Narrowing, Storage};
use crate::weights::OnRepack;

struct VulkanDevice {
    resources: Arc<DeviceResources>,
    /// The best kernels that passed the self-check. Models in f32 always use the portable ones.
    f16_target: KernelTarget,
    notes: Vec<String>,
    staging_bytes: u64,
}

/// Opens a new logical device on `adapter`, and checks each kind of kernel that it will use.
pub fn open(adapter: &Adapter, desc: &DeviceDesc, cpu_pool: CpuPool) -> Result<Arc<dyn Device>> {
    let name = &adapter.name;
    let physical = PhysicalDevice::all()?
        .into_iter()
        .find(|listed| listed.adapter.index == adapter.index && listed.adapter.uuid == adapter.uuid);
    let mut physical = physical.ok_or_else(|| error!(DeviceUnavailable, "{name} is no longer listed"))?;
    physical.restrict(&desc.diagnostics.overrides);
    let best =
        physical.adapter.tier.clone().map_err(|reason| error!(DeviceUnavailable, "{name} cannot be used: {reason}"))?;
    let tier = desc.tier.unwrap_or(best);
    let mut notes = physical.adapter.notes.clone();
    if tier == Tier::Matrix && physical.caps.coopmat.is_none() {
        bail!(DeviceUnavailable, "{name} has {}", notes.join("; "));
    }

    let context = DeviceContext::new(physical, tier == Tier::Matrix, desc)?;
    let pipelines = Pipelines::new(&context, desc.cache_dir.as_deref())?;
    let staging = Staging::new(&context)?;
    let staging_bytes = context.usage.allocated.load(Ordering::Relaxed);
    let spill = desc.spill.clone();
    let resources = Arc::new(DeviceResources { pipelines, staging, context, cpu_pool, spill });
    let caps = resources.context.physical.caps;
    let mut f16_target = KernelTarget::portable(caps, Storage::F16);
    if tier == Tier::Matrix {
        notes.clear();
        f16_target = best_tensor_core_target(&resources, desc, &mut notes)?.unwrap_or(f16_target);
    }
    if f16_target.tier() == Tier::Portable {
        self_check(&resources, f16_target)?;
    }
    self_check(&resources, KernelTarget::portable(caps, Storage::F32))?;
    Ok(Arc::new(VulkanDevice { resources, f16_target, notes, staging_bytes }))
}

/// Self-checks the cooperative matrix kernels and then the MMA kernels, and returns the best that pass. A failure is
/// added to `notes`, unless `desc` demands those kernels, in which case it is an error.
fn best_tensor_core_target(
    resources: &Arc<DeviceResources>,
    desc: &DeviceDesc,
    notes: &mut Vec<String>,
) -> Result<Option<KernelTarget>> {
    let mut passes = |target: KernelTarget, what: &str, is_required: bool| {
        let Err(error) = self_check(resources, target) else { return Ok(true) };
        if is_required || !matches!(error.kind(), ErrorKind::DeviceUnavailable | ErrorKind::Unsupported) {
            return Err(error);
        }
        notes.push(format!("no {what}: {error}"));
        Ok(false)
    };
    let caps = resources.context.physical.caps;
    let coopmat = KernelTarget { coopmat: caps.coopmat, ..KernelTarget::portable(caps, Storage::F16) };
    if !passes(coopmat, "matrix tier", desc.tier.is_some())? {
        return Ok(None);
    }
    let mma = KernelTarget { mma: caps.mma, ..coopmat };
    let uses_mma = caps.mma.is_some() && passes(mma, "MMA kernels", desc.diagnostics.overrides.mma.is_some())?;
    Ok(Some(if uses_mma { mma } else { coopmat }))
}

impl Device for VulkanDevice {
    fn create_runner(
        self: Arc<Self>,
        graph: Arc<Graph>,
        precision: Option<Precision>,
        on_repack: OnRepack,
    ) -> Result<Box<dyn BackendRunner>> {
        let target = match Narrowing::of(&graph, precision) {
            Some(narrowing) => KernelTarget { narrowing, ..self.f16_target },
            None => KernelTarget::portable(self.f16_target.caps, Storage::F32),
        };
        let mut runner = VulkanRunner::new(self.resources.clone(), target, graph)?;
        runner.precompile(on_repack)?;
        Ok(Box::new(runner))
    }

    fn keep_alive(&self) -> Result<Option<KeepAlive>> {
        super::keep_alive::new(&self.resources).map(Some)
    }

    fn status(&self) -> DeviceStatus {
        let DeviceResources { pipelines, context, .. } = &*self.resources;
        DeviceStatus {
            tier: Some(self.f16_target.tier()),
            notes: self.notes.clone(),
            queues: context.queue_count(),
            memory_bytes: context.usage.allocated.load(Ordering::Relaxed).saturating_sub(self.staging_bytes),
            reserved_bytes: context.usage.reserved.load(Ordering::Relaxed),
            peak_reserved_bytes: context.usage.peak.load(Ordering::Relaxed),
            budget_bytes: Some(context.budget.bytes),
            capacity_bytes: Some(context.budget.usable().saturating_sub(self.staging_bytes)),
            pipelines: pipelines.count(),
            lost: context.is_lost(),
        }
    }
}
