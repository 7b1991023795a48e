//! Runs one phase of a scenario: its load generators, its churn and its monitor, once or at each rate of a sweep.

use std::time::{Duration, Instant};

use super::definition::{Phase, Sweep, Traffic, original_name};
use super::generator::LoadGenerator;
use super::model_set::ModelSet;
use super::monitor::{self, LiveCounters, WindowStats};
use super::report::{DeviceMemory, ModelReport, PhaseReport, Report, SweepReport, SweepStep};
use super::schedule::TimeWindow;
use super::sweep::RateSearch;
use super::threads;
use super::validate::RATES;
use crate::collections::CollectSmall;
use crate::error::ensure;
use crate::{EngineStats, Result};

/// Requests that are still pending this long after a phase are cancelled.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);

struct PhaseRun<'a> {
    phase: &'a Phase,
    models: &'a ModelSet<'a>,
    /// The request rate of each source of traffic, or `None` for a closed loop.
    rates: Vec<Option<f64>>,
    progress: &'a mut dyn FnMut(&str),
}

struct PhaseResult {
    summary: PhaseReport,
    /// A row for each model of each source of traffic.
    rows: Vec<ModelReport>,
}

/// Runs `phase`, and adds its results to `report`.
pub fn run(phase: &Phase, models: &ModelSet, report: &mut Report, progress: &mut dyn FnMut(&str)) -> Result<()> {
    let mut run = PhaseRun { phase, models, rates: Vec::new(), progress };
    let result = run.execute(report).map_err(|error| error.context(format_args!("phase \"{}\"", phase.name)))?;
    report.add_phase(result.summary, result.rows);
    Ok(())
}

/// Returns the rate of an open loop. A relative rate is worked out from the throughput in an `earlier` phase.
fn resolve_rate(traffic: &Traffic, earlier: &Report) -> Result<Option<f64>> {
    let Some(relative) = &traffic.relative_rate else { return Ok(traffic.rate) };
    let mut throughput = 0.0;
    for row in &earlier.models {
        if row.phase == relative.phase && traffic.models.contains(&row.name) {
            throughput += row.throughput;
        }
    }
    let rate = relative.times * throughput;
    ensure!(RATES.contains(&rate), InvalidInput, "phase \"{}\" leads to {rate} requests/s", relative.phase);
    Ok(Some(rate))
}

