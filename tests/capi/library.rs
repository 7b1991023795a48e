//! The C API as a shared library for the tests. It only links the crate, which `cargo test` has compiled anyway.

use vkserve as _;
