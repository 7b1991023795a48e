//! The ncnn importer, through the public API. Expected numbers are those of ncnn's own wheel, which
//! `tests/fixtures/make.py` recorded, or are worked out by hand.

mod bad_files;
mod build;
#[path = "../common/mod.rs"]
mod common;
mod good_files;
mod inputs;
mod layers;
mod memory;
mod models;
mod outputs;
