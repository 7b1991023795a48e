//! The tables of `tests/fixtures/mnn_operators.py` and `mnn_graphs.py`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use test_macros::test_needing;
use vkserve::testing::format::mnn::operator_table;
use vkserve::{Precision, Tier};

use crate::common;
use crate::common::fixtures::Fixture;
use crate::common::operator_cases::check_cases;
use crate::common::tables::{assert_page_ends_with, entries, names};
use crate::common::target::Target;
use crate::common::twins::{assert_costs_the_same, computing, optimised};

/// The operators that have no GPU kernel, at least in some form.
const ON_THE_CPU: &[&str] =
    &["If", "NonMaxSuppressionV2", "Pooling3D", "ScatterElements", "ScatterNd", "TopKV2", "Where"];

/// Each case's folder, which is `NAME-OPERATOR`.
pub fn cases() -> Vec<PathBuf> {
    entries(&common::fixture("mnn-operators")).into_iter().filter(|case| !case.ends_with("refused")).collect()
}

fn operator(case: &Path) -> &str {
    case.file_name().unwrap().to_str().unwrap().split_once('-').unwrap().1
}

fn check(target: Target) {
    let cases = cases();
    check_cases(target, &cases, |case| Fixture::at(case).model(), |case| ON_THE_CPU.contains(&operator(case)));
}

#[test_needing(fixtures)]
fn every_case_matches_on_the_cpu() {
    check(Target::Cpu);
}

#[test_needing(fixtures, vulkan)]
fn every_case_matches_on_vulkan() {
    check(Target::Vulkan(Tier::Portable, Precision::F32));
}

#[test_needing(fixtures)]
fn operators_that_the_converter_decomposes_cost_what_they_did_in_onnx() {
    let folder = common::fixture("mnn-operators");
    let layers = ["attention-MatMul", "dense-Convolution", "groups-Convolution", "last-GatherV2"];
    for name in layers.into_iter().chain(["gate-ReLU6", "mish-UnaryOp", "odds-Reduction", "slopes-Select"]) {
        let case = folder.join(name);
        assert_costs_the_same(&case.join("model.mnn"), &case.join("twin.onnx"), &Fixture::at(&case).cases()[0]);
    }
}

#[test_needing(fixtures)]
fn arithmetic_between_the_layers_of_an_nhwc_model_joins_those_layers() {
    let path = common::fixture("mnn-operators/tensorflow-ConvertTensor/model.mnn");
    let expected = [("Conv", 2), ("MatMul", 1), ("ReduceMean", 1)].map(|(name, count)| (name.into(), count));
    assert_eq!(computing(&optimised(&path)), expected.into());
}

#[test_needing(fixtures)]
fn every_operator_has_a_case() {
    let cases = cases();
    let tested = BTreeSet::from_iter(cases.iter().map(|case| operator(case)).chain(["Input"]));
    assert_eq!(tested, names(&operator_table()));
}

#[test]
fn the_manual_has_the_current_table() {
    assert_page_ends_with("docs/mnn.md", &operator_table());
}
