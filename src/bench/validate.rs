//! Refuses a scenario that cannot mean what its author wanted, before anything is loaded.

use std::collections::HashSet;
use std::fmt::Debug;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::plan::{ModelPlan, Phase, Plan, Traffic};
use crate::Result;
use crate::error::{bail, ensure};

/// Requests per second.
pub const RATES: RangeInclusive<f64> = 0.001..=1e7;
const LONGEST: Duration = Duration::from_secs(30 * 24 * 3600);

pub fn validate(plan: &Plan) -> Result<()> {
    ensure!(!plan.models.is_empty(), InvalidInput, "the scenario has no model");
    ensure!(!plan.phases.is_empty(), InvalidInput, "the scenario has no phase");
    distinct("model", plan.models.iter().map(|model| &model.name))?;
    distinct("phase", plan.phases.iter().map(|phase| &phase.name))?;
    for (index, phase) in plan.phases.iter().enumerate() {
        let outcome = validate_phase(phase, &plan.phases[..index], plan);
        outcome.map_err(|error| error.context(format_args!("phase \"{}\"", phase.name)))?;
    }
    for model in &plan.models {
        validate_model(model, plan).map_err(|error| error.context(format_args!("model \"{}\"", model.name)))?;
    }
    Ok(())
}

fn validate_model(model: &ModelPlan, plan: &Plan) -> Result<()> {
    ensure!(model.spec.is_some() || !model.path.as_os_str().is_empty(), InvalidInput, "it has no path");
    within("copies", model.copies, 1..=100_000)?;
    within("pool", model.pool, model.shapes.len().max(1)..=4096)?;
    within("checked", model.checked, 0..=model.pool.unwrap_or(4096))?;
    within("tolerance", model.tolerance, 0.0..=1.0)?;

    let called = plan.traffic().any(|traffic| traffic.models.contains(&model.name));
    let churned = plan.phases.iter().any(|phase| phase.churn.contains(&model.name));
    ensure!(called || churned, InvalidInput, "no traffic or churn names it");
    ensure!(
        !(called && churned),
        InvalidInput,
        "it has traffic, so it cannot be in a churn; list it under a second name"
    );
    ensure!(!churned || model.copies() == 1, InvalidInput, "it is in a churn, so it cannot have copies");
    Ok(())
}

fn validate_phase(phase: &Phase, earlier: &[Phase], plan: &Plan) -> Result<()> {
    within("duration", Some(phase.duration), Duration::from_millis(1)..=LONGEST)?;
    within("warm_up", Some(phase.warm_up), Duration::ZERO..=LONGEST)?;
    let Some(first) = phase.traffic.first() else { bail!(InvalidInput, "it has no traffic") };
    let names: Vec<_> = plan.models.iter().map(|model| &model.name).collect();
    for name in phase.traffic.iter().flat_map(|traffic| &traffic.models).chain(&phase.churn) {
        ensure!(names.contains(&name), InvalidInput, "there is no model \"{name}\"; the models are {names:?}");
    }
    if let Some(sweep) = phase.sweep {
        within("quantile", Some(sweep.quantile), 0.01..=1.0)?;
        within("steps", Some(sweep.steps), 1..=100)?;
        let sweepable = first.concurrency.is_none() && first.target().is_some();
        ensure!(sweepable, InvalidInput, "a sweep needs a rate to start from, and a target or a timeout");
    }
    phase.traffic.iter().try_for_each(|traffic| validate_traffic(traffic, earlier))
}

fn validate_traffic(traffic: &Traffic, earlier: &[Phase]) -> Result<()> {
    let Traffic { models, weights, zipf, concurrency, rate, relative_rate, burst, timeout, target, .. } = traffic;
    ensure!(!models.is_empty(), InvalidInput, "its traffic names no models");
    distinct("model", models.iter())?;
    let paces = [concurrency.is_some(), rate.is_some(), relative_rate.is_some()].into_iter().filter(|&given| given);
    ensure!(paces.count() == 1, InvalidInput, "traffic needs exactly one of concurrency, rate and relative_rate");
    ensure!(burst.is_none() || concurrency.is_none(), InvalidInput, "bursts need a rate, not a concurrency");
    within("concurrency", *concurrency, 1..=1_000_000)?;
    within("rate", *rate, RATES)?;
    within("burst", *burst, 1..=1_000_000)?;
    within("zipf", *zipf, 0.0..=10.0)?;
    within("timeout", *timeout, Duration::from_micros(1)..=LONGEST)?;
    within("target", *target, Duration::from_micros(1)..=LONGEST)?;
    if let Some(weights) = weights {
        let given = weights.len();
        let needed = models.len();
        ensure!(given == needed, InvalidInput, "there are {given} weights for {needed} models");
        weights.iter().try_for_each(|&weight| within("a weight", Some(weight), 1e-9..=1e9))?;
        let even = weights.iter().all(|&weight| weight == weights[0]);
        ensure!(even || zipf.is_none(), InvalidInput, "give either weights or zipf");
    }
    if let Some(relative) = relative_rate {
        within("times", Some(relative.times), 0.001..=1000.0)?;
        let name = &relative.phase;
        let base = earlier.iter().filter(|phase| phase.name == *name).flat_map(|phase| &phase.traffic);
        let measured = base.flat_map(|traffic| &traffic.models).any(|model| models.contains(model));
        ensure!(measured, InvalidInput, "no earlier phase \"{name}\" measures {models:?}");
    }
    Ok(())
}

fn within<T: PartialOrd + Debug>(key: &str, value: Option<T>, range: RangeInclusive<T>) -> Result<()> {
    let Some(value) = value.filter(|value| !range.contains(value)) else { return Ok(()) };
    bail!(InvalidInput, "{key} is {value:?}; it must be from {:?} to {:?}", range.start(), range.end())
}

fn distinct<'a>(what: &str, names: impl Iterator<Item = &'a String>) -> Result<()> {
    let mut seen = HashSet::new();
    for name in names {
        ensure!(!name.is_empty(), InvalidInput, "a {what} has no name");
        ensure!(seen.insert(name), InvalidInput, "the {what} \"{name}\" is listed twice");
    }
    Ok(())
}
