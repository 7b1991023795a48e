//! What to load and which requests to send, from a program or from a file.

use std::path::PathBuf;
use std::time::Duration;

use super::fleet::Fleet;
use super::host::Host;
use super::plan::{ModelPlan, Phase, Plan, Sweep, Traffic};
use super::validate::validate;
use super::{Inputs, Report, phase};
use crate::config::Overrides;
use crate::{Engine, EngineBuilder, ModelSpec, Precision, Result};

/// Models, and the traffic that they get.
///
/// One that a program builds has a single phase. One from a file may have several, with several sources of traffic in
/// each, and the methods here then apply to all of them. Values are checked by [`run`](Self::run).
#[derive(Clone, Debug)]
#[must_use]
pub struct Scenario {
    plan: Plan,
    inputs: Inputs,
    /// The options that were set for all models, kept for those that are yet to be added.
    model_options: Overrides<ModelSpec>,
}

impl Scenario {
    /// So many callers, each of which sends its next request when it has the answer to its last.
    pub fn closed_loop(concurrency: usize) -> Self {
        Self::new(Traffic { concurrency: Some(concurrency), ..Traffic::default() })
    }

    /// Requests at random (Poisson) times, `rate` a second on average, however slowly they are answered. Latency counts
    /// from the time at which a request was due.
    pub fn open_loop(rate: f64) -> Self {
        Self::new(Traffic { rate: Some(rate), ..Traffic::default() })
    }

    fn new(traffic: Traffic) -> Self {
        let mut plan = Plan::default();
        plan.phases.push(Phase { traffic: vec![traffic], ..Phase::default() });
        Self { plan, inputs: Inputs::new(), model_options: Overrides::default() }
    }

    /// Reads the text of a scenario file. `locate` turns each model's `path` into the place of its file.
    ///
    /// Fails with `InvalidInput` for an unknown key or a wrong value, and with `Unsupported` for another `version`.
    pub fn from_toml(text: &str, mut locate: impl FnMut(&str) -> Result<PathBuf>) -> Result<Self> {
        let mut plan = Plan::parse(text)?;
        validate(&plan)?;
        for model in &mut plan.models {
            model.path = locate(&model.path.to_string_lossy())?;
        }
        Ok(Self { plan, inputs: Inputs::new(), model_options: Overrides::default() })
    }

    /// Adds a model to the mix. Its share of the requests is in proportion to `weight`.
    pub fn model(self, name: impl Into<String>, spec: ModelSpec, weight: f64) -> Self {
        self.add(ModelPlan { name: name.into(), spec: Some(spec), ..ModelPlan::default() }, weight)
    }

    /// As [`model`](Self::model), for one that a server has.
    #[cfg(feature = "server")]
    pub fn remote_model(self, name: impl Into<String>, weight: f64) -> Self {
        let name = name.into();
        self.add(ModelPlan { path: name.clone().into(), name, ..ModelPlan::default() }, weight)
    }

    fn add(mut self, model: ModelPlan, weight: f64) -> Self {
        let name = model.name.clone();
        self.plan.models.push(ModelPlan { options: self.model_options.clone(), ..model });
        self.each_traffic(|traffic| {
            traffic.weights.get_or_insert_with(|| vec![1.0; traffic.models.len()]).push(weight);
            traffic.models.push(name.clone());
        })
    }

    /// Shapes and values for all models. Each applies to the inputs of its name that it fits, and must fit one.
    pub fn inputs(mut self, inputs: Inputs) -> Self {
        self.inputs = inputs;
        self
    }

    /// What every model computes in.
    pub fn precision(self, precision: Precision) -> Self {
        let mut options = Overrides::<ModelSpec>::default();
        options.push("precision", move |spec| spec.precision(precision));
        self.model_options(&options)
    }

    /// Sets the command line's options on every model, over those of the file.
    #[doc(hidden)]
    pub fn model_options(mut self, options: &Overrides<ModelSpec>) -> Self {
        self.model_options.extend(options);
        for model in &mut self.plan.models {
            model.options.extend(options);
        }
        self
    }

