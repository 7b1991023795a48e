//! One replica of a model: its queue, health and statistics, which outlast the actors that serve it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tracing::debug_span;

use super::backoff::Backoff;
use super::device::DeviceSession;
use super::id::next_id;
use super::model_source::ModelInfo;
use super::open_sequences::OpenSequences;
use crate::backend::RunnerStatus;
use crate::collections::CollectSmall;
use crate::error::Error;
use crate::options::ModelOptions;
use crate::process::{log, log_once};
use crate::scheduler::{Queue, QueuedRequest, Refusal, RequestOptions, RequestShape};
use crate::stats::{Health, ModelStats, Residency, summarize_fallbacks};
use crate::telemetry::{ModelMetrics, StatsScope, Trace};
use crate::tensor::Tensor;

/// What all replicas of one version of a model share.
#[derive(Clone)]
pub struct ModelIdentity {
    /// A version has the id of the one that it replaces. Those two may evict each other even if they are pinned.
    pub id: u64,
    pub name: String,
    pub metrics: Arc<ModelMetrics>,
}

impl ModelIdentity {
    pub fn new(name: String) -> Self {
        Self { id: next_id(), metrics: Arc::new(ModelMetrics::new(&name)), name }
    }
}

pub struct Replica {
    pub id: u64,
    /// All replicas of one version share this id.
    pub version_id: u64,
    pub model: ModelIdentity,
    pub(crate) options: ModelOptions,
    pub queue: Arc<Queue>,
    pub sequences: Arc<OpenSequences>,
    state: Mutex<ReplicaState>,
}

#[derive(Default)]
struct ReplicaState {
    health: Health,
    info: Option<Arc<ModelInfo>>,
    /// `None` until an actor has loaded the replica.
    placement: Option<Placement>,
    /// Why the replica does not run where, or as, it was asked to.
    fallbacks: Vec<String>,
    restarts: u64,
    last_failure: Option<String>,
    restart_backoff: Backoff,
    /// The count of successful requests at the latest failure.
    successes_at_failure: u64,
}

/// Where and how one actor has loaded a replica.
#[derive(Clone)]
pub struct Placement {
    pub actor: u64,
    pub session: Arc<DeviceSession>,
    pub status: RunnerStatus,
}

/// What a request's choice between replicas goes by.
pub struct ReplicaLoad {
    pub health: Health,
    pub residency: Residency,
    pub unanswered: usize,
}

impl ReplicaState {
    fn residency(&self) -> Residency {
        match &self.placement {
            Some(placement) if placement.status.parked => Residency::Parked,
            Some(_) => Residency::Resident,
            None => Residency::Registered,
        }
    }
}

/// For handles.
impl Replica {
    /// The replicas of a new version. `count` is less than `options` ask for if the engine has too few devices.
    pub(crate) fn for_version(model: &ModelIdentity, options: &ModelOptions, count: usize) -> Vec<Arc<Self>> {
        let version_id = next_id();
        let replica = || {
            Arc::new(Self {
                id: next_id(),
                version_id,
                model: model.clone(),
                options: options.clone(),
                queue: Queue::new(options, model.metrics.clone()),
                sequences: Arc::default(),
                state: Mutex::default(),
            })
        };
        std::iter::repeat_with(replica).take(count).collect_small()
    }

    pub fn name(&self) -> &str {
        &self.model.name
    }

    /// `None` until the first load has succeeded.
    pub fn info(&self) -> Option<Arc<ModelInfo>> {
        self.state.lock().info.clone()
    }

    /// Queues a request whose inputs have been checked against `info`.
    pub fn enqueue(
        &self,
        info: &ModelInfo,
        inputs: Vec<Tensor>,
        options: RequestOptions,
    ) -> Result<Arc<QueuedRequest>, Refusal> {
        let shape = if options.profile {
            RequestShape::unbatched(&inputs)
        } else {
            info.request_shape(&inputs).map_err(Refusal::Error)?
        };
        let span = Trace::new(debug_span!("infer", model = self.name()));
        let request = QueuedRequest::new(inputs, shape, options, span);
        self.queue.push(&request, self.name())?;
        Ok(request)
    }

    pub fn current_load(&self) -> ReplicaLoad {
        let unanswered = self.queue.unanswered();
        let state = self.state.lock();
        ReplicaLoad { health: state.health, residency: state.residency(), unanswered }
    }

    /// Answers the waiting requests and all later ones with `reason`. Returns the number that were waiting.
    pub fn close(&self, reason: Error) -> usize {
        self.state.lock().health = Health::Stopped;
        self.close_queue_and_sequences(reason)
    }

