//! The state that all of a server's connections share: its options, its limits, its readiness and its shutdown phase.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::buffer_pool::BufferPool;
use super::counters::TrafficCounters;
use super::memory_limit::MemoryLimit;
use super::outgoing::ResponseLimit;
use super::repository::{ModelState, Repository, RepositoryStatus};
use super::sequences::SequenceTable;
use crate::Health;

/// The methods of [`ServerBuilder`](super::ServerBuilder) document these fields.
pub struct ServerOptions {
    pub token: Option<String>,
    pub model_control: Option<bool>,
    pub allowed_hosts: Vec<String>,
    pub strict_readiness: bool,
    pub triton_metrics: bool,
    pub max_body: usize,
    pub max_incoming: usize,
    pub max_outgoing: Option<usize>,
    pub client_timeout: Duration,
    pub idle_timeout: Duration,
    pub drain_timeout: Duration,
    pub max_connections: usize,
    pub workers: usize,
}

impl ServerOptions {
    pub fn max_outgoing(&self) -> usize {
        self.max_outgoing.unwrap_or(self.max_incoming / 2)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ShutdownPhase {
    Serving,
    /// The server still serves, but reports that it is not ready.
    Draining,
    /// Each connection closes once its requests have been answered.
    Closing,
}

pub struct ServerState {
    pub repository: Repository,
    pub sequences: SequenceTable,
    pub options: ServerOptions,
    pub traffic: TrafficCounters,
    pub started: Instant,
    /// Bounds the requests that have not reached their model's queue.
    pub incoming: Arc<MemoryLimit>,
    /// The buffers of large inputs. The pool has a sixteenth of the limit on `incoming`.
    pub buffers: Arc<BufferPool>,
    /// Bounds the responses that their clients have not read.
    pub outgoing: ResponseLimit,
    phase: watch::Sender<ShutdownPhase>,
}

impl ServerState {
    pub fn new(repository: Repository, options: ServerOptions) -> Self {
        let buffers = BufferPool::new(options.max_incoming / 16);
        repository.spawn(Box::pin(buffers.clone().free_idle_spares()));
        Self {
            repository,
            sequences: SequenceTable::default(),
            buffers,
            traffic: TrafficCounters::default(),
            started: Instant::now(),
            incoming: MemoryLimit::new(options.max_incoming, "too many large requests are arriving at once; try again"),
            outgoing: ResponseLimit::new(options.max_outgoing()),
            phase: watch::Sender::new(ShutdownPhase::Serving),
            options,
        }
    }

    /// Moves on to `phase`. The server never returns to an earlier phase.
    pub fn enter_phase(&self, phase: ShutdownPhase) {
        self.phase.send_modify(|current| *current = phase.max(*current));
    }

    /// Resolves once the server is closing.
    pub fn closing(&self) -> impl Future<Output = ()> + Send + use<> {
        let mut phase = self.phase.subscribe();
        async move { drop(phase.wait_for(|&phase| phase == ShutdownPhase::Closing).await) }
    }

    pub fn is_ready(&self) -> bool {
        self.unready_reason(&self.repository.status()).is_none()
    }

    /// The reason why a load balancer should send requests elsewhere, or `None` if the server is ready.
    pub fn unready_reason(&self, status: &RepositoryStatus) -> Option<String> {
        if *self.phase.borrow() != ShutdownPhase::Serving || status.engine.health == Health::Stopped {
            return Some("it is shutting down".into());
        }
        if status.is_starting {
            return Some("its models are loading".into());
        }
        if let Some(device) = status.engine.devices.iter().find(|device| device.health == Health::Recovering) {
            return Some(format!("{} is being rebuilt", device.id));
        }
        let mut expected = status.models.iter().filter(|model| model.affects_readiness);
        let unready = expected.clone().find(|model| !model.is_wholly_ready())?;
        let others_serve = !self.options.strict_readiness && expected.any(|model| model.state == ModelState::Ready);
        let part = if unready.state == ModelState::Ready { "a version of " } else { "" };
        (!others_serve).then(|| format!("{part}model \"{}\" cannot serve", unready.name))
    }
}
