//! The FFI boundary: catches panics, and turns an error into a status code and a thread-local message.

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::{Error, ErrorKind, process};

pub type Status = i32;
pub type Result<T, E = CError> = std::result::Result<T, E>;

const OK: Status = 0;
/// C numbers these from 1, so a new status must go last. `None` is an invalid handle, which has no [`ErrorKind`].
const ERROR_STATUSES: [(Option<ErrorKind>, &CStr); 16] = [
    (Some(ErrorKind::NotFound), c"VKS_NOT_FOUND"),
    (Some(ErrorKind::Io), c"VKS_IO"),
    (Some(ErrorKind::InvalidModel), c"VKS_INVALID_MODEL"),
    (Some(ErrorKind::Unsupported), c"VKS_UNSUPPORTED"),
    (Some(ErrorKind::InvalidInput), c"VKS_INVALID_INPUT"),
    (Some(ErrorKind::AlreadyLoaded), c"VKS_ALREADY_LOADED"),
    (Some(ErrorKind::ModelUnavailable), c"VKS_MODEL_UNAVAILABLE"),
    (Some(ErrorKind::Overloaded), c"VKS_OVERLOADED"),
    (Some(ErrorKind::DeadlineExceeded), c"VKS_DEADLINE_EXCEEDED"),
    (Some(ErrorKind::OutOfMemory), c"VKS_OUT_OF_MEMORY"),
    (Some(ErrorKind::DeviceUnavailable), c"VKS_DEVICE_UNAVAILABLE"),
    (Some(ErrorKind::DeviceLost), c"VKS_DEVICE_LOST"),
    (Some(ErrorKind::Stopped), c"VKS_STOPPED"),
    (Some(ErrorKind::Internal), c"VKS_INTERNAL"),
    (None, c"VKS_INVALID_HANDLE"),
    (Some(ErrorKind::SequenceLost), c"VKS_SEQUENCE_LOST"),
];

const MESSAGE_BYTES: usize = 4096;
// An array needs no destructor, so it still works in the application's exit handlers and thread-local destructors.
thread_local!(static MESSAGE: Cell<[u8; MESSAGE_BYTES]> = const { Cell::new([0; MESSAGE_BYTES]) });

thread_local!(pub static IN_LOG_CALLBACK: Cell<bool> = const { Cell::new(false) });

pub struct CError {
    kind: Option<ErrorKind>,
    message: String,
}

impl CError {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind: Some(kind), message: message.into() }
    }

    pub fn invalid_input(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    pub fn invalid_handle(message: String) -> Self {
        Self { kind: None, message }
    }

    /// Puts `place` in front of the message.
    pub fn context(self, place: &str) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }

    /// Stores the message for `vks_last_error`, and returns the status code.
    fn into_status(self) -> Status {
        let mut message = self.message.replace('\0', "\\0");
        if message.len() >= MESSAGE_BYTES {
            message.truncate(message.floor_char_boundary(MESSAGE_BYTES - 4));
            message.push_str("...");
        }
        let mut bytes = [0; MESSAGE_BYTES];
        bytes[..message.len()].copy_from_slice(message.as_bytes());
        MESSAGE.set(bytes);
        let position = |kind| ERROR_STATUSES.iter().position(|(known, _)| *known == kind);
        let position = position(self.kind).or(position(Some(ErrorKind::Internal)));
        position.map_or(Status::MAX, |position| position as Status + 1)
    }
}

impl From<Error> for CError {
    fn from(error: Error) -> Self {
        Self::new(error.kind(), error.to_string())
    }
}

/// Runs the body of an exported function.
pub fn ffi_call(work: impl FnOnce() -> Result<()>) -> Status {
    let checked = || {
        // Any lock may have been held at the fork.
        if process::forked() {
            let message = "this process was forked from one that had started an engine; start engines after the fork";
            return Err(CError::new(ErrorKind::Stopped, message));
        }
        // A call from the log callback could deadlock, by waiting for the thread that makes it.
        if IN_LOG_CALLBACK.get() {
            return Err(CError::invalid_input("the log callback must not call the library"));
        }
        work()
    };
    let outcome = catch_unwind(AssertUnwindSafe(checked)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(CError::new(ErrorKind::Internal, format!("a panic was caught: {}", text.unwrap_or("it has no message"))))
    });
    outcome.map_or_else(CError::into_status, |()| OK)
}

#[unsafe(no_mangle)]
extern "C" fn vks_last_error() -> *const c_char {
    MESSAGE.with(|message| message.as_ptr().cast())
}

#[unsafe(no_mangle)]
extern "C" fn vks_status_name(status: Status) -> *const c_char {
    let name = match usize::try_from(status) {
        Ok(0) => Some(c"VKS_OK"),
        Ok(number) => ERROR_STATUSES.get(number - 1).map(|&(_, name)| name),
        Err(_) => None,
    };
    name.unwrap_or(c"unknown").as_ptr()
}
