//! The engine's own counters, and their mirror in `metrics`.
//!
//! A `metrics` handle stays inert if it was made before the host installed its recorder. So only keys are kept, and
//! each use looks its series up, which costs next to nothing without a recorder.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use metrics::{Key, Label, Level, Metadata, with_recorder};
use parking_lot::Mutex;

use crate::error::{Error, ErrorKind};
use crate::process::catch_panic;
use crate::stats::{ModelStats, RequestCounts, Timing};

static METADATA: Metadata<'static> = Metadata::new("vkserve", Level::INFO, None);

/// One series in the host's recorder.
pub struct Series(Key);

impl Series {
    pub fn new(name: &'static str, labels: &[(&'static str, &str)]) -> Self {
        let labels: Vec<_> = labels.iter().map(|&(key, value)| Label::new(key, Arc::<str>::from(value))).collect();
        Self(Key::from_parts(name, labels))
    }

    pub fn increment(&self) {
        with_recorder(|recorder| recorder.register_counter(&self.0, &METADATA).increment(1));
    }

    pub fn set(&self, value: u64) {
        with_recorder(|recorder| recorder.register_gauge(&self.0, &METADATA).set(value as f64));
    }

    fn record(&self, value: f64) {
        with_recorder(|recorder| recorder.register_histogram(&self.0, &METADATA).record(value));
    }
}

/// How a request ended.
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
    const NAMES: [&str; 6] = ["succeeded", "invalid", "overloaded", "expired", "cancelled", "failed"];

    pub fn of_error(kind: ErrorKind) -> Self {
        match kind {
            ErrorKind::InvalidInput => Self::Invalid,
            ErrorKind::Overloaded => Self::Overloaded,
            ErrorKind::DeadlineExceeded => Self::Expired,
            _ => Self::Failed,
        }
    }
}

/// A count of ours, and its mirror.
pub struct Counter(AtomicU64, Series);

impl Counter {
    /// Returns the count before.
    pub fn increment(&self) -> u64 {
        self.1.increment();
        self.0.fetch_add(1, Ordering::Relaxed)
    }

    fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// What is measured of one model, in all its versions and replicas.
pub struct ModelMetrics {
    outcomes: [Counter; Outcome::NAMES.len()],
    runs: Mutex<Runs>,
    /// Time in the queue, time in the run, and rows in a batch.
    histograms: [Series; 3],
    memory: (AtomicU64, Series),
    pub evictions: Counter,
    pub page_ins: Counter,
    saturated_batches: Counter,
    pub restarts: Series,
    pub fallbacks: Series,
}

#[derive(Clone, Copy, Default)]
struct Runs {
    queue_time: Timing,
    run_time: Timing,
    batches: u64,
    rows: u64,
}

impl ModelMetrics {
    pub fn new(model: &str) -> Self {
        let series = |name| Series::new(name, &[("model", model)]);
        let requests = |outcome| Series::new("vkserve_requests_total", &[("model", model), ("outcome", outcome)]);
        let counter = |series| Counter(AtomicU64::new(0), series);
        Self {
            outcomes: Outcome::NAMES.map(requests).map(counter),
            runs: Mutex::default(),
            histograms: ["vkserve_queue_seconds", "vkserve_run_seconds", "vkserve_batch_rows"].map(series),
            memory: (AtomicU64::new(0), series("vkserve_model_memory_bytes")),
            evictions: counter(series("vkserve_evictions_total")),
            page_ins: counter(series("vkserve_page_ins_total")),
            saturated_batches: counter(series("vkserve_saturated_batches_total")),
            restarts: series("vkserve_model_restarts_total"),
            fallbacks: series("vkserve_fallbacks_total"),
        }
    }

    /// Counts a batch in which a value saturated, and says whether it is the first.
    pub fn count_saturation(&self) -> bool {
        self.saturated_batches.increment() == 0
    }

    /// Counts a request that was not admitted.
    pub fn refuse(&self, error: &Error) {
        let _ = catch_panic(|| self.count(Outcome::of_error(error.kind())));
    }

    pub fn count(&self, outcome: Outcome) {
        self.outcomes[outcome as usize].increment();
    }

    /// A batch has run. Each of its requests comes with its rows and its time in the queue.
    pub fn batch(&self, requests: impl Iterator<Item = (usize, Duration)> + Clone, ran: Duration) {
        let rows = requests.clone().map(|request| request.0 as u64).sum::<u64>();
        let mut runs = self.runs.lock();
        runs.batches += 1;
        runs.rows += rows;
        for (_, queued) in requests.clone() {
            runs.queue_time.add(queued);
            runs.run_time.add(ran);
        }
        drop(runs);
        let [queue_time, run_time, batch_rows] = &self.histograms;
        for (_, queued) in requests {
            queue_time.record(queued.as_secs_f64());
            run_time.record(ran.as_secs_f64());
        }
        batch_rows.record(rows as f64);
    }

    /// One replica's memory has changed.
    pub fn resize(&self, from: u64, to: u64) {
        let change = to.wrapping_sub(from);
        self.memory.1.set(self.memory.0.fetch_add(change, Ordering::Relaxed).wrapping_add(change));
    }

    pub fn requests(&self) -> RequestCounts {
        let [succeeded, invalid, overloaded, expired, cancelled, failed] = self.outcomes.each_ref().map(Counter::get);
        RequestCounts { succeeded, invalid, overloaded, expired, cancelled, failed }
    }

    pub fn fill(&self, stats: ModelStats) -> ModelStats {
        let Runs { queue_time, run_time, batches, rows } = *self.runs.lock();
        let requests = self.requests();
        let evictions = self.evictions.get();
        let page_ins = self.page_ins.get();
        let saturated_batches = self.saturated_batches.get();
        ModelStats { requests, queue_time, run_time, batches, rows, evictions, page_ins, saturated_batches, ..stats }
    }
}
