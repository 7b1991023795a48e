//! The border itself: no panic crosses it, and a failure becomes a number and a message.

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::{Error, ErrorKind, process};

pub type Status = i32;
pub type Result<T, E = Failure> = std::result::Result<T, E>;

const OK: Status = 0;
/// Numbered from 1, so a new one goes last. `None` stands for a bad handle, which Rust callers cannot have.
const FAILURES: [(Option<ErrorKind>, &CStr); 15] = [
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
];

const MESSAGE_BYTES: usize = 4096;
// An array needs no destructor, so it still works in the host's exit handlers and thread-local destructors.
thread_local!(static MESSAGE: Cell<[u8; MESSAGE_BYTES]> = const { Cell::new([0; MESSAGE_BYTES]) });

pub struct Failure {
    kind: Option<ErrorKind>,
    message: String,
}

impl Failure {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind: Some(kind), message: message.into() }
    }

    pub fn input(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    pub fn handle(message: String) -> Self {
        Self { kind: None, message }
    }

    /// Puts `place` in front of the message.
    pub fn at(self, place: &str) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }

    /// Keeps the message for this thread.
    fn report(self) -> Status {
        let mut message = self.message.replace('\0', "\\0");
        if message.len() >= MESSAGE_BYTES {
            message.truncate(message.floor_char_boundary(MESSAGE_BYTES - 4));
            message.push_str("...");
        }
        let mut bytes = [0; MESSAGE_BYTES];
        bytes[..message.len()].copy_from_slice(message.as_bytes());
        MESSAGE.set(bytes);
        let number = |kind| (1..).zip(FAILURES).find(|(_, failure)| failure.0 == kind).map(|found| found.0);
        number(self.kind).or(number(Some(ErrorKind::Internal))).unwrap_or(Status::MAX)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::new(error.kind(), error.to_string())
    }
}

/// The body of an exported function.
pub fn guard(work: impl FnOnce() -> Result<()>) -> Status {
    let checked = || {
        // Any lock may have been held at the fork.
        if process::forked() {
            let message = "this process was forked from one that had started an engine; start engines after the fork";
            return Err(Failure::new(ErrorKind::Stopped, message));
        }
        // The call could wait for the very thread that makes it.
        if super::log::in_callback() {
            return Err(Failure::input("the log callback must not call the library"));
        }
        work()
    };
    let outcome = catch_unwind(AssertUnwindSafe(checked)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Failure::new(ErrorKind::Internal, format!("a panic was caught: {}", text.unwrap_or("it has no message"))))
    });
    outcome.map_or_else(Failure::report, |()| OK)
}

#[unsafe(no_mangle)]
extern "C" fn vks_last_error() -> *const c_char {
    MESSAGE.with(|message| message.as_ptr().cast())
}

#[unsafe(no_mangle)]
extern "C" fn vks_status_name(status: Status) -> *const c_char {
    let mut names = (OK..).zip([c"VKS_OK"].into_iter().chain(FAILURES.map(|failure| failure.1)));
    names.find(|name| name.0 == status).map_or(c"unknown", |name| name.1).as_ptr()
}
