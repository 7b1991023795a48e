//! The public builder of a benchmark scenario, and the entry point that runs one.

use std::path::PathBuf;
use std::time::Duration;

use super::definition::{ModelDefinition, Phase, ScenarioDefinition, Sweep, Traffic};
use super::inputs::Inputs;
use super::model_set::ModelSet;
use super::phase;
#[cfg(feature = "server")]
use super::remote::Remote;
use super::report::Report;
use super::system::SystemUnderTest;
use super::text::TextShape;
use super::validate::validate;
use crate::config::Overrides;
use crate::{Engine, EngineBuilder, ModelSpec, Precision, Result};

/// Models, and the traffic that they get.
///
/// A scenario that a program builds has a single phase. A scenario from a file may have several, each with several
/// sources of traffic, and the methods here then apply to all of them. Values are checked by [`run`](Self::run).
#[derive(Clone, Debug)]
#[must_use]
pub struct Scenario {
    definition: ScenarioDefinition,
    inputs: Inputs,
    /// The options that were set for all models, kept for those that are yet to be added.
    model_options: Overrides<ModelSpec>,
}

impl Scenario {
    /// Runs `concurrency` callers, each of which sends its next request when its previous one has been answered.
    pub fn closed_loop(concurrency: usize) -> Self {
        Self::new(Traffic { concurrency: Some(concurrency), ..Traffic::default() })
    }

    /// Sends requests at random (Poisson) times, `rate` a second on average, however slowly they are answered. Latency
    /// counts from the time at which a request was due.
    pub fn open_loop(rate: f64) -> Self {
        Self::new(Traffic { rate: Some(rate), ..Traffic::default() })
    }

    fn new(traffic: Traffic) -> Self {
        let mut definition = ScenarioDefinition::default();
        definition.phases.push(Phase { traffic: vec![traffic], ..Phase::default() });
        Self { definition, inputs: Inputs::new(), model_options: Overrides::default() }
    }

    /// Reads the text of a scenario file. `locate` turns each model's `path` into the path of a local file.
    ///
    /// Fails with `InvalidInput` for an unknown key or a wrong value, and with `Unsupported` for another `version`.
    pub fn from_toml(text: &str, mut locate: impl FnMut(&str) -> Result<PathBuf>) -> Result<Self> {
        let mut definition = ScenarioDefinition::parse(text)?;
        validate(&definition)?;
        for model in &mut definition.models {
            model.path = locate(&model.path.to_string_lossy())?;
        }
        Ok(Self { definition, inputs: Inputs::new(), model_options: Overrides::default() })
    }

    /// Adds a model to the mix. The model's share of the requests is proportional to `weight`.
    pub fn model(self, name: impl Into<String>, spec: ModelSpec, weight: f64) -> Self {
        self.add(ModelDefinition { name: name.into(), spec: Some(spec), ..ModelDefinition::default() }, weight)
    }

    /// Adds a model that a server hosts, as [`model`](Self::model) adds a local one.
    #[cfg(feature = "server")]
    pub fn remote_model(self, name: impl Into<String>, weight: f64) -> Self {
        let name = name.into();
        self.add(ModelDefinition { path: name.clone().into(), name, ..ModelDefinition::default() }, weight)
    }

    fn add(mut self, model: ModelDefinition, weight: f64) -> Self {
        let name = model.name.clone();
        self.definition.models.push(ModelDefinition { options: self.model_options.clone(), ..model });
        self.each_traffic(&|traffic| {
            let weights = traffic.weights.get_or_insert_with(|| vec![1.0; traffic.models.len()]);
            weights.push(weight);
            traffic.models.push(name.clone());
        })
    }

    /// Sets shapes and values for all models. A shape applies to every input of its name that it fits, and must fit one.
    pub fn inputs(mut self, inputs: Inputs) -> Self {
        self.inputs = inputs;
        self
    }

    /// Sends made-up text, and not tensors, to every model that has been added. A server gets it on its text routes.
    pub fn text(mut self, shape: TextShape) -> Self {
        self.definition.models.iter_mut().for_each(|model| model.text = Some(shape));
        self
    }

    /// Sets the precision of every model.
    pub fn precision(self, precision: Precision) -> Self {
        let mut options = Overrides::<ModelSpec>::default();
        options.push("precision", move |spec| spec.precision(precision));
        self.model_options(&options)
    }

