//! The tables of `tests/fixtures/mnn_operators.py` and `mnn_graphs.py`.

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

use vkserve::testing::format::mnn::operator_table;
use vkserve::{DType, ModelSpec, Precision, Tensor, Tier};

use crate::common::hosting::with_model;
use crate::common::{self, relative_error};
use crate::fixture::Fixture;
use crate::target::{Target, each_output};
use crate::twins::{assert_costs_the_same, computing, optimised};

/// These have no GPU kernel, or none in some form.
const ON_THE_CPU: &[&str] =
    &["If", "NonMaxSuppressionV2", "Pooling3D", "ScatterElements", "ScatterNd", "TopKV2", "Where"];

/// Each case's folder, which is `NAME-OPERATOR`.
pub fn cases() -> Option<Vec<PathBuf>> {
    let folders = common::fixture("mnn-operators")?.read_dir().unwrap().map(|entry| entry.unwrap().path());
    Some(BTreeSet::from_iter(folders.filter(|folder| !folder.ends_with("refused"))).into_iter().collect())
}

fn operator(case: &Path) -> &str {
    case.file_name().unwrap().to_str().unwrap().split_once('-').unwrap().1
}

fn judge(label: &str, actual: &Tensor, expected: &Tensor) {
    if expected.dtype() != DType::F32 {
        return assert_eq!(actual, expected, "{label}");
    }
    let error = relative_error(actual.as_slice().unwrap(), expected.as_slice().unwrap());
    assert!(error <= 1e-4, "{label} is off by {error:e}");
}

fn check(target: Target) {
    let Some((cases, (engine, tier, ..))) = cases().and_then(|cases| Some((cases, target.start()?))) else { return };
    let fails = |case: &&PathBuf| {
        eprintln!("{}", case.display());
        let check = || {
            let fixture = Fixture::at(case);
            let stats = with_model(&engine, ModelSpec::file(fixture.model()).cpu_fallback(false), |model| {
                assert!(!fixture.cases().is_empty());
                fixture.cases().iter().for_each(|case| each_output(model, case, judge));
                Ok(model.stats())
            });
            let stats = stats.unwrap();
            assert_eq!(stats.tier, tier);
            assert!(stats.fallbacks.is_empty() || ON_THE_CPU.contains(&operator(case)), "{:?}", stats.fallbacks);
        };
        catch_unwind(AssertUnwindSafe(check)).is_err()
    };
    let failed: Vec<_> = cases.iter().filter(fails).collect();
    assert!(failed.is_empty(), "{} of {} cases failed: {failed:#?}", failed.len(), cases.len());
}

#[test]
fn every_case_matches_on_the_cpu() {
    check(Target::Cpu);
}

#[test]
fn every_case_matches_on_vulkan() {
    check(Target::Vulkan(Tier::Portable, Precision::F32));
}

#[test]
fn what_the_converter_spells_out_costs_what_it_did_in_onnx() {
    let Some(folder) = common::fixture("mnn-operators") else { return };
    let layers = ["attention-MatMul", "dense-Convolution", "groups-Convolution", "last-GatherV2"];
    for name in layers.into_iter().chain(["gate-ReLU6", "mish-UnaryOp", "odds-Reduction", "slopes-Select"]) {
        let case = folder.join(name);
        assert_costs_the_same(&case.join("model.mnn"), &case.join("twin.onnx"), &Fixture::at(&case).cases()[0]);
    }
}

#[test]
fn arithmetic_between_the_layers_of_an_nhwc_model_joins_those_layers() {
    let Some(path) = common::fixture("mnn-operators/tensorflow-ConvertTensor/model.mnn") else { return };
    let expected = [("Conv", 2), ("MatMul", 1), ("ReduceMean", 1)].map(|(name, count)| (name.into(), count));
    assert_eq!(computing(&optimised(&path)), expected.into());
}

#[test]
fn every_operator_has_a_case() {
    let Some(cases) = cases() else { return };
    let tested = BTreeSet::from_iter(cases.iter().map(|case| operator(case)).chain(["Input"]));
    let table = operator_table();
    let supported = table.lines().skip(2).flat_map(|row| row.split('|').nth(2).unwrap().split(',').map(str::trim));
    assert_eq!(tested, supported.collect());
}

#[test]
fn the_manual_has_the_current_table() {
    let (table, manual) = (operator_table(), include_str!("../../docs/mnn.md"));
    assert!(manual.ends_with(&format!("\n\n{table}")), "end docs/mnn.md with this table:\n\n{table}");
}
