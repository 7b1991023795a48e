//! Decides from a device's properties and features whether it is usable, in which tier, and with what limits.

use std::ops::Range;

use ash::vk;

use super::caps::{CoopMatShape, DeviceCaps, MmaSupport};
use super::query::DeviceQuery;
use super::quirks::Quirks;
use crate::device::AdapterKind;

pub const NO_SUBGROUPS: &str = "its driver reports a subgroup size of 0";

pub struct HeapSize {
    pub total_bytes: u64,
    pub free_bytes: u64,
}

impl DeviceQuery {
    pub fn kind(&self) -> AdapterKind {
        match self.basic.device_type {
            vk::PhysicalDeviceType::DISCRETE_GPU => AdapterKind::Discrete,
            vk::PhysicalDeviceType::INTEGRATED_GPU => AdapterKind::Integrated,
            vk::PhysicalDeviceType::CPU => AdapterKind::Software,
            _ => AdapterKind::Virtual,
        }
    }

    pub fn quirks(&self) -> Quirks {
        Quirks::of(self.basic.vendor_id, self.v12.driver_id, self.kind(), self.v13.min_subgroup_size)
    }

    /// The index of the queue family to use. A compute-only family is preferred: models overlap on one, whereas on
    /// NVIDIA's graphics family they take turns.
    pub fn compute_family(&self) -> Option<usize> {
        let has = |index: usize, flag| self.families[index].queue_flags.contains(flag);
        let can_compute = (0..self.families.len()).filter(|&index| has(index, vk::QueueFlags::COMPUTE));
        can_compute.min_by_key(|&index| has(index, vk::QueueFlags::GRAPHICS))
    }

