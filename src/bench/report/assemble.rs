//! Assembles a report as a run goes on, and derives its warnings.

use super::fields::{DeviceMemory, HostedModel, ModelReport, PhaseReport, Report, SweepStep};
use crate::bench::definition::{ModelDefinition, original_name};
use crate::bench::endpoint::NamedInputs;
use crate::bench::system::ModelLocation;
use crate::{DeviceStats, EngineStats};

const JSON_VERSION: u32 = 1;

impl Report {
    pub(crate) fn new(title: &str) -> Self {
        Self { version: JSON_VERSION, title: title.to_owned(), ..Self::default() }
    }

    pub(crate) fn add_hosted_model(&mut self, model: &ModelDefinition, location: ModelLocation, request: &NamedInputs) {
        let mut hosted = HostedModel { name: model.name.clone(), copies: model.copy_count(), ..HostedModel::default() };
        for (name, tensor) in request {
            hosted.shapes.insert(name.clone(), tensor.shape().to_vec());
        }
        match location {
            ModelLocation::Server { url } => hosted.device = url,
            ModelLocation::Engine(stats) => {
                hosted.device = stats.device;
                hosted.device_name = stats.device_name;
                hosted.tier = stats.tier.map(|tier| tier.to_string());
                hosted.precision = Some(stats.precision.to_string());
                hosted.unbatchable = stats.unbatchable;
            }
        }
        self.hosted.push(hosted);
    }

    /// Lists under each model the fallbacks that the model or any of its copies has had so far.
    pub(crate) fn add_fallbacks(&mut self, stats: &EngineStats) {
        for hosted in &mut self.hosted {
            for model in &stats.models {
                if model.name != hosted.name && original_name(&model.name) != Some(&hosted.name) {
                    continue;
                }
                for fallback in &model.fallbacks {
                    if !hosted.fallbacks.contains(fallback) {
                        hosted.fallbacks.push(fallback.clone());
                    }
                }
            }
        }
    }

    pub(crate) fn add_phase(&mut self, phase: PhaseReport, rows: Vec<ModelReport>) {
        let name = &phase.name;
        for row in rows {
            for warning in &row.warnings() {
                self.warnings.push(format!("{} in phase {name}: {warning}", row.name));
            }
            self.models.push(row);
        }
        if let Some(sweep) = &phase.sweep {
            let mut lowest_doubtful_rate = None;
            for step in &sweep.steps {
                if !step.holds && step.generator_fell_behind {
                    lowest_doubtful_rate = combine(lowest_doubtful_rate, Some(step.rate), f64::min);
                }
            }
            if let Some(rate) = lowest_doubtful_rate {
                let warning =
                    format!("phase {name}: the generator fell behind at {rate:.0} requests/s, which might hold");
                self.warnings.push(warning);
            }
        }
        self.phases.push(phase);
    }
}

impl ModelReport {
    pub(crate) fn is_faulty(&self) -> bool {
        self.wrong + self.failed > 0
    }

    /// Returns true if requests were sent so late that the delay shows in their latency.
    pub(crate) fn generator_fell_behind(&self) -> bool {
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
        if let Some(lag) = self.lag.p99_ms
            && self.generator_fell_behind()
        {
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

impl SweepStep {
    /// A rate holds if every model answered at least `quantile` of its requests on time, and none was faulty.
    pub fn new(rate: f64, rows: &[ModelReport], quantile: f64) -> Self {
        let mut step = Self { rate, holds: false, on_time: None, p99_ms: None, generator_fell_behind: false };
        for row in rows {
            step.on_time = combine(step.on_time, row.on_time, f64::min);
            step.p99_ms = combine(step.p99_ms, row.latency.p99_ms, f64::max);
            step.generator_fell_behind |= row.generator_fell_behind();
        }
        step.holds = step.on_time.is_some_and(|share| share >= quantile) && !rows.iter().any(ModelReport::is_faulty);
        step
    }
}

/// Applies `choose` if both values are present, and otherwise returns whichever is.
fn combine(first: Option<f64>, second: Option<f64>, choose: fn(f64, f64) -> f64) -> Option<f64> {
    match (first, second) {
        (Some(first), Some(second)) => Some(choose(first, second)),
        _ => first.or(second),
    }
}
