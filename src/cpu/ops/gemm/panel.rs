//! Multiplies a band of A by one panel of B on one thread: with the microkernel for f32, and otherwise with a plain
//! loop, which is exact for integers.

use half::f16;
use rten_simd::SimdOp;
use rten_vecmath::Sum;

use super::microkernel::{GemmOutput, Microkernel};
use super::packing::{K_BLOCK, PackedLayout, pieces};
use super::unpacking::QuantizedGemv;
use crate::cpu::context::OpContext;
use crate::cpu::memory::PooledBuffer;
use crate::cpu::ops::matrix::{GemmElement, Matrix};
use crate::cpu::simd::vectorized;
use crate::error::Result;
use crate::tensor::{DType, Encoding, QuantizedMatrix};

/// Some columns of the right operand.
#[derive(Clone, Copy)]
pub enum RhsPanel<'a, T> {
    Plain(Matrix<'a, T>),
    /// The bits of an encoded constant, which is not empty.
    Encoded(Matrix<'a, f16>, Encoding),
    /// A panel in the [`PackedLayout`], followed by the panels that will be read next.
    Packed(&'a [f32]),
    /// As `Packed`, for the bits of an encoded constant.
    PackedBits(&'a [f16], Encoding),
    /// Quantised weights, from this row of theirs on.
    Quantized(&'a QuantizedMatrix, usize),
}

/// More rows than this repay unpacking quantised weights into memory.
const MAX_GEMV_ROWS: usize = 2;

pub struct PanelMultiplier<'a> {
    cx: OpContext<'a>,
    packing: PackedLayout,
    /// Holds a block of B that was not packed beforehand.
    scratch: Option<PooledBuffer<f32>>,
    block_sums: Vec<f32>,
}

impl<'a> PanelMultiplier<'a> {
    pub fn new(cx: OpContext<'a>) -> Self {
        Self { cx, packing: PackedLayout::of_this_processor(), scratch: None, block_sums: Vec::new() }
    }

    /// The rows of `a` must be contiguous.
    pub fn multiply<T: GemmElement>(&mut self, a: Matrix<T>, b: RhsPanel<T>, output: GemmOutput<T>) -> Result<()> {
        self.cx.checkpoint()?;
        let b = match b {
            // One row does not repay packing.
            RhsPanel::Plain(b) if T::DTYPE != DType::F32 || a.shape[0] == 1 || a.shape[1] == 0 => {
                multiply_unpacked(a, b, output);
                return Ok(());
            }
            RhsPanel::Plain(b) => RhsPanel::Plain(b.floats()),
            RhsPanel::Encoded(bits, encoding) => RhsPanel::Encoded(bits, encoding),
            RhsPanel::Packed(b) => RhsPanel::Packed(b),
            RhsPanel::PackedBits(bits, encoding) => RhsPanel::PackedBits(bits, encoding),
            RhsPanel::Quantized(weights, first) => RhsPanel::Quantized(weights, first),
        };
        let GemmOutput { out, columns, stride, epilogue, residual_stride } = output;
        let out = bytemuck::cast_slice_mut(out);
        let epilogue = epilogue.floats();
        self.multiply_floats(a.floats(), b, GemmOutput { out, columns, stride, epilogue, residual_stride })
    }

    fn multiply_floats(&mut self, a: Matrix<f32>, b: RhsPanel<f32>, output: GemmOutput<f32>) -> Result<()> {
        if let RhsPanel::Quantized(weights, first) = b
            && a.shape[0] <= MAX_GEMV_ROWS
        {
            self.multiply_vectors(a, weights, first, output);
            return Ok(());
        }
        let k = a.shape[1];
        for k_range in pieces(k, K_BLOCK) {
            let skipped = self.packing.len([k_range.start, output.columns]);
            let len = self.packing.len([k_range.len(), output.columns]);
            let (strips, next) = match b {
                RhsPanel::Packed(all) => all[skipped..].split_at(len),
                RhsPanel::PackedBits(all, encoding) => {
                    (self.pack(len, |_, out| encoding.decode(&all[skipped..][..len], out))?, &[][..])
                }
                RhsPanel::Plain(b) => {
                    (self.pack(len, |packing, out| packing.pack(b.slice(0, k_range.clone()), out))?, &[][..])
                }
                RhsPanel::Encoded(bits, encoding) => {
                    let block = bits.slice(0, k_range.clone());
                    (self.pack(len, |packing, out| packing.pack_encoded(block, encoding, out))?, &[][..])
                }
                RhsPanel::Quantized(weights, first) => {
                    let columns = first..first + output.columns;
                    let unpack = |packing: PackedLayout, out: &mut [f32]| {
                        packing.pack_quantized(weights, k_range.clone(), columns, out)
                    };
                    (self.pack(len, unpack)?, &[][..])
                }
            };
            let mut output = GemmOutput { out: &mut *output.out, ..output };
            if k_range.end < k {
                output.epilogue.bounds = (f32::NEG_INFINITY, f32::INFINITY);
            }
            Microkernel { is_first: k_range.start == 0, a: a.slice(1, k_range), strips, next, output }.dispatch();
        }
        Ok(())
    }

    fn multiply_vectors(&mut self, a: Matrix<f32>, matrix: &QuantizedMatrix, first: usize, output: GemmOutput<f32>) {
        for (row, out) in output.out.chunks_mut(output.stride).take(a.shape[0]).enumerate() {
            let a = a.row(row);
            let out = &mut out[..output.columns];
            self.block_sums.clear();
            if matrix.format.has_zeros {
                self.block_sums.extend(a.chunks(matrix.format.block_len()).map(|block| Sum::new(block).dispatch()));
            }
            QuantizedGemv { a, block_sums: &self.block_sums, matrix, first, out }.dispatch();
            output.epilogue.finish(out, row * output.residual_stride);
        }
    }

    /// Calls `write` to pack a block of `len` elements into the scratch buffer.
    fn pack(&mut self, len: usize, write: impl FnOnce(PackedLayout, &mut [f32])) -> Result<&[f32]> {
        let kept = self.scratch.take().filter(|kept| kept.len() >= len);
        let scratch = &mut self.scratch.insert(kept.map_or_else(|| self.cx.allocate(&[len]), Ok)?)[..len];
        write(self.packing, scratch);
        Ok(scratch)
    }
}

/// Adds up rows of `b` if they are contiguous, and otherwise takes a dot product with each column.
fn multiply_unpacked<T: GemmElement>(a: Matrix<T>, b: Matrix<T>, output: GemmOutput<T>) {
    vectorized(
        #[inline(always)]
        || {
            for (row, out) in output.out.chunks_mut(output.stride).take(a.shape[0]).enumerate() {
                let out = &mut out[..output.columns];
                if a.shape[1] == 0 {
                    out.fill(T::default());
                } else if b.strides[1] == 1 && b.shape[1] > 1 {
                    out.fill(T::default());
                    for (k, &a) in a.row(row).iter().enumerate() {
                        out.iter_mut().zip(b.row(k)).for_each(|(out, &b)| *out = out.plus(a.times(b)));
                    }
                } else {
                    for (column, out) in out.iter_mut().enumerate() {
                        *out = dot(a.row(row), &b.data[column * b.strides[1]..], b.strides[0]);
                    }
                }
                output.epilogue.finish(out, row * output.residual_stride);
            }
        },
    );
}

/// `b` has `stride` elements from one term to the next.
#[inline(always)]
fn dot<T: GemmElement>(a: &[T], b: &[T], stride: usize) -> T {
    /// The number of independent sums, which lets the loop vectorise.
    const ACCUMULATORS: usize = 16;
    let mut sums = [T::default(); ACCUMULATORS];
    let whole = if stride == 1 { a.len() / ACCUMULATORS * ACCUMULATORS } else { 0 };
    for (a, b) in a[..whole].as_chunks::<ACCUMULATORS>().0.iter().zip(b.as_chunks::<ACCUMULATORS>().0) {
        sums.iter_mut().zip(a).zip(b).for_each(|((sum, a), &b)| *sum = sum.plus(a.times(b)));
    }
    let rest = (whole..a.len()).map(|k| a[k].times(b[k * stride]));
    sums.into_iter().chain(rest).fold(T::default(), T::plus)
}
