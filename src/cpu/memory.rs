//! Fallible allocation under the CPU's budget, from a pool of buffers that one interpreter reuses between nodes and runs.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::budget::CpuBudget;
use super::number::Scalar;
use super::pool::{Pool, Spare};
use crate::backend::{Charge, Diagnostics, FaultSite};
use crate::error::{Result, ensure, error};
use crate::process::return_freed_memory;
use crate::tensor::{DType, Dims};

/// The largest tensor, in bytes.
const TENSOR_LIMIT: u64 = 4 << 30;
/// Below this many bytes the allocator is as quick as the pool, and a buffer is neither recycled nor counted.
const SMALL: u64 = 4096;
pub const CACHE_LINE: usize = 64;
/// Runs that took less leave too little in the allocator to be worth a pass over the whole heap.
const WORTH_TRIMMING: u64 = 4 << 20;

pub struct WorkingMemory {
    recycles: bool,
    diagnostics: Option<Arc<Diagnostics>>,
    budget: Arc<CpuBudget>,
    pool: Mutex<Pool>,
    /// The pool's charge, for any thread to read.
    gauge: Arc<AtomicU64>,
    /// The largest charge since the last trim.
    peak_bytes: AtomicU64,
}

/// Memory outside the pool that counts as working memory until this is dropped.
pub struct Hold<'a> {
    memory: &'a WorkingMemory,
    bytes: u64,
}

impl WorkingMemory {
    /// Recycles nothing, so that a buffer becomes a tensor without a copy, and has no budget.
    pub fn plain() -> Arc<Self> {
        Arc::new(Self::new(false, CpuBudget::unlimited(), None))
    }

    pub fn recycling(budget: &Arc<CpuBudget>, diagnostics: Option<Arc<Diagnostics>>) -> Arc<Self> {
        let memory = Arc::new(Self::new(true, budget.clone(), diagnostics));
        budget.register(&memory);
        memory
    }

    /// Another pool with no budget, for packing weights, which are counted as such.
    pub fn for_packing(&self) -> Arc<Self> {
        Self::recycling(&CpuBudget::unlimited(), self.diagnostics.clone())
    }

    fn new(recycles: bool, budget: Arc<CpuBudget>, diagnostics: Option<Arc<Diagnostics>>) -> Self {
        let pool = Mutex::new(Pool::new(budget.empty_charge()));
        Self { recycles, diagnostics, budget, pool, gauge: Arc::default(), peak_bytes: AtomicU64::new(0) }
    }

    /// Refuses a tensor that is over the limit.
    pub fn admit(&self, dtype: DType, shape: &[usize]) -> Result<()> {
        let lowered = self.diagnostics.as_ref().and_then(|diagnostics| diagnostics.overrides.buffer_bytes);
        let limit = lowered.unwrap_or(TENSOR_LIMIT).min(TENSOR_LIMIT).min(isize::MAX as u64);
        let bytes = tensor_bytes(dtype, shape);
        let shape = Dims(shape);
        ensure!(bytes <= limit, OutOfMemory, "a tensor of {dtype}{shape} is over the CPU's limit of {limit} bytes");
        Ok(())
    }

    /// Room for a tensor of `shape`. Its contents are arbitrary, and may be another request's: write every element.
    pub fn allocate<T: Scalar>(self: &Arc<Self>, shape: &[usize]) -> Result<Buffer<T>> {
        self.admit(T::DTYPE, shape)?;
        let len = if shape.contains(&0) { 0 } else { shape.iter().product() };
        if let Some(diagnostics) = &self.diagnostics {
            diagnostics.faults.check(FaultSite::Allocate)?;
        }
        let home = (self.recycles && (len * size_of::<T>()) as u64 >= SMALL).then(|| self.clone());
        let slack = if home.is_some() { CACHE_LINE / size_of::<T>() } else { 0 };
        let mut values = if home.is_some() { self.take(len + slack)? } else { filled(len, T::default())? };
        if self.diagnostics.as_ref().is_some_and(|diagnostics| diagnostics.guard_memory) {
            values.fill(if T::DTYPE.is_float() { T::from_float(f32::NAN) } else { T::from_integer(0x55) });
        }
        let start = values.as_ptr().align_offset(CACHE_LINE).min(slack);
        Ok(Buffer { values, start, len, home })
    }

