//! Checks outputs under load against reference outputs, which the same request got when it ran alone.

use crate::{Precision, Tensor};

/// Returns the relative error that rounding can explain. A different batch size may use a different kernel.
pub fn tolerance(precision: Precision) -> f64 {
    if precision == Precision::F32 { 1e-4 } else { 1e-2 }
}

/// Returns the largest relative L2 error of any output. The error is infinite if the outputs differ in number, type or
/// shape, or in which elements are not finite.
pub fn deviation(actual: &[Tensor], expected: &[Tensor]) -> f64 {
    if actual.len() != expected.len() {
        return f64::INFINITY;
    }
    let mut largest = 0.0_f64;
    for (index, actual) in actual.iter().enumerate() {
        largest = largest.max(relative_error(actual, &expected[index]));
    }
    largest
}

fn relative_error(actual: &Tensor, expected: &Tensor) -> f64 {
    if actual == expected {
        return 0.0;
    }
    if actual.dtype() != expected.dtype() || actual.shape() != expected.shape() {
        return f64::INFINITY;
    }
    let mut squared_error = 0.0;
    let mut squared_norm = 0.0;
    for (actual, expected) in actual.iter_f64().zip(expected.iter_f64()) {
        if actual.is_finite() && expected.is_finite() {
            squared_error += (actual - expected) * (actual - expected);
            squared_norm += expected * expected;
        } else if actual != expected && !(actual.is_nan() && expected.is_nan()) {
            return f64::INFINITY;
        }
    }
    (squared_error / squared_norm.max(f64::MIN_POSITIVE)).sqrt()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_difference_but_rounding_shows() {
        let floats = |values: &[f32]| Tensor::vector(values.to_vec());
        let expected = [floats(&[3.0, 4.0, f32::NAN, f32::NEG_INFINITY])];
        let of = |values: &[f32]| deviation(&[floats(values)], &expected);
        assert_eq!(of(&[3.0, 4.0, -f32::NAN, f32::NEG_INFINITY]), 0.0);
        assert!((of(&[3.5, 4.0, f32::NAN, f32::NEG_INFINITY]) - 0.1).abs() < 1e-9);
        for wrong in [&[f32::NAN, 4.0, f32::NAN, f32::NEG_INFINITY][..], &[3.0, 4.0, f32::NAN, f32::INFINITY], &[3.0]] {
            assert_eq!(of(wrong), f64::INFINITY, "{wrong:?}");
        }
        assert_eq!(deviation(&[], &expected), f64::INFINITY);
        assert_eq!(deviation(&[Tensor::vector(vec![0_i32])], &[floats(&[0.0])]), f64::INFINITY);
        assert!(deviation(&[floats(&[1e-3])], &[floats(&[0.0])]) > 1.0);
    }
}
