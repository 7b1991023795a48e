//! The options of a server, and its start.

use std::fmt;
use std::net::SocketAddr;
use std::num::NonZero;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::Server;
use super::access::allowed_name;
use super::front::{Settings, Shared};
use super::listen::{self, Listeners};
use super::repository::{Loading, Policy, Repository, Source};
use crate::error::ensure;
use crate::{Engine, ModelSpec, Result};

/// A longer limit could overflow a clock.
const A_YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

/// Options for a new [`Server`].
#[must_use]
pub struct ServerBuilder {
    engine: Engine,
    policy: Policy,
    settings: Settings,
    http: Option<SocketAddr>,
    grpc: Option<SocketAddr>,
}

impl ServerBuilder {
    pub(super) fn new(engine: Engine) -> Self {
        let settings = Settings {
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
            workers: std::thread::available_parallelism().map_or(1, NonZero::get).div_ceil(2).min(8),
        };
        let policy =
            Policy { sources: Vec::new(), loading: Loading::AtStart, watch: None, defaults: Box::new(|it| it) };
        Self { engine, policy, settings, http: None, grpc: None }
    }

    /// Adds a folder of models: loose files, `name/file`, or Triton's `name/version/file`.
    pub fn repository(mut self, folder: impl Into<PathBuf>) -> Self {
        self.policy.sources.push(Source::Repository(folder.into()));
        self
    }

    /// Adds one model: a file, or a folder that holds its file or its versions.
    pub fn model(mut self, name: impl Into<String>, path: impl Into<PathBuf>) -> Self {
        self.policy.sources.push(Source::Model(name.into(), path.into()));
        self
    }

    /// When those models are loaded; by default at the start.
    pub fn loading(mut self, loading: Loading) -> Self {
        self.policy.loading = loading;
        self
    }

    /// Looks at their files this often. A model is swapped once its files have changed and then stayed the same for one
    /// interval, and unloaded once they are gone. With [`Loading::AtStart`], new ones are loaded.
    pub fn watch(mut self, interval: Duration) -> Self {
        self.policy.watch = Some(interval.min(A_YEAR));
        self
    }

    /// Sets options for all those models. A model's own configuration overrides them.
    pub fn defaults(mut self, defaults: impl Fn(ModelSpec) -> ModelSpec + Send + Sync + 'static) -> Self {
        self.policy.defaults = Box::new(defaults);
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

    /// Demands `Authorization: Bearer TOKEN` of every call but those for the server's health.
    pub fn token(mut self, token: impl Into<String>) -> Self {
        self.settings.token = Some(token.into());
        self
    }

    /// Whether clients may load and unload models. By default they may if there is a token, and on a loopback address
    /// that the server itself listens on, unless the call came through a proxy.
    pub fn model_control(mut self, allowed: bool) -> Self {
        self.settings.model_control = Some(allowed);
        self
    }

    /// Adds a name by which clients and web pages may call a loopback address that has no token, such as a proxy's.
    /// Calls whose `Host` or `Origin` is neither this machine nor such a name are refused.
    pub fn allow_host(mut self, name: impl Into<String>) -> Self {
        self.settings.allowed_hosts.push(name.into());
        self
    }

    /// Whether one model that cannot serve makes the server unready. By default that takes all of them.
    pub fn strict_readiness(mut self, strict: bool) -> Self {
        self.settings.strict_readiness = strict;
        self
    }

    /// Whether `/metrics` also has Triton's `nv_inference_*` series, for dashboards that were made for it.
    pub fn triton_metrics(mut self, enabled: bool) -> Self {
        self.settings.triton_metrics = enabled;
        self
    }

    /// The most bytes of a request, both as it is sent and once it is decompressed; 256 MiB by default.
    pub fn max_body(mut self, bytes: u64) -> Self {
        self.settings.max_body = bytes.min(isize::MAX as u64) as usize;
        self
    }

    /// The most bytes of all requests that have not reached their model's queue, counted once they are decompressed;
    /// 2 GiB by default. Further ones are refused as unavailable, but one that is alone may be larger.
    pub fn max_incoming(mut self, bytes: u64) -> Self {
        self.settings.max_incoming = bytes.min(isize::MAX as u64) as usize;
        self
    }

    /// The most bytes of all answers that their clients have not read; by default half of
    /// [`max_incoming`](Self::max_incoming). Further ones are refused as unavailable, but one that is alone may be
    /// larger. Answers of up to 64 KiB have another sixteenth to themselves.
    pub fn max_outgoing(mut self, bytes: u64) -> Self {
        self.settings.max_outgoing = Some(bytes.min(isize::MAX as u64) as usize);
        self
    }

    /// How long a client may take over a request's head, or fall behind 16 KiB a second in sending a body or in reading
    /// an answer; 30 seconds by default.
    pub fn client_timeout(mut self, timeout: Duration) -> Self {
        self.settings.client_timeout = timeout.min(A_YEAR);
        self
    }

    /// How long a connection stays open without a request; five minutes by default.
    pub fn idle_timeout(mut self, timeout: Duration) -> Self {
        self.settings.idle_timeout = timeout.min(A_YEAR);
        self
    }

    /// How long [`Server::shutdown`] waits for answers, in whole seconds; 30 by default.
    pub fn drain_timeout(mut self, timeout: Duration) -> Self {
        self.settings.drain_timeout = timeout.min(A_YEAR);
        self
    }

    /// The most open connections, 4,096 by default, rounded up to the same number for each worker. Further ones wait
    /// to be accepted.
    pub fn max_connections(mut self, connections: usize) -> Self {
        self.settings.max_connections = connections;
        self
    }

    /// The threads that serve connections. The default is one for every two cores, and eight at most.
    pub fn workers(mut self, threads: usize) -> Self {
        self.settings.workers = threads;
        self
    }

    /// Binds its addresses and begins to load its models. It does not wait for them, and a model that fails to load is
    /// no error here: see [`Server::is_ready`]. It may be called inside a task.
    ///
    /// Fails with `Io` for an address that cannot be bound, and with `NotFound` for a path that does not exist.
    pub fn start(self) -> Result<Server> {
        let Self { engine, policy, mut settings, http, grpc } = self;
        settings.allowed_hosts = settings.allowed_hosts.iter().map(|name| allowed_name(name)).collect::<Result<_>>()?;
        let is_token = |token: &String| !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(settings.token.iter().all(is_token), InvalidInput, "a token must be one word of printable ASCII");
        ensure!((1..=512).contains(&settings.workers), InvalidInput, "a server needs from 1 to 512 workers");
        ensure!(settings.max_connections > 0, InvalidInput, "a server must take at least 1 connection");
        let times = [Some(settings.client_timeout), Some(settings.idle_timeout), policy.watch];
        ensure!(!times.contains(&Some(Duration::ZERO)), InvalidInput, "a timeout or an interval must not be zero");

        let http = http.map(listen::bind).transpose()?;
        let grpc = grpc.map(listen::bind).transpose()?;
        let shared = Arc::new(Shared::new(Repository::open(engine, policy)?, settings));
        Ok(Server { listeners: Arc::new(Listeners::start(&shared, http, grpc)?), shared })
    }
}

/// Leaves out the token.
impl fmt::Debug for ServerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServerBuilder").field("sources", &self.policy.sources).finish_non_exhaustive()
    }
}
