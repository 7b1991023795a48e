//! What a run measured. Plain data, whose fields are those of the JSON.

mod html;
mod plot;
mod text;

use std::collections::BTreeMap;

use serde::Serialize;

use super::endpoint::Request;
use super::host::Place;
use super::plan::{ModelPlan, Plan};
use crate::{DeviceStats, EngineStats};

/// The result of [`Scenario::run`](super::Scenario::run). It displays as a table for each phase.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Report {
    version: u32,
    title: String,
    /// A row for each model of each source of traffic, phase by phase.
    pub models: Vec<ModelReport>,
    /// What went wrong, and what makes a figure less trustworthy than it looks.
    pub warnings: Vec<String>,
    hosted: Vec<Hosting>,
    pub(super) load_seconds: f64,
    phases: Vec<PhaseReport>,
}

/// What one source of traffic saw of one model, with all its copies, in one phase.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct ModelReport {
    /// The phase's name.
    pub phase: String,
    /// The model's name.
    pub name: String,
    /// Answers with outputs, per second.
    pub throughput: f64,
    /// Those that were within the target and not found wrong.
    pub goodput: f64,
    /// Of the answers with outputs, from the time at which each request was due.
    #[serde(flatten)]
    pub latency: Latency,
    /// Rows per run of the model.
    pub mean_batch: Option<f64>,
    /// Requests that were due in the measured time.
    pub sent: u64,
    /// Those that got outputs.
    pub answered: u64,
    /// Those that were refused as `Overloaded`.
    pub refused: u64,
    /// Those that got `DeadlineExceeded`.
    pub expired: u64,
    /// Those that still waited ten seconds after the phase, and were cancelled.
    pub unanswered: u64,
    /// Answers that were compared with the one that the same request got alone.
    pub checked: u64,
    /// Answers that differed from it, also in the warm-up.
    pub wrong: u64,
    /// Requests that got any other error, also in the warm-up.
    pub failed: u64,
    pub(super) first_fault: Option<String>,

    /// Of the whole source of traffic.
    pub(super) rate: Option<f64>,
    pub(super) concurrency: Option<usize>,
    pub(super) priority: String,
    pub(super) target_ms: Option<f64>,
    /// The share of `sent` that counts as goodput.
    pub(super) on_time: Option<f64>,
    pub(super) page_ins: u64,
    pub(super) evictions: u64,
    /// The latency of the answered requests that found their model parked.
    pub(super) parked: Latency,
    /// How long after their deadline the expired requests were told so.
    pub(super) expiry: Latency,
    /// How long after they were due the requests were sent.
    pub(super) lag: Latency,
    pub(super) quantiles_ms: Vec<(f64, f64)>,
    pub(super) timeline: Vec<Moment>,
}

/// A distribution of times, in milliseconds and to three digits. They are `None` if there were none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Latency {
    /// How many there were.
    pub count: u64,
    /// The median.
    pub p50_ms: Option<f64>,
    /// The 99th percentile.
    pub p99_ms: Option<f64>,
    /// The 99.9th percentile.
    pub p999_ms: Option<f64>,
    /// The longest.
    pub max_ms: Option<f64>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Moment {
    pub seconds: f64,
    pub throughput: f64,
    pub p99_ms: Option<f64>,
}

/// Where a model ran, and on what.
#[derive(Clone, Debug, Default, Serialize)]
struct Hosting {
    name: String,
    copies: usize,
    /// Or a server's address.
    device: String,
    device_name: String,
    tier: Option<String>,
    precision: Option<String>,
    /// Of the first request of its pool.
    shapes: BTreeMap<String, Vec<usize>>,
    unbatchable: Option<String>,
    fallbacks: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct PhaseReport {
    pub name: String,
    pub seconds: f64,
    /// By the churn.
    pub loads: u64,
    pub new_pipelines: usize,
    pub devices: Vec<DeviceMemory>,
    pub memory: Vec<Usage>,
    pub sweep: Option<SweepReport>,
}

#[derive(Clone, Debug, Serialize)]
pub struct DeviceMemory {
    id: String,
    budget_bytes: Option<u64>,
    /// Since the engine started.
    peak_reserved_bytes: u64,
}

#[derive(Clone, Debug, Serialize)]
pub struct Usage {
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
    pub steps: Vec<Step>,
}

/// One rate of a sweep, with the figures of the model that did worst.
#[derive(Clone, Debug, Serialize)]
pub struct Step {
    rate: f64,
    pub holds: bool,
    on_time: Option<f64>,
    p99_ms: Option<f64>,
    generator_fell_behind: bool,
}

impl Report {
    pub(super) fn new(plan: &Plan) -> Self {
        Self { version: 1, title: plan.title.clone(), ..Self::default() }
    }

