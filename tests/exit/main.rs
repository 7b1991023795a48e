//! Whole processes: how they exit, fork, idle and age. Each test runs this binary again, or a host in C or Python, as a
//! child under a time limit.
//!
//! It needs no cargo, and with prebuilt hosts no compiler. `VKSERVE_EXIT_RUNS` sets how many exits each host makes and
//! `VKSERVE_EXIT_JOBS` how many run at a time.
#![allow(unsafe_code)]

#[path = "../common/mod.rs"]
mod common;
#[path = "../macros/resources.rs"]
mod resources;
#[path = "../engine/rig.rs"]
mod rig;

mod child;
mod exits;
mod first_start;
mod fork_exit;
mod growth;
mod hosts;
mod life;
mod series;
mod yolo;

use libtest_mimic::{Arguments, Completion, Trial};

use crate::child::Backend;
use crate::life::Test;

fn main() {
    if let Some((role, backend)) = child::role() {
        return life::play(&role, &backend);
    }
    let arguments = Arguments::from_args();
    let mut trials = Vec::new();
    for test in life::TESTS {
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
