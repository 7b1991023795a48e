//! Loss functions. Scores are `[N,C,...]`, and targets `[N,...]`.

use super::lowering::Lowering::{Many, One};
use super::lowering::{OperatorTable, all_outputs};
use crate::error::Result;
use crate::format::onnx::node::OnnxNode;
use crate::graph::{Op, Reduction, Unary, ValueId};
use crate::tensor::DType;

pub const OPERATORS: OperatorTable = &[
    ("NegativeLogLikelihoodLoss", One(|n| negative_log_likelihood(n, n.input(0)?))),
    ("SoftmaxCrossEntropyLoss", Many(cross_entropy)),
];

fn cross_entropy(n: &OnnxNode) -> Result<Vec<Option<ValueId>>> {
    let log_probabilities = n.apply(Op::Softmax { axis: 1, log: true }, &[n.input(0)?])?;
    all_outputs(&[negative_log_likelihood(n, log_probabilities)?, log_probabilities])
}

fn negative_log_likelihood(n: &OnnxNode, scores: ValueId) -> Result<ValueId> {
    let targets = n.cast(n.input(1)?, DType::I64)?;
    let ignored = n.equal(targets, n.int_or("ignore_index", i64::MIN)?)?;
    let classes = n.select(ignored, 0, targets)?;
    let picked = n.apply(Op::GatherElements { axis: 1 }, &[scores, n.unsqueeze(classes, [1])?])?;
    let picked = n.squeeze(picked, [1])?;
    let weights = n.optional(2)?.map_or(Ok(n.literal(1.0)), |weights| n.gather(weights, 0, classes))?;
    let weighted = n.mul(n.unary(Unary::Neg, picked)?, weights)?;
    let losses = n.select(ignored, 0.0, weighted)?;
    let total = |x| n.apply(Op::Reduce { kind: Reduction::Sum, keep_axes: false }, &[x]);
    match n.choice("reduction", &[("mean", Some(Reduction::Mean)), ("sum", Some(Reduction::Sum)), ("none", None)])? {
        Some(Reduction::Mean) => n.div(total(losses)?, total(n.select(ignored, 0.0, weights)?)?),
        Some(_) => total(losses),
        None => Ok(losses),
    }
}
