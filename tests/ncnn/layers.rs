//! The table of single layers in `tests/fixtures/ncnn_layers.py`.

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

use vkserve::testing::format::ncnn::layer_table;
use vkserve::{ModelSpec, ModelStats, Precision, Tier};

use crate::common;
use crate::common::hosting::with_model;
use crate::fixture::Fixture;
use crate::target::{Target, compare};

/// Each case's folder, which is `FAMILY/NUMBER-TYPE_PARAMETERS`.
pub fn cases() -> Option<Vec<PathBuf>> {
    let list = |folder: &Path| BTreeSet::from_iter(folder.read_dir().unwrap().map(|entry| entry.unwrap().path()));
    Some(list(&common::fixture("ncnn-layers")?).iter().flat_map(|family| list(family)).collect())
}

fn layer_type(case: &Path) -> &str {
    case.file_name().unwrap().to_str().unwrap().split(['-', '_']).nth(1).unwrap()
}

fn check(target: Target) {
    let Some((cases, (engine, tier, ..))) = cases().and_then(|cases| Some((cases, target.start()?))) else { return };
    let fails = |case: &&PathBuf| {
        eprintln!("{}", case.display());
        let check = || {
            let fixture = Fixture::at(case);
            let stats = with_model(&engine, ModelSpec::file(fixture.model()).cpu_fallback(false), |model| {
                compare(model, &fixture.cases()[0], 1e-4);
                Ok(model.stats())
            });
            let ModelStats { tier: actual, fallbacks, .. } = stats.unwrap();
            assert_eq!(actual, tier);
            // Windows over three axes have no GPU kernel.
            assert!(fallbacks.is_empty() || layer_type(case).ends_with("3D"), "{fallbacks:?}");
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
fn every_layer_has_a_case() {
    let Some(cases) = cases() else { return };
    let tested = BTreeSet::from_iter(cases.iter().map(|case| layer_type(case)).chain(["Input"]));
    let table = layer_table();
    let supported = table.lines().skip(2).flat_map(|row| row.split('|').nth(2).unwrap().split(',').map(str::trim));
    assert_eq!(tested, supported.collect());
}
