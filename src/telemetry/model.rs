//! The counters and histograms of one version of a model. Each is kept for `stats()`, both for the version and for the
//! whole model, and is also pushed to the application's recorder under the model's name.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use super::catalogue;
use super::series::Series;
use crate::error::{Error, ErrorKind};
use crate::process::catch_panic;
use crate::stats::{BatchHistograms, ModelStats, RequestCounts, ResponseTotals, Timing};

/// How a request ended. The order is that of [`RequestCounts::by_outcome`].
#[derive(Clone, Copy)]
pub enum Outcome {
    Succeeded,
    Invalid,
    Overloaded,
    Expired,
    Cancelled,
    Failed,
}

impl Outcome {
    pub fn of_error(kind: ErrorKind) -> Self {
        match kind {
            ErrorKind::InvalidInput => Self::Invalid,
            ErrorKind::Overloaded => Self::Overloaded,
            ErrorKind::DeadlineExceeded => Self::Expired,
            _ => Self::Failed,
        }
    }
}

/// Whose counts are read.
#[derive(Clone, Copy)]
pub enum StatsScope {
    Version,
    /// All versions, including those that have gone.
    Model,
}

/// A total that is kept for each [`StatsScope`].
#[derive(Default)]
struct Scoped<T> {
    version: T,
    model: Arc<T>,
}

impl<T: Default> Scoped<T> {
    fn for_new_version(&self) -> Self {
        Self { version: T::default(), model: self.model.clone() }
    }

    fn get(&self, scope: StatsScope) -> &T {
        match scope {
            StatsScope::Version => &self.version,
            StatsScope::Model => &self.model,
        }
    }

    fn both(&self) -> [&T; 2] {
        [&self.version, &self.model]
    }
}

/// A count that is mirrored in the application's recorder.
pub struct Counter {
    count: Scoped<AtomicU64>,
    series: Series,
}

impl Counter {
    fn new(series: Series) -> Self {
        Self { count: Scoped::default(), series }
    }

    fn for_new_version(&self) -> Self {
        Self { count: self.count.for_new_version(), series: self.series.clone() }
    }

    /// Returns the version's previous count.
    pub fn increment(&self) -> u64 {
        self.series.increment();
        self.count.model.fetch_add(1, Ordering::Relaxed);
        self.count.version.fetch_add(1, Ordering::Relaxed)
    }

    fn get(&self, scope: StatsScope) -> u64 {
        self.count.get(scope).load(Ordering::Relaxed)
    }
}

/// The metrics of one version of a model, over all its replicas.
pub struct ModelMetrics {
    /// Indexed by [`Outcome`].
    outcomes: [Counter; 6],
    totals: Scoped<Mutex<BatchTotals>>,
    responses: Scoped<Mutex<ResponseTotals>>,
    queue_seconds: Series,
    run_seconds: Series,
    batch_rows: Series,
    /// The memory of all the model's versions.
    memory_bytes: Arc<AtomicU64>,
    memory_gauge: Series,
    saturated_batches: Counter,
    pub evictions: Counter,
    pub page_ins: Counter,
    pub fallbacks: Counter,
    pub restarts: Series,
}

#[derive(Clone, Copy, Default)]
struct BatchTotals {
    queue_time: Timing,
    run_time: Timing,
    batches: u64,
    rows: u64,
    histograms: BatchHistograms,
}

impl BatchTotals {
    /// Returns the rows of the batch.
    fn add(&mut self, requests: impl Iterator<Item = (usize, Duration)>, run_time: Duration) -> u64 {
        let mut batch_rows = 0;
        for (rows, queue_time) in requests {
            batch_rows += rows as u64;
            self.queue_time.add(queue_time);
            self.run_time.add(run_time);
            self.histograms.queue_seconds.record(queue_time.as_secs_f64());
            self.histograms.run_seconds.record(run_time.as_secs_f64());
        }
        self.batches += 1;
        self.rows += batch_rows;
        self.histograms.batch_rows.record(batch_rows as f64);
        batch_rows
    }
}

