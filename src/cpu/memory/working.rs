//! The working memory of one interpreter: its buffer pool, and its reservations and charges against the CPU's budget.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::alloc::{MAX_TENSOR_BYTES, MIN_POOLED_BYTES, tensor_bytes};
use super::buffer_pool::{BufferPool, Spare};
use crate::backend::{Charge, Diagnostics, FaultSite};
use crate::cpu::budget::{CpuBudget, SpareHolder};
use crate::error::{Result, ensure};
use crate::process::return_freed_memory;
use crate::tensor::{DType, Dims};

/// Smaller runs leave too little in the allocator to be worth a pass over the whole heap.
const MIN_BYTES_TO_TRIM: u64 = 4 << 20;

pub struct WorkingMemory {
    recycles: bool,
    diagnostics: Option<Arc<Diagnostics>>,
    budget: Arc<CpuBudget>,
    pool: Mutex<BufferPool>,
    /// The charge of this pool and of its siblings, for any thread to read.
    gauge: Arc<AtomicU64>,
    /// This pool's part of the gauge.
    gauged_bytes: AtomicU64,
    /// The largest charge since the last trim.
    peak_bytes: AtomicU64,
}

/// Memory outside the pool that counts as working memory until this is dropped.
pub struct ScratchCharge<'a> {
    memory: &'a WorkingMemory,
    bytes: u64,
}

impl WorkingMemory {
    /// Creates a memory with no budget and no recycling, whose buffers become tensors without a copy.
    pub fn plain() -> Arc<Self> {
        Arc::new(Self::new(false, CpuBudget::unlimited(), None))
    }

    pub fn recycling(budget: &Arc<CpuBudget>, diagnostics: Option<Arc<Diagnostics>>) -> Arc<Self> {
        Self::new(true, budget.clone(), diagnostics).register()
    }

    /// Creates the memory for a second run of the same model. Both count in one gauge.
    pub fn sibling(&self) -> Arc<Self> {
        let mut sibling = Self::new(self.recycles, self.budget.clone(), self.diagnostics.clone());
        sibling.gauge = self.gauge.clone();
        sibling.register()
    }

    /// Creates a pool without a budget for packing weights, which are counted as weights and not as working memory.
    pub fn for_packing(&self) -> Arc<Self> {
        Self::recycling(&CpuBudget::unlimited(), self.diagnostics.clone())
    }

    fn new(recycles: bool, budget: Arc<CpuBudget>, diagnostics: Option<Arc<Diagnostics>>) -> Self {
        let pool = Mutex::new(BufferPool::new(budget.empty_charge()));
        Self {
            recycles,
            diagnostics,
            budget,
            pool,
            gauge: Arc::default(),
            gauged_bytes: 0.into(),
            peak_bytes: 0.into(),
        }
    }

    fn register(self) -> Arc<Self> {
        let memory = Arc::new(self);
        memory.budget.register(Arc::<Self>::downgrade(&memory));
        memory
    }

    /// Refuses a tensor that is over the limit.
    pub fn check_tensor_size(&self, dtype: DType, shape: &[usize]) -> Result<()> {
        let lowered = self.diagnostics.as_ref().and_then(|diagnostics| diagnostics.overrides.buffer_bytes);
        let limit = lowered.unwrap_or(MAX_TENSOR_BYTES).min(MAX_TENSOR_BYTES).min(isize::MAX as u64);
        let bytes = tensor_bytes(dtype, shape);
        let shape = Dims(shape);
        ensure!(bytes <= limit, OutOfMemory, "a tensor of {dtype}{shape} is over the CPU's limit of {limit} bytes");
        Ok(())
    }

    /// Checks that a tensor may be allocated, and returns its number of elements.
    pub(super) fn check_allocation(&self, dtype: DType, shape: &[usize]) -> Result<usize> {
        self.check_tensor_size(dtype, shape)?;
        if let Some(diagnostics) = &self.diagnostics {
            diagnostics.faults.check(FaultSite::Allocate)?;
        }
        Ok(if shape.contains(&0) { 0 } else { shape.iter().product() })
    }

    pub(super) fn recycles(&self) -> bool {
        self.recycles
    }

    /// Returns true if new buffers are to be filled with NaN, so that tests notice an element that no kernel wrote.
    pub(super) fn poisons_buffers(&self) -> bool {
        self.diagnostics.as_ref().is_some_and(|diagnostics| diagnostics.guard_memory)
    }