    /// Counts `bytes` that the caller is about to allocate by itself.
    pub fn hold(&self, bytes: u64) -> Result<Hold<'_>> {
        let bytes = if bytes < SMALL { 0 } else { bytes };
        if bytes > 0 {
            self.count(bytes)?;
        }
        Ok(Hold { memory: self, bytes })
    }

    /// Sets `bytes` aside for the run that is about to start, unless that takes a wait.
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

    /// Ends a run and its reservation. If the run found no room, this gives the bytes that it needs at least.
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

    /// Gives the spare buffers back to the system, and says by how many bytes the charge fell. Any thread may call it.
    pub fn free_spares(&self) -> u64 {
        self.update(Pool::discard_spares)
    }

    /// Gives up all working memory between two runs.
    pub fn release(&self) {
        self.free_spares();
        self.cancel_reservation();
    }

    /// Gives up all working memory, and has the allocator give back what earlier runs have freed.
    pub fn trim(&self) {
        self.release();
        if self.peak_bytes.swap(0, Ordering::Relaxed) >= WORTH_TRIMMING {
            return_freed_memory();
        }
    }

    /// Shows the bytes that count against the budget.
    pub fn gauge(&self) -> &Arc<AtomicU64> {
        &self.gauge
    }

    /// A vector of at least `len` elements: a spare, or else a new one.
    fn take<T: Scalar>(&self, len: usize) -> Result<Vec<T>> {
        let bytes = (len * size_of::<T>()) as u64;
        if let Some(values) = self.pool.lock().take_spare(bytes) {
            return Ok(values);
        }
        self.count(bytes)?;
        filled(len, T::default()).inspect_err(|_| self.pool.lock().uncount(bytes))
    }

    /// Counts `bytes` as in use, or notes the shortage.
    fn count(&self, bytes: u64) -> Result<()> {
        let mut pool = self.pool.lock();
        while let Err(missing) = pool.count(bytes) {
            let needed = pool.needed_bytes.saturating_add(bytes);
            drop(pool);
            let charged = self.budget.try_charge(missing);
            pool = self.pool.lock();
            let charge = charged.inspect_err(|_| pool.shortage = pool.shortage.max(Some(needed)))?;
            pool.charge.absorb(charge);
        }
        self.show(&pool);
        Ok(())
    }

    /// Changes the pool, lowers its charge to what it then needs, and says by how many bytes.
    fn update(&self, change: impl FnOnce(&mut Pool)) -> u64 {
        let mut pool = self.pool.lock();
        change(&mut pool);
        let freed = pool.shrink_charge();
        self.show(&pool);
        freed
    }

    fn show(&self, pool: &Pool) {
        self.gauge.store(pool.charge.bytes(), Ordering::Relaxed);
        self.peak_bytes.fetch_max(pool.charge.bytes(), Ordering::Relaxed);
    }
}

impl Drop for WorkingMemory {
    fn drop(&mut self) {
        self.gauge.store(0, Ordering::Relaxed);
    }
}

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        if self.bytes > 0 {
            self.memory.pool.lock().uncount(self.bytes);
        }
    }
}

fn tensor_bytes(dtype: DType, shape: &[usize]) -> u64 {
    shape.iter().fold(dtype.size() as u64, |bytes, &size| bytes.saturating_mul(size as u64))
}

/// The bytes of a tensor, or 0 if it is too small to be counted.
pub fn counted_bytes(dtype: DType, shape: &[usize]) -> u64 {
    Some(tensor_bytes(dtype, shape)).filter(|&bytes| bytes >= SMALL).unwrap_or(0)
}

/// An empty vector with room for `len` elements, or `OutOfMemory`.
pub fn reserved<T>(len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    let bytes = (len as u64).saturating_mul(size_of::<T>() as u64);
    ensure!(bytes <= TENSOR_LIMIT, OutOfMemory, "a buffer of {bytes} bytes is over the CPU's limit of {TENSOR_LIMIT}");
    values.try_reserve_exact(len).map_err(|_| error!(OutOfMemory, "cannot allocate {bytes} bytes of host memory"))?;
    Ok(values)
}

