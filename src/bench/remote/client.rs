//! One thread's connections to a server: a pool of keep-alive HTTP/1.1 connections, or one HTTP/2 connection for gRPC.
//!
//! This uses hyper's connections directly. The general client of hyper-util would add its pool and both protocols'
//! negotiation to every build of this crate, for a client that only ever talks to one address.

use std::error::Error as StdError;
use std::pin::Pin;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper::header::{HOST, HeaderValue};
use hyper::{Request, Response, StatusCode, Uri};
use parking_lot::Mutex;
use prost::bytes::Bytes;
use tokio::net::TcpStream;
use tonic::body::Body;

use crate::error::{bail, error};
use crate::protocol::{BoxedSocket, MAX_FRAME_BYTES, STREAM_WINDOW_BYTES, boxed_socket};
use crate::{Error, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub type TransportError = Box<dyn StdError + Send + Sync>;

pub struct Client {
    /// The URL as it was given, without a final slash.
    pub url: String,
    pub is_grpc: bool,
    pub authorization: Option<HeaderValue>,
    /// `HOST:PORT`.
    pub address: String,
    /// The path of the URL, which goes in front of every route.
    pub path_prefix: String,
    idle_http1: Mutex<Vec<http1::SendRequest<Body>>>,
    /// The lock is held while connecting, so that concurrent calls share one connection.
    http2: tokio::sync::Mutex<Option<http2::SendRequest<Body>>>,
}

impl Client {
    pub fn new(url: &str) -> Result<Self> {
        let uri = url.parse::<Uri>().unwrap_or_default();
        let (Some(scheme @ ("http" | "grpc")), Some(host), None) = (uri.scheme_str(), uri.host(), uri.query()) else {
            bail!(InvalidInput, "\"{url}\" is not a server; write http://HOST:PORT or grpc://HOST:PORT");
        };
        Ok(Self {
            url: url.trim_end_matches('/').to_owned(),
            is_grpc: scheme == "grpc",
            authorization: None,
            address: format!("{host}:{}", uri.port_u16().unwrap_or(80)),
            path_prefix: uri.path().trim_end_matches('/').to_owned(),
            idle_http1: Mutex::default(),
            http2: tokio::sync::Mutex::default(),
        })
    }

    /// Returns a client of the same server, with no connections yet.
    pub fn unconnected(&self) -> Self {
        Self {
            url: self.url.clone(),
            is_grpc: self.is_grpc,
            authorization: self.authorization.clone(),
            address: self.address.clone(),
            path_prefix: self.path_prefix.clone(),
            idle_http1: Mutex::default(),
            http2: tokio::sync::Mutex::default(),
        }
    }

    /// Sends a request on an idle connection or else on a new one, and reads the whole response.
    pub async fn send_http1(&self, mut request: Request<Body>) -> Result<Response<Bytes>, TransportError> {
        request.headers_mut().insert(HOST, HeaderValue::from_str(&self.address)?);
        loop {
            let idle = self.idle_http1.lock().pop();
            let is_reused = idle.is_some();
            let mut sender = match idle {
                Some(sender) => sender,
                None => {
                    let (sender, connection) = http1::handshake(self.connect().await?).await?;
                    spawn(Box::pin(async { drop(connection.await) }));
                    sender
                }
            };
            // The server may have closed an idle connection. A request that was not sent is tried on the next.
            if is_reused && sender.ready().await.is_err() {
                continue;
            }
            match sender.try_send_request(request).await {
                Ok(response) => {
                    let (head, body) = response.into_parts();
                    let body = body.collect().await?.to_bytes();
                    self.idle_http1.lock().push(sender);
                    return Ok(Response::from_parts(head, body));
                }
                Err(mut failure) => match failure.take_message() {
                    Some(unsent) if is_reused => request = unsent,
                    _ => return Err(failure.into_error().into()),
                },
            }
        }
    }

    /// Sends a request on the shared connection. If that closes before the request is sent, one new connection is tried.
    pub async fn send_http2(&self, mut request: Request<Body>) -> Result<Response<Incoming>, TransportError> {
        let mut may_retry = true;
        loop {
            match self.http2_sender().await?.try_send_request(request).await {
                Ok(response) => return Ok(response),
                Err(mut failure) => match failure.take_message() {
                    Some(unsent) if may_retry => request = unsent,
                    _ => return Err(failure.into_error().into()),
                },
            }
            may_retry = false;
        }
    }

    async fn http2_sender(&self) -> Result<http2::SendRequest<Body>, TransportError> {
        let mut shared = self.http2.lock().await;
        if let Some(sender) = &*shared
            && !sender.is_closed()
        {
            return Ok(sender.clone());
        }
        let mut builder = http2::Builder::new(BoxingExecutor);
        builder
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(2 * STREAM_WINDOW_BYTES)
            .max_frame_size(MAX_FRAME_BYTES);
        let (sender, connection) = builder.handshake(self.connect().await?).await?;
        spawn(Box::pin(async { drop(connection.await) }));
        *shared = Some(sender.clone());
        Ok(sender)
    }

    async fn connect(&self) -> Result<BoxedSocket, TransportError> {
        let stream = tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect(self.address.as_str())).await??;
        stream.set_nodelay(true)?;
        Ok(boxed_socket(stream))
    }

    /// Describes a response whose `status` is not 200.
    pub fn http_error(&self, status: StatusCode, cause: &str) -> Error {
        match status {
            StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS => error!(Overloaded, "{cause}"),
            _ => error!(ModelUnavailable, "{} answered {status}: {cause}", self.url),
        }
    }

    /// Describes a failure to talk to the server. Only its innermost cause says anything useful.
    pub fn io_error(&self, failure: &(dyn StdError + 'static)) -> Error {
        let mut cause = failure;
        while let Some(source) = cause.source() {
            cause = source;
        }
        error!(Io, "{}: {cause}", self.url)
    }
}

/// Spawns a task on the current runtime. Tasks are boxed, so that tokio's task code is compiled only once for them.
fn spawn(task: Pin<Box<dyn Future<Output = ()> + Send>>) {
    tokio::spawn(task);
}

#[derive(Clone)]
struct BoxingExecutor;

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for BoxingExecutor {
    fn execute(&self, task: F) {
        spawn(Box::pin(task));
    }
}
