//! Elementwise operators of one input: activations, maths functions and casts.

use super::lowering::Lowering::{Image, Map, One};
use super::lowering::OperatorTable;
use crate::error::{Result, error};
use crate::format::mnn::node::MnnNode;
use crate::format::mnn::weights;
use crate::graph::Unary::{self, *};
use crate::graph::{Binary, ValueId};
use crate::tensor::DType;

pub const OPERATORS: OperatorTable = &[
    ("Cast", One(cast)),
    ("CastLike", One(|n| n.cast(n.source_of_bool_cast(n.input(0)?), n.dtype(n.input(1)?)))),
    ("ELU", Map(|n, x| n.unary(Elu { alpha: n.params.float(0, 0.0)? }, x))),
    ("PReLU", Image(prelu)),
    ("ReLU", Map(relu)),
    ("ReLU6", Map(clip)),
    ("Selu", Map(selu)),
    ("Sigmoid", Map(|n, x| n.unary(Sigmoid, x))),
    ("TanH", Map(|n, x| n.unary(Tanh, x))),
    ("Threshold", Map(|n, x| n.cast(n.less(n.params.float(0, 0.0)?, x)?, DType::F32))),
    ("UnaryOp", Map(unary)),
];

enum UnaryFunction {
    Plain(Unary),
    Composed(fn(&MnnNode, ValueId) -> Result<ValueId>),
}

const INVERSE_ERF: i64 = 27;

fn function(code: i64) -> Option<UnaryFunction> {
    use UnaryFunction::*;
    Some(match code {
        0 => Plain(Abs),
        1 => Plain(Neg),
        2 => Plain(Floor),
        3 => Plain(Ceil),
        4 => Composed(|n, x| n.mul(x, x)),
        5 => Plain(Sqrt),
        6 => Composed(|n, x| n.unary(Reciprocal, n.sqrt(x)?)),
        7 => Plain(Exp),
        8 => Plain(Log),
        9 => Plain(Sin),
        10 => Plain(Cos),
        11 => Plain(Tan),
        12 => Plain(Asin),
        13 => Plain(Acos),
        14 => Plain(Atan),
        15 => Plain(Reciprocal),
        16 => Composed(|n, x| n.log(n.add(x, 1.0)?)),
        17 => Plain(Softplus),
        18 => Plain(Acosh),
        19 => Plain(Sinh),
        20 => Plain(Asinh),
        21 => Plain(Atanh),
        22 => Plain(Sign),
        23 => Composed(round),
        24 => Plain(Cosh),
        25 => Plain(Erf),
        26 => Composed(|n, x| n.sub(1.0, n.unary(Erf, x)?)),
        28 => Composed(|n, x| n.sub(n.exp(x)?, 1.0)),
        29 => Plain(Sigmoid),
        30 => Plain(Tanh),
        31 => Plain(HardSwish { alpha: 1.0 / 6.0, beta: 0.5 }),
        // The converter also writes this approximation for ONNX's exact GELU, because it is faster in MNN.
        32 => Composed(|n, x| n.unary(if n.scope.net.is_from_onnx { Gelu } else { GeluTanh }, x)),
        33 => Plain(Gelu),
        34 => Plain(Silu),
        _ => return None,
    })
}

/// Describes the function of a `UnaryOp` for an error message, if it is not supported.
pub fn unsupported_unary(code: i64) -> Option<String> {
    function(code).is_none().then(|| if code == INVERSE_ERF { "ERFINV".into() } else { format!("function {code}") })
}

fn unary(n: &MnnNode, x: ValueId) -> Result<ValueId> {
    let code = n.params.int(0, 0)?;
    match function(code).ok_or_else(|| error!(Unsupported, "function {code} is not supported"))? {
        UnaryFunction::Plain(Floor | Ceil) if !n.dtype(x).is_float() => Ok(x),
        UnaryFunction::Plain(function) => n.unary(function, x),
        UnaryFunction::Composed(compose) => compose(n, x),
    }
}

/// Rounds ties away from zero.
fn round(n: &MnnNode, x: ValueId) -> Result<ValueId> {
    let even = n.unary(Round, x)?;
    let is_tie = n.equal(n.abs(n.sub(x, even)?)?, 0.5)?;
    n.select(is_tie, n.add(x, n.mul(n.unary(Sign, x)?, 0.5)?)?, even)
}

fn selu(n: &MnnNode, x: ValueId) -> Result<ValueId> {
    let elu = n.unary(Elu { alpha: n.params.float(1, 0.0)? }, x)?;
    n.scaled(elu, n.params.float(0, 0.0)?)
}

fn relu(n: &MnnNode, x: ValueId) -> Result<ValueId> {
    let alpha = n.params.float(0, 0.0)?;
    n.unary(if alpha == 0.0 { Relu } else { LeakyRelu { alpha } }, x)
}

fn clip(n: &MnnNode, x: ValueId) -> Result<ValueId> {
    let min = n.params.float(0, 0.0)?;
    let max = n.params.float(1, 6.0)?;
    if !n.dtype(x).is_float() {
        let raised = n.max(x, n.scalar_like(x, min.max(-2e9))?)?;
        return n.min(raised, n.scalar_like(x, max.min(2e9))?);
    }
    n.unary(Clip { min, max }, x)
}

fn prelu(n: &MnnNode, x: ValueId) -> Result<ValueId> {
    let slopes = n.floats(1, &[], 0)?.ok_or_else(|| error!(InvalidModel, "it has no slopes"))?;
    let slopes = if n.known_size(slopes, 0) == Some(1) { n.as_scalar(slopes)? } else { n.align_to_axis(slopes, x, 1)? };
    n.binary(Binary::PRelu, x, slopes)
}

fn cast(n: &MnnNode) -> Result<ValueId> {
    let x = n.input(0)?;
    let code = n.params.int(1, 0)?;
    n.cast(if code == weights::BOOL { n.as_bool(x)? } else { n.source_of_bool_cast(x) }, weights::dtype(code)?)
}
