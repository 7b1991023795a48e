//! Leak checks: runs C programs under valgrind, and looks at what remains after their engines have shut down.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use test_macros::{test_needing, test_on};

use crate::common::TestDevice;
use crate::common::programs::{expect_within, link, source};

/// A software driver under valgrind takes seconds for each cycle.
const TIME_LIMIT: Duration = Duration::from_secs(3600);

/// The blocks that one stack allocated and that the suppressions do not hide.
struct LeakRecord {
    bytes: usize,
    /// Valgrind's description and the stack trace.
    record: String,
}

fn leaks_of(program: &Path, device: &str, cache: &Path, arguments: &[&str]) -> Vec<LeakRecord> {
    let mut valgrind = Command::new("valgrind");
    valgrind.args(["--leak-check=full", "--show-leak-kinds=all", "--num-callers=40", "--keep-debuginfo=yes"]);
    // Any access to freed or foreign memory fails the run, and so does any block that is no longer reachable.
    valgrind.args(["--errors-for-leak-kinds=definite,indirect", "--error-exitcode=87", "--undef-value-errors=no"]);
    valgrind.arg(format!("--suppressions={}", source("deploy/valgrind.supp").display()));
    valgrind.env_remove("VKSERVE_VALIDATE").arg(program).arg(device).arg(cache).args(arguments);
    let printed = expect_within(TIME_LIMIT, &mut valgrind, 0).unwrap_or_else(|fault| panic!("{fault}"));

    let lines: Vec<_> = printed.lines().filter_map(|line| Some(line.split_once("== ")?.1)).collect();
    let totals = lines.iter().skip_while(|line| !line.starts_with("LEAK SUMMARY")).skip(1).take(5);
    println!("{device} {arguments:?}: {}", totals.map(|line| line.trim()).collect::<Vec<_>>().join("; "));
    let leaks = |record: &[&str]| {
        let head = record.iter().find(|line| line.contains("in loss record"))?;
        Some(LeakRecord { bytes: head.split(' ').next()?.replace(',', "").parse().unwrap(), record: record.join("\n") })
    };
    lines.split(|line| line.is_empty()).filter_map(leaks).collect()
}

/// The bytes that remain. `parking_lot`'s table is left out, because its size depends on thread timing.
fn total(leaks: &[LeakRecord]) -> usize {
    leaks.iter().filter(|leaks| !leaks.record.contains("parking_lot::HashTable")).map(|leaks| leaks.bytes).sum()
}

fn records(leaks: &[LeakRecord]) -> String {
    leaks.iter().map(|leaks| &*leaks.record).collect::<Vec<_>>().join("\n\n")
}

#[test_needing(valgrind)]
fn nothing_of_ours_is_lost_or_grows_and_the_suppressions_hide_no_leak_of_ours() {
    check_cycles(TestDevice::Cpu, "2", "20");
}

/// Valgrind needs minutes for a driver's compiler.
#[test_on(cpu, vulkan; valgrind, full)]
fn nothing_of_ours_is_lost_or_grows_over_a_hundred_cycles(device: TestDevice) {
    check_cycles(device, "10", "100");
}

fn check_cycles(device: TestDevice, few_cycles: &str, many_cycles: &str) {
    let program = link("tests/capi/cycles.c");
    let device = device.choice().to_string();
    let cache = tempfile::tempdir().unwrap();
    let run = |arguments: &[&str]| leaks_of(&program.path, &device, cache.path(), arguments);
    let few = run(&[few_cycles]);
    let many = run(&[many_cycles]);
    let leaky = run(&["1", "leak"]);
    assert!(device == "cpu" || cache.path().read_dir().unwrap().count() == 1, "the pipeline cache is in use");

    assert_eq!(total(&few), total(&many), "{}", records(&many));
    let has_a_request = |leaks: &[LeakRecord]| records(leaks).contains(": tagged ");
    assert!(!has_a_request(&many) && has_a_request(&leaky) && total(&leaky) > total(&many), "{}", records(&leaky));
}

#[cfg(all(feature = "mnn", feature = "paddle"))]
mod four_formats {
    use super::*;
    use crate::common::programs::succeed;

    #[test_on(cpu, vulkan; fixtures, paddle_fixtures, data)]
    fn answer_together_on_many_threads(device: TestDevice) {
        let program = link("tests/capi/together.c");
        let cache = tempfile::tempdir().unwrap();
        succeed(Command::new(&program.path).arg(device.choice().to_string()).arg(cache.path()).args(arguments()));
    }

    #[test_needing(fixtures, paddle_fixtures, data, valgrind)]
    fn leave_nothing_on_the_cpu() {
        check_under_valgrind(TestDevice::Cpu);
    }

    #[test_needing(fixtures, paddle_fixtures, data, valgrind, vulkan, full)]
    fn leave_nothing_on_vulkan() {
        check_under_valgrind(TestDevice::Vulkan);
    }

    fn check_under_valgrind(device: TestDevice) {
        /// The importers' tables of operators stay, and a little for each core. The smallest model is twice as large.
        const MOST_LEFT: usize = 250_000;
        let program = link("tests/capi/together.c");
        let device = device.choice().to_string();
        let cache = tempfile::tempdir().unwrap();
        let arguments = arguments();
        let arguments = Vec::from_iter(arguments.iter().map(String::as_str));
        // This run fills the pipeline cache, because valgrind needs minutes for a driver's compiler.
        succeed(Command::new(&program.path).arg(&device).arg(cache.path()).args(&arguments));
        let leaks = leaks_of(&program.path, &device, cache.path(), &arguments);
        assert!(total(&leaks) <= MOST_LEFT, "{}", records(&leaks));
    }

    /// The arguments of `together.c` after its device and its cache. The answers are those of ONNX Runtime and Paddle Inference.
    fn arguments() -> Vec<String> {
        let faces =
            ["onnx", "param", "mnn"].map(|format| crate::common::data(&format!("models/ultraface_rfb320.{format}")));
        let others = [
            "ultraface/batch1/inputs/input.npy",
            "ultraface/batch1/outputs/scores.npy",
            "paddle-ocr-classifier/model.pdmodel",
            "paddle-ocr-classifier/unsure/inputs/x.npy",
            "paddle-ocr-classifier/unsure/outputs/softmax_0.tmp_0.npy",
        ];
        faces.into_iter().chain(others.map(crate::common::fixture)).map(|path| path.to_str().unwrap().into()).collect()
    }
}
