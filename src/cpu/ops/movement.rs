//! Operators that move elements without looking at them. Their results keep the memory order of their input.

use super::Call;
use crate::cpu::context::Context;
use crate::cpu::number::{Number, Scalar, with_number};
use crate::cpu::value::Value;
use crate::error::Result;
use crate::graph::{PadMode, pad_amounts, slice_ranges};
use crate::tensor::{Layout, with_element};

/// A value whose memory is `[outer, size, inner]` around one axis, and a result that has another size there.
pub struct Around {
    pub value: Value,
    pub size: usize,
    pub inner: usize,
    pub out: Layout,
}

impl Around {
    pub fn new(cx: Context, x: &Value, order: &[usize], axis: usize, out_size: usize) -> Result<Self> {
        let mut shape = x.shape().to_vec();
        let size = std::mem::replace(&mut shape[axis], out_size);
        cx.memory.admit(x.dtype, &shape)?;
        let out = Layout::dense_in(&shape, order);
        Ok(Self { value: x.dense_in(cx, order)?, size, inner: out.strides[axis], out })
    }

    /// Builds the result. `fill` gets a position along `axis`, its `inner` elements, and the matching `[size, inner]`.
    pub fn build<T: Scalar>(
        &self,
        cx: Context,
        axis: usize,
        fill: impl Fn(usize, &mut [T], &[T]) + Sync,
    ) -> Result<Value> {
        let data = self.value.span::<T>()?;
        let count = self.out.shape[axis];
        let block = self.size * self.inner;
        cx.build(self.out.clone(), self.inner, 1, &|first, out: &mut [T]| {
            let mut outer = first / count;
            let mut position = first % count;
            for out in out.chunks_exact_mut(self.inner) {
                fill(position, out, &data[outer * block..][..block]);
                (outer, position) = if position + 1 == count { (outer + 1, 0) } else { (outer, position + 1) };
            }
            Ok(())
        })
    }
}

/// Position `i` of `axis` in the result is position `source(i)` of `x`, or else `filler`, or else zero.
pub fn take(
    cx: Context,
    x: &Value,
    (axis, count): (usize, usize),
    filler: Option<&Value>,
    source: &(dyn Fn(usize) -> Option<usize> + Sync),
) -> Result<Value> {
    let around = Around::new(cx, x, &x.layout.order(), axis, count)?;
    with_element!(x.dtype, T => {
        let filler = filler.map_or(Ok(T::default()), Value::first)?;
        around.build(cx, axis, |position, out: &mut [T], block| match (source(position), out) {
            (Some(source), [out]) => *out = block[source],
            (Some(source), out) => out.copy_from_slice(&block[source * out.len()..][..out.len()]),
            (None, out) => out.fill(filler),
        })
    })
}

/// A view, but for the axes that run backwards.
pub fn slice(call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let parameters = (1..5).map(|index| call.parameter(index)).collect::<Result<Vec<_>>>()?;
    let strides = slice_ranges(x.shape(), &parameters)?;
    let mut layout = x.layout.clone();
    for (axis, stride) in strides.iter().enumerate() {
        let step = stride.step.unsigned_abs() as usize;
        let lowest = if stride.step < 0 { stride.start - (stride.count - 1) * step } else { stride.start };
        layout = layout.slice(axis, lowest, stride.count, step);
    }
    let mut backwards = strides.iter().enumerate().filter(|(_, stride)| stride.step < 0 && stride.count > 1);
    backwards.try_fold(x.view(layout), |x, (axis, stride)| {
        take(call.cx, &x, (axis, stride.count), None, &|position| Some(stride.count - 1 - position))
    })
}

/// Crops first, so a reflection or a wrap sees only what is kept.
pub fn pad(call: &Call, mode: PadMode) -> Result<Value> {
    let cx = call.cx;
    let mut x = call.input(0)?.clone();
    let amounts = pad_amounts(x.rank(), &call.input(1)?.to_tensor(cx)?, call.parameter(3)?.as_ref())?;
    for (axis, &(before, after)) in amounts.iter().enumerate() {
        let [before, after] = [before, after].map(|amount| amount.min(0).unsigned_abs() as usize);
        x = x.narrow(axis, before, x.shape()[axis] - before - after);
    }
    for (axis, &(before, _)) in amounts.iter().enumerate() {
        let size = x.shape()[axis] as i64;
        if x.shape()[axis] == call.shape[axis] {
            continue;
        }
        x = take(cx, &x, (axis, call.shape[axis]), call.optional(2), &|position| {
            mode.source(position as i64 - before.max(0), size).map(|source| source as usize)
        })?;
    }
    Ok(x)
}

pub fn concat(call: &Call, axis: usize) -> Result<Value> {
    let parts: Vec<_> = call.inputs.iter().flatten().filter(|part| part.len() > 0).collect();
    let order = parts.iter().rev().max_by_key(|part| part.len()).map(|part| part.layout.order()).unwrap_or_default();
    let parts = parts.iter().map(|part| part.dense_in(call.cx, &order)).collect::<Result<Vec<_>>>()?;
    let layout = Layout::dense_in(call.shape, &order);
    let inner = layout.strides[axis];
    with_element!(call.input(0)?.dtype, T => {
        let blocks = parts.iter().map(|part| Ok((part.span::<T>()?, part.shape()[axis] * inner)));
        let blocks = blocks.collect::<Result<Vec<_>>>()?;
        let row = call.shape[axis] * inner;
        call.cx.build(layout, row, 1, &|first, out: &mut [T]| {
            for (outer, mut out) in (first..).zip(out.chunks_exact_mut(row)) {
                for &(data, len) in &blocks {
                    out[..len].copy_from_slice(&data[outer * len..][..len]);
                    out = &mut out[len..];
                }
            }
            Ok(())
        })
    })
}

pub fn range(call: &Call) -> Result<Value> {
    with_number!(call.input(0)?.dtype, T => {
            let start = call.input(0)?.first::<T>()?;
    let step = call.input(2)?.first::<T>()?;
            call.cx.build(Layout::dense(call.shape), 1, 1, &|first, out: &mut [T]| {
                (first as i64..).zip(out).for_each(|(index, out)| *out = start.plus(step.times(index.cast())));
                Ok(())
            })
        })
}
