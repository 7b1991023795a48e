//! An open Vulkan device, as its supervisor holds it.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::api::{DeviceContext, PhysicalDevice, Pipelines, Staging};
use super::kernels::KernelTarget;
use super::resources::DeviceResources;
use super::runner::VulkanRunner;
use super::self_check::self_check;
use crate::backend::{Device, DeviceDesc, DeviceStatus, KeepAlive, Runner};
use crate::cpu::CpuPool;
use crate::device::{Adapter, Precision, Tier};
use crate::error::{ErrorKind, Result, bail, error};
use crate::graph::Graph;
use crate::plan::{Narrowing, Storage};
use crate::weights::OnRepack;

struct VulkanDevice {
    resources: Arc<DeviceResources>,
    /// For models in f16.
    halves: KernelTarget,
    notes: Vec<String>,
    /// What the staging buffers take.
    own_bytes: u64,
}

/// Opens a new logical device on `adapter`, and checks each kind of kernel that it will use.
pub fn open(adapter: &Adapter, desc: &DeviceDesc, cpu_pool: CpuPool) -> Result<Arc<dyn Device>> {
    let name = &adapter.name;
    let physical = PhysicalDevice::all()?
        .into_iter()
        .find(|it| it.adapter.index == adapter.index && it.adapter.uuid == adapter.uuid);
    let mut physical = physical.ok_or_else(|| error!(DeviceUnavailable, "{name} is no longer listed"))?;
    physical.restrict(&desc.diagnostics.overrides);
    let best =
        physical.adapter.tier.clone().map_err(|reason| error!(DeviceUnavailable, "{name} cannot be used: {reason}"))?;
    let tier = desc.tier.unwrap_or(best);
    let mut notes = physical.adapter.notes.clone();
    if tier == Tier::Matrix && physical.caps.fragment.is_none() {
        bail!(DeviceUnavailable, "{name} has {}", notes.join("; "));
    }

    let context = DeviceContext::new(physical, tier == Tier::Matrix, desc)?;
    let pipelines = Pipelines::new(&context, desc.cache_dir.as_deref())?;
    let staging = Staging::new(&context)?;
    let own_bytes = context.usage.allocated.load(Ordering::Relaxed);
    let spill = desc.spill.clone();
    let resources = Arc::new(DeviceResources { pipelines, staging, context, cpu_pool, spill });
    let caps = resources.context.physical.caps;
    let mut halves = KernelTarget::portable(caps, Storage::F16);
    if tier == Tier::Matrix {
        notes.clear();
        // Whether the kernels of `target` work. If not, the device does without `what`, unless that was `demanded`.
        let mut works = |target: KernelTarget, what: &str, demanded: bool| match self_check(&resources, target) {
            Err(error)
                if !demanded && matches!(error.kind(), ErrorKind::DeviceUnavailable | ErrorKind::Unsupported) =>
            {
                notes.push(format!("no {what}: {error}"));
                Ok(false)
            }
            outcome => outcome.map(|()| true),
        };
        let matrix = KernelTarget { fragment: caps.fragment, ..halves };
        if works(matrix, "matrix tier", desc.tier.is_some())? {
            let lanes = KernelTarget { lanes: caps.lanes, ..matrix };
            let demanded = desc.diagnostics.overrides.mma.is_some();
            halves = if lanes.lanes.is_some() && works(lanes, "kernels for known lanes", demanded)? {
                lanes
            } else {
                matrix
            };
        }
    }
    if halves.tier() == Tier::Portable {
        self_check(&resources, halves)?;
    }
    self_check(&resources, KernelTarget::portable(caps, Storage::F32))?;
    Ok(Arc::new(VulkanDevice { resources, halves, notes, own_bytes }))
}

impl Device for VulkanDevice {
    fn load_for(
        self: Arc<Self>,
        on_repack: OnRepack,
        graph: Arc<Graph>,
        precision: Option<Precision>,
    ) -> Result<Box<dyn Runner>> {
        let target = match Narrowing::of(&graph, precision) {
            Some(narrowing) => KernelTarget { narrowing, ..self.halves },
            None => KernelTarget::portable(self.halves.caps, Storage::F32),
        };
        let mut runner = VulkanRunner::new(self.resources.clone(), target, graph)?;
        runner.warm_up(on_repack)?;
        Ok(Box::new(runner))
    }

    fn keep_alive(&self) -> Result<Option<KeepAlive>> {
        super::keep_alive::new(&self.resources).map(Some)
    }

    fn status(&self) -> DeviceStatus {
        let DeviceResources { pipelines, context, .. } = &*self.resources;
        DeviceStatus {
            tier: Some(self.halves.tier()),
            notes: self.notes.clone(),
            queues: context.queue_count(),
            memory_bytes: context.usage.allocated.load(Ordering::Relaxed).saturating_sub(self.own_bytes),
            reserved_bytes: context.usage.reserved.load(Ordering::Relaxed),
            peak_reserved_bytes: context.usage.peak.load(Ordering::Relaxed),
            budget_bytes: Some(context.budget.bytes),
            capacity_bytes: Some(context.budget.usable().saturating_sub(self.own_bytes)),
            pipelines: pipelines.count(),
            lost: context.is_lost(),
        }
    }
}
