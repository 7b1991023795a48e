//! The arguments that every kernel takes.

use super::weight_cache::WeightCache;
use crate::cpu::context::OpContext;
use crate::cpu::value::CpuValue;
use crate::error::{Result, error};
use crate::tensor::Tensor;

/// One call of an operator.
#[derive(Clone, Copy)]
pub struct OpCall<'a> {
    pub cx: OpContext<'a>,
    pub inputs: &'a [Option<CpuValue>],
    /// The shape of the first output, unless it depends on data.
    pub shape: &'a [usize],
    pub weight_cache: &'a WeightCache,
}

impl<'a> OpCall<'a> {
    pub fn optional(&self, index: usize) -> Option<&'a CpuValue> {
        self.inputs.get(index)?.as_ref()
    }

    pub fn input(&self, index: usize) -> Result<&'a CpuValue> {
        self.optional(index).ok_or_else(|| error!(Internal, "input {index} is missing"))
    }

    pub fn parameter(&self, index: usize) -> Result<Option<Tensor>> {
        self.optional(index).map(|value| value.to_tensor(self.cx)).transpose()
    }

    /// Resolves `axis`, which may be negative, against the rank of the first input.
    pub fn axis(&self, axis: isize) -> Result<usize> {
        crate::graph::resolve_axis(axis as i64, self.input(0)?.rank())
    }
}
