//! The one error type: a kind to match on, and a message that names the cause.

use std::fmt::{self, Arguments, Debug, Display};

/// The result of any call that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The category of an error, for programs to match on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A model's file does not exist.
    NotFound,
    /// Reading, writing or downloading a file failed.
    Io,
    /// The file is not a whole, well-formed model.
    InvalidModel,
    /// The model is valid, but needs something that vkserve or the device does not have.
    Unsupported,
    /// A request or an option is wrong: a name, a type, a shape or a value.
    InvalidInput,
    /// A model of this name is loaded already, is being swapped, or is loading that version.
    AlreadyLoaded,
    /// The model is not loaded, was unloaded, or has failed.
    ModelUnavailable,
    /// The model's queue is full. Trying again later may succeed.
    Overloaded,
    /// The call did not finish in the time it was given.
    DeadlineExceeded,
    /// Host or device memory ran out, or a tensor is over a limit of the device.
    OutOfMemory,
    /// The device that was asked for is missing or cannot be used.
    DeviceUnavailable,
    /// The device failed or stopped answering.
    DeviceLost,
    /// The engine has shut down.
    Stopped,
    /// A fault in vkserve or in a driver.
    Internal,
    /// The sequence has ended, and its state is gone. Open another.
    SequenceLost,
}

/// A failure: its [`ErrorKind`], and a message that says what was wrong and where.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error("{}", .0.message)]
pub struct Error(Box<ErrorDetails>);

/// The details are boxed so that a `Result` of a small value stays in registers.
#[derive(Clone, PartialEq, Eq)]
struct ErrorDetails {
    kind: ErrorKind,
    message: String,
    is_stripped_constant: bool,
}

impl Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Error").field("kind", &self.0.kind).field("message", &self.0.message).finish()
    }
}

impl Error {
    /// An error of `kind` that displays as `message`.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(ErrorDetails { kind, message: message.into(), is_stripped_constant: false }))
    }

    /// The error of reading a constant whose elements have been packed for a device. Unpacking them mends it.
    pub(crate) fn stripped_constant() -> Self {
        let mut error = Self::new(ErrorKind::Internal, "a constant was stripped of its elements");
        error.0.is_stripped_constant = true;
        error
    }

    pub(crate) fn is_stripped_constant(&self) -> bool {
        self.0.is_stripped_constant
    }

    /// Does the work of [`error!`] out of line, because the macro is expanded in very many places.
    #[cold]
    #[inline(never)]
    pub(crate) fn formatted(kind: ErrorKind, message: Arguments) -> Self {
        Self::new(kind, fmt::format(message))
    }

    /// The error's category.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Puts `place` in front of the message.
    pub(crate) fn context(self, place: impl Display) -> Self {
        self.prefixed(&place)
    }

    #[cold]
    #[inline(never)]
    fn prefixed(mut self, place: &dyn Display) -> Self {
        self.0.message = format!("{place}: {self}");
        self
    }

    /// Shape rules report `InvalidInput`. While a model loads there is no input, so the model is at fault.
    pub(crate) fn blame_model(self) -> Self {
        match self.kind() {
            ErrorKind::InvalidInput => Self::new(ErrorKind::InvalidModel, self.0.message),
            _ => self,
        }
    }
}

/// Builds an [`Error`]: `error!(InvalidInput, "axis {axis} is out of range")`.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::error::Error::formatted($crate::error::ErrorKind::$kind, format_args!($($message)+))
    };
}

/// Returns an [`Error`] from the enclosing function.
macro_rules! bail {
    ($($error:tt)+) => { return Err($crate::error::error!($($error)+)) };
}

/// Returns an [`Error`] from the enclosing function unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        if !$condition {
            $crate::error::bail!($($error)+);
        }
    };
}

pub(crate) use {bail, ensure, error};
