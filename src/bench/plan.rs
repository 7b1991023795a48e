//! What a scenario consists of, in the shape of its TOML file. docs/benchmarking.md describes each key.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer};

use crate::error::{bail, error};
use crate::{DeviceChoice, Engine, EngineBuilder, ModelSpec, Precision, Priority, Result};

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

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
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

    #[serde(deserialize_with = "precision")]
    pub precision: Option<Precision>,
    #[serde(deserialize_with = "device")]
    pub device: Option<DeviceChoice>,
    pub max_batch: Option<usize>,
    #[serde(deserialize_with = "duration")]
    pub batch_delay: Option<Duration>,
    pub independent_rows: Option<bool>,
    pub pad: BTreeMap<String, Padding>,
    pub length_buckets: Option<Vec<usize>>,
    pub token_budget: Option<usize>,
    pub queue_capacity: Option<usize>,
    pub queue_bytes: Option<ByteSize>,
    pub warm_up: Vec<Shapes>,
    pub pinned: Option<bool>,
    pub replicas: Option<usize>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Padding {
    axis: usize,
    fill: f64,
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
        #[derive(Deserialize)]
        struct Heading {
            version: Option<i64>,
        }
        // First, because the keys of another version would be reported as unknown.
        match from_toml::<Heading>(text)?.version {
            Some(VERSION) => from_toml(text),
            Some(other) => bail!(Unsupported, "the scenario has version {other}; this vkserve reads version {VERSION}"),
            None => bail!(InvalidInput, "a scenario must begin with `version = {VERSION}`"),
        }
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

    pub fn configure(&self, mut spec: ModelSpec) -> ModelSpec {
        spec = self.precision.into_iter().fold(spec, ModelSpec::precision);
        spec = self.device.iter().cloned().fold(spec, ModelSpec::device);
        spec = self.max_batch.into_iter().fold(spec, ModelSpec::max_batch);
        spec = self.batch_delay.into_iter().fold(spec, ModelSpec::batch_delay);
        spec = self.independent_rows.into_iter().fold(spec, ModelSpec::independent_rows);
        spec = self.pad.iter().fold(spec, |spec, (input, padding)| spec.pad(input, padding.axis, padding.fill));
        spec = self.length_buckets.iter().cloned().fold(spec, ModelSpec::length_buckets);
        spec = self.token_budget.into_iter().fold(spec, ModelSpec::token_budget);
        spec = self.queue_capacity.into_iter().fold(spec, ModelSpec::queue_capacity);
        spec = self.queue_bytes.iter().map(ByteSize::as_u64).fold(spec, ModelSpec::queue_bytes);
        spec = self.warm_up.iter().cloned().fold(spec, ModelSpec::warm_up);
        spec = self.pinned.into_iter().fold(spec, ModelSpec::pinned);
        self.replicas.into_iter().fold(spec, ModelSpec::replicas)
    }
}

impl Traffic {
    /// The latency within which an answer counts towards goodput.
    pub fn target(&self) -> Option<Duration> {
        self.target.or(self.timeout)
    }
}

/// The error takes one line.
fn from_toml<T: DeserializeOwned>(text: &str) -> Result<T> {
    toml::from_str(text).map_err(|failure| {
        let before = failure.span().and_then(|span| text.as_bytes().get(..span.start)).unwrap_or_default();
        let line = before.iter().filter(|&&byte| byte == b'\n').count() + 1;
        error!(InvalidInput, "line {line}: {}", failure.message().trim().replace('\n', "; "))
    })
}

fn duration<'de, D: Deserializer<'de>, T: From<Duration>>(source: D) -> Result<T, D::Error> {
    let hint = || D::Error::custom("write a time in quotes and with its unit, as in \"10s\" or \"50ms\"");
    let text = String::deserialize(source).map_err(|_| hint())?;
    humantime::parse_duration(&text).map(T::from).map_err(|_| hint())
}

fn device<'de, D: Deserializer<'de>>(source: D) -> Result<Option<DeviceChoice>, D::Error> {
    String::deserialize(source)?.parse().map(Some).map_err(D::Error::custom)
}

fn precision<'de, D: Deserializer<'de>>(source: D) -> Result<Option<Precision>, D::Error> {
    match String::deserialize(source)?.as_str() {
        "f32" => Ok(Some(Precision::F32)),
        "f16" => Ok(Some(Precision::F16)),
        other => Err(D::Error::unknown_variant(other, &["f32", "f16"])),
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
