//! Triton's classification extension: an output's top k values, each as `value:index` or `value:index:label`.

use std::cmp::Reverse;
use std::fmt::Display;

use super::api_error::{Result, api_error, require};
use super::request::OutputData;
use crate::collections::sort;
use crate::{DType, Element, Tensor, f16};

/// A class's text takes many times the memory of its value, so their number is bounded.
const MAX_CLASSES: usize = 1 << 20;

/// Ranks the whole tensor, or with `has_batch_axis` each row. Equal values keep their order, and NaN comes last.
pub fn top_k_classes(tensor: &Tensor, k: u64, has_batch_axis: bool, labels: &[String]) -> Result<OutputData> {
    let rows = tensor.shape().first().copied().filter(|_| has_batch_axis);
    let class_axes = &tensor.shape()[usize::from(rows.is_some())..];
    let classes: usize = class_axes.iter().product();
    let k = k.min(classes as u64) as usize;
    require!(k * rows.unwrap_or(1) <= MAX_CLASSES, Invalid, "an output can give {MAX_CLASSES} classes at most");
    let scores: &dyn ClassScores = match tensor.dtype() {
        DType::F32 => &tensor.as_slice::<f32>()?,
        DType::F16 => &tensor.as_slice::<f16>()?,
        DType::F64 => &tensor.as_slice::<f64>()?,
        DType::I64 => &tensor.as_slice::<i64>()?,
        DType::I32 => &tensor.as_slice::<i32>()?,
        DType::I8 => &tensor.as_slice::<i8>()?,
        DType::U8 => &tensor.as_slice::<u8>()?,
        other => return Err(api_error!(Invalid, "an output of type {other} cannot be classified")),
    };

    let mut texts = Vec::new();
    for row_start in (0..tensor.len()).step_by(classes.max(1)) {
        let mut ranking = scores.ranking(row_start, classes);
        ranking.select_nth_unstable(k - 1);
        sort(&mut ranking[..k]);
        for &(_, class) in &ranking[..k] {
            let score = scores.score(row_start + class);
            texts.push(match labels.get(class).filter(|label| !label.is_empty()) {
                Some(label) => format!("{score}:{class}:{label}"),
                None => format!("{score}:{class}"),
            });
        }
    }
    let shape = if let Some(rows) = rows { vec![rows, k] } else { vec![k] };
    Ok(OutputData::Texts { shape, texts })
}

/// A tensor's elements behind one type, so that selection and sorting are compiled once.
trait ClassScores {
    /// Each class of a row with its sort key. In ascending order, the best class comes first.
    fn ranking(&self, row_start: usize, classes: usize) -> Vec<(Reverse<i64>, usize)>;

    fn score(&self, index: usize) -> &dyn Display;
}

impl<T: SortKey + Display> ClassScores for &[T] {
    fn ranking(&self, row_start: usize, classes: usize) -> Vec<(Reverse<i64>, usize)> {
        let mut ranking = Vec::with_capacity(classes);
        for (class, score) in self[row_start..][..classes].iter().enumerate() {
            ranking.push((Reverse(score.sort_key()), class));
        }
        ranking
    }

    fn score(&self, index: usize) -> &dyn Display {
        &self[index]
    }
}

/// Maps an element to an integer that orders as the element does.
trait SortKey: Element {
    fn sort_key(self) -> i64;
}

macro_rules! sort_keys {
    ($key:expr; $($type:ty),+) => {$(
        impl SortKey for $type {
            fn sort_key(self) -> i64 {
                $key(self.into())
            }
        }
    )+};
}

sort_keys!(float_sort_key; f16, f32, f64);
sort_keys!(std::convert::identity; u8, i8, i32, i64);

/// The magnitude's bits grow with the magnitude. Both zeros get the key 0, and NaN the lowest key.
fn float_sort_key(value: f64) -> i64 {
    let magnitude = value.abs().to_bits() as i64;
    if value.is_nan() {
        i64::MIN
    } else if value < 0.0 {
        -magnitude
    } else {
        magnitude
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ranked(tensor: Tensor) -> Vec<String> {
        match top_k_classes(&tensor, u64::MAX, false, &[]).unwrap() {
            OutputData::Texts { texts, .. } => texts,
            OutputData::Numbers(_) => unreachable!(),
        }
    }

    #[test]
    fn ties_keep_their_order_and_nan_comes_last() {
        let floats = vec![f32::NAN, -0.0, f32::NEG_INFINITY, 0.0, -2.0, 1.5, -1.0];
        assert_eq!(ranked(Tensor::vector(floats)), ["1.5:5", "-0:1", "0:3", "-1:6", "-2:4", "-inf:2", "NaN:0"]);
    }

    #[test]
    fn large_integers_are_ranked_exactly() {
        let expected = ["9223372036854775807:1", "9223372036854775806:0"];
        assert_eq!(ranked(Tensor::vector(vec![i64::MAX - 1, i64::MAX])), expected);
    }
}
