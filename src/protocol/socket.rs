//! One type of socket for the server's and the client's HTTP/2, so that hyper and h2 are compiled only once for both.

use std::pin::Pin;

use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};

pub trait ByteStream: AsyncRead + AsyncWrite + Send {}

impl<S: AsyncRead + AsyncWrite + Send> ByteStream for S {}

pub type BoxedSocket = TokioIo<Pin<Box<dyn ByteStream>>>;

pub fn boxed_socket(stream: impl ByteStream + 'static) -> BoxedSocket {
    TokioIo::new(Box::pin(stream))
}
