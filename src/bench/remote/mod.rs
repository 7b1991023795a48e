//! A client of any server of the Open Inference Protocol, for the traffic to go to in place of an engine.

mod grpc;
mod http;

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hyper::Uri;
use hyper::header::HeaderValue;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use prost::Message;
use serde::de::DeserializeOwned;
use tokio::runtime::Handle;

use super::endpoint::{Call, Endpoint, Request, Terms, wait};
use super::host::{Host, Opened, Place};
use super::plan::ModelPlan;
use crate::error::{bail, error};
use crate::protocol::{AbortOnDrop, ModelMetadata, StatisticsResponse, TaskThread, TensorMetadata, parse_datatype};
use crate::{Axis, Engine, EngineStats, Error, ErrorKind, ModelStats, Priority, Result, TensorInfo};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A model may be loaded on its first use.
const METADATA_TIMEOUT: Duration = Duration::from_secs(600);
const STATISTICS_TIMEOUT: Duration = Duration::from_secs(1);

/// A server to put under load, with [`Scenario::run_remote`](super::Scenario::run_remote).
pub struct Remote {
    link: Link,
    thread: TaskThread,
}

#[derive(Clone)]
struct Link {
    /// As it was given, without a final slash.
    url: String,
    is_grpc: bool,
    authorization: Option<HeaderValue>,
    client: Client<HttpConnector, tonic::body::Body>,
}

/// One of its models.
struct Served {
    link: Link,
    name: String,
    /// Whether tensors go over HTTP as bytes, and not as JSON.
    binary: bool,
    thread: Handle,
}

impl Remote {
    /// The server at `http://HOST:PORT[/PREFIX]` or `grpc://HOST:PORT`. It does not connect yet.
    pub fn new(url: &str) -> Result<Self> {
        let uri = url.parse::<Uri>().ok().filter(|uri| uri.host().is_some() && uri.query().is_none());
        let is_grpc = match uri.as_ref().and_then(Uri::scheme_str) {
            Some("http") => false,
            Some("grpc") => true,
            _ => bail!(InvalidInput, "\"{url}\" is not a server; write http://HOST:PORT or grpc://HOST:PORT"),
        };
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
        let client = Client::builder(TokioExecutor::new()).http2_only(is_grpc).build(connector);
        let link = Link { url: url.trim_end_matches('/').into(), is_grpc, authorization: None, client };
        Ok(Self { link, thread: TaskThread::start("vkserve-bench")? })
    }

    /// Sends this bearer token with each call.
    pub fn token(mut self, token: &str) -> Result<Self> {
        let value = HeaderValue::try_from(format!("Bearer {token}"));
        self.link.authorization = Some(value.map_err(|_| error!(InvalidInput, "a token must be printable ASCII"))?);
        Ok(self)
    }

    /// The rows and the batches that a model has run, if the server tells.
    fn batches(&self, name: &str) -> Option<(u64, u64)> {
        let link = self.link.clone();
        let name = name.to_owned();
        let ask = async move { link.about::<StatisticsResponse>(&name, ("/stats", "ModelStatistics")).await };
        let statistics = self.ask(STATISTICS_TIMEOUT, ask);
        let versions = statistics.ok()?.model_stats.into_iter().map(|it| (it.inference_count, it.execution_count));
        versions.reduce(|a, b| (a.0.saturating_add(b.0), a.1.saturating_add(b.1)))
    }

    fn ask<T: Send + 'static>(
        &self,
        limit: Duration,
        call: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let late = error!(DeadlineExceeded, "{} did not answer within {limit:?}", self.link.url);
        wait(start(&self.thread.handle, async move { tokio::time::timeout(limit, call).await.unwrap_or(Err(late)) }))
    }
}

