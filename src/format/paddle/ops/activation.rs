//! Activations.

use super::Lowering::One;
use super::Table;
use super::elementwise::{real, unary};
use crate::error::Result;
use crate::format::builder::END;
use crate::format::paddle::node::Node;
use crate::graph::{Binary, Reduction, Unary, ValueId};

pub const OPERATORS: Table = &[
    ("celu", "X", One(|n| real(n, |x| n.celu(x, n.float_or("alpha", 1.0)?)))),
    ("elu", "X", One(|n| unary(n, Unary::Elu { alpha: n.float_or("alpha", 1.0)? }))),
    ("gelu", "X", One(|n| unary(n, if n.flag("approximate", false)? { Unary::GeluTanh } else { Unary::Gelu }))),
    ("hardshrink/hard_shrink", "X", One(|n| real(n, |x| n.shrink(x, 0.0, n.float_or("threshold", 0.5)?)))),
    ("hardsigmoid/hard_sigmoid", "X", One(hard_sigmoid)),
    ("hardswish/hard_swish", "X", One(hard_swish)),
    ("hardtanh/brelu", "X", One(|n| clip(n, n.float_or("t_min", 0.0)?, n.float_or("t_max", 24.0)?))),
    ("leaky_relu", "X", One(|n| unary(n, Unary::LeakyRelu { alpha: n.float_or("negative_slope|alpha", 0.02)? }))),
    ("logit", "X", One(logit)),
    ("logsigmoid", "X", One(|n| n.mul(real(n, |x| n.unary(Unary::Softplus, n.mul(x, -1.0)?))?, -1.0))),
    ("maxout", "X", One(maxout)),
    ("mish", "X", One(mish)),
    ("prelu", "X Alpha", One(prelu)),
    ("relu", "X", One(|n| n.on_elements(n.inputs()?, |[x]| n.unary(Unary::Relu, x)))),
    ("relu6", "X", One(|n| clip(n, 0.0, n.float_or("threshold", 6.0)?))),
    ("selu", "X", One(selu)),
    ("sigmoid", "X", One(|n| unary(n, Unary::Sigmoid))),
    ("silu|swish", "X", One(|n| real(n, |x| n.swish(x, n.float_or("beta", 1.0)?)))),
    ("softplus", "X", One(|n| real(n, |x| softplus(n, x, n.float_or("beta", 1.0)?, n.float_or("threshold", 20.0)?)))),
    ("softshrink", "X", One(|n| n.float_or("threshold|lambda", 0.5).and_then(|by| real(n, |x| n.shrink(x, by, by))))),
    ("softsign", "X", One(|n| real(n, |x| n.div(x, n.add(n.unary(Unary::Abs, x)?, 1.0)?)))),
    ("stanh", "X", One(scaled_tanh)),
    ("swiglu/", "X Y", One(swiglu)),
    ("tanh", "X", One(|n| unary(n, Unary::Tanh))),
    ("tanh_shrink", "X", One(|n| real(n, |x| n.sub(x, n.unary(Unary::Tanh, x)?)))),
    ("thresholded_relu", "X", One(thresholded_relu)),
];

/// From here on, softplus differs from its argument by less than f32 can show.
const LINEAR_FROM: f32 = 15.0;

fn clip(n: &Node, min: f32, max: f32) -> Result<ValueId> {
    unary(n, Unary::Clip { min, max })
}

fn hard_sigmoid(n: &Node) -> Result<ValueId> {
    unary(n, Unary::HardSigmoid { alpha: n.float_or("slope", 0.2)?, beta: n.float_or("offset", 0.5)? })
}

/// `x * clip(x + offset, 0, threshold) / scale`.
fn hard_swish(n: &Node) -> Result<ValueId> {
    let offset = n.float_or("offset", 3.0)?;
    let threshold = n.float_or("threshold", 6.0)?;
    let function = Unary::HardSwish { alpha: 1.0 / threshold, beta: offset / threshold };
    n.scaled(unary(n, function)?, threshold / n.float_or("scale", 6.0)?)
}

fn logit(n: &Node) -> Result<ValueId> {
    let margin = n.float_or("eps", 1e-6)?;
    let x = if margin > 0.0 { clip(n, margin, 1.0 - margin)? } else { n.input(0)? };
    n.unary(Unary::Log, n.div(x, n.sub(1.0, x)?)?)
}

/// The largest of each `groups` neighbouring channels.
fn maxout(n: &Node) -> Result<ValueId> {
    let x = n.input(0)?;
    let groups = n.positive("groups", 1)?;
    let axis = n.axis(x, n.int_or("axis", 1)?)? as i64;
    let parts = [
        n.shape_part(x, 0, axis)?,
        n.div(n.dim(x, axis)?, groups)?,
        n.value([groups]),
        n.shape_part(x, axis + 1, END)?,
    ];
    n.reduce(Reduction::Max, n.reshape_to(x, &parts)?, [axis + 1], false)
}

fn softplus(n: &Node, x: ValueId, beta: f32, threshold: f32) -> Result<ValueId> {
    let argument = n.scaled(x, beta)?;
    let curve = n.scaled(n.unary(Unary::Softplus, argument)?, beta.recip())?;
    if threshold >= LINEAR_FROM { Ok(curve) } else { n.select(n.less(threshold, argument)?, x, curve) }
}

fn mish(n: &Node) -> Result<ValueId> {
    match n.float_or("lambda|threshold", 20.0)? {
        LINEAR_FROM.. => unary(n, Unary::Mish),
        threshold => real(n, |x| n.mul(x, n.unary(Unary::Tanh, softplus(n, x, 1.0, threshold)?)?)),
    }
}

fn prelu(n: &Node) -> Result<ValueId> {
    let [x, slopes] = n.inputs()?;
    match n.text("mode")? {
        "channel" => n.on_image(|x| n.binary(Binary::PRelu, x, n.along(slopes, x, 1)?)),
        mode => {
            // Only channels have a place in a layout.
            n.is_channels_last()?;
            let slopes =
                if mode == "element" { n.reshape_to(slopes, &[n.shape_part(x, 1, END)?]) } else { n.scalar(slopes) };
            n.binary(Binary::PRelu, x, slopes?)
        }
    }
}

fn scaled_tanh(n: &Node) -> Result<ValueId> {
    let inner = n.float_or("scale_a", 0.67)?;
    let outer = n.float_or("scale_b", 1.7159)?;
    real(n, |x| n.mul(n.unary(Unary::Tanh, n.mul(x, inner)?)?, outer))
}

fn selu(n: &Node) -> Result<ValueId> {
    n.mul(unary(n, Unary::Elu { alpha: n.float_or("alpha", 1.673_263_2)? })?, n.float_or("scale", 1.050_701)?)
}

/// Without a second operand, the first holds both as halves of its last axis.
fn swiglu(n: &Node) -> Result<ValueId> {
    let x = n.input(0)?;
    let half = n.div(n.dim(x, -1)?, 2)?;
    let [gate, value] = match n.optional(1)? {
        Some(y) => [x, y],
        None => [n.slice(x, -1, [0], half)?, n.slice(x, -1, half, [END])?],
    };
    n.mul(n.unary(Unary::Silu, gate)?, value)
}

fn thresholded_relu(n: &Node) -> Result<ValueId> {
    real(n, |x| n.select(n.less(n.float_or("threshold", 1.0)?, x)?, x, n.float_or("value", 0.0)?))
}
