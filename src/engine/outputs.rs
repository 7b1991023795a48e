//! The answer to a request.

use std::fmt;
use std::ops::Index;
use std::sync::Arc;

use crate::registry::ModelInfo;
use crate::tensor::Tensor;

/// A tensor for each of a model's outputs, in the model's order. `outputs["logits"]` finds one by name.
#[derive(Clone)]
pub struct Outputs {
    info: Arc<ModelInfo>,
    version: u64,
    /// Each tensor, with its position among the model's outputs.
    tensors: Vec<(usize, Tensor)>,
}

impl Outputs {
    pub(super) fn new(info: Arc<ModelInfo>, version: u64, tensors: Vec<Tensor>) -> Self {
        Self { info, version, tensors: tensors.into_iter().enumerate().collect() }
    }

    pub(super) fn info(&self) -> &ModelInfo {
        &self.info
    }

    /// Drops the outputs whose positions are not wanted.
    pub(super) fn retaining(mut self, is_wanted: &dyn Fn(usize) -> bool) -> Self {
        self.tensors.retain(|(position, _)| is_wanted(*position));
        self
    }

    /// The same version's outputs, with other `tensors`.
    #[cfg(feature = "pictures")]
    pub(crate) fn with_tensors(self, tensors: Vec<Tensor>) -> Self {
        Self::new(self.info, self.version, tensors)
    }

    /// The [version](crate::ModelSpec::version) of the model that gave all of them.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// The output of this name, if the model has one.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.iter().find(|output| output.0 == name).map(|output| output.1)
    }

    /// Each output with its name.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Tensor)> {
        self.tensors.iter().map(|(position, tensor)| (self.info.outputs[*position].name(), tensor))
    }

    /// The number of outputs.
    pub fn len(&self) -> usize {
        self.tensors.len()
    }

    /// Whether the model has no output.
    pub fn is_empty(&self) -> bool {
        self.tensors.is_empty()
    }
}

impl Index<&str> for Outputs {
    type Output = Tensor;

    /// # Panics
    /// If the model has no output of this name. [`Outputs::get`] does not.
    #[track_caller]
    fn index(&self, name: &str) -> &Tensor {
        let Some(tensor) = self.get(name) else {
            panic!("the model has no output {name:?}; it has {:?}", self.iter().map(|o| o.0).collect::<Vec<_>>());
        };
        tensor
    }
}

/// Names and tensors, as [`Model::infer`](crate::Model::infer) takes them.
impl IntoIterator for Outputs {
    type Item = (String, Tensor);
    type IntoIter = std::vec::IntoIter<Self::Item>;

    fn into_iter(self) -> Self::IntoIter {
        let named = |(position, tensor): (usize, Tensor)| (self.info.outputs[position].name().to_owned(), tensor);
        self.tensors.into_iter().map(named).collect::<Vec<_>>().into_iter()
    }
}

impl fmt::Debug for Outputs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}
