//! Resizing a whole picture, and then cropping it.

use vkserve::{DType, ResizeFilter};

use super::array::with;
use super::{Array, Inputs, Number};

/// 1 in the fixed point that weights have for bytes.
const ONE: f64 = (1 << 22) as f64;

pub fn resize(inputs: &Inputs, filter: ResizeFilter) -> Array {
    let x = &inputs[0];
    let [sizes, starts, counts] = [1, 2, 3].map(|index| inputs[index].integers());
    let lost = |axis: usize| x.shape[axis] as i64 - sizes[axis - 1];
    let axes = if lost(1) > 0 && lost(1) > 2 * lost(2) { [1, 2] } else { [2, 1] };
    let resized = axes.into_iter().fold(x.clone(), |x, axis| resize_axis(&x, axis, sizes[axis - 1] as usize, filter));
    let shape = [x.shape[0], counts[0] as usize, counts[1] as usize, x.shape[3]];
    Array::from_fn(x.dtype, &shape, |at| {
        resized.at(&[at[0], at[1] + starts[0] as usize, at[2] + starts[1] as usize, at[3]])
    })
}

fn resize_axis(x: &Array, axis: usize, size: usize, filter: ResizeFilter) -> Array {
    let step = x.shape[axis] as f64 / size as f64;
    let stretch = if filter == ResizeFilter::OpenCvBilinear { 1.0 } else { step.max(1.0) };
    Array::from_fn(x.dtype, &with(&x.shape, axis, size), |at| {
        let distance = |source: usize| (source as f64 + 0.5 - (at[axis] as f64 + 0.5) * step).abs() / stretch;
        let weights: Vec<_> = (0..x.shape[axis]).map(|source| weight(filter, distance(source))).collect();
        let total: f64 = weights.iter().sum();
        let terms = weights.iter().enumerate().map(|(source, w)| (w / total, x.at(&with(at, axis, source)).float()));
        if x.dtype == DType::U8 {
            let sum: f64 = terms.map(|(weight, pixel)| (weight * ONE).round() * pixel).sum();
            Number::Integer((sum / ONE).round().clamp(0.0, 255.0) as i64)
        } else {
            Number::Float(terms.map(|(weight, pixel)| weight * pixel).sum())
        }
    })
}

fn weight(filter: ResizeFilter, distance: f64) -> f64 {
    match (filter, distance) {
        (ResizeFilter::PillowBicubic, ..1.0) => 1.5 * distance.powi(3) - 2.5 * distance.powi(2) + 1.0,
        (ResizeFilter::PillowBicubic, ..2.0) => -0.5 * distance.powi(3) + 2.5 * distance.powi(2) - 4.0 * distance + 2.0,
        _ => (1.0 - distance).max(0.0),
    }
}
