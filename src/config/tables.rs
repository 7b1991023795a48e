//! The tables of engine, model and image options, and the values that have several parts.
//!
//! A row has the same name everywhere, unless `in_toml`, `in_c` or `in_cli` gives another name or `None`.

use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;

use super::definition::{OptionDef, Overrides, option};
use super::parse::{FromOptionValue, ValueKind, pair};
use super::table_reader::TableReader;
use super::value::{OptionValue, ValueData};
use crate::collections::{CollectSmall, SortedMap};
use crate::{ChainStep, EngineBuilder, ModelSpec, Picture, Pooling, Result, State};

/// The options of [`EngineBuilder`].
#[rustfmt::skip]
pub const ENGINE_OPTIONS: &[OptionDef<EngineBuilder>] = &[
    option!("device", EngineBuilder::device,
        "auto (every hardware GPU, else the CPU), gpu, cpu, vulkan:N or a UUID; may be repeated [default: auto]")
        .replacing(EngineBuilder::clear_devices),
    option!("tier", EngineBuilder::tier,
        "Use exactly these GPU kernels [default: the best that each GPU has]"),
    option!("cache_dir", set_cache_dir,
        "Where compiled pipelines and measured tiles are kept [default: vkserve in the user's cache folder]"),
    option!("cache", |engine: EngineBuilder, cache: bool| if cache { engine } else { engine.no_cache() },
        "Keep no compiled pipelines or measured tiles")
        .in_cli(Some("no_cache")),
    option!("cpu_threads", EngineBuilder::cpu_threads,
        "The most threads that compute on the CPU [default: one for each core]"),
    option!("memory_budget", |engine: EngineBuilder, ByteSize(bytes)| engine.memory_budget(bytes),
        "The most memory that models may hold on each device [default: nine tenths of what a GPU has free; three \
         quarters of the host's or the container's memory for the CPU]"),
    option!("host_budget", |engine: EngineBuilder, ByteSize(bytes)| engine.host_budget(bytes),
        "The most host memory for parked models; the rest goes to disk [default: no limit]"),
    option!("start_timeout", EngineBuilder::start_timeout,
        "How long the GPUs may take to open [default: 1m]"),
    option!("stall_timeout", EngineBuilder::stall_timeout,
        "How long one call to a GPU's driver may take before the GPU counts as lost [default: 1m; 10m for a software driver]"),
    option!("shutdown_timeout", EngineBuilder::shutdown_timeout,
        "How long a shutdown waits for the engine's threads [default: 10s]"),
    option!("restarts", |engine: EngineBuilder, Restarts { limit, first_delay }| engine.restarts(limit, first_delay),
        "How many times in a row a model or a device is restarted, and the first backoff [default: 5,50ms]"),
    option!("remember_hangs", EngineBuilder::remember_hangs,
        "Record a GPU that hangs, and avoid it at later starts"),
    option!("keep_clocks_up", EngineBuilder::keep_clocks_up,
        "Give each GPU empty work for this long after a request, so that it does not lower its clocks"),
    option!("tune_kernels", EngineBuilder::tune_kernels,
        "Measure the kernels' tiles while a GPU is idle, and use the fastest [default: on]"),
];