    /// The highest rate that held in the sweep of this phase, if it had one and any did. A scenario that a program has
    /// built has one phase, `main`.
    pub fn highest_rate(&self, phase: &str) -> Option<f64> {
        self.phases.iter().find(|report| report.name == phase)?.sweep.as_ref()?.highest_rate
    }

    /// Everything that was measured, as one JSON object.
    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("every key is a string")
    }

    /// The tables and their plots, as one page that needs no other file, no script and no network.
    pub fn to_html(&self) -> String {
        html::Page(self).to_string()
    }

    pub(super) fn describe(&mut self, plan: &ModelPlan, place: Place, request: &Request) {
        let shapes = request.iter().map(|(name, tensor)| (name.clone(), tensor.shape().to_vec())).collect();
        let hosting = Hosting { name: plan.name.clone(), copies: plan.copies(), shapes, ..Hosting::default() };
        self.hosted.push(match place {
            Place::Server(url) => Hosting { device: url, ..hosting },
            Place::Engine(stats) => Hosting {
                device: stats.device,
                device_name: stats.device_name,
                tier: stats.tier.map(|tier| tier.to_string()),
                precision: Some(stats.precision.to_string()),
                unbatchable: stats.unbatchable,
                ..hosting
            },
        });
    }

    /// Takes note of every fallback, of any copy, that there has been by now.
    pub(super) fn note_fallbacks(&mut self, stats: &EngineStats) {
        for hosting in &mut self.hosted {
            let is_copy =
                |name: &str| name.strip_prefix(&hosting.name).is_some_and(|it| it.is_empty() || it.starts_with('#'));
            let copies = stats.models.iter().filter(|model| is_copy(&model.name));
            for fallback in copies.flat_map(|model| &model.fallbacks) {
                if !hosting.fallbacks.contains(fallback) {
                    hosting.fallbacks.push(fallback.clone());
                }
            }
        }
    }

    pub(super) fn add(&mut self, phase: PhaseReport, models: Vec<ModelReport>) {
        for model in &models {
            let warnings = model.warnings().into_iter();
            self.warnings.extend(warnings.map(|warning| format!("{} in phase {}: {warning}", model.name, phase.name)));
        }
        let steps = phase.sweep.iter().flat_map(|sweep| &sweep.steps);
        let spoilt = steps.filter(|step| !step.holds && step.generator_fell_behind).map(|step| step.rate);
        if let Some(rate) = spoilt.reduce(f64::min) {
            let name = &phase.name;
            self.warnings
                .push(format!("phase {name}: the generator fell behind at {rate:.0} requests/s, which might hold"));
        }
        self.phases.push(phase);
        self.models.extend(models);
    }

    fn rows_of<'a>(&'a self, phase: &'a PhaseReport) -> impl Iterator<Item = &'a ModelReport> + Clone {
        self.models.iter().filter(|model| model.phase == phase.name)
    }
}

impl ModelReport {
    pub(super) fn is_faulty(&self) -> bool {
        self.wrong + self.failed > 0
    }

    /// Whether requests left late by enough to show in their latency.
    pub(super) fn generator_fell_behind(&self) -> bool {
        self.lag.p99_ms.is_some_and(|lag| lag > 1.0 && lag > 0.1 * self.latency.p99_ms.unwrap_or(0.0))
    }

    fn warnings(&self) -> Vec<String> {
        let Self { sent, wrong, failed, unanswered, .. } = self;
        let mut warnings = Vec::new();
        if let Some(fault) = &self.first_fault {
            warnings.push(format!("{wrong} answers were wrong and {failed} requests failed, the first with {fault}"));
        }
        if *unanswered > 0 {
            warnings.push(format!("{unanswered} requests still waited long after the end, and have no latency"));
        }
        if *sent == 0 {
            warnings.push("no request was sent for the measured time".to_owned());
        }
        if let Some(lag) = self.lag.p99_ms.filter(|_| self.generator_fell_behind()) {
            warnings.push(format!("the generator fell behind: 1% of requests left {lag:.1} ms or more late"));
        }
        warnings
    }
}

impl DeviceMemory {
    pub fn new(device: &DeviceStats) -> Self {
        Self {
            id: device.id.clone(),
            budget_bytes: device.budget_bytes,
            peak_reserved_bytes: device.peak_reserved_bytes,
        }
    }
}

impl Step {
    pub fn new(rate: f64, models: &[ModelReport], quantile: f64) -> Self {
        let on_time = models.iter().filter_map(|model| model.on_time).reduce(f64::min);
        Self {
            rate,
            holds: on_time.is_some_and(|share| share >= quantile) && !models.iter().any(ModelReport::is_faulty),
            on_time,
            p99_ms: models.iter().filter_map(|model| model.latency.p99_ms).reduce(f64::max),
            generator_fell_behind: models.iter().any(ModelReport::generator_fell_behind),
        }
    }
}
