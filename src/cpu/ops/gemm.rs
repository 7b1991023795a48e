//! One panel of a matrix product on one thread: by the kernel for f32, else by a plain loop, exact for integers.

use half::f16;
use rten_simd::SimdOp;

use super::epilogue::Epilogue;
use super::kernel::{Block, Sink};
use super::matrix::{Factor, Matrix};
use super::strips::{BLOCK, Strips, panel_width, pieces};
use crate::cpu::context::Context;
use crate::cpu::memory::{Buffer, filled};
use crate::cpu::simd::vectorized;
use crate::error::Result;
use crate::tensor::{DType, Encoding};

/// A panel of the right side of a product.
#[derive(Clone, Copy)]
pub enum Right<'a, T> {
    Plain(Matrix<'a, T>),
    /// The bits of an encoded constant. It is not empty.
    Encoded(Matrix<'a, f16>, Encoding),
    /// In [`Strips`], and followed by the panels that will be read next.
    Packed(&'a [f32]),
}

pub struct Gemm<'a> {
    cx: Context<'a>,
    strips: Strips,
    /// For a block that was not packed beforehand.
    scratch: Option<Buffer<f32>>,
}

impl<'a> Gemm<'a> {
    pub fn new(cx: Context<'a>) -> Self {
        Self { cx, strips: Strips::of_this_processor(), scratch: None }
    }

    /// `out = a @ b`, where `out` is row-major with no gaps.
    pub fn multiply_whole(&mut self, a: Matrix<f32>, b: Matrix<f32>, out: &mut [f32]) -> Result<()> {
        let stride = b.shape[1];
        let panel = panel_width(b.shape[0], b.shape[1]);
        let zeros = filled(panel, 0.0)?;
        let epilogue = Epilogue::new(&zeros, None, None);
        pieces(stride, panel).try_for_each(|part| {
            let sink = Sink { out: &mut out[part.start..], columns: part.len(), stride, epilogue, residual_stride: 0 };
            self.multiply(a, Right::Plain(b.narrow(1, part)), sink)
        })
    }

    /// The rows of `a` must be contiguous.
    pub fn multiply<T: Factor>(&mut self, a: Matrix<T>, b: Right<T>, sink: Sink<T>) -> Result<()> {
        let b = match b {
            // One row does not repay packing.
            Right::Plain(b) if T::DTYPE != DType::F32 || a.shape[0] == 1 || a.shape[1] == 0 => {
                multiply_plainly(a, b, sink);
                return Ok(());
            }
            Right::Plain(b) => Right::Plain(b.floats()),
            Right::Encoded(bits, encoding) => Right::Encoded(bits, encoding),
            Right::Packed(b) => Right::Packed(b),
        };
        let Sink { out, columns, stride, epilogue, residual_stride } = sink;
        let out = bytemuck::cast_slice_mut(out);
        let epilogue = epilogue.floats();
        self.multiply_floats(a.floats(), b, Sink { out, columns, stride, epilogue, residual_stride })
    }

    fn multiply_floats(&mut self, a: Matrix<f32>, b: Right<f32>, sink: Sink<f32>) -> Result<()> {
        let depth = a.shape[1];
        for terms in pieces(depth, BLOCK) {
            let [skipped, len] = [terms.start, terms.len()].map(|rows| self.strips.len([rows, sink.columns]));
            let (strips, next) = match b {
                Right::Packed(all) => all[skipped..].split_at(len),
                Right::Plain(b) => {
                    (self.pack(len, |strips, out| strips.pack(b.narrow(0, terms.clone()), out))?, &[][..])
                }
                Right::Encoded(bits, encoding) => {
                    let block = bits.narrow(0, terms.clone());
                    (self.pack(len, |strips, out| strips.pack_encoded(block, encoding, out))?, &[][..])
                }
            };
            let mut sink = Sink { out: &mut *sink.out, ..sink };
            if terms.end < depth {
                sink.epilogue.bounds = (f32::NEG_INFINITY, f32::INFINITY);
            }
            Block { is_first: terms.start == 0, a: a.narrow(1, terms), strips, next, sink }.dispatch();
        }
        Ok(())
    }

    /// Has `write` pack a block of `len` elements into the scratch buffer.
    fn pack(&mut self, len: usize, write: impl FnOnce(Strips, &mut [f32])) -> Result<&[f32]> {
        let kept = self.scratch.take().filter(|kept| kept.len() >= len);
        let scratch = &mut self.scratch.insert(kept.map_or_else(|| self.cx.allocate(&[len]), Ok)?)[..len];
        write(self.strips, scratch);
        Ok(scratch)
    }
}

/// Adds up rows of `b` if they are contiguous, and otherwise takes a dot product with each column.
fn multiply_plainly<T: Factor>(a: Matrix<T>, b: Matrix<T>, sink: Sink<T>) {
    vectorized(
        #[inline(always)]
        || {
            for (row, out) in sink.out.chunks_mut(sink.stride).take(a.shape[0]).enumerate() {
                let out = &mut out[..sink.columns];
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
                sink.epilogue.finish(out, row * sink.residual_stride);
            }
        },
    );
}

/// `b` has `stride` elements from one term to the next.
#[inline(always)]
fn dot<T: Factor>(a: &[T], b: &[T], stride: usize) -> T {
    /// Sums that are kept apart, so that they can share a vector.
    const APART: usize = 16;
    let mut sums = [T::default(); APART];
    let whole = if stride == 1 { a.len() / APART * APART } else { 0 };
    for (a, b) in a[..whole].as_chunks::<APART>().0.iter().zip(b.as_chunks::<APART>().0) {
        sums.iter_mut().zip(a).zip(b).for_each(|((sum, a), &b)| *sum = sum.plus(a.times(b)));
    }
    let rest = (whole..a.len()).map(|k| a[k].times(b[k * stride]));
    sums.into_iter().chain(rest).fold(T::default(), T::plus)
}
