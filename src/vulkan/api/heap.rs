//! Allocates a device's memory within its budget. The budget counts the allocator's whole blocks, however full they
//! are.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};

use ash::vk;
use gpu_allocator::vulkan::{Allocation, AllocationCreateDesc, AllocationScheme, Allocator};
use gpu_allocator::{AllocationSizes, MemoryLocation};

use crate::backend::over_budget;
use crate::error::{Result, error};

/// The allocator's blocks are multiples of this.
const SMALLEST_BLOCK: u64 = 4 << 20;
const LARGEST_BLOCK: u64 = 16 << 20;
/// A budget is cut into blocks only if it holds at least this many.
const MIN_BLOCKS: u64 = 64;
/// A smaller allocation is not kept as a spare. It seldom leaves a block empty, so freeing it seldom calls the driver.
const MIN_SPARE_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryKind {
    /// Device memory, which the host cannot access.
    Device,
    /// Device memory that is mapped, which only some devices have. It is never in host memory.
    MappedDevice,
    /// Mapped, and in device memory if possible. The host can write it quickly, but reads it slowly.
    Upload,
    /// Mapped, and cached by the host.
    Host,
    /// Like `Host`, in a dedicated allocation, for a buffer that lives as long as the device. If such buffers filled a
    /// shared block, the allocator would keep no empty block, and every load would pay 8 ms to allocate one.
    DedicatedHost,
}

impl MemoryKind {
    fn location(self) -> MemoryLocation {
        match self {
            Self::Device => MemoryLocation::GpuOnly,
            Self::MappedDevice | Self::Upload => MemoryLocation::CpuToGpu,
            Self::Host | Self::DedicatedHost => MemoryLocation::GpuToCpu,
        }
    }
}

/// A device's memory budget, and the size of the blocks into which it is cut.
#[derive(Clone, Copy, Debug)]
pub struct HeapBudget {
    pub bytes: u64,
    /// The size of a block. A larger buffer gets an allocation of its own, which returns to the driver when it is
    /// freed.
    block: u64,
    /// If set, smaller buffers share blocks. Otherwise every buffer has its own allocation.
    suballocates: bool,
}

impl HeapBudget {
    pub fn new(bytes: u64) -> Self {
        let block = (bytes / MIN_BLOCKS / SMALLEST_BLOCK * SMALLEST_BLOCK).min(LARGEST_BLOCK);
        Self { bytes, block: block.max(SMALLEST_BLOCK), suballocates: block > 0 }
    }

    /// The bytes that buffers can always get. The allocator keeps an empty block for each of the three kinds of memory,
    /// and a small buffer may need one more.
    pub fn usable(self) -> u64 {
        self.bytes - if self.suballocates { 4 * self.block } else { 0 }
    }

    pub(super) fn sizes(self) -> AllocationSizes {
        AllocationSizes::new(self.block, self.block)
    }
}

