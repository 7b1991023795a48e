//! The table of single layers in `tests/fixtures/ncnn_layers.py`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use test_macros::test_needing;
use vkserve::testing::format::ncnn::layer_table;
use vkserve::{Precision, Tier};

use crate::common;
use crate::common::fixtures::Fixture;
use crate::common::operator_cases::check_cases;
use crate::common::tables::{assert_page_ends_with, entries, names};
use crate::common::target::Target;

/// Each case's folder, which is `FAMILY/NUMBER-TYPE_PARAMETERS`.
pub fn cases() -> Vec<PathBuf> {
    entries(&common::fixture("ncnn-layers")).iter().flat_map(|family| entries(family)).collect()
}

fn layer_type(case: &Path) -> &str {
    case.file_name().unwrap().to_str().unwrap().split(['-', '_']).nth(1).unwrap()
}

fn check(target: Target) {
    let cases = cases();
    // Windows over three axes have no GPU kernel.
    check_cases(target, &cases, |case| Fixture::at(case).model(), |case| layer_type(case).ends_with("3D"));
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
fn every_layer_has_a_case() {
    let cases = cases();
    let tested = BTreeSet::from_iter(cases.iter().map(|case| layer_type(case)).chain(["Input"]));
    assert_eq!(tested, names(&layer_table()));
}

#[test]
fn the_manual_has_the_current_table() {
    assert_page_ends_with("docs/ncnn.md", &layer_table());
}
