//! A kernel's output or scratch buffer, which returns to its pool when it is dropped.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::alloc::{CACHE_LINE, MIN_POOLED_BYTES, try_filled};
use super::buffer_pool::Spare;
use super::working::WorkingMemory;
use crate::cpu::number::Scalar;
use crate::error::Result;

pub struct PooledBuffer<T: Scalar> {
    /// A recycled vector may be longer than `len`.
    values: Vec<T>,
    /// The index of the first element, which in a recycled vector is aligned to a cache line.
    start: usize,
    len: usize,
    /// The pool that the vector returns to, unless the vector is too small to recycle.
    pool: Option<Arc<WorkingMemory>>,
}

impl<T: Scalar> PooledBuffer<T> {
    /// Allocates a tensor of `shape`. The contents are arbitrary and may be another request's: write every element.
    pub fn new(memory: &Arc<WorkingMemory>, shape: &[usize]) -> Result<Self> {
        let len = memory.check_allocation(T::DTYPE, shape)?;
        let is_pooled = memory.recycles() && (len * size_of::<T>()) as u64 >= MIN_POOLED_BYTES;
        let slack = if is_pooled { CACHE_LINE / size_of::<T>() } else { 0 };
        let mut values = if is_pooled { pooled_vector(memory, len + slack)? } else { try_filled(len, T::default())? };
        if memory.poisons_buffers() {
            values.fill(if T::DTYPE.is_float() { T::from_float(f32::NAN) } else { T::from_integer(0x55) });
        }
        let start = values.as_ptr().align_offset(CACHE_LINE).min(slack);
        let pool = if is_pooled { Some(memory.clone()) } else { None };
        Ok(Self { values, start, len, pool })
    }

    /// Returns the vector, or the buffer itself if the vector must return to a pool.
    pub fn into_vec(mut self) -> Result<Vec<T>, Self> {
        if self.pool.is_some() { Err(self) } else { Ok(std::mem::take(&mut self.values)) }
    }
}

/// Returns a vector of at least `len` elements: a spare if one fits, or else a new one.
fn pooled_vector<T: Scalar>(memory: &WorkingMemory, len: usize) -> Result<Vec<T>> {
    let bytes = (len * size_of::<T>()) as u64;
    if let Some(spare) = memory.take_spare(T::DTYPE, bytes) {
        return spare.into_vec();
    }
    memory.add_used(bytes)?;
    try_filled(len, T::default()).inspect_err(|_| memory.remove_used(bytes))
}

impl<T: Scalar> Deref for PooledBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.values[self.start..][..self.len]
    }
}

impl<T: Scalar> DerefMut for PooledBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.values[self.start..][..self.len]
    }
}

impl<T: Scalar> Drop for PooledBuffer<T> {
    fn drop(&mut self) {
        if let Some(pool) = &self.pool {
            let spare = Spare::new(std::mem::take(&mut self.values));
            pool.recycle(spare, (self.len * size_of::<T>() + CACHE_LINE) as u64);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering;
    use std::time::Duration;

    use super::*;
    use crate::cpu::CpuBudget;
    use crate::cpu::memory::buffer_pool::MAX_SPARES;

    fn charged(memory: &WorkingMemory) -> usize {
        memory.gauge().load(Ordering::Relaxed) as usize
    }

    #[test]
    fn a_spare_is_reused_and_then_freed_by_a_run_that_does_not_need_it() {
        let memory = WorkingMemory::recycling(&CpuBudget::unlimited(), None);
        let address = PooledBuffer::<f32>::new(&memory, &[4000]).unwrap().as_ptr();
        memory.end_run();
        assert_eq!(PooledBuffer::<f32>::new(&memory, &[3000]).unwrap().as_ptr(), address);
        memory.end_run();
        assert_eq!(charged(&memory), 16_000 + CACHE_LINE);
        memory.end_run();
        assert_eq!(charged(&memory), 0);
    }

    #[test]
    fn the_number_of_spares_is_bounded() {
        let memory = WorkingMemory::recycling(&CpuBudget::unlimited(), None);
        drop((0..2 * MAX_SPARES).map(|_| PooledBuffer::<u8>::new(&memory, &[5000]).unwrap()).collect::<Vec<_>>());
        memory.end_run();
        assert_eq!(charged(&memory), MAX_SPARES * (5000 + CACHE_LINE));
    }

    #[test]
    fn a_pool_with_a_spare_of_its_own_is_refused_what_does_not_fit() {
        let budget = CpuBudget::new(Some(100_000), Duration::ZERO, |_| false);
        let memory = WorkingMemory::recycling(&budget, None);
        drop(PooledBuffer::<u8>::new(&memory, &[60_000]).unwrap());
        assert!(PooledBuffer::<u8>::new(&memory, &[110_000]).is_err());
        assert_eq!(memory.end_run(), Some(110_000 + CACHE_LINE as u64));
    }

    #[test]
    fn a_full_budget_takes_the_spares_of_other_pools_but_not_their_buffers_in_use() {
        let budget = CpuBudget::new(Some(100_000), Duration::ZERO, |_| false);
        let first = WorkingMemory::recycling(&budget, None);
        let second = WorkingMemory::recycling(&budget, None);
        let in_use = PooledBuffer::<u8>::new(&first, &[60_000]).unwrap();
        let small = PooledBuffer::<u8>::new(&second, &[10_000]).unwrap();
        assert!(PooledBuffer::<u8>::new(&second, &[60_000]).is_err());
        drop(small);
        assert_eq!(second.end_run(), Some(70_000 + 2 * CACHE_LINE as u64));

        drop(in_use);
        assert_eq!(first.end_run(), None);
        let _buffer = PooledBuffer::<u8>::new(&second, &[60_000]).unwrap();
        assert_eq!([charged(&first), charged(&second)], [0, 60_000 + CACHE_LINE]);
    }
}
