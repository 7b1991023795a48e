//! The C API (FFI), which `vkserve.h` documents. It is built on the public Rust API.
//!
//! Every exported function runs inside [`status::ffi_call`], which catches panics. Pointers from C are only touched through
//! the types of [`pointers`] and [`tensor`]. C holds no pointers to our objects, only numbers in the table of [`handles`].
#![allow(unsafe_code)]

mod builder;
mod engine;
mod handles;
mod inference;
mod log;
mod model;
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
