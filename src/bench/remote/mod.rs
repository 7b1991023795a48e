//! A client of the Open Inference Protocol, so that the load generator can drive a server instead of an engine.

mod body;
mod client;
mod grpc;
mod http;
mod infer_parameters;
mod text;
mod workers;

use std::fmt;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use hyper::header::HeaderValue;

use self::client::Client;
use self::workers::Workers;
use super::definition::ModelDefinition;
use super::endpoint::{Endpoint, NamedInputs, ResponseFuture, SendOptions, block_on};
use super::system::{ModelLocation, OpenedModel, SystemUnderTest};
use crate::collections::CollectSmall;
use crate::error::error;
use crate::protocol::{AbortOnDrop, TensorMetadata, default_worker_count, parse_datatype};
use crate::text::Task;
use crate::{Axis, Engine, EngineStats, ErrorKind, ModelStats, Result, Tensor, TensorInfo};

/// This is long because a server may load a model on its first use.
const METADATA_TIMEOUT: Duration = Duration::from_secs(600);
const STATISTICS_TIMEOUT: Duration = Duration::from_secs(1);

/// A server to put under load, with [`Scenario::run_remote`](crate::bench::Scenario::run_remote).
pub struct Remote {
    workers: Arc<Workers>,
}

/// One of a server's models.
struct RemoteModel {
    workers: Arc<Workers>,
    name: String,
    /// Over HTTP, tensors are sent as bytes if this is set, and as JSON otherwise.
    binary_tensors: bool,
    /// If this is set, requests go to the text route for the task.
    task: Option<Task>,
}

impl Remote {
    /// Creates a client of the server at `http://HOST:PORT[/PREFIX]` or `grpc://HOST:PORT`, without connecting yet.
    pub fn new(url: &str) -> Result<Self> {
        Ok(Self { workers: Arc::new(Workers::start(&Client::new(url)?, default_worker_count())?) })
    }

    /// Sends this bearer token with each call.
    pub fn token(mut self, token: &str) -> Result<Self> {
        let header = HeaderValue::try_from(format!("Bearer {token}"));
        let header = header.map_err(|_| error!(InvalidInput, "a token must be printable ASCII"))?;
        let mut client = self.client().unconnected();
        client.authorization = Some(header);
        self.workers = Arc::new(Workers::start(&client, self.workers.count())?);
        Ok(self)
    }

    /// The client for metadata and statistics.
    fn client(&self) -> &Client {
        &self.workers.first().client
    }

    /// Returns the counts of rows and batches that a model has run, if the server reports them.
    fn model_stats(&self, name: &str) -> Option<ModelStats> {
        let client = self.client();
        let fetch = pin!(async {
            match client.is_grpc {
                true => grpc::model_statistics(client, name).await,
                false => http::model_statistics(client, name).await,
            }
        });
        let versions = self.run_within(STATISTICS_TIMEOUT, fetch).ok()?;
        let mut stats = ModelStats::blank(name);
        for version in &versions {
            stats.rows = stats.rows.saturating_add(version.inference_count);
            stats.batches = stats.batches.saturating_add(version.execution_count);
        }
        (!versions.is_empty()).then_some(stats)
    }

    /// Runs `calls` on this thread. Their sockets and timers are driven by the first worker.
    fn run_within<T>(&self, limit: Duration, calls: Pin<&mut dyn Future<Output = Result<T>>>) -> Result<T> {
        let _runtime = self.workers.first().thread.handle.enter();
        let outcome = block_on(tokio::time::timeout(limit, calls));
        outcome.map_err(|_| error!(DeadlineExceeded, "{} did not answer within {limit:?}", self.client().url))?
    }
}

