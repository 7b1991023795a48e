//! Encodes and frames gRPC response messages without copying their tensors, and builds the HTTP/2 response.
//!
//! tonic's own writer is not used. It copies a whole message into one buffer, outside our limit on unread responses, and
//! keeps a stream's largest buffer until the stream ends.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_util::Stream;
use futures_util::stream::BoxStream;
use hyper::body::Frame;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{HeaderMap, Response};
use prost::Message;
use prost::bytes::Bytes;
use tonic::Status;
use tonic::body::Body;
use tonic::metadata::GRPC_CONTENT_TYPE;

use crate::protocol::{InferResponse, StreamResponse, message_prefix, total_len, write_field_header};
use crate::server::api_error::{ApiError, ApiErrorKind, Result, api_error};
use crate::server::compression::ContentEncoding;
use crate::server::memory_limit::MemoryPermit;
use crate::server::outgoing::{BufferedResponse, ResponseLimit};

pub const ENCODING: &str = "grpc-encoding";
pub const ACCEPT_ENCODING: &str = "grpc-accept-encoding";

/// The field number of `StreamResponse::infer_response`.
const INFER_RESPONSE: u32 = 2;

/// A protobuf message in several parts, of which some may be the bytes of tensors.
pub struct EncodedMessage {
    parts: Vec<Bytes>,
    /// Counts the message's tensors against the limit on unread responses.
    permit: MemoryPermit,
}

impl<M: Message> From<M> for EncodedMessage {
    fn from(message: M) -> Self {
        Self { parts: vec![message.encode_to_vec().into()], permit: MemoryPermit::default() }
    }
}

impl EncodedMessage {
    pub fn inference(response: InferResponse, permit: MemoryPermit) -> Self {
        Self { parts: response.into_parts(), permit }
    }

    /// Wraps an encoded `InferResponse` in a `StreamResponse`.
    pub fn into_stream_response(mut self, error_message: String) -> Self {
        let mut head = StreamResponse { error_message, infer_response: None }.encode_to_vec();
        write_field_header(INFER_RESPONSE, self.size(), &mut head);
        self.parts.insert(0, head.into());
        self
    }

    /// Compresses the message if there is an `encoding`, adds its prefix, and counts it if there is a `limit`.
    pub async fn frame(
        mut self,
        encoding: Option<ContentEncoding>,
        limit: Option<&ResponseLimit>,
    ) -> Result<BufferedResponse> {
        if let Some(encoding) = encoding {
            let (compressed, permit) = encoding.compress(self.parts, self.permit).await?;
            self = Self { parts: vec![compressed], permit };
        }
        let size = self.size();
        let too_large = || api_error!(TooLarge, "the answer has {size} bytes, which gRPC cannot carry");
        self.parts.insert(0, message_prefix(size, encoding.is_some()).ok_or_else(too_large)?);
        match limit {
            Some(limit) => limit.admit(self.parts, self.permit),
            None => Ok(BufferedResponse::uncounted(self.parts)),
        }
    }

    fn size(&self) -> usize {
        total_len(&self.parts)
    }
}

/// Sends each chunk as a data frame, and then the call's status as trailers. The first error ends the body.
struct GrpcBody {
    /// `None` once the trailers have been sent.
    chunks: Option<BoxStream<'static, Result<Bytes>>>,
}

impl hyper::body::Body for GrpcBody {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let Some(chunks) = &mut self.chunks else { return Poll::Ready(None) };
        let status = match ready!(chunks.as_mut().poll_next(context)) {
            Some(Ok(chunk)) => return Poll::Ready(Some(Ok(Frame::data(chunk)))),
            Some(Err(error)) => error.into(),
            None => Status::ok(""),
        };
        self.chunks = None;
        let mut trailers = HeaderMap::with_capacity(2);
        // This cannot fail, because the message is percent-encoded.
        let _ = status.add_header(&mut trailers);
        Poll::Ready(Some(Ok(Frame::trailers(trailers))))
    }
}

pub fn streaming_response(
    chunks: impl Stream<Item = Result<Bytes>> + Send + 'static,
    encoding: Option<ContentEncoding>,
) -> Response<Body> {
    let mut response = Response::new(Body::new(GrpcBody { chunks: Some(Box::pin(chunks)) }));
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, GRPC_CONTENT_TYPE);
    if let Some(encoding) = encoding {
        headers.insert(ENCODING, HeaderValue::from_static(encoding.name()));
    }
    response
}

pub fn error_response(error: ApiError) -> Response<Body> {
    let kind = error.kind;
    let mut response = Status::from(error).into_http();
    if kind == ApiErrorKind::UnsupportedEncoding {
        response.headers_mut().insert(ACCEPT_ENCODING, HeaderValue::from_static("gzip,deflate,identity"));
    }
    response
}
