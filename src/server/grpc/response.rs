//! Encodes and frames gRPC response messages without copying their tensors, and builds the HTTP/2 response.
//!
//! tonic's own writer is not used. It copies a whole message into one buffer, outside our limit on unread responses, and
//! keeps a stream's largest buffer until the stream ends.

use std::convert::Infallible;
use std::mem::take;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_util::Stream;
use futures_util::stream::BoxStream;
use hyper::body::Frame;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{HeaderMap, Response};
use prost::Message;
use prost::bytes::Bytes;
use prost::encoding::{WireType, encode_key, encode_varint};
use tonic::Status;
use tonic::body::Body;
use tonic::metadata::GRPC_CONTENT_TYPE;

use crate::protocol::{InferResponse, StreamResponse};
use crate::server::api_error::{ApiError, ApiErrorKind, Result, api_error};
use crate::server::compression::ContentEncoding;
use crate::server::memory_limit::MemoryPermit;
use crate::server::outgoing::{BufferedResponse, ResponseLimit};

pub const ENCODING: &str = "grpc-encoding";
pub const ACCEPT_ENCODING: &str = "grpc-accept-encoding";
/// Each message follows one byte that says whether it is compressed, and four big-endian bytes of its length.
pub const PREFIX_BYTES: usize = 5;

/// The field numbers of `InferResponse::raw_output_contents` and `StreamResponse::infer_response`.
const RAW_OUTPUT_CONTENTS: u32 = 6;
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
    pub fn inference(mut response: InferResponse, permit: MemoryPermit) -> Self {
        let tensors = take(&mut response.raw_output_contents);
        let mut parts = Vec::with_capacity(2 * tensors.len() + 2);
        // The 16 extra bytes are for the field header of the first tensor.
        let mut head = Vec::with_capacity(response.encoded_len() + 16);
        response.encode_raw(&mut head);
        for tensor in tensors {
            write_field_header(RAW_OUTPUT_CONTENTS, tensor.len(), &mut head);
            parts.push(take(&mut head).into());
            parts.push(tensor);
        }
        if !head.is_empty() {
            parts.push(head.into());
        }
        Self { parts, permit }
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
        let too_large = |_| api_error!(TooLarge, "the answer has {size} bytes, which gRPC cannot carry");
        let length = u32::try_from(size).map_err(too_large)?;
        let mut prefix = [0; PREFIX_BYTES];
        prefix[0] = u8::from(encoding.is_some());
        prefix[1..].copy_from_slice(&length.to_be_bytes());
        self.parts.insert(0, Bytes::copy_from_slice(&prefix));
        match limit {
            Some(limit) => limit.admit(self.parts, self.permit),
            None => Ok(BufferedResponse::uncounted(self.parts)),
        }
    }

    fn size(&self) -> usize {
        self.parts.iter().map(Bytes::len).sum()
    }
}

fn write_field_header(number: u32, length: usize, target: &mut Vec<u8>) {
    encode_key(number, WireType::LengthDelimited, target);
    encode_varint(length as u64, target);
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
