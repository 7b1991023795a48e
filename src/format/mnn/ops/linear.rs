//! Matrix products.

use super::Lowering::One;
use super::Rows;
use crate::error::{Result, ensure};
use crate::format::mnn::node::{Node, positive};
use crate::format::mnn::weights::{Array, Encoding};
use crate::graph::{Op, Reduction, Unary, ValueId};

pub const OPERATORS: Rows = &[
    ("BatchMatMul", One(|n| product(n, 0))),
    ("CosineSimilarity", One(cosine)),
    ("InnerProduct", One(inner_product)),
    ("MatMul", One(|n| product(n, 1))),
];

/// `slot` and the next say whether each operand is transposed.
fn product(n: &Node, slot: u16) -> Result<ValueId> {
    let operand = |index: u16| n.transpose_matrices(n.input(index.into())?, n.params.flag(slot + index)?);
    n.plus(n.matmul(operand(0)?, operand(1)?)?, n.optional(2))
}

fn inner_product(n: &Node) -> Result<ValueId> {
    let x = n.input(0)?;
    let outputs = positive(n.params.int(0, 0)?, "the number of outputs")?;
    let weights = Array::inline(&n.params, 3, Encoding::F32)?;
    ensure!(weights.count() > 0, InvalidModel, "the file does not hold its weights");
    let is_plain = matches!(n.params.int(5, 0)?, 0 | 1) && !n.params.flag(6)?;
    ensure!(is_plain, Unsupported, "transposed weights, and a first axis other than 1, are not supported");
    let product = dense(n, n.flatten(x, 1)?, weights, [outputs, weights.count() / outputs], n.floats(4, &[], 0)?)?;
    n.unsqueeze(product, Vec::from_iter(2..n.rank(x)? as i64))
}

/// `x` times the transpose of `weights`, which have this shape.
pub fn dense(n: &Node, x: ValueId, weights: Array, shape: [usize; 2], bias: Option<ValueId>) -> Result<ValueId> {
    let matrix = n.constant(n.scope.weights.transposed(weights, shape)?);
    Ok(n.node(Op::MatMul { activation: None }, &[Some(x), Some(matrix), bias])?[0])
}

fn cosine(n: &Node) -> Result<ValueId> {
    let a = n.input(0)?;
    let b = n.input(1)?;
    let axis = n.fixed_int(2, 1)?;
    let dot = |a, b| n.reduce(Reduction::Sum, n.mul(a, b)?, [axis], false);
    n.div(dot(a, b)?, n.unary(Unary::Sqrt, n.add(n.mul(dot(a, a)?, dot(b, b)?)?, 1e-8)?)?)
}
