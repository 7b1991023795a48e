//! Reductions and running sums. Reductions add floats in f64 and integers in i64, so long axes lose nothing.

use super::Call;
use super::rows::Rows;
use crate::cpu::context::Context;
use crate::cpu::number::{Number, with_number};
use crate::cpu::value::Value;
use crate::error::Result;
use crate::graph::{Binary, Reduction, reduced_axes, resolve_axis};
use crate::tensor::{DType, Layout};

/// Partial results kept side by side, so that a loop over one row vectorises.
const LANES: usize = 16;
/// Neighbouring outputs that are reduced together when the reduced axes are not innermost.
const COLUMNS: usize = 256;

pub fn reduce(call: &Call, kind: Reduction) -> Result<Value> {
    let cx = call.cx;
    let x = call.input(0)?;
    let blocks = Blocks::new(cx, x, &reduced_axes(x.rank(), call.parameter(1)?.as_ref())?)?;
    let count = if kind == Reduction::Mean { blocks.len } else { 1 };
    let reduced = match (kind, x.dtype) {
        (Reduction::Sum | Reduction::Mean, DType::F32) => {
            blocks.fold(cx, 0.0, |x: f32| f64::from(x), |a, b| a + b, |sum| (sum / count as f64) as f32)
        }
        (Reduction::Product, DType::F32) => blocks.fold(cx, 1.0, |x: f32| f64::from(x), |a, b| a * b, |all| all as f32),
        (Reduction::Sum | Reduction::Mean, DType::F64) => {
            blocks.fold(cx, 0.0, |x: f64| x, |a, b| a + b, |sum| sum / count as f64)
        }
        (Reduction::Product, DType::F64) => blocks.fold(cx, 1.0, |x: f64| x, |a, b| a * b, |all| all),
        (_, dtype) => with_number!(dtype, T => exactly::<T>(cx, &blocks, kind, count.max(1) as i64)),
    };
    reduced?.reshape(cx, call.shape)
}

fn exactly<T: Number>(cx: Context, blocks: &Blocks, kind: Reduction, count: i64) -> Result<Value> {
    match kind {
        Reduction::Min => blocks.fold(cx, T::HIGHEST, |x: T| x, |a, b| a.combine(Binary::Min, b), |x| x),
        Reduction::Max => blocks.fold(cx, T::LOWEST, |x: T| x, |a, b| a.combine(Binary::Max, b), |x| x),
        Reduction::Product => blocks.fold(cx, 1, T::cast, i64::wrapping_mul, T::from_integer),
        _ => blocks.fold(cx, 0, T::cast, i64::wrapping_add, |sum| T::from_integer(sum / count)),
    }
}

/// A value whose memory is `[outer, len, inner]`, with the reduced axes making up `len`.
struct Blocks {
    value: Value,
    len: usize,
    inner: usize,
    /// The result, with the reduced axes kept.
    out: Layout,
}

impl Blocks {
    fn new(cx: Context, x: &Value, axes: &[usize]) -> Result<Self> {
        let mut order = x.layout.order();
        // The reduced axes join the outermost of them, which takes no copy if they are neighbours in memory.
        let first = order.iter().position(|axis| axes.contains(axis) && x.shape()[*axis] != 1).unwrap_or(order.len());
        order[first..].sort_by_key(|axis| !axes.contains(axis));
        let shape: Vec<_> = (0..x.rank()).map(|axis| if axes.contains(&axis) { 1 } else { x.shape()[axis] }).collect();
        Ok(Self {
            value: x.dense_in(cx, &order)?,
            len: axes.iter().map(|&axis| x.shape()[axis]).product(),
            inner: order[first..].iter().map(|&axis| shape[axis]).product(),
            out: Layout::dense_in(&shape, &order),
        })
    }

    fn fold<T: Number, A: Copy + Sync>(
        &self,
        cx: Context,
        start: A,
        widen: impl Fn(T) -> A + Sync,
        merge: impl Fn(A, A) -> A + Sync,
        finish: impl Fn(A) -> T + Sync,
    ) -> Result<Value> {
        let data = self.value.span::<T>()?;
        let len = self.len;
        let inner = self.inner;
        let add = |totals: &mut [A], row: &[T]| {
            totals.iter_mut().zip(row).for_each(|(total, &x)| *total = merge(*total, widen(x)));
        };
        if inner == 1 {
            return cx.build(self.out.clone(), 1, len, &|first, out: &mut [T]| {
                for (row, out) in (first..).zip(out) {
                    let mut totals = [start; LANES];
                    let (whole, rest) = data[row * len..][..len].as_chunks::<LANES>();
                    whole.iter().for_each(|part| add(&mut totals, part));
                    add(&mut totals, rest);
                    *out = finish(totals[..len.min(LANES)].iter().copied().fold(start, &merge));
                }
                Ok(())
            });
        }
        cx.build(self.out.clone(), 1, len.min(32), &|mut at, mut out: &mut [T]| {
            while !out.is_empty() {
                let block = at / inner;
                let column = at % inner;
                let head = COLUMNS.min(out.len());
                let width = head.min(inner - column);
                let mut totals = [start; COLUMNS];
                (0..len).for_each(|row| add(&mut totals[..width], &data[(block * len + row) * inner + column..]));
                out.iter_mut().zip(&totals[..width]).for_each(|(out, &total)| *out = finish(total));
                at += width;
                out = &mut out[width..];
            }
            Ok(())
        })
    }
}

pub fn cumulative_sum(call: &Call, exclusive: bool, reverse: bool) -> Result<Value> {
    let x = call.input(0)?;
    let rows = Rows::new(call.cx, x, &[resolve_axis(call.input(1)?.first()?, x.rank())?])?;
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
