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
    tensors: Vec<Tensor>,
}

impl Outputs {
    pub(super) fn new(info: Arc<ModelInfo>, version: u64, tensors: Vec<Tensor>) -> Self {
        Self { info, version, tensors }
    }

    /// The same version's outputs, with other `tensors`.
    #[cfg(feature = "pictures")]
    pub(crate) fn with_tensors(self, tensors: Vec<Tensor>) -> Self {
        Self { tensors, ..self }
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
        self.info.outputs.iter().map(|output| output.name()).zip(&self.tensors)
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
        let names = self.info.outputs.iter().map(|output| output.name().to_owned());
        names.zip(self.tensors).collect::<Vec<_>>().into_iter()
    }
}

impl fmt::Debug for Outputs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}
