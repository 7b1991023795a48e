//! The small programs of `tests/fixtures/paddle_operators.txt`, as Paddle 3 and as Paddle 2 save them.

use std::collections::BTreeSet;
use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;

use vkserve::testing::format::paddle::operator_names;
use vkserve::{DType, ModelSpec, Precision, Tensor, Tier};

use crate::common::{self, hosting::with_model};
use crate::fixture::Fixture;
use crate::target::{Target, each_output};

/// Each case's folder.
pub fn cases(format: &str) -> Option<BTreeSet<PathBuf>> {
    let folder = common::fixture(&format!("paddle-{format}-cases"))?;
    Some(folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect())
}

fn judge(label: &str, actual: &Tensor, expected: &Tensor) {
    if actual != expected {
        assert!(actual.dtype() == DType::F32, "{label} is {actual:?}, not {expected:?}");
        let error = common::relative_error(actual.as_slice().unwrap(), expected.as_slice().unwrap());
        assert!(error <= 1e-4, "{label} is off by {error:e}: {actual:?}, not {expected:?}");
    }
}

fn check(format: &str, target: Target) {
    let Some((cases, (engine, tier, ..))) = cases(format).and_then(|it| Some((it, target.start()?))) else { return };
    let fails = |case: &&PathBuf| {
        let check = || {
            let fixture = Fixture::at(case);
            let stats = with_model(&engine, ModelSpec::file(case).cpu_fallback(false), |model| {
                each_output(model, &fixture.cases()[0], judge);
                Ok(model.stats())
            });
            let stats = stats.unwrap();
            assert_eq!(stats.tier, tier);
            assert!(stats.fallbacks.is_empty() || case.to_str().unwrap().ends_with("-host"), "{:?}", stats.fallbacks);
        };
        let failed = catch_unwind(AssertUnwindSafe(check)).is_err();
        if failed {
            eprintln!("in {}: {}", case.display(), fs::read_to_string(case.join("expression.txt")).unwrap());
        }
        failed
    };
    let failed = cases.iter().filter(fails).count();
    assert!(failed == 0, "{failed} of {} cases failed", cases.len());
}

#[test]
fn every_json_case_matches_on_the_cpu() {
    check("json", Target::Cpu);
}

#[test]
fn every_pdmodel_case_matches_on_the_cpu() {
    check("pdmodel", Target::Cpu);
}

#[test]
fn every_json_case_matches_on_vulkan() {
    check("json", Target::Vulkan(Tier::Portable, Precision::F32));
}

#[test]
fn every_pdmodel_case_matches_on_vulkan() {
    check("pdmodel", Target::Vulkan(Tier::Portable, Precision::F32));
}

/// A name is found by the way that its format writes it.
#[test]
fn every_lowering_has_a_case() {
    let programs = |format| {
        let bytes = cases(format)?.into_iter().flat_map(|case| fs::read(Fixture::at(&case).model()).unwrap());
        Some(String::from_utf8_lossy(&Vec::from_iter(bytes)).into_owned())
    };
    let (Some(json), Some(pdmodel)) = (programs("json"), programs("pdmodel")) else { return };
    let in_json = |name: &&str| {
        let name = name.strip_prefix("builtin.").map_or(format!("1.{name}"), |name| format!("0.{name}"));
        json.contains(&format!("\"{name}\"")) || json.contains(&format!("\"{name}_\""))
    };
    let in_pdmodel = |name: &&str| pdmodel.contains(&format!("\x1a{}{name}", name.len() as u8 as char));
    let has_no_case = |[new, old]: &[Vec<&str>; 2]| !new.iter().any(in_json) && !old.iter().any(in_pdmodel);
    // Paddle's Python never writes this one, so `good_files` has it.
    assert_eq!(Vec::from_iter(operator_names().filter(has_no_case)), [[vec!["builtin.slice"], vec![]]]);
}
