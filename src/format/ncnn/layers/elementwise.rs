//! Elementwise layers: activations and arithmetic.

use std::f32::consts::LN_10;

use super::lowering::LayerTable;
use super::lowering::Lowering::{Map, One};
use crate::error::{Result, bail, ensure};
use crate::format::ncnn::layer::NcnnLayer;
use crate::graph::Unary::*;
use crate::graph::{Binary, ValueId};

pub const LAYERS: LayerTable = &[
    ("AbsVal", Map(|l, x| l.abs(x))),
    ("BNLL", Map(|l, x| l.unary(Softplus, x))),
    ("BinaryOp", One(binary_op)),
    ("CELU", Map(|l, x| l.celu(x, l.params.float(0, 1.0)?))),
    ("Clip", Map(|l, x| l.unary(Clip { min: l.params.float(0, f32::MIN)?, max: l.params.float(1, f32::MAX)? }, x))),
    ("Dropout", Map(|l, x| l.scaled(x, l.params.float(0, 1.0)?))),
    ("ELU", Map(|l, x| l.unary(Elu { alpha: l.params.float(0, 0.1)? }, x))),
    ("Eltwise", One(eltwise)),
    ("Erf", Map(|l, x| l.unary(Erf, x))),
    ("Exp", Map(|l, x| l.exp(l.scaled(affine(l, x)?, log_of_base(l)?)?))),
    ("GELU", Map(|l, x| l.unary(if l.params.flag(0)? { GeluTanh } else { Gelu }, x))),
    ("GLU", One(glu)),
    ("HardSigmoid", Map(hard_sigmoid)),
    ("HardSwish", Map(hard_swish)),
    ("Log", Map(|l, x| l.scaled(l.log(affine(l, x)?)?, log_of_base(l)?.recip()))),
    ("Mish", Map(|l, x| l.unary(Mish, x))),
    ("PReLU", One(prelu)),
    ("Power", Map(|l, x| l.binary(Binary::Pow, affine(l, x)?, l.params.float(0, 1.0)?))),
    ("ReLU", Map(relu)),
    ("SELU", Map(selu)),
    ("Shrink", Map(|l, x| l.shrink(x, l.params.float(0, 0.0)?, l.params.float(1, 0.5)?))),
    ("Sigmoid", Map(|l, x| l.unary(Sigmoid, x))),
    ("Softplus", Map(|l, x| l.unary(Softplus, x))),
    ("Swish", Map(|l, x| l.unary(Silu, x))),
    ("TanH", Map(|l, x| l.unary(Tanh, x))),
    ("Threshold", Map(|l, x| l.select(l.less(l.params.float(0, 0.0)?, x)?, 1.0, 0.0))),
    ("UnaryOp", Map(unary_op)),
];

/// `x * scale + shift`, the first step of `Exp`, `Log` and `Power`.
fn affine(l: &NcnnLayer, x: ValueId) -> Result<ValueId> {
    l.add(l.scaled(x, l.params.float(1, 1.0)?)?, l.params.float(2, 0.0)?)
}

fn log_of_base(l: &NcnnLayer) -> Result<f32> {
    Ok(match l.params.float(0, -1.0)? {
        -1.0 => 1.0,
        base => base.ln(),
    })
}

fn hard_sigmoid(l: &NcnnLayer, x: ValueId) -> Result<ValueId> {
    l.unary(HardSigmoid { alpha: l.params.float(0, 0.2)?, beta: l.params.float(1, 0.5)? }, x)
}

fn hard_swish(l: &NcnnLayer, x: ValueId) -> Result<ValueId> {
    l.unary(HardSwish { alpha: l.params.float(0, 0.2)?, beta: l.params.float(1, 0.5)? }, x)
}

fn relu(l: &NcnnLayer, x: ValueId) -> Result<ValueId> {
    let alpha = l.params.float(0, 0.0)?;
    l.unary(if alpha == 0.0 { Relu } else { LeakyRelu { alpha } }, x)
}

fn selu(l: &NcnnLayer, x: ValueId) -> Result<ValueId> {
    let elu = l.unary(Elu { alpha: l.params.float(0, 1.673_263_2)? }, x)?;
    l.mul(elu, l.params.float(1, 1.050_701)?)
}

fn prelu(l: &NcnnLayer) -> Result<ValueId> {
    let x = l.input(0)?;
    let slopes = l.raw_weights(&[l.params.positive(0)?])?;
    l.binary(Binary::PRelu, x, l.align_to_axis(slopes, x, 1)?)
}

fn glu(l: &NcnnLayer) -> Result<ValueId> {
    let x = l.input(0)?;
    let axis = l.blob_axis(x, l.params.int(0, 0)?)?;
    let half = l.div(l.dim(x, axis)?, 2)?;
    let value = l.slice(x, axis, [0], half)?;
    let gate = l.slice(x, axis, half, l.mul(half, 2)?)?;
    l.mul(value, l.unary(Sigmoid, gate)?)
}

