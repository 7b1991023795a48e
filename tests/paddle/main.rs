//! The Paddle importer, through the public API. Expected numbers are those of Paddle Inference, which
//! `tests/fixtures/make.py` recorded, or are worked out by hand.

mod bad_files;
mod build;
#[path = "../common/mod.rs"]
mod common;
mod good_files;
mod limits;
mod memory;
mod models;
mod operators;