    /// Counts `bytes` that the caller is about to allocate by itself.
    pub fn charge_scratch(&self, bytes: u64) -> Result<ScratchCharge<'_>> {
        let bytes = if bytes < MIN_POOLED_BYTES { 0 } else { bytes };
        if bytes > 0 {
            self.add_used(bytes)?;
        }
        Ok(ScratchCharge { memory: self, bytes })
    }

    /// Sets `bytes` aside for the run that is about to start. Returns false if that would take a wait.
    pub fn try_reserve(&self, bytes: u64) -> bool {
        let mut pool = self.pool.lock();
        if pool.reserved_bytes >= bytes.max(1) {
            return true;
        }
        if !self.budget.admits(bytes.max(pool.charge.bytes())) {
            return false;
        }
        pool.reserved_bytes = bytes;
        let missing = bytes.saturating_sub(pool.charge.bytes());
        drop(pool);
        if missing == 0 {
            return true;
        }
        let charged = self.budget.try_charge(missing);
        self.update(|pool| match charged {
            Ok(charge) => pool.charge.absorb(charge),
            Err(_) => pool.reserved_bytes = 0,
        });
        self.pool.lock().reserved_bytes > 0
    }

    /// Sets `charge` aside for the run that is about to start.
    pub fn reserve(&self, charge: Charge) {
        self.update(|pool| {
            pool.reserved_bytes = charge.bytes();
            pool.charge.absorb(charge);
        });
    }

    pub fn cancel_reservation(&self) {
        self.update(|pool| pool.reserved_bytes = 0);
        self.budget.notify();
    }

    /// Ends a run and its reservation. If the run ran out of budget, returns a lower bound on the bytes that it needs.
    pub fn end_run(&self) -> Option<u64> {
        let mut shortage = None;
        self.update(|pool| {
            shortage = pool.shortage.take();
            pool.exact = shortage.is_some();
            pool.end_run();
        });
        self.budget.notify();
        shortage
    }

    /// Gives the spare buffers back to the system, and returns the bytes freed. Any thread may call this.
    pub fn free_spares(&self) -> u64 {
        self.update(BufferPool::discard_spares)
    }

    /// Gives up all working memory between two runs.
    pub fn release(&self) {
        self.free_spares();
        self.cancel_reservation();
    }

    /// Gives up all working memory, and has the allocator give back what earlier runs have freed.
    pub fn trim(&self) {
        self.release();
        if self.peak_bytes.swap(0, Ordering::Relaxed) >= MIN_BYTES_TO_TRIM {
            return_freed_memory();
        }
    }

    /// Returns the gauge of the bytes that count against the budget.
    pub fn gauge(&self) -> &Arc<AtomicU64> {
        &self.gauge
    }

    pub(super) fn take_spare(&self, dtype: DType, bytes: u64) -> Option<Spare> {
        self.pool.lock().take_spare(dtype, bytes)
    }

    pub(super) fn recycle(&self, spare: Spare, needed_bytes: u64) {
        self.pool.lock().recycle(spare, needed_bytes);
    }

    pub(super) fn remove_used(&self, bytes: u64) {
        self.pool.lock().remove_used(bytes);
    }

    /// Counts `bytes` as in use, or notes the shortage.
    pub(super) fn add_used(&self, bytes: u64) -> Result<()> {
        let mut pool = self.pool.lock();
        while let Err(missing) = pool.add_used(bytes) {
            let needed = pool.needed_bytes.saturating_add(bytes);
            drop(pool);
            let charged = self.budget.try_charge(missing);
            pool = self.pool.lock();
            let charge = charged.inspect_err(|_| pool.shortage = pool.shortage.max(Some(needed)))?;
            pool.charge.absorb(charge);
        }
        self.update_gauge(&pool);
        Ok(())
    }

    /// Changes the pool, lowers its charge to what it then needs, and returns the bytes by which the charge fell.
    fn update(&self, change: impl FnOnce(&mut BufferPool)) -> u64 {
        let mut pool = self.pool.lock();
        change(&mut pool);
        let freed = pool.shrink_charge();
        self.update_gauge(&pool);
        freed
    }

    fn update_gauge(&self, pool: &BufferPool) {
        let bytes = pool.charge.bytes();
        let change = bytes.wrapping_sub(self.gauged_bytes.swap(bytes, Ordering::Relaxed));
        self.gauge.fetch_add(change, Ordering::Relaxed);
        self.peak_bytes.fetch_max(bytes, Ordering::Relaxed);
    }
}

impl SpareHolder for WorkingMemory {
    fn free_spares(&self) -> u64 {
        Self::free_spares(self)
    }
}

impl Drop for WorkingMemory {
    fn drop(&mut self) {
        self.gauge.fetch_sub(*self.gauged_bytes.get_mut(), Ordering::Relaxed);
    }
}

impl Drop for ScratchCharge<'_> {
    fn drop(&mut self) {
        if self.bytes > 0 {
            self.memory.remove_used(self.bytes);
        }
    }
}
