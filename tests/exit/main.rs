//! Tests of whole processes: exit handlers, Ctrl-C, fork, idle wake-ups and leaks. `table.rs` lists the tests.
//!
//! Each test starts a child under a time limit: this binary again, or an application in C or Python.
//! `VKSERVE_EXIT_RUNS` sets the number of exits in a test, and `VKSERVE_EXIT_JOBS` how many run at a time.
#![allow(unsafe_code)]

#[path = "../common/mod.rs"]
mod common;
#[path = "../macros/resources.rs"]
mod resources;
#[path = "../engine/rig.rs"]
mod rig;

mod applications;
mod child;
mod first_start;
mod fork;
mod handover;
mod idle;
mod leaks;
mod no_vulkan;
mod pipeline_cache;
mod repeat;
mod rust_exits;
mod scenarios;
mod slow_exits;
mod table;
mod workload;

use libtest_mimic::{Arguments, Completion, Trial};

use crate::child::Backend;
use crate::table::Test;

fn main() {
    if let Some((scenario, backend)) = child::scenario() {
        return scenarios::run(&scenario, &backend);
    }
    let arguments = Arguments::from_args();
    let mut trials = Vec::new();
    for test in table::TESTS {
        trials.extend(test.backends.iter().map(|backend| trial(test, backend, &arguments)));
    }
    libtest_mimic::run(&arguments, trials).exit();
}

fn trial(test: &'static Test, backend: &'static str, arguments: &Arguments) -> Trial {
    let name = format!("{backend}::{}", test.name);
    let mut needs = test.needs.to_vec();
    if backend == "vulkan" {
        needs.push("vulkan");
    }
    let reason = resources::reason_to_ignore(&needs);
    let is_ignored = reason.is_some();
    let ignored_tests_run = arguments.ignored || arguments.include_ignored;
    match reason {
        // The runner shows a reason only for a test that gives it at run time.
        Some(reason) if !ignored_tests_run => Trial::ignorable_test(name, || Ok(Completion::ignored_with(reason))),
        _ => {
            let run = move || {
                (test.run)(&Backend::find(backend));
                Ok(())
            };
            Trial::test(name, run).with_ignored_flag(is_ignored)
        }
    }
}