/// `vec![value; len]`, or `OutOfMemory`.
pub fn filled<T: Clone>(len: usize, value: T) -> Result<Vec<T>> {
    let mut values = reserved(len)?;
    values.resize(len, value);
    Ok(values)
}

/// A slice of elements that goes back to its pool when dropped.
pub struct Buffer<T: Scalar> {
    /// If it is recycled it may be longer than `len`, and `start` puts the elements on a cache line.
    values: Vec<T>,
    start: usize,
    len: usize,
    home: Option<Arc<WorkingMemory>>,
}

impl<T: Scalar> Buffer<T> {
    /// The vector, unless it is to be recycled.
    pub fn into_vec(mut self) -> Result<Vec<T>, Self> {
        if self.home.is_some() { Err(self) } else { Ok(std::mem::take(&mut self.values)) }
    }
}

impl<T: Scalar> Deref for Buffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.values[self.start..][..self.len]
    }
}

impl<T: Scalar> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.values[self.start..][..self.len]
    }
}

impl<T: Scalar> Drop for Buffer<T> {
    fn drop(&mut self) {
        if let Some(home) = &self.home {
            let spare = Spare::new(std::mem::take(&mut self.values));
            home.pool.lock().keep(spare, (self.len * size_of::<T>() + CACHE_LINE) as u64);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::super::pool::MOST_SPARES;
    use super::*;

    fn charged(memory: &WorkingMemory) -> usize {
        memory.gauge().load(Ordering::Relaxed) as usize
    }

    #[test]
    fn a_spare_is_reused_and_then_freed_by_a_run_that_does_not_need_it() {
        let memory = WorkingMemory::recycling(&CpuBudget::unlimited(), None);
        let address = memory.allocate::<f32>(&[4000]).unwrap().as_ptr();
        memory.end_run();
        assert_eq!(memory.allocate::<f32>(&[3000]).unwrap().as_ptr(), address);
        memory.end_run();
        assert_eq!(charged(&memory), 16_000 + CACHE_LINE);
        memory.end_run();
        assert_eq!(charged(&memory), 0);
    }

    #[test]
    fn the_number_of_spares_is_bounded() {
        let memory = WorkingMemory::recycling(&CpuBudget::unlimited(), None);
        drop((0..2 * MOST_SPARES).map(|_| memory.allocate::<u8>(&[5000]).unwrap()).collect::<Vec<_>>());
        memory.end_run();
        assert_eq!(charged(&memory), MOST_SPARES * (5000 + CACHE_LINE));
    }

    #[test]
    fn a_pool_with_a_spare_of_its_own_is_refused_what_does_not_fit() {
        let budget = CpuBudget::new(Some(100_000), Duration::ZERO, |_| false);
        let memory = WorkingMemory::recycling(&budget, None);
        drop(memory.allocate::<u8>(&[60_000]).unwrap());
        assert!(memory.allocate::<u8>(&[110_000]).is_err());
        assert_eq!(memory.end_run(), Some(110_000 + CACHE_LINE as u64));
    }

    #[test]
    fn a_full_budget_takes_the_spares_of_other_pools_but_not_their_buffers_in_use() {
        let budget = CpuBudget::new(Some(100_000), Duration::ZERO, |_| false);
        let [first, second] = [(); 2].map(|()| WorkingMemory::recycling(&budget, None));
        let in_use = first.allocate::<u8>(&[60_000]).unwrap();
        let small = second.allocate::<u8>(&[10_000]).unwrap();
        assert!(second.allocate::<u8>(&[60_000]).is_err());
        drop(small);
        assert_eq!(second.end_run(), Some(70_000 + 2 * CACHE_LINE as u64));

        drop(in_use);
        assert_eq!(first.end_run(), None);
        let _buffer = second.allocate::<u8>(&[60_000]).unwrap();
        assert_eq!([charged(&first), charged(&second)], [0, 60_000 + CACHE_LINE]);
    }
}