fn unary_op(l: &NcnnLayer, x: ValueId) -> Result<ValueId> {
    let function = match l.params.int(0, 0)? {
        0 => Abs,
        1 => Neg,
        2 => Floor,
        3 => Ceil,
        4 => return l.mul(x, x),
        5 => Sqrt,
        6 => return l.unary(Reciprocal, l.sqrt(x)?),
        7 => Exp,
        8 => Log,
        9 => Sin,
        10 => Cos,
        11 => Tan,
        12 => Asin,
        13 => Acos,
        14 => Atan,
        15 => Reciprocal,
        16 => Tanh,
        17 => return l.div(l.log(x)?, LN_10),
        18 => Round,
        19 => return l.select(l.less(x, 0.0)?, l.unary(Ceil, x)?, l.unary(Floor, x)?),
        20 => Sign,
        21 => return expm1(l, x),
        22 => Sinh,
        23 => Asinh,
        24 => Cosh,
        25 => Acosh,
        26 => Atanh,
        27 => return log1p(l, x),
        kind => bail!(Unsupported, "operation {kind} is not supported"),
    };
    l.unary(function, x)
}

/// `exp(x) - 1`, as `tanh(x / 2) * (exp(x) + 1)`, which stays accurate near 0.
fn expm1(l: &NcnnLayer, x: ValueId) -> Result<ValueId> {
    let tanh = l.unary(Tanh, l.mul(x, 0.5)?)?;
    l.mul(tanh, l.add(l.exp(x)?, 1.0)?)
}

/// `log(1 + x)`. Near 0, where the sum would lose the digits of `x`, three terms of the Taylor series are used.
fn log1p(l: &NcnnLayer, x: ValueId) -> Result<ValueId> {
    let inner = l.sub(l.div(x, 3.0)?, 0.5)?;
    let series = l.mul(x, l.add(l.mul(x, inner)?, 1.0)?)?;
    let is_near_zero = l.less(l.abs(x)?, 0.01)?;
    l.select(is_near_zero, series, l.log(l.add(x, 1.0)?)?)
}

fn binary_op(l: &NcnnLayer) -> Result<ValueId> {
    let kind = l.params.int(0, 0)?;
    let x = l.input(0)?;
    let scalar = l.params.float(2, 0.0)?;
    let has_scalar = l.params.flag(1)?;
    let mut a = if has_scalar { x } else { align_dims(l, x, l.input(1)?)? };
    let mut b = if has_scalar { l.literal(scalar) } else { align_dims(l, l.input(1)?, x)? };
    let is_reversed = matches!(kind, 7..=9 | 11 | 13 | 16 | 18);
    if is_reversed {
        std::mem::swap(&mut a, &mut b);
    }
    match kind {
        0 => l.add(a, b),
        1 | 7 => l.sub(a, b),
        2 => l.mul(a, b),
        3 | 8 => l.div(a, b),
        4 => l.max(a, b),
        5 => l.min(a, b),
        6 | 9 => l.binary(Binary::Pow, a, b),
        10 | 11 => l.atan2(a, b),
        12 | 13 => l.binary(Binary::Rem, a, b),
        14 => l.log_add_exp(a, b),
        15 | 16 => l.unary(Floor, l.div(a, b)?),
        // This is the IEEE remainder, relative to the nearest multiple.
        17 | 18 => l.sub(a, l.mul(l.unary(Round, l.div(a, b)?)?, b)?),
        _ => bail!(Unsupported, "operation {kind} is not supported"),
    }
}

/// Gives `x` as many dims as `other`, for broadcasting. Unlike NumPy, ncnn aligns the outermost axes. The exception is
/// a vector whose length differs from that of the outermost axis: it runs along the innermost axis.
fn align_dims(l: &NcnnLayer, x: ValueId, other: ValueId) -> Result<ValueId> {
    let own = l.blob_dims(x)?;
    let wanted = l.blob_dims(other)?;
    if own >= wanted {
        return Ok(x);
    }
    if own > 1 {
        return l.unsqueeze(x, Vec::from_iter(own as i64 + 1..=wanted as i64));
    }
    place_vector(l, x, wanted, l.equal(l.dim(x, 1)?, l.dim(other, 1)?)?)
}

/// Reshapes a vector to `dims` dims. The vector runs along the first dim if `outermost` holds, and else along the last.
pub fn place_vector(l: &NcnnLayer, x: ValueId, dims: usize, outermost: ValueId) -> Result<ValueId> {
    let length = l.dim(x, 1)?;
    let outer = l.select(outermost, length, 1)?;
    let inner = l.select(outermost, 1, length)?;
    l.reshape_to(x, &[l.dim(x, 0)?, outer, l.literal(vec![1; dims - 2]), inner])
}

fn eltwise(l: &NcnnLayer) -> Result<ValueId> {
    let function = l.params.choice(0, 0, &[Binary::Mul, Binary::Add, Binary::Max])?;
    let inputs = l.all_inputs()?;
    let factors = l.params.floats(1)?;
    let factors = if function == Binary::Add { &factors[..] } else { &[] };
    ensure!(factors.is_empty() || factors.len() >= inputs.len(), InvalidModel, "it has fewer factors than inputs");
    let term = |index: usize| {
        // Only the count of elements matters to ncnn, and the first input gives the shape.
        let x = inputs[index];
        let first = inputs[0];
        let sizes = || l.shape_slice(first, 1, l.rank(first)? as i64);
        let x = if l.rank(x)? == l.rank(first)? { x } else { l.reshape_to(x, &[l.dim(x, 0)?, sizes()?])? };
        l.scaled(x, factors.get(index).copied().unwrap_or(1.0))
    };
    (1..inputs.len()).try_fold(term(0)?, |result, index| l.binary(function, result, term(index)?))
}
