//! Activation functions.

use super::elementwise::{on_floats, unary};
use super::lowering::Lowering::One;
use super::lowering::OperatorTable;
use crate::error::Result;
use crate::format::builder::END;
use crate::format::paddle::node::PaddleNode;
use crate::graph::{Binary, Reduction, Unary, ValueId};

pub const OPERATORS: OperatorTable = &[
    ("celu", "X", One(|n| on_floats(n, &|x| n.celu(x, n.float_or("alpha", 1.0)?)))),
    ("elu", "X", One(|n| unary(n, Unary::Elu { alpha: n.float_or("alpha", 1.0)? }))),
    ("gelu", "X", One(|n| unary(n, if n.flag("approximate", false)? { Unary::GeluTanh } else { Unary::Gelu }))),
    ("hardshrink/hard_shrink", "X", One(|n| on_floats(n, &|x| n.shrink(x, 0.0, n.float_or("threshold", 0.5)?)))),
    ("hardsigmoid/hard_sigmoid", "X", One(hard_sigmoid)),
    ("hardswish/hard_swish", "X", One(hard_swish)),
    ("hardtanh/brelu", "X", One(|n| clip(n, n.float_or("t_min", 0.0)?, n.float_or("t_max", 24.0)?))),
    ("leaky_relu", "X", One(|n| unary(n, Unary::LeakyRelu { alpha: n.float_or("negative_slope|alpha", 0.02)? }))),
    ("logit", "X", One(logit)),
    ("logsigmoid", "X", One(|n| n.mul(on_floats(n, &|x| n.unary(Unary::Softplus, n.mul(x, -1.0)?))?, -1.0))),
    ("maxout", "X", One(maxout)),
    ("mish", "X", One(mish)),
    ("prelu", "X Alpha", One(prelu)),
    ("relu", "X", One(|n| n.on_elements(&|x| n.unary(Unary::Relu, x)))),
    ("relu6", "X", One(|n| clip(n, 0.0, n.float_or("threshold", 6.0)?))),
    ("selu", "X", One(selu)),
    ("sigmoid", "X", One(|n| unary(n, Unary::Sigmoid))),
    ("silu|swish", "X", One(|n| on_floats(n, &|x| n.swish(x, n.float_or("beta", 1.0)?)))),
    ("softplus", "X", One(softplus)),
    ("softshrink", "X", One(soft_shrink)),
    ("softsign", "X", One(|n| on_floats(n, &|x| n.div(x, n.add(n.abs(x)?, 1.0)?)))),
    ("stanh", "X", One(scaled_tanh)),
    ("swiglu/", "X Y", One(swiglu)),
    ("tanh", "X", One(|n| unary(n, Unary::Tanh))),
    ("tanh_shrink", "X", One(|n| on_floats(n, &|x| n.sub(x, n.unary(Unary::Tanh, x)?)))),
    ("thresholded_relu", "X", One(thresholded_relu)),
];

/// Above this threshold, softplus equals its argument in f32.
const LINEAR_FROM: f32 = 15.0;

fn clip(n: &PaddleNode, min: f32, max: f32) -> Result<ValueId> {
    unary(n, Unary::Clip { min, max })
}

fn hard_sigmoid(n: &PaddleNode) -> Result<ValueId> {
    unary(n, Unary::HardSigmoid { alpha: n.float_or("slope", 0.2)?, beta: n.float_or("offset", 0.5)? })
}

/// `x * clip(x + offset, 0, threshold) / scale`.
fn hard_swish(n: &PaddleNode) -> Result<ValueId> {
    let offset = n.float_or("offset", 3.0)?;
    let threshold = n.float_or("threshold", 6.0)?;
    let function = Unary::HardSwish { alpha: 1.0 / threshold, beta: offset / threshold };
    n.scaled(unary(n, function)?, threshold / n.float_or("scale", 6.0)?)
}

fn logit(n: &PaddleNode) -> Result<ValueId> {
    let margin = n.float_or("eps", 1e-6)?;
    let x = if margin > 0.0 { clip(n, margin, 1.0 - margin)? } else { n.input(0)? };
    n.log(n.div(x, n.sub(1.0, x)?)?)
}

