//! Turns a panic into an error, so that it ends one call and not a thread.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::error::{Error, Result, error};

/// Runs `work`, and turns a panic into an `Internal` error.
pub fn catch_panic<T>(work: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).map_err(error_of_panic)
}

fn error_of_panic(payload: Box<dyn std::any::Any + Send>) -> Error {
    let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
    error!(Internal, "a panic was caught: {}", text.unwrap_or("it has no message"))
}
