//! Converts between host tensors and the bytes that a device holds.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::{Storage, View};
use crate::error::{Result, bail, error};
use crate::graph::ValueId;
use crate::tensor::{DType, Layout, Tensor, narrow};

/// A recipe for one constant in the layout that a kernel wants. Equal recipes share memory.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Weight {
    pub source: ValueId,
    /// The constant's own type.
    pub dtype: DType,
    pub storage: Storage,
    /// Elements, gaps included. The gaps hold zeros.
    pub len: usize,
    /// Elements of the constant, and where each goes. Empty if the constant is stored as it is, as all but `F32` are.
    pub pieces: Vec<(Layout, Layout)>,
}

impl Weight {
    pub fn bytes(&self) -> usize {
        self.len * self.storage.size()
    }

    /// Writes `constant` into `packed`, which is zeroed, aligned and [`Self::bytes`] long.
    pub fn pack(&self, constant: &Tensor, packed: &mut [u8]) -> Result<()> {
        if self.pieces.is_empty() {
            return write_tensor(constant, self.storage, packed);
        }
        let values = constant.as_slice::<f32>()?;
        let mut run = Vec::new();
        for (from, to) in &self.pieces {
            let order = to.order();
            let mut merged = Layout::coalesce(&[&from.permute(&order), &to.permute(&order)]);
            // A run is the innermost axis if that is contiguous where it goes, else one element.
            let (mut count, mut stride) = (1, 0);
            if merged[1].strides.last() == Some(&1) {
                for layout in merged.iter_mut().rev() {
                    (count, stride) = layout.shape.pop().zip(layout.strides.pop()).unwrap_or((1, 0));
                }
            }
            for (from, to) in merged[0].positions().zip(merged[1].positions()) {
                run.clear();
                run.extend((0..count).map(|index| values[from + index * stride]));
                write_floats(
                    &run,
                    self.storage,
                    &mut packed[to * self.storage.size()..][..count * self.storage.size()],
                );
            }
        }
        Ok(())
    }
}

/// Writes `tensor` densely into `bytes`, which is aligned and just long enough. Never reads `bytes`.
pub fn write_tensor(tensor: &Tensor, storage: Storage, bytes: &mut [u8]) -> Result<()> {
    match tensor.dtype() {
        DType::F32 => write_floats(tensor.as_slice()?, storage, bytes),
        dtype if dtype.size() == storage.size() => bytes.copy_from_slice(tensor.as_bytes()),
        _ => {
            for (slot, value) in bytemuck::cast_slice_mut::<u8, i32>(bytes).iter_mut().zip(tensor.to_i64s()?) {
                *slot = narrow_integer(value)?;
            }
        }
    }
    Ok(())
}

fn narrow_integer(value: i64) -> Result<i32> {
    i32::try_from(value).map_err(|_| error!(Unsupported, "{value} does not fit the 32 bits that a GPU's integers have"))
}

fn write_floats(values: &[f32], storage: Storage, bytes: &mut [u8]) {
    match storage {
        Storage::F16 => narrow(values, bytemuck::cast_slice_mut(bytes)),
        _ => bytes.copy_from_slice(bytemuck::cast_slice(values)),
    }
}

/// Reads the `bytes` of a dense view that a kernel wrote.
pub fn read_tensor(dtype: DType, view: &View, bytes: &[u8]) -> Result<Tensor> {
    let shape = view.shape();
    let integers = || bytemuck::cast_slice::<u8, i32>(bytes).iter();
    match dtype {
        DType::F32 if view.storage == Storage::F16 => {
            Tensor::new(shape, bytemuck::cast_slice::<u8, f16>(bytes).to_f32_vec())
        }
        DType::F32 => Tensor::new(shape, copy(bytemuck::cast_slice::<u8, f32>(bytes))?),
        DType::F16 => Tensor::new(shape, copy(bytemuck::cast_slice::<u8, f16>(bytes))?),
        DType::I32 => Tensor::new(shape, copy(bytemuck::cast_slice::<u8, i32>(bytes))?),
        DType::I64 => Tensor::new(shape, integers().map(|&value| i64::from(value)).collect()),
        DType::I8 => Tensor::new(shape, integers().map(|&value| value as i8).collect()),
        DType::U8 => Tensor::new(shape, integers().map(|&value| value as u8).collect()),
        DType::Bool => Tensor::new(shape, integers().map(|&value| value != 0).collect()),
    }
}

fn copy<T: Copy>(values: &[T]) -> Result<Vec<T>> {
    let mut copy = Vec::new();
    if copy.try_reserve_exact(values.len()).is_err() {
        bail!(OutOfMemory, "the host has no room for an output of {} bytes", size_of_val(values));
    }
    copy.extend_from_slice(values);
    Ok(copy)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packing_transposes_leaves_gaps_zero_and_keeps_finite_values_finite() {
        let constant = Tensor::new([2, 2], vec![1.0, -3.4e38, 3.0, f32::INFINITY]).unwrap();
        let to = Layout { shape: vec![2, 2], strides: vec![4, 1], offset: 0 };
        let pieces = vec![(Layout::dense(&[2, 2]).permute(&[1, 0]), to)];
        let mut packed = [f16::ZERO; 8];
        let weight = Weight { source: ValueId(0), dtype: DType::F32, storage: Storage::F16, len: 8, pieces };
        weight.pack(&constant, bytemuck::cast_slice_mut(&mut packed)).unwrap();
        assert_eq!(packed.map(f16::to_f32), [1.0, 3.0, 0.0, 0.0, -65504.0, f32::INFINITY, 0.0, 0.0]);
    }

    #[test]
    fn an_integer_beyond_32_bits_is_refused() {
        let mut words = [0_i32];
        let error = write_tensor(&Tensor::scalar(1_i64 << 31), Storage::I32, bytemuck::cast_slice_mut(&mut words));
        assert_eq!(error.unwrap_err().to_string(), "2147483648 does not fit the 32 bits that a GPU's integers have");
    }
}
