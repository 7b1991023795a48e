//! Operators that move elements without computing on them. Their results keep the memory order of their input.

use super::call::OpCall;
use crate::collections::CollectSmall;
use crate::cpu::context::OpContext;
use crate::cpu::number::{Number, Scalar, with_number};
use crate::cpu::value::CpuValue;
use crate::error::Result;
use crate::graph::{PadMode, pad_amounts, slice_ranges};
use crate::tensor::{Layout, with_element};

/// A value whose memory is `[outer, size, inner]` around one axis, and a result that has another size there.
pub struct AxisSplit {
    pub value: CpuValue,
    pub size: usize,
    pub inner: usize,
    pub out: Layout,
}

impl AxisSplit {
    pub fn new(cx: OpContext, x: &CpuValue, order: &[usize], axis: usize, out_size: usize) -> Result<Self> {
        let mut shape = x.shape().to_vec();
        let size = std::mem::replace(&mut shape[axis], out_size);
        cx.memory.check_tensor_size(x.dtype, &shape)?;
        let out = Layout::dense_in(&shape, order);
        Ok(Self { value: x.dense_in(cx, order)?, size, inner: out.strides[axis], out })
    }

    /// Builds the result. `fill` gets a position along `axis`, its `inner` elements, and the matching `[size, inner]`.
    pub fn build<T: Scalar>(
        &self,
        cx: OpContext,
        axis: usize,
        fill: impl Fn(usize, &mut [T], &[T]) + Sync,
    ) -> Result<CpuValue> {
        let data = self.value.span::<T>()?;
        let count = self.out.shape[axis];
        let block = self.size * self.inner;
        cx.build(self.out.clone(), self.inner, 1, &|first, out: &mut [T]| {
            let mut outer = first / count;
            let mut position = first % count;
            for out in out.chunks_exact_mut(self.inner) {
                fill(position, out, &data[outer * block..][..block]);
                position += 1;
                if position == count {
                    outer += 1;
                    position = 0;
                }
            }
            Ok(())
        })
    }
}

/// Builds a value with `count` positions along `axis`. Position `i` is position `source(i)` of `x`, or else `filler`,
/// or else zero.
pub fn take(
    cx: OpContext,
    x: &CpuValue,
    axis: usize,
    count: usize,
    filler: Option<&CpuValue>,
    source: &(dyn Fn(usize) -> Option<usize> + Sync),
) -> Result<CpuValue> {
    let split = AxisSplit::new(cx, x, &x.layout.order(), axis, count)?;
    with_element!(x.dtype, T => {
        let filler = filler.map_or(Ok(T::default()), CpuValue::first)?;
        split.build(cx, axis, |position, out: &mut [T], block| match (source(position), out) {
            (Some(source), [out]) => *out = block[source],
            (Some(source), out) => out.copy_from_slice(&block[source * out.len()..][..out.len()]),
            (None, out) => out.fill(filler),
        })
    })
}

/// Returns a view. Only an axis that runs backwards is copied.
pub fn slice(call: &OpCall) -> Result<CpuValue> {
    let x = call.input(0)?;
    let parameters = (1..5).map(|index| call.parameter(index)).collect_small::<Result<Vec<_>>>()?;
    let ranges = slice_ranges(x.shape(), &parameters)?;
    let mut layout = x.layout.clone();
    for (axis, range) in ranges.iter().enumerate() {
        let step = range.step.unsigned_abs() as usize;
        let lowest = if range.step < 0 { range.start - (range.count - 1) * step } else { range.start };
        layout = layout.slice(axis, lowest, range.count, step);
    }
    let mut x = x.view(layout);
    for (axis, range) in ranges.iter().enumerate() {
        if range.step < 0 && range.count > 1 {
            x = take(call.cx, &x, axis, range.count, None, &|position| Some(range.count - 1 - position))?;
        }
    }
    Ok(x)
}

/// Crops first, so a reflection or a wrap sees only what is kept.
pub fn pad(call: &OpCall, mode: PadMode) -> Result<CpuValue> {
    let cx = call.cx;
    let mut x = call.input(0)?.clone();
    let amounts = pad_amounts(x.rank(), &call.input(1)?.to_tensor(cx)?, call.parameter(3)?.as_ref())?;
    for (axis, &(before, after)) in amounts.iter().enumerate() {
        let before = before.min(0).unsigned_abs() as usize;
        let after = after.min(0).unsigned_abs() as usize;
        x = x.slice(axis, before, x.shape()[axis] - before - after);
    }
    for (axis, &(before, _)) in amounts.iter().enumerate() {
        let size = x.shape()[axis] as i64;
        if x.shape()[axis] == call.shape[axis] {
            continue;
        }
        x = take(cx, &x, axis, call.shape[axis], call.optional(2), &|position| {
            mode.source(position as i64 - before.max(0), size).map(|source| source as usize)
        })?;
    }
    Ok(x)
}

pub fn concat(call: &OpCall, axis: usize) -> Result<CpuValue> {
    let parts: Vec<_> = call.inputs.iter().flatten().filter(|part| part.len() > 0).collect_small();
    let order = parts.iter().rev().max_by_key(|part| part.len()).map(|part| part.layout.order()).unwrap_or_default();
    let parts = parts.iter().map(|part| part.dense_in(call.cx, &order)).collect_small::<Result<Vec<_>>>()?;
    let layout = Layout::dense_in(call.shape, &order);
    let concat = with_element!(call.input(0)?.dtype, T => concat_dense::<T>);
    concat(call.cx, &parts, axis, layout)
}

/// Concatenates `parts`, which have no gaps and the same order of axes as `layout`.
fn concat_dense<T: Scalar>(cx: OpContext, parts: &[CpuValue], axis: usize, layout: Layout) -> Result<CpuValue> {
    let inner = layout.strides[axis];
    let row = layout.shape[axis] * inner;
    let mut blocks = Vec::with_capacity(parts.len());
    for part in parts {
        blocks.push((part.span::<T>()?, part.shape()[axis] * inner));
    }
    cx.build(layout, row, 1, &|mut outer, mut out: &mut [T]| {
        while !out.is_empty() {
            for &(data, len) in &blocks {
                out[..len].copy_from_slice(&data[outer * len..][..len]);
                out = &mut out[len..];
            }
            outer += 1;
        }
        Ok(())
    })
}

pub fn range(call: &OpCall) -> Result<CpuValue> {
    let start = call.input(0)?;
    let step = call.input(2)?;
    with_number!(start.dtype, T in F32: f32, F64: f64, I64: i64, I32: i32 => {
        let start = start.first::<T>()?;
        let step = step.first::<T>()?;
        call.cx.build(Layout::dense(call.shape), 1, 1, &|first, out: &mut [T]| {
            for (index, out) in out.iter_mut().enumerate() {
                *out = start.plus(step.times(T::from_integer((first + index) as i64)));
            }
            Ok(())
        })
    })
}