impl ModelMetrics {
    /// The metrics of a model's first version.
    pub fn new(model: &str) -> Self {
        let series = |metric| Series::new(metric, &[("model", model)]);
        let requests = |(outcome, _)| Series::new(catalogue::REQUESTS, &[("model", model), ("outcome", outcome)]);
        Self {
            outcomes: RequestCounts::default().by_outcome().map(|outcome| Counter::new(requests(outcome))),
            totals: Scoped::default(),
            responses: Scoped::default(),
            queue_seconds: series(catalogue::QUEUE_SECONDS),
            run_seconds: series(catalogue::RUN_SECONDS),
            batch_rows: series(catalogue::BATCH_ROWS),
            memory_bytes: Arc::default(),
            memory_gauge: series(catalogue::MODEL_MEMORY_BYTES),
            saturated_batches: Counter::new(series(catalogue::SATURATED_BATCHES)),
            evictions: Counter::new(series(catalogue::EVICTIONS)),
            page_ins: Counter::new(series(catalogue::PAGE_INS)),
            fallbacks: Counter::new(series(catalogue::FALLBACKS)),
            restarts: series(catalogue::MODEL_RESTARTS),
        }
    }

    /// The metrics of another version of the same model. The version's counts start at 0, and the model's go on.
    pub fn for_new_version(&self) -> Self {
        Self {
            outcomes: self.outcomes.each_ref().map(Counter::for_new_version),
            totals: self.totals.for_new_version(),
            responses: self.responses.for_new_version(),
            queue_seconds: self.queue_seconds.clone(),
            run_seconds: self.run_seconds.clone(),
            batch_rows: self.batch_rows.clone(),
            memory_bytes: self.memory_bytes.clone(),
            memory_gauge: self.memory_gauge.clone(),
            saturated_batches: self.saturated_batches.for_new_version(),
            evictions: self.evictions.for_new_version(),
            page_ins: self.page_ins.for_new_version(),
            fallbacks: self.fallbacks.for_new_version(),
            restarts: self.restarts.clone(),
        }
    }

    /// Counts a batch in which an f16 value saturated. Returns true for the version's first such batch.
    pub fn count_saturation(&self) -> bool {
        self.saturated_batches.increment() == 0
    }

    /// Counts a request that was not admitted. A panic in the application's recorder does not reach the caller.
    pub fn refuse(&self, error: &Error) {
        let _ = catch_panic(|| self.count(Outcome::of_error(error.kind())));
    }

    pub fn count(&self, outcome: Outcome) {
        self.outcomes[outcome as usize].increment();
    }

    /// Records a batch that took `run_time`. `requests` gives the rows and the queue time of each request in it.
    pub fn batch(&self, requests: impl Iterator<Item = (usize, Duration)> + Clone, run_time: Duration) {
        let [batch_rows, _] = self.totals.both().map(|totals| totals.lock().add(requests.clone(), run_time));
        // The recorder is the application's code, so it runs outside the locks.
        for (_, queue_time) in requests {
            self.queue_seconds.record(queue_time.as_secs_f64());
            self.run_seconds.record(run_time.as_secs_f64());
        }
        self.batch_rows.record(batch_rows as f64);
    }

    /// Records that one replica's memory has changed `from` one number of bytes `to` another.
    pub fn resize(&self, from: u64, to: u64) {
        let change = to.wrapping_sub(from);
        let before = self.memory_bytes.fetch_add(change, Ordering::Relaxed);
        self.memory_gauge.set(before.wrapping_add(change));
    }

    /// Copies the counters into `stats`.
    pub fn fill(&self, scope: StatsScope, stats: ModelStats) -> ModelStats {
        let [succeeded, invalid, overloaded, expired, cancelled, failed] =
            self.outcomes.each_ref().map(|counter| counter.get(scope));
        let BatchTotals { queue_time, run_time, batches, rows, histograms } = *self.totals.get(scope).lock();
        ModelStats {
            requests: RequestCounts { succeeded, invalid, overloaded, expired, cancelled, failed },
            queue_time,
            run_time,
            batches,
            rows,
            histograms,
            responses: *self.responses.get(scope).lock(),
            evictions: self.evictions.get(scope),
            page_ins: self.page_ins.get(scope),
            saturated_batches: self.saturated_batches.get(scope),
            fallback_count: self.fallbacks.get(scope),
            ..stats
        }
    }
}

/// The server's own view of the requests.
#[cfg(feature = "server")]
impl ModelMetrics {
    /// Counts an invalid request that never reached the engine.
    pub fn record_rejection(&self) {
        for totals in self.responses.both() {
            totals.lock().rejected += 1;
        }
    }

    pub fn record_success(&self, latency: Duration) {
        let now = std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        for totals in self.responses.both() {
            let mut totals = totals.lock();
            totals.latency_seconds.record(latency.as_secs_f64());
            totals.latency_total += latency;
            totals.last_success = now;
        }
    }
}