    /// The largest heap of device memory. If the driver does not report usage, all of it counts as free.
    pub fn largest_heap(&self) -> HeapSize {
        let mut largest = HeapSize { total_bytes: 0, free_bytes: 0 };
        for (index, heap) in self.memory.memory_heaps_as_slice().iter().enumerate() {
            let free_bytes = match self.budgets.heap_budget[index] {
                0 => heap.size,
                budget => budget.saturating_sub(self.budgets.heap_usage[index]),
            };
            let is_larger = (heap.size, free_bytes) > (largest.total_bytes, largest.free_bytes);
            if heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL) && is_larger {
                largest = HeapSize { total_bytes: heap.size, free_bytes };
            }
        }
        largest
    }

    /// Fails with the first thing that every kernel needs and this device lacks.
    pub fn check_portable_tier(&self) -> Result<(), &'static str> {
        require(self.basic.api_version >= vk::API_VERSION_1_2, "its driver is older than Vulkan 1.2")?;
        require(self.compute_family().is_some(), "it has no compute queue")?;
        require(self.v12_features.buffer_device_address != 0, "it lacks bufferDeviceAddress")?;
        require(self.v11_features.storage_buffer16_bit_access != 0, "it lacks storageBuffer16BitAccess")?;
        require(self.v11.subgroup_size != 0, NO_SUBGROUPS)
    }

    /// The largest fragment shape that the matrix tier can use, or the reason that there is none.
    pub fn coopmat_shape(&self) -> Result<CoopMatShape, &'static str> {
        require(self.coopmat_features.cooperative_matrix != 0, "it lacks VK_KHR_cooperative_matrix")?;
        require(self.v12_features.shader_float16 != 0, "it lacks shaderFloat16")?;
        require(self.v12_features.vulkan_memory_model != 0, "it lacks vulkanMemoryModel")?;
        let controls_subgroups =
            self.v13_features.subgroup_size_control != 0 && self.v13_features.compute_full_subgroups != 0;
        let has_fixed_size = self.sets_subgroup_size() || self.v13.min_subgroup_size == self.v13.max_subgroup_size;
        require(controls_subgroups && has_fixed_size, "its subgroup size cannot be fixed")?;
        self.largest_shape(false).ok_or("it has no cooperative matrix shape with f16 operands and f32 accumulators")
    }

    fn largest_shape(&self, is_integer: bool) -> Option<CoopMatShape> {
        let shapes = self.coopmat_shapes.iter().copied().filter(|shape| shape.is_integer == is_integer);
        shapes.max_by_key(|shape| shape.m * shape.n * shape.k)
    }

    /// A GPU that emulates them is faster with floats. A software driver has them so that tests can run the kernels.
    fn has_dot_products(&self) -> bool {
        let is_fast = self.v13.integer_dot_product4x8_bit_packed_signed_accelerated != 0;
        self.v13_features.shader_integer_dot_product != 0 && (is_fast || self.kind() == AdapterKind::Software)
    }

    /// Returns whether this is one of NVIDIA's Hopper cards, such as an H100 or H200, with NVIDIA's own driver.
    pub fn is_hopper(&self) -> bool {
        const HOPPER_DEVICE_IDS: Range<u32> = 0x2300..0x2380;
        self.v12.driver_id == vk::DriverId::NVIDIA_PROPRIETARY && HOPPER_DEVICE_IDS.contains(&self.basic.device_id)
    }

    /// Fails with the first thing that the Hopper tier needs and this device lacks, beyond the matrix tier.
    pub fn check_hopper_tier(&self) -> Result<(), &'static str> {
        require(self.is_hopper(), "it is not a Hopper card with NVIDIA's driver")?;
        require(self.has_binary_import, "it lacks VK_NVX_binary_import")
    }

    pub fn sets_subgroup_size(&self) -> bool {
        self.v13.required_subgroup_size_stages.contains(vk::ShaderStageFlags::COMPUTE)
    }

    pub fn caps(&self) -> DeviceCaps {
        let limits = &self.basic.limits;
        let quirks = self.quirks();
        // Before Vulkan 1.3 this limit is not reported.
        let max_buffer_size = if self.v13.max_buffer_size > 0 { self.v13.max_buffer_size } else { u64::MAX };
        let has_integer_matrices =
            self.coopmat_shape().is_ok() && self.has_dot_products() && self.v12_features.shader_int8 != 0;
        DeviceCaps {
            workgroup_threads: limits.max_compute_work_group_invocations.min(limits.max_compute_work_group_size[0]),
            shared_bytes: limits.max_compute_shared_memory_size,
            workgroups: limits.max_compute_work_group_count[0],
            buffer_bytes: self.v11.max_memory_allocation_size.min(max_buffer_size),
            subgroup_size: self.v11.subgroup_size,
            sm_count: self.sm_count(),
            coopmat: self.coopmat_shape().ok(),
            mma: (quirks.has_mma_layout && self.supports_mma_kernels()).then_some(MmaSupport::Native),
            integer_coopmat: self.largest_shape(true).filter(|_| has_integer_matrices),
            has_dot_products: self.has_dot_products(),
            has_counters: false,
            submission_flops: quirks.submission_flops,
            keep_loops: quirks.keep_loops,
            forced_variant: None,
        }
    }

    fn sm_count(&self) -> u32 {
        let amd = &self.amd;
        let compute_units =
            amd.shader_engine_count * amd.shader_arrays_per_engine_count * amd.compute_units_per_shader_array;
        match self.nvidia.shader_sm_count.max(compute_units) {
            0 if self.kind() == AdapterKind::Discrete => 32,
            0 => 8,
            count => count,
        }
    }

    fn supports_mma_kernels(&self) -> bool {
        self.coopmat_shapes.iter().any(|shape| [shape.m, shape.n, shape.k] == [16, 8, 16] && !shape.is_integer)
            && self.v11.subgroup_size == 32
            && self.v11.subgroup_supported_operations.contains(vk::SubgroupFeatureFlags::SHUFFLE)
    }
}

fn require(holds: bool, reason: &'static str) -> Result<(), &'static str> {
    if holds { Ok(()) } else { Err(reason) }
}
