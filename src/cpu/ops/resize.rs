//! The `Resize` operator: resamples one axis at a time, with the filter taps that `graph` computes.

use super::axis_rows::partition_axes;
use super::call::OpCall;
use super::movement::{AxisSplit, take};
use crate::collections::CollectSmall;
use crate::cpu::context::OpContext;
use crate::cpu::number::{Scalar, with_float};
use crate::cpu::value::CpuValue;
use crate::error::Result;
use crate::graph::{Filter, Resampling, Taps};

pub fn resize(call: &OpCall, resampling: &Resampling) -> Result<CpuValue> {
    let cx = call.cx;
    let mut x = call.input(0)?.clone();
    let scales = call.optional(1).map(CpuValue::to_vec::<f32>).transpose()?;
    // Axes that shrink go first, so that nothing in between is larger than both ends. Of those that grow the innermost
    // goes first: it moves the shortest runs, and should have the fewest to move.
    let order = x.layout.order();
    let innermost_first: Vec<_> = order.iter().copied().rev().collect_small();
    let axes = partition_axes(&innermost_first, &|axis| call.shape[axis] <= x.shape()[axis]);
    for axis in axes {
        let size = call.shape[axis];
        let scale = scales.as_ref().map(|scales| scales[axis]);
        // A tap takes 8 bytes, and a filter has about four at most for each position of the longer side.
        let is_nearest = matches!(resampling.filter, Filter::Nearest(_));
        let max_taps = if is_nearest { size as u64 } else { 4 * size.max(x.shape()[axis]) as u64 };
        let _taps = cx.memory.charge_scratch(if size == x.shape()[axis] { 0 } else { 8 * max_taps })?;
        let Some(taps) = resampling.taps(x.shape()[axis], size, scale)? else { continue };
        x = if taps.width == 1 {
            take(cx, &x, axis, size, None, &|position| Some(taps.sources[position] as usize))?
        } else {
            resample(cx, &x, &order, axis, &taps)?
        };
    }
    Ok(x)
}

/// Applies `taps` along `axis`. The result has its axes nested in `order`.
pub fn resample(cx: OpContext, x: &CpuValue, order: &[usize], axis: usize, taps: &Taps) -> Result<CpuValue> {
    let split = AxisSplit::new(cx, x, order, axis, taps.sources.len() / taps.width)?;
    with_float!(x.dtype, T => split.build(cx, axis, |position, out: &mut [T], block| {
        out.fill(0.0);
        // A tap with no weight is outside the window, so its NaN must not get through.
        for tap in (position * taps.width..(position + 1) * taps.width).filter(|&tap| taps.weights[tap] != 0.0) {
            let source = &block[taps.sources[tap] as usize * out.len()..];
            let weight = T::from_double(taps.weights[tap]);
            out.iter_mut().zip(source).for_each(|(out, x)| *out += weight * x);
        }
    }))
}
