//! Helpers that every test binary shares.
#![allow(dead_code)]

pub mod checkpoints;
pub mod fixtures;
pub mod hazards;
pub mod hosting;
pub mod ncnn_models;
pub mod operator_cases;
#[cfg(target_os = "linux")]
pub mod peak_memory;
pub mod programs;
mod resources;
pub mod tables;
pub mod target;
pub mod twins;

#[allow(unused_imports)]
pub use resources::{TestDevice, adapter, data, fixture};

/// Which cases a test runs, where all of them would take too long for every run. Each sample has a sibling test that
/// runs all cases.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Coverage {
    Sample,
    All,
}

/// `‖actual - expected‖ / ‖expected‖`, and infinite if the lengths differ or any value is NaN.
pub fn relative_error(actual: &[f32], expected: &[f32]) -> f64 {
    let norm = |values: &mut dyn Iterator<Item = f64>| values.map(|value| value * value).sum::<f64>().sqrt();
    let difference = norm(&mut actual.iter().zip(expected).map(|(&a, &e)| f64::from(a) - f64::from(e)));
    let error = difference / norm(&mut expected.iter().map(|&e| f64::from(e))).max(f64::MIN_POSITIVE);
    if actual.len() != expected.len() || error.is_nan() { f64::INFINITY } else { error }
}
