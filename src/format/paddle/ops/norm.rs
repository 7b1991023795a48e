//! Normalisations, and softmax.

use super::Lowering::One;
use super::Table;
use crate::error::{Result, ensure};
use crate::format::builder::END;
use crate::format::paddle::node::Node;
use crate::graph::{Op, Reduction, Unary, ValueId};

pub const OPERATORS: Table = &[
    ("affine_channel", "X Scale Bias", One(affine_channel)),
    ("batch_norm|sync_batch_norm", "X Mean Variance Scale Bias MomentumTensor > Y", One(batch_norm)),
    ("group_norm", "X Scale Bias > Y", One(group_norm)),
    ("instance_norm", "X Scale Bias > Y", One(instance_norm)),
    ("layer_norm", "X Scale Bias > Y", One(layer_norm)),
    ("log_softmax", "X", One(|n| softmax(n, true))),
    ("lrn", "X", One(local_response_norm)),
    ("norm", "X", One(unit_length)),
    ("softmax", "X", One(|n| softmax(n, false))),
];

fn epsilon(n: &Node) -> Result<f32> {
    n.float_or("epsilon", 1e-5)
}

/// A scale and a bias for each channel of `x`, from the operands at `first` and after it. Either may be absent.
fn terms(n: &Node, first: usize, x: ValueId) -> Result<[ValueId; 2]> {
    let term = |index, neutral: f32| n.optional(index)?.map_or_else(|| n.expand(neutral, n.dim(x, 1)?), Ok);
    Ok([term(first, 1.0)?, term(first + 1, 0.0)?])
}

/// Unlike other operators, it has the channels last unless it says otherwise.
fn affine_channel(n: &Node) -> Result<ValueId> {
    let [x, scale, bias] = n.inputs()?;
    if n.text("data_layout")? == "NCHW" { n.scale_channels(x, [scale, bias]) } else { n.add(n.mul(x, scale)?, bias) }
}

/// Paddle Inference puts it into its test mode, where one flag can still ask for the statistics of the batch.
fn batch_norm(n: &Node) -> Result<ValueId> {
    // They update the running statistics.
    n.accept("momentum");
    n.computed(5);
    let learns = n.flag("trainable_statistics", false)? && !n.flag("use_global_stats", false)?;
    ensure!(!learns, Unsupported, "statistics of the batch are not supported; save the model after eval()");
    n.on_image(|x| {
        let [scale, bias] = terms(n, 3, x)?;
        n.scale_channels(x, n.batch_norm_terms([scale, bias, n.input(1)?, n.input(2)?], epsilon(n)?)?)
    })
}

fn group_norm(n: &Node) -> Result<ValueId> {
    n.on_image(|x| n.group_norm(x, n.positive("groups", 1)?, terms(n, 1, x)?, epsilon(n)?))
}

fn instance_norm(n: &Node) -> Result<ValueId> {
    n.on_image(|x| terms(n, 1, x).and_then(|[scale, bias]| n.instance_norm(x, scale, bias, epsilon(n)?)))
}

/// The scale and the bias are stored flat.
fn layer_norm(n: &Node) -> Result<ValueId> {
    let x = n.input(0)?;
    let first = n.axis(x, n.int_or("begin_norm_axis", 1)?)? as i64 - n.rank(x)? as i64;
    let shaped = |term| if first == -1 { Ok(term) } else { n.reshape_to(term, &[n.shape_part(x, first, END)?]) };
    let [scale, bias] = [1, 2].map(|index| n.optional(index)?.map(shaped).transpose());
    let op = Op::Normalize { axes: (first as isize..0).collect(), epsilon: epsilon(n)?, center: true };
    Ok(n.node(op, &[Some(x), scale?, bias?])?[0])
}

/// Here `alpha` multiplies the sum of the squares, and not their mean.
fn local_response_norm(n: &Node) -> Result<ValueId> {
    let size = n.positive("n", 5)?;
    let terms = [n.float_or("alpha", 1e-4)? * size as f32, n.float_or("beta", 0.75)?, n.float_or("k", 2.0)?];
    n.on_image(|x| n.local_response_norm(x, size as usize, terms))
}

fn unit_length(n: &Node) -> Result<ValueId> {
    let x = n.input(0)?;
    let squares = n.reduce(Reduction::Sum, n.mul(x, x)?, [n.int_or("axis", 1)?], true)?;
    n.div(x, n.unary(Unary::Sqrt, n.add(squares, n.float_or("epsilon", 1e-10)?)?)?)
}

fn softmax(n: &Node, log: bool) -> Result<ValueId> {
    // It is a hint for one library.
    n.accept("data_format");
    n.apply(Op::Softmax { axis: n.int_or("axis", -1)? as isize, log }, &[n.input(0)?])
}
