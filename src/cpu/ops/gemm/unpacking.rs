//! Multiplies floats by quantised weights, which are unpacked on the way: in registers for a single row of A, and
//! otherwise a block at a time for the f32 microkernel.

use std::ops::Range;

use rten_simd::ops::{BitOps, IntOps, NumOps, ToFloat};
use rten_simd::{Isa, Simd, SimdOp};

use super::packing::{PackedLayout, pieces};
use crate::cpu::simd::vectorized;
use crate::tensor::{PANEL_ROWS, QuantizedMatrix, QuantizedPanel};

/// Independent sums, which keep the multipliers busy.
const ACCUMULATORS: usize = 4;

impl PackedLayout {
    /// Decodes the `columns` of one block of B, whose rows are `k_range`, into the start of `out`.
    pub fn pack_quantized(
        self,
        matrix: &QuantizedMatrix,
        k_range: Range<usize>,
        columns: Range<usize>,
        out: &mut [f32],
    ) {
        let mut rest = out;
        for strip in pieces(columns.len(), self.vectors * self.lanes) {
            let width = strip.len().next_multiple_of(self.lanes);
            let out;
            (out, rest) = rest.split_at_mut(k_range.len() * width);
            for lanes in pieces(width, PANEL_ROWS) {
                let column = columns.start + strip.start + lanes.start;
                let store = |k: usize, values: [f32; PANEL_ROWS]| {
                    let out = &mut out[(k - k_range.start) * width..][lanes.clone()];
                    match <&mut [f32; PANEL_ROWS]>::try_from(&mut *out) {
                        Ok(out) => *out = values,
                        Err(_) => out.copy_from_slice(&values[column % PANEL_ROWS..][..lanes.len()]),
                    }
                };
                vectorized(
                    #[inline(always)]
                    || matrix.panel(column).decode(k_range.clone(), store),
                );
            }
        }
    }
}

/// A matrix-vector product (GEMV).
pub struct QuantizedGemv<'a> {
    pub a: &'a [f32],
    /// The sum of `a` over each block. It is needed only if the weights have zero points.
    pub block_sums: &'a [f32],
    pub matrix: &'a QuantizedMatrix,
    /// The row of the matrix that gives the first element of `out`. It starts a panel.
    pub first: usize,
    pub out: &'a mut [f32],
}

impl SimdOp for QuantizedGemv<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let lanes = isa.f32().len();
        for (index, out) in self.out.chunks_mut(lanes).enumerate() {
            let row = self.first + index * lanes;
            let panel = self.matrix.panel(row);
            let lane = row % PANEL_ROWS;
            let sums = match self.matrix.format.bits {
                4 => dot::<I, 4, 28, 8>(isa, self.a, self.block_sums, panel, lane),
                _ => dot::<I, 8, 24, 4>(isa, self.a, self.block_sums, panel, lane),
            };
            out.copy_from_slice(&sums.to_array().as_ref()[..out.len()]);
        }
    }
}

/// Multiplies `a` by a vector's worth of the rows of `panel`, from `lane` on. A word has `CODES` codes of `BITS` bits, and
/// `OTHER_BITS` is `32 - BITS`.
#[inline(always)]
fn dot<I: Isa, const BITS: i32, const OTHER_BITS: i32, const CODES: usize>(
    isa: I,
    a: &[f32],
    block_sums: &[f32],
    panel: QuantizedPanel,
    lane: usize,
) -> I::F32 {
    let floats = isa.f32();
    let integers = isa.i32();
    let block_len = panel.format.block_len();
    let mut total = floats.zero();
    for (block, (a, lines)) in a.chunks(block_len).zip(panel.codes.chunks(block_len / CODES)).enumerate() {
        let mut sums = [floats.zero(); ACCUMULATORS];
        let (words, rest) = a.as_chunks::<CODES>();
        for (a, line) in words.iter().zip(lines) {
            add_word::<I, BITS, OTHER_BITS, CODES>(isa, &mut sums, a, integers.load(&line.0[lane..]));
        }
        if !rest.is_empty() {
            let mut padded = [0.0; CODES];
            padded[..rest.len()].copy_from_slice(rest);
            add_word::<I, BITS, OTHER_BITS, CODES>(
                isa,
                &mut sums,
                &padded,
                integers.load(&lines[words.len()].0[lane..]),
            );
        }
        let mut sum = floats.add(floats.add(sums[0], sums[1]), floats.add(sums[2], sums[3]));
        if let Some(&block_sum) = block_sums.get(block) {
            sum = floats.mul_add(floats.splat(-block_sum), floats.load(&panel.zeros(block)[lane..]), sum);
        }
        total = floats.mul_add(sum, floats.load(&panel.scales(block)[lane..]), total);
    }
    total
}

#[inline(always)]
fn add_word<I: Isa, const BITS: i32, const OTHER_BITS: i32, const CODES: usize>(
    isa: I,
    sums: &mut [I::F32; ACCUMULATORS],
    a: &[f32; CODES],
    mut word: I::I32,
) {
    let floats = isa.f32();
    let integers = isa.i32();
    for position in (0..CODES).rev() {
        let codes = integers.to_float(integers.shift_right::<OTHER_BITS>(word));
        let sum = &mut sums[position % ACCUMULATORS];
        *sum = floats.mul_add(floats.splat(a[position]), codes, *sum);
        word = integers.shift_left::<BITS>(word);
    }
}

#[cfg(test)]
mod tests {
    use rten_simd::isa::GenericIsa;

    use super::*;
    use crate::cpu::ops::matrix::Matrix;
    use crate::tensor::QuantizedFormat;

    /// A processor uses only its own width of vectors, so this tries the narrow ones.
    #[test]
    fn narrow_vectors_unpack_the_same_weights() {
        for bits in [4, 8] {
            let format = QuantizedFormat { rows: 37, depth: 43, taps: 1, bits, block: Some(16), has_zeros: true };
            let matrix = QuantizedMatrix::from_rows(format, &mut |index, row| {
                row.codes = Vec::from_iter((0..43).map(|k| ((index * 3 + k * 7) % 16) as i8 - 8));
                row.scales = vec![0.5, 2.0, index as f32];
                row.zeros = vec![1.0, -2.0, 0.0];
            });
            let matrix = matrix.unwrap();
            let floats = Vec::from_iter((0..43 * 21).map(|at| matrix.element(16 + at % 21, at / 21)));
            for packing in [PackedLayout { lanes: 4, vectors: 2 }, PackedLayout { lanes: 8, vectors: 2 }] {
                let mut expected = vec![0.0; packing.len([43, 21])];
                let mut unpacked = vec![f32::NAN; expected.len()];
                packing.pack(Matrix::dense(&floats, [43, 21]), &mut expected);
                packing.pack_quantized(&matrix, 0..43, 16..37, &mut unpacked);
                assert_eq!(unpacked, expected);
            }

            let a = Vec::from_iter((0..43).map(|k| (k % 5) as f32));
            let block_sums = Vec::from_iter(a.chunks(16).map(|block| block.iter().sum()));
            let mut out = [0.0; 21];
            QuantizedGemv { a: &a, block_sums: &block_sums, matrix: &matrix, first: 16, out: &mut out }
                .eval(GenericIsa::new());
            assert_eq!(out, std::array::from_fn(|column| (0..43).map(|k| a[k] * floats[k * 21 + column]).sum::<f32>()));
        }
    }
}
