//! Lists physical devices, and finds what each can do or why it cannot be used.

use std::ffi::CStr;

use ash::{amd, ext, khr, nv, vk};

use super::float_controls::FloatControls;
use super::instance::Instance;
use super::quirks::Quirks;
use crate::backend::Overrides;
use crate::device::{Adapter, AdapterKind, Tier};
use crate::error::{Result, error};

/// The shape of the matrix units' product, with f16 operands and f32 sums.
#[derive(Clone, Copy, Debug)]
pub struct CoopMatShape {
    pub rows: u32,
    pub columns: u32,
    pub depth: u32,
}

impl CoopMatShape {
    fn of(shape: &vk::CooperativeMatrixPropertiesKHR) -> Option<Self> {
        use vk::ComponentTypeKHR as Type;
        let rows = shape.m_size;
        let columns = shape.n_size;
        let depth = shape.k_size;
        let usable = [shape.a_type, shape.b_type] == [Type::FLOAT16; 2]
            && [shape.c_type, shape.result_type] == [Type::FLOAT32; 2]
            && shape.scope == vk::ScopeKHR::SUBGROUP
            && [rows, columns, depth].iter().all(|size| matches!(size, 8 | 16));
        usable.then_some(Self { rows, columns, depth })
    }
}

/// How a device has the fragments that `tensor_cores_mma.glsl` describes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MmaSupport {
    Native,
    /// For tests.
    Emulated,
}

/// What kernels are chosen by.
#[derive(Clone, Copy, Debug)]
pub struct DeviceCaps {
    pub workgroup_threads: u32,
    pub shared_bytes: u32,
    /// In one dispatch.
    pub workgroups: u32,
    pub buffer_bytes: u64,
    pub subgroup_size: u32,
    /// Multiprocessors or compute units; a guess where the driver does not say.
    pub cores: u32,
    pub fragment: Option<CoopMatShape>,
    pub lanes: Option<MmaSupport>,
    pub submission_flops: u64,
    pub keep_loops: bool,
    /// See [`Overrides::variant`].
    pub variant: Option<usize>,
}

#[derive(Clone)]
pub struct PhysicalDevice {
    pub adapter: Adapter,
    pub caps: DeviceCaps,
    pub(super) raw: vk::PhysicalDevice,
    /// Of its largest heap, when it was listed.
    pub(super) free_bytes: u64,
    pub(super) family: u32,
    pub(super) queues: u32,
    /// `None` if the queues have no timestamps.
    pub(super) tick_nanoseconds: Option<f32>,
    /// Pipelines can, and so must, name their subgroup size.
    pub(super) sets_subgroup_size: bool,
    pub(super) is_portability_subset: bool,
    pub(super) float_controls: FloatControls,
    /// Differs wherever a pipeline cache would not carry over.
    pub(super) cache_identity: String,
}

impl PhysicalDevice {
    pub fn all() -> Result<Vec<Self>> {
        let instance = Instance::get()?;
        // SAFETY: the instance is never destroyed.
        let devices = unsafe { instance.raw.enumerate_physical_devices() }
            .map_err(|result| error!(DeviceUnavailable, "no Vulkan driver found a device ({result:?})"))?;
        let mut all: Vec<Self> = Vec::new();
        for (index, raw) in devices.into_iter().enumerate() {
            let mut device = Query::new(instance, raw).describe(index);
            let twin = all.iter().find(|it| it.adapter.uuid == device.adapter.uuid && it.adapter.tier.is_ok());
            if let Some(twin) = twin {
                device.adapter.tier = Err(format!("it is vulkan:{} again, through another driver", twin.adapter.index));
            }
            all.push(device);
        }
        Ok(all)
    }

