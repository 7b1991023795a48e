//! The small programs of `tests/fixtures/paddle_operators.txt`, as Paddle 3 and as Paddle 2 save them.

use std::fs;
use std::path::{Path, PathBuf};

use test_macros::test_needing;
use vkserve::testing::format::paddle::{operator_names, operator_table};
use vkserve::{Precision, Tier};

use crate::common;
use crate::common::fixtures::Fixture;
use crate::common::operator_cases::check_cases;
use crate::common::tables::{assert_page_ends_with, entries};
use crate::common::target::Target;

/// Each case's folder.
pub fn cases(format: &str) -> Vec<PathBuf> {
    entries(&common::fixture(&format!("paddle-{format}-cases")))
}

fn check(format: &str, target: Target) {
    let cases = cases(format);
    check_cases(target, &cases, Path::to_owned, |case| case.to_str().unwrap().ends_with("-host"));
}

#[test_needing(paddle_fixtures)]
fn every_json_case_matches_on_the_cpu() {
    check("json", Target::Cpu);
}

#[test_needing(paddle_fixtures)]
fn every_pdmodel_case_matches_on_the_cpu() {
    check("pdmodel", Target::Cpu);
}

#[test_needing(paddle_fixtures, vulkan)]
fn every_json_case_matches_on_vulkan() {
    check("json", Target::Vulkan(Tier::Portable, Precision::F32));
}

#[test_needing(paddle_fixtures, vulkan)]
fn every_pdmodel_case_matches_on_vulkan() {
    check("pdmodel", Target::Vulkan(Tier::Portable, Precision::F32));
}

/// Searches the cases for each operator's name, as each format writes it.
#[test_needing(paddle_fixtures)]
fn every_lowering_has_a_case() {
    let programs = |format| {
        let bytes = cases(format).into_iter().flat_map(|case| fs::read(Fixture::at(&case).model()).unwrap());
        String::from_utf8_lossy(&Vec::from_iter(bytes)).into_owned()
    };
    let json = programs("json");
    let pdmodel = programs("pdmodel");
    let in_json = |name: &&str| {
        let name = name.strip_prefix("builtin.").map_or(format!("1.{name}"), |name| format!("0.{name}"));
        json.contains(&format!("\"{name}\"")) || json.contains(&format!("\"{name}_\""))
    };
    let in_pdmodel = |name: &&str| pdmodel.contains(&format!("\x1a{}{name}", name.len() as u8 as char));
    let has_no_case = |[new, old]: &[Vec<&str>; 2]| !new.iter().any(in_json) && !old.iter().any(in_pdmodel);
    // Paddle's Python API never writes this operator, so `good_files` tests it.
    assert_eq!(Vec::from_iter(operator_names().filter(has_no_case)), [[vec!["builtin.slice"], vec![]]]);
}

#[test]
fn the_manual_has_the_current_table() {
    assert_page_ends_with("docs/paddle.md", &operator_table());
}
