//! Vector allocation that fails with `OutOfMemory` instead of aborting, and the size limits of tensors.

use crate::error::{Error, Result, error};
use crate::tensor::DType;

pub const MAX_TENSOR_BYTES: u64 = 4 << 30;
/// Below this size the allocator is as quick as the pool, so a buffer is neither recycled nor counted.
pub const MIN_POOLED_BYTES: u64 = 4096;
pub const CACHE_LINE: usize = 64;

pub fn tensor_bytes(dtype: DType, shape: &[usize]) -> u64 {
    shape.iter().fold(dtype.size() as u64, |bytes, &size| bytes.saturating_mul(size as u64))
}

/// Returns the bytes that a tensor counts against the budget, which is 0 for a small one.
pub fn counted_bytes(dtype: DType, shape: &[usize]) -> u64 {
    let bytes = tensor_bytes(dtype, shape);
    if bytes >= MIN_POOLED_BYTES { bytes } else { 0 }
}

/// Returns `Vec::with_capacity(len)`, or `OutOfMemory`.
pub fn try_with_capacity<T>(len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    let bytes = (len as u64).saturating_mul(size_of::<T>() as u64);
    if bytes > MAX_TENSOR_BYTES || values.try_reserve_exact(len).is_err() {
        return Err(allocation_error(bytes));
    }
    Ok(values)
}

/// Returns `vec![value; len]`, or `OutOfMemory`.
pub fn try_filled<T: Clone>(len: usize, value: T) -> Result<Vec<T>> {
    let mut values = try_with_capacity(len)?;
    values.resize(len, value);
    Ok(values)
}

fn allocation_error(bytes: u64) -> Error {
    if bytes > MAX_TENSOR_BYTES {
        error!(OutOfMemory, "a buffer of {bytes} bytes is over the CPU's limit of {MAX_TENSOR_BYTES}")
    } else {
        error!(OutOfMemory, "cannot allocate {bytes} bytes of host memory")
    }
}
