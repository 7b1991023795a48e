//! The errors that clients get, and the one mapping from them to HTTP statuses and gRPC codes.

use std::fmt::Display;

use tonic::{Code, Status};

use crate::{Error, ErrorKind};

/// A message may quote a request, and gRPC carries the message in a header, so its length is bounded.
const MAX_MESSAGE_BYTES: usize = 2000;

pub type Result<T, E = ApiError> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ApiErrorKind {
    Invalid,
    Unauthorized,
    Forbidden,
    NotFound,
    MethodNotAllowed,
    /// The client was too slow in sending its request or in reading the response.
    ClientTimeout,
    TooLarge,
    UnsupportedEncoding,
    Internal,
    Unavailable,
    /// The model did not answer within the request's timeout.
    DeadlineExceeded,
}

impl ApiErrorKind {
    pub fn http_status(self) -> u16 {
        match self {
            Self::Invalid => 400,
            Self::Unauthorized => 401,
            Self::Forbidden => 403,
            Self::NotFound => 404,
            Self::MethodNotAllowed => 405,
            Self::ClientTimeout => 408,
            Self::TooLarge => 413,
            Self::UnsupportedEncoding => 415,
            Self::Internal => 500,
            Self::Unavailable | Self::DeadlineExceeded => 503,
        }
    }

    fn grpc_code(self) -> Code {
        match self {
            Self::Invalid => Code::InvalidArgument,
            Self::Unauthorized => Code::Unauthenticated,
            Self::Forbidden => Code::PermissionDenied,
            Self::NotFound => Code::NotFound,
            Self::MethodNotAllowed | Self::UnsupportedEncoding => Code::Unimplemented,
            Self::ClientTimeout | Self::DeadlineExceeded => Code::DeadlineExceeded,
            Self::TooLarge => Code::ResourceExhausted,
            Self::Internal => Code::Internal,
            Self::Unavailable => Code::Unavailable,
        }
    }
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub kind: ApiErrorKind,
    pub message: String,
}

impl ApiError {
    pub fn new(kind: ApiErrorKind, mut message: String) -> Self {
        if message.len() > MAX_MESSAGE_BYTES {
            // Cut out the middle, because the cause usually follows the long name that it is about.
            let head_end = message.floor_char_boundary(MAX_MESSAGE_BYTES / 2);
            let tail_start = message.ceil_char_boundary(message.len() - MAX_MESSAGE_BYTES / 2);
            message = format!("{}...{}", &message[..head_end], &message[tail_start..]);
        }
        Self { kind, message }
    }

    /// Puts `place` in front of the message.
    pub fn context(self, place: impl Display) -> Self {
        Self::new(self.kind, format!("{place}: {}", self.message))
    }
}

/// Converts the error of an inference. The error of a load is converted by the repository, which blames the files.
impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let kind = match error.kind() {
            ErrorKind::InvalidInput | ErrorKind::Unsupported | ErrorKind::SequenceLost => ApiErrorKind::Invalid,
            ErrorKind::OutOfMemory => ApiErrorKind::TooLarge,
            ErrorKind::DeadlineExceeded => ApiErrorKind::DeadlineExceeded,
            ErrorKind::Internal => ApiErrorKind::Internal,
            _ => ApiErrorKind::Unavailable,
        };
        Self::new(kind, error.to_string())
    }
}

impl From<ApiError> for Status {
    fn from(error: ApiError) -> Self {
        Self::new(error.kind.grpc_code(), error.message)
    }
}

/// Builds an [`ApiError`]: `api_error!(NotFound, "there is no model {name:?}")`.
macro_rules! api_error {
    ($kind:ident, $($message:tt)+) => {
        $crate::server::api_error::ApiError::new($crate::server::api_error::ApiErrorKind::$kind, format!($($message)+))
    };
}

/// Returns an [`ApiError`] from the enclosing function unless the condition holds.
macro_rules! require {
    ($condition:expr, $($error:tt)+) => {
        if !$condition {
            return Err($crate::server::api_error::api_error!($($error)+));
        }
    };
}

pub(crate) use {api_error, require};
