//! The table of single layers in `tests/fixtures/ncnn_layers.py`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use vkserve::testing::format::ncnn::layer_table;
use vkserve::{Precision, Tier};

use crate::common;
use crate::common::tables::{assert_page_ends_with, entries, names};
use crate::fixture::Fixture;
use crate::runner::check_cases;
use crate::target::Target;

/// Each case's folder, which is `FAMILY/NUMBER-TYPE_PARAMETERS`.
pub fn cases() -> Option<Vec<PathBuf>> {
    Some(entries(&common::fixture("ncnn-layers")?).iter().flat_map(|family| entries(family)).collect())
}

fn layer_type(case: &Path) -> &str {
    case.file_name().unwrap().to_str().unwrap().split(['-', '_']).nth(1).unwrap()
}

fn check(target: Target) {
    let Some(cases) = cases() else { return };
    // Windows over three axes have no GPU kernel.
    check_cases(target, &cases, |case| Fixture::at(case).model(), |case| layer_type(case).ends_with("3D"));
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
fn every_layer_has_a_case() {
    let Some(cases) = cases() else { return };
    let tested = BTreeSet::from_iter(cases.iter().map(|case| layer_type(case)).chain(["Input"]));
    assert_eq!(tested, names(&layer_table()));
}

#[test]
fn the_manual_has_the_current_table() {
    assert_page_ends_with("docs/ncnn.md", &layer_table());
}
