//! The tiled, threaded product behind matrix products, convolutions and recurrent cells.
//!
//! A job takes a band of the output's rows, or some of its columns, and multiplies it a panel at a time.

use std::ops::Range;

use super::epilogue::Epilogue;
use super::gemm::Gemm;
use super::kernel::Sink;
use super::left::{Bands, Gatherer, Left};
use super::matrix::Factor;
use super::strips::{panel_width, pieces};
use super::tiling::{BAND, Tiling};
use super::weights::Weights;
use crate::cpu::context::Context;
use crate::cpu::memory::Buffer;
use crate::error::Result;

/// `batches * groups` products of `[rows, depth] @ [depth, columns]`. The output is `[batches, rows, groups, columns]`.
#[derive(Clone, Copy, Debug)]
pub struct Product {
    pub batches: usize,
    pub groups: usize,
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
}

/// A product with its operands. If it has one group, it can be the left side of another and never exist in full.
#[derive(Clone, Copy)]
pub struct Deferred<'a, T> {
    pub product: Product,
    pub left: &'a dyn Left<T>,
    pub right: &'a Weights,
    pub epilogue: &'a Epilogue<'a, T>,
}

/// Some columns of one band of one group.
struct Part {
    batch: usize,
    group: usize,
    rows: Range<usize>,
    columns: Range<usize>,
}

/// One thread's means of multiplying parts.
struct Worker<'a, T: Factor> {
    of: Deferred<'a, T>,
    gemm: Gemm<'a>,
    left: Bands<'a, T>,
}

impl Product {
    pub fn single(rows: usize, depth: usize, columns: usize) -> Self {
        Self { batches: 1, groups: 1, rows, depth, columns }
    }

    pub fn run<T: Factor>(
        self,
        cx: Context,
        left: &dyn Left<T>,
        right: &Weights,
        epilogue: &Epilogue<T>,
    ) -> Result<Buffer<T>> {
        let mut out = cx.allocate::<T>(&[self.batches, self.rows, self.groups, self.columns])?;
        if out.is_empty() {
            return Ok(out);
        }
        // Weights that came with the request are packed here if more than one band will read them.
        let _packed;
        let right = match right {
            Weights::Plain(matrices) if self.batches == 1 && self.rows > BAND => {
                _packed = cx.memory.hold(matrices.len() as u64 * matrices.dtype.size() as u64)?;
                &Weights::pack(cx, matrices.clone())?
            }
            right => right,
        };
        let tiling = self.tiling(cx);
        let width = self.groups * self.columns;
        let bands = out.chunks_mut(self.rows * width).enumerate().flat_map(|(batch, mut rest)| {
            tiling.bands().map(move |rows| {
                let out;
                (out, rest) = std::mem::take(&mut rest).split_at_mut(rows.len() * width);
                (batch, rows, out)
            })
        });
        let worker = || Worker::new(cx, Deferred { product: self, left, right, epilogue }, tiling.height());

        if let Some(span) = tiling.span {
            cx.share(bands.flat_map(|(batch, rows, out)| self.cut(batch, rows, span, out)), |parts| {
                let mut worker = worker();
                let mut tile = cx.allocate::<T>(&[tiling.height(), span])?;
                for (part, out) in parts {
                    let tile = &mut tile[..part.rows.len() * part.columns.len()];
                    let width = part.columns.len();
                    worker.multiply(&part, tile, width)?;
                    epilogue.activate(tile);
                    out.into_iter().zip(tile.chunks(width)).for_each(|(out, row)| out.copy_from_slice(row));
                }
                Ok(())
            })?;
        } else {
            cx.share(bands, |bands| {
                let mut worker = worker();
                for (batch, rows, out) in bands {
                    for group in 0..self.groups {
                        let part = Part { batch, group, rows: rows.clone(), columns: 0..self.columns };
                        worker.multiply(&part, &mut out[group * self.columns..], width)?;
                    }
                    epilogue.activate(out);
                }
                Ok(())
            })?;
        }
        Ok(out)
    }

    pub fn tiling(self, cx: Context) -> Tiling {
        Tiling::of([self.batches, self.groups], [self.rows, self.depth, self.columns], cx.threads())
    }

    /// Cuts one band of the output into parts of at most `span` columns, each with its piece of every row.
    fn cut<T>(self, batch: usize, rows: Range<usize>, span: usize, band: &mut [T]) -> Vec<(Part, Vec<&mut [T]>)> {
        let mut parts = Vec::new();
        for group in 0..self.groups {
            for columns in pieces(self.columns, span) {
                parts.push((Part { batch, group, rows: rows.clone(), columns }, Vec::with_capacity(rows.len())));
            }
        }
        for mut rest in band.chunks_mut(self.groups * self.columns) {
            for (part, out) in &mut parts {
                let piece;
                (piece, rest) = rest.split_at_mut(part.columns.len());
                out.push(piece);
            }
        }
        parts
    }
}