/// The options of [`ModelSpec`].
#[rustfmt::skip]
pub const MODEL_OPTIONS: &[OptionDef<ModelSpec>] = &[
    option!("precision", ModelSpec::precision,
        "What to compute in [default: what the file gives each value]"),
    option!("weights", ModelSpec::weights,
        "Quantise a float model's matrices as it loads, which saves memory and changes its answers [default: file]"),
    // A flag applies to every model, so the engine's flags of these two names do the same job.
    option!("device", ModelSpec::device).in_cli(None),
    option!("remember_hangs", ModelSpec::remember_hangs).in_cli(None),
    // In TOML and on the command line, `timeout` is a request's.
    option!("load_timeout", ModelSpec::timeout,
        "How long a load may take [default: 10m]")
        .in_c(Some("timeout")),
    option!("cpu_fallback", ModelSpec::cpu_fallback,
        "Move a model to the CPU if no GPU can run it [default: on, unless only GPUs were asked for]"),
    option!("outputs", ModelSpec::add_output,
        "Make this value of the model an output, and drop what the outputs do not need; may be repeated")
        .replacing(|spec| spec.outputs([""; 0])).in_c(Some("output")).in_cli(Some("extract")),
    // The C API has the functions `vks_spec_picture` and `vks_spec_pool` for these two.
    option!("picture", set_pictures,
        "Make an input take u8 images, as in 'images={size=[640,640],letterbox=114}'; may be repeated")
        .repeatable().in_c(None),
    option!("pool", set_poolings,
        "Pool an output's tokens into one vector, as in 'hidden={mask=\"attention_mask\"}'; may be repeated")
        .repeatable().in_c(None),
    option!("truncate", ModelSpec::truncate,
        "Cut a text that has more tokens than its model takes, instead of refusing it [default: on]"),
    option!("queue_capacity", ModelSpec::queue_capacity,
        "How many requests may wait for a model [default: 1024]"),
    option!("queue_bytes", |spec: ModelSpec, ByteSize(bytes)| spec.queue_bytes(bytes),
        "How many bytes of inputs may wait for a model [default: 1GiB]"),
    option!("max_batch", ModelSpec::max_batch,
        "The most rows in a batch; 1 turns batching off [default: 32; 1024 for a checkpoint]"),
    option!("batch_delay", ModelSpec::batch_delay,
        "How long a request may wait for others to join its batch [default: 0s]"),
    option!("independent_rows", ModelSpec::independent_rows,
        "Batch a model whose graph does not prove its rows independent; if they are not, requests see each other's data"),
    option!("pad", set_padding,
        "Pad this axis of an input, so that requests of different lengths share a batch; may be repeated")
        .repeatable(),
    option!("length_buckets", |spec: ModelSpec, lengths: Vec<usize>| spec.length_buckets(lengths),
        "Pad each request to the next of these lengths, and batch only requests of one bucket"),
    option!("token_budget", ModelSpec::token_budget,
        "The most rows times padded length in a batch, or the most tokens for a checkpoint [default: 16384 for a checkpoint]"),
    option!("state", set_states,
        "In a sequence, feed this input from this output of the step before; may be repeated")
        .repeatable(),
    option!("max_sequences", ModelSpec::max_sequences,
        "How many sequences may be open on a model [default: 4096]"),
    option!("sequence_idle_timeout", ModelSpec::sequence_idle_timeout,
        "How long a sequence may have no step before it ends [default: 1m]"),
    option!("sequence_drain_timeout", ModelSpec::sequence_drain_timeout,
        "How long open sequences may go on with a version that has been replaced [default: 30s]"),
    // `vkserve bench --warm-up` is a duration.
    option!("warm_up", |spec: ModelSpec, WarmUpShapes(shapes)| spec.warm_up(shapes),
        "Run a request of these shapes as a model loads; may be repeated")
        .repeatable().in_cli(Some("warm_up_shapes")),
    option!("pinned", ModelSpec::pinned,
        "Never evict a model's weights from its device"),
    option!("lazy", ModelSpec::lazy,
        "Only check a model at its load, and read its weights at its first request"),
    option!("replicas", ModelSpec::replicas,
        "Load each model on this many GPUs [default: 1]"),
    // A served model has the number of its folder, and the `version` of a TOML file is that of its format.
    option!("version", ModelSpec::version).in_toml(None).in_cli(None),
];

