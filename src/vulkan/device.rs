//! An open Vulkan device, as its supervisor holds it.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::api::{Context, Physical, Pipelines, Staging};
use super::kernels::Target;
use super::runner::VulkanRunner;
use super::self_check::self_check;
use crate::backend::{Device, DeviceDesc, DeviceStatus, Keeper, Runner};
use crate::cpu::Host;
use crate::device::{Adapter, Precision, Tier};
use crate::error::{ErrorKind, Result, bail, error};
use crate::graph::Graph;
use crate::plan::Storage;

/// What a device's models share.
pub struct Shared {
    pub pipelines: Pipelines,
    pub staging: Staging,
    pub context: Arc<Context>,
    pub host: Host,
}

impl Shared {
    pub fn target(&self, tier: Tier, precision: Precision) -> Target {
        let traits = self.context.physical.traits;
        match precision {
            Precision::F32 => Target { traits, storage: Storage::F32, fragment: None },
            Precision::F16 => {
                Target { traits, storage: Storage::F16, fragment: traits.fragment.filter(|_| tier == Tier::Matrix) }
            }
        }
    }
}

struct VulkanDevice {
    shared: Arc<Shared>,
    tier: Tier,
    notes: Vec<String>,
    /// What the staging buffers take.
    own_bytes: u64,
}

/// Opens a new logical device on `adapter`, and checks its tier with a first dispatch.
pub fn open(adapter: &Adapter, desc: &DeviceDesc, host: Host) -> Result<Arc<dyn Device>> {
    let name = &adapter.name;
    let physical =
        Physical::all()?.into_iter().find(|it| it.adapter.index == adapter.index && it.adapter.uuid == adapter.uuid);
    let mut physical = physical.ok_or_else(|| error!(DeviceUnavailable, "{name} is no longer listed"))?;
    physical.restrict(&desc.seams.limits);
    let best =
        physical.adapter.tier.clone().map_err(|reason| error!(DeviceUnavailable, "{name} cannot be used: {reason}"))?;
    let (mut tier, mut notes) = (desc.tier.unwrap_or(best), physical.adapter.notes.clone());
    if tier == Tier::Matrix && physical.traits.fragment.is_none() {
        bail!(DeviceUnavailable, "{name} has {}", notes.join("; "));
    }

    let context = Context::new(physical, tier == Tier::Matrix, desc)?;
    let (pipelines, staging) = (Pipelines::new(&context, desc.cache_dir.as_deref())?, Staging::new(&context)?);
    let own_bytes = context.usage.allocated.load(Ordering::Relaxed);
    let shared = Arc::new(Shared { pipelines, staging, context, host });
    if tier == Tier::Matrix {
        notes.clear();
        match self_check(&shared, shared.target(tier, Precision::F16)) {
            Err(error)
                if desc.tier.is_none()
                    && matches!(error.kind(), ErrorKind::DeviceUnavailable | ErrorKind::Unsupported) =>
            {
                notes.push(format!("no matrix tier: {error}"));
                tier = Tier::Portable;
            }
            outcome => outcome?,
        }
    }
    if tier == Tier::Portable {
        self_check(&shared, shared.target(tier, Precision::F32))?;
    }
    Ok(Arc::new(VulkanDevice { shared, tier, notes, own_bytes }))
}

impl Device for VulkanDevice {
    fn load_for(self: Arc<Self>, keeper: Keeper, graph: Arc<Graph>, precision: Precision) -> Result<Box<dyn Runner>> {
        let mut runner = VulkanRunner::new(self.shared.clone(), self.shared.target(self.tier, precision), graph)?;
        runner.warm_up(keeper)?;
        Ok(Box::new(runner))
    }

    fn status(&self) -> DeviceStatus {
        let Shared { pipelines, context, .. } = &*self.shared;
        DeviceStatus {
            tier: Some(self.tier),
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
