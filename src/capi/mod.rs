//! The C API, which `vkserve.h` documents. It is built on the public Rust API, and asks `process` only whether this is a
//! forked child and whether the exit has begun.
//!
//! Every exported function runs inside [`status::guard`]. What C points to is read and written through the types of
//! [`pointers`] and [`tensor`], and what it holds is a number in the table of [`handles`].
#![allow(unsafe_code)]

mod engine;
mod handles;
mod inference;
mod log;
mod model;
mod options;
mod pointers;
mod report;
mod set;
mod spec;
mod status;
mod tensor;

#[unsafe(no_mangle)]
extern "C" fn vks_version() -> *const std::ffi::c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
