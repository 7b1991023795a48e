//! The results of a run, as plain data. The names of the fields are those of the JSON report.

use serde::{Serialize, Serializer};

use crate::bench::definition::NamedShapes;
use crate::collections::CollectSmall;

/// The result of [`Scenario::run`](crate::bench::Scenario::run). A report displays as a table for each phase.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Report {
    pub(super) version: u32,
    pub(super) title: String,
    /// A row for each model of each source of traffic, phase by phase.
    pub models: Vec<ModelReport>,
    /// Notes on what went wrong, and on anything that makes a figure less trustworthy than it looks.
    pub warnings: Vec<String>,
    pub(super) hosted: Vec<HostedModel>,
    pub(crate) load_seconds: f64,
    pub(super) phases: Vec<PhaseReport>,
}

/// The results of one source of traffic for one model, with all its copies, in one phase.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct ModelReport {
    /// The phase's name.
    pub phase: String,
    /// The model's name.
    pub name: String,
    /// Answers with outputs, per second.
    pub throughput: f64,
    /// Answers per second that came within the target and were not found wrong.
    pub goodput: f64,
    /// The latency of the answers with outputs, from the time at which each request was due.
    #[serde(flatten)]
    pub latency: Latency,
    /// The mean batch size, in rows per run of the model.
    pub mean_batch: Option<f64>,
    /// Requests that were due in the measured time.
    pub sent: u64,
    /// Sent requests that got outputs.
    pub answered: u64,
    /// Sent requests that were refused as `Overloaded`.
    pub refused: u64,
    /// Sent requests that got `DeadlineExceeded`.
    pub expired: u64,
    /// Sent requests that still waited ten seconds after the phase, and were cancelled.
    pub unanswered: u64,
    /// Answers that were compared with the outputs that the same request got alone.
    pub checked: u64,
    /// Answers that differed from those outputs, including in the warm-up.
    pub wrong: u64,
    /// Requests that got any other error, including in the warm-up.
    pub failed: u64,
    pub(crate) first_fault: Option<String>,

    /// The rate of the whole source of traffic, not of this model alone.
    pub(crate) rate: Option<f64>,
    pub(crate) concurrency: Option<usize>,
    pub(crate) priority: String,
    pub(crate) target_ms: Option<f64>,
    /// The share of `sent` that counts as goodput.
    pub(crate) on_time: Option<f64>,
    pub(crate) page_ins: u64,
    pub(crate) evictions: u64,
    /// The latency of the answered requests that found their model parked.
    pub(crate) parked: Latency,
    /// The time from an expired request's deadline until the request got its error.
    pub(crate) expiry: Latency,
    /// The time from when a request was due until it was sent.
    pub(crate) lag: Latency,
    pub(crate) quantiles_ms: Vec<QuantilePoint>,
    pub(crate) timeline: Vec<TimelinePoint>,
}

/// A distribution of times, in milliseconds and to three digits. The quantiles are `None` if `count` is 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Latency {
    /// The number of times that were recorded.
    pub count: u64,
    /// The median.
    pub p50_ms: Option<f64>,
    /// The 99th percentile.
    pub p99_ms: Option<f64>,
    /// The 99.9th percentile.
    pub p999_ms: Option<f64>,
    /// The longest time.
    pub max_ms: Option<f64>,
}

/// A quantile, such as 0.99, and the latency there in milliseconds. The JSON report has these as pairs.
pub type QuantilePoint = (f64, f64);

#[derive(Clone, Debug, Serialize)]
pub struct TimelinePoint {
    pub seconds: f64,
    pub throughput: f64,
    pub p99_ms: Option<f64>,
}

/// Says where a model ran, and on which inputs.
#[derive(Clone, Debug, Default, Serialize)]
pub struct HostedModel {
    pub name: String,
    pub copies: usize,
    /// The device's id, or a server's URL.
    pub device: String,
    pub device_name: String,
    pub tier: Option<String>,
    pub precision: Option<String>,
    /// The shapes of the first request of the model's pool.
    #[serde(serialize_with = "serialize_shapes")]
    pub shapes: NamedShapes,
    pub unbatchable: Option<String>,
    pub fallbacks: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct PhaseReport {
    pub name: String,
    pub seconds: f64,
    /// The number of loads by the churn.
    pub loads: u64,
    pub new_pipelines: usize,
    pub devices: Vec<DeviceMemory>,
    pub memory: Vec<MemorySample>,
    pub sweep: Option<SweepReport>,
}

#[derive(Clone, Debug, Serialize)]
pub struct DeviceMemory {
    pub id: String,
    pub budget_bytes: Option<u64>,
    /// The peak since the engine started.
    pub peak_reserved_bytes: u64,
}

#[derive(Clone, Debug, Serialize)]
pub struct MemorySample {
    pub seconds: f64,
    pub host_bytes: Option<u64>,
    pub device_bytes: u64,
    pub parked_bytes: u64,
    pub resident_models: usize,
}

#[derive(Clone, Debug, Serialize)]
pub struct SweepReport {
    pub quantile: f64,
    pub highest_rate: Option<f64>,
    pub steps: Vec<SweepStep>,
}

/// One rate of a sweep, with the figures of the model that did worst.
#[derive(Clone, Debug, Serialize)]
pub struct SweepStep {
    pub rate: f64,
    pub holds: bool,
    pub on_time: Option<f64>,
    pub p99_ms: Option<f64>,
    pub generator_fell_behind: bool,
}

impl Report {
    /// Returns the highest rate that held in this phase's sweep, or `None` if the phase had no sweep or no rate held. A
    /// scenario that a program has built has one phase, `main`.
    pub fn highest_rate(&self, phase: &str) -> Option<f64> {
        let phase = self.phases.iter().find(|report| report.name == phase)?;
        phase.sweep.as_ref()?.highest_rate
    }

    /// Returns everything that was measured, as one JSON object.
    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("every key is a string")
    }

    pub(super) fn rows_of(&self, phase: &PhaseReport) -> Vec<&ModelReport> {
        self.models.iter().filter(|model| model.phase == phase.name).collect_small()
    }
}

fn serialize_shapes<S: Serializer>(shapes: &NamedShapes, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(shapes.iter())
}