    pub fn restrict(&mut self, limits: &Overrides) {
        fn lower<T: Ord + Copy>(value: &mut T, limit: Option<T>) {
            *value = limit.map_or(*value, |limit| limit.min(*value));
        }
        let caps = &mut self.caps;
        lower(&mut caps.workgroup_threads, limits.workgroup_threads);
        lower(&mut caps.shared_bytes, limits.shared_bytes);
        lower(&mut caps.workgroups, limits.workgroups);
        lower(&mut caps.buffer_bytes, limits.buffer_bytes);
        lower(&mut caps.subgroup_size, limits.subgroup_size);
        lower(&mut caps.submission_flops, limits.submission_flops);
        lower(&mut self.queues, limits.queues);
        caps.variant = limits.variant;
        if let Some(wanted) = limits.mma {
            caps.lanes = wanted.then_some(caps.lanes.unwrap_or(MmaSupport::Emulated));
        }
        if limits.rounds_in_software {
            self.float_controls.forget_rounding();
        }
        if caps.subgroup_size == 0 {
            self.adapter.tier = Err(NO_SUBGROUPS.into());
        }
    }
}

const NO_SUBGROUPS: &str = "its driver reports a subgroup size of 0";

/// What the driver says of one device. Structures that its version or extensions lack stay zeroed.
#[derive(Default)]
struct Query {
    raw: vk::PhysicalDevice,
    basic: vk::PhysicalDeviceProperties,
    identity: vk::PhysicalDeviceIDProperties<'static>,
    v11: vk::PhysicalDeviceVulkan11Properties<'static>,
    v12: vk::PhysicalDeviceVulkan12Properties<'static>,
    v13: vk::PhysicalDeviceVulkan13Properties<'static>,
    nvidia: vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV<'static>,
    amd: vk::PhysicalDeviceShaderCorePropertiesAMD<'static>,
    has_v11: vk::PhysicalDeviceVulkan11Features<'static>,
    has_v12: vk::PhysicalDeviceVulkan12Features<'static>,
    has_v13: vk::PhysicalDeviceVulkan13Features<'static>,
    has_matrix: vk::PhysicalDeviceCooperativeMatrixFeaturesKHR<'static>,
    /// The matrix units' shapes that our kernels can use.
    fragments: Vec<CoopMatShape>,
    memory: vk::PhysicalDeviceMemoryProperties,
    budgets: vk::PhysicalDeviceMemoryBudgetPropertiesEXT<'static>,
    families: Vec<vk::QueueFamilyProperties>,
    is_portability_subset: bool,
}

