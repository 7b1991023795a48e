//! The ONNX importer, through the public API: operators, files as people have them, and files that are wrong.

mod bad_files;
mod build;
mod cases;
#[path = "../common/mod.rs"]
mod common;
mod conformance;
mod encodings;
mod external_data;
mod good_files;
mod limits;
mod manual;
mod memory;
mod outputs;
mod precision;
mod random;
mod types;
