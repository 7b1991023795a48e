//! What every gRPC call goes through: its token, its limits, its compression and its count.

use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::iter;
use hyper::header::{AUTHORIZATION, HOST, HeaderName, HeaderValue, ORIGIN};
use hyper::{Request, Response};
use prost::Message;
use prost::bytes::Bytes;
use tonic::body::Body;

use super::messages::Messages;
use super::methods::Method;
use super::reply::{ACCEPT_ENCODING, ENCODING, Reply, refusal, response};
use super::{health, inference, stream};
use crate::server::access::Provenance;
use crate::server::encoding::Encoding;
use crate::server::failure::{Failure, Result, failure};
use crate::server::front::{Front, credentials};
use crate::server::observe::Protocol;
use crate::server::unread::{CHUNK, Delivery, Unread};

/// `guard` is dropped once the server has nothing more to do for the call.
pub async fn handle(front: Front, request: Request<Body>, guard: impl Send + 'static) -> Response<Body> {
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
    let call = Call { front, method, began, timeout, answer_in };
    let outcome = call.respond(messages, guard).await;
    if outcome.is_err() || !(method.is_health() || method == Method::StreamInfer) {
        call.count(outcome.as_ref().err());
    }
    outcome.unwrap_or_else(refusal)
}

fn admit(front: &Front, request: &Request<Body>) -> Result<(Method, Option<Encoding>)> {
    let method = Method::of(request.uri().path());
    let headers = request.headers();
    let provenance = Provenance {
        authority: request.uri().authority().map(|authority| authority.as_str().as_bytes()),
        host: headers.get(HOST).map(HeaderValue::as_bytes),
        origin: headers.get(ORIGIN).map(HeaderValue::as_bytes),
        // Every call is a POST, for which browsers send an `Origin`.
        fetch_site: None,
    };
    front.check_provenance(&provenance)?;
    if !method.is_some_and(Method::is_health) {
        front.check_token(headers.get(AUTHORIZATION).and_then(|it| credentials(it.as_bytes(), "Bearer")))?;
    }
    let method = method.ok_or_else(|| failure!(WrongMethod, "there is no method {:?}", request.uri().path()))?;
    if let Method::Load | Method::Unload = method {
        front.check_control(&provenance, headers.keys().map(HeaderName::as_str))?;
    }
    Ok((method, Encoding::of(headers.get(ENCODING).map(HeaderValue::as_bytes))?))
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
    /// How its answers are compressed.
    pub answer_in: Option<Encoding>,
}

impl Call {
    pub fn count(&self, failure: Option<&Failure>) {
        self.front.traffic.answered(Protocol::Grpc, self.method.name(), failure);
    }

    /// A health check never fails for want of room.
    pub async fn frame(&self, reply: Reply) -> Result<Unread> {
        reply.frame(self.answer_in, (!self.method.is_health()).then_some(&self.front.outgoing)).await
    }

    async fn respond(&self, messages: Messages, guard: impl Send + 'static) -> Result<Response<Body>> {
        let client_timeout = self.front.settings.client_timeout;
        if self.method == Method::StreamInfer {
            let call = self.clone();
            let delivery = Delivery::start(client_timeout, |outbox| async move {
                let _guard = guard;
                stream::serve(call, messages, outbox).await
            });
            return Ok(response(delivery, self.answer_in));
        }
        let (message, room) = messages.only().await?;
        let reply = match self.method {
            Method::Infer => {
                let (response, room) = inference::infer(self, inference::read(message)?, room).await?;
                Reply::inference(response, room)
            }
            Method::Watch => {
                let changes = health::watch(self.front.clone(), decode(message)?).then(move |change| {
                    let _guard = &guard;
                    async move { Ok(Reply::from(change).frame(None, None).await?.into_bytes()) }
                });
                return Ok(response(changes, None));
            }
            method => Box::pin(method.answer(&self.front, message)).await?,
        };
        let answer = self.frame(reply).await?;
        Ok(if answer.size() <= CHUNK {
            response(iter([Ok(answer.into_bytes())]), self.answer_in)
        } else {
            response(answer.deliver(client_timeout, guard), self.answer_in)
        })
    }
}

pub fn decode<M: Message + Default>(message: Bytes) -> Result<M> {
    M::decode(message).map_err(|failure| failure!(Invalid, "{failure}"))
}
