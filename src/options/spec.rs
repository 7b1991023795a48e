//! [`ModelSpec`]: the source of a model and all its options.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use prost::bytes::Bytes;

use super::batching::Batching;
use super::chain::ChainStep;
use super::choice::DeviceChoice;
use super::file_log::FileLog;
use super::picture::Picture;
use super::pooling::Pooling;
use super::sequences::{SequenceOptions, State};
use super::user_data::ImportHook;
use crate::collections::{CollectSmall, SortedMap, sort};
use crate::device::{Precision, WeightFormat};
use crate::error::{Result, ensure};

/// The default timeout of a load.
pub(crate) const LOAD_TIMEOUT: Duration = Duration::from_secs(600);

const MAX_BUCKET_LENGTH: usize = 1 << 24;

/// Where a model comes from, and its options. Clones share a model's bytes.
///
/// ```
/// use std::time::Duration;
/// use vkserve::{ModelSpec, Precision};
///
/// let spec = ModelSpec::file("yolo11n.onnx")
///     .precision(Precision::F16)
///     .timeout(Duration::from_secs(3))
///     .cpu_fallback(true);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ModelSpec {
    pub(crate) source: SpecSource,
    pub(crate) options: ModelOptions,
}

#[derive(Clone)]
pub(crate) enum SpecSource {
    File(PathBuf),
    Bytes(Bytes),
    Ncnn {
        param: Bytes,
        bin: Bytes,
    },
    Paddle {
        program: Bytes,
        params: Bytes,
    },
    Chain(Vec<ChainStep>),
    #[cfg(feature = "testing")]
    Graph(Box<crate::graph::Graph>),
}

#[derive(Clone, Debug)]
pub(crate) struct ModelOptions {
    pub precision: Option<Precision>,
    pub weights: WeightFormat,
    pub device: DeviceChoice,
    pub outputs: Vec<String>,
    pub pictures: SortedMap<String, Picture>,
    pub poolings: SortedMap<String, Pooling>,
    #[cfg_attr(not(feature = "text"), allow(dead_code))]
    pub truncate: bool,
    pub batching: Batching,
    pub sequences: SequenceOptions,
    pub queue_capacity: usize,
    pub queue_bytes: u64,
    pub warm_ups: Vec<SortedMap<String, Vec<usize>>>,
    pub pinned: bool,
    pub lazy: bool,
    pub replicas: usize,
    pub version: Option<u64>,
    pub timeout: Duration,
    pub cpu_fallback: Option<bool>,
    pub remember_hangs: Option<bool>,
    /// Receives the files that the import reads.
    pub file_log: FileLog,
    pub import_hook: Option<Arc<dyn ImportHook>>,
}

impl ModelOptions {
    /// Checks the options that can be checked without reading the model.
    pub fn check(&self, name: &str) -> Result<()> {
        let Batching { max_rows, padded, buckets, tokens, .. } = &self.batching;
        ensure!(self.queue_capacity > 0, InvalidInput, "the queue of \"{name}\" must hold at least 1 request");
        ensure!(
            ![*max_rows, *tokens].contains(&Some(0)),
            InvalidInput,
            "a batch of \"{name}\" must hold at least 1 row"
        );
        ensure!(self.replicas > 0, InvalidInput, "\"{name}\" needs at least 1 replica");
        ensure!(
            buckets.last() <= Some(&MAX_BUCKET_LENGTH),
            InvalidInput,
            "a length bucket must not be over {MAX_BUCKET_LENGTH}"
        );
        ensure!(buckets.is_empty() || !padded.is_empty(), InvalidInput, "length buckets need a padded input");
        Ok(())
    }
}

impl ModelSpec {
    /// A model's file, a folder that holds exactly one model, or the folder of a transformers checkpoint.
    pub fn file(path: impl Into<PathBuf>) -> Self {
        Self::new(SpecSource::File(path.into()))
    }

    /// The contents of a model's file, such as a `Vec<u8>` or the result of `include_bytes!`. The bytes are not copied.
    pub fn bytes(bytes: impl AsRef<[u8]> + Send + 'static) -> Self {
        Self::new(SpecSource::Bytes(Bytes::from_owner(bytes)))
    }

