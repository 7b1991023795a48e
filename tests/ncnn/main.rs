//! The ncnn importer, through the public API. Expected numbers are those of ncnn's own wheel, which
//! `tests/fixtures/make.py` recorded, or are worked out by hand.

mod bad_files;
mod build;
#[path = "../common/mod.rs"]
mod common;
#[path = "../models/fixture.rs"]
mod fixture;
mod good_files;
mod inputs;
mod layers;
mod memory;
mod models;
mod outputs;
#[cfg(target_os = "linux")]
#[path = "../common/resident.rs"]
mod resident;
#[path = "../common/runner.rs"]
mod runner;
#[allow(dead_code)]
#[path = "../models/target.rs"]
mod target;
