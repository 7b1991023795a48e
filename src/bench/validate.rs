//! Validates a scenario before anything is loaded.

use std::fmt::Debug;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::definition::{ModelDefinition, Phase, ScenarioDefinition, Traffic};
use crate::Result;
use crate::collections::CollectSmall;
use crate::error::{bail, ensure};

/// The allowed rates, in requests per second.
pub const RATES: RangeInclusive<f64> = 0.001..=1e7;
const MAX_DURATION: Duration = Duration::from_secs(30 * 24 * 3600);

pub fn validate(scenario: &ScenarioDefinition) -> Result<()> {
    ensure!(!scenario.models.is_empty(), InvalidInput, "the scenario has no model");
    ensure!(!scenario.phases.is_empty(), InvalidInput, "the scenario has no phase");
    let model_names: Vec<_> = scenario.models.iter().map(|model| model.name.clone()).collect_small();
    let phase_names: Vec<_> = scenario.phases.iter().map(|phase| phase.name.clone()).collect_small();
    check_distinct("model", &model_names)?;
    check_distinct("phase", &phase_names)?;
    for (index, phase) in scenario.phases.iter().enumerate() {
        let outcome = validate_phase(phase, &scenario.phases[..index], &model_names);
        outcome.map_err(|error| error.context(format_args!("phase \"{}\"", phase.name)))?;
    }
    for model in &scenario.models {
        validate_model(model, scenario).map_err(|error| error.context(format_args!("model \"{}\"", model.name)))?;
    }
    Ok(())
}

fn validate_model(model: &ModelDefinition, scenario: &ScenarioDefinition) -> Result<()> {
    ensure!(model.spec.is_some() || !model.path.as_os_str().is_empty(), InvalidInput, "it has no path");
    check_range("copies", model.copies, 1..=100_000)?;
    check_range("pool", model.pool_size, model.shapes.len().max(1)..=4096)?;
    check_range("checked", model.checked, 0..=model.pool_size.unwrap_or(4096))?;
    check_range("tolerance", model.tolerance, 0.0..=1.0)?;

    let called = scenario.has_traffic(&model.name);
    let churned = scenario.phases.iter().any(|phase| phase.churn.contains(&model.name));
    ensure!(called || churned, InvalidInput, "no traffic or churn names it");
    ensure!(
        !(called && churned),
        InvalidInput,
        "it has traffic, so it cannot be in a churn; list it under a second name"
    );
    ensure!(!churned || model.copy_count() == 1, InvalidInput, "it is in a churn, so it cannot have copies");
    Ok(())
}

fn validate_phase(phase: &Phase, earlier: &[Phase], model_names: &[String]) -> Result<()> {
    check_range("duration", Some(phase.duration), Duration::from_millis(1)..=MAX_DURATION)?;
    check_range("warm_up", Some(phase.warm_up), Duration::ZERO..=MAX_DURATION)?;
    let Some(first) = phase.traffic.first() else { bail!(InvalidInput, "it has no traffic") };
    for traffic in &phase.traffic {
        check_known(&traffic.models, model_names)?;
    }
    check_known(&phase.churn, model_names)?;
    if let Some(sweep) = phase.sweep {
        check_range("quantile", Some(sweep.quantile), 0.01..=1.0)?;
        check_range("steps", Some(sweep.steps), 1..=100)?;
        let sweepable = first.concurrency.is_none() && first.target().is_some();
        ensure!(sweepable, InvalidInput, "a sweep needs a rate to start from, and a target or a timeout");
    }
    for traffic in &phase.traffic {
        validate_traffic(traffic, earlier)?;
    }
    Ok(())
}

fn validate_traffic(traffic: &Traffic, earlier: &[Phase]) -> Result<()> {
    let Traffic { models, weights, zipf, concurrency, rate, relative_rate, burst, timeout, target, .. } = traffic;
    ensure!(!models.is_empty(), InvalidInput, "its traffic names no models");
    check_distinct("model", models)?;
    let loop_kinds = u8::from(concurrency.is_some()) + u8::from(rate.is_some()) + u8::from(relative_rate.is_some());
    ensure!(loop_kinds == 1, InvalidInput, "traffic needs exactly one of concurrency, rate and relative_rate");
    ensure!(burst.is_none() || concurrency.is_none(), InvalidInput, "bursts need a rate, not a concurrency");
    check_range("concurrency", *concurrency, 1..=1_000_000)?;
    check_range("rate", *rate, RATES)?;
    check_range("burst", *burst, 1..=1_000_000)?;
    check_range("zipf", *zipf, 0.0..=10.0)?;
    check_range("timeout", *timeout, Duration::from_micros(1)..=MAX_DURATION)?;
    check_range("target", *target, Duration::from_micros(1)..=MAX_DURATION)?;
    if let Some(weights) = weights {
        let given = weights.len();
        let needed = models.len();
        ensure!(given == needed, InvalidInput, "there are {given} weights for {needed} models");
        for &weight in weights {
            check_range("a weight", Some(weight), 1e-9..=1e9)?;
        }
        let even = weights.iter().all(|&weight| weight == weights[0]);
        ensure!(even || zipf.is_none(), InvalidInput, "give either weights or zipf");
    }
    if let Some(relative) = relative_rate {
        check_range("times", Some(relative.times), 0.001..=1000.0)?;
        let name = &relative.phase;
        let base = earlier.iter().find(|phase| phase.name == *name);
        let measured = base.is_some_and(|base| models.iter().any(|model| base.has_traffic(model)));
        ensure!(measured, InvalidInput, "no earlier phase \"{name}\" measures {models:?}");
    }
    Ok(())
}

fn check_range<T: PartialOrd + Debug>(key: &str, value: Option<T>, range: RangeInclusive<T>) -> Result<()> {
    let Some(value) = value.filter(|value| !range.contains(value)) else { return Ok(()) };
    bail!(InvalidInput, "{key} is {value:?}; it must be from {:?} to {:?}", range.start(), range.end())
}

fn check_distinct(what: &str, names: &[String]) -> Result<()> {
    for (index, name) in names.iter().enumerate() {
        ensure!(!name.is_empty(), InvalidInput, "a {what} has no name");
        ensure!(!names[..index].contains(name), InvalidInput, "the {what} \"{name}\" is listed twice");
    }
    Ok(())
}

fn check_known(names: &[String], models: &[String]) -> Result<()> {
    for name in names {
        ensure!(models.contains(name), InvalidInput, "there is no model \"{name}\"; the models are {models:?}");
    }
    Ok(())
}
