//! Layers that work element by element.

use std::f32::consts::LN_10;

use super::Lowering::{Map, One};
use super::Table;
use crate::error::{Result, bail, ensure};
use crate::format::builder::Builder;
use crate::format::ncnn::layer::Layer;
use crate::graph::Unary::*;
use crate::graph::{Binary, ValueId};

pub const LAYERS: Table = &[
    ("AbsVal", Map(|l, x| l.unary(Abs, x))),
    ("BNLL", Map(|l, x| l.unary(Softplus, x))),
    ("BinaryOp", One(binary_op)),
    ("CELU", Map(|l, x| l.celu(x, l.params.float(0, 1.0)?))),
    ("Clip", Map(|l, x| l.unary(Clip { min: l.params.float(0, f32::MIN)?, max: l.params.float(1, f32::MAX)? }, x))),
    ("Dropout", Map(|l, x| l.scaled(x, l.params.float(0, 1.0)?))),
    ("ELU", Map(|l, x| l.unary(Elu { alpha: l.params.float(0, 0.1)? }, x))),
    ("Eltwise", One(eltwise)),
    ("Erf", Map(|l, x| l.unary(Erf, x))),
    ("Exp", Map(|l, x| l.unary(Exp, l.scaled(affine(l, x)?, log_of_base(l)?)?))),
    ("GELU", Map(|l, x| l.unary(if l.params.flag(0)? { GeluTanh } else { Gelu }, x))),
    ("GLU", One(glu)),
    ("HardSigmoid", Map(|l, x| ramp(l).and_then(|[alpha, beta]| l.unary(HardSigmoid { alpha, beta }, x)))),
    ("HardSwish", Map(|l, x| ramp(l).and_then(|[alpha, beta]| l.unary(HardSwish { alpha, beta }, x)))),
    ("Log", Map(|l, x| l.scaled(l.unary(Log, affine(l, x)?)?, log_of_base(l)?.recip()))),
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

/// What `Exp`, `Log` and `Power` do first.
fn affine(l: &Layer, x: ValueId) -> Result<ValueId> {
    l.add(l.scaled(x, l.params.float(1, 1.0)?)?, l.params.float(2, 0.0)?)
}

fn log_of_base(l: &Layer) -> Result<f32> {
    Ok(match l.params.float(0, -1.0)? {
        -1.0 => 1.0,
        base => base.ln(),
    })
}

fn ramp(l: &Layer) -> Result<[f32; 2]> {
    Ok([l.params.float(0, 0.2)?, l.params.float(1, 0.5)?])
}

fn relu(l: &Layer, x: ValueId) -> Result<ValueId> {
    let alpha = l.params.float(0, 0.0)?;
    l.unary(if alpha == 0.0 { Relu } else { LeakyRelu { alpha } }, x)
}

fn selu(l: &Layer, x: ValueId) -> Result<ValueId> {
    l.mul(l.unary(Elu { alpha: l.params.float(0, 1.673_263_2)? }, x)?, l.params.float(1, 1.050_701)?)
}

fn prelu(l: &Layer) -> Result<ValueId> {
    let x = l.input(0)?;
    l.binary(Binary::PRelu, x, l.along(l.plain(&[l.params.positive(0)?])?, x, 1)?)
}

fn glu(l: &Layer) -> Result<ValueId> {
    let x = l.input(0)?;
    let axis = l.blob_axis(x, l.params.int(0, 0)?)?;
    let half = l.div(l.dim(x, axis)?, 2)?;
    l.mul(l.slice(x, axis, [0], half)?, l.unary(Sigmoid, l.slice(x, axis, half, l.mul(half, 2)?)?)?)
}

fn unary_op(l: &Layer, x: ValueId) -> Result<ValueId> {
    let function = match l.params.int(0, 0)? {
        0 => Abs,
        1 => Neg,
        2 => Floor,
        3 => Ceil,
        4 => return l.mul(x, x),
        5 => Sqrt,
        6 => return l.unary(Reciprocal, l.unary(Sqrt, x)?),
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
        17 => return l.div(l.unary(Log, x)?, LN_10),
        18 => Round,
        19 => return l.select(l.less(x, 0.0)?, l.unary(Ceil, x)?, l.unary(Floor, x)?),
        20 => Sign,
        // exp(x) - 1, in a form that keeps its digits near 0.
        21 => return l.mul(l.unary(Tanh, l.mul(x, 0.5)?)?, l.add(l.unary(Exp, x)?, 1.0)?),
        22 => Sinh,
        23 => Asinh,
        24 => Cosh,
        25 => Acosh,
        26 => Atanh,
        27 => return log_of_one_plus(l, x),
        kind => bail!(Unsupported, "operation {kind} is not supported"),
    };
    l.unary(function, x)
}

/// Near 0, where `1 + x` would lose the digits of `x`, it is the start of the series.
fn log_of_one_plus(l: &Layer, x: ValueId) -> Result<ValueId> {
    let series = l.mul(x, l.add(l.mul(x, l.sub(l.div(x, 3.0)?, 0.5)?)?, 1.0)?)?;
    l.select(l.less(l.unary(Abs, x)?, 0.01)?, series, l.unary(Log, l.add(x, 1.0)?)?)
}

fn binary_op(l: &Layer) -> Result<ValueId> {
    let kind = l.params.int(0, 0)?;
    let x = l.input(0)?;
    let scalar = l.params.float(2, 0.0)?;
    let (a, b) = match l.params.flag(1)? {
        true => (x, l.value(scalar)),
        false => (line_up(l, x, l.input(1)?)?, line_up(l, l.input(1)?, x)?),
    };
    let (a, b) = if matches!(kind, 7..=9 | 11 | 13 | 16 | 18) { (b, a) } else { (a, b) };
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
        14 => log_add_exp(l, a, b),
        15 | 16 => l.unary(Floor, l.div(a, b)?),
        // IEEE's remainder, about the nearest multiple.
        17 | 18 => l.sub(a, l.mul(l.unary(Round, l.div(a, b)?)?, b)?),
        _ => bail!(Unsupported, "operation {kind} is not supported"),
    }
}

