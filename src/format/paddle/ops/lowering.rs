//! The kinds of function that lower a Paddle operator, and the rows of the operator tables.

use crate::collections::CollectSmall;
use crate::error::Result;
use crate::format::paddle::node::PaddleNode;
use crate::format::paddle::scope::TensorLists;
use crate::graph::ValueId;

#[derive(Clone, Copy)]
pub enum Lowering {
    /// Returns one tensor.
    One(fn(&PaddleNode) -> Result<ValueId>),
    /// Returns the tensors of each result. Results at the end may be left out.
    Many(fn(&PaddleNode) -> Result<TensorLists>),
}

/// An operator's names, its [signature](crate::format::paddle::signature::OperatorSignature), and its lowering.
///
/// The names are those in a `.json`, a `/`, and those in a `.pdmodel`. Without a `/` they hold for both formats. A `|`
/// separates alternatives. For example: `("reshape/reshape|reshape2", "X ShapeTensor|Shape|shape", One(...))`.
pub type OperatorRow = (&'static str, &'static str, Lowering);

pub type OperatorTable = &'static [OperatorRow];

/// The result of a [`Lowering::Many`] whose results have one tensor each.
pub fn single_tensors(results: &[ValueId]) -> Result<TensorLists> {
    Ok(results.iter().map(|&value| vec![value]).collect_small())
}
