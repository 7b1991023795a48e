//! Normalisations, softmax among them.

use super::Lowering::{Many, One};
use super::{Table, all};
use crate::error::{Result, bail};
use crate::format::onnx::node::Node;
use crate::graph::{Op, Reduction, Unary, ValueId};

pub const OPERATORS: Table = &[
    ("BatchNormalization", Many(batch_norm)),
    ("GroupNormalization", One(group_norm)),
    ("Hardmax", One(|n| over_axis(n, |x, axis| hardmax(n, x, axis)))),
    ("InstanceNormalization", One(|n| n.instance_norm(n.input(0)?, n.input(1)?, n.input(2)?, epsilon(n)?))),
    ("LRN", One(local_response_norm)),
    ("LayerNormalization", Many(|n| layer_norm(n, true))),
    ("LogSoftmax", One(|n| over_axis(n, |x, axis| n.apply(Op::Softmax { axis: axis as isize, log: true }, &[x])))),
    ("LpNormalization", One(lp_norm)),
    ("MeanVarianceNormalization", One(mean_variance_norm)),
    ("RMSNormalization", Many(|n| layer_norm(n, false))),
    // ONNX Runtime's name for RMS norm, which it puts in the standard domain.
    ("SimplifiedLayerNormalization", Many(|n| layer_norm(n, false))),
    ("Softmax", One(|n| over_axis(n, |x, axis| n.apply(Op::Softmax { axis: axis as isize, log: false }, &[x])))),
];

/// Also accepts `stash_type`, as statistics are always taken in f32 or wider.
fn epsilon(n: &Node) -> Result<f32> {
    n.accept(&["stash_type"]);
    n.float_or("epsilon", 1e-5)
}

/// The mean of `x` over `axes`, and its variance.
fn moments(n: &Node, x: ValueId, axes: Vec<i64>) -> Result<[ValueId; 2]> {
    let mean = n.reduce(Reduction::Mean, x, axes.clone(), true)?;
    let deviation = n.sub(x, mean)?;
    Ok([mean, n.reduce(Reduction::Mean, n.mul(deviation, deviation)?, axes, true)?])
}

fn batch_norm(n: &Node) -> Result<Vec<Option<ValueId>>> {
    // Before opset 14 training shows in the number of outputs, and those further outputs are refused.
    n.accept(&["is_test"]);
    let [x, scale, bias, mean, variance] = n.inputs()?;
    let momentum = n.float_or("momentum", 0.9)?;
    let normalize = |mean, variance| {
        let terms = n.batch_norm_terms([scale, bias, mean, variance], epsilon(n)?)?;
        let per_channel = n.flag("spatial", true)? || n.rank(scale)? == 1;
        if per_channel { n.scale_channels(x, terms) } else { n.add(n.mul(x, terms[0])?, terms[1]) }
    };
    if !n.flag("training_mode", false)? {
        return all([normalize(mean, variance)?]);
    }
    let [own_mean, own_variance] = moments(n, x, [vec![0], n.spatial_axes(x)?].concat())?;
    let own_mean = n.reshape(own_mean, [-1])?;
    let own_variance = n.reshape(own_variance, [-1])?;
    let running = |old, new| n.add(n.mul(old, momentum)?, n.mul(new, 1.0 - momentum)?);
    all([normalize(own_mean, own_variance)?, running(mean, own_mean)?, running(variance, own_variance)?])
}

fn group_norm(n: &Node) -> Result<ValueId> {
    let [x, scale, bias] = n.inputs()?;
    n.group_norm(x, n.positive("num_groups", None)?, [scale, bias], epsilon(n)?)
}

fn layer_norm(n: &Node, center: bool) -> Result<Vec<Option<ValueId>>> {
    let [x, scale] = n.inputs()?;
    let epsilon = epsilon(n)?;
    let axes = match n.int_or("axis", -1)? {
        -1 => vec![-1],
        first => Vec::from_iter(n.axis(x, first)? as i64 - n.rank(x)? as i64..0),
    };
    if !center {
        // An RMS norm gives the type of its scale.
        n.type_results_from(1);
    }
    let op = Op::Normalize { axes: axes.iter().map(|&axis| axis as isize).collect(), epsilon, center };
    let y = n.node(op, &[Some(x), Some(scale), if center { n.optional(2)? } else { None }])?[0];
    if !center || n.output_count() == 1 {
        return all([y]);
    }
    let [mean, variance] = moments(n, x, axes)?;
    all([y, mean, n.unary(Unary::Reciprocal, n.unary(Unary::Sqrt, n.add(variance, epsilon)?)?)?])
}

fn local_response_norm(n: &Node) -> Result<ValueId> {
    let terms = [n.float_or("alpha", 1e-4)?, n.float_or("beta", 0.75)?, n.float_or("bias", 1.0)?];
    n.local_response_norm(n.input(0)?, n.positive("size", None)? as usize, terms)
}

fn lp_norm(n: &Node) -> Result<ValueId> {
    let x = n.input(0)?;
    let axis = n.int_or("axis", -1)?;
    let norm = match n.int_or("p", 2)? {
        1 => n.reduce(Reduction::Sum, n.unary(Unary::Abs, x)?, [axis], true)?,
        2 => n.unary(Unary::Sqrt, n.reduce(Reduction::Sum, n.mul(x, x)?, [axis], true)?)?,
        p => bail!(InvalidModel, "p must be 1 or 2, not {p}"),
    };
    n.div(x, n.select(n.equal(norm, 0.0)?, 1.0, norm)?)
}

fn mean_variance_norm(n: &Node) -> Result<ValueId> {
    let x = n.input(0)?;
    let axes = n.ints("axes")?.unwrap_or(vec![0, 2, 3]);
    let axes = if axes.is_empty() { Vec::from_iter(0..n.rank(x)? as i64) } else { axes };
    let [mean, variance] = moments(n, x, axes)?;
    n.div(n.sub(x, mean)?, n.add(n.unary(Unary::Sqrt, variance)?, n.float_or("epsilon", 1e-9)?)?)
}

/// Applies `function` along the node's axis.
fn over_axis(n: &Node, function: impl Fn(ValueId, i64) -> Result<ValueId>) -> Result<ValueId> {
    let x = n.input(0)?;
    let axis = n.int_or("axis", if n.opset < 13 { 1 } else { -1 })?;
    over_axis_at(n, x, axis, n.opset, function)
}

pub fn softmax_over(n: &Node, x: ValueId, axis: i64, opset: i64) -> Result<ValueId> {
    over_axis_at(n, x, axis, opset, |x, axis| n.apply(Op::Softmax { axis: axis as isize, log: false }, &[x]))
}

/// Before opset 13, all the axes from `axis` on count as one.
fn over_axis_at(
    n: &Node,
    x: ValueId,
    axis: i64,
    opset: i64,
    function: impl Fn(ValueId, i64) -> Result<ValueId>,
) -> Result<ValueId> {
    if opset >= 13 || axis == -1 || n.rank(x).is_ok_and(|rank| axis == rank as i64 - 1) {
        return function(x, axis);
    }
    n.reshape_to(function(n.flatten(x, axis)?, 1)?, &[n.shape(x)?])
}

fn hardmax(n: &Node, x: ValueId, axis: i64) -> Result<ValueId> {
    let first = n.apply(Op::ArgExtreme { axis: axis as isize, largest: true, last: false }, &[x])?;
    n.cast(n.equal(first, n.positions(x, axis)?)?, n.dtype(x))
}
