//! The serving configuration of one version of a model: its labels, the shapes that clients see, and its timeouts.
//!
//! The engine carries this with the version, so that a request never gets one version's scores with another's labels.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use super::labels::{LabelFit, Labels};
use super::pbtxt::PbtxtMessage;
use super::scheduling::Scheduling;
use super::sequence_batching::ControlInput;
use super::shapes::{DeclaredTensor, ShapeOverrides, TensorSide};
use super::version_policy::VersionPolicy;
use crate::collections::CollectSmall;
use crate::error::{bail, ensure, error};
use crate::options::{FileLog, ImportHook, UserData, VersionData};
use crate::server::request::{SequenceId, SequenceStep};
use crate::{Result, State, Tensor, TensorInfo};

#[derive(Default)]
pub struct ServingConfig {
    pub scheduling: Scheduling,
    pub batch_delay: Duration,
    pub shapes: ShapeOverrides,
    pub version_policy: VersionPolicy,
    /// Set if the model takes only the steps of sequences, as it does with Triton's `sequence_batching`.
    pub sequences: Option<SequenceInputs>,
    pub(super) sources: VersionSources,
    /// The files that this version was read from.
    pub(super) files: FileLog,
    /// True for a lazy model until its first request, at which its files are read again.
    pub(super) awaits_first_use: AtomicBool,
    /// The positions of the outputs that clients see, or `None` if they see all.
    visible_outputs: Option<Vec<usize>>,
    /// Each labelled output's name, with its labels.
    labels: Vec<(String, Arc<Labels>)>,
}

/// The inputs that the server gives a sequence's steps. Clients do not see them.
#[derive(Clone)]
pub struct SequenceInputs {
    pub states: Vec<State>,
    pub controls: Vec<ControlInput>,
}

/// What a version was made from. It is loaded again if this changes, or if a file that it read does.
#[derive(Clone, Default, PartialEq)]
pub struct VersionSources {
    /// The fingerprint of the version's numbered folder, or without one the model's.
    pub fingerprint: u64,
    /// Its model, options and labels.
    pub paths: Vec<PathBuf>,
    pub client_config: Option<PbtxtMessage>,
}

impl ServingConfig {
    pub fn labels(&self, output: &str) -> Option<&Labels> {
        self.labels.iter().find(|(name, _)| name == output).map(|(_, labels)| &**labels)
    }

    pub fn shows_input(&self, name: &str) -> bool {
        self.sequences.as_ref().is_none_or(|SequenceInputs { states, controls }| {
            states.iter().all(|state| state.input != name) && controls.iter().all(|control| control.name != name)
        })
    }

    /// Selects the `outputs` that clients see, in the order in which they see them.
    pub fn visible_outputs<'a>(&'a self, outputs: &'a [TensorInfo]) -> impl Iterator<Item = &'a TensorInfo> + Clone {
        let listed = self.visible_outputs.as_deref();
        let count = listed.map_or(outputs.len(), <[usize]>::len);
        (0..count).filter_map(move |index| outputs.get(listed.map_or(index, |positions| positions[index])))
    }
}

impl VersionData for ServingConfig {
    fn shown_input(&self, input: &TensorInfo) -> TensorInfo {
        self.shapes.client_info(TensorSide::Input, input)
    }

    fn shown_output(&self, output: &TensorInfo) -> TensorInfo {
        self.shapes.client_info(TensorSide::Output, output)
    }

    fn inputs_for_model(&self, shown: &[(String, Tensor)]) -> Result<Vec<(String, Tensor)>> {
        let inputs = self.shapes.inputs_for_model(shown).map_err(|error| error!(InvalidInput, "{error}"))?;
        Ok(inputs.into_iter().map(|(name, tensor)| (name.into(), tensor)).collect_small())
    }

    fn output_as_shown(&self, name: &str, output: &Tensor) -> Result<Tensor> {
        self.shapes.output_for_client(name, output).map_err(|error| error!(InvalidInput, "{error}"))
    }
}

