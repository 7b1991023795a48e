//! The messages of an answer as they travel, and the response that carries them.
//!
//! tonic's writer would copy a whole answer into one buffer, outside the server's limit on unread answers, and keep a
//! stream's largest buffer until the stream ends.

use std::convert::Infallible;
use std::future::ready;

use futures_util::{Stream, StreamExt, stream};
use http_body_util::StreamBody;
use hyper::body::Frame;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{HeaderMap, Response};
use prost::Message;
use prost::bytes::Bytes;
use prost::encoding::{WireType, encode_key, encode_varint};
use tonic::Status;
use tonic::body::Body;
use tonic::metadata::GRPC_CONTENT_TYPE;

use super::messages::PREFIX;
use crate::protocol::{InferResponse, StreamResponse};
use crate::server::compute::compute;
use crate::server::encoding::Encoding;
use crate::server::failure::{Failure, Fault, Result, failure};
use crate::server::room::Room;
use crate::server::unread::{AnswerLimit, Unread};

pub const ENCODING: &str = "grpc-encoding";
pub const ACCEPT_ENCODING: &str = "grpc-accept-encoding";

/// The field numbers of `InferResponse::raw_output_contents`, and of `StreamResponse::infer_response`.
const RAW_OUTPUT_CONTENTS: u32 = 6;
const INFER_RESPONSE: u32 = 2;

/// An encoded message, in parts, so that tensors are not copied.
pub struct Reply {
    parts: Vec<Bytes>,
    /// What its outputs have counted against the limit so far.
    room: Room,
}

impl<M: Message> From<M> for Reply {
    fn from(message: M) -> Self {
        Self { parts: vec![message.encode_to_vec().into()], room: Room::default() }
    }
}

impl Reply {
    pub fn inference(mut response: InferResponse, room: Room) -> Self {
        let contents = std::mem::take(&mut response.raw_output_contents);
        let mut parts = Vec::with_capacity(2 * contents.len() + 2);
        // Room for the first field's header too.
        let mut head = Vec::with_capacity(response.encoded_len() + 16);
        response.encode_raw(&mut head);
        for bytes in contents {
            field_header(RAW_OUTPUT_CONTENTS, bytes.len(), &mut head);
            parts.extend([std::mem::take(&mut head).into(), bytes]);
        }
        parts.extend((!head.is_empty()).then(|| head.into()));
        Self { parts, room }
    }

    /// Wraps an inference in a `StreamResponse`.
    pub fn on_stream(mut self, error_message: String) -> Self {
        let mut head = StreamResponse { error_message, infer_response: None }.encode_to_vec();
        field_header(INFER_RESPONSE, self.size(), &mut head);
        self.parts.insert(0, head.into());
        self
    }

    /// Compresses it if there is an `encoding`, puts its prefix in front, and counts it if there is a `limit`.
    pub async fn frame(mut self, encoding: Option<Encoding>, limit: Option<&AnswerLimit>) -> Result<Unread> {
        if let Some(encoding) = encoding {
            let effort = 4 * self.size();
            let Self { parts, room } = self;
            let packed = compute(effort, move || encoding.pack(&parts).map(|packed| (packed, room))).await?;
            let (packed, room) = packed.map_err(|failure| failure!(Internal, "cannot compress: {failure}"))?;
            self = Self { parts: vec![packed.into()], room };
        }
        let size = self.size();
        let length = u32::try_from(size);
        let length = length.map_err(|_| failure!(TooLarge, "the answer has {size} bytes, which gRPC cannot carry"))?;
        let mut prefix = [u8::from(encoding.is_some()); PREFIX];
        prefix[1..].copy_from_slice(&length.to_be_bytes());
        self.parts.insert(0, Bytes::copy_from_slice(&prefix));
        match limit {
            Some(limit) => limit.count(self.parts, self.room),
            None => Ok(Unread::uncounted(self.parts)),
        }
    }

    fn size(&self) -> usize {
        self.parts.iter().map(Bytes::len).sum()
    }
}

fn field_header(number: u32, length: usize, target: &mut Vec<u8>) {
    encode_key(number, WireType::LengthDelimited, target);
    encode_varint(length as u64, target);
}

/// A response with the bytes of `chunks`. Its status is that of their first failure, if they have one.
pub fn response(
    chunks: impl Stream<Item = Result<Bytes>> + Send + 'static,
    encoding: Option<Encoding>,
) -> Response<Body> {
    let frames = chunks.map(Some).chain(stream::iter([None])).scan(false, |has_ended, item| {
        let frame = match item {
            _ if *has_ended => return ready(None),
            Some(Ok(chunk)) => Frame::data(chunk),
            Some(Err(failure)) => Frame::trailers(trailers(&failure.into())),
            None => Frame::trailers(trailers(&Status::ok(""))),
        };
        *has_ended = frame.is_trailers();
        ready(Some(Ok::<_, Infallible>(frame)))
    });
    let mut response = Response::new(Body::new(StreamBody::new(frames)));
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, GRPC_CONTENT_TYPE);
    if let Some(encoding) = encoding {
        headers.insert(ENCODING, HeaderValue::from_static(encoding.name()));
    }
    response
}

pub fn refusal(failure: Failure) -> Response<Body> {
    let fault = failure.fault;
    let mut response = Status::from(failure).into_http();
    if fault == Fault::WrongEncoding {
        response.headers_mut().insert(ACCEPT_ENCODING, HeaderValue::from_static("gzip,deflate,identity"));
    }
    response
}

fn trailers(status: &Status) -> HeaderMap {
    let mut trailers = HeaderMap::with_capacity(2);
    // The message is percent-encoded, so it is a valid header.
    let _ = status.add_header(&mut trailers);
    trailers
}
