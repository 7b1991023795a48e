//! A Vulkan buffer together with its memory.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use ash::vk;
use gpu_allocator::vulkan::Allocation;

use super::context::DeviceContext;
use super::heap::MemoryKind;
use super::thread_bound::ThreadBound;
use crate::backend::{FaultSite, LiveObject, ObjectKind};
use crate::error::{Result, ensure};
use crate::plan::ALIGNMENT;

pub struct Buffer {
    pub(super) raw: vk::Buffer,
    context: Arc<DeviceContext>,
    allocation: Option<Allocation>,
    kind: MemoryKind,
    /// If set, the heap keeps this buffer's memory for reuse when the buffer is dropped.
    recycles_memory: bool,
    address: u64,
    len: usize,
    live: Option<LiveObject>,
    _thread: ThreadBound,
}

impl Buffer {
    /// Allocates `len` bytes, whose contents are undefined.
    pub fn new(context: &Arc<DeviceContext>, kind: MemoryKind, len: usize) -> Result<Self> {
        use vk::BufferUsageFlags as Usage;
        context.before_call(FaultSite::Allocate)?;
        let size = len.max(1).next_multiple_of(ALIGNMENT) as u64;
        let limit = context.physical.caps.buffer_bytes;
        ensure!(
            len as u64 <= limit,
            OutOfMemory,
            "{len} bytes are over the device's limit of {limit} for one allocation"
        );
        let usage = Usage::STORAGE_BUFFER | Usage::SHADER_DEVICE_ADDRESS | Usage::TRANSFER_SRC | Usage::TRANSFER_DST;
        let info = vk::BufferCreateInfo::default().size(size).usage(usage);
        // SAFETY: the size is not 0, and buffer addresses are enabled.
        let raw = context.check("vkCreateBuffer", unsafe { context.raw.create_buffer(&info, None) })?;
        let live = Some(context.diagnostics.leaks.track(ObjectKind::Buffer));
        let mut buffer = Self {
            raw,
            context: context.clone(),
            allocation: None,
            kind,
            recycles_memory: false,
            address: 0,
            len,
            live,
            _thread: Default::default(),
        };

        // SAFETY: the buffer is ours.
        let mut requirements = unsafe { context.raw.get_buffer_memory_requirements(raw) };
        requirements.alignment = requirements.alignment.max(ALIGNMENT as u64);
        if kind == MemoryKind::MappedDevice {
            requirements.memory_type_bits &= context.physical.mapped_device_types;
        }
        let allocation = context.with_heap(|heap| heap.allocate(raw, requirements, kind))?;
        context.usage.allocated.fetch_add(allocation.size(), Ordering::Relaxed);
        let allocation = buffer.allocation.insert(allocation);
        // SAFETY: the allocation meets the buffer's requirements, and is freed only after it.
        let bound = unsafe { context.raw.bind_buffer_memory(raw, allocation.memory(), allocation.offset()) };
        context.check("vkBindBufferMemory", bound)?;
        // SAFETY: the buffer is bound, and has the usage that an address needs.
        buffer.address =
            unsafe { context.raw.get_buffer_device_address(&vk::BufferDeviceAddressInfo::default().buffer(raw)) };
        Ok(buffer)
    }

    /// Frees the buffer, but lets the heap keep its memory for another buffer of the same size.
    pub fn recycle(mut self) {
        self.recycles_memory = true;
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn size(&self) -> usize {
        self.len
    }

    /// The buffer's bytes, or an empty slice for [`MemoryKind::Device`].
    pub fn mapped(&mut self) -> &mut [u8] {
        self.allocation.as_mut().and_then(Allocation::mapped_slice_mut).map_or(&mut [], |bytes| &mut bytes[..self.len])
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let context = &self.context;
        context.release(self.live.take(), |device| {
            // SAFETY: a stream returns only when its work has finished, or else abandons the device.
            unsafe { device.destroy_buffer(self.raw, None) };
            let Some(allocation) = self.allocation.take() else { return Ok(()) };
            context.usage.allocated.fetch_sub(allocation.size(), Ordering::Relaxed);
            context.with_heap(|heap| {
                if self.recycles_memory { heap.recycle(allocation, self.kind) } else { heap.free(allocation) }
            })
        });
    }
}