/// A configuration as it was read. Checking it against the imported model gives a [`ServingConfig`].
pub struct UncheckedConfig {
    pub scheduling: Scheduling,
    pub batch_delay: Duration,
    pub version_policy: VersionPolicy,
    pub sources: VersionSources,
    pub files: FileLog,
    pub is_lazy: bool,
    /// The tensors that Triton's configuration lists, or `None` if the model has no such configuration.
    pub declared_tensors: Option<Vec<DeclaredTensor>>,
    pub max_batch_size: Option<usize>,
    /// True if the option `outputs` is set. That overrides Triton's list of outputs, and may also drop inputs.
    pub has_chosen_outputs: bool,
    /// An ensemble must declare all its inputs. Any other tensor that no step gives is a mistake.
    pub is_ensemble: bool,
    pub sequences: Option<SequenceInputs>,
    pub labels: Vec<OutputLabels>,
}

pub struct OutputLabels {
    /// `None` labels every output that has the right number of classes.
    pub output: Option<String>,
    pub labels: Arc<Labels>,
}

impl ImportHook for UncheckedConfig {
    fn after_import(&self, inputs: &[TensorInfo], outputs: &[TensorInfo]) -> Result<UserData> {
        // The labels and options were read before the weights, and must belong to the same version.
        if let Some((path, _)) = self.files.changes().first() {
            bail!(InvalidModel, "{} changed while the model was being read; load it again", path.display());
        }
        let mut declared = Vec::new();
        let mut listed_outputs = Vec::new();
        for tensor in self.declared_tensors.as_deref().unwrap_or_default() {
            match tensor.side {
                TensorSide::Input if self.has_chosen_outputs && tensor.position(inputs).is_err() => continue,
                TensorSide::Input => {}
                TensorSide::Output => listed_outputs.push(tensor.position(outputs)?),
            }
            declared.push(tensor);
        }
        for input in inputs.iter().filter(|_| self.is_ensemble) {
            let is_declared =
                declared.iter().any(|tensor| tensor.side == TensorSide::Input && tensor.name == input.name());
            ensure!(is_declared, InvalidInput, "a step reads {input}, which is no input and which no step gives");
        }
        let first_step = SequenceStep { id: SequenceId::Number(1), starts: true, ends: false };
        for control in self.sequences.iter().flat_map(|sequences| &sequences.controls) {
            control.value(&first_step, inputs).map_err(|error| error.context("`control_input`"))?;
        }
        let shapes = match self.declared_tensors {
            Some(_) => ShapeOverrides::new(&declared, self.max_batch_size, inputs, outputs)?,
            None => ShapeOverrides::default(),
        };
        let mut visible_outputs = Some(listed_outputs).filter(|listed| !self.has_chosen_outputs && !listed.is_empty());
        if let Some(SequenceInputs { states, .. }) = &self.sequences {
            let is_hidden = |name| states.iter().any(|state| state.output == name && !state.is_returned);
            visible_outputs
                .get_or_insert_with(|| (0..outputs.len()).collect())
                .retain(|&output| !is_hidden(outputs[output].name()));
        }
        let mut config = ServingConfig {
            scheduling: self.scheduling.clone(),
            batch_delay: self.batch_delay,
            shapes,
            version_policy: self.version_policy.clone(),
            sources: self.sources.clone(),
            files: self.files.clone(),
            awaits_first_use: self.is_lazy.into(),
            sequences: self.sequences.clone(),
            visible_outputs,
            labels: Vec::new(),
        };
        for OutputLabels { output, labels } in &self.labels {
            let candidates = match output {
                Some(name) => {
                    let index =
                        TensorInfo::index_of(outputs, "output", name).map_err(|error| error.context("labels"))?;
                    vec![&outputs[index]]
                }
                None => config.visible_outputs(outputs).collect_small(),
            };
            for name in fitting_outputs(labels, &candidates, &config.shapes)? {
                config.labels.push((name, labels.clone()));
            }
        }
        Ok(UserData(Some(Arc::new(config))))
    }
}

/// The names of the `outputs` that `labels` fit or may fit. Fails if there is no such output.
fn fitting_outputs(labels: &Labels, outputs: &[&TensorInfo], shapes: &ShapeOverrides) -> Result<Vec<String>> {
    let mut fitting = Vec::new();
    let mut mismatches = Vec::new();
    for output in outputs {
        let shape = shapes.client_shape(TensorSide::Output, output).unwrap_or(vec![-1]);
        match labels.fit(&shape) {
            LabelFit::No { classes } => mismatches.push(labels.mismatch_message(output.name(), &shape, classes)),
            LabelFit::Yes | LabelFit::Unknown => fitting.push(output.name().to_owned()),
        }
    }
    ensure!(!fitting.is_empty(), InvalidInput, "{}", mismatches.join("; "));
    Ok(fitting)
}