impl Host for Remote {
    fn open(&self, model: &ModelPlan) -> Result<Opened> {
        let link = self.link.clone();
        let name = model.name.clone();
        let thread = self.thread.handle.clone();
        let (served, metadata) = self.ask(METADATA_TIMEOUT, async move {
            let metadata: ModelMetadata = link.about(&name, ("", "ModelMetadata")).await?;
            let binary = link.is_grpc || http::takes_bytes(&link).await;
            Ok((Served { link, name, binary, thread }, metadata))
        })?;
        let describe = |TensorMetadata { name, datatype, shape }| {
            // Metadata names no axes. Inputs whose axes are free in the same place mostly share their sizes.
            let axis =
                |(at, size): (_, i64)| size.try_into().map_or(Axis::Dynamic(Some(format!("axis{at}"))), Axis::Fixed);
            Ok(TensorInfo::new(
                name,
                parse_datatype(&datatype)?,
                Some(shape.into_iter().enumerate().map(axis).collect()),
            ))
        };
        let inputs = metadata.inputs.into_iter().map(describe).collect::<Result<_>>()?;
        Ok(Opened { endpoint: Box::new(Arc::new(served)), inputs, place: Place::Server(self.link.url.clone()) })
    }

    fn stats(&self, models: &[ModelPlan]) -> EngineStats {
        let stats = |model: &ModelPlan| {
            let (rows, batches) = self.batches(&model.name)?;
            Some(ModelStats { rows, batches, ..ModelStats::blank(&model.name) })
        };
        EngineStats { models: models.iter().map_while(stats).collect(), ..EngineStats::default() }
    }

    fn engine(&self) -> Option<&Engine> {
        None
    }
}

impl fmt::Debug for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Remote").field(&self.link.url).finish()
    }
}

impl Endpoint for Arc<Served> {
    fn send(&self, request: &Request, terms: Terms) -> Call {
        let served = self.clone();
        let request = request.clone();
        Box::pin(start(&self.thread, async move {
            let level =
                terms.priority.filter(|&it| it != Priority::Normal).map(|it| if it == Priority::High { 1 } else { 3 });
            let left =
                terms.deadline.map(|end| end.saturating_duration_since(Instant::now()).as_micros().max(1) as i64);
            let parameters = [("priority", level), ("timeout", left)].into_iter().filter_map(|it| Some((it.0, it.1?)));
            let parameters = parameters.collect();
            let answer = match served.link.is_grpc {
                true => grpc::infer(&served, request, parameters).await,
                false => http::infer(&served, request, parameters).await,
            };
            // The protocol has one status for a full queue and for a timeout.
            let is_late = |error: &Error| error.kind() == ErrorKind::Overloaded && !error.to_string().contains("queue");
            answer.map_err(|it| if left.is_some() && is_late(&it) { error!(DeadlineExceeded, "{it}") } else { it })
        }))
    }

    fn is_parked(&self) -> bool {
        false
    }
}

impl Link {
    /// `route` is the end of the path for HTTP, and the method for gRPC.
    async fn about<M: Message + DeserializeOwned + Default>(&self, model: &str, route: (&str, &str)) -> Result<M> {
        if self.is_grpc { grpc::about(self, route.1, model).await } else { http::about(self, model, route.0).await }
    }

    fn uri(&self, path: &str) -> Result<Uri> {
        let rest = self.url.split_once("://").unwrap_or_default().1;
        format!("http://{rest}{path}").parse().map_err(|failure| self.broken(&failure))
    }

    /// With the innermost cause, which is the one that tells something.
    fn broken(&self, failure: &(dyn std::error::Error + 'static)) -> Error {
        let cause = std::iter::successors(Some(failure), |failure| failure.source()).last().unwrap_or(failure);
        error!(Io, "{}: {cause}", self.url)
    }
}

/// Runs `call` on the client's thread, until it is dropped.
fn start<T: Send + 'static, F>(thread: &Handle, call: F) -> impl Future<Output = Result<T>> + Send + use<T, F>
where
    F: Future<Output = Result<T>> + Send + 'static,
{
    let task = AbortOnDrop(thread.spawn(call));
    async move { task.await.map_err(|failure| error!(Internal, "the client failed: {failure}"))? }
}