/// Gives `x` the dims of `other`, if that has more. They line up at the outermost axis, unlike NumPy's, except that a
/// vector goes along the innermost if it is not as long as the outermost.
fn line_up(l: &Layer, x: ValueId, other: ValueId) -> Result<ValueId> {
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

/// Gives a blob of one dim `dims` of them. It runs along the first if `outermost` holds, and else along the last.
pub fn place_vector(l: &Layer, x: ValueId, dims: usize, outermost: ValueId) -> Result<ValueId> {
    let length = l.dim(x, 1)?;
    let outer = l.select(outermost, length, 1)?;
    let inner = l.select(outermost, 1, length)?;
    l.reshape_to(x, &[l.dim(x, 0)?, outer, l.value(vec![1; dims - 2]), inner])
}

pub fn log_add_exp(b: &Builder, x: ValueId, y: ValueId) -> Result<ValueId> {
    let larger = b.max(x, y)?;
    b.add(larger, b.unary(Softplus, b.sub(b.min(x, y)?, larger)?)?)
}

fn eltwise(l: &Layer) -> Result<ValueId> {
    let function = l.params.choice(0, 0, &[Binary::Mul, Binary::Add, Binary::Max])?;
    let inputs = l.all_inputs()?;
    let factors = l.params.floats(1)?;
    let factors = if function == Binary::Add { &factors[..] } else { &[] };
    ensure!(factors.is_empty() || factors.len() >= inputs.len(), InvalidModel, "it has fewer factors than inputs");
    let term = |index: usize| {
        // Only the count of elements matters to ncnn, and the first input gives the shape.
        let x = inputs[index];
        let first = inputs[0];
        let sizes = || l.shape_part(first, 1, l.rank(first)? as i64);
        let x = if l.rank(x)? == l.rank(first)? { x } else { l.reshape_to(x, &[l.dim(x, 0)?, sizes()?])? };
        l.scaled(x, factors.get(index).copied().unwrap_or(1.0))
    };
    (1..inputs.len()).try_fold(term(0)?, |result, index| l.binary(function, result, term(index)?))
}
