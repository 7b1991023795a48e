//! Normalisation (BatchNorm, LayerNorm, GroupNorm, LRN) and softmax.

use super::lowering::Lowering::One;
use super::lowering::OperatorTable;
use crate::collections::CollectSmall;
use crate::error::{Result, ensure};
use crate::format::builder::END;
use crate::format::lowerings::norm::{BatchNorm, Lrn};
use crate::format::paddle::node::PaddleNode;
use crate::graph::{Op, Reduction, ValueId};

pub const OPERATORS: OperatorTable = &[
    ("affine_channel", "X Scale Bias", One(affine_channel)),
    ("batch_norm|sync_batch_norm", "X Mean Variance Scale Bias MomentumTensor > Y", One(batch_norm)),
    ("group_norm", "X Scale Bias > Y", One(group_norm)),
    ("instance_norm", "X Scale Bias > Y", One(instance_norm)),
    ("layer_norm", "X Scale Bias > Y", One(layer_norm)),
    ("log_softmax", "X", One(|n| softmax(n, true))),
    ("lrn", "X", One(local_response_norm)),
    ("norm", "X", One(l2_normalize)),
    ("softmax", "X", One(|n| softmax(n, false))),
];

fn epsilon(n: &PaddleNode) -> Result<f32> {
    n.float_or("epsilon", 1e-5)
}

/// A scale and a bias for each channel of `x`, from the operands at `first` and after it. Either may be absent.
fn terms(n: &PaddleNode, first: usize, x: ValueId) -> Result<[ValueId; 2]> {
    let term = |index, neutral: f32| n.optional(index)?.map_or_else(|| n.expand(neutral, n.dim(x, 1)?), Ok);
    Ok([term(first, 1.0)?, term(first + 1, 0.0)?])
}

/// Unlike other operators, `affine_channel` defaults to channels-last.
fn affine_channel(n: &PaddleNode) -> Result<ValueId> {
    let [x, scale, bias] = n.inputs()?;
    if n.text("data_layout")? == "NCHW" { n.scale_channels(x, [scale, bias]) } else { n.add(n.mul(x, scale)?, bias) }
}

/// Paddle Inference runs BatchNorm in test mode, in which `trainable_statistics` can still ask for batch statistics.
fn batch_norm(n: &PaddleNode) -> Result<ValueId> {
    // The momentum, as an attribute or as operand 5, only updates the running statistics.
    n.ignore_attributes("momentum");
    n.computed(5);
    let learns = n.flag("trainable_statistics", false)? && !n.flag("use_global_stats", false)?;
    ensure!(!learns, Unsupported, "statistics of the batch are not supported; save the model after eval()");
    n.on_image(&|x| {
        let [scale, bias] = terms(n, 3, x)?;
        let norm = BatchNorm { scale, bias, mean: n.input(1)?, variance: n.input(2)?, epsilon: epsilon(n)? };
        n.scale_channels(x, n.fold_batch_norm(norm)?)
    })
}

fn group_norm(n: &PaddleNode) -> Result<ValueId> {
    n.on_image(&|x| n.group_norm(x, n.positive("groups", 1)?, terms(n, 1, x)?, epsilon(n)?))
}

fn instance_norm(n: &PaddleNode) -> Result<ValueId> {
    n.on_image(&|x| {
        let [scale, bias] = terms(n, 1, x)?;
        n.instance_norm(x, scale, bias, epsilon(n)?)
    })
}

/// The scale and the bias are stored flat.
fn layer_norm(n: &PaddleNode) -> Result<ValueId> {
    let x = n.input(0)?;
    let first = n.axis(x, n.int_or("begin_norm_axis", 1)?)? as i64 - n.rank(x)? as i64;
    let shaped = |term| if first == -1 { Ok(term) } else { n.reshape_to(term, &[n.shape_slice(x, first, END)?]) };
    let scale = n.optional(1)?.map(shaped).transpose()?;
    let bias = n.optional(2)?.map(shaped).transpose()?;
    let op = Op::Normalize { axes: (first as isize..0).collect_small(), epsilon: epsilon(n)?, center: true };
    n.apply_optional(op, &[Some(x), scale, bias])
}

/// In Paddle, `alpha` multiplies the sum of the squares and not their mean.
fn local_response_norm(n: &PaddleNode) -> Result<ValueId> {
    let size = n.positive("n", 5)? as usize;
    let alpha = n.float_or("alpha", 1e-4)? * size as f32;
    let beta = n.float_or("beta", 0.75)?;
    let bias = n.float_or("k", 2.0)?;
    n.on_image(&|x| n.local_response_norm(x, Lrn { size, alpha, beta, bias }))
}

fn l2_normalize(n: &PaddleNode) -> Result<ValueId> {
    let x = n.input(0)?;
    let squares = n.reduce(Reduction::Sum, n.mul(x, x)?, [n.int_or("axis", 1)?], true)?;
    n.div(x, n.sqrt(n.add(squares, n.float_or("epsilon", 1e-10)?)?)?)
}

fn softmax(n: &PaddleNode, log: bool) -> Result<ValueId> {
    // `data_format` is only a hint for oneDNN.
    n.ignore_attributes("data_format");
    n.apply(Op::Softmax { axis: n.int_or("axis", -1)? as isize, log }, &[n.input(0)?])
}
