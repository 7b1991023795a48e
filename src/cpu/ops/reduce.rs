//! Reductions and running sums. Reductions add floats in f64 and integers in i64, so long axes lose nothing.

use super::axis_rows::{AxisRows, partition_axes};
use super::call::OpCall;
use crate::collections::CollectSmall;
use crate::cpu::context::OpContext;
use crate::cpu::loops::GRAIN;
use crate::cpu::memory::try_filled;
use crate::cpu::number::{Number, with_number};
use crate::cpu::simd::vectorized;
use crate::cpu::value::CpuValue;
use crate::error::Result;
use crate::graph::{Binary, Reduction, reduced_axes, resolve_axis};
use crate::tensor::{DType, Layout};

/// The number of independent partial results, which lets a loop over one row vectorise.
const ACCUMULATORS: usize = 16;
/// This many neighbouring outputs are reduced together when the reduced axes are not innermost.
const COLUMNS: usize = 256;
/// A job of [`sum_columns`] has at least this many rows, so that the partial sums are few.
const MIN_BLOCK_ROWS: usize = 16;

pub fn reduce(call: &OpCall, kind: Reduction) -> Result<CpuValue> {
    let cx = call.cx;
    let x = call.input(0)?;
    let input = ReductionLayout::new(cx, x, &reduced_axes(x.rank(), call.parameter(1)?.as_ref())?)?;
    let count = if kind == Reduction::Mean { input.len } else { 1 };
    let reduced = match (kind, x.dtype) {
        (Reduction::Sum | Reduction::Mean, DType::F32)
            if input.inner >= ACCUMULATORS && input.len >= MIN_BLOCK_ROWS =>
        {
            sum_columns(cx, &input, count as f64)
        }
        (Reduction::Sum | Reduction::Mean, DType::F32) => {
            input.fold(cx, 0.0, |x: f32| f64::from(x), |a, b| a + b, |sum| (sum / count as f64) as f32)
        }
        (Reduction::Product, DType::F32) => input.fold(cx, 1.0, |x: f32| f64::from(x), |a, b| a * b, |all| all as f32),
        (Reduction::Sum | Reduction::Mean, DType::F64) => {
            input.fold(cx, 0.0, |x: f64| x, |a, b| a + b, |sum| sum / count as f64)
        }
        (Reduction::Product, DType::F64) => input.fold(cx, 1.0, |x: f64| x, |a, b| a * b, |all| all),
        (Reduction::Min | Reduction::Max, dtype) => with_number!(dtype, T => extreme::<T>(cx, &input, kind)),
        (_, dtype) => with_number!(dtype, T in I64: i64, I32: i32, I8: i8, U8: u8 => {
            of_integers::<T>(cx, &input, kind, count.max(1) as i64)
        }),
    };
    reduced?.reshape(cx, call.shape)
}

/// Sums long columns of `F32`, as a global pool does, and divides by `count`. The threads share the rows: there may be
/// few columns, and each thread then reads the pixels that it wrote.
fn sum_columns(cx: OpContext, input: &ReductionLayout, count: f64) -> Result<CpuValue> {
    let &ReductionLayout { len, inner, .. } = input;
    let data = input.value.span::<f32>()?;
    let block_rows = MIN_BLOCK_ROWS.max(2 * GRAIN / inner).next_multiple_of(4);
    let blocks = len.div_ceil(block_rows);
    let mut partials = cx.allocate::<f64>(&[input.out.len(), blocks])?;
    let inputs = data.chunks(len * inner).flat_map(|matrix| matrix.chunks(block_rows * inner));
    cx.parallel_for(inputs.zip(partials.chunks_mut(inner)), &|jobs| {
        jobs.for_each(|(block, sums)| sum_rows(block, sums));
        Ok(())
    })?;
    cx.build(input.out.clone(), inner, blocks, &|first, out: &mut [f32]| {
        for (matrix, out) in (first..).zip(out.chunks_exact_mut(inner)) {
            let mut totals = try_filled(inner, 0.0)?;
            for sums in partials[matrix * blocks * inner..].chunks_exact(inner).take(blocks) {
                totals.iter_mut().zip(sums).for_each(|(total, sum)| *total += sum);
            }
            out.iter_mut().zip(totals).for_each(|(out, total)| *out = (total / count) as f32);
        }
        Ok(())
    })
}

/// Takes four rows at a time, so that the sums are loaded and stored less often.
fn sum_rows(block: &[f32], sums: &mut [f64]) {
    let len = sums.len();
    sums.fill(0.0);
    vectorized(
        #[inline(always)]
        || {
            let mut groups = block.chunks_exact(4 * len);
            for rows in &mut groups {
                let [a, b, c, d] =
                    [&rows[..len], &rows[len..][..len], &rows[2 * len..][..len], &rows[3 * len..][..len]];
                for at in 0..len {
                    sums[at] += (f64::from(a[at]) + f64::from(b[at])) + (f64::from(c[at]) + f64::from(d[at]));
                }
            }
            for row in groups.remainder().chunks_exact(len) {
                sums.iter_mut().zip(row).for_each(|(sum, &x)| *sum += f64::from(x));
            }
        },
    );
}

