//! Operators that rank elements. NaN ranks above every number, and equals keep their order.

use std::cmp::Ordering;

use super::rows::Rows;
use super::{Call, indexing};
use crate::cpu::memory::reserved;
use crate::cpu::number::{Number, with_number};
use crate::cpu::value::Value;
use crate::error::Result;
use crate::tensor::Tensor;

fn compare<T: Number>(a: T, b: T) -> Ordering {
    a.partial_cmp(&b).unwrap_or_else(|| a.is_unordered().cmp(&b.is_unordered()))
}

pub fn arg_extreme(call: &Call, axis: usize, largest: bool, last: bool) -> Result<Value> {
    let rows = Rows::new(call.cx, call.input(0)?, &[axis])?;
    let better = if largest { Ordering::Greater } else { Ordering::Less };
    with_number!(rows.value.dtype, T => rows.map(call.cx, (call.shape, 1), &|row: &[T], out: &mut [i64]| {
        let wins = |best: usize, index: usize| match compare(row[index], row[best]) {
            Ordering::Equal => last,
            ordering => ordering == better,
        };
        out[0] = (1..row.len()).fold(0, |best, index| if wins(best, index) { index } else { best }) as i64;
        Ok(())
    }))
}

pub fn top_k(call: &Call, axis: usize, largest: bool) -> Result<Vec<Value>> {
    let rows = Rows::new(call.cx, call.input(0)?, &[axis])?;
    let k = call.shape[axis];
    // Each thread sorts the indices of one row at a time.
    let sorted = rows.value.len().min(rows.value.shape()[axis].saturating_mul(call.cx.threads()));
    let _sorted = call.cx.memory.hold(sorted as u64 * size_of::<usize>() as u64)?;
    let indices = with_number!(rows.value.dtype, T => rows.map(call.cx, (call.shape, k), &|row: &[T], out: &mut [i64]| {
        let ranked = best_first(row.len(), k, |_| true, &|a, b| {
            if largest { compare(row[b], row[a]) } else { compare(row[a], row[b]) }
        })?;
        out.iter_mut().zip(ranked).for_each(|(out, index)| *out = index as i64);
        Ok(())
    }))?;
    let inputs = [Some(rows.value), Some(indices.clone())];
    Ok(vec![indexing::gather_elements(&Call { inputs: &inputs, ..*call }, axis)?, indices])
}

/// The first `most` of the indices below `len` that `qualify`, in `order`.
fn best_first(
    len: usize,
    most: usize,
    qualify: impl Fn(&usize) -> bool,
    order: &dyn Fn(usize, usize) -> Ordering,
) -> Result<Vec<usize>> {
    let order = |&a: &usize, &b: &usize| order(a, b).then(a.cmp(&b));
    let mut indices = reserved(len)?;
    indices.extend((0..len).filter(qualify));
    if most < indices.len() {
        indices.select_nth_unstable_by(most, order);
        indices.truncate(most);
    }
    indices.sort_unstable_by(order);
    Ok(indices)
}

pub fn non_max_suppression(call: &Call, centered: bool) -> Result<Value> {
    let boxes = call.input(0)?.dense(call.cx)?;
    let scores = call.input(1)?.dense(call.cx)?;
    let classes = scores.shape()[1];
    let count = scores.shape()[2];
    let most = usize::try_from(call.optional(2).map_or(Ok(0), Value::first::<i64>)?).unwrap_or(0);
    let most_overlap = call.optional(3).map_or(Ok(0.0), Value::first::<f32>)?;
    let least_score = call.optional(4).map(Value::first::<f32>).transpose()?;
    let (boxes, _) = boxes.span::<f32>()?.as_chunks::<4>();

    let most_numbers = (scores.len() / count.max(1) * most.min(count)).saturating_mul(3);
    let sorting_bytes = count * size_of::<usize>() + most.min(count) * size_of::<Rectangle>();
    let _scratch = call.cx.memory.hold(most_numbers as u64 * size_of::<i64>() as u64 + sorting_bytes as u64)?;
    let mut selected = reserved(most_numbers)?;
    let mut kept: Vec<Rectangle> = reserved(most.min(count))?;
    for (row, scores) in scores.span::<f32>()?.chunks_exact(count.max(1)).enumerate() {
        let image = row / classes;
        let class = row % classes;
        let qualifies = |&index: &usize| least_score.is_none_or(|least| scores[index] > least);
        kept.clear();
        for index in best_first(count, count, qualifies, &|a, b| compare(scores[b], scores[a]))? {
            if kept.len() == most {
                break;
            }
            let candidate = Rectangle::new(boxes[image * count + index], centered);
            if !kept.iter().any(|other| other.overlap(&candidate) > most_overlap) {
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
    /// From a centre and a size, or from any two opposite corners.
    fn new([a, b, c, d]: [f32; 4], centered: bool) -> Self {
        let edges = |(p, q): (f32, f32)| if centered { (p - q / 2.0, p + q / 2.0) } else { (p.min(q), p.max(q)) };
        Self([(a, c), (b, d)].map(edges))
    }

    fn area(&self) -> f32 {
        self.0.iter().map(|(low, high)| (high - low).max(0.0)).product()
    }

    /// Intersection over union.
    fn overlap(&self, other: &Self) -> f32 {
        let shared = |axis: usize| (self.0[axis].0.max(other.0[axis].0), self.0[axis].1.min(other.0[axis].1));
        let shared = Self([0, 1].map(shared)).area();
        if shared > 0.0 { shared / (self.area() + other.area() - shared) } else { 0.0 }
    }
}
