//! Packs one constant into the layout that its [`Weight`] describes, and unpacks it again.

use bytemuck::Zeroable;
use half::f16;

use super::convert::{BATCH_ELEMENTS, write_encoded, write_floats, write_tensor};
use crate::collections::CollectSmall;
use crate::error::{Result, error};
use crate::plan::{MmaLayout, Piece, Storage, Weight};
use crate::tensor::{Element, Encoding, Layout, QuantizedElements, Tensor};

impl Weight {
    /// Packs `constant` into `packed`, which is zeroed, aligned and [`Self::bytes`] long. Returns whether a value
    /// saturated.
    pub fn pack(&self, constant: &Tensor, packed: &mut [u8]) -> Result<bool> {
        if let Some(rows) = self.quantized {
            let elements = constant.quantized().ok_or_else(|| error!(Internal, "a weight is not quantised"))?;
            rows.pack(&elements.matrix, bytemuck::cast_slice_mut(packed));
            return Ok(false);
        }
        let constant = &if constant.quantized().is_some() { constant.decoded()? } else { constant.clone() };
        let saturated = self.copy_pieces(constant, &mut packed[..self.len * self.storage.size()])?;
        if let Some(layout) = self.mma_layout {
            layout.pack(bytemuck::cast_slice_mut(packed));
        }
        Ok(saturated)
    }

    /// Splits this weight into parts of about `bytes` each, and returns each with its constant. Packing the parts one
    /// after the other gives the bytes of the whole. A quantised weight is not split, nor is the rare one made of several
    /// pieces or matrices.
    pub fn parts(&self, constant: &Tensor, bytes: usize) -> Result<Vec<(Self, Tensor)>> {
        // Cuts lie between rows of `pitch` elements. With an MMA layout, those must be the rows of that layout.
        let (pitch, axis) = match &self.pieces[..] {
            [] => (self.mma_layout.map_or(1, |mma_layout| mma_layout.k), None),
            [Piece { to, .. }] if to.offset == 0 && to.span() == self.len => {
                let axis = to.order().into_iter().find(|&axis| to.shape[axis] > 1);
                (axis.map_or(0, |axis| to.strides[axis]), axis)
            }
            _ => (0, None),
        };
        let has_other_rows = |mma_layout: MmaLayout| (mma_layout.batches, mma_layout.k) != (1, pitch);
        if pitch == 0 || constant.quantized().is_some() || self.mma_layout.is_some_and(has_other_rows) {
            return Ok(vec![(self.clone(), constant.clone())]);
        }
        let rows = self.len.div_ceil(pitch);
        let step = (bytes / (pitch * self.storage.size())).max(1).next_multiple_of(MmaLayout::PANEL_WIDTH);
        let part = |first: usize| {
            let count = step.min(rows - first);
            let elements = first * pitch..self.len.min((first + count) * pitch);
            let mma_layout = self.mma_layout.map(|mma_layout| MmaLayout { n: count, ..mma_layout });
            let mut part = Self { len: elements.len(), mma_layout, ..self.clone() };
            let (Some(axis), [Piece { from, to }]) = (axis, &mut part.pieces[..]) else {
                return Ok((part, constant.reshape([self.len])?.rows(elements)?));
            };
            *from = from.slice(axis, first, count, 1);
            *to = to.slice(axis, 0, count, 1);
            Ok((part, constant.clone()))
        };
        (0..rows).step_by(step).map(part).collect_small()
    }

    /// Undoes [`Self::pack`], using `words` as scratch. The result has the shape and encoding that `stripped` has kept.
    pub fn unpack(&self, words: &mut [u32], stripped: &Tensor) -> Result<Tensor> {
        if let Some((rows, elements)) = self.quantized.zip(stripped.quantized()) {
            let elements = QuantizedElements { matrix: rows.unpack(words)?, ..*elements };
            return Ok(Tensor::of_quantized(stripped.shape().to_vec(), elements));
        }
        if let Some(layout) = self.mma_layout {
            layout.unpack(words);
        }
        let bits = bytemuck::cast_slice::<u32, f16>(words);
        let value = |at: usize| match self.storage {
            Storage::F16 => Encoding::F16.decode_one(bits[at]),
            Storage::BF16 => Encoding::BF16.decode_one(bits[at]),
            _ => f32::from_bits(words[at]),
        };
        match stripped.encoding() {
            Some(encoding) => rearrange(self, stripped, |at| encoding.encode_one(value(at)))?.encoded_as(encoding),
            None => rearrange(self, stripped, value),
        }
    }

