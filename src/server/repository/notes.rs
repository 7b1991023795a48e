//! What the server keeps with each version of a model: its labels, the shapes that clients see, and its timeouts.
//!
//! The engine carries these with the version, so a request never meets one version's scores and another's labels.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use super::faces::{Declared, Faces, Side};
use super::labels::{Fit, Labels};
use super::scheduling::Scheduling;
use crate::error::{bail, ensure};
use crate::options::{FileLog, ImportHook, UserData};
use crate::{Result, TensorInfo};

#[derive(Default)]
pub struct Notes {
    pub scheduling: Scheduling,
    pub batch_delay: Duration,
    pub faces: Faces,
    /// The files and settings that are not used.
    pub warnings: Vec<String>,
    /// The files that this version was read from.
    pub(super) files: FileLog,
    /// Set for a lazy model until its first request, which reads its files again.
    pub(super) awaits_first_use: AtomicBool,
    /// The positions of the outputs that clients see, if those are not all.
    shown_outputs: Option<Vec<usize>>,
    labels: BTreeMap<String, Arc<Labels>>,
}

/// What the configuration says, before it has been checked against the model.
#[derive(Default)]
pub struct Draft {
    pub scheduling: Scheduling,
    pub batch_delay: Duration,
    pub warnings: Vec<String>,
    pub files: FileLog,
    pub is_lazy: bool,
    /// The tensors that Triton's configuration lists, if the model has one.
    pub tensors: Option<Vec<Declared>>,
    pub max_batch_size: Option<usize>,
    /// Whether the options choose the model's outputs. That overrides Triton's list, and may drop inputs too.
    pub is_cut: bool,
    /// By output, and under `None` for each output that they fit.
    pub labels: Vec<(Option<String>, Arc<Labels>)>,
}

impl Notes {
    pub fn labels(&self, output: &str) -> Option<&Labels> {
        self.labels.get(output).map(Arc::as_ref)
    }

    /// Those of a model's `outputs` that clients see, in the order in which they see them.
    pub fn shown<'a>(&'a self, outputs: &'a [TensorInfo]) -> impl Iterator<Item = &'a TensorInfo> + Clone {
        let listed = self.shown_outputs.iter().flatten().filter_map(|&index| outputs.get(index));
        listed.chain(if self.shown_outputs.is_some() { &[] } else { outputs })
    }
}

impl ImportHook for Draft {
    fn after_import(&self, inputs: &[TensorInfo], outputs: &[TensorInfo]) -> Result<UserData> {
        // Otherwise the labels and options that were read earlier might belong to other weights.
        if let Some((path, _)) = self.files.changes().first() {
            bail!(InvalidModel, "{} changed while the model was being read; load it again", path.display());
        }
        let is_dropped =
            |tensor: &Declared| self.is_cut && tensor.side == Side::Input && tensor.position(inputs).is_err();
        let faces = self.tensors.as_ref().map(|tensors| {
            let kept: Vec<_> = tensors.iter().filter(|tensor| !is_dropped(tensor)).collect();
            Faces::new(&kept, self.max_batch_size, inputs, outputs)
        });
        let listed = self.tensors.iter().flatten().filter(|tensor| tensor.side == Side::Output);
        let listed = listed.map(|tensor| tensor.position(outputs)).collect::<Result<Vec<_>>>()?;
        let mut notes = Notes {
            scheduling: self.scheduling.clone(),
            batch_delay: self.batch_delay,
            faces: faces.transpose()?.unwrap_or_default(),
            warnings: self.warnings.clone(),
            files: self.files.clone(),
            awaits_first_use: self.is_lazy.into(),
            shown_outputs: Some(listed).filter(|listed| !self.is_cut && !listed.is_empty()),
            labels: BTreeMap::new(),
        };
        for (output, labels) in &self.labels {
            let candidates = match output {
                Some(name) => {
                    vec![&outputs[TensorInfo::index_of(outputs, "output", name).map_err(|it| it.context("labels"))?]]
                }
                None => notes.shown(outputs).collect(),
            };
            let fitting = fitting_outputs(labels, &candidates, &notes.faces)?;
            notes.labels.extend(fitting.into_iter().map(|name| (name, labels.clone())));
        }
        Ok(UserData(Some(Arc::new(notes))))
    }
}

/// The names of the `outputs` that `labels` fit or may fit. That there is none is an error.
fn fitting_outputs(labels: &Labels, outputs: &[&TensorInfo], faces: &Faces) -> Result<Vec<String>> {
    let mut fitting = Vec::new();
    let mut misfits = Vec::new();
    for output in outputs {
        let shape = faces.shape(Side::Output, output).unwrap_or(vec![-1]);
        match labels.fit(&shape) {
            Fit::No { classes } => misfits.push(labels.misfit(output.name(), &shape, classes)),
            Fit::Yes | Fit::Unknown => fitting.push(output.name().to_owned()),
        }
    }
    ensure!(!fitting.is_empty(), InvalidInput, "{}", misfits.join("; "));
    Ok(fitting)
}
