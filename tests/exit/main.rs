//! Whole processes: how they exit, fork, idle and age. Each test runs this binary again, or a host in C or Python, as a
//! child under a time limit.
//!
//! It needs no cargo, and with prebuilt hosts no compiler. `VKSERVE_EXIT_RUNS` sets how many exits each host makes and
//! `VKSERVE_EXIT_JOBS` how many run at a time.
#![allow(unsafe_code)]

#[path = "../common/mod.rs"]
mod common;
#[path = "../engine/rig.rs"]
mod rig;

mod child;
mod exits;
mod first_start;
mod fork_exit;
mod growth;
mod hosts;
mod life;
mod programs;
mod series;
mod yolo;

use libtest_mimic::{Arguments, Trial};

use crate::child::Backend;

fn main() {
    if let Some((role, backend)) = child::role() {
        return life::play(&role, &backend);
    }
    let mut trials = Vec::new();
    let mut add = |name: String, test: Box<dyn FnOnce() + Send>| {
        trials.push(Trial::test(name.clone(), || {
            // `common::skip` names a test by its thread.
            std::thread::Builder::new().name(name).spawn(test)?.join().map_err(|_| "see the panic above".into())
        }));
    };
    for &(name, kinds, test) in life::TESTS {
        for kind in kinds {
            add(format!("{kind}::{name}"), Box::new(move || Backend::find(kind).iter().for_each(test)));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}