    fn copy_pieces(&self, constant: &Tensor, packed: &mut [u8]) -> Result<bool> {
        if self.pieces.is_empty() {
            return write_tensor(constant, self.storage, packed);
        }
        match constant.encoding() {
            Some(encoding) => {
                let write = |bits: &[f16], bytes: &mut [u8]| write_encoded(bits, encoding, self.storage, bytes);
                Ok(self.copy_runs(constant.stored().as_slice()?, packed, write))
            }
            None => Ok(self.copy_runs(constant.as_slice()?, packed, |run, to| write_floats(run, self.storage, to))),
        }
    }

    /// `write` stores a run of elements, and returns whether one saturated.
    fn copy_runs<T: Copy>(&self, values: &[T], packed: &mut [u8], write: impl Fn(&[T], &mut [u8]) -> bool) -> bool {
        let size = self.storage.size();
        let mut run = Vec::new();
        let mut saturated = false;
        for Piece { from, to } in &self.pieces {
            let order = to.order();
            let mut merged = Layout::coalesce(&[&from.permute(&order), &to.permute(&order)]);
            // A run is the innermost axis if that is contiguous in the destination, and otherwise one element.
            let mut count = 1;
            let mut stride = 0;
            if merged[1].strides.last() == Some(&1) {
                for layout in merged.iter_mut().rev() {
                    (count, stride) = layout.shape.pop().zip(layout.strides.pop()).unwrap_or((1, 0));
                }
            }
            for (from, to) in merged[0].positions().zip(merged[1].positions()) {
                let places = packed[to * size..][..count * size].chunks_mut(BATCH_ELEMENTS * size);
                for (place, first) in places.zip((0..count).step_by(BATCH_ELEMENTS)) {
                    run.clear();
                    run.extend((first..count.min(first + BATCH_ELEMENTS)).map(|index| values[from + index * stride]));
                    saturated |= write(&run, place);
                }
            }
        }
        saturated
    }
}

/// Builds a tensor of the shape of `stripped`. `element` reads one position of the packed `weight`.
fn rearrange<T: Element + Zeroable>(
    weight: &Weight,
    stripped: &Tensor,
    element: impl Fn(usize) -> T,
) -> Result<Tensor> {
    let mut values = zeros(stripped.len())?;
    match weight.pieces.first() {
        Some(Piece { from, to }) => {
            from.positions().zip(to.positions()).for_each(|(from, to)| values[from] = element(to))
        }
        None => values.iter_mut().enumerate().for_each(|(at, value)| *value = element(at)),
    }
    Tensor::new(stripped.shape(), values)
}

pub(super) fn zeros<T: Zeroable>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len).map_err(|()| error!(OutOfMemory, "the host has no room for a model's weights"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::graph::ValueId;

    #[test]
    fn packing_transposes_leaves_gaps_zero_and_keeps_finite_values_finite() {
        let constant = Tensor::new([2, 2], vec![1.0, -3.4e38, 3.0, f32::INFINITY]).unwrap();
        let to = Layout { shape: vec![2, 2], strides: vec![4, 1], offset: 0 };
        let pieces = vec![Piece { from: Layout::dense(&[2, 2]).permute(&[1, 0]), to }];
        let mut packed = [f16::ZERO; 8];
        let weight = Weight::new(ValueId(0), Storage::F16, 8, pieces);
        assert!(weight.pack(&constant, bytemuck::cast_slice_mut(&mut packed)).unwrap(), "a value saturates");
        assert_eq!(packed.map(f16::to_f32), [1.0, 3.0, 0.0, 0.0, -65504.0, f32::INFINITY, 0.0, 0.0]);
    }

    #[test]
    fn the_parts_of_a_weight_pack_to_the_same_bytes_as_the_whole() {
        let constant = Tensor::new([70, 104], (0..70 * 104).map(|at| (at % 2039) as f32).collect()).unwrap();
        let padded = Layout { shape: vec![104, 70], strides: vec![72, 1], offset: 0 };
        let transposed =
            (padded.span(), vec![Piece { from: Layout::dense(&[70, 104]).permute(&[1, 0]), to: padded }], [104, 72]);
        let pack = |(weight, constant): &(Weight, Tensor)| {
            let mut words = vec![0_u32; weight.bytes().div_ceil(4)];
            weight.pack(constant, &mut bytemuck::cast_slice_mut(&mut words)[..weight.bytes()]).unwrap();
            words
        };
        for (len, pieces, [n, k]) in [(70 * 104, vec![], [70, 104]), transposed] {
            for mma_layout in [None, Some(MmaLayout { batches: 1, n, k, order: crate::plan::PanelOrder::Fragments })] {
                let whole = Weight { mma_layout, ..Weight::new(ValueId(0), Storage::F16, len, pieces.clone()) };
                let parts = whole.parts(&constant, 4000).unwrap();
                assert!(parts.len() > 2);
                assert_eq!(parts.iter().flat_map(pack).collect::<Vec<_>>(), pack(&(whole, constant.clone())));
            }
        }
    }
}
