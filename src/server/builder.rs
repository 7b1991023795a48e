//! [`ServerBuilder`]: the options of a server, and its start.

use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::access::allowed_name;
use super::handle::Server;
use super::listen::{self, Listeners};
use super::repository::{Loading, ModelPath, Repository, RepositoryOptions};
use super::state::{ServerOptions, ServerState};
use crate::error::ensure;
use crate::protocol::default_worker_count;
use crate::{Engine, ModelSpec, Result};

/// Durations are capped at a year, because a longer one could overflow a clock.
const MAX_DURATION: Duration = Duration::from_secs(365 * 24 * 3600);

/// Options for a new [`Server`].
#[must_use]
pub struct ServerBuilder {
    engine: Engine,
    repository: RepositoryOptions,
    options: ServerOptions,
    http: Option<SocketAddr>,
    grpc: Option<SocketAddr>,
}

impl Server {
    /// Returns a builder for a server of `engine`.
    pub fn builder(engine: &Engine) -> ServerBuilder {
        ServerBuilder::new(engine.clone())
    }
}

impl ServerBuilder {
    fn new(engine: Engine) -> Self {
        let options = ServerOptions {
            token: None,
            model_control: None,
            allowed_hosts: Vec::new(),
            strict_readiness: false,
            triton_metrics: false,
            max_body: 256 << 20,
            max_incoming: 2 << 30,
            max_outgoing: None,
            client_timeout: Duration::from_secs(30),
            idle_timeout: Duration::from_secs(300),
            drain_timeout: Duration::from_secs(30),
            max_connections: 4096,
            workers: default_worker_count(),
        };
        let repository = RepositoryOptions {
            paths: Vec::new(),
            loading: Loading::AtStart,
            watch_interval: None,
            defaults: Box::new(|spec| spec),
        };
        Self { engine, repository, options, http: None, grpc: None }
    }

    /// Adds a folder of models: loose files, `name/file`, or Triton's `name/version/file`.
    pub fn repository(mut self, folder: impl Into<PathBuf>) -> Self {
        self.repository.paths.push(ModelPath::Repository(folder.into()));
        self
    }

    /// Adds one model: a file, or a folder that holds its file or its versions.
    pub fn model(mut self, name: impl Into<String>, path: impl Into<PathBuf>) -> Self {
        self.repository.paths.push(ModelPath::Model { name: name.into(), path: path.into() });
        self
    }

    /// Adds a model that takes the text that is sent to the model `name`, which keeps its tensors. It is served as
    /// `NAME:text`. Use this for a repository's checkpoint beside its ONNX file: only a checkpoint packs its texts.
    pub fn text_model(self, name: &str, path: impl Into<PathBuf>) -> Self {
        self.model(format!("{name}{}", super::text_models::TEXT_SUFFIX), path)
    }

    /// Sets when the models are loaded. The default is [`Loading::AtStart`].
    pub fn loading(mut self, loading: Loading) -> Self {
        self.repository.loading = loading;
        self
    }

    /// Polls the models' files at this interval. A model is hot-swapped once its files have changed and then stayed the
    /// same for one interval, and is unloaded once they are gone. With [`Loading::AtStart`], new models are loaded too.
    pub fn watch(mut self, interval: Duration) -> Self {
        self.repository.watch_interval = Some(interval.min(MAX_DURATION));
        self
    }

    /// Sets default options for the models that the server loads. A model's own configuration overrides them.
    pub fn defaults(mut self, defaults: impl Fn(ModelSpec) -> ModelSpec + Send + Sync + 'static) -> Self {
        self.repository.defaults = Box::new(defaults);
        self
    }

    /// Listens for HTTP.
    pub fn http(mut self, address: SocketAddr) -> Self {
        self.http = Some(address);
        self
    }

    /// Listens for gRPC.
    pub fn grpc(mut self, address: SocketAddr) -> Self {
        self.grpc = Some(address);
        self
    }

    /// Requires `Authorization: Bearer TOKEN` on every call except the server's health checks.
    pub fn token(mut self, token: impl Into<String>) -> Self {
        self.options.token = Some(token.into());
        self
    }

    /// Sets whether clients may load and unload models. By default they may if there is a token. They also may on a
    /// loopback address that the server itself listens on, unless the call came through a proxy.
    pub fn model_control(mut self, allowed: bool) -> Self {
        self.options.model_control = Some(allowed);
        self
    }

