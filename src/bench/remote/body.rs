//! A request's body in parts, so that its tensors go from the request pool to the socket without a copy.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll};

use hyper::body::Frame;
use prost::bytes::Bytes;
use tonic::body::Body;

use crate::protocol::{MAX_JOINED_BYTES, total_len};

struct PartsBody(VecDeque<Bytes>);

pub fn from_parts(mut parts: Vec<Bytes>) -> Body {
    if total_len(&parts) <= MAX_JOINED_BYTES {
        parts = vec![parts.concat().into()];
    }
    parts.retain(|part| !part.is_empty());
    Body::new(PartsBody(parts.into()))
}

impl hyper::body::Body for PartsBody {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        Poll::Ready(self.0.pop_front().map(|part| Ok(Frame::data(part))))
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_empty()
    }
}
