//! Compares an output with the reference's, within a tolerance.

use vkserve::Tensor;

use crate::reference::{Array, Number};

/// Integers, NaN and infinities must match exactly. The other floats must be within `tolerance` in relative L2 error,
/// and each within twice that of its own size plus the typical one, so that a single wrong element cannot hide.
pub fn compare(actual: &Tensor, expected: &Array, tolerance: f64) -> Result<(), String> {
    if (actual.dtype(), actual.shape()) != (expected.dtype, &expected.shape[..]) {
        return Err(format!("is {}{:?}, not {}{:?}", actual.dtype(), actual.shape(), expected.dtype, expected.shape));
    }
    let actual = Array::from_tensor(actual);
    let pairs = || actual.values.iter().copied().zip(expected.values.iter().copied());
    let finite: Vec<_> = pairs().map(|(a, e)| (a.float(), e.float())).filter(|(_, e)| e.is_finite()).collect();
    let norm = finite.iter().map(|(_, e)| e * e).sum::<f64>().sqrt();
    // Capped, so that a few huge elements do not excuse the small ones.
    let typical = (norm / (finite.len().max(1) as f64).sqrt()).min(1.0);

    let is_right = |pair: &(Number, Number)| match *pair {
        (Number::Float(a), Number::Float(e)) if e.is_nan() => a.is_nan(),
        (Number::Float(a), Number::Float(e)) if e.is_finite() => (a - e).abs() <= 2.0 * tolerance * (e.abs() + typical),
        (a, e) => a == e,
    };
    let wrong: Vec<_> = pairs().enumerate().filter(|(_, pair)| !is_right(pair)).collect();
    if let Some(&(position, (a, e))) = wrong.first() {
        let index = expected.index_of(position);
        let count = wrong.len();
        let len = expected.values.len();
        return Err(format!("has {count} of {len} elements wrong, first at {index:?}: {a:?}, not {e:?}"));
    }
    let distance = finite.iter().map(|(a, e)| (a - e) * (a - e)).sum::<f64>().sqrt();
    if distance > tolerance * norm {
        return Err(format!("has a relative error of {:.2e}", distance / norm));
    }
    Ok(())
}

#[test]
fn one_wrong_element_or_a_small_drift_in_all_is_noticed() {
    let ones = |change: &dyn Fn(usize) -> f32| Tensor::vector((0..10_000).map(|at| 1.0 + change(at)).collect());
    let passes = |actual: Tensor| compare(&actual, &Array::from_tensor(&ones(&|_| 0.0)), 1e-2).is_ok();
    assert!(passes(ones(&|_| 0.009)));
    assert!(!passes(ones(&|_| 0.011)));
    for wrong in [0.05, f32::NAN, f32::INFINITY] {
        assert!(!passes(ones(&|at| if at == 9_999 { wrong } else { 0.0 })));
    }
}

#[test]
fn integers_and_special_values_must_match_exactly() {
    let passes = |actual, expected| compare(&actual, &Array::from_tensor(&expected), 1e-2).is_ok();
    assert!(!passes(Tensor::scalar(i64::MAX), Tensor::scalar(i64::MAX - 1)));
    assert!(!passes(Tensor::scalar(0.0_f32), Tensor::scalar(f32::NAN)));
    assert!(!passes(Tensor::scalar(f32::MAX), Tensor::scalar(f32::INFINITY)));
    assert!(!passes(Tensor::scalar(1), Tensor::vector(vec![1])));
}
