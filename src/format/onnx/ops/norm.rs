//! Normalisation (BatchNorm, LayerNorm, RMSNorm, GroupNorm) and softmax.

use super::lowering::Lowering::{Many, One};
use super::lowering::{OperatorTable, all_outputs};
use crate::collections::CollectSmall;
use crate::error::{Result, bail};
use crate::format::lowerings::norm::{BatchNorm, Lrn};
use crate::format::onnx::node::OnnxNode;
use crate::graph::{Op, Reduction, Unary, ValueId};

pub const OPERATORS: OperatorTable = &[
    ("BatchNormalization", Many(batch_norm)),
    ("GroupNormalization", One(group_norm)),
    ("Hardmax", One(|n| over_axis(n, hardmax))),
    ("InstanceNormalization", One(|n| n.instance_norm(n.input(0)?, n.input(1)?, n.input(2)?, epsilon(n)?))),
    ("LRN", One(local_response_norm)),
    ("LayerNormalization", Many(|n| layer_norm(n, true))),
    ("LogSoftmax", One(|n| over_axis(n, log_softmax))),
    ("LpNormalization", One(lp_norm)),
    ("MeanVarianceNormalization", One(mean_variance_norm)),
    ("RMSNormalization", Many(|n| layer_norm(n, false))),
    // This is ONNX Runtime's name for RMSNorm, which it puts in the standard domain.
    ("SimplifiedLayerNormalization", Many(|n| layer_norm(n, false))),
    ("Softmax", One(|n| over_axis(n, softmax))),
];

/// Reads `epsilon`. `stash_type` is ignored, because statistics are always computed in f32 or wider.
fn epsilon(n: &OnnxNode) -> Result<f32> {
    n.ignore_attributes(&["stash_type"]);
    n.float_or("epsilon", 1e-5)
}

/// The mean of `x` over `axes`, and its variance.
fn moments(n: &OnnxNode, x: ValueId, axes: Vec<i64>) -> Result<[ValueId; 2]> {
    let mean = n.reduce(Reduction::Mean, x, axes.clone(), true)?;
    let deviation = n.sub(x, mean)?;
    Ok([mean, n.reduce(Reduction::Mean, n.mul(deviation, deviation)?, axes, true)?])
}

fn batch_norm(n: &OnnxNode) -> Result<Vec<Option<ValueId>>> {
    // Before opset 14, training mode shows in the number of outputs, and the extra outputs are refused.
    n.ignore_attributes(&["is_test"]);
    let [x, scale, bias, mean, variance] = n.inputs()?;
    let momentum = n.float_or("momentum", 0.9)?;
    let normalize = |mean, variance| {
        let [factor, offset] = n.fold_batch_norm(BatchNorm { scale, bias, mean, variance, epsilon: epsilon(n)? })?;
        let per_channel = n.flag("spatial", true)? || n.rank(scale)? == 1;
        if per_channel { n.scale_channels(x, [factor, offset]) } else { n.add(n.mul(x, factor)?, offset) }
    };
    if !n.flag("training_mode", false)? {
        return all_outputs(&[normalize(mean, variance)?]);
    }
    let [batch_mean, batch_variance] = moments(n, x, [vec![0], n.spatial_axes(x)?].concat())?;
    let batch_mean = n.reshape(batch_mean, [-1])?;
    let batch_variance = n.reshape(batch_variance, [-1])?;
    let running = |old, new| n.add(n.mul(old, momentum)?, n.mul(new, 1.0 - momentum)?);
    all_outputs(&[
        normalize(batch_mean, batch_variance)?,
        running(mean, batch_mean)?,
        running(variance, batch_variance)?,
    ])
}

fn group_norm(n: &OnnxNode) -> Result<ValueId> {
    let [x, scale, bias] = n.inputs()?;
    n.group_norm(x, n.positive("num_groups", None)?, [scale, bias], epsilon(n)?)
}

