//! Converts host tensors to the bytes that a device holds.

use half::f16;

use super::mma_layout::SIDE;
use super::{MmaLayout, Storage};
use crate::error::Result;
use crate::graph::ValueId;
use crate::tensor::{DType, Encoding, Layout, Tensor, narrow};

/// Elements that are gathered or decoded at a time.
const RUN: usize = 1 << 12;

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
    /// How those elements are then rearranged.
    pub blocks: Option<MmaLayout>,
}

impl Weight {
    /// Of an `F32` constant.
    pub fn new(source: ValueId, storage: Storage, len: usize, pieces: Vec<(Layout, Layout)>) -> Self {
        Self { source, dtype: DType::F32, storage, len, pieces, blocks: None }
    }

    pub fn bytes(&self) -> usize {
        self.blocks.map_or(self.len, |blocks| blocks.elements()) * self.storage.size()
    }

    /// Writes `constant` into `packed`, which is zeroed, aligned and [`Self::bytes`] long. Says whether a value saturated.
    pub fn pack(&self, constant: &Tensor, packed: &mut [u8]) -> Result<bool> {
        let saturated = self.lay_out(constant, &mut packed[..self.len * self.storage.size()])?;
        self.blocks.inspect(|blocks| blocks.pack(bytemuck::cast_slice_mut(packed)));
        Ok(saturated)
    }

    /// Recipes of about `bytes` each, with their constants, which give this one's bytes when packed one after the other.
    /// The rare weight that is made of several pieces or several matrices stays whole.
    pub fn parts(&self, constant: &Tensor, bytes: usize) -> Result<Vec<(Self, Tensor)>> {
        // It is cut between rows, which for blocks must be theirs.
        let (pitch, axis) = match &self.pieces[..] {
            [] => (self.blocks.map_or(1, |blocks| blocks.depth), None),
            [(_, to)] if to.offset == 0 && to.span() == self.len => {
                let axis = to.order().into_iter().find(|&axis| to.shape[axis] > 1);
                (axis.map_or(0, |axis| to.strides[axis]), axis)
            }
            _ => (0, None),
        };
        if pitch == 0 || self.blocks.is_some_and(|blocks| (blocks.batches, blocks.depth) != (1, pitch)) {
            return Ok(vec![(self.clone(), constant.clone())]);
        }
        let rows = self.len.div_ceil(pitch);
        let step = (bytes / (pitch * self.storage.size())).max(1).next_multiple_of(SIDE);
        let part = |first: usize| {
            let count = step.min(rows - first);
            let elements = first * pitch..self.len.min((first + count) * pitch);
            let blocks = self.blocks.map(|blocks| MmaLayout { columns: count, ..blocks });
            let mut part = Self { len: elements.len(), blocks, ..self.clone() };
            let (Some(axis), [(from, to)]) = (axis, &mut part.pieces[..]) else {
                return Ok((part, constant.reshape([self.len])?.rows(elements)?));
            };
            *from = from.slice(axis, first, count, 1);
            *to = to.slice(axis, 0, count, 1);
            Ok((part, constant.clone()))
        };
        (0..rows).step_by(step).map(part).collect()
    }

    fn lay_out(&self, constant: &Tensor, packed: &mut [u8]) -> Result<bool> {
        if self.pieces.is_empty() {
            return write_tensor(constant, self.storage, packed);
        }
        match constant.encoding() {
            Some(encoding) => {
                let write = |bits: &[f16], bytes: &mut [u8]| write_encoded(bits, encoding, self.storage, bytes);
                Ok(self.lay_out_pieces(constant.stored().as_slice()?, packed, write))
            }
            None => {
                Ok(self.lay_out_pieces(constant.as_slice()?, packed, |run, to| write_floats(run, self.storage, to)))
            }
        }
    }