    /// Sets the command line's options on every model, over those of the file.
    #[doc(hidden)]
    pub fn model_options(mut self, options: &Overrides<ModelSpec>) -> Self {
        self.model_options.extend(options);
        for model in &mut self.definition.models {
            model.options.extend(options);
        }
        self
    }

    /// Sets how long each phase is measured, ten seconds by default.
    pub fn duration(self, duration: Duration) -> Self {
        self.each_phase(&|phase| phase.duration = duration)
    }

    /// Multiplies the time for which each phase is measured. Warm-ups stay as they are.
    pub fn time_scale(self, factor: f64) -> Self {
        let out_of_range = if factor > 1.0 { Duration::MAX } else { Duration::ZERO };
        let scale = |time: Duration| Duration::try_from_secs_f64(time.as_secs_f64() * factor).unwrap_or(out_of_range);
        self.each_phase(&|phase| phase.duration = scale(phase.duration))
    }

    /// Sets how long the traffic runs before a phase is measured, two seconds by default.
    pub fn warm_up(self, warm_up: Duration) -> Self {
        self.each_phase(&|phase| phase.warm_up = warm_up)
    }

    /// Makes the requests of an open loop arrive in groups of this size, at the same average rate.
    pub fn burst(self, requests: usize) -> Self {
        self.each_traffic(&|traffic| traffic.burst = Some(requests))
    }

    /// Gives the k-th model a share proportional to `1 / k^exponent`. The models' weights must be equal.
    pub fn zipf(self, exponent: f64) -> Self {
        self.each_traffic(&|traffic| traffic.zipf = Some(exponent))
    }

    /// Gives each request a deadline, this long after it was due.
    pub fn timeout(self, timeout: Duration) -> Self {
        self.each_traffic(&|traffic| traffic.timeout = Some(timeout))
    }

    /// Sets the latency within which an answer counts towards goodput. The default is the timeout, or else no limit.
    pub fn target(self, target: Duration) -> Self {
        self.each_traffic(&|traffic| traffic.target = Some(target))
    }

    /// Repeats an open loop at other rates, to find the highest at which this share of each model's requests, such as
    /// 0.99, is answered correctly within the target.
    pub fn sweep(self, quantile: f64) -> Self {
        self.each_phase(&|phase| phase.sweep = Some(Sweep { quantile, ..Sweep::default() }))
    }

    /// Returns an engine builder with the options of the file's `[engine]` table.
    pub fn engine_builder(&self) -> EngineBuilder {
        self.definition.engine.apply(Engine::builder())
    }

    /// Loads the models into `engine`, runs each phase, and unloads them. This blocks, and hands `progress` a line
    /// of text several times a second.
    ///
    /// A request that fails under load is counted in the report, and does not make this call fail.
    pub fn run(&self, engine: &Engine, mut progress: impl FnMut(&str)) -> Result<Report> {
        self.run_on(engine, &mut progress)
    }

    /// Does what [`run`](Self::run) does, on a server's models of the same names. The models' files and options are not
    /// used, and a scenario with copies or churn fails with `Unsupported`.
    #[cfg(feature = "server")]
    pub fn run_remote(&self, server: &Remote, mut progress: impl FnMut(&str)) -> Result<Report> {
        self.run_on(server, &mut progress)
    }

    fn run_on(&self, system: &dyn SystemUnderTest, progress: &mut dyn FnMut(&str)) -> Result<Report> {
        validate(&self.definition)?;
        let mut report = Report::new(&self.definition.title);
        let models = ModelSet::load(system, &self.definition, &self.inputs, &mut report, progress)?;
        for phase in &self.definition.phases {
            phase::run(phase, &models, &mut report, progress)?;
        }
        report.add_fallbacks(&system.stats(&self.definition.models));
        Ok(report)
    }

    fn each_phase(mut self, change: &dyn Fn(&mut Phase)) -> Self {
        self.definition.phases.iter_mut().for_each(change);
        self
    }

    fn each_traffic(self, change: &dyn Fn(&mut Traffic)) -> Self {
        self.each_phase(&|phase| phase.traffic.iter_mut().for_each(change))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_precision_reaches_the_models_before_and_after_it() {
        let add = |scenario: Scenario, name| scenario.model(name, ModelSpec::file(name), 1.0);
        let scenario = add(add(Scenario::closed_loop(1), "a").precision(Precision::F16), "b");
        assert_eq!(
            Vec::from_iter(scenario.definition.models.iter().map(ModelDefinition::precision)),
            [Some(Precision::F16); 2]
        );
    }
}