impl<T: Factor> Left<T> for Deferred<'_, T> {
    fn gatherer<'a>(&'a self, cx: Context<'a>) -> Result<Gatherer<'a, T>> {
        let mut worker = Worker::new(cx, *self, BAND);
        let columns = self.product.columns;
        Ok(Box::new(move |batch, rows, out| {
            for (first, out) in rows.step_by(BAND).zip(out.chunks_mut(BAND * columns)) {
                let part = Part { batch, group: 0, rows: first..first + out.len() / columns, columns: 0..columns };
                worker.multiply(&part, out, columns)?;
                self.epilogue.activate(out);
            }
            Ok(())
        }))
    }
}

impl<'a, T: Factor> Worker<'a, T> {
    /// For parts of up to `height` rows.
    fn new(cx: Context<'a>, of: Deferred<'a, T>, height: usize) -> Self {
        Self { of, gemm: Gemm::new(cx), left: Bands::new(cx, of.left, [height, of.product.depth]) }
    }

    /// `out` starts at the part's first element, and has `stride` elements from one row to the next.
    fn multiply(&mut self, part: &Part, out: &mut [T], stride: usize) -> Result<()> {
        let Product { groups, rows, depth, columns, .. } = self.of.product;
        let matrix = part.batch * groups + part.group;
        let residual_stride = groups * columns;
        let a = self.left.get(matrix, part.rows.clone())?;
        for panel in pieces(part.columns.len(), panel_width(depth, columns)) {
            let first = part.columns.start + panel.start;
            let row = part.batch * rows + part.rows.start;
            let column = part.group * columns + first;
            let epilogue = self.of.epilogue.from(column, row * residual_stride + column);
            let sink = Sink { out: &mut out[panel.start..], columns: panel.len(), stride, epilogue, residual_stride };
            self.gemm.multiply(a, self.of.right.panel(matrix, first..first + panel.len())?, sink)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Tensor;
    use crate::cpu::CpuPool;
    use crate::cpu::memory::WorkingMemory;
    use crate::cpu::ops::matrix::Stack;
    use crate::cpu::value::Value;
    use crate::graph::Unary;

    /// Whole numbers, so that sums are exact in any order.
    fn numbers(len: usize, step: usize) -> Vec<f32> {
        (0..len).map(|at| ((at * step + at / 7) % 11) as f32 - 5.0).collect()
    }

    fn matrices(shape: [usize; 3], step: usize, is_transposed: bool) -> Value {
        let order = if is_transposed { [0, 2, 1] } else { [0, 1, 2] };
        let tensor = Tensor::new(order.map(|axis| shape[axis]), numbers(shape.iter().product(), step));
        Value::from(tensor.unwrap()).permute(&order)
    }

    fn check(cx: Context, product: Product, is_transposed: bool) -> Result<()> {
        let Product { batches, groups, rows, depth, columns } = product;
        let a = matrices([batches * groups, rows, depth], 3, is_transposed);
        let b = matrices([batches * groups, depth, columns], 5, is_transposed);
        let width = groups * columns;
        let of_a = a.list::<f32>()?;
        let of_b = b.list::<f32>()?;
        let bias = numbers(width, 2);
        let residual = numbers(batches * rows * width, 4);
        let element = |at: usize| {
            let matrix = at / width / rows * groups + at % width / columns;
            let row = at / width % rows;
            let column = at % columns;
            let term = |k| of_a[(matrix * rows + row) * depth + k] * of_b[(matrix * depth + k) * columns + column];
            (0..depth).map(term).sum::<f32>() + bias[at % width] + residual[at]
        };
        let sums = Vec::from_iter((0..residual.len()).map(element));
        let activations = [(Unary::Relu, (|x| x.max(0.0)) as fn(f32) -> f32), (Unary::Neg, |x| -x)];
        let bits = Tensor::vector(b.buffer::<f32>()?.iter().copied().map(half::f16::from_f32).collect());
        let encoded = Value::from(bits.encoded_as(crate::tensor::Encoding::F16)?).view(b.layout.clone());
        let forms = |b: Value| [Weights::Plain(b.clone()), Weights::pack(cx, b).unwrap()];
        for right in [b, encoded].into_iter().flat_map(forms) {
            for (activation, function) in activations {
                let epilogue = Epilogue::new(&bias, Some(&residual), Some(activation));
                let out = product.run(cx, &Stack::new(&a)?, &right, &epilogue)?;
                let is_right = out.iter().copied().eq(sums.iter().copied().map(function));
                assert!(is_right, "{product:?} with {activation:?} on {} threads", cx.threads());
            }
        }
        Ok(())
    }

    #[test]
    fn a_product_is_exact_however_it_is_cut_and_laid_out() {
        let shapes = [
            [1, 1, 1, 1100, 70],
            [1, 1, 7, 1025, 131],
            [1, 1, 70, 513, 65],
            [1, 1, 900, 5, 24],
            [1, 1, 9, 600, 3],
            [1, 1, 9, 0, 5],
            [1, 3, 20, 520, 67],
            [1, 5, 800, 3, 2],
            [3, 1, 67, 9, 530],
        ];
        for threads in [1, 3] {
            let cpu_pool = CpuPool::new(Some(threads));
            let memory = WorkingMemory::plain();
            for [batches, groups, rows, depth, columns] in shapes {
                let product = Product { batches, groups, rows, depth, columns };
                for is_transposed in [false, true] {
                    Context::new(&cpu_pool, &memory).hop(|cx| check(cx, product, is_transposed)).unwrap();
                }
            }
        }
    }
}
