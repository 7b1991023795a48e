//! What ties the two generations of an operator to one lowering.
//!
//! A `.json` program numbers an operator's operands. A `.pdmodel` names them, and calls many operators otherwise.
//! Either may hold an operand as an attribute.

use super::node::Node;
use crate::error::Result;
use crate::graph::ValueId;

/// Names, operands and lowering.
///
/// The names are `new/old`, or one list for both; a `|` parts names of one generation. The operands are in the order of
/// a `.json`, each with the inputs and attributes that may hold it, by precedence. After `>` come the results, unless
/// there is just `Out`. So `("reshape/reshape2", "X ShapeTensor|Shape|shape", ...)`.
pub type Operator = (&'static str, &'static str, Lowering);

#[derive(Clone, Copy)]
pub enum Lowering {
    /// Gives one tensor.
    One(fn(&Node) -> Result<ValueId>),
    /// Gives the tensors of each result, as far as it computes them.
    Many(fn(&Node) -> Result<Results>),
}

pub type Results = Vec<Vec<ValueId>>;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Generation {
    #[default]
    Json,
    Pdmodel,
}

pub fn names(operator: &Operator, generation: Generation) -> impl Iterator<Item = &'static str> + use<> {
    let (new, old) = operator.0.split_once('/').unwrap_or((operator.0, operator.0));
    (if generation == Generation::Json { new } else { old }).split('|').filter(|name| !name.is_empty())
}

/// The names of each operand, parted by `|`.
pub fn operands(operator: &Operator) -> impl Iterator<Item = &'static str> + use<> {
    operator.1.split_once('>').map_or(operator.1, |(operands, _)| operands).split_whitespace()
}

/// The names of each result, parted by `|`.
pub fn results(operator: &Operator) -> impl Iterator<Item = &'static str> + use<> {
    operator.1.split_once('>').map_or("Out", |(_, results)| results).split_whitespace()
}
