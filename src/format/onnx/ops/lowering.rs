//! The kinds of function that lower an ONNX operator.

use crate::collections::CollectSmall;
use crate::error::Result;
use crate::format::onnx::node::OnnxNode;
use crate::format::onnx::types::Binding;
use crate::graph::ValueId;

#[derive(Clone, Copy)]
pub enum Lowering {
    /// Returns one output. A float output takes the declared type of the first float input.
    One(fn(&OnnxNode) -> Result<ValueId>),
    /// Returns several such outputs, with `None` for those that are not computed.
    Many(fn(&OnnxNode) -> Result<Vec<Option<ValueId>>>),
    /// Returns outputs together with their declared types.
    Typed(fn(&OnnxNode) -> Result<Vec<Binding>>),
}

pub type OperatorTable = &'static [(&'static str, Lowering)];

/// The result of a [`Lowering::Many`] that computes all its outputs.
pub fn all_outputs(outputs: &[ValueId]) -> Result<Vec<Option<ValueId>>> {
    Ok(outputs.iter().copied().map(Some).collect_small())
}
