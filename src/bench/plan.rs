//! What a scenario consists of, in the shape of its TOML file. docs/benchmarking.md describes each key.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use crate::options::text::{self, duration, with_model_options};
use crate::{Engine, EngineBuilder, ModelSpec, Priority, Result};

const VERSION: i64 = 1;

/// A shape for some or all of a model's inputs.
pub type Shapes = BTreeMap<String, Vec<usize>>;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Plan {
    version: i64,
    pub title: String,
    pub seed: u64,
    pub engine: EnginePlan,
    #[serde(rename = "model")]
    pub models: Vec<ModelPlan>,
    #[serde(rename = "phase")]
    pub phases: Vec<Phase>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct EnginePlan {
    memory_budget: Option<ByteSize>,
    host_budget: Option<ByteSize>,
    cache: Option<bool>,
    cpu_threads: Option<usize>,
}

with_model_options! {
    pub struct ModelPlan {
        pub name: String,
        pub path: PathBuf,
        /// Takes the place of `path` in a scenario that a program has built.
        #[serde(skip)]
        pub spec: Option<ModelSpec>,
        pub copies: Option<usize>,

        pub shapes: Vec<Shapes>,
        pub values: BTreeMap<String, [f64; 2]>,
        pub pool: Option<usize>,
        pub checked: Option<usize>,
        pub tolerance: Option<f64>,
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Phase {
    pub name: String,
    #[serde(deserialize_with = "duration")]
    pub duration: Duration,
    #[serde(deserialize_with = "duration")]
    pub warm_up: Duration,
    pub traffic: Vec<Traffic>,
    /// Models that are loaded, called once and unloaded, in turn, while the phase is measured.
    pub churn: Vec<String>,
    /// Varies the rate of the first traffic.
    pub sweep: Option<Sweep>,
}

/// One source of requests.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Traffic {
    pub models: Vec<String>,
    pub weights: Option<Vec<f64>>,
    pub zipf: Option<f64>,
    pub concurrency: Option<usize>,
    pub rate: Option<f64>,
    pub relative_rate: Option<RelativeRate>,
    pub burst: Option<usize>,
    #[serde(deserialize_with = "priority")]
    pub priority: Option<Priority>,
    #[serde(deserialize_with = "duration")]
    pub timeout: Option<Duration>,
    #[serde(deserialize_with = "duration")]
    pub target: Option<Duration>,
}

/// A multiple of the throughput that the same models had in an earlier phase.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RelativeRate {
    pub phase: String,
    pub times: f64,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sweep {
    /// The share of requests that must be answered rightly within the target.
    pub quantile: f64,
    /// The most rates to try.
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

impl Plan {
    pub fn parse(text: &str) -> Result<Self> {
        text::read(text, "scenario", VERSION)
    }

    pub fn traffic(&self) -> impl Iterator<Item = &Traffic> {
        self.phases.iter().flat_map(|phase| &phase.traffic)
    }
}

impl EnginePlan {
    pub fn builder(&self) -> EngineBuilder {
        let mut builder = Engine::builder();
        builder = self.memory_budget.iter().map(ByteSize::as_u64).fold(builder, EngineBuilder::memory_budget);
        builder = self.host_budget.iter().map(ByteSize::as_u64).fold(builder, EngineBuilder::host_budget);
        builder = self.cpu_threads.into_iter().fold(builder, EngineBuilder::cpu_threads);
        if self.cache == Some(false) { builder.no_cache() } else { builder }
    }
}

impl ModelPlan {
    pub fn copies(&self) -> usize {
        self.copies.unwrap_or(1)
    }

    /// The model as its file has it.
    pub fn original(&self) -> ModelSpec {
        self.configure(self.spec.clone().unwrap_or_else(|| ModelSpec::file(&self.path)))
    }
}

impl Traffic {
    /// The latency within which an answer counts towards goodput.
    pub fn target(&self) -> Option<Duration> {
        self.target.or(self.timeout)
    }
}

fn priority<'de, D: Deserializer<'de>>(source: D) -> Result<Option<Priority>, D::Error> {
    match String::deserialize(source)?.as_str() {
        "low" => Ok(Some(Priority::Low)),
        "normal" => Ok(Some(Priority::Normal)),
        "high" => Ok(Some(Priority::High)),
        other => Err(D::Error::unknown_variant(other, &["low", "normal", "high"])),
    }
}