fn extreme<T: Number>(cx: OpContext, input: &ReductionLayout, kind: Reduction) -> Result<CpuValue> {
    if kind == Reduction::Min {
        input.fold(cx, T::HIGHEST, |x: T| x, |a, b| a.combine(Binary::Min, b), |x| x)
    } else {
        input.fold(cx, T::LOWEST, |x: T| x, |a, b| a.combine(Binary::Max, b), |x| x)
    }
}

/// Computes a product, or a sum divided by `count`.
fn of_integers<T: Number>(cx: OpContext, input: &ReductionLayout, kind: Reduction, count: i64) -> Result<CpuValue> {
    if kind == Reduction::Product {
        input.fold(cx, 1, T::cast, i64::wrapping_mul, T::from_integer)
    } else {
        input.fold(cx, 0, T::cast, i64::wrapping_add, |sum| T::from_integer(sum / count))
    }
}

/// A value whose memory is `[outer, len, inner]`, with the reduced axes making up `len`.
pub struct ReductionLayout {
    pub value: CpuValue,
    pub len: usize,
    pub inner: usize,
    /// How the axes are nested.
    pub order: Vec<usize>,
    /// The layout of the result, with the reduced axes kept.
    out: Layout,
}

impl ReductionLayout {
    pub fn new(cx: OpContext, x: &CpuValue, axes: &[usize]) -> Result<Self> {
        let mut order = x.layout.order();
        // The reduced axes join the outermost of them, which takes no copy if they are neighbours in memory.
        let first = order.iter().position(|axis| axes.contains(axis) && x.shape()[*axis] != 1).unwrap_or(order.len());
        let inner_order = partition_axes(&order[first..], &|axis| axes.contains(&axis));
        order[first..].copy_from_slice(&inner_order);
        let shape: Vec<_> =
            (0..x.rank()).map(|axis| if axes.contains(&axis) { 1 } else { x.shape()[axis] }).collect_small();
        Ok(Self {
            value: x.dense_in(cx, &order)?,
            len: axes.iter().map(|&axis| x.shape()[axis]).product(),
            inner: order[first..].iter().map(|&axis| shape[axis]).product(),
            out: Layout::dense_in(&shape, &order),
            order,
        })
    }

    /// Reduces with `merge` from `start`, in the accumulator type `A`.
    ///
    /// The loops use indices, because zipped iterators would compile to several times as much for each type.
    fn fold<T: Number, A: Copy + Sync>(
        &self,
        cx: OpContext,
        start: A,
        widen: impl Fn(T) -> A + Sync,
        merge: impl Fn(A, A) -> A + Sync,
        finish: impl Fn(A) -> T + Sync,
    ) -> Result<CpuValue> {
        let data = self.value.span::<T>()?;
        let len = self.len;
        let inner = self.inner;
        let add = |totals: &mut [A], row: &[T]| {
            let row = &row[..totals.len()];
            for index in 0..totals.len() {
                totals[index] = merge(totals[index], widen(row[index]));
            }
        };
        let reduce_rows = |first: usize, out: &mut [T]| {
            for row in 0..out.len() {
                let mut totals = [start; ACCUMULATORS];
                let (whole, rest) = data[(first + row) * len..][..len].as_chunks::<ACCUMULATORS>();
                for part in whole {
                    add(&mut totals, part);
                }
                add(&mut totals[..rest.len()], rest);
                let mut total = start;
                for &partial in &totals[..len.min(ACCUMULATORS)] {
                    total = merge(total, partial);
                }
                out[row] = finish(total);
            }
            Ok(())
        };
        let reduce_columns = |mut at: usize, mut out: &mut [T]| {
            while !out.is_empty() {
                let block = at / inner;
                let column = at % inner;
                let width = COLUMNS.min(out.len()).min(inner - column);
                let totals = &mut [start; COLUMNS][..width];
                for row in 0..len {
                    add(totals, &data[(block * len + row) * inner + column..]);
                }
                let (finished, rest) = out.split_at_mut(width);
                for index in 0..width {
                    finished[index] = finish(totals[index]);
                }
                at += width;
                out = rest;
            }
            Ok(())
        };
        if inner == 1 {
            cx.build(self.out.clone(), 1, len, &reduce_rows)
        } else {
            cx.build(self.out.clone(), 1, len.min(32), &reduce_columns)
        }
    }
}

pub fn cumulative_sum(call: &OpCall, exclusive: bool, reverse: bool) -> Result<CpuValue> {
    let x = call.input(0)?;
    let rows = AxisRows::new(call.cx, x, &[resolve_axis(call.input(1)?.first()?, x.rank())?])?;
    with_number!(x.dtype, T => rows.rewrite(call.cx, &|row: &mut [T]| {
        let mut total = T::default();
        for step in 0..row.len() {
            let at = if reverse { row.len() - 1 - step } else { step };
            let before = total;
            total = total.plus(row[at]);
            row[at] = if exclusive { before } else { total };
        }
    }))
}
