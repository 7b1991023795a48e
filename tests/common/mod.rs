//! What every test binary shares: finding outside resources, and saying so when one is missing.
#![allow(dead_code)]

pub mod hazards;
pub mod hosting;
pub mod tables;

use std::io::Write;
use std::path::PathBuf;

use vkserve::{Adapter, AdapterKind};

/// Notes that something was not tested. `tests/run` lists these, and CI fails on any.
pub fn skip(reason: &str) {
    let test = std::thread::current().name().unwrap_or("a test").to_owned();
    eprintln!("skipped: {test}: {reason}");
    if let Some(path) = std::env::var_os("VKSERVE_SKIP_LOG") {
        let mut log = std::fs::OpenOptions::new().create(true).append(true).open(path).unwrap();
        log.write_all(format!("{test}: {reason}\n").as_bytes()).unwrap();
    }
}

/// Whether this is `tests/run --full`, which adds large models and long repeats.
pub fn full() -> bool {
    std::env::var_os("VKSERVE_FULL").is_some()
}

/// The Vulkan device to test: a hardware one if there is one, else a software one.
pub fn adapter() -> Option<Adapter> {
    let usable = vkserve::adapters().unwrap_or_default().into_iter().filter(|adapter| adapter.tier.is_ok());
    let best = usable.min_by_key(|adapter| adapter.kind == AdapterKind::Software);
    if best.is_none() {
        skip("there is no Vulkan device");
    }
    best
}

/// A file of the outside test data, from `VKSERVE_DATA` or else `../shared/data`.
pub fn data(name: &str) -> Option<PathBuf> {
    let default = || PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../shared/data");
    existing(std::env::var_os("VKSERVE_DATA").map_or_else(default, PathBuf::from).join(name))
}

/// A model or a reference answer that `tests/run` generated into `VKSERVE_FIXTURES`.
pub fn fixture(name: &str) -> Option<PathBuf> {
    let Some(folder) = std::env::var_os("VKSERVE_FIXTURES") else {
        skip(&format!("the fixture {name} is made by tests/run"));
        return None;
    };
    existing(PathBuf::from(folder).join(name))
}

fn existing(path: PathBuf) -> Option<PathBuf> {
    if !path.exists() {
        skip(&format!("{} is missing", path.display()));
    }
    path.exists().then_some(path)
}

/// `‖actual - expected‖ / ‖expected‖`, and infinite if the lengths differ or any value is NaN.
pub fn relative_error(actual: &[f32], expected: &[f32]) -> f64 {
    let norm = |values: &mut dyn Iterator<Item = f64>| values.map(|value| value * value).sum::<f64>().sqrt();
    let difference = norm(&mut actual.iter().zip(expected).map(|(&a, &e)| f64::from(a) - f64::from(e)));
    let error = difference / norm(&mut expected.iter().map(|&e| f64::from(e))).max(f64::MIN_POSITIVE);
    if actual.len() != expected.len() || error.is_nan() { f64::INFINITY } else { error }
}
