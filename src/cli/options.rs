//! The flags for engine and model options, which are generated from the library's option tables, and the parsers that
//! several commands share.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use clap::builder::{OsStringValueParser, PossibleValuesParser, TypedValueParser};
use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};
use vkserve::cli_support::{
    ENGINE_OPTIONS, MODEL_OPTIONS, OptionDef, Overrides, ValueKind, parse_named_shape, quantizes_weights,
};
use vkserve::{Engine, EngineBuilder, Model, ModelSpec, Pending, WeightFormat};

use crate::charset;

/// The engine and model options that were given on the command line.
pub struct OptionFlags {
    pub engine: Overrides<EngineBuilder>,
    pub model: Overrides<ModelSpec>,
}

impl OptionFlags {
    /// The name of every flag, without its leading dashes.
    pub fn names() -> impl Iterator<Item = &'static str> {
        ENGINE_OPTIONS.iter().filter_map(flag_name).chain(MODEL_OPTIONS.iter().filter_map(flag_name))
    }

    pub fn start_engine(&self) -> Result<Engine> {
        Ok(self.engine.apply(Engine::builder()).start()?)
    }

    /// Starts an engine with this one device and this memory budget, whatever the flags say of those two.
    pub fn start_engine_within(&self, device: &str, budget: u64) -> Result<Engine> {
        let option = ENGINE_OPTIONS.iter().find(|option| option.flag().as_deref() == Some("device"));
        let only_device = option.context("there is no device option")?.parse_flag(&[device.as_ref()])?;
        let builder = only_device.apply(self.engine.apply(Engine::builder()));
        Ok(builder.memory_budget(budget).start()?)
    }

    pub fn load(&self, engine: &Engine, name: &str, spec: ModelSpec) -> Pending<Model> {
        engine.load(name, self.model.apply(spec))
    }

    /// Returns true if the option `weights` changes the models that [`Self::load`] loads.
    pub fn quantizes_weights(&self) -> bool {
        quantizes_weights(&self.model.apply(ModelSpec::bytes(Vec::new())))
    }

    /// Says whether any flag names an input or an output.
    pub fn name_tensors(&self) -> bool {
        ["outputs", "pad", "picture", "pool", "warm_up"].iter().any(|option| self.model.contains(option))
    }

    /// Like [`Self::load`], with the weights as the file stores them.
    pub fn load_unquantized(&self, engine: &Engine, name: &str, spec: ModelSpec) -> Pending<Model> {
        engine.load(name, self.model.apply(spec).weights(WeightFormat::File))
    }
}

impl Args for OptionFlags {
    fn augment_args(command: Command) -> Command {
        let command = add_flags(command, ENGINE_OPTIONS, "Engine options");
        let command = add_flags(command, MODEL_OPTIONS, "Model options");
        command.mut_arg("no-cache", |flag| flag.conflicts_with("cache-dir"))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for OptionFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self { engine: read_flags(matches, ENGINE_OPTIONS)?, model: read_flags(matches, MODEL_OPTIONS)? })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}

/// clap wants names that live as long as the process.
fn flag_name<B: 'static>(option: &OptionDef<B>) -> Option<&'static str> {
    Some(option.flag()?.leak())
}

fn add_flags<B: 'static>(mut command: Command, options: &'static [OptionDef<B>], heading: &'static str) -> Command {
    for option in options {
        let Some(name) = flag_name(option) else { continue };
        // A value is checked as clap meets it, so that the error names its flag.
        let check = |value: OsString| option.parse_flag(&[&value]).map(|_| value);
        let flag = Arg::new(name)
            .long(name)
            .help(option.help())
            .help_heading(heading)
            .action(if option.is_repeatable() { ArgAction::Append } else { ArgAction::Set })
            .value_parser(OsStringValueParser::new().try_map(check));
        command = command.arg(match option.kind() {
            ValueKind::Switch => {
                flag.value_name("true|false").num_args(0..=1).require_equals(true).default_missing_value("true")
            }
            ValueKind::Duration => flag.value_name("DURATION"),
            ValueKind::Other(placeholder) => flag.value_name(placeholder),
        });
    }
    command
}

fn read_flags<B: 'static>(matches: &ArgMatches, options: &[OptionDef<B>]) -> Result<Overrides<B>, clap::Error> {
    let mut overrides = Overrides::default();
    for option in options {
        let Some(values) = option.flag().and_then(|name| matches.get_raw(&name)) else { continue };
        let parsed = option.parse_flag(&values.collect::<Vec<&OsStr>>());
        overrides.extend(&parsed.map_err(|error| clap::Error::raw(ErrorKind::ValueValidation, error))?);
    }
    Ok(overrides)
}

/// Calls a builder's `setter` if its flag was given.
pub fn if_given<B, V>(builder: B, value: Option<V>, setter: fn(B, V) -> B) -> B {
    match value {
        Some(value) => setter(builder, value),
        None => builder,
    }
}

/// Reads the bearer token from `file`, or else from the environment. A flag would show it to every user of the machine.
pub fn read_token(file: Option<&Path>) -> Result<Option<String>> {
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
    parse_named_shape(text).ok_or("write an input's name and its sizes, as in input_ids=1x128")
}

pub fn parse_size(text: &str) -> Result<u64, &'static str> {
    text.parse().map(|ByteSize(bytes)| bytes).map_err(|_| "write a size, as in 512MiB or 4GB")
}

/// A parser for a flag whose value is one of these names.
pub fn one_of<T: Copy + Send + Sync>(choices: &'static [(&'static str, T)]) -> impl TypedValueParser<Value = T> {
    let value_of = |given: String| {
        let choice = choices.iter().find(|(name, _)| *name == given);
        choice.map(|&(_, value)| value).ok_or("unknown")
    };
    PossibleValuesParser::new(choices.iter().map(|&(name, _)| name)).try_map(value_of)
}
