//! The context in which the operators of one MNN graph are lowered.

use super::int8::TensorQuantizations;
use super::net::MnnNet;
use super::weights::MnnWeights;
use crate::format::builder::Builder;
use crate::format::limits::WorkCounter;

#[derive(Clone, Copy)]
pub struct MnnScope<'a> {
    pub builder: &'a Builder<'a>,
    pub net: &'a MnnNet<'a>,
    pub weights: &'a MnnWeights<'a>,
    pub quantizations: &'a TensorQuantizations,
    /// If set, an input whose first axis is declared as 1 takes any size there.
    pub dynamic_batch: bool,
    /// The number of enclosing graphs.
    pub depth: usize,
    pub work: &'a WorkCounter,
}

impl MnnScope<'_> {
    /// The scope of a subgraph.
    pub fn nested(self) -> Self {
        Self { depth: self.depth + 1, ..self }
    }
}
