//! Opens a Vulkan device, picks its tier by the self-check, and loads models on it.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::api::{DeviceContext, PhysicalDevice, Pipelines};
use super::kernels::{IntegerKernels, KernelTarget};
use super::measured_tiles::MeasuredTiles;
use super::resources::DeviceResources;
use super::runner::VulkanRunner;
use super::self_check::{precompile_checks, self_check};
use super::weight_uploader::WeightUploader;
use crate::backend::{BackendRunner, Device, DeviceDesc, DeviceStatus, KeepAlive};
use crate::cpu::CpuPool;
use crate::device::{Adapter, Precision, Tier};
use crate::error::{Error, ErrorKind, Result, bail, ensure, error};
use crate::graph::Graph;
use crate::plan::{Narrowing, Storage};
use crate::weights::OnRepack;

struct VulkanDevice {
    resources: Arc<DeviceResources>,
    /// The best kernels that passed the self-check. Models in f32 use only its PTX and the portable ones.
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
    if tier >= Tier::Matrix && physical.caps.coopmat.is_none() {
        bail!(DeviceUnavailable, "{name} has {}", notes.join("; "));
    }
    if tier == Tier::Hopper {
        ensure!(
            best == tier,
            DeviceUnavailable,
            "{name} has no Hopper tier, which needs an H100 or H200 with VK_NVX_binary_import"
        );
        // The extension can make a device fail to open, and the driver compiles PTX only if it finds its CUDA library.
        match VulkanDevice::open(physical.clone(), tier, desc, cpu_pool.clone(), Vec::new()) {
            Err(error) if desc.tier.is_none() && is_unavailable(&error) => {
                notes.push(format!("no Hopper tier: {error}"))
            }
            opened => return Ok(Arc::new(opened?)),
        }
    } else if tier == Tier::Matrix && best == Tier::Portable {
        notes.clear();
    }
    Ok(Arc::new(VulkanDevice::open(physical, tier.min(Tier::Matrix), desc, cpu_pool, notes)?))
}

fn is_unavailable(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::DeviceUnavailable | ErrorKind::Unsupported)
}

impl VulkanDevice {
    fn open(
        physical: PhysicalDevice,
        tier: Tier,
        desc: &DeviceDesc,
        cpu_pool: CpuPool,
        mut notes: Vec<String>,
    ) -> Result<Self> {
        let context = DeviceContext::new(physical, tier, desc)?;
        let pipelines = Pipelines::new(&context, desc.cache_dir.as_deref())?;
        let uploader = WeightUploader::new(&context)?;
        let staging_bytes = context.usage.allocated.load(Ordering::Relaxed);
        let spill = desc.spill.clone();
        let tiles = desc.tunes_kernels.then(|| MeasuredTiles::open(&context.physical, desc.cache_dir.as_deref()));
        let counter_policy = Arc::default();
        let resources =
            Arc::new(DeviceResources { pipelines, uploader, context, counter_policy, tiles, cpu_pool, spill });
        let caps = resources.context.physical.caps;
        let mut f16_target = KernelTarget::portable(caps, Storage::F16);
        precompile_checks(&resources, &targets_to_check(f16_target, tier));
        if tier >= Tier::Matrix {
            f16_target = best_tensor_core_target(&resources, desc, &mut notes)?.unwrap_or(f16_target);
        }
        if tier == Tier::Hopper {
            ensure!(f16_target.coopmat.is_some(), DeviceUnavailable, "{}", notes.join("; "));
            f16_target.wgmma = true;
        }
        if f16_target.tier() != Tier::Matrix {
            self_check(&resources, f16_target)?;
        }
        self_check(&resources, f16_target.in_f32())?;
        f16_target.integers = best_integer_kernels(&resources, f16_target, &mut notes)?;
        Ok(Self { resources, f16_target, notes, staging_bytes })
    }
}

/// The targets that opening a device in `tier` checks if all goes well.
fn targets_to_check(portable: KernelTarget, tier: Tier) -> Vec<KernelTarget> {
    let coopmat = KernelTarget { coopmat: portable.caps.coopmat, ..portable };
    let mma = KernelTarget { mma: portable.caps.mma, ..coopmat };
    let hopper = KernelTarget { wgmma: true, ..mma };
    let integers = KernelTarget { integers: IntegerKernels::offered(&portable.caps, tier).next(), ..portable.in_f32() };
    match tier {
        Tier::Portable => vec![portable, portable.in_f32(), integers],
        Tier::Matrix => vec![coopmat, mma, portable.in_f32(), integers],
        Tier::Hopper => vec![hopper, hopper.in_f32(), coopmat, mma, integers],
    }
}

/// Returns the fastest integer kernels of the tier of `target` that pass the self-check. A failure is added to `notes`.
fn best_integer_kernels(
    resources: &Arc<DeviceResources>,
    target: KernelTarget,
    notes: &mut Vec<String>,
) -> Result<Option<IntegerKernels>> {
    for kernels in IntegerKernels::offered(&target.caps, target.tier()) {
        match self_check(resources, KernelTarget { integers: Some(kernels), ..target.in_f32() }) {
            Ok(()) => return Ok(Some(kernels)),
            Err(error) if is_unavailable(&error) => notes.push(format!("no {}: {error}", kernels.name())),
            Err(error) => return Err(error),
        }
    }
    Ok(None)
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
        if is_required || !is_unavailable(&error) {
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
            None => self.f16_target.in_f32(),
        };
        let target = KernelTarget { is_batch_invariant: graph.quantizes_activations(), ..target };
        let mut runner = VulkanRunner::new(self.resources.clone(), target, graph)?;
        runner.precompile(on_repack)?;
        Ok(Box::new(runner))
    }

    fn keep_alive(&self) -> Result<Option<KeepAlive>> {
        super::keep_alive::new(&self.resources).map(Some)
    }

    fn status(&self) -> DeviceStatus {
        let DeviceResources { pipelines, context, counter_policy, .. } = &*self.resources;
        DeviceStatus {
            tier: Some(self.f16_target.tier()),
            notes: self.notes.iter().cloned().chain(counter_policy.why_disabled()).collect(),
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