    /// How long a phase is measured, ten seconds by default.
    pub fn duration(self, duration: Duration) -> Self {
        self.each_phase(|phase| phase.duration = duration)
    }

    /// Multiplies the time for which each phase is measured. Warm-ups stay as they are.
    pub fn time_scale(self, factor: f64) -> Self {
        let beyond = if factor > 1.0 { Duration::MAX } else { Duration::ZERO };
        let scale = |time: Duration| Duration::try_from_secs_f64(time.as_secs_f64() * factor).unwrap_or(beyond);
        self.each_phase(|phase| phase.duration = scale(phase.duration))
    }

    /// How long the traffic runs before a phase is measured, two seconds by default.
    pub fn warm_up(self, warm_up: Duration) -> Self {
        self.each_phase(|phase| phase.warm_up = warm_up)
    }

    /// Makes the requests of an open loop arrive so many at a time, at the same average rate.
    pub fn burst(self, requests: usize) -> Self {
        self.each_traffic(|traffic| traffic.burst = Some(requests))
    }

    /// Gives the k-th model a share in proportion to `1 / k^exponent`. Their weights must be equal.
    pub fn zipf(self, exponent: f64) -> Self {
        self.each_traffic(|traffic| traffic.zipf = Some(exponent))
    }

    /// Gives each request a deadline, this long after it was due.
    pub fn timeout(self, timeout: Duration) -> Self {
        self.each_traffic(|traffic| traffic.timeout = Some(timeout))
    }

    /// The latency within which an answer counts towards goodput. By default that is the timeout, or else any.
    pub fn target(self, target: Duration) -> Self {
        self.each_traffic(|traffic| traffic.target = Some(target))
    }

    /// Repeats an open loop at other rates, to find the highest at which this share of each model's requests, such as
    /// 0.99, is answered rightly within the target.
    pub fn sweep(self, quantile: f64) -> Self {
        self.each_phase(|phase| phase.sweep = Some(Sweep { quantile, ..Sweep::default() }))
    }

    /// Options for an engine, with those of the file's `[engine]` table set.
    pub fn engine_builder(&self) -> EngineBuilder {
        self.plan.engine.apply(Engine::builder())
    }

    /// Loads the models into `engine`, runs each phase, and unloads them. It blocks, and hands `progress` a line of
    /// text several times a second.
    ///
    /// A request that fails under load is counted in the report, and is no error here.
    pub fn run(&self, engine: &Engine, progress: impl FnMut(&str)) -> Result<Report> {
        self.run_on(engine, progress)
    }

    /// As [`run`](Self::run), on the models of these names that a server has. Their files and options are not used,
    /// and a scenario with copies or churn fails with `Unsupported`.
    #[cfg(feature = "server")]
    pub fn run_remote(&self, server: &super::Remote, progress: impl FnMut(&str)) -> Result<Report> {
        self.run_on(server, progress)
    }

    fn run_on(&self, host: &dyn Host, mut progress: impl FnMut(&str)) -> Result<Report> {
        validate(&self.plan)?;
        let mut report = Report::new(&self.plan);
        let fleet = Fleet::load(host, &self.plan, &self.inputs, &mut report, &mut progress)?;
        for phase in &self.plan.phases {
            phase::run(phase, &fleet, &mut report, &mut progress)?;
        }
        report.note_fallbacks(&host.stats(&self.plan.models));
        Ok(report)
    }

    fn each_phase(mut self, change: impl FnMut(&mut Phase)) -> Self {
        self.plan.phases.iter_mut().for_each(change);
        self
    }

    fn each_traffic(self, mut change: impl FnMut(&mut Traffic)) -> Self {
        self.each_phase(|phase| phase.traffic.iter_mut().for_each(&mut change))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_precision_reaches_the_models_before_and_after_it() {
        let add = |scenario: Scenario, name| scenario.model(name, ModelSpec::file(name), 1.0);
        let scenario = add(add(Scenario::closed_loop(1), "a").precision(Precision::F16), "b");
        assert_eq!(Vec::from_iter(scenario.plan.models.iter().map(ModelPlan::precision)), [Some(Precision::F16); 2]);
    }
}
