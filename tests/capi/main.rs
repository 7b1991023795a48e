//! The C API, through the shared library and from C, Python and a Rust program that has linked it in.
#![allow(unsafe_code)]

#[path = "../common/mod.rs"]
mod common;

mod calls;
mod examples;
mod header;
mod leaks;
mod linked_into_rust;
