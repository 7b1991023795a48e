//! The classification extension: an output's highest values, each as `value:index` or `value:index:label`.

use std::cmp::Ordering;
use std::fmt::Display;

use super::failure::{Result, failure, require};
use super::infer::Values;
use crate::{DType, Element, Tensor, f16};

/// A class takes many times the memory of its value.
const MOST_CLASSES: usize = 1 << 20;

/// Classes are counted over all axes, or with `has_rows` over all but the first.
pub fn classify(tensor: &Tensor, count: u64, has_rows: bool, labels: &[String]) -> Result<Values> {
    let rows = tensor.shape().first().copied().filter(|_| has_rows);
    let width: usize = tensor.shape().iter().skip(rows.iter().len()).product();
    let count = count.min(width as u64) as usize;
    require!(count * rows.unwrap_or(1) <= MOST_CLASSES, Invalid, "an output can give {MOST_CLASSES} classes at most");
    let best = match tensor.dtype() {
        DType::F32 => best::<f32>,
        DType::F16 => best::<f16>,
        DType::F64 => best::<f64>,
        DType::I64 => best::<i64>,
        DType::I32 => best::<i32>,
        DType::I8 => best::<i8>,
        DType::U8 => best::<u8>,
        other => return Err(failure!(Invalid, "an output of type {other} cannot be classified")),
    };
    Ok(Values::Texts { shape: rows.into_iter().chain([count]).collect(), texts: best(tensor, width, count, labels)? })
}

fn best<T: Element + Display>(tensor: &Tensor, width: usize, count: usize, labels: &[String]) -> Result<Vec<String>> {
    let mut texts = Vec::new();
    for row in tensor.as_slice::<T>()?.chunks(width.max(1)) {
        let is_nan = |index: usize| row[index].partial_cmp(&row[index]).is_none();
        let order = |&a: &usize, &b: &usize| -> Ordering {
            row[b].partial_cmp(&row[a]).unwrap_or_else(|| is_nan(a).cmp(&is_nan(b))).then(a.cmp(&b))
        };
        let mut indices: Vec<_> = (0..width).collect();
        indices.select_nth_unstable_by(count - 1, order);
        indices[..count].sort_unstable_by(order);
        texts.extend(indices[..count].iter().map(|&index| match labels.get(index).filter(|it| !it.is_empty()) {
            Some(label) => format!("{}:{index}:{label}", row[index]),
            None => format!("{}:{index}", row[index]),
        }));
    }
    Ok(texts)
}
