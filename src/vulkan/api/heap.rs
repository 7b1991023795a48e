//! A device's memory, within its budget. The budget counts whole blocks, whatever is placed in them.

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
/// A budget holds at least this many blocks, or none.
const BLOCKS: u64 = 64;

/// How a budget is cut up.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub bytes: u64,
    /// A larger buffer gets memory of its own, which goes back when it is freed.
    block: u64,
    /// Whether smaller buffers share blocks. Otherwise they too get their own.
    shares: bool,
}

impl Budget {
    pub fn new(bytes: u64) -> Self {
        let block = (bytes / BLOCKS / SMALLEST_BLOCK * SMALLEST_BLOCK).min(LARGEST_BLOCK);
        Self { bytes, block: block.max(SMALLEST_BLOCK), shares: block > 0 }
    }

    /// What buffers can always have. The allocator keeps an empty block of each of the three kinds of memory, and a
    /// small buffer needs room for another.
    pub fn usable(self) -> u64 {
        self.bytes - if self.shares { 4 * self.block } else { 0 }
    }

    pub(super) fn sizes(self) -> AllocationSizes {
        AllocationSizes::new(self.block, self.block)
    }
}

/// Bytes, for any thread to read without a lock.
#[derive(Default)]
pub struct Usage {
    /// In buffers.
    pub allocated: AtomicU64,
    /// Taken from the driver.
    pub reserved: AtomicU64,
    pub peak: AtomicU64,
}

pub(super) struct Heap {
    allocator: Allocator,
    budget: Budget,
    /// Large allocations of parked models. A model of the same build takes them over with no call to the driver.
    spares: VecDeque<(MemoryLocation, Allocation)>,
}

impl Heap {
    pub fn new(allocator: Allocator, budget: Budget) -> Self {
        Self { allocator, budget, spares: VecDeque::new() }
    }

    /// All buffers have one usage, and so accept the same types of memory. One that is `apart` shares no block.
    pub fn allocate(
        &mut self,
        buffer: vk::Buffer,
        requirements: vk::MemoryRequirements,
        location: MemoryLocation,
        apart: bool,
    ) -> Result<Allocation> {
        let size = requirements.size;
        let Budget { bytes: budget, block, shares } = self.budget;
        let at = self.spares.iter().position(|spare| spare.0 == location && spare.1.size() == size);
        if let Some((_, spare)) = at.and_then(|at| self.spares.remove(at)) {
            return Ok(spare);
        }
        // The allocator does not say beforehand whether it needs a new block, so there is always room for one. If a
        // large buffer could take that room, the next small one would free a spare that is wanted a moment later.
        let is_apart = size <= block && (apart || !shares);
        let growth = if shares { block } else { 0 } + if is_apart || size > block { size } else { 0 };
        let allocation_scheme = match is_apart {
            true => AllocationScheme::DedicatedBuffer(buffer),
            false => AllocationScheme::GpuAllocatorManaged,
        };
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

    /// Keeps a large allocation until it is taken over or its room is needed.
    pub fn set_aside(&mut self, allocation: Allocation, location: MemoryLocation) -> Result<()> {
        if allocation.size() <= self.budget.block {
            return self.free(allocation);
        }
        self.spares.push_back((location, allocation));
        Ok(())
    }

    pub fn free(&mut self, allocation: Allocation) -> Result<()> {
        self.allocator.free(allocation).map_err(|why| error!(Internal, "{why}"))
    }

    pub fn free_spares(&mut self) -> Result<()> {
        std::mem::take(&mut self.spares).into_iter().try_for_each(|(_, spare)| self.free(spare))
    }

    pub fn publish(&self, usage: &Usage) {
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
