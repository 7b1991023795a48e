//! Translates Triton's model configuration, `config.pbtxt`.
//!
//! A setting that vkserve does not support fails the load if answers would be wrong without it, and otherwise gets a warning.

use std::collections::BTreeSet;

use super::model_toml::{LabelFiles, ModelToml};
use super::pbtxt::PbtxtMessage;
use super::scheduling::{QueueTimeout, Scheduling};
use super::sequence_batching::SequenceBatching;
use super::shapes::{DeclaredTensor, TensorSide, map_sizes};
use super::version_policy::VersionPolicy;
use crate::collections::CollectSmall;
use crate::collections::SortedMap;
use crate::config::Overrides;
use crate::error::{bail, ensure, error};
use crate::{ChainStep, DeviceChoice, ModelSpec, Result};

/// Settings that change a model's inputs or its meaning, so that the model cannot be served without them.
const UNSUPPORTED_SETTINGS: [&str; 2] = ["batch_input", "batch_output"];
/// Back ends that run code. No model file in the folder can replace them.
const PROGRAM_BACKENDS: [&str; 3] = ["python", "dali", "vllm"];
/// Back ends that run what vkserve runs too.
const MATCHING_BACKENDS: [&str; 6] = ["", "ensemble", "onnxruntime", "onnxruntime_onnx", "paddle", "vkserve"];

#[derive(Default)]
pub struct TritonConfig {
    /// The model's file, relative to its version's folder.
    pub file: Option<String>,
    pub labels: Option<LabelFiles>,
    /// The settings that translate to model options.
    pub options: Overrides<ModelSpec>,
    pub max_batch_size: Option<usize>,
    pub tensors: Vec<DeclaredTensor>,
    pub scheduling: Scheduling,
    pub sequence_batching: Option<SequenceBatching>,
    /// Set for an ensemble.
    pub steps: Option<Vec<ChainStep>>,
    pub version_policy: VersionPolicy,
    pub warnings: Vec<String>,
}

impl TritonConfig {
    pub fn translate(mut message: PbtxtMessage, model_name: &str) -> Result<Self> {
        let mut config = Self::default();
        message.read_messages("ensemble_scheduling", &mut |ensemble| config.read_ensemble(ensemble))?;
        config.refuse_unsupported(&mut message)?;
        message.skip_values("name", &[model_name]);
        config.file = message.value("default_model_filename")?.filter(|file: &String| !file.is_empty());
        config.max_batch_size = message.value("max_batch_size")?;
        if let Some(size) = config.max_batch_size {
            config.options.push("max_batch", move |spec| spec.max_batch(size.max(1)));
        }

        config.read_tensors(&mut message)?;
        message.read_messages("dynamic_batching", &mut |batching| config.read_batching(batching))?;
        message.read_messages("sequence_batching", &mut |sequences| config.read_sequence_batching(sequences))?;
        message.read_messages("model_warmup", &mut |request| config.read_warm_up(request))?;
        config.version_policy = VersionPolicy::from_triton(&mut message)?;
        let mut kinds = Vec::new();
        message.read_messages("instance_group", &mut |group| {
            group.skip(&["name"]);
            group.skip_values("count", &["1"]);
            kinds.push(group.value::<String>("kind")?);
            Ok(())
        })?;
        let is_cpu = !kinds.is_empty() && kinds.iter().all(|kind| matches!(kind.as_deref(), Some("KIND_CPU" | "2")));
        if is_cpu {
            config.options.push("device", |spec| spec.device(DeviceChoice::Cpu));
        }

        for key in message.unread_keys() {
            config.warnings.push(format!("Triton's `{key}` has no effect here"));
        }
        Ok(config)
    }

    pub fn output_names(&self) -> Vec<String> {
        let outputs = self.tensors.iter().filter(|tensor| tensor.side == TensorSide::Output);
        outputs.map(|tensor| tensor.name.clone()).collect_small()
    }

    /// Drops the settings that the model's TOML file overrides.
    pub fn drop_overridden(&mut self, toml: &ModelToml) {
        let options = toml.options.apply(ModelSpec::file("")).options;
        if toml.options.contains("max_batch") && self.max_batch_size > Some(0) {
            self.max_batch_size = options.batching.max_rows;
        }
        if toml.timeout.is_some() {
            self.scheduling.default_queue = None;
            self.scheduling.queues = SortedMap::new();
        }
        let outputs = &options.outputs;
        if !outputs.is_empty() {
            self.tensors.retain(|tensor| tensor.side == TensorSide::Input || outputs.contains(&tensor.name));
            if let Some(LabelFiles::ByOutput(files)) = &mut self.labels {
                files.retain(|output, _| outputs.contains(output));
            }
        }
        for tensor in &mut self.tensors {
            let is_adapted = match tensor.side {
                TensorSide::Input => options.pictures.contains_key(&tensor.name),
                TensorSide::Output => options.poolings.contains_key(&tensor.name),
            };
            if is_adapted {
                tensor.data_type = None;
                tensor.dims.clear();
                tensor.reshape = None;
            }
        }
    }

    fn refuse_unsupported(&mut self, message: &mut PbtxtMessage) -> Result<()> {
        if let Some(key) = UNSUPPORTED_SETTINGS.into_iter().find(|key| message.has(key)) {
            bail!(Unsupported, "vkserve does not have Triton's `{key}`, and the model cannot serve without it");
        }
        for key in ["platform", "backend"] {
            let backend: String = message.value(key)?.unwrap_or_default();
            let is_program = PROGRAM_BACKENDS.contains(&backend.as_str());
            ensure!(!is_program, Unsupported, "vkserve runs model files, and does not have Triton's {key} {backend:?}");
            let lacks_steps = backend == "ensemble" && self.steps.is_none();
            ensure!(!lacks_steps, InvalidInput, "an ensemble needs its `ensemble_scheduling`");
            if !MATCHING_BACKENDS.contains(&backend.as_str()) {
                self.warnings
                    .push(format!("Triton's {key} {backend:?} is not used; the model's file tells its format"));
            }
        }
        Ok(())
    }