impl Query {
    fn new(instance: &'static Instance, raw: vk::PhysicalDevice) -> Self {
        let api = &instance.raw;
        // SAFETY: `raw` came from this instance, and these queries exist in every version.
        let (basic, memory, families, extensions) = unsafe {
            (
                api.get_physical_device_properties(raw),
                api.get_physical_device_memory_properties(raw),
                api.get_physical_device_queue_family_properties(raw),
                api.enumerate_device_extension_properties(raw).unwrap_or_default(),
            )
        };
        let offers = |name: &CStr| extensions.iter().any(|it| it.extension_name_as_c_str() == Ok(name));
        let is_portability_subset = offers(khr::portability_subset::NAME);
        let mut query = Self { raw, basic, memory, families, is_portability_subset, ..Self::default() };
        if basic.api_version < vk::API_VERSION_1_2 {
            return query;
        }

        let mut properties = vk::PhysicalDeviceProperties2::default()
            .push_next(&mut query.identity)
            .push_next(&mut query.v11)
            .push_next(&mut query.v12);
        let mut features =
            vk::PhysicalDeviceFeatures2::default().push_next(&mut query.has_v11).push_next(&mut query.has_v12);
        if basic.api_version >= vk::API_VERSION_1_3 {
            properties = properties.push_next(&mut query.v13);
            features = features.push_next(&mut query.has_v13);
        }
        if offers(nv::shader_sm_builtins::NAME) {
            properties = properties.push_next(&mut query.nvidia);
        }
        if offers(amd::shader_core_properties::NAME) {
            properties = properties.push_next(&mut query.amd);
        }
        if offers(khr::cooperative_matrix::NAME) {
            features = features.push_next(&mut query.has_matrix);
            let matrix = khr::cooperative_matrix::Instance::new(instance.entry, api);
            // SAFETY: the device offers the extension.
            let shapes = unsafe { matrix.get_physical_device_cooperative_matrix_properties(raw) };
            query.fragments = shapes.unwrap_or_default().iter().filter_map(CoopMatShape::of).collect();
        }
        if offers(ext::memory_budget::NAME) {
            let mut memory = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut query.budgets);
            // SAFETY: the device offers the extension.
            unsafe { api.get_physical_device_memory_properties2(raw, &mut memory) };
        }
        // SAFETY: each chained structure belongs to a version or an extension that the device has. The pointers that
        // link them are never followed again.
        unsafe {
            api.get_physical_device_properties2(raw, &mut properties);
            api.get_physical_device_features2(raw, &mut features);
        }
        query
    }

    fn describe(&self, index: usize) -> PhysicalDevice {
        let text =
            |text: Result<&CStr, _>| text.map(|text: &CStr| text.to_string_lossy().into_owned()).unwrap_or_default();
        let basic = &self.basic;
        let limits = &self.basic.limits;
        let kind = match basic.device_type {
            vk::PhysicalDeviceType::DISCRETE_GPU => AdapterKind::Discrete,
            vk::PhysicalDeviceType::INTEGRATED_GPU => AdapterKind::Integrated,
            vk::PhysicalDeviceType::CPU => AdapterKind::Software,
            _ => AdapterKind::Virtual,
        };
        let quirks = Quirks::of(basic.vendor_id, self.v12.driver_id, kind, self.v13.min_subgroup_size);
        // On a compute-only family, models overlap; on NVIDIA's graphics family they take turns.
        let computing =
            self.families.iter().enumerate().filter(|(_, it)| it.queue_flags.contains(vk::QueueFlags::COMPUTE));
        let family = computing.min_by_key(|(_, family)| family.queue_flags.contains(vk::QueueFlags::GRAPHICS));
        let fragment = self.fragment();
        let not_matrix = fragment.err().or(quirks.avoid_matrix);
        let (memory_bytes, free_bytes) = self.largest_heap();

        let adapter = Adapter {
            index,
            name: text(basic.device_name_as_c_str()),
            uuid: format_uuid(self.identity.device_uuid),
            kind,
            driver: format!("{} {}", text(self.v12.driver_name_as_c_str()), text(self.v12.driver_info_as_c_str()))
                .trim()
                .into(),
            api_version: [vk::api_version_major, vk::api_version_minor, vk::api_version_patch]
                .map(|part| part(basic.api_version).to_string())
                .join("."),
            memory_bytes,
            tier: match self.lack(family.is_some()) {
                Some(reason) => Err(reason.into()),
                None => Ok(if not_matrix.is_some() { Tier::Portable } else { Tier::Matrix }),
            },
            notes: not_matrix.map(|reason| format!("no matrix tier: {reason}")).into_iter().collect(),
        };
        let amd_cores = self.amd.shader_engine_count
            * self.amd.shader_arrays_per_engine_count
            * self.amd.compute_units_per_shader_array;
        let caps = DeviceCaps {
            workgroup_threads: limits.max_compute_work_group_invocations.min(limits.max_compute_work_group_size[0]),
            shared_bytes: limits.max_compute_shared_memory_size,
            workgroups: limits.max_compute_work_group_count[0],
            buffer_bytes: self
                .v11
                .max_memory_allocation_size
                .min(Some(self.v13.max_buffer_size).filter(|&it| it > 0).unwrap_or(u64::MAX)),
            subgroup_size: self.v11.subgroup_size,
            cores: match self.nvidia.shader_sm_count.max(amd_cores) {
                0 if kind == AdapterKind::Discrete => 32,
                0 => 8,
                cores => cores,
            },
            fragment: fragment.ok(),
            lanes: (quirks.known_lanes && self.offers_lanes()).then_some(MmaSupport::Native),
            submission_flops: quirks.submission_flops,
            keep_loops: quirks.keep_loops,
            variant: None,
        };
        PhysicalDevice {
            adapter,
            caps,
            raw: self.raw,
            free_bytes,
            family: family.map_or(0, |(index, _)| index as u32),
            queues: family.map_or(0, |(_, family)| family.queue_count),
            tick_nanoseconds: family
                .filter(|(_, family)| family.timestamp_valid_bits > 0)
                .map(|_| limits.timestamp_period),
            sets_subgroup_size: self.sets_subgroup_size(),
            is_portability_subset: self.is_portability_subset,
            float_controls: FloatControls::of(&self.v12),
            cache_identity: format!(
                "{:04x}-{:04x}-{}",
                basic.vendor_id,
                basic.device_id,
                format_uuid(basic.pipeline_cache_uuid)
            ),
        }
    }

    /// The size of the largest heap of device memory, and how much of it is free: all, if the driver does not say.
    fn largest_heap(&self) -> (u64, u64) {
        let heaps = self.memory.memory_heaps_as_slice().iter().enumerate();
        let local = heaps.filter(|(_, heap)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
        let sizes = local.map(|(at, heap)| match self.budgets.heap_budget[at] {
            0 => (heap.size, heap.size),
            budget => (heap.size, budget.saturating_sub(self.budgets.heap_usage[at])),
        });
        sizes.max().unwrap_or_default()
    }

    /// The first thing that every kernel needs and this device lacks.
    fn lack(&self, computes: bool) -> Option<&'static str> {
        first_failure([
            (self.basic.api_version >= vk::API_VERSION_1_2, "its driver is older than Vulkan 1.2"),
            (computes, "it has no compute queue"),
            (self.has_v12.buffer_device_address != 0, "it lacks bufferDeviceAddress"),
            (self.has_v11.storage_buffer16_bit_access != 0, "it lacks storageBuffer16BitAccess"),
            (self.v11.subgroup_size != 0, NO_SUBGROUPS),
        ])
    }

    fn sets_subgroup_size(&self) -> bool {
        self.v13.required_subgroup_size_stages.contains(vk::ShaderStageFlags::COMPUTE)
    }

    fn offers_lanes(&self) -> bool {
        self.fragments.iter().any(|it| [it.rows, it.columns, it.depth] == [16, 8, 16])
            && self.v11.subgroup_size == 32
            && self.v11.subgroup_supported_operations.contains(vk::SubgroupFeatureFlags::SHUFFLE)
    }

    /// The largest shape that the matrix kernels can use, or why there is none.
    fn fragment(&self) -> Result<CoopMatShape, &'static str> {
        let has_fixed_subgroups = self.sets_subgroup_size() || self.v13.min_subgroup_size == self.v13.max_subgroup_size;
        let controls_subgroups = self.has_v13.subgroup_size_control != 0 && self.has_v13.compute_full_subgroups != 0;
        first_failure([
            (self.has_matrix.cooperative_matrix != 0, "it lacks VK_KHR_cooperative_matrix"),
            (self.has_v12.shader_float16 != 0, "it lacks shaderFloat16"),
            (self.has_v12.vulkan_memory_model != 0, "it lacks vulkanMemoryModel"),
            (controls_subgroups && has_fixed_subgroups, "its subgroup size cannot be fixed"),
        ])
        .map_or(Ok(()), Err)?;
        let largest = self.fragments.iter().copied().max_by_key(|it| it.rows * it.columns * it.depth);
        largest.ok_or("its matrix units have no shape with f16 operands and f32 sums")
    }
}

fn first_failure<const N: usize>(checks: [(bool, &'static str); N]) -> Option<&'static str> {
    checks.into_iter().find_map(|(holds, reason)| (!holds).then_some(reason))
}

fn format_uuid(bytes: [u8; 16]) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(bytes));
    [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
}
