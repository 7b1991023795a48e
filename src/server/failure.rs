//! Why a call was refused. Both protocols take their statuses from here.

use std::fmt::Display;

use tonic::{Code, Status};

use crate::{Error, ErrorKind};

/// A message may quote a request, and gRPC carries it in a header.
const LONGEST_MESSAGE: usize = 2000;

pub type Result<T, E = Failure> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Invalid,
    Unauthorized,
    Forbidden,
    Unknown,
    WrongMethod,
    TooSlow,
    TooLarge,
    WrongEncoding,
    Internal,
    Unavailable,
    Late,
}

impl Fault {
    /// For HTTP, and for gRPC.
    pub fn status(self) -> (u16, Code) {
        match self {
            Self::Invalid => (400, Code::InvalidArgument),
            Self::Unauthorized => (401, Code::Unauthenticated),
            Self::Forbidden => (403, Code::PermissionDenied),
            Self::Unknown => (404, Code::NotFound),
            Self::WrongMethod => (405, Code::Unimplemented),
            Self::TooSlow => (408, Code::DeadlineExceeded),
            Self::TooLarge => (413, Code::ResourceExhausted),
            Self::WrongEncoding => (415, Code::Unimplemented),
            Self::Internal => (500, Code::Internal),
            Self::Unavailable => (503, Code::Unavailable),
            Self::Late => (503, Code::DeadlineExceeded),
        }
    }
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub fault: Fault,
    pub message: String,
}

impl Failure {
    pub fn new(fault: Fault, mut message: String) -> Self {
        if message.len() > LONGEST_MESSAGE {
            // What is wrong with a long name is said after it.
            let head = LONGEST_MESSAGE / 2;
            let tail = message.len() - LONGEST_MESSAGE / 2;
            let head = message.floor_char_boundary(head);
            let tail = message.ceil_char_boundary(tail);
            message = format!("{}...{}", &message[..head], &message[tail..]);
        }
        Self { fault, message }
    }

    /// Puts `place` in front of the message.
    pub fn context(self, place: impl Display) -> Self {
        Self::new(self.fault, format!("{place}: {}", self.message))
    }
}

/// For an error under a request. A load blames the files instead.
impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let fault = match error.kind() {
            ErrorKind::InvalidInput | ErrorKind::Unsupported => Fault::Invalid,
            ErrorKind::OutOfMemory => Fault::TooLarge,
            ErrorKind::DeadlineExceeded => Fault::Late,
            ErrorKind::Internal => Fault::Internal,
            _ => Fault::Unavailable,
        };
        Self::new(fault, error.to_string())
    }
}

impl From<Failure> for Status {
    fn from(failure: Failure) -> Self {
        Self::new(failure.fault.status().1, failure.message)
    }
}

/// Builds a [`Failure`]: `failure!(Unknown, "there is no model {name:?}")`.
macro_rules! failure {
    ($fault:ident, $($message:tt)+) => {
        $crate::server::failure::Failure::new($crate::server::failure::Fault::$fault, format!($($message)+))
    };
}

/// Returns a [`Failure`] from the enclosing function unless the condition holds.
macro_rules! require {
    ($condition:expr, $($failure:tt)+) => {
        if !$condition {
            return Err($crate::server::failure::failure!($($failure)+));
        }
    };
}

pub(crate) use {failure, require};