    fn read_tensors(&mut self, message: &mut PbtxtMessage) -> Result<()> {
        let mut labels = SortedMap::new();
        for side in [TensorSide::Input, TensorSide::Output] {
            let key = side.name();
            let mut names = BTreeSet::new();
            message.read_messages(key, &mut |tensor| {
                // A format is only a hint to clients.
                tensor.skip(&["format"]);
                let name: String = tensor.value("name")?.ok_or_else(|| error!(InvalidInput, "an {key} has no name"))?;
                ensure!(names.insert(name.clone()), InvalidInput, "{key} {name:?} is listed twice");
                let mut reshape = None;
                tensor.read_messages("reshape", &mut |message| {
                    sizes(message, "shape").map(|shape| reshape = Some(shape))
                })?;
                if side == TensorSide::Output {
                    let file = tensor.value("label_filename")?.filter(|file: &String| !file.is_empty());
                    if let Some(file) = file {
                        labels.insert(name.clone(), file);
                    }
                }
                let data_type = tensor.value("data_type")?;
                self.tensors.push(DeclaredTensor { side, name, data_type, dims: sizes(tensor, "dims")?, reshape });
                Ok(())
            })?;
        }
        self.labels = Some(LabelFiles::ByOutput(labels));
        Ok(())
    }

    fn read_batching(&mut self, batching: &mut PbtxtMessage) -> Result<()> {
        let Self { options, scheduling, .. } = self;
        if let Some(delay) = batching.duration("max_queue_delay_microseconds")? {
            options.push("batch_delay", move |spec| spec.batch_delay(delay));
        }
        scheduling.default_level = batching.positive("default_priority_level")?.unwrap_or(scheduling.default_level);
        scheduling.levels = batching.positive("priority_levels")?.unwrap_or(scheduling.levels);
        batching.read_messages("default_queue_policy", &mut |policy| {
            if let Some(size) = policy.positive("max_queue_size")? {
                options.push("queue_capacity", move |spec| spec.queue_capacity(size as usize));
            }
            scheduling.default_queue = queue_timeout(policy)?;
            Ok(())
        })?;
        batching.read_map("priority_queue_policy", &mut |level, policy| {
            let level = level.parse().map_err(|_| error!(InvalidInput, "{level:?} is no priority level"))?;
            scheduling.queues.insert(level, queue_timeout(policy)?);
            Ok(())
        })
    }

    fn read_sequence_batching(&mut self, message: &mut PbtxtMessage) -> Result<()> {
        let read = SequenceBatching::read(message).map_err(|error| error.context("`sequence_batching`"))?;
        let SequenceBatching { idle_timeout, batch_delay, .. } = read;
        self.options.push("sequence_idle_timeout", move |spec| spec.sequence_idle_timeout(idle_timeout));
        if let Some(delay) = batch_delay {
            self.options.push("batch_delay", move |spec| spec.batch_delay(delay));
        }
        self.sequence_batching = Some(read);
        Ok(())
    }

    fn read_ensemble(&mut self, ensemble: &mut PbtxtMessage) -> Result<()> {
        let steps = self.steps.get_or_insert_default();
        ensemble.read_messages("step", &mut |step| {
            // -1 stands for the default version.
            let version = step.value::<i64>("model_version")?.filter(|&version| version > 0);
            steps.push(ChainStep {
                model: step.required("model_name")?,
                version: version.map(i64::unsigned_abs),
                inputs: step.string_map("input_map")?,
                outputs: step.string_map("output_map")?,
            });
            Ok(())
        })
    }

    fn read_warm_up(&mut self, request: &mut PbtxtMessage) -> Result<()> {
        request.skip(&["name"]);
        request.skip_values("count", &["0", "1"]);
        let rows = request.value::<usize>("batch_size")?.unwrap_or(1).max(1);
        let batch_axis = (self.max_batch_size > Some(0)).then_some(rows);
        let mut shapes = SortedMap::<String, Vec<usize>>::new();
        request.read_map("inputs", &mut |name, input| {
            input.skip(&["data_type", "zero_data", "random_data"]);
            let dims = input.values("dims")?;
            let declared = self.tensors.iter().find(|tensor| tensor.side == TensorSide::Input && tensor.name == name);
            let reshaped = declared.and_then(|tensor| map_sizes(&dims, &tensor.dims, tensor.reshape.as_ref()?));
            shapes.insert(name.into(), batch_axis.into_iter().chain(reshaped.unwrap_or(dims)).collect_small());
            Ok(())
        })?;
        self.options.push("warm_up", move |spec| spec.warm_up(shapes.clone()));
        Ok(())
    }
}

fn queue_timeout(policy: &mut PbtxtMessage) -> Result<Option<QueueTimeout>> {
    let limit = policy.duration("default_timeout_microseconds")?;
    let allows_override = policy.boolean("allow_timeout_override")?;
    policy.skip_values("timeout_action", &["REJECT", "0"]);
    // The other action, DELAY, still answers a late request. That value stays in the message, and so gets a warning.
    let rejects = !policy.has("timeout_action");
    Ok(limit.filter(|_| rejects).map(|limit| QueueTimeout { limit, allows_override }))
}

fn sizes(message: &mut PbtxtMessage, key: &str) -> Result<Vec<i64>> {
    let sizes = message.values(key)?;
    ensure!(sizes.iter().all(|&size| size >= -1), InvalidInput, "`{key}` is {sizes:?}; write -1 for any size");
    Ok(sizes)
}