/// A bit for each memory type that the host can map, and that lies in the largest heap of device memory. A discrete GPU
/// has such a type only with a resizable BAR. Without one, its mapped memory is a small heap of its own.
pub(super) fn mapped_device_types(memory: &vk::PhysicalDeviceMemoryProperties) -> u32 {
    use vk::MemoryPropertyFlags as Flags;
    let heaps = memory.memory_heaps_as_slice();
    let on_device = heaps.iter().filter(|heap| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
    let largest = on_device.map(|heap| heap.size).max();
    let mut types = 0;
    for (index, kind) in memory.memory_types_as_slice().iter().enumerate() {
        let is_mapped = kind.property_flags.contains(Flags::DEVICE_LOCAL | Flags::HOST_VISIBLE | Flags::HOST_COHERENT);
        types |= u32::from(is_mapped && Some(heaps[kind.heap_index as usize].size) == largest) << index;
    }
    types
}

/// Byte counts that any thread can read without a lock.
#[derive(Default)]
pub struct HeapUsage {
    /// The bytes in live buffers.
    pub allocated: AtomicU64,
    /// The bytes allocated from the driver, now and at most so far.
    pub reserved: AtomicU64,
    pub peak: AtomicU64,
}

pub(super) struct Heap {
    allocator: Allocator,
    budget: HeapBudget,
    /// Large allocations that parked models have given up, oldest first. A model with buffers of the same sizes reuses
    /// them without calling the driver.
    spares: VecDeque<(MemoryKind, Allocation)>,
}

impl Heap {
    pub fn new(allocator: Allocator, budget: HeapBudget) -> Self {
        Self { allocator, budget, spares: VecDeque::new() }
    }

    /// Allocates memory for `buffer`, freeing spares if that makes room. All buffers have the same usage flags, so any
    /// spare of the right size and kind suits.
    pub fn allocate(
        &mut self,
        buffer: vk::Buffer,
        requirements: vk::MemoryRequirements,
        kind: MemoryKind,
    ) -> Result<Allocation> {
        let size = requirements.size;
        let HeapBudget { bytes: budget, block, suballocates } = self.budget;
        let at = self.spares.iter().position(|(spare_kind, spare)| *spare_kind == kind && spare.size() == size);
        if let Some((_, spare)) = at.and_then(|at| self.spares.remove(at)) {
            return Ok(spare);
        }
        // The allocator does not say in advance whether it needs a new block, so room for one is always kept. If a
        // large buffer could take that room, the next small one would free a spare that is needed a moment later.
        let is_dedicated = size <= block && (kind == MemoryKind::DedicatedHost || !suballocates);
        let own_bytes = if is_dedicated || size > block { size } else { 0 };
        let growth = own_bytes + if suballocates { block } else { 0 };
        let allocation_scheme = match is_dedicated {
            true => AllocationScheme::DedicatedBuffer(buffer),
            false => AllocationScheme::GpuAllocatorManaged,
        };
        let location = kind.location();
        let desc = AllocationCreateDesc { name: "", requirements, location, linear: true, allocation_scheme };
        loop {
            let refusal = if self.allocator.capacity() + growth > budget {
                over_budget(size, budget)
            } else {
                match self.allocator.allocate(&desc) {
                    Ok(allocation) => return Ok(allocation),
                    Err(why) => error!(OutOfMemory, "the driver has no room for {size} more bytes: {why}"),
                }
            };
            let (_, spare) = self.spares.pop_front().ok_or(refusal)?;
            self.free(spare)?;
        }
    }

    /// Keeps a large allocation as a spare until it is reused or its room is needed. A small one is freed.
    pub fn recycle(&mut self, allocation: Allocation, kind: MemoryKind) -> Result<()> {
        // A dedicated allocation can be bound to no other buffer than its first.
        if allocation.size() < MIN_SPARE_BYTES || allocation.is_dedicated() {
            return self.free(allocation);
        }
        self.spares.push_back((kind, allocation));
        Ok(())
    }

    pub fn free(&mut self, allocation: Allocation) -> Result<()> {
        self.allocator.free(allocation).map_err(|why| error!(Internal, "{why}"))
    }

    pub fn free_spares(&mut self) -> Result<()> {
        std::mem::take(&mut self.spares).into_iter().try_for_each(|(_, spare)| self.free(spare))
    }

    pub fn publish(&self, usage: &HeapUsage) {
        let reserved = self.allocator.capacity();
        usage.reserved.store(reserved, Ordering::Relaxed);
        usage.peak.fetch_max(reserved, Ordering::Relaxed);
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        let _ = self.free_spares();
    }
}

#[cfg(test)]
mod tests {
    use vk::MemoryPropertyFlags as Flags;

    use super::*;

    #[test]
    fn a_small_window_onto_device_memory_does_not_count_as_mapped_device_memory() {
        let types_with_window_in = |window_heap| {
            let on_device = |size| vk::MemoryHeap { size, flags: vk::MemoryHeapFlags::DEVICE_LOCAL };
            let heaps = [on_device(8 << 30), vk::MemoryHeap::default().size(64 << 30), on_device(256 << 20)];
            let mapped = Flags::HOST_VISIBLE | Flags::HOST_COHERENT;
            let types = [(Flags::DEVICE_LOCAL, 0), (mapped, 1), (Flags::DEVICE_LOCAL | mapped, window_heap)];
            let types = types.map(|(property_flags, heap_index)| vk::MemoryType { property_flags, heap_index });
            let memory = vk::PhysicalDeviceMemoryProperties::default().memory_heaps(&heaps).memory_types(&types);
            mapped_device_types(&memory)
        };
        assert_eq!([0, 2].map(types_with_window_in), [0b100, 0]);
    }
}
