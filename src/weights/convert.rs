//! Converts host tensors to the storage types that a device holds.

use half::f16;

use crate::error::Result;
use crate::plan::Storage;
use crate::tensor::{DType, Encoding, Tensor, narrow};

/// The number of elements that are gathered or decoded at a time.
pub(super) const BATCH_ELEMENTS: usize = 1 << 12;

/// Writes `tensor` densely into `bytes`, which is aligned and exactly long enough. `bytes` is never read, so it may be
/// write-combined memory. Returns whether a value saturated when narrowed to f16.
pub fn write_tensor(tensor: &Tensor, storage: Storage, bytes: &mut [u8]) -> Result<bool> {
    if let Some(encoding) = tensor.encoding() {
        return Ok(write_encoded(tensor.stored().as_slice()?, encoding, storage, bytes));
    }
    match tensor.dtype() {
        DType::F32 if tensor.is_encoded() => return write_tensor(&tensor.decoded()?, storage, bytes),
        DType::F32 => return Ok(write_floats(tensor.as_slice()?, storage, bytes)),
        DType::I8 => {
            let words = bytemuck::cast_slice_mut::<u8, i32>(bytes).iter_mut();
            words.zip(tensor.as_slice::<i8>()?).for_each(|(word, &value)| *word = value.into());
        }
        _ => bytes.copy_from_slice(tensor.as_bytes()),
    }
    Ok(false)
}

pub(super) fn write_encoded(bits: &[f16], encoding: Encoding, storage: Storage, bytes: &mut [u8]) -> bool {
    if storage == encoding.into() {
        bytes.copy_from_slice(bytemuck::cast_slice(bits));
        return false;
    }
    let mut values = vec![0.0; bits.len().min(BATCH_ELEMENTS)];
    let mut saturated = false;
    for (bits, bytes) in bits.chunks(BATCH_ELEMENTS).zip(bytes.chunks_mut(BATCH_ELEMENTS * storage.size())) {
        let values = &mut values[..bits.len()];
        encoding.decode(bits, values);
        saturated |= write_floats(values, storage, bytes);
    }
    saturated
}

pub(super) fn write_floats(values: &[f32], storage: Storage, bytes: &mut [u8]) -> bool {
    if storage == Storage::F16 {
        return narrow(values, bytemuck::cast_slice_mut(bytes));
    }
    bytes.copy_from_slice(bytemuck::cast_slice(values));
    false
}
