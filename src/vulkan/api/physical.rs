//! Lists the physical devices, each with its public description and with what is needed to open it.

use std::ffi::CStr;

use ash::vk;

use super::caps::{DeviceCaps, MmaSupport};
use super::float_controls::FloatControls;
use super::heap::mapped_device_types;
use super::instance::VulkanInstance;
use super::query::DeviceQuery;
use super::selection::NO_SUBGROUPS;
use crate::backend::TestOverrides;
use crate::device::{Adapter, Tier};
use crate::error::{Result, error};

#[derive(Clone)]
pub struct PhysicalDevice {
    pub adapter: Adapter,
    pub caps: DeviceCaps,
    pub(super) raw: vk::PhysicalDevice,
    /// The free bytes of the largest heap, when the device was listed.
    pub(super) free_bytes: u64,
    /// A bit for each memory type through which the host can write anywhere in the device's memory.
    pub(super) mapped_device_types: u32,
    /// The queue family to use, and the number of queues in it.
    pub(super) family: u32,
    pub(super) queues: u32,
    /// `None` if the queues have no timestamps.
    pub(super) tick_nanoseconds: Option<f32>,
    /// Set if pipelines can require a subgroup size. Those that need full subgroups must then do so.
    pub(super) sets_subgroup_size: bool,
    pub(super) is_portability_subset: bool,
    pub(super) float_controls: FloatControls,
    /// Names the cache files. It differs between any two drivers that cannot share a cache.
    pub cache_identity: String,
}

impl PhysicalDevice {
    pub fn all() -> Result<Vec<Self>> {
        let instance = VulkanInstance::get()?;
        // SAFETY: the instance is never destroyed.
        let devices = unsafe { instance.raw.enumerate_physical_devices() }
            .map_err(|result| error!(DeviceUnavailable, "no Vulkan driver found a device ({result:?})"))?;
        let mut all: Vec<Self> = Vec::new();
        for (index, raw) in devices.into_iter().enumerate() {
            let mut device = Self::describe(&DeviceQuery::new(instance, raw), index);
            let duplicate =
                all.iter().find(|listed| listed.adapter.uuid == device.adapter.uuid && listed.adapter.tier.is_ok());
            if let Some(duplicate) = duplicate {
                device.adapter.tier =
                    Err(format!("it is vulkan:{} again, through another driver", duplicate.adapter.index));
            }
            all.push(device);
        }
        Ok(all)
    }

    /// Applies the limits and choices that a test has set.
    pub fn restrict(&mut self, overrides: &TestOverrides) {
        fn lower<T: Ord + Copy>(value: &mut T, limit: Option<T>) {
            *value = limit.map_or(*value, |limit| limit.min(*value));
        }
        let caps = &mut self.caps;
        lower(&mut caps.workgroup_threads, overrides.workgroup_threads);
        lower(&mut caps.shared_bytes, overrides.shared_bytes);
        lower(&mut caps.workgroups, overrides.workgroups);
        lower(&mut caps.sm_count, overrides.sm_count);
        lower(&mut caps.buffer_bytes, overrides.buffer_bytes);
        lower(&mut caps.subgroup_size, overrides.subgroup_size);
        lower(&mut caps.submission_flops, overrides.submission_flops);
        lower(&mut self.queues, overrides.queues);
        caps.forced_variant = overrides.variant;
        if let Some(wanted) = overrides.mma {
            caps.mma = wanted.then_some(caps.mma.unwrap_or(MmaSupport::Emulated));
        }
        if overrides.stages_weights {
            self.mapped_device_types = 0;
        }
        if overrides.rounds_in_software {
            self.float_controls.disable_rounding();
        }
        if caps.subgroup_size == 0 {
            self.adapter.tier = Err(NO_SUBGROUPS.into());
        }
    }

    fn describe(query: &DeviceQuery, index: usize) -> Self {
        let basic = &query.basic;
        let family_index = query.compute_family();
        let family = family_index.map(|index| query.families[index]).unwrap_or_default();
        let cache_uuid = format_uuid(basic.pipeline_cache_uuid);
        Self {
            adapter: describe_adapter(query, index),
            caps: query.caps(),
            raw: query.raw,
            free_bytes: query.largest_heap().free_bytes,
            mapped_device_types: mapped_device_types(&query.memory),
            family: family_index.unwrap_or(0) as u32,
            queues: family.queue_count,
            tick_nanoseconds: (family.timestamp_valid_bits > 0).then_some(basic.limits.timestamp_period),
            sets_subgroup_size: query.sets_subgroup_size(),
            is_portability_subset: query.is_portability_subset,
            float_controls: FloatControls::of(&query.v12),
            cache_identity: format!("{:04x}-{:04x}-{cache_uuid}", basic.vendor_id, basic.device_id),
        }
    }
}

fn describe_adapter(query: &DeviceQuery, index: usize) -> Adapter {
    let text = |text: Result<&CStr, _>| text.unwrap_or_default().to_string_lossy().into_owned();
    let driver = format!("{} {}", text(query.v12.driver_name_as_c_str()), text(query.v12.driver_info_as_c_str()));
    let version = query.basic.api_version;
    let major = vk::api_version_major(version);
    let minor = vk::api_version_minor(version);
    let patch = vk::api_version_patch(version);
    let why_no_matrix_tier = query.coopmat_shape().err().or(query.quirks().avoid_matrix);
    let (best_tier, note) = match (why_no_matrix_tier, query.check_hopper_tier()) {
        (Some(reason), _) => (Tier::Portable, Some(format!("no matrix tier: {reason}"))),
        (None, Err(reason)) => (Tier::Matrix, query.is_hopper().then(|| format!("no Hopper tier: {reason}"))),
        (None, Ok(())) => (Tier::Hopper, None),
    };
    Adapter {
        index,
        name: text(query.basic.device_name_as_c_str()),
        uuid: format_uuid(query.identity.device_uuid),
        kind: query.kind(),
        driver: driver.trim().into(),
        api_version: format!("{major}.{minor}.{patch}"),
        memory_bytes: query.largest_heap().total_bytes,
        tier: query.check_portable_tier().map(|()| best_tier).map_err(String::from),
        notes: note.into_iter().collect(),
    }
}

fn format_uuid(bytes: [u8; 16]) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(bytes));
    [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
}
