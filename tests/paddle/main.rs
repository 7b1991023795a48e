//! The Paddle importer, through the public API. Expected numbers are those of Paddle Inference, which
//! `tests/fixtures/make.py` recorded, or are worked out by hand.

mod bad_files;
mod build;
#[path = "../common/mod.rs"]
mod common;
#[path = "../models/fixture.rs"]
mod fixture;
mod good_files;
mod limits;
mod memory;
mod models;
mod operators;
#[cfg(target_os = "linux")]
#[path = "../common/resident.rs"]
mod resident;
#[path = "../common/runner.rs"]
mod runner;
#[allow(dead_code)]
#[path = "../models/target.rs"]
mod target;
#[path = "../models/twins.rs"]
mod twins;