    pub fn stats(&self) -> ModelStats {
        let mut stats = self.model.metrics.fill(StatsScope::Version, ModelStats::blank(self.name()));
        stats.queued = self.queue.len();
        stats.sequences = self.sequences.len();
        stats.state_bytes = self.sequences.state_bytes();
        stats.precision = self.options.precision.unwrap_or(stats.precision);

        let state = self.state.lock();
        stats.health = state.health;
        stats.residency = state.residency();
        stats.restarts = state.restarts;
        stats.fallbacks = state.fallbacks.clone();
        stats.last_failure = state.last_failure.clone();
        let info = state.info.clone();
        let placement = state.placement.clone();
        drop(state);

        if let Some(info) = info {
            stats.operators = info.operators.clone();
            stats.max_batch = info.max_batch().unwrap_or(1);
            stats.unbatchable = info.batch_layout.as_ref().err().cloned();
        }
        let Some(Placement { session, status, .. }) = placement else { return stats };
        if stats.health == Health::Ready && session.status().lost {
            stats.health = Health::Recovering;
        }
        stats.device = session.device.id.clone();
        stats.device_name = session.device.name().into();
        stats.tier = status.tier;
        stats.precision = status.precision;
        stats.weight_bytes = status.weight_bytes;
        stats.working_bytes = status.device_working_bytes() + status.host_memory.bytes_now();
        stats.plans = status.plans;
        stats.untuned_plans = status.untuned_plans;
        stats.dispatches = status.dispatches;
        stats.fallbacks.extend(status.fallbacks.iter().cloned());
        stats
    }
}

/// For actors.
impl Replica {
    /// Lets the replica take requests. A lazy model is ready before any actor has loaded it.
    pub fn mark_ready(&self, info: Arc<ModelInfo>) {
        let batching = &self.options.batching;
        let expects_batches = batching.independent || !batching.padded.is_empty() || !batching.delay.is_zero();
        if expects_batches && let Err(reason) = &info.batch_layout {
            self.note_fallback(format!("its requests are not merged or padded: {reason}"));
        }
        let mut state = self.state.lock();
        state.info = Some(info);
        if self.queue.close_reason().is_none() {
            state.health = Health::Ready;
        }
    }

    /// Records that an actor has loaded the replica, for the first time or after a failure.
    pub fn mark_loaded(&self, placement: Placement, info: Arc<ModelInfo>) {
        let status = placement.status.clone();
        let mut state = self.state.lock();
        let earlier = state.placement.replace(placement);
        state.restarts += u64::from(earlier.is_some());
        drop(state);
        self.mark_ready(info);
        if earlier.is_some() {
            self.model.metrics.restarts.increment();
        }
        let earlier_bytes = earlier.map_or(0, |earlier| earlier.status.bytes());
        self.report_changes(&status, earlier_bytes, &[]);
    }

    /// Records the new status of the runner of `actor`, unless another actor serves the replica by now.
    pub fn update_status(&self, actor: u64, status: RunnerStatus) {
        let mut state = self.state.lock();
        let Some(placement) = state.placement.as_mut().filter(|placement| placement.actor == actor) else { return };
        let earlier = std::mem::replace(&mut placement.status, status.clone());
        drop(state);
        self.report_changes(&status, earlier.bytes(), &earlier.fallbacks);
    }

    /// Records that `actor` no longer serves the replica. Does nothing if another actor serves it.
    pub fn mark_recovering(&self, actor: u64, cause: &Error) {
        let mut state = self.state.lock();
        let is_serving = state.placement.as_ref().is_some_and(|placement| placement.actor == actor);
        if is_serving && state.health == Health::Ready {
            state.health = Health::Recovering;
            state.last_failure = Some(cause.to_string());
        }
    }

    /// Gives the replica up, and answers its waiting requests and all later ones with `reason`.
    pub fn mark_failed(&self, reason: Error) {
        let mut state = self.state.lock();
        if self.queue.close_reason().is_none() {
            state.health = Health::Failed;
            state.last_failure = Some(reason.to_string());
        }
        drop(state);
        self.close_queue_and_sequences(reason);
    }

    /// Counts a failure, and returns the wait before a restart. Returns `None` after `limit` restarts in a row.
    ///
    /// The count is kept here so that it outlasts a rebuild of the device. A successful request resets it. Otherwise one
    /// caller whose requests panic could take a working model away from all the others.
    pub fn next_restart_delay(&self, limit: u32, first_delay: Duration) -> Option<Duration> {
        let successes = self.queue.successes();
        let mut state = self.state.lock();
        if state.successes_at_failure != successes {
            state.successes_at_failure = successes;
            state.restart_backoff = Backoff::default();
        }
        state.restart_backoff.next_delay(Instant::now(), limit, first_delay)
    }

    /// Notes, once, why the replica does not run where or as it was asked to.
    pub fn note_fallback(&self, reason: String) {
        if !self.state.lock().fallbacks.contains(&reason) {
            self.log_fallback(&reason);
            self.model.metrics.fallbacks.increment();
            self.state.lock().fallbacks.push(reason);
        }
    }

    fn close_queue_and_sequences(&self, reason: Error) -> usize {
        let waiting = self.queue.close(reason.clone());
        self.sequences.close(&reason);
        waiting
    }

    /// Brings the metrics and the log up to date with a runner's `status`.
    fn report_changes(&self, status: &RunnerStatus, earlier_bytes: u64, earlier_fallbacks: &[String]) {
        self.model.metrics.resize(earlier_bytes, status.bytes());
        if *status.fallbacks == *earlier_fallbacks {
            return;
        }
        for reason in status.fallbacks.iter().filter(|reason| !earlier_fallbacks.contains(reason)) {
            log!(debug, model = self.name(), "{reason}");
            self.model.metrics.fallbacks.increment();
        }
        for line in summarize_fallbacks(&status.fallbacks) {
            self.log_fallback(&line);
        }
    }

    /// A version's other replicas, and its restarts, do not log the same line again.
    fn log_fallback(&self, line: &str) {
        log_once!(key: (self.version_id, line), warn, model = self.name(), "fallback: {line}");
    }
}
