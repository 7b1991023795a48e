//! The layers that are made of named weights: linear layers, norms and embedding tables.

use super::safetensors::Weights;
use crate::error::{Result, ensure};
use crate::format::builder::Builder;
use crate::graph::{Op, ValueId};

#[derive(Clone, Copy)]
pub struct Layers<'a> {
    pub b: &'a Builder<'a>,
    pub weights: &'a Weights,
    /// The tensors' names start with this, such as `bert.`, if the checkpoint was saved with a head.
    pub prefix: &'a str,
}

impl Layers<'_> {
    /// `x @ NAME.weightᵀ`, plus `NAME.bias` if there is one.
    pub fn linear(self, x: ValueId, name: &str) -> Result<ValueId> {
        let weight = self.b.transpose(self.matrix(name)?, [1, 0])?;
        self.b.add_optional(self.b.matmul(x, weight)?, self.bias(name)?)
    }

    pub fn layer_norm(self, x: ValueId, name: &str, epsilon: f32) -> Result<ValueId> {
        self.normalize(x, name, epsilon, true)
    }

    pub fn rms_norm(self, x: ValueId, name: &str, epsilon: f32) -> Result<ValueId> {
        self.normalize(x, name, epsilon, false)
    }

    /// `NAME.weight`, which must have two axes. The nodes that follow get its name.
    pub fn matrix(self, name: &str) -> Result<ValueId> {
        let matrix = self.weight(name)?;
        ensure!(self.b.rank(matrix) == Ok(2), InvalidModel, "the tensor \"{name}.weight\" is no matrix");
        Ok(matrix)
    }

    fn normalize(self, x: ValueId, name: &str, epsilon: f32, center: bool) -> Result<ValueId> {
        let inputs = [Some(x), Some(self.weight(name)?), self.bias(name)?];
        self.b.apply_optional(Op::Normalize { axes: vec![-1], epsilon, center }, &inputs)
    }

    fn weight(self, name: &str) -> Result<ValueId> {
        self.b.name_nodes(name);
        let stored = self.find(name, ["weight", "gamma"]).unwrap_or_else(|| format!("{name}.weight"));
        Ok(self.b.constant(self.weights.read(&stored)?))
    }

    fn bias(self, name: &str) -> Result<Option<ValueId>> {
        let Some(stored) = self.find(name, ["bias", "beta"]) else { return Ok(None) };
        let bias = self.weights.read(&stored)?;
        ensure!(bias.shape().len() == 1, InvalidModel, "the tensor \"{stored}\" is no vector");
        Ok(Some(self.b.constant(bias)))
    }

    /// Early checkpoints have TensorFlow's names for a norm's tensors.
    fn find(self, name: &str, suffixes: [&str; 2]) -> Option<String> {
        let spellings = [self.prefix, ""].map(|prefix| suffixes.map(|suffix| format!("{prefix}{name}.{suffix}")));
        spellings.into_iter().flatten().find(|spelling| self.weights.has(spelling))
    }
}
