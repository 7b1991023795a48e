//! A logical device with its queues and allocator. Every other wrapper holds a reference to it, so it is destroyed
//! last.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ash::{khr, nvx, vk};
use gpu_allocator::vulkan::{Allocator, AllocatorCreateDesc};
use parking_lot::{Mutex, MutexGuard, RwLock, RwLockReadGuard};

use super::heap::{Heap, HeapBudget, HeapUsage};
use super::instance::VulkanInstance;
use super::physical::PhysicalDevice;
use super::queues::Queues;
use crate::backend::{DeviceDesc, Diagnostics, FaultSite, HostShare, LiveObject, ObjectKind};
use crate::collections::CollectSmall;
use crate::device::{AdapterKind, Tier};
use crate::error::{Error, ErrorKind, Result, ensure, error};

const MAX_QUEUES: u32 = 8;
/// The shared memory that `counters.glsl` takes in every shader, with its alignment.
const COUNTER_SHARED_BYTES: u32 = 16;

/// Creating or destroying a device takes this exclusively, because some drivers are not safe when two such calls overlap.
/// Calls for PTX kernels share it. NVIDIA's driver takes its CUDA lock and its Vulkan lock in one order for those, and in
/// the other for a new device, so the two would deadlock.
static LIFECYCLE: RwLock<()> = RwLock::new(());

pub struct DeviceContext {
    pub physical: PhysicalDevice,
    pub diagnostics: Arc<Diagnostics>,
    pub budget: HeapBudget,
    pub usage: HeapUsage,
    pub(super) raw: ash::Device,
    /// Only the Hopper tier has these functions.
    pub(super) binary_import: Option<nvx::binary_import::DeviceFn>,
    pub(super) queues: Queues,
    pub(super) stall_limit: Duration,
    heap: ManuallyDrop<Mutex<Heap>>,
    lost: AtomicBool,
    /// Set if submitted work never finished. The device may then still be using any object, so nothing more is freed.
    abandoned: AtomicBool,
    live: Option<LiveObject>,
}

impl DeviceContext {
    /// Opens the device with the features of `tier`, which `physical` must support.
    pub fn new(mut physical: PhysicalDevice, tier: Tier, desc: &DeviceDesc) -> Result<Arc<Self>> {
        let matrix_tier = tier >= Tier::Matrix;
        // Counters rely on more than Vulkan promises, so they are used only where they have been seen to work.
        if matrix_tier && desc.diagnostics.overrides.counters.unwrap_or(tier == Tier::Hopper) {
            physical.caps.has_counters = true;
            physical.caps.shared_bytes -= COUNTER_SHARED_BYTES;
        }
        let instance = VulkanInstance::get()?;
        let priorities = vec![1.0; physical.queues.clamp(1, MAX_QUEUES) as usize];
        let queues =
            [vk::DeviceQueueCreateInfo::default().queue_family_index(physical.family).queue_priorities(&priorities)];
        let captures_listings = desc.diagnostics.overrides.captures_listings;
        let extensions = [
            (matrix_tier, khr::cooperative_matrix::NAME),
            (tier == Tier::Hopper, nvx::binary_import::NAME),
            (physical.is_portability_subset, khr::portability_subset::NAME),
            (captures_listings, khr::pipeline_executable_properties::NAME),
        ];
        let extensions: Vec<_> =
            extensions.iter().filter(|(is_wanted, _)| *is_wanted).map(|(_, name)| name.as_ptr()).collect_small();
        let mut v11 = vk::PhysicalDeviceVulkan11Features::default().storage_buffer16_bit_access(true);
        let mut v12 = vk::PhysicalDeviceVulkan12Features::default()
            .buffer_device_address(true)
            .shader_float16(matrix_tier)
            .shader_int8(matrix_tier && physical.caps.integer_coopmat.is_some())
            .vulkan_memory_model(matrix_tier);
        let mut v13 = vk::PhysicalDeviceVulkan13Features::default()
            .subgroup_size_control(matrix_tier)
            .compute_full_subgroups(matrix_tier)
            .shader_integer_dot_product(physical.caps.has_dot_products);
        let mut coopmat = vk::PhysicalDeviceCooperativeMatrixFeaturesKHR::default().cooperative_matrix(true);
        let mut info = vk::DeviceCreateInfo::default()
            .queue_create_infos(&queues)
            .enabled_extension_names(&extensions)
            .push_next(&mut v11)
            .push_next(&mut v12);
        if matrix_tier || physical.caps.has_dot_products {
            info = info.push_next(&mut v13);
        }
        if matrix_tier {
            info = info.push_next(&mut coopmat);
        }
        let mut listings =
            vk::PhysicalDevicePipelineExecutablePropertiesFeaturesKHR::default().pipeline_executable_info(true);
        if captures_listings {
            info = info.push_next(&mut listings);
        }

        let unavailable =
            |why: &dyn std::fmt::Debug| error!(DeviceUnavailable, "{} did not open: {why:?}", physical.adapter.name);
        let _lifecycle =
            LIFECYCLE.try_write_for(desc.stall_limit).ok_or_else(|| unavailable(&"another device is stuck"))?;
        // SAFETY: `physical` reported all that is asked for, and `info` outlives the call.
        let raw = unsafe { instance.raw.create_device(physical.raw, &info, None) }.map_err(|why| unavailable(&why))?;
        // A tenth is left for the driver's own needs, such as pipelines and command buffers.
        let free_bytes = physical.free_bytes / 10 * 9;
        let uses_host_memory = matches!(physical.adapter.kind, AdapterKind::Integrated | AdapterKind::Software);
        let host_share = HostShare::Gpu.bytes().filter(|_| uses_host_memory).unwrap_or(u64::MAX);
        let budget = HeapBudget::new(desc.memory_budget.unwrap_or(free_bytes.min(host_share)));
        let allocator = Allocator::new(&AllocatorCreateDesc {
            instance: instance.raw.clone(),
            device: raw.clone(),
            physical_device: physical.raw,
            debug_settings: Default::default(),
            buffer_device_address: true,
            allocation_sizes: budget.sizes(),
        });
        let allocator = allocator.map_err(|why| {
            // SAFETY: nothing was made from the device.
            unsafe { raw.destroy_device(None) };
            unavailable(&why)
        })?;
        // SAFETY: the device was created with this many queues of this family.
        let queue = |index| unsafe { raw.get_device_queue(physical.family, index) };
        Ok(Arc::new(Self {
            queues: Queues::new((0..priorities.len() as u32).map(queue)),
            binary_import: (tier == Tier::Hopper)
                .then(|| nvx::binary_import::Device::new(&instance.raw, &raw).fp().clone()),
            physical,
            diagnostics: desc.diagnostics.clone(),
            raw,
            heap: ManuallyDrop::new(Mutex::new(Heap::new(allocator, budget))),
            budget,
            usage: HeapUsage::default(),
            stall_limit: desc.stall_limit,
            lost: false.into(),
            abandoned: false.into(),
            live: Some(desc.diagnostics.leaks.track(ObjectKind::Device)),
        }))
    }

