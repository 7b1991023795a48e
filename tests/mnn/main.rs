//! The MNN importer, through the public API. Expected numbers are those of MNN's own wheel, which
//! `tests/fixtures/make.py` recorded, or are worked out by hand.
#![cfg(feature = "mnn")]

mod bad_files;
mod build;
#[path = "../common/mod.rs"]
mod common;
mod good_files;
mod memory;
mod models;
mod operators;
