//! An open Vulkan device, as its supervisor holds it.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::api::{Context, Physical, Pipelines, Staging};
use super::kernels::Target;
use super::runner::VulkanRunner;
use super::self_check::self_check;
use crate::backend::{Custodian, Device, DeviceDesc, DeviceStatus, Pulse, Runner, Spill};
use crate::cpu::CpuPool;
use crate::device::{Adapter, Precision, Tier};
use crate::error::{ErrorKind, Result, bail, error};
use crate::graph::Graph;
use crate::plan::{Narrowing, Storage};

/// What a device's models share.
pub struct Shared {
    pub pipelines: Pipelines,
    pub staging: Staging,
    pub context: Arc<Context>,
    pub cpu_pool: CpuPool,
    pub spill: Arc<Spill>,
}

struct VulkanDevice {
    shared: Arc<Shared>,
    /// For models in f16.
    halves: Target,
    notes: Vec<String>,
    /// What the staging buffers take.
    own_bytes: u64,
}

/// Opens a new logical device on `adapter`, and checks each kind of kernel that it will use.
pub fn open(adapter: &Adapter, desc: &DeviceDesc, cpu_pool: CpuPool) -> Result<Arc<dyn Device>> {
    let name = &adapter.name;
    let physical =
        Physical::all()?.into_iter().find(|it| it.adapter.index == adapter.index && it.adapter.uuid == adapter.uuid);
    let mut physical = physical.ok_or_else(|| error!(DeviceUnavailable, "{name} is no longer listed"))?;
    physical.restrict(&desc.diagnostics.overrides);
    let best =
        physical.adapter.tier.clone().map_err(|reason| error!(DeviceUnavailable, "{name} cannot be used: {reason}"))?;
    let tier = desc.tier.unwrap_or(best);
    let mut notes = physical.adapter.notes.clone();
    if tier == Tier::Matrix && physical.traits.fragment.is_none() {
        bail!(DeviceUnavailable, "{name} has {}", notes.join("; "));
    }

    let context = Context::new(physical, tier == Tier::Matrix, desc)?;
    let pipelines = Pipelines::new(&context, desc.cache_dir.as_deref())?;
    let staging = Staging::new(&context)?;
    let own_bytes = context.usage.allocated.load(Ordering::Relaxed);
    let spill = desc.spill.clone();
    let shared = Arc::new(Shared { pipelines, staging, context, cpu_pool, spill });
    let traits = shared.context.physical.traits;
    let mut halves = Target::portable(traits, Storage::F16);
    if tier == Tier::Matrix {
        notes.clear();
        // Whether the kernels of `target` work. If not, the device does without `what`, unless that was `demanded`.
        let mut works = |target: Target, what: &str, demanded: bool| match self_check(&shared, target) {
            Err(error)
                if !demanded && matches!(error.kind(), ErrorKind::DeviceUnavailable | ErrorKind::Unsupported) =>
            {
                notes.push(format!("no {what}: {error}"));
                Ok(false)
            }
            outcome => outcome.map(|()| true),
        };
        let matrix = Target { fragment: traits.fragment, ..halves };
        if works(matrix, "matrix tier", desc.tier.is_some())? {
            let lanes = Target { lanes: traits.lanes, ..matrix };
            let demanded = desc.diagnostics.overrides.lanes.is_some();
            halves = if lanes.lanes.is_some() && works(lanes, "kernels for known lanes", demanded)? {
                lanes
            } else {
                matrix
            };
        }
    }
    if halves.tier() == Tier::Portable {
        self_check(&shared, halves)?;
    }
    self_check(&shared, Target::portable(traits, Storage::F32))?;
    Ok(Arc::new(VulkanDevice { shared, halves, notes, own_bytes }))
}

impl Device for VulkanDevice {
    fn load_for(
        self: Arc<Self>,
        custodian: Custodian,
        graph: Arc<Graph>,
        precision: Option<Precision>,
    ) -> Result<Box<dyn Runner>> {
        let target = match Narrowing::of(&graph, precision) {
            Some(narrowing) => Target { narrowing, ..self.halves },
            None => Target::portable(self.halves.traits, Storage::F32),
        };
        let mut runner = VulkanRunner::new(self.shared.clone(), target, graph)?;
        runner.warm_up(custodian)?;
        Ok(Box::new(runner))
    }

    fn pulse(&self) -> Result<Option<Pulse>> {
        super::pulse::new(&self.shared).map(Some)
    }

    fn status(&self) -> DeviceStatus {
        let Shared { pipelines, context, .. } = &*self.shared;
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
