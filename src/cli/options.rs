//! The options of every command that starts an engine.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use vkserve::{DeviceChoice, Engine, EngineBuilder, Model, ModelSpec, Pending, Precision, Tier};

use crate::charset;

#[derive(Args)]
pub struct EngineOptions {
    /// auto (every hardware GPU, else the CPU), gpu, cpu, vulkan:N or a UUID; may be repeated
    #[arg(long = "device", value_name = "DEVICE", default_value = "auto")]
    devices: Vec<DeviceChoice>,

    /// What to compute in [default: what the file gives each value]
    #[arg(long, value_parser = one_of(&[("f32", Precision::F32), ("f16", Precision::F16)]))]
    pub precision: Option<Precision>,

    /// Use exactly these GPU kernels [default: the best that each GPU has]
    #[arg(long, value_parser = one_of(&[("portable", Tier::Portable), ("matrix", Tier::Matrix)]))]
    tier: Option<Tier>,

    /// The most memory that models may hold on each device [default: nine tenths of what a GPU has free; three quarters
    /// of the host's or the container's memory for the CPU]
    #[arg(long, value_name = "512MiB", value_parser = parse_size)]
    memory_budget: Option<u64>,

    /// Give each GPU empty work for this long after a request, so that it does not lower its clocks
    #[arg(long, value_name = "30s", value_parser = humantime::parse_duration)]
    keep_clocks_up: Option<Duration>,
}

impl EngineOptions {
    pub fn start(&self) -> Result<Engine> {
        Ok(self.configure(Engine::builder()).start()?)
    }

    pub fn configure(&self, mut builder: EngineBuilder) -> EngineBuilder {
        builder = self.devices.iter().cloned().fold(builder, EngineBuilder::device);
        builder = self.memory_budget.into_iter().fold(builder, EngineBuilder::memory_budget);
        builder = self.keep_clocks_up.into_iter().fold(builder, EngineBuilder::keep_clocks_up);
        self.tier.into_iter().fold(builder, EngineBuilder::tier)
    }

    /// An engine with one device and this budget, whatever the options say of those.
    pub fn start_within(&self, device: DeviceChoice, budget: u64) -> Result<Engine> {
        Self { devices: vec![device], memory_budget: Some(budget), ..*self }.start()
    }

    pub fn spec(&self, spec: ModelSpec) -> ModelSpec {
        self.precision.into_iter().fold(spec, ModelSpec::precision)
    }

    pub fn load(&self, engine: &Engine, name: &str, spec: ModelSpec) -> Pending<Model> {
        engine.load(name, self.spec(spec))
    }
}

/// From `file`, or else from the environment. A flag would show it to every user of the machine.
pub fn token(file: Option<&Path>) -> Result<Option<String>> {
    let Some(file) = file else {
        let variable = std::env::var_os("VKSERVE_TOKEN");
        return Ok(variable.map(|token| charset::decode_lossy(token.as_encoded_bytes()).trim().to_owned()));
    };
    let bytes = std::fs::read(file).with_context(|| format!("cannot read {}", file.display()))?;
    let text = charset::decode(&bytes);
    let text = text.with_context(|| format!("{} is not UTF-8 text; save it as UTF-8", file.display()))?;
    Ok(Some(text.trim().to_owned()))
}

pub fn parse_shape(text: &str) -> Result<(String, Vec<usize>), &'static str> {
    let parse = |(name, sizes): (&str, &str)| {
        Some((name.to_owned(), sizes.split_terminator('x').map(|size| size.parse().ok()).collect::<Option<_>>()?))
    };
    text.rsplit_once('=').and_then(parse).ok_or("write an input's name and its sizes, as in input_ids=1x128")
}

pub fn parse_size(text: &str) -> Result<u64, &'static str> {
    text.parse().map(|ByteSize(bytes)| bytes).map_err(|_| "write a size, as in 512MiB or 4GB")
}

pub fn one_of<T: Copy + Send + Sync>(choices: &'static [(&'static str, T)]) -> impl TypedValueParser<Value = T> {
    let find = |name: String| choices.iter().find(|choice| choice.0 == name).map(|choice| choice.1).ok_or("unknown");
    PossibleValuesParser::new(choices.iter().map(|choice| choice.0)).try_map(find)
}