    /// The contents of an ncnn model's text `.param` and of its `.bin`. For files, give the `.param` to [`Self::file`].
    pub fn ncnn(param: impl AsRef<[u8]> + Send + 'static, bin: impl AsRef<[u8]> + Send + 'static) -> Self {
        Self::new(SpecSource::Ncnn { param: Bytes::from_owner(param), bin: Bytes::from_owner(bin) })
    }

    /// The contents of a Paddle model's `.pdmodel` or `.json`, and of its `.pdiparams`. For files, give the first to
    /// [`Self::file`].
    pub fn paddle(program: impl AsRef<[u8]> + Send + 'static, params: impl AsRef<[u8]> + Send + 'static) -> Self {
        Self::new(SpecSource::Paddle { program: Bytes::from_owner(program), params: Bytes::from_owner(params) })
    }

    /// A chain of models that the engine has loaded, which takes requests as any model does.
    ///
    /// The chain's inputs are the tensors that no step gives. Its outputs are those that no step reads, unless
    /// [`outputs`](Self::outputs) names others. Each step runs as soon as it has its inputs, and is batched with its model's
    /// other requests. A cycle, or tensors that do not match, fail the load.
    ///
    /// ```
    /// # use vkserve::{ChainStep, Engine, ModelSpec, Tensor};
    /// # let engine = Engine::builder().start()?;
    /// # for name in ["old", "new"] { engine.load(name, ModelSpec::file("src/cli/demo/models/wine.onnx")).wait()?; }
    /// let both = ModelSpec::chain([
    ///     ChainStep::new("old").input("x", "sample").output("probabilities", "before"),
    ///     ChainStep::new("new").input("x", "sample").output("probabilities", "after"),
    /// ]);
    /// let both = engine.load("both", both).wait()?;
    /// let outputs = both.infer([("sample", Tensor::new([1, 13], vec![1.0_f32; 13])?)]).wait()?;
    /// assert_eq!(outputs["before"].shape(), outputs["after"].shape());
    /// # Ok::<(), vkserve::Error>(())
    /// ```
    pub fn chain(steps: impl IntoIterator<Item = ChainStep>) -> Self {
        Self::new(SpecSource::Chain(steps.into_iter().collect()))
    }

    /// A graph that a test has built. The graph is optimised like an imported one.
    #[cfg(feature = "testing")]
    #[doc(hidden)]
    pub fn graph(graph: crate::graph::Graph) -> Self {
        Self::new(SpecSource::Graph(Box::new(graph)))
    }

    fn new(source: SpecSource) -> Self {
        let options = ModelOptions {
            precision: None,
            weights: WeightFormat::File,
            device: DeviceChoice::Auto,
            outputs: Vec::new(),
            pictures: SortedMap::new(),
            poolings: SortedMap::new(),
            truncate: true,
            batching: Batching::default(),
            sequences: SequenceOptions::default(),
            queue_capacity: 1024,
            queue_bytes: 1 << 30,
            warm_ups: Vec::new(),
            pinned: false,
            lazy: false,
            replicas: 1,
            version: None,
            timeout: LOAD_TIMEOUT,
            cpu_fallback: None,
            remember_hangs: None,
            file_log: FileLog::default(),
            import_hook: None,
        };
        Self { source, options }
    }

    /// Makes these values the outputs, in this order: any ncnn blob, or any named value of a model's main graph.
    /// Inputs and operators that these outputs do not need are dropped, even unsupported ones. With no names, the model
    /// keeps its own outputs.
    pub fn outputs(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.options.outputs = names.into_iter().map(Into::into).collect_small();
        self
    }

    /// Adds one of the [`outputs`](Self::outputs), for the interfaces that name them one at a time.
    #[cfg(any(feature = "bench", feature = "capi", feature = "server"))]
    pub(crate) fn add_output(mut self, name: String) -> Self {
        self.options.outputs.push(name);
        self
    }