    /// Allows a host name, such as a proxy's, for a server that listens on loopback and has no token.
    /// Calls whose `Host` or `Origin` is neither this machine nor such a name are refused.
    pub fn allow_host(mut self, name: impl Into<String>) -> Self {
        self.options.allowed_hosts.push(name.into());
        self
    }

    /// Makes the server unready if any model cannot serve, or any version of a model that has several. By default it is
    /// unready only if no model can serve.
    pub fn strict_readiness(mut self, strict: bool) -> Self {
        self.options.strict_readiness = strict;
        self
    }

    /// Adds Triton's `nv_inference_*` series to `/metrics`, for dashboards that were made for Triton.
    pub fn triton_metrics(mut self, enabled: bool) -> Self {
        self.options.triton_metrics = enabled;
        self
    }

    /// The most bytes of a request, both as it is sent and once it is decompressed; 256 MiB by default.
    pub fn max_body(mut self, bytes: u64) -> Self {
        self.options.max_body = bytes.min(isize::MAX as u64) as usize;
        self
    }

    /// The most bytes of all requests that have not reached their model's queue, counted once they are decompressed;
    /// 2 GiB by default. Further requests are refused as unavailable. A single request may exceed the limit.
    pub fn max_incoming(mut self, bytes: u64) -> Self {
        self.options.max_incoming = bytes.min(isize::MAX as u64) as usize;
        self
    }

    /// The most bytes of all responses that their clients have not read; by default half of
    /// [`max_incoming`](Self::max_incoming). Further responses are refused as unavailable, but a single one may
    /// exceed the limit. Responses of up to 64 KiB have an extra sixteenth to themselves.
    pub fn max_outgoing(mut self, bytes: u64) -> Self {
        self.options.max_outgoing = Some(bytes.min(isize::MAX as u64) as usize);
        self
    }

    /// How long a client may take to send a request's headers, and how far it may fall behind 16 KiB a second while it
    /// sends a body or reads a response. The default is 30 seconds.
    pub fn client_timeout(mut self, timeout: Duration) -> Self {
        self.options.client_timeout = timeout.min(MAX_DURATION);
        self
    }

    /// How long a connection stays open without a request; five minutes by default.
    pub fn idle_timeout(mut self, timeout: Duration) -> Self {
        self.options.idle_timeout = timeout.min(MAX_DURATION);
        self
    }

    /// How long [`Server::shutdown`] waits for answers, in whole seconds; 30 by default.
    pub fn drain_timeout(mut self, timeout: Duration) -> Self {
        self.options.drain_timeout = timeout.min(MAX_DURATION);
        self
    }

    /// The most open connections, 4,096 by default, rounded up to the same number for each worker. Further ones wait
    /// to be accepted.
    pub fn max_connections(mut self, connections: usize) -> Self {
        self.options.max_connections = connections;
        self
    }

    /// The threads that serve connections. The default is one for every two cores, and eight at most.
    pub fn workers(mut self, threads: usize) -> Self {
        self.options.workers = threads;
        self
    }

    /// Binds the addresses and begins to load the models. This does not wait for the loads, and a load that fails is not
    /// an error here: see [`Server::is_ready`]. It is safe to call inside an async task.
    ///
    /// Fails with `Io` for an address that cannot be bound, and with `NotFound` for a path that does not exist.
    pub fn start(self) -> Result<Server> {
        let Self { engine, repository, mut options, http, grpc } = self;
        for name in &mut options.allowed_hosts {
            *name = allowed_name(name)?;
        }
        let is_token = |token: &String| !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(options.token.iter().all(is_token), InvalidInput, "a token must be one word of printable ASCII");
        ensure!((1..=512).contains(&options.workers), InvalidInput, "a server needs from 1 to 512 workers");
        ensure!(options.max_connections > 0, InvalidInput, "a server must take at least 1 connection");
        let times = [Some(options.client_timeout), Some(options.idle_timeout), repository.watch_interval];
        ensure!(!times.contains(&Some(Duration::ZERO)), InvalidInput, "a timeout or an interval must not be zero");

        let http = http.map(listen::bind).transpose()?;
        let grpc = grpc.map(listen::bind).transpose()?;
        let state = Arc::new(ServerState::new(Repository::open(engine, repository)?, options));
        Ok(Server { listeners: Arc::new(Listeners::start(&state, http, grpc)?), state })
    }
}

/// The token is left out.
impl fmt::Debug for ServerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServerBuilder").field("paths", &self.repository.paths).finish_non_exhaustive()
    }
}
