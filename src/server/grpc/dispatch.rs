//! The path of every gRPC call: checks its origin and its token, reads its messages, and routes it to its handler.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::iter;
use hyper::header::{AUTHORIZATION, HOST, HeaderName, HeaderValue, ORIGIN};
use hyper::{Request, Response};
use tonic::body::Body;

use super::call::{GrpcCall, decode};
use super::methods::Method;
use super::reader::MessageReader;
use super::response::{ACCEPT_ENCODING, ENCODING, EncodedMessage, error_response, streaming_response};
use super::{control, health, inference, stream};
use crate::server::access::RequestOrigin;
use crate::server::api_error::{Result, api_error};
use crate::server::compression::ContentEncoding;
use crate::server::counters::Protocol;
use crate::server::entry_point::{EntryPoint, credentials};
use crate::server::outgoing::{CHUNK_BYTES, ChunkStream};

/// Marks a connection as busy until the server has nothing more to do for one call. The flag is set when the call ends.
pub struct ActiveCall(pub Arc<AtomicBool>);

impl Drop for ActiveCall {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

/// A mounted service does not own its connections, and so has no `active` guard.
pub async fn handle(server: EntryPoint, request: Request<Body>, active: Option<ActiveCall>) -> Response<Body> {
    let started = Instant::now();
    let (method, encoding) = match admit(&server, &request) {
        Ok(admitted) => admitted,
        Err(error) => {
            server.traffic.record_response(Protocol::Grpc, request.uri().path(), Some(&error));
            return error_response(error);
        }
    };
    let (head, body) = request.into_parts();
    let header = |name| head.headers.get(name).and_then(|value| value.to_str().ok());
    let timeout = header("grpc-timeout").and_then(parse_timeout);
    // Every client claims to accept both encodings, so only a client that compresses gets compressed responses.
    let response_encoding =
        encoding.filter(|encoding| header(ACCEPT_ENCODING).is_some_and(|list| encoding.is_accepted_by(list)));

    let messages = MessageReader::new(&server, method, body, encoding);
    let call = GrpcCall { server, method, started, timeout, response_encoding };
    let outcome = respond(&call, messages, active).await;
    // Health checks would drown out the other calls, and a stream counts each of its requests.
    if outcome.is_err() || !(method.is_health() || method == Method::StreamInfer) {
        call.record_response(outcome.as_ref().err());
    }
    outcome.unwrap_or_else(error_response)
}

/// Checks that the caller may make this call. Returns its method, and the encoding of its messages.
fn admit(server: &EntryPoint, request: &Request<Body>) -> Result<(Method, Option<ContentEncoding>)> {
    let path = request.uri().path();
    let method = Method::from_path(path);
    let headers = request.headers();
    let origin = RequestOrigin {
        authority: request.uri().authority().map(|authority| authority.as_str().as_bytes()),
        host: headers.get(HOST).map(HeaderValue::as_bytes),
        origin: headers.get(ORIGIN).map(HeaderValue::as_bytes),
        // Every call is a POST, for which browsers send an `Origin`.
        fetch_site: None,
    };
    server.check_origin(&origin)?;
    if !method.is_some_and(Method::is_health) {
        server.check_token(headers.get(AUTHORIZATION).and_then(|header| credentials(header.as_bytes(), "Bearer")))?;
    }
    let method = method.ok_or_else(|| api_error!(MethodNotAllowed, "there is no method {path:?}"))?;
    if let Method::Load | Method::Unload = method {
        server.check_model_control(&origin, &mut headers.keys().map(HeaderName::as_str))?;
    }
    Ok((method, ContentEncoding::from_header(headers.get(ENCODING).map(HeaderValue::as_bytes))?))
}

/// Parses `grpc-timeout`, in which `50m` is 50 milliseconds.
fn parse_timeout(text: &str) -> Option<Duration> {
    let (count, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "n" => Duration::from_nanos(1),
        "u" => Duration::from_micros(1),
        "m" => Duration::from_millis(1),
        "S" => Duration::from_secs(1),
        "M" => Duration::from_secs(60),
        "H" => Duration::from_secs(3600),
        _ => return None,
    };
    unit.checked_mul(count.parse().ok()?)
}

async fn respond(call: &GrpcCall, messages: MessageReader, active: Option<ActiveCall>) -> Result<Response<Body>> {
    let client_timeout = call.server.options.client_timeout;
    if call.method == Method::StreamInfer {
        let stream_call = call.clone();
        let chunks = ChunkStream::start(client_timeout, |queue| {
            Box::pin(async move {
                let _active = active;
                stream::serve(stream_call, messages, queue).await
            })
        });
        return Ok(streaming_response(chunks, call.response_encoding));
    }
    let (message, permit) = messages.read_only_message().await?;
    let reply = match call.method {
        Method::Infer => {
            let request = inference::decode_request(message)?;
            let (response, permit) = inference::infer(call, request, permit).await?;
            EncodedMessage::inference(response, permit)
        }
        Method::Watch => {
            let changes = health::watch(call.server.clone(), decode(message.encoded)?).then(move |change| {
                let _active = &active;
                async move { Ok(EncodedMessage::from(change).frame(None, None).await?.into_bytes()) }
            });
            return Ok(streaming_response(changes, None));
        }
        // Boxed, so that the future of an inference stays small.
        method => Box::pin(control::answer(&call.server, method, message.encoded)).await?,
    };
    let response = call.frame(reply).await?;
    Ok(if response.size() <= CHUNK_BYTES {
        streaming_response(iter([Ok(response.into_bytes())]), call.response_encoding)
    } else {
        streaming_response(response.into_chunks(client_timeout, active), call.response_encoding)
    })
}