    /// Makes `input` take `u8` images `[N,height,width,channel]` of any size, which are preprocessed on the model's device.
    /// The load fails with `InvalidInput` if the model has no such input, or if `picture` does not fit it.
    pub fn picture(mut self, input: impl Into<String>, picture: Picture) -> Self {
        self.options.pictures.insert(input.into(), picture);
        self
    }

    /// Makes `output` give one vector for each row in place of its tokens, under the same name and type. The load fails
    /// with `InvalidInput` if the model has no such output, or if `pooling` does not fit it.
    pub fn pool(mut self, output: impl Into<String>, pooling: Pooling) -> Self {
        self.options.poolings.insert(output.into(), pooling);
        self
    }

    /// Whether a text with more tokens than the model takes is cut, which is the default. Otherwise its call fails with
    /// `InvalidInput`, and names the limit. A call may say otherwise.
    pub fn truncate(mut self, truncate: bool) -> Self {
        self.options.truncate = truncate;
        self
    }

    /// The precision to compute in. By default each value has at least the precision that its file gives it.
    pub fn precision(mut self, precision: Precision) -> Self {
        self.options.precision = Some(precision);
        self
    }

    /// Quantises a float model's large matrices as it loads, so that it takes less memory. That changes its answers:
    /// `vkserve inspect --weights` shows by how much.
    pub fn weights(mut self, format: WeightFormat) -> Self {
        self.options.weights = format;
        self
    }

    /// The devices that the model may use. It is placed on the one with the most free memory. The default is
    /// any Vulkan device that the engine has opened, or else the CPU. [`DeviceChoice::Cpu`] works in every engine.
    pub fn device(mut self, device: DeviceChoice) -> Self {
        self.options.device = device;
        self
    }

    /// How many requests may wait for the model, 1,024 by default. Further requests fail with `Overloaded`.
    pub fn queue_capacity(mut self, requests: usize) -> Self {
        self.options.queue_capacity = requests;
        self
    }

    /// How many bytes of inputs may wait for the model, 1 GiB by default. An empty queue accepts a larger request.
    pub fn queue_bytes(mut self, bytes: u64) -> Self {
        self.options.queue_bytes = bytes;
        self
    }

    /// The most rows of a batch: by default 32, and 1,024 for a checkpoint. A larger request is split, and still gets one
    /// answer. 1 turns dynamic batching off. It is also off for a model whose rows are not independent.
    pub fn max_batch(mut self, rows: usize) -> Self {
        self.options.batching.max_rows = Some(rows);
        self
    }

    /// How long a request may wait for others to fill its batch. The default is zero: a batch is then whatever queued
    /// while the device was busy.
    pub fn batch_delay(mut self, delay: Duration) -> Self {
        self.options.batching.delay = delay;
        self
    }

    /// Declares that each row of every output depends on the same row of the inputs alone, where the graph does not
    /// prove it. If that is wrong, one request's data reaches another's answer.
    pub fn independent_rows(mut self, independent: bool) -> Self {
        self.options.batching.independent = independent;
        self
    }

    /// Lets requests of different lengths share a batch: `input` is padded with `fill` at the end of `axis`, and outputs are
    /// trimmed back. Call this for every input that has the length. The model must ignore the padding, as a text encoder
    /// does where its attention mask is 0.
    pub fn pad(mut self, input: impl Into<String>, axis: usize, fill: f64) -> Self {
        self.options.batching.padded.insert(input.into(), (axis, fill));
        self
    }

    /// [Pads](Self::pad) each request to the next of these lengths, if there is one. Only requests of one bucket share a
    /// batch.
    pub fn length_buckets(mut self, lengths: impl IntoIterator<Item = usize>) -> Self {
        self.options.batching.buckets = lengths.into_iter().collect_small();
        sort(&mut self.options.batching.buckets);
        self
    }

    /// The most rows times [padded](Self::pad) length in a batch, unless a single row exceeds it. For a checkpoint, whose
    /// texts are packed, it is the most tokens in a batch, 16,384 by default.
    pub fn token_budget(mut self, tokens: usize) -> Self {
        self.options.batching.tokens = Some(tokens);
        self
    }

