//! The counters and histograms of one model. Each is kept for `stats()`, and also pushed to the application's recorder.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use super::catalogue;
use super::series::Series;
use crate::error::{Error, ErrorKind};
use crate::process::catch_panic;
use crate::stats::{BatchHistograms, ModelStats, RequestCounts, Timing};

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

/// A count that is mirrored in the application's recorder.
pub struct Counter {
    count: AtomicU64,
    series: Series,
}

impl Counter {
    fn new(series: Series) -> Self {
        Self { count: AtomicU64::new(0), series }
    }

    /// Returns the previous count.
    pub fn increment(&self) -> u64 {
        self.series.increment();
        self.count.fetch_add(1, Ordering::Relaxed)
    }

    fn get(&self) -> u64 {
        self.count.load(Ordering::Relaxed)
    }
}

/// The metrics of one model, over all its versions and replicas.
pub struct ModelMetrics {
    /// Indexed by [`Outcome`].
    outcomes: [Counter; 6],
    totals: Mutex<BatchTotals>,
    queue_seconds: Series,
    run_seconds: Series,
    batch_rows: Series,
    memory_bytes: AtomicU64,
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

impl ModelMetrics {
    pub fn new(model: &str) -> Self {
        let series = |metric| Series::new(metric, &[("model", model)]);
        let requests = |(outcome, _)| Series::new(catalogue::REQUESTS, &[("model", model), ("outcome", outcome)]);
        Self {
            outcomes: RequestCounts::default().by_outcome().map(|outcome| Counter::new(requests(outcome))),
            totals: Mutex::default(),
            queue_seconds: series(catalogue::QUEUE_SECONDS),
            run_seconds: series(catalogue::RUN_SECONDS),
            batch_rows: series(catalogue::BATCH_ROWS),
            memory_bytes: AtomicU64::new(0),
            memory_gauge: series(catalogue::MODEL_MEMORY_BYTES),
            saturated_batches: Counter::new(series(catalogue::SATURATED_BATCHES)),
            evictions: Counter::new(series(catalogue::EVICTIONS)),
            page_ins: Counter::new(series(catalogue::PAGE_INS)),
            fallbacks: Counter::new(series(catalogue::FALLBACKS)),
            restarts: series(catalogue::MODEL_RESTARTS),
        }
    }

    /// Counts a batch in which an f16 value saturated. Returns true for the model's first such batch.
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
        let run_seconds = run_time.as_secs_f64();
        let mut batch_rows = 0;
        let mut totals = self.totals.lock();
        for (rows, queue_time) in requests.clone() {
            batch_rows += rows as u64;
            totals.queue_time.add(queue_time);
            totals.run_time.add(run_time);
            totals.histograms.queue_seconds.record(queue_time.as_secs_f64());
            totals.histograms.run_seconds.record(run_seconds);
        }
        totals.batches += 1;
        totals.rows += batch_rows;
        totals.histograms.batch_rows.record(batch_rows as f64);
        // The recorder is the application's code, so it runs outside the lock.
        drop(totals);
        for (_, queue_time) in requests {
            self.queue_seconds.record(queue_time.as_secs_f64());
            self.run_seconds.record(run_seconds);
        }
        self.batch_rows.record(batch_rows as f64);
    }

    /// Records that one replica's memory has changed `from` one number of bytes `to` another.
    pub fn resize(&self, from: u64, to: u64) {
        let change = to.wrapping_sub(from);
        let before = self.memory_bytes.fetch_add(change, Ordering::Relaxed);
        self.memory_gauge.set(before.wrapping_add(change));
    }

    pub fn requests(&self) -> RequestCounts {
        let [succeeded, invalid, overloaded, expired, cancelled, failed] = self.outcomes.each_ref().map(Counter::get);
        RequestCounts { succeeded, invalid, overloaded, expired, cancelled, failed }
    }

    /// Copies the counters into `stats`.
    pub fn fill(&self, stats: ModelStats) -> ModelStats {
        let BatchTotals { queue_time, run_time, batches, rows, histograms } = *self.totals.lock();
        ModelStats {
            requests: self.requests(),
            queue_time,
            run_time,
            batches,
            rows,
            histograms,
            evictions: self.evictions.get(),
            page_ins: self.page_ins.get(),
            saturated_batches: self.saturated_batches.get(),
            fallback_count: self.fallbacks.get(),
            ..stats
        }
    }
}