    /// `write` stores a run of elements, and says whether one saturated.
    fn lay_out_pieces<T: Copy>(
        &self,
        values: &[T],
        packed: &mut [u8],
        write: impl Fn(&[T], &mut [u8]) -> bool,
    ) -> bool {
        let size = self.storage.size();
        let mut run = Vec::new();
        let mut saturated = false;
        for (from, to) in &self.pieces {
            let order = to.order();
            let mut merged = Layout::coalesce(&[&from.permute(&order), &to.permute(&order)]);
            // A run is the innermost axis if that is contiguous where it goes, else one element.
            let mut count = 1;
            let mut stride = 0;
            if merged[1].strides.last() == Some(&1) {
                for layout in merged.iter_mut().rev() {
                    (count, stride) = layout.shape.pop().zip(layout.strides.pop()).unwrap_or((1, 0));
                }
            }
            for (from, to) in merged[0].positions().zip(merged[1].positions()) {
                let places = packed[to * size..][..count * size].chunks_mut(RUN * size);
                for (place, first) in places.zip((0..count).step_by(RUN)) {
                    run.clear();
                    run.extend((first..count.min(first + RUN)).map(|index| values[from + index * stride]));
                    saturated |= write(&run, place);
                }
            }
        }
        saturated
    }
}

/// Writes `tensor` densely into `bytes`, which is aligned and just long enough. Never reads `bytes`. Says whether a value
/// saturated on its way to f16.
pub fn write_tensor(tensor: &Tensor, storage: Storage, bytes: &mut [u8]) -> Result<bool> {
    if let Some(encoding) = tensor.encoding() {
        return Ok(write_encoded(tensor.stored().as_slice()?, encoding, storage, bytes));
    }
    match tensor.dtype() {
        DType::F32 => return Ok(write_floats(tensor.as_slice()?, storage, bytes)),
        DType::I8 => {
            let words = bytemuck::cast_slice_mut::<u8, i32>(bytes).iter_mut();
            words.zip(tensor.as_slice::<i8>()?).for_each(|(word, &value)| *word = value.into());
        }
        _ => bytes.copy_from_slice(tensor.as_bytes()),
    }
    Ok(false)
}

fn write_encoded(bits: &[f16], encoding: Encoding, storage: Storage, bytes: &mut [u8]) -> bool {
    if storage == encoding.into() {
        bytes.copy_from_slice(bytemuck::cast_slice(bits));
        return false;
    }
    let mut values = vec![0.0; bits.len().min(RUN)];
    let mut saturated = false;
    for (bits, bytes) in bits.chunks(RUN).zip(bytes.chunks_mut(RUN * storage.size())) {
        let values = &mut values[..bits.len()];
        encoding.decode(bits, values);
        saturated |= write_floats(values, storage, bytes);
    }
    saturated
}

fn write_floats(values: &[f32], storage: Storage, bytes: &mut [u8]) -> bool {
    if storage == Storage::F16 {
        return narrow(values, bytemuck::cast_slice_mut(bytes));
    }
    bytes.copy_from_slice(bytemuck::cast_slice(values));
    false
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
        let weight = Weight::new(ValueId(0), Storage::F16, 8, pieces);
        assert!(weight.pack(&constant, bytemuck::cast_slice_mut(&mut packed)).unwrap(), "a value saturates");
        assert_eq!(packed.map(f16::to_f32), [1.0, 3.0, 0.0, 0.0, -65504.0, f32::INFINITY, 0.0, 0.0]);
    }

    #[test]
    fn the_parts_of_a_weight_pack_to_the_same_bytes_as_the_whole() {
        let constant = Tensor::new([70, 104], (0..70 * 104).map(|at| (at % 2039) as f32).collect()).unwrap();
        let gaps = Layout { shape: vec![104, 70], strides: vec![72, 1], offset: 0 };
        let turned = (gaps.span(), vec![(Layout::dense(&[70, 104]).permute(&[1, 0]), gaps)], [104, 72]);
        let pack = |(weight, constant): &(Weight, Tensor)| {
            let mut words = vec![0_u32; weight.bytes().div_ceil(4)];
            weight.pack(constant, &mut bytemuck::cast_slice_mut(&mut words)[..weight.bytes()]).unwrap();
            words
        };
        for (len, pieces, [columns, depth]) in [(70 * 104, vec![], [70, 104]), turned] {
            for blocks in [None, Some(MmaLayout { batches: 1, columns, depth })] {
                let whole = Weight { blocks, ..Weight::new(ValueId(0), Storage::F16, len, pieces.clone()) };
                let parts = whole.parts(&constant, 4000).unwrap();
                assert!(parts.len() > 2);
                assert_eq!(parts.iter().flat_map(pack).collect::<Vec<_>>(), pack(&(whole, constant.clone())));
            }
        }
    }
}
