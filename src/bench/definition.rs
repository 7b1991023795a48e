//! The definition of a scenario, and how it is read from a TOML file. docs/benchmarking.md describes each key.

use std::path::PathBuf;
use std::time::Duration;

use super::text::TextShape;
use crate::collections::SortedMap;
use crate::config::{
    ENGINE_OPTIONS, FromOptionValue, MODEL_OPTIONS, OptionValue, Overrides, TableReader, ValueData, toml,
};
use crate::{EngineBuilder, ModelSpec, Precision, Priority, Result};

const VERSION: u64 = 1;

/// A shape for some or all of a model's inputs.
pub type NamedShapes = SortedMap<String, Vec<usize>>;

#[derive(Clone, Debug, Default)]
pub struct ScenarioDefinition {
    pub title: String,
    pub seed: u64,
    pub engine: Overrides<EngineBuilder>,
    pub models: Vec<ModelDefinition>,
    pub phases: Vec<Phase>,
}

#[derive(Clone, Debug, Default)]
pub struct ModelDefinition {
    pub name: String,
    pub path: PathBuf,
    /// A scenario that a program has built gives this instead of `path`.
    pub spec: Option<ModelSpec>,
    pub options: Overrides<ModelSpec>,
    pub copies: Option<usize>,

    /// If this is set, requests are text and not tensors.
    pub text: Option<TextShape>,
    pub shapes: Vec<NamedShapes>,
    /// The lowest and the highest value of some inputs.
    pub values: SortedMap<String, [f64; 2]>,
    pub pool_size: Option<usize>,
    /// The number of the pool's requests whose outputs are checked.
    pub checked: Option<usize>,
    pub tolerance: Option<f64>,
}

#[derive(Clone, Debug)]
pub struct Phase {
    pub name: String,
    pub duration: Duration,
    pub warm_up: Duration,
    pub traffic: Vec<Traffic>,
    /// Models that are loaded, called once and unloaded, in turn, while the phase is measured.
    pub churn: Vec<String>,
    /// A sweep varies the rate of the first source of traffic.
    pub sweep: Option<Sweep>,
}

/// One source of requests.
#[derive(Clone, Debug, Default)]
pub struct Traffic {
    pub models: Vec<String>,
    pub weights: Option<Vec<f64>>,
    pub zipf: Option<f64>,
    pub concurrency: Option<usize>,
    pub rate: Option<f64>,
    pub relative_rate: Option<RelativeRate>,
    pub burst: Option<usize>,
    pub priority: Option<Priority>,
    pub timeout: Option<Duration>,
    pub target: Option<Duration>,
}

/// A multiple of the throughput that the same models had in an earlier phase.
#[derive(Clone, Debug)]
pub struct RelativeRate {
    pub phase: String,
    pub times: f64,
}

#[derive(Clone, Copy, Debug)]
pub struct Sweep {
    /// The share of requests that must be answered correctly within the target.
    pub quantile: f64,
    /// The largest number of rates to try.
    pub steps: usize,
}

impl Default for Phase {
    fn default() -> Self {
        Self {
            name: "main".into(),
            duration: Duration::from_secs(10),
            // A GPU's clocks take this long to rise.
            warm_up: Duration::from_secs(2),
            traffic: Vec::new(),
            churn: Vec::new(),
            sweep: None,
        }
    }
}

impl Default for Sweep {
    fn default() -> Self {
        Self { quantile: 0.99, steps: 16 }
    }
}

impl ScenarioDefinition {
    pub fn parse(text: &str) -> Result<Self> {
        let mut table = toml::read_versioned(text, "scenario", VERSION)?;
        let mut scenario = Self {
            title: table.get("title")?.unwrap_or_default(),
            seed: table.get("seed")?.unwrap_or_default(),
            engine: Overrides::default(),
            models: table.get("model")?.unwrap_or_default(),
            phases: table.get("phase")?.unwrap_or_default(),
        };
        if let Some(engine) = table.take("engine") {
            let mut engine = TableReader::new(&engine)?;
            scenario.engine = Overrides::read(ENGINE_OPTIONS, &mut engine)?;
            engine.finish()?;
        }
        table.finish()?;
        Ok(scenario)
    }

    pub fn model(&self, name: &str) -> Option<&ModelDefinition> {
        self.models.iter().find(|model| model.name == name)
    }

    /// Returns true if some phase sends requests to the model.
    pub fn has_traffic(&self, model: &str) -> bool {
        self.phases.iter().any(|phase| phase.has_traffic(model))
    }
}

