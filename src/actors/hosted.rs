//! One replica of a model as its handles see it: all that outlasts the actors that serve it. Plain data behind short locks.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use tracing::debug_span;

use super::blueprint::Description;
use super::generation::Generation;
use super::queue::{Queue, Refusal};
use super::stacking::Form;
use super::ticket::{Terms, Ticket};
use crate::backend::RunnerStatus;
use crate::error::Error;
use crate::options::ModelOptions;
use crate::process::log;
use crate::stats::{Health, ModelStats, Residency};
use crate::telemetry::ModelMetrics;
use crate::telemetry::Trace;
use crate::tensor::Tensor;

pub struct Hosted {
    pub name: String,
    /// Tells this replica from any other.
    pub(super) serial: u64,
    /// The same for the replicas of one version.
    pub(super) family: u64,
    pub(super) options: ModelOptions,
    pub(super) queue: Arc<Queue>,
    pub(super) meters: Arc<ModelMetrics>,
    standing: Mutex<Standing>,
}

#[derive(Default)]
struct Standing {
    health: Health,
    description: Option<Arc<Description>>,
    /// `None` until an actor has loaded it.
    seat: Option<Seat>,
    /// Why the model is not on the device that it would have gone to.
    detours: Vec<String>,
    restarts: u64,
    last_failure: Option<String>,
}

impl Standing {
    fn residency(&self) -> Residency {
        match &self.seat {
            Some(seat) if seat.status.parked => Residency::Parked,
            Some(_) => Residency::Resident,
            None => Residency::Registered,
        }
    }
}

/// A model as one actor has loaded it.
#[derive(Clone)]
pub struct Seat {
    /// The serial number of that actor.
    pub instance: u64,
    pub generation: Arc<Generation>,
    pub description: Arc<Description>,
    pub status: RunnerStatus,
}

impl Hosted {
    /// `count` replicas, which is fewer than `options` ask for if the engine has too few devices.
    pub(crate) fn replicas(
        name: &str,
        options: ModelOptions,
        meters: &Arc<ModelMetrics>,
        count: usize,
    ) -> Vec<Arc<Self>> {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let family = SERIAL.fetch_add(count as u64, Ordering::Relaxed);
        let replica = |serial| {
            let queue = Queue::new(&options);
            let name = name.into();
            let options = options.clone();
            let meters = meters.clone();
            Arc::new(Self { name, serial, family, options, queue, meters, standing: Mutex::default() })
        };
        (family..).take(count).map(replica).collect()
    }

    /// `None` until the first load has succeeded.
    pub fn description(&self) -> Option<Arc<Description>> {
        self.standing.lock().description.clone()
    }

    /// Queues a request whose inputs have passed the checks of `description`.
    pub fn submit(&self, description: &Description, inputs: Vec<Tensor>, terms: Terms) -> Result<Arc<Ticket>, Refusal> {
        let form =
            if terms.profiled { Form::whole(&inputs) } else { description.form(&inputs).map_err(Refusal::Error)? };
        let span = Trace::new(debug_span!("infer", model = self.name));
        let ticket = Ticket::new(inputs, form, terms, span, self.queue.clone(), self.meters.clone());
        self.queue.push(&ticket, &self.name).map(|()| ticket)
    }

    /// Its health, where its weights are, and how many of its requests have no answer yet.
    pub fn load(&self) -> (Health, Residency, usize) {
        let open = self.queue.activity().0;
        let standing = self.standing.lock();
        (standing.health, standing.residency(), open)
    }

    /// Turns new requests away, and calls `when_drained` once the others have their answers.
    pub fn retire(&self, when_drained: impl FnOnce() + Send + 'static) {
        self.queue.retire(when_drained);
    }

    /// Answers the waiting requests and all later ones with `reason`, and counts the former.
    pub fn close(&self, reason: Error) -> usize {
        self.standing.lock().health = Health::Stopped;
        self.queue.close(reason)
    }