impl SystemUnderTest for Remote {
    fn open(&self, model: &ModelDefinition) -> Result<OpenedModel> {
        let client = self.client();
        let name = &model.name;
        let mut remote =
            RemoteModel { workers: self.workers.clone(), name: name.clone(), binary_tensors: true, task: None };
        let fetch = async {
            if model.text.is_some() {
                remote.task = Some(text::task(client, name).await?);
                return Ok(Vec::new());
            }
            if client.is_grpc {
                return grpc::model_inputs(client, name).await;
            }
            let inputs = http::model_inputs(client, name).await?;
            remote.binary_tensors = http::supports_binary_tensors(client).await;
            Ok(inputs)
        };
        let inputs = self.run_within(METADATA_TIMEOUT, pin!(fetch))?;
        Ok(OpenedModel {
            endpoint: Box::new(Arc::new(remote)),
            inputs: inputs.iter().map(tensor_info).collect_small::<Result<_>>()?,
            location: ModelLocation::Server { url: client.url.clone() },
        })
    }

    fn stats(&self, models: &[ModelDefinition]) -> EngineStats {
        let models = models.iter().map_while(|model| self.model_stats(&model.name)).collect_small();
        EngineStats { models, ..EngineStats::default() }
    }

    fn engine(&self) -> Option<&Engine> {
        None
    }
}

impl fmt::Debug for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Remote").field(&self.client().url).finish()
    }
}

/// The protocol's metadata does not name axes. A dynamic axis is named after its position, because inputs that are dynamic
/// in the same position usually share that size.
fn tensor_info(metadata: &TensorMetadata) -> Result<TensorInfo> {
    let mut axes = Vec::new();
    for (position, &size) in metadata.shape.iter().enumerate() {
        axes.push(match usize::try_from(size) {
            Ok(size) => Axis::Fixed(size),
            Err(_) => Axis::Dynamic(Some(format!("axis{position}"))),
        });
    }
    Ok(TensorInfo::new(metadata.name.clone(), parse_datatype(&metadata.datatype)?, Some(axes)))
}

impl RemoteModel {
    async fn infer(
        self: Arc<Self>,
        client: Arc<Client>,
        request: NamedInputs,
        options: SendOptions,
    ) -> Result<Vec<Tensor>> {
        let response = match self.task {
            Some(task) => text::send(&client, &self.name, task, request, options).await,
            None if client.is_grpc => grpc::infer(&client, &self.name, request, options).await,
            None => http::infer(&client, &self.name, request, options, self.binary_tensors).await,
        };
        response.map_err(|error| {
            // The protocol has one status for both a full queue and a timeout, so only the message tells them apart.
            let is_timeout = options.deadline.is_some()
                && error.kind() == ErrorKind::Overloaded
                && !error.to_string().contains("queue");
            if is_timeout { error!(DeadlineExceeded, "{error}") } else { error }
        })
    }
}

impl Endpoint for Arc<RemoteModel> {
    fn send(&self, request: &NamedInputs, options: SendOptions) -> ResponseFuture {
        let worker = self.workers.least_busy();
        let inference: ResponseFuture = Box::pin(self.clone().infer(worker.client.clone(), request.clone(), options));
        let task = AbortOnDrop(worker.thread.handle.spawn(inference));
        Box::pin(async move { task.await.map_err(|failure| error!(Internal, "the client failed: {failure}"))? })
    }

    fn is_parked(&self) -> bool {
        false
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn grpc_calls_in_flight_spread_over_a_connection_for_each_thread() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = Client::new(&format!("grpc://{}", listener.local_addr().unwrap())).unwrap();
        let workers = Arc::new(Workers::start(&client, 3).unwrap());
        let model =
            Arc::new(RemoteModel { workers: workers.clone(), name: "m".into(), binary_tensors: true, task: None });
        assert!(std::ptr::eq(workers.least_busy(), workers.first()));

        let _calls = [(); 6].map(|()| model.send(&Vec::new(), SendOptions::default()));
        assert_eq!(Arc::strong_count(&workers.least_busy().client), 1 + 2);
        for mut connection in [(); 3].map(|()| listener.accept().unwrap().0) {
            let mut preface = [0; 14];
            connection.read_exact(&mut preface).unwrap();
            assert_eq!(&preface, b"PRI * HTTP/2.0");
        }
    }
}
