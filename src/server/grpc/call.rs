//! What every gRPC call goes through: its token, its limits, its compression and its count.

use std::time::{Duration, Instant};

use futures_util::stream::{self, BoxStream, StreamExt};
use hyper::header::AUTHORIZATION;
use hyper::{Request, Response};
use prost::Message;
use prost::bytes::Bytes;
use tonic::body::Body;
use tonic::codec::CompressionEncoding::{Deflate, Gzip};
use tonic::server::{Grpc, StreamingService};
use tonic::{Code, Status, Streaming};

use super::methods::Method;
use super::paced::Paced;
use super::{health, inference};
use crate::protocol::{Codec, Outgoing};
use crate::server::failure::{Failure, Fault, Result, failure, require};
use crate::server::front::{Front, credentials};
use crate::server::observe::Protocol;

/// For every message but an inference, and for what an inference has beside its inputs.
pub const SMALL_MESSAGE: usize = 1 << 20;

pub type Replies = BoxStream<'static, Result<Outgoing, Status>>;

/// Whether a call of this path lasts for as long as its client likes.
pub fn is_stream(path: &str) -> bool {
    matches!(Method::of(path), Some(Method::StreamInfer | Method::Watch))
}

pub async fn handle(front: Front, request: Request<Body>) -> Response<Body> {
    let (began, headers) = (Instant::now(), request.headers());
    let method = match admit(&front, &request) {
        Ok(method) => method,
        Err(failure) => {
            front.traffic.answered(Protocol::Grpc, request.uri().path(), Some(&failure));
            return Status::from(failure).into_http();
        }
    };
    let limit = if matches!(method, Method::Infer | Method::StreamInfer) { usize::MAX } else { SMALL_MESSAGE };
    let mut grpc = Grpc::new(Codec).max_decoding_message_size(limit.min(front.settings.max_body));
    grpc = grpc.accept_compressed(Gzip).accept_compressed(Deflate);
    // Every client says that it accepts both, so only one that compresses gets compressed answers.
    grpc = match headers.get("grpc-encoding").map(|name| name.as_bytes()) {
        Some(b"gzip") => grpc.send_compressed(Gzip),
        Some(b"deflate") => grpc.send_compressed(Deflate),
        _ => grpc,
    };
    let timeout = headers.get("grpc-timeout").and_then(|text| timeout_of(text.to_str().ok()?));
    let request = request.map(|body| Paced::new(body, &front, method == Method::StreamInfer));
    grpc.streaming(Call { front, method, began, timeout }, request).await
}

fn admit(front: &Front, request: &Request<Body>) -> Result<Method> {
    let method = Method::of(request.uri().path());
    if !method.is_some_and(Method::is_health) {
        front.check_token(request.headers().get(AUTHORIZATION).and_then(|it| credentials(it.as_bytes(), "Bearer")))?;
    }
    method.ok_or_else(|| failure!(WrongMethod, "there is no method {:?}", request.uri().path()))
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

impl StreamingService<Bytes> for Call {
    type Response = Outgoing;
    type ResponseStream = Replies;
    type Future = tonic::codegen::BoxFuture<tonic::Response<Replies>, Status>;

    fn call(&mut self, request: tonic::Request<Streaming<Bytes>>) -> Self::Future {
        let call = self.clone();
        Box::pin(async move {
            let outcome = call.replies(request.into_inner()).await;
            if outcome.is_err() || !(call.method.is_health() || call.method == Method::StreamInfer) {
                call.count(outcome.as_ref().err());
            }
            Ok(tonic::Response::new(outcome?))
        })
    }
}

impl Call {
    pub fn count(&self, failure: Option<&Failure>) {
        self.front.traffic.answered(Protocol::Grpc, self.method.name(), failure);
    }

    async fn replies(&self, mut messages: Streaming<Bytes>) -> Result<Replies> {
        if self.method == Method::StreamInfer {
            return Ok(inference::stream(self.clone(), messages));
        }
        let message = messages.message().await.map_err(unreadable)?;
        let message = message.ok_or_else(|| failure!(Invalid, "the call has no message"))?;
        require!(messages.message().await.map_err(unreadable)?.is_none(), Invalid, "the call has a second message");
        drop(messages);
        let reply = match self.method {
            Method::Infer => inference::infer(self, inference::read(message)?).await?.into(),
            Method::Watch => return Ok(health::watch(self.front.clone(), decode(message)?)),
            method => Box::pin(method.answer(&self.front, message)).await?,
        };
        Ok(stream::iter([Ok(reply)]).boxed())
    }
}

pub fn decode<M: Message + Default>(message: Bytes) -> Result<M> {
    M::decode(message).map_err(|failure| failure!(Invalid, "{failure}"))
}

/// tonic calls broken framing an internal error, though the client is at fault.
pub fn unreadable(status: Status) -> Failure {
    let fault = match status.code() {
        Code::OutOfRange | Code::ResourceExhausted => Fault::TooLarge,
        Code::DeadlineExceeded => Fault::TooSlow,
        Code::Unavailable => Fault::Unavailable,
        _ => Fault::Invalid,
    };
    Failure::new(fault, status.message().into())
}