/// The options of [`Picture`]. They have no flags of their own, and so no help text.
pub const PICTURE_OPTIONS: &[OptionDef<Picture>] = &[
    option!("size", |picture: Picture, [width, height]: [usize; 2]| picture.size(width, height)),
    option!("letterbox", Picture::letterbox),
    option!("filter", Picture::filter),
    option!("center_crop", Picture::center_crop),
    option!("crop_rounding", Picture::crop_rounding),
    option!("mean", |picture: Picture, mean: Vec<f32>| picture.mean(mean)),
    option!("scale", |picture: Picture, scale: Vec<f32>| picture.scale(scale)),
    option!("swap_red_and_blue", Picture::swap_red_and_blue),
    option!("channels_last", Picture::channels_last),
];

/// An empty path turns the cache off.
fn set_cache_dir(engine: EngineBuilder, folder: PathBuf) -> EngineBuilder {
    if folder.as_os_str().is_empty() { engine.no_cache() } else { engine.cache_dir(folder) }
}

fn set_pictures(mut spec: ModelSpec, pictures: SortedMap<String, Picture>) -> ModelSpec {
    for (input, picture) in pictures {
        spec = spec.picture(input, picture);
    }
    spec
}

fn set_poolings(mut spec: ModelSpec, poolings: SortedMap<String, Pooling>) -> ModelSpec {
    for (output, pooling) in poolings {
        spec = spec.pool(output, pooling);
    }
    spec
}

fn set_padding(mut spec: ModelSpec, PaddedInputs(inputs): PaddedInputs) -> ModelSpec {
    for PaddedInput { name, axis, fill } in inputs {
        spec = spec.pad(name, axis, fill);
    }
    spec
}

fn set_states(spec: ModelSpec, States(states): States) -> ModelSpec {
    states.into_iter().fold(spec, ModelSpec::state)
}