    /// Keeps any device from being created or destroyed meanwhile. If one is stuck in that, this gives up after the stall
    /// limit, and the caller's own deadline applies.
    pub(super) fn begin_ptx_call(&self) -> Option<RwLockReadGuard<'static, ()>> {
        LIFECYCLE.try_read_for(self.stall_limit)
    }

    pub fn queue_count(&self) -> usize {
        self.queues.count()
    }

    /// Says whether the host can write anywhere in the device's memory.
    pub fn maps_device_memory(&self) -> bool {
        self.physical.mapped_device_types != 0
    }

    pub fn free_spares(&self) {
        self.release(None, |_| self.with_heap(Heap::free_spares));
    }

    pub fn is_lost(&self) -> bool {
        self.lost.load(Ordering::Acquire)
    }

    pub fn ensure_not_lost(&self) -> Result<()> {
        ensure!(!self.is_lost(), DeviceLost, "{} was lost", self.physical.adapter.name);
        Ok(())
    }

    /// Fails if the device is lost, or if a test has injected a fault at `site`.
    pub(super) fn before_call(&self, site: FaultSite) -> Result<()> {
        self.ensure_not_lost()?;
        self.diagnostics.faults.check(site).map_err(|error| self.record_if_lost(error))
    }

    /// Converts the driver's result of `call`, and marks the device as lost if that is the error.
    pub(super) fn check<T>(&self, call: &str, result: Result<T, vk::Result>) -> Result<T> {
        result.map_err(|result| self.driver_error(call, result))
    }

    fn driver_error(&self, call: &str, result: vk::Result) -> Error {
        let kind = match result {
            vk::Result::ERROR_DEVICE_LOST => ErrorKind::DeviceLost,
            vk::Result::ERROR_OUT_OF_DEVICE_MEMORY | vk::Result::ERROR_OUT_OF_HOST_MEMORY => ErrorKind::OutOfMemory,
            _ => ErrorKind::Internal,
        };
        self.record_if_lost(Error::new(kind, format!("{call} failed on {}: {result:?}", self.physical.adapter.name)))
    }

    /// Takes a lock that is held around driver calls. If the stall limit passes first, the device counts as lost.
    pub(super) fn lock<'a, T>(&self, mutex: &'a Mutex<T>) -> Result<MutexGuard<'a, T>> {
        mutex.try_lock_for(self.stall_limit).ok_or_else(|| self.stalled())
    }

    pub(super) fn with_heap<T>(&self, work: impl FnOnce(&mut Heap) -> Result<T>) -> Result<T> {
        let mut heap = self.lock(&self.heap)?;
        let outcome = work(&mut heap);
        heap.publish(&self.usage);
        outcome
    }

    pub(super) fn stalled(&self) -> Error {
        self.record_if_lost(error!(
            DeviceLost,
            "{} did not answer within {:?}", self.physical.adapter.name, self.stall_limit
        ))
    }

    pub(super) fn abandon(&self) {
        self.abandoned.store(true, Ordering::Release);
    }

    /// Frees an object by calling `free`, unless the device may still be using it. A leaked object stays counted as
    /// `live`.
    pub(super) fn release(&self, live: Option<LiveObject>, free: impl FnOnce(&ash::Device) -> Result<()>) {
        if self.abandoned.load(Ordering::Acquire) || free(&self.raw).is_err() {
            self.abandon();
            std::mem::forget(live);
        }
    }

    fn record_if_lost(&self, error: Error) -> Error {
        if error.kind() == ErrorKind::DeviceLost {
            self.lost.store(true, Ordering::Release);
        }
        error
    }
}

impl Drop for DeviceContext {
    fn drop(&mut self) {
        // Only a hang can be injected here: a destroy has no way to fail.
        _ = self.diagnostics.faults.check(FaultSite::DestroyDevice);
        let lifecycle = LIFECYCLE.try_write_for(self.stall_limit);
        if lifecycle.is_none() || *self.abandoned.get_mut() {
            return std::mem::forget(self.live.take());
        }
        // SAFETY: every object of the device held this context, so all are gone, and each stream waited for its work.
        // The heap is not used again.
        unsafe {
            ManuallyDrop::drop(&mut self.heap);
            self.raw.destroy_device(None);
        }
    }
}
