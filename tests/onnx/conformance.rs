//! ONNX's own operator cases, and ONNX Runtime's answers for what those leave out.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;
use std::sync::Mutex;

use test_macros::test_needing;
use vkserve::Engine;

use crate::build::{cpu, gpu};
use crate::cases::{Case, InputForm, Outcome, cases_in};
use crate::common;

/// The cases that must be refused. A case that starts to pass must be removed from the list.
const UNSUPPORTED: &str = include_str!("unsupported.txt");
const CASES: usize = 1765;

pub fn suite() -> Vec<Case> {
    static UNPACKING: Mutex<()> = Mutex::new(());
    let archive = common::data("onnx-1.22.0-node-cases.tar.xz");
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("onnx-1.22.0-node-cases");
    let _alone = UNPACKING.lock().unwrap();
    if !folder.exists() {
        let scratch = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        assert!(Command::new("tar").arg("-xJf").arg(archive).arg("-C").arg(scratch.path()).status().unwrap().success());
        // Another process may have been faster.
        assert!(std::fs::rename(scratch.path().join("node"), &folder).is_ok() || folder.exists());
    }
    let cases = cases_in(&folder);
    assert_eq!(cases.len(), CASES);
    cases
}

fn unsupported() -> BTreeSet<&'static str> {
    UNSUPPORTED.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).collect()
}

/// Runs `cases`. `may_refuse` picks the cases that may be refused. With `must_refuse`, those must be refused.
fn check(engine: &Engine, cases: &[Case], form: InputForm, may_refuse: impl Fn(&str) -> bool, must_refuse: bool) {
    let mut passed = 0;
    let mut faults = Vec::new();
    for case in cases {
        let name = &case.name;
        match case.run(engine, form) {
            Outcome::Right if must_refuse && may_refuse(name) => faults.push(format!("{name}: passes, yet is listed")),
            Outcome::Right => passed += 1,
            Outcome::Refused(_) if may_refuse(name) => {}
            Outcome::Refused(error) => faults.push(format!("{name}: refused: {error}")),
            Outcome::Wrong(fault) => faults.push(format!("{name}: {fault}")),
        }
    }
    eprintln!("{form:?}: {passed} of {} cases pass", cases.len());
    assert!(faults.is_empty(), "{} cases fail:\n{}", faults.len(), faults.join("\n"));
    assert!(passed * 3 > cases.len() * 2, "only {passed} of {} cases ran", cases.len());
}

fn check_suite(engine: &Engine) {
    let cases = suite();
    let unsupported = unsupported();
    let stale: Vec<_> = unsupported.iter().filter(|&&name| cases.iter().all(|case| case.name != name)).collect();
    assert!(stale.is_empty(), "there are no such cases: {stale:?}");
    assert!(CASES - unsupported.len() >= 1200);
    check(engine, &cases, InputForm::AsWritten, |name| unsupported.contains(name), true);
}

fn supported_cases() -> Vec<Case> {
    let unsupported = unsupported();
    suite().into_iter().filter(|case| !unsupported.contains(case.name.as_str())).collect()
}

#[test_needing(data)]
fn every_case_passes_or_is_listed_and_refused_on_the_cpu() {
    check_suite(cpu());
}

#[test_needing(data, vulkan)]
fn every_case_passes_or_is_listed_and_refused_on_vulkan() {
    let engine = gpu();
    check_suite(&engine);
}

#[test_needing(data)]
fn cases_pass_with_their_parameters_as_weights() {
    let cases = supported_cases();
    check(cpu(), &cases, InputForm::Weights, |_| false, false);
}

#[test_needing(data)]
fn cases_with_no_declared_sizes_are_never_wrong() {
    let cases = supported_cases();
    check(cpu(), &cases, InputForm::Dynamic, |_| true, false);
}

#[test_needing(fixtures)]
fn fused_quantised_and_old_operators_match_onnx_runtime() {
    let folder = common::fixture("onnx-cases");
    check(cpu(), &cases_in(&folder), InputForm::AsWritten, |_| false, false);
}

fn decoder_and_loop_cases() -> Vec<Case> {
    let mut cases = cases_in(&common::fixture("onnx-cases"));
    cases.retain(|case| case.name.starts_with("decoder_") || case.name.starts_with("loop_"));
    cases
}

#[test_needing(fixtures)]
fn decoders_and_loops_match_onnx_runtime_with_their_parameters_as_weights() {
    check(cpu(), &decoder_and_loop_cases(), InputForm::Weights, |_| false, false);
}

#[test_needing(fixtures, vulkan)]
fn decoders_and_loops_match_onnx_runtime_on_vulkan() {
    check(&gpu(), &decoder_and_loop_cases(), InputForm::AsWritten, |_| false, false);
}
