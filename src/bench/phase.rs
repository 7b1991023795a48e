//! Runs a phase: its streams of traffic, its churn and its monitor together, once or at each rate of a sweep.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::fleet::{Fleet, copy_name};
use super::monitor::{self, Live, Watched};
use super::plan::{Phase, Sweep, Traffic};
use super::report::{DeviceMemory, ModelReport, PhaseReport, Report, Step, SweepReport};
use super::schedule::Window;
use super::stream::Stream;
use super::sweep::Search;
use super::validate::RATES;
use super::{join, spawn};
use crate::error::ensure;
use crate::{EngineStats, ModelStats, Result};

/// A queue that takes longer than this to drain after a phase is cancelled.
const PATIENCE: Duration = Duration::from_secs(10);

struct Runner<'a> {
    phase: &'a Phase,
    fleet: &'a Fleet<'a>,
    /// Of each traffic; `None` for a closed loop.
    rates: Vec<Option<f64>>,
    progress: &'a mut dyn FnMut(&str),
}

type Measured = (PhaseReport, Vec<ModelReport>);

/// Adds what it measures to `report`.
pub fn run(phase: &Phase, fleet: &Fleet, report: &mut Report, progress: &mut dyn FnMut(&str)) -> Result<()> {
    let rates = phase.traffic.iter().map(|traffic| rate_of(traffic, report)).collect::<Result<_>>();
    let measured = rates.and_then(|rates| {
        let mut runner = Runner { phase, fleet, rates, progress };
        match (phase.sweep, runner.rates[0]) {
            (Some(sweep), Some(rate)) => runner.sweep(sweep, rate),
            _ => runner.measure(&phase.name),
        }
    });
    let (summary, models) = measured.map_err(|error| error.context(format_args!("phase \"{}\"", phase.name)))?;
    report.add(summary, models);
    Ok(())
}

fn rate_of(traffic: &Traffic, earlier: &Report) -> Result<Option<f64>> {
    let Some(relative) = &traffic.relative_rate else { return Ok(traffic.rate) };
    let base = earlier.models.iter().filter(|row| row.phase == relative.phase && traffic.models.contains(&row.name));
    let rate = relative.times * base.map(|row| row.throughput).sum::<f64>();
    ensure!(RATES.contains(&rate), InvalidInput, "phase \"{}\" leads to {rate} requests/s", relative.phase);
    Ok(Some(rate))
}

impl Runner<'_> {
    /// What was measured at the highest rate that held, or else at the last.
    fn sweep(&mut self, sweep: Sweep, mut rate: f64) -> Result<Measured> {
        let mut search = Search::default();
        let mut steps = Vec::new();
        let mut best = None;
        let (mut summary, models) = loop {
            self.rates[0] = Some(rate);
            let measured = self.measure(&format!("{}, at {rate:.0} requests/s", self.phase.name))?;
            let step = Step::new(rate, &measured.1[..self.phase.traffic[0].models.len()], sweep.quantile);
            // A lower rate must not hide a fault.
            let holds = step.holds;
            let faulty = measured.1.iter().any(ModelReport::is_faulty);
            steps.push(step);
            match search.next(rate, holds).filter(|_| steps.len() < sweep.steps && !faulty) {
                Some(next) => rate = next,
                None if holds || faulty => break measured,
                None => break best.unwrap_or(measured),
            }
            if holds {
                best = Some(measured);
            }
        };
        summary.sweep = Some(SweepReport { quantile: sweep.quantile, highest_rate: search.held, steps });
        Ok((summary, models))
    }

    fn measure(&mut self, label: &str) -> Result<Measured> {
        let phase = self.phase;
        let fleet = self.fleet;
        let live = &Live::default();
        let window = Window::from_now(phase.warm_up, phase.duration);
        let streams = phase.traffic.iter().zip(&self.rates).zip(0..).map(|((traffic, &rate), index)| {
            let models = traffic.models.iter().map(|name| &fleet.models[name.as_str()]).collect();
            Stream {
                traffic,
                rate,
                models,
                window,
                patience: PATIENCE,
                seed: fleet.plan.seed.wrapping_add(index),
                live,
            }
        });
        let (watched, tallies, loads) = std::thread::scope(|scope| {
            let streams = streams.map(|stream| spawn(scope, move || stream.run())).collect::<Result<Vec<_>>>()?;
            let churn = spawn(scope, || churn(phase, fleet, window))?;
            let watched = monitor::watch(fleet, window, live, label, self.progress);
            Result::<_>::Ok((watched, streams.into_iter().map(join).collect::<Result<Vec<_>>>()?, join(churn)?))
        })?;

        let mut models = Vec::new();
        for ((traffic, &rate), tallies) in phase.traffic.iter().zip(&self.rates).zip(tallies) {
            for (name, tally) in traffic.models.iter().zip(tallies) {
                let copies = fleet.models[name.as_str()].copies.len();
                let [rows, batches, page_ins, evictions] = growth(&watched, name, copies);
                let mean_batch = (batches > 0).then(|| rows as f64 / batches as f64);
                let concurrency = traffic.concurrency;
                let row = tally.report(&phase.name, name);
                models.push(ModelReport { rate, concurrency, mean_batch, page_ins, evictions, ..row });
            }
        }
        let pipelines = |stats: &EngineStats| stats.devices.iter().map(|device| device.pipelines).sum::<usize>();
        let summary = PhaseReport {
            name: phase.name.clone(),
            seconds: phase.duration.as_secs_f64(),
            loads,
            new_pipelines: pipelines(&watched.after).saturating_sub(pipelines(&watched.before)),
            devices: watched.after.devices.iter().map(DeviceMemory::new).collect(),
            memory: watched.usage,
            sweep: None,
        };
        Ok((summary, models))
    }
}

/// Gives the number of loads. It sits out the warm-up, so that the first and coldest ones are measured.
fn churn(phase: &Phase, fleet: &Fleet, window: Window) -> Result<u64> {
    let models = phase.churn.iter().filter_map(|name| fleet.plan.models.iter().find(|model| model.name == *name));
    let mut loads = 0;
    std::thread::sleep(window.start.saturating_duration_since(Instant::now()));
    for model in models.cycle().take_while(|_| Instant::now() < window.end) {
        fleet.cycle(model).map_err(|error| error.context(format_args!("model \"{}\"", model.name)))?;
        loads += 1;
    }
    Ok(loads)
}

/// The rows, batches, page-ins and evictions of all copies of a model in the measured time.
fn growth(watched: &Watched, model: &str, copies: usize) -> [u64; 4] {
    let [before, after] = [&watched.before, &watched.after].map(|stats| {
        let by_name: HashMap<_, _> = stats.models.iter().map(|model| (model.name.as_str(), model)).collect();
        let copies: Vec<_> = (0..copies).filter_map(|copy| by_name.get(copy_name(model, copy).as_str())).collect();
        let sum = |count: fn(&ModelStats) -> u64| copies.iter().map(|copy| count(copy)).sum::<u64>();
        [sum(|it| it.rows), sum(|it| it.batches), sum(|it| it.page_ins), sum(|it| it.evictions)]
    });
    std::array::from_fn(|index| after[index].saturating_sub(before[index]))
}