/// The maximum over each run of `groups` neighbouring channels.
fn maxout(n: &PaddleNode) -> Result<ValueId> {
    let x = n.input(0)?;
    let groups = n.positive("groups", 1)?;
    let axis = n.axis(x, n.int_or("axis", 1)?)? as i64;
    let parts = [
        n.shape_slice(x, 0, axis)?,
        n.div(n.dim(x, axis)?, groups)?,
        n.literal([groups]),
        n.shape_slice(x, axis + 1, END)?,
    ];
    n.reduce(Reduction::Max, n.reshape_to(x, &parts)?, [axis + 1], false)
}

fn soft_shrink(n: &PaddleNode) -> Result<ValueId> {
    let threshold = n.float_or("threshold|lambda", 0.5)?;
    on_floats(n, &|x| n.shrink(x, threshold, threshold))
}

fn softplus(n: &PaddleNode) -> Result<ValueId> {
    let beta = n.float_or("beta", 1.0)?;
    let threshold = n.float_or("threshold", 20.0)?;
    on_floats(n, &|x| thresholded_softplus(n, x, beta, threshold))
}

fn thresholded_softplus(n: &PaddleNode, x: ValueId, beta: f32, threshold: f32) -> Result<ValueId> {
    let argument = n.scaled(x, beta)?;
    let curve = n.scaled(n.unary(Unary::Softplus, argument)?, beta.recip())?;
    if threshold >= LINEAR_FROM { Ok(curve) } else { n.select(n.less(threshold, argument)?, x, curve) }
}

fn mish(n: &PaddleNode) -> Result<ValueId> {
    match n.float_or("lambda|threshold", 20.0)? {
        LINEAR_FROM.. => unary(n, Unary::Mish),
        threshold => on_floats(n, &|x| n.mul(x, n.unary(Unary::Tanh, thresholded_softplus(n, x, 1.0, threshold)?)?)),
    }
}

fn prelu(n: &PaddleNode) -> Result<ValueId> {
    let [x, slopes] = n.inputs()?;
    match n.text("mode")? {
        "channel" => n.on_image(&|x| n.binary(Binary::PRelu, x, n.align_to_axis(slopes, x, 1)?)),
        mode => {
            // The layout matters only for per-channel slopes, but its attribute must be read.
            n.is_channels_last()?;
            let slopes = if mode == "element" {
                n.reshape_to(slopes, &[n.shape_slice(x, 1, END)?])
            } else {
                n.as_scalar(slopes)
            };
            n.binary(Binary::PRelu, x, slopes?)
        }
    }
}

fn scaled_tanh(n: &PaddleNode) -> Result<ValueId> {
    let inner = n.float_or("scale_a", 0.67)?;
    let outer = n.float_or("scale_b", 1.7159)?;
    on_floats(n, &|x| n.mul(n.unary(Unary::Tanh, n.mul(x, inner)?)?, outer))
}

fn selu(n: &PaddleNode) -> Result<ValueId> {
    let elu = unary(n, Unary::Elu { alpha: n.float_or("alpha", 1.673_263_2)? })?;
    n.mul(elu, n.float_or("scale", 1.050_701)?)
}

/// Without a second operand, the gate and the value are the two halves of the first operand's last axis.
fn swiglu(n: &PaddleNode) -> Result<ValueId> {
    let x = n.input(0)?;
    let half = n.div(n.dim(x, -1)?, 2)?;
    let [gate, value] = match n.optional(1)? {
        Some(y) => [x, y],
        None => [n.slice(x, -1, [0], half)?, n.slice(x, -1, half, [END])?],
    };
    n.mul(n.unary(Unary::Silu, gate)?, value)
}

fn thresholded_relu(n: &PaddleNode) -> Result<ValueId> {
    on_floats(n, &|x| n.select(n.less(n.float_or("threshold", 1.0)?, x)?, x, n.float_or("value", 0.0)?))
}
