//! One type of socket for the server's and the client's HTTP/2, so that hyper and h2 are compiled only once for both.

use std::pin::Pin;

use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};

/// The flow-control window of an HTTP/2 stream. An image fits, and so arrives without a round trip.
pub const STREAM_WINDOW_BYTES: u32 = 8 << 20;
/// A peer makes a system call for each frame, so the protocol's default of 16 KiB is slow.
pub const MAX_FRAME_BYTES: u32 = 1 << 20;

pub trait ByteStream: AsyncRead + AsyncWrite + Send {}

impl<S: AsyncRead + AsyncWrite + Send> ByteStream for S {}

pub type BoxedSocket = TokioIo<Pin<Box<dyn ByteStream>>>;

pub fn boxed_socket(stream: impl ByteStream + 'static) -> BoxedSocket {
    TokioIo::new(Box::pin(stream))
}