    /// Adds a state for [`open_sequence`](crate::Model::open_sequence), in place of any earlier one for the same input.
    /// Ordinary requests still give that input themselves.
    pub fn state(mut self, state: State) -> Self {
        self.options.sequences.states.retain(|earlier| earlier.input != state.input);
        self.options.sequences.states.push(state);
        self
    }

    /// How many sequences may be open on each replica, 4,096 by default. A further one is refused as `Overloaded`.
    pub fn max_sequences(mut self, sequences: usize) -> Self {
        self.options.sequences.max_open = sequences;
        self
    }

    /// How long a sequence may have no step before it is ended and its state is freed. The default is a minute.
    pub fn sequence_idle_timeout(mut self, timeout: Duration) -> Self {
        self.options.sequences.idle_timeout = timeout;
        self
    }

    /// How long open sequences may go on once their version has been replaced or retired, 30 seconds by default.
    pub fn sequence_drain_timeout(mut self, timeout: Duration) -> Self {
        self.options.sequences.drain_timeout = timeout;
        self
    }

    /// Adds a request of these shapes, filled with ones, that runs as the model loads, so that the first real one is
    /// not slow. An input whose shape is fixed need not be named. If the request fails, the load does.
    pub fn warm_up(mut self, shapes: impl IntoIterator<Item = (impl Into<String>, Vec<usize>)>) -> Self {
        self.options.warm_ups.push(shapes.into_iter().map(|(input, shape)| (input.into(), shape)).collect_small());
        self
    }

    /// Keeps the model's weights on its device, so that it is never evicted to make room for other models.
    pub fn pinned(mut self, pinned: bool) -> Self {
        self.options.pinned = pinned;
        self
    }

    /// Makes the load only check and describe the model. The model then holds no thread and no weights until its first
    /// request, which reads the file again and waits for the real load. A version that replaces another is never lazy.
    pub fn lazy(mut self, lazy: bool) -> Self {
        self.options.lazy = lazy;
        self
    }

    /// Loads the model on this many GPUs, or on all that it may use if those are fewer. Each request goes to the replica
    /// with the fewest unanswered requests, and each replica has a queue of its own.
    pub fn replicas(mut self, replicas: usize) -> Self {
        self.options.replicas = replicas;
        self
    }

    /// The number by which the version is named, and which its outputs and statistics carry. By default a model's first
    /// version has 1, and a further one has one more than the highest that is loaded.
    pub fn version(mut self, version: u64) -> Self {
        self.options.version = Some(version);
        self
    }

    /// How long the load may take, ten minutes by default. After that it falls back to the CPU if it may, with ten
    /// minutes or more to load there, and otherwise fails with `DeadlineExceeded`. This holds even if a driver hangs.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.options.timeout = timeout;
        self
    }

    /// Sets whether the model moves to the CPU when no GPU can load it in time, or when its GPU fails for good. By default
    /// it does, unless the model or the engine asked for GPUs alone.
    pub fn cpu_fallback(mut self, allowed: bool) -> Self {
        self.options.cpu_fallback = Some(allowed);
        self
    }

    /// Sets whether this load avoids GPUs that are known to hang, and records a GPU on which it times out. The default is
    /// that of [`EngineBuilder::remember_hangs`](crate::EngineBuilder::remember_hangs).
    pub fn remember_hangs(mut self, remember: bool) -> Self {
        self.options.remember_hangs = Some(remember);
        self
    }
}

impl fmt::Debug for SpecSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => path.fmt(f),
            Self::Bytes(bytes) => write!(f, "{} bytes", bytes.len()),
            Self::Ncnn { param, bin } => write!(f, "{} and {} bytes", param.len(), bin.len()),
            Self::Paddle { program, params } => write!(f, "{} and {} bytes", program.len(), params.len()),
            Self::Chain(steps) => steps.fmt(f),
            #[cfg(feature = "testing")]
            Self::Graph(graph) => write!(f, "{} nodes", graph.nodes().len()),
        }
    }
}