fn layer_norm(n: &OnnxNode, center: bool) -> Result<Vec<Option<ValueId>>> {
    let [x, scale] = n.inputs()?;
    let epsilon = epsilon(n)?;
    let axes = match n.int_or("axis", -1)? {
        -1 => vec![-1],
        first => Vec::from_iter(n.axis(x, first)? as i64 - n.rank(x)? as i64..0),
    };
    if !center {
        // The result of an RMSNorm has the type of its scale.
        n.type_results_from(1);
    }
    let op = Op::Normalize { axes: axes.iter().map(|&axis| axis as isize).collect_small(), epsilon, center };
    let bias = if center { n.optional(2)? } else { None };
    let y = n.apply_optional(op, &[Some(x), Some(scale), bias])?;
    if !center || n.output_count() == 1 {
        return all_outputs(&[y]);
    }
    let [mean, variance] = moments(n, x, axes)?;
    let deviation = n.sqrt(n.add(variance, epsilon)?)?;
    all_outputs(&[y, mean, n.unary(Unary::Reciprocal, deviation)?])
}

fn local_response_norm(n: &OnnxNode) -> Result<ValueId> {
    let lrn = Lrn {
        size: n.positive("size", None)? as usize,
        alpha: n.float_or("alpha", 1e-4)?,
        beta: n.float_or("beta", 0.75)?,
        bias: n.float_or("bias", 1.0)?,
    };
    n.local_response_norm(n.input(0)?, lrn)
}

fn lp_norm(n: &OnnxNode) -> Result<ValueId> {
    let x = n.input(0)?;
    let axis = n.int_or("axis", -1)?;
    let norm = match n.int_or("p", 2)? {
        1 => n.reduce(Reduction::Sum, n.abs(x)?, [axis], true)?,
        2 => n.sqrt(n.reduce(Reduction::Sum, n.mul(x, x)?, [axis], true)?)?,
        p => bail!(InvalidModel, "p must be 1 or 2, not {p}"),
    };
    n.div(x, n.select(n.equal(norm, 0.0)?, 1.0, norm)?)
}

fn mean_variance_norm(n: &OnnxNode) -> Result<ValueId> {
    let x = n.input(0)?;
    let axes = n.ints("axes")?.unwrap_or(vec![0, 2, 3]);
    let axes = if axes.is_empty() { Vec::from_iter(0..n.rank(x)? as i64) } else { axes };
    let [mean, variance] = moments(n, x, axes)?;
    let deviation = n.add(n.sqrt(variance)?, n.float_or("epsilon", 1e-9)?)?;
    n.div(n.sub(x, mean)?, deviation)
}

/// A function along one axis of a value.
type AxisFunction = fn(&OnnxNode, ValueId, i64) -> Result<ValueId>;

/// Applies `function` to the input, along the node's axis.
fn over_axis(n: &OnnxNode, function: AxisFunction) -> Result<ValueId> {
    let x = n.input(0)?;
    let axis = n.int_or("axis", if n.opset < 13 { 1 } else { -1 })?;
    over_axis_in_opset(n, x, axis, n.opset, function)
}

/// Applies `function` along `axis`. Before opset 13, all the axes from `axis` on count as one.
pub fn over_axis_in_opset(n: &OnnxNode, x: ValueId, axis: i64, opset: i64, function: AxisFunction) -> Result<ValueId> {
    if opset >= 13 || axis == -1 || n.rank(x).is_ok_and(|rank| axis == rank as i64 - 1) {
        return function(n, x, axis);
    }
    let y = function(n, n.flatten(x, axis)?, 1)?;
    n.reshape_to(y, &[n.shape(x)?])
}

pub fn softmax(n: &OnnxNode, x: ValueId, axis: i64) -> Result<ValueId> {
    n.softmax(x, axis)
}

fn log_softmax(n: &OnnxNode, x: ValueId, axis: i64) -> Result<ValueId> {
    n.apply(Op::Softmax { axis: axis as isize, log: true }, &[x])
}

fn hardmax(n: &OnnxNode, x: ValueId, axis: i64) -> Result<ValueId> {
    let first = n.apply(Op::ArgExtreme { axis: axis as isize, largest: true, last: false }, &[x])?;
    n.cast(n.equal(first, n.iota_along(x, axis)?)?, n.dtype(x))
}
