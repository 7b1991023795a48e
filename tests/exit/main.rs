//! Whole processes: how they exit, fork, idle and age. Each test runs this binary again as a child, under a time limit.
//!
//! It needs no cargo and no other file. `VKSERVE_EXIT_RUNS` sets how many exits each back end goes through and
//! `VKSERVE_EXIT_JOBS` how many run at a time.
#![allow(unsafe_code)]

#[path = "../common/mod.rs"]
mod common;
#[path = "../engine/rig.rs"]
mod rig;

mod child;
mod exits;
mod fork_exit;
mod growth;
mod life;

use libtest_mimic::{Arguments, Trial};

use crate::child::Backend;

fn main() {
    if let Some((role, backend)) = child::role() {
        return match role.split_once(' ') {
            Some(("exit", scenario)) => exits::play(scenario.parse().unwrap(), &backend),
            _ => life::CHILDREN.iter().find(|child| child.0 == role).unwrap().1(&backend),
        };
    }
    let mut trials = Vec::new();
    let mut add = |name: String, test: Box<dyn FnOnce() + Send>| {
        trials.push(Trial::test(name.clone(), || {
            // `common::skip` names a test by its thread.
            std::thread::Builder::new().name(name).spawn(test)?.join().map_err(|_| "see the panic above".into())
        }));
    };
    for kind in Backend::KINDS {
        for (name, test) in life::ON_EVERY_BACKEND {
            add(format!("{kind}::{name}"), Box::new(move || Backend::find(kind).iter().for_each(test)));
        }
    }
    for (name, test) in life::ONCE {
        add(name.into(), Box::new(test));
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}