impl PhaseRun<'_> {
    fn execute(&mut self, earlier: &Report) -> Result<PhaseResult> {
        for traffic in &self.phase.traffic {
            self.rates.push(resolve_rate(traffic, earlier)?);
        }
        match (self.phase.sweep, self.rates[0]) {
            (Some(sweep), Some(rate)) => self.sweep(sweep, rate),
            _ => self.measure(&self.phase.name),
        }
    }

    /// Returns the result at the highest rate that held, or at the last rate if none held.
    fn sweep(&mut self, sweep: Sweep, mut rate: f64) -> Result<PhaseResult> {
        let swept_rows = self.phase.traffic[0].models.len();
        let mut search = RateSearch::default();
        let mut steps = Vec::new();
        let mut best = None;
        let mut result = loop {
            self.rates[0] = Some(rate);
            let result = self.measure(&format!("{}, at {rate:.0} requests/s", self.phase.name))?;
            let step = SweepStep::new(rate, &result.rows[..swept_rows], sweep.quantile);
            let holds = step.holds;
            steps.push(step);
            // A wrong answer ends the sweep and is reported, so that a lower rate cannot hide it.
            let is_faulty = result.rows.iter().any(ModelReport::is_faulty);
            match search.next(rate, holds) {
                Some(next) if steps.len() < sweep.steps && !is_faulty => rate = next,
                _ if holds || is_faulty => break result,
                _ => break best.unwrap_or(result),
            }
            if holds {
                best = Some(result);
            }
        };
        result.summary.sweep = Some(SweepReport { quantile: sweep.quantile, highest_rate: search.highest_held, steps });
        Ok(result)
    }

    /// Runs the warm-up and the measured time once, at the current rates.
    fn measure(&mut self, label: &str) -> Result<PhaseResult> {
        let phase = self.phase;
        let models = self.models;
        let live = &LiveCounters::default();
        let window = TimeWindow::from_now(phase.warm_up, phase.duration);
        let mut generators = Vec::new();
        for (index, traffic) in phase.traffic.iter().enumerate() {
            generators.push(LoadGenerator {
                traffic,
                rate: self.rates[index],
                models: traffic.models.iter().map(|name| models.get(name)).collect_small(),
                window,
                drain_timeout: DRAIN_TIMEOUT,
                seed: models.scenario.seed.wrapping_add(index as u64),
                live,
            });
        }
        let mut recorders: Vec<_> = generators.iter().map(LoadGenerator::new_recorders).collect_small();
        let mut loads = 0;
        let stats = std::thread::scope(|scope| {
            let mut workers = Vec::new();
            for (generator, recorders) in generators.iter().zip(&mut recorders) {
                workers.push(threads::spawn(scope, Box::new(|| generator.run(recorders)))?);
            }
            workers.push(threads::spawn(scope, Box::new(|| churn(phase, models, window, &mut loads)))?);
            let stats = monitor::run(models, window, live, label, self.progress);
            threads::join_all(workers).map(|()| stats)
        })?;

        let mut rows = Vec::new();
        for (source, generator) in generators.iter().enumerate() {
            for (index, model) in generator.models.iter().enumerate() {
                let mut row = recorders[source][index].report(&phase.name, &model.name);
                row.rate = generator.rate;
                row.concurrency = generator.traffic.concurrency;
                add_engine_counters(&mut row, model.copies.len(), &stats);
                rows.push(row);
            }
        }
        let summary = PhaseReport {
            name: phase.name.clone(),
            seconds: phase.duration.as_secs_f64(),
            loads,
            new_pipelines: pipeline_count(&stats.after).saturating_sub(pipeline_count(&stats.before)),
            devices: stats.after.devices.iter().map(DeviceMemory::new).collect_small(),
            memory: stats.memory,
            sweep: None,
        };
        Ok(PhaseResult { summary, rows })
    }
}

/// Loads and unloads the phase's churn models in turn, and counts the `loads`. Churn skips the warm-up, so that the
/// first and coldest loads fall in the measured time.
fn churn(phase: &Phase, models: &ModelSet, window: TimeWindow, loads: &mut u64) -> Result<()> {
    std::thread::sleep(window.start.saturating_duration_since(Instant::now()));
    while !phase.churn.is_empty() && Instant::now() < window.end {
        let name = &phase.churn[*loads as usize % phase.churn.len()];
        let model = models.scenario.model(name).expect("validation has checked the name");
        models.churn_once(model).map_err(|error| error.context(format_args!("model \"{name}\"")))?;
        *loads += 1;
    }
    Ok(())
}

fn pipeline_count(stats: &EngineStats) -> usize {
    stats.devices.iter().map(|device| device.pipelines).sum()
}

/// The engine's counters for one model, summed over its copies.
#[derive(Default)]
struct CopyTotals {
    rows: u64,
    batches: u64,
    page_ins: u64,
    evictions: u64,
}

impl CopyTotals {
    fn new(stats: &EngineStats, name: &str, copy_count: usize) -> Self {
        let mut totals = Self::default();
        for model in &stats.models {
            if model.name == name || (copy_count > 1 && original_name(&model.name) == Some(name)) {
                totals.rows += model.rows;
                totals.batches += model.batches;
                totals.page_ins += model.page_ins;
                totals.evictions += model.evictions;
            }
        }
        totals
    }
}

/// Fills in the figures that only the system under test knows, from how its counters grew in the measured time.
fn add_engine_counters(row: &mut ModelReport, copy_count: usize, stats: &WindowStats) {
    let before = CopyTotals::new(&stats.before, &row.name, copy_count);
    let after = CopyTotals::new(&stats.after, &row.name, copy_count);
    let rows = after.rows.saturating_sub(before.rows);
    let batches = after.batches.saturating_sub(before.batches);
    row.mean_batch = (batches > 0).then(|| rows as f64 / batches as f64);
    row.page_ins = after.page_ins.saturating_sub(before.page_ins);
    row.evictions = after.evictions.saturating_sub(before.evictions);
}