/// The two parts of a value: by their `keys` in a TOML table, and otherwise by position.
fn two_parts(value: &OptionValue, keys: [&'static str; 2]) -> Result<[OptionValue; 2]> {
    if matches!(value.data, ValueData::Table(_)) { TableReader::pair(value, keys) } else { pair(value) }
}

/// `{ limit = 5, first_delay = "50ms" }` in TOML, and `LIMIT,FIRST_DELAY` as text.
#[derive(Clone)]
struct Restarts {
    limit: u32,
    first_delay: Duration,
}

impl FromOptionValue for Restarts {
    const KIND: ValueKind = ValueKind::Other("LIMIT,FIRST_DELAY");

    fn parse(value: &OptionValue) -> Result<Self> {
        let [limit, first_delay] = two_parts(value, ["limit", "first_delay"])?;
        Ok(Self { limit: u32::parse(&limit)?, first_delay: Duration::parse(&first_delay)? })
    }
}

/// `{ INPUT = { axis = 1, fill = 0 } }` in TOML, and `INPUT,AXIS,FILL` as text.
#[derive(Clone)]
struct PaddedInputs(Vec<PaddedInput>);

#[derive(Clone)]
struct PaddedInput {
    name: String,
    axis: usize,
    fill: f64,
}

impl FromOptionValue for PaddedInputs {
    const KIND: ValueKind = ValueKind::Other("INPUT,AXIS,FILL");

    fn parse(value: &OptionValue) -> Result<Self> {
        let mut inputs = Vec::new();
        let mut add = |name: String, axis: &OptionValue, fill: &OptionValue| -> Result<()> {
            inputs.push(PaddedInput { name, axis: usize::parse(axis)?, fill: f64::parse(fill)? });
            Ok(())
        };
        if let ValueData::Table(entries) = &value.data {
            for (name, padding) in entries {
                let [axis, fill] = two_parts(padding, ["axis", "fill"])?;
                add(name.clone(), &axis, &fill)?;
            }
        } else {
            let [name_and_axis, fill] = pair(value)?;
            let [name, axis] = pair(&name_and_axis)?;
            add(String::parse(&name)?, &axis, &fill)?;
        }
        Ok(Self(inputs))
    }
}

/// `{ INPUT = "OUTPUT" }` or `{ INPUT = { output = "OUTPUT", returned = true } }` in TOML, and `INPUT,OUTPUT` as text.
#[derive(Clone)]
struct States(Vec<State>);

impl FromOptionValue for States {
    const KIND: ValueKind = ValueKind::Other("INPUT,OUTPUT");

    fn parse(value: &OptionValue) -> Result<Self> {
        let ValueData::Table(entries) = &value.data else {
            let [input, output] = <[String; 2]>::parse(value)?;
            return Ok(Self(vec![State::new(input, output)]));
        };
        let state = |(input, output): &(String, OptionValue)| match output.data {
            ValueData::Table(_) => {
                let [output, returned] = TableReader::pair(output, ["output", "returned"])?;
                Ok(State::new(input, String::parse(&output)?).returned(bool::parse(&returned)?))
            }
            _ => Ok(State::new(input, String::parse(output)?)),
        };
        entries.iter().map(state).collect_small::<Result<_>>().map(Self)
    }
}

/// `{ model = "NAME", version = 2, inputs = { INPUT = "TENSOR" }, outputs = { OUTPUT = "TENSOR" } }`.
impl FromOptionValue for ChainStep {
    fn parse(value: &OptionValue) -> Result<Self> {
        let mut table = TableReader::new(value)?;
        let model = table.get::<String>("model")?;
        let version = table.get("version")?;
        let [inputs, outputs] = ["inputs", "outputs"].map(|key| table.get::<SortedMap<String, String>>(key));
        table.finish()?;
        let model = model.ok_or_else(|| value.is_not("a step, since it names no `model`"))?;
        let [inputs, outputs] = [inputs?, outputs?].map(|names| names.into_iter().flatten().collect_small());
        Ok(Self { model, version, inputs, outputs })
    }
}

/// `{ x = [1, 3] }` in TOML, the same as JSON in the C API, and `x=1x3,y=4` in a flag.
#[derive(Clone)]
struct WarmUpShapes(SortedMap<String, Vec<usize>>);

impl FromOptionValue for WarmUpShapes {
    const KIND: ValueKind = ValueKind::Other("NAME=1x128,...");

    fn parse(value: &OptionValue) -> Result<Self> {
        let shapes = match &value.data {
            #[cfg(feature = "capi")]
            ValueData::CText(text) => {
                let expected = r#"shapes by name, such as {"x": [1, 3, 224, 224]}"#;
                let shapes: std::collections::HashMap<_, _> =
                    serde_json::from_str(text).map_err(|_| value.is_not(expected))?;
                shapes.into_iter().collect_small()
            }
            ValueData::FlagText(text) => {
                let expected = "shapes by name, such as input_ids=1x128,attention_mask=1x128";
                let shapes: Option<Vec<_>> = text.split_terminator(',').map(parse_named_shape).collect_small();
                shapes.ok_or_else(|| value.is_not(expected))?.into_iter().collect_small()
            }
            _ => SortedMap::parse(value)?,
        };
        Ok(Self(shapes))
    }
}

/// Parses a tensor's name and shape as the command line writes them, such as `input_ids=1x128`.
pub fn parse_named_shape(text: &str) -> Option<(String, Vec<usize>)> {
    let (name, sizes) = text.rsplit_once('=')?;
    let shape: Option<_> = sizes.split_terminator('x').map(|size| size.parse().ok()).collect_small();
    Some((name.to_owned(), shape?))
}

impl FromOptionValue for Picture {
    fn parse(value: &OptionValue) -> Result<Self> {
        let mut table = TableReader::new(value)?;
        let options = Overrides::read(PICTURE_OPTIONS, &mut table)?;
        table.finish()?;
        Ok(options.apply(Self::new()))
    }
}

/// Without a `mask`, the first token is taken.
impl FromOptionValue for Pooling {
    fn parse(value: &OptionValue) -> Result<Self> {
        let mut table = TableReader::new(value)?;
        let pooling = table.get::<String>("mask")?.map_or_else(Self::first_token, Self::masked_mean);
        let normalize = table.get("normalize")?.unwrap_or(true);
        table.finish()?;
        Ok(pooling.normalize(normalize))
    }
}
