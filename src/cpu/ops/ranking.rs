//! ArgMax, TopK and non-maximum suppression (NMS). NaN ranks above every number, and equal elements keep their order.

use std::cmp::Ordering;

use super::axis_rows::AxisRows;
use super::call::OpCall;
use super::indexing;
use crate::collections::keep_best;
use crate::cpu::memory::try_with_capacity;
use crate::cpu::number::{Number, with_number};
use crate::cpu::value::CpuValue;
use crate::error::Result;
use crate::tensor::Tensor;

fn compare<T: Number>(a: T, b: T) -> Ordering {
    a.partial_cmp(&b).unwrap_or_else(|| a.is_unordered().cmp(&b.is_unordered()))
}

pub fn arg_extreme(call: &OpCall, axis: usize, largest: bool, last: bool) -> Result<CpuValue> {
    let rows = AxisRows::new(call.cx, call.input(0)?, &[axis])?;
    let better = if largest { Ordering::Greater } else { Ordering::Less };
    with_number!(rows.value.dtype, T => rows.map(call.cx, call.shape, 1, &|row: &[T], out: &mut [i64]| {
        let wins = |best: usize, index: usize| match compare(row[index], row[best]) {
            Ordering::Equal => last,
            ordering => ordering == better,
        };
        out[0] = (1..row.len()).fold(0, |best, index| if wins(best, index) { index } else { best }) as i64;
        Ok(())
    }))
}

pub fn top_k(call: &OpCall, axis: usize, largest: bool) -> Result<Vec<CpuValue>> {
    let rows = AxisRows::new(call.cx, call.input(0)?, &[axis])?;
    let k = call.shape[axis];
    // Each thread sorts the indices of one row at a time.
    let sorted = rows.value.len().min(rows.value.shape()[axis].saturating_mul(call.cx.threads()));
    let _sorted = call.cx.memory.charge_scratch(sorted as u64 * size_of::<usize>() as u64)?;
    let indices = with_number!(rows.value.dtype, T => rows.map(call.cx, call.shape, k, &|row: &[T], out: &mut [i64]| {
        let better_first = |a: usize, b: usize| if largest { compare(row[b], row[a]) } else { compare(row[a], row[b]) };
        write_best_indices(row.len(), &better_first, out)
    }))?;
    let inputs = [Some(rows.value), Some(indices.clone())];
    Ok(vec![indexing::gather_elements(&OpCall { inputs: &inputs, ..*call }, axis)?, indices])
}

/// Fills `out` with the first of the indices `0..len`, in the order of `compare`.
fn write_best_indices(len: usize, compare: &dyn Fn(usize, usize) -> Ordering, out: &mut [i64]) -> Result<()> {
    let mut ranked = try_with_capacity(len)?;
    ranked.extend(0..len);
    keep_best(&mut ranked, out.len(), compare);
    for (out, index) in out.iter_mut().zip(ranked) {
        *out = index as i64;
    }
    Ok(())
}

pub fn non_max_suppression(call: &OpCall, centered: bool) -> Result<CpuValue> {
    let boxes = call.input(0)?.dense(call.cx)?;
    let scores = call.input(1)?.dense(call.cx)?;
    let classes = scores.shape()[1];
    let count = scores.shape()[2];
    let max_per_class = usize::try_from(call.optional(2).map_or(Ok(0), CpuValue::first::<i64>)?).unwrap_or(0);
    let iou_threshold = call.optional(3).map_or(Ok(0.0), CpuValue::first::<f32>)?;
    let score_threshold = call.optional(4).map(CpuValue::first::<f32>).transpose()?;
    let (boxes, _) = boxes.span::<f32>()?.as_chunks::<4>();

    let max_numbers = (scores.len() / count.max(1) * max_per_class.min(count)).saturating_mul(3);
    let sorting_bytes = count * size_of::<usize>() + max_per_class.min(count) * size_of::<Rectangle>();
    let _scratch =
        call.cx.memory.charge_scratch(max_numbers as u64 * size_of::<i64>() as u64 + sorting_bytes as u64)?;
    let mut selected = try_with_capacity(max_numbers)?;
    let mut kept: Vec<Rectangle> = try_with_capacity(max_per_class.min(count))?;
    for (row, scores) in scores.span::<f32>()?.chunks_exact(count.max(1)).enumerate() {
        let image = row / classes;
        let class = row % classes;
        let qualifies = |&index: &usize| score_threshold.is_none_or(|threshold| scores[index] > threshold);
        kept.clear();
        let mut ranked = try_with_capacity(count)?;
        ranked.extend((0..count).filter(qualifies));
        keep_best(&mut ranked, count, &|a, b| compare(scores[b], scores[a]));
        for index in ranked {
            if kept.len() == max_per_class {
                break;
            }
            call.cx.checkpoint()?;
            let candidate = Rectangle::new(boxes[image * count + index], centered);
            if !kept.iter().any(|other| other.iou(&candidate) > iou_threshold) {
                kept.push(candidate);
                selected.extend([image, class, index].map(|number| number as i64));
            }
        }
    }
    selected.shrink_to_fit();
    Ok(Tensor::new([selected.len() / 3, 3], selected)?.into())
}

/// The low and the high edge along each of two axes.
struct Rectangle([(f32, f32); 2]);

impl Rectangle {
    /// Takes a centre and a size, or any two opposite corners.
    fn new([a, b, c, d]: [f32; 4], centered: bool) -> Self {
        let edges = |(p, q): (f32, f32)| if centered { (p - q / 2.0, p + q / 2.0) } else { (p.min(q), p.max(q)) };
        Self([edges((a, c)), edges((b, d))])
    }

    fn area(&self) -> f32 {
        self.0.iter().map(|(low, high)| (high - low).max(0.0)).product()
    }

    /// Returns the intersection over union.
    fn iou(&self, other: &Self) -> f32 {
        let edges = |axis: usize| {
            let (low, high) = self.0[axis];
            let (other_low, other_high) = other.0[axis];
            (low.max(other_low), high.min(other_high))
        };
        let intersection = Self([edges(0), edges(1)]).area();
        if intersection > 0.0 { intersection / (self.area() + other.area() - intersection) } else { 0.0 }
    }
}