impl Phase {
    pub fn has_traffic(&self, model: &str) -> bool {
        self.traffic.iter().any(|traffic| traffic.models.iter().any(|name| name == model))
    }
}

impl ModelDefinition {
    pub fn copy_count(&self) -> usize {
        self.copies.unwrap_or(1)
    }

    /// Returns the name under which the engine knows a copy, such as `resnet#7`. The original keeps the plain name.
    pub fn copy_name(&self, index: usize) -> String {
        format!("{}#{index}", self.name)
    }

    /// Returns the spec of a copy whose file is `bytes`.
    pub fn spec_from_bytes(&self, bytes: Vec<u8>) -> ModelSpec {
        self.options.apply(ModelSpec::bytes(bytes))
    }

    /// Returns the spec of the model with its weights unchanged.
    pub fn original_spec(&self) -> ModelSpec {
        self.options.apply(self.spec.clone().unwrap_or_else(|| ModelSpec::file(&self.path)))
    }

    /// Returns the precision that the scenario asks for, if any.
    pub fn precision(&self) -> Option<Precision> {
        self.options.apply(ModelSpec::file(&self.path)).options.precision
    }
}

/// Undoes [`ModelDefinition::copy_name`]. Returns `None` if the name is not that of a copy.
pub fn original_name(copy_name: &str) -> Option<&str> {
    let (name, index) = copy_name.rsplit_once('#')?;
    index.parse::<usize>().is_ok().then_some(name)
}

impl Traffic {
    /// Returns the latency within which an answer counts towards goodput.
    pub fn target(&self) -> Option<Duration> {
        self.target.or(self.timeout)
    }
}

impl FromOptionValue for ModelDefinition {
    fn parse(value: &OptionValue) -> Result<Self> {
        let mut table = TableReader::new(value)?;
        // A number is the size of the pool of requests. A table is the model option that pools an output's tokens.
        let pools_outputs = table.peek("pool").is_some_and(|pool| matches!(pool.data, ValueData::Table(_)));
        let model = Self {
            name: table.get("name")?.unwrap_or_default(),
            path: table.get("path")?.unwrap_or_default(),
            spec: None,
            copies: table.get("copies")?,
            text: table.get::<String>("text")?.as_deref().map(str::parse).transpose()?,
            shapes: table.get("shapes")?.unwrap_or_default(),
            values: table.get("values")?.unwrap_or_default(),
            pool_size: if pools_outputs { None } else { table.get("pool")? },
            checked: table.get("checked")?,
            tolerance: table.get("tolerance")?,
            options: Overrides::read(MODEL_OPTIONS, &mut table)?,
        };
        table.finish()?;
        Ok(model)
    }
}

impl FromOptionValue for Phase {
    fn parse(value: &OptionValue) -> Result<Self> {
        let mut table = TableReader::new(value)?;
        let default = Self::default();
        let phase = Self {
            name: table.get("name")?.unwrap_or(default.name),
            duration: table.get("duration")?.unwrap_or(default.duration),
            warm_up: table.get("warm_up")?.unwrap_or(default.warm_up),
            traffic: table.get("traffic")?.unwrap_or_default(),
            churn: table.get("churn")?.unwrap_or_default(),
            sweep: table.get("sweep")?,
        };
        table.finish()?;
        Ok(phase)
    }
}

impl FromOptionValue for Traffic {
    fn parse(value: &OptionValue) -> Result<Self> {
        let mut table = TableReader::new(value)?;
        let traffic = Self {
            models: table.get("models")?.unwrap_or_default(),
            weights: table.get("weights")?,
            zipf: table.get("zipf")?,
            concurrency: table.get("concurrency")?,
            rate: table.get("rate")?,
            relative_rate: table.get("relative_rate")?,
            burst: table.get("burst")?,
            priority: table.get("priority")?,
            timeout: table.get("timeout")?,
            target: table.get("target")?,
        };
        table.finish()?;
        Ok(traffic)
    }
}

impl FromOptionValue for RelativeRate {
    fn parse(value: &OptionValue) -> Result<Self> {
        let [phase, times] = TableReader::pair(value, ["phase", "times"])?;
        Ok(Self { phase: String::parse(&phase)?, times: f64::parse(&times)? })
    }
}

impl FromOptionValue for Sweep {
    fn parse(value: &OptionValue) -> Result<Self> {
        let mut table = TableReader::new(value)?;
        let default = Self::default();
        let quantile = table.get("quantile")?.unwrap_or(default.quantile);
        let steps = table.get("steps")?.unwrap_or(default.steps);
        table.finish()?;
        Ok(Self { quantile, steps })
    }
}
