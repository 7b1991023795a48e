//! Matrix multiplication and cosine similarity.

use super::lowering::Lowering::One;
use super::lowering::OperatorTable;
use crate::error::{Result, ensure};
use crate::format::mnn::node::{MnnNode, positive};
use crate::format::mnn::weights::{StoredArray, StoredType};
use crate::graph::{Op, Reduction, ValueId};

pub const OPERATORS: OperatorTable = &[
    ("BatchMatMul", One(|n| matmul(n, 0))),
    ("CosineSimilarity", One(cosine)),
    ("InnerProduct", One(inner_product)),
    ("MatMul", One(|n| matmul(n, 1))),
];

/// The flags in `slot` and `slot + 1` say which operands are transposed.
fn matmul(n: &MnnNode, slot: u16) -> Result<ValueId> {
    let operand = |index: u16| n.transpose_matrices(n.input(index.into())?, n.params.flag(slot + index)?);
    n.add_optional(n.matmul(operand(0)?, operand(1)?)?, n.optional(2))
}

fn inner_product(n: &MnnNode) -> Result<ValueId> {
    let x = n.input(0)?;
    let outputs = positive(n.params.int(0, 0)?, "the number of outputs")?;
    let weights = StoredArray::inline(&n.params, 3, StoredType::F32)?;
    ensure!(weights.count() > 0, InvalidModel, "the file does not hold its weights");
    let is_plain = matches!(n.params.int(5, 0)?, 0 | 1) && !n.params.flag(6)?;
    ensure!(is_plain, Unsupported, "transposed weights, and a first axis other than 1, are not supported");
    let shape = [outputs, weights.count() / outputs];
    let matrix = n.constant(n.scope.weights.transposed(weights, shape)?);
    let y = n.apply_optional(
        Op::MatMul { activation: None },
        &[Some(n.flatten(x, 1)?), Some(matrix), n.floats(4, &[], 0)?],
    )?;
    n.unsqueeze(y, Vec::from_iter(2..n.rank(x)? as i64))
}

fn cosine(n: &MnnNode) -> Result<ValueId> {
    let a = n.input(0)?;
    let b = n.input(1)?;
    let axis = n.required_int(2, 1)?;
    let dot = |a, b| n.reduce(Reduction::Sum, n.mul(a, b)?, [axis], false);
    let squared_norms = n.mul(dot(a, a)?, dot(b, b)?)?;
    n.div(dot(a, b)?, n.sqrt(n.add(squared_norms, 1e-8)?)?)
}