    pub fn stats(&self) -> ModelStats {
        let mut stats = self.meters.fill(ModelStats::blank(&self.name));
        stats.queued = self.queue.len();
        stats.precision = self.options.precision.unwrap_or(stats.precision);

        let standing = self.standing.lock();
        stats.health = standing.health;
        stats.residency = standing.residency();
        stats.restarts = standing.restarts;
        stats.fallbacks = standing.detours.clone();
        stats.last_failure = standing.last_failure.clone();
        let description = standing.description.clone();
        let seat = standing.seat.clone();
        drop(standing);

        if let Some(Description { operators, stacking, .. }) = description.as_deref() {
            stats.operators = operators.clone();
            stats.max_batch = stacking.as_ref().map_or(1, |stacking| stacking.max_rows);
            stats.unbatchable = stacking.as_ref().err().cloned();
        }
        let Some(Seat { generation, status, .. }) = seat else { return stats };
        if stats.health == Health::Ready && generation.status().lost {
            stats.health = Health::Recovering;
        }
        stats.device = generation.identity.id.clone();
        stats.device_name = generation.identity.name().into();
        stats.tier = status.tier;
        stats.precision = status.precision;
        stats.weight_bytes = status.weight_bytes;
        stats.working_bytes = status.device_working_bytes() + status.host_memory.bytes_now();
        stats.plans = status.plans;
        stats.dispatches = status.dispatches;
        stats.fallbacks.extend(status.fallbacks.iter().cloned());
        stats
    }

    /// The model is known, and takes requests.
    pub(super) fn register(&self, description: Arc<Description>) {
        let batching = &self.options.batching;
        let expects_batches = batching.independent || !batching.padded.is_empty() || !batching.delay.is_zero();
        if let Some(reason) = description.stacking.as_ref().err().filter(|_| expects_batches) {
            self.detour(format!("its requests are not merged or padded: {reason}"));
        }
        let mut standing = self.standing.lock();
        standing.description = Some(description);
        if self.queue.closed().is_none() {
            standing.health = Health::Ready;
        }
    }

    /// An actor has loaded the model, for the first time or anew.
    pub(super) fn seat(&self, seat: Seat) {
        let status = seat.status.clone();
        let description = seat.description.clone();
        let mut standing = self.standing.lock();
        let earlier = standing.seat.replace(seat);
        standing.restarts += u64::from(earlier.is_some());
        drop(standing);
        self.register(description);
        if earlier.is_some() {
            self.meters.restarts.increment();
        }
        self.announce(&status, earlier.map_or(0, |earlier| earlier.status.bytes()), &[]);
    }

    /// Takes the new status of the runner of `instance`, unless another actor has the seat by now.
    pub(super) fn update(&self, instance: u64, status: RunnerStatus) {
        let mut standing = self.standing.lock();
        let Some(seat) = standing.seat.as_mut().filter(|seat| seat.instance == instance) else { return };
        let before = std::mem::replace(&mut seat.status, status.clone());
        drop(standing);
        self.announce(&status, before.bytes(), &before.fallbacks);
    }

    /// The model no longer serves from `instance`, if it did.
    pub(super) fn unseat(&self, instance: u64, cause: &Error) {
        let mut standing = self.standing.lock();
        if standing.health == Health::Ready && standing.seat.as_ref().is_some_and(|seat| seat.instance == instance) {
            standing.health = Health::Recovering;
            standing.last_failure = Some(cause.to_string());
        }
    }

    pub(super) fn give_up(&self, reason: Error) {
        let mut standing = self.standing.lock();
        if self.queue.closed().is_none() {
            standing.health = Health::Failed;
            standing.last_failure = Some(reason.to_string());
        }
        drop(standing);
        self.queue.close(reason);
    }

    /// Notes why the model is not where, or not as, it would have been.
    pub(super) fn detour(&self, reason: String) {
        if !self.standing.lock().detours.contains(&reason) {
            self.fall_back(&reason);
            self.standing.lock().detours.push(reason);
        }
    }

    fn announce(&self, status: &RunnerStatus, bytes_before: u64, known: &[String]) {
        self.meters.resize(bytes_before, status.bytes());
        status.fallbacks.iter().filter(|reason| !known.contains(reason)).for_each(|reason| self.fall_back(reason));
    }

    fn fall_back(&self, reason: &str) {
        log!(warn, model = self.name, "fallback: {reason}");
        self.meters.fallbacks.increment();
    }
}
