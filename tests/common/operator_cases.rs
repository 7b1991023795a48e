//! Runs an importer's table of small models against the answers of the format's own engine.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

use vkserve::{DType, ModelSpec, Tensor};

use super::fixtures::Fixture;
use super::hosting::with_model;
use super::relative_error;
use super::target::{Target, each_output};

/// Runs every case, also after one has failed. `path_to_load` gives the path to load for a case's folder.
pub fn check_cases(
    target: Target,
    cases: &[PathBuf],
    path_to_load: fn(&Path) -> PathBuf,
    may_use_the_cpu: fn(&Path) -> bool,
) {
    let engine = target.start();
    let check = |case: &Path| {
        let requests = Fixture::at(case).cases();
        assert!(!requests.is_empty());
        let stats = with_model(&engine, ModelSpec::file(path_to_load(case)).cpu_fallback(false), |model| {
            requests.iter().for_each(|request| each_output(model, request, assert_close));
            Ok(model.stats())
        });
        let stats = stats.unwrap();
        assert_eq!(stats.tier, target.tier());
        assert!(stats.fallbacks.is_empty() || may_use_the_cpu(case), "{:?}", stats.fallbacks);
    };
    let fails = |case: &&PathBuf| {
        let expression = std::fs::read_to_string(case.join("expression.txt")).unwrap_or_default();
        eprintln!("{} {expression}", case.display());
        catch_unwind(AssertUnwindSafe(|| check(case))).is_err()
    };
    let failed: Vec<_> = cases.iter().filter(fails).collect();
    assert!(failed.is_empty(), "{} of {} cases failed: {failed:#?}", failed.len(), cases.len());
}

fn assert_close(label: &str, actual: &Tensor, expected: &Tensor) {
    if actual != expected {
        assert!(expected.dtype() == DType::F32, "{label} is {actual:?}, not {expected:?}");
        let error = relative_error(actual.as_slice().unwrap(), expected.as_slice().unwrap());
        assert!(error <= 1e-4, "{label} is off by {error:e}: {actual:?}, not {expected:?}");
    }
}
