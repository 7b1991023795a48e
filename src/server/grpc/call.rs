//! What every gRPC call goes through: its token, its limits, its compression and its count.

use std::time::{Duration, Instant};

use futures_util::stream::{self, BoxStream, StreamExt};
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HeaderValue};
use hyper::{Request, Response};
use prost::Message;
use prost::bytes::Bytes;
use tonic::Status;
use tonic::body::Body;
use tonic::codec::{CompressionEncoding, EncodeBody};
use tonic::metadata::GRPC_CONTENT_TYPE;

use super::messages::Messages;
use super::methods::Method;
use super::{health, inference};
use crate::protocol::{Codec, Outgoing};
use crate::server::encoding::Encoding;
use crate::server::failure::{Failure, Fault, Result, failure};
use crate::server::front::{Front, credentials};
use crate::server::observe::Protocol;

const ENCODING: &str = "grpc-encoding";
const ACCEPT_ENCODING: &str = "grpc-accept-encoding";

pub type Replies = BoxStream<'static, Result<Outgoing, Status>>;

/// Whether a call of this path lasts for as long as its client likes.
pub fn is_stream(path: &str) -> bool {
    matches!(Method::of(path), Some(Method::StreamInfer | Method::Watch))
}

pub async fn handle(front: Front, request: Request<Body>) -> Response<Body> {
    let began = Instant::now();
    let (method, encoding) = match admit(&front, &request) {
        Ok(admitted) => admitted,
        Err(failure) => {
            front.traffic.answered(Protocol::Grpc, request.uri().path(), Some(&failure));
            return refusal(failure);
        }
    };
    let (head, body) = request.into_parts();
    let text = |name| head.headers.get(name).and_then(|value| value.to_str().ok());
    let timeout = text("grpc-timeout").and_then(timeout_of);
    // Every client says that it accepts both, so only one that compresses gets compressed answers.
    let answer_in = encoding.filter(|encoding| text(ACCEPT_ENCODING).is_some_and(|list| encoding.is_in(list)));

    let messages = Messages::new(&front, method, body, encoding);
    let call = Call { front, method, began, timeout };
    let outcome = call.replies(messages).await;
    if outcome.is_err() || !(method.is_health() || method == Method::StreamInfer) {
        call.count(outcome.as_ref().err());
    }
    outcome.map_or_else(refusal, |replies| response(replies, answer_in))
}

fn admit(front: &Front, request: &Request<Body>) -> Result<(Method, Option<Encoding>)> {
    let (method, headers) = (Method::of(request.uri().path()), request.headers());
    if !method.is_some_and(Method::is_health) {
        front.check_token(headers.get(AUTHORIZATION).and_then(|it| credentials(it.as_bytes(), "Bearer")))?;
    }
    let method = method.ok_or_else(|| failure!(WrongMethod, "there is no method {:?}", request.uri().path()))?;
    Ok((method, Encoding::of(headers.get(ENCODING).map(HeaderValue::as_bytes))?))
}

fn response(replies: Replies, encoding: Option<Encoding>) -> Response<Body> {
    let compression = encoding.map(|encoding| match encoding {
        Encoding::Gzip => CompressionEncoding::Gzip,
        Encoding::Deflate => CompressionEncoding::Deflate,
    });
    let body = EncodeBody::new_server(Codec, replies, compression, Default::default(), None);
    let mut response = Response::new(Body::new(body));
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, GRPC_CONTENT_TYPE);
    if let Some(encoding) = encoding {
        headers.insert(ENCODING, HeaderValue::from_static(encoding.name()));
    }
    response
}

fn refusal(failure: Failure) -> Response<Body> {
    let (fault, mut response) = (failure.fault, Status::from(failure).into_http());
    if fault == Fault::WrongEncoding {
        response.headers_mut().insert(ACCEPT_ENCODING, HeaderValue::from_static("gzip,deflate,identity"));
    }
    response
}

fn timeout_of(text: &str) -> Option<Duration> {
    let (count, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let units = [
        ("n", 1),
        ("u", 1_000),
        ("m", 1_000_000),
        ("S", 1_000_000_000),
        ("M", 60_000_000_000),
        ("H", 3_600_000_000_000),
    ];
    Duration::from_nanos(units.iter().find(|known| known.0 == unit)?.1).checked_mul(count.parse().ok()?)
}

#[derive(Clone)]
pub struct Call {
    pub front: Front,
    pub method: Method,
    pub began: Instant,
    /// What the client has left.
    pub timeout: Option<Duration>,
}

impl Call {
    pub fn count(&self, failure: Option<&Failure>) {
        self.front.traffic.answered(Protocol::Grpc, self.method.name(), failure);
    }

    async fn replies(&self, messages: Messages) -> Result<Replies> {
        if self.method == Method::StreamInfer {
            return Ok(inference::stream(self.clone(), messages));
        }
        let (message, room) = messages.only().await?;
        let reply = match self.method {
            Method::Infer => inference::infer(self, inference::read(message)?, room).await?.into(),
            Method::Watch => return Ok(health::watch(self.front.clone(), decode(message)?)),
            method => Box::pin(method.answer(&self.front, message)).await?,
        };
        Ok(stream::iter([Ok(reply)]).boxed())
    }
}

pub fn decode<M: Message + Default>(message: Bytes) -> Result<M> {
    M::decode(message).map_err(|failure| failure!(Invalid, "{failure}"))
}
