//! Functions of one element.

use super::Lowering::{Image, Map, One};
use super::Rows;
use crate::error::{Result, error};
use crate::format::mnn::node::Node;
use crate::format::mnn::weights;
use crate::graph::Unary::{self, *};
use crate::graph::{Binary, ValueId};
use crate::tensor::DType;

pub const OPERATORS: Rows = &[
    ("Cast", One(cast)),
    ("CastLike", One(|n| n.cast(n.before_widening(n.input(0)?), n.dtype(n.input(1)?)))),
    ("ELU", Map(|n, x| n.unary(Elu { alpha: n.params.float(0, 0.0)? }, x))),
    ("PReLU", Image(prelu)),
    ("ReLU", Map(relu)),
    ("ReLU6", Map(clip)),
    ("Selu", Map(|n, x| n.scaled(n.unary(Elu { alpha: n.params.float(1, 0.0)? }, x)?, n.params.float(0, 0.0)?))),
    ("Sigmoid", Map(|n, x| n.unary(Sigmoid, x))),
    ("TanH", Map(|n, x| n.unary(Tanh, x))),
    ("Threshold", Map(|n, x| n.cast(n.less(n.params.float(0, 0.0)?, x)?, DType::F32))),
    ("UnaryOp", Map(unary)),
];

enum Function {
    Plain(Unary),
    Composed(fn(&Node, ValueId) -> Result<ValueId>),
}

const INVERSE_ERF: i64 = 27;

fn function(code: i64) -> Option<Function> {
    use Function::*;
    Some(match code {
        0 => Plain(Abs),
        1 => Plain(Neg),
        2 => Plain(Floor),
        3 => Plain(Ceil),
        4 => Composed(|n, x| n.mul(x, x)),
        5 => Plain(Sqrt),
        6 => Composed(|n, x| n.unary(Reciprocal, n.unary(Sqrt, x)?)),
        7 => Plain(Exp),
        8 => Plain(Log),
        9 => Plain(Sin),
        10 => Plain(Cos),
        11 => Plain(Tan),
        12 => Plain(Asin),
        13 => Plain(Acos),
        14 => Plain(Atan),
        15 => Plain(Reciprocal),
        16 => Composed(|n, x| n.unary(Log, n.add(x, 1.0)?)),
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
        28 => Composed(|n, x| n.sub(n.unary(Exp, x)?, 1.0)),
        29 => Plain(Sigmoid),
        30 => Plain(Tanh),
        31 => Plain(HardSwish { alpha: 1.0 / 6.0, beta: 0.5 }),
        // The converter also writes this for ONNX's exact GELU, to save MNN time.
        32 => Composed(|n, x| n.unary(if n.scope.net.is_from_onnx { Gelu } else { GeluTanh }, x)),
        33 => Plain(Gelu),
        34 => Plain(Silu),
        _ => return None,
    })
}

/// What to call the function of a `UnaryOp`, if it is not supported.
pub fn lacking_unary(code: i64) -> Option<String> {
    function(code).is_none().then(|| if code == INVERSE_ERF { "ERFINV".into() } else { format!("function {code}") })
}

fn unary(n: &Node, x: ValueId) -> Result<ValueId> {
    let code = n.params.int(0, 0)?;
    match function(code).ok_or_else(|| error!(Unsupported, "function {code} is not supported"))? {
        Function::Plain(Floor | Ceil) if !n.dtype(x).is_float() => Ok(x),
        Function::Plain(function) => n.unary(function, x),
        Function::Composed(compose) => compose(n, x),
    }
}

/// Ties go away from zero.
fn round(n: &Node, x: ValueId) -> Result<ValueId> {
    let even = n.unary(Round, x)?;
    let is_tie = n.equal(n.unary(Abs, n.sub(x, even)?)?, 0.5)?;
    n.select(is_tie, n.add(x, n.mul(n.unary(Sign, x)?, 0.5)?)?, even)
}

fn relu(n: &Node, x: ValueId) -> Result<ValueId> {
    let alpha = n.params.float(0, 0.0)?;
    n.unary(if alpha == 0.0 { Relu } else { LeakyRelu { alpha } }, x)
}

fn clip(n: &Node, x: ValueId) -> Result<ValueId> {
    let min = n.params.float(0, 0.0)?;
    let max = n.params.float(1, 6.0)?;
    if !n.dtype(x).is_float() {
        return n.min(n.max(x, n.like(x, min.max(-2e9))?)?, n.like(x, max.min(2e9))?);
    }
    n.unary(Clip { min, max }, x)
}

fn prelu(n: &Node, x: ValueId) -> Result<ValueId> {
    let slopes = n.floats(1, &[], 0)?.ok_or_else(|| error!(InvalidModel, "it has no slopes"))?;
    let slopes = if n.size(slopes, 0) == Some(1) { n.scalar(slopes)? } else { n.along(slopes, x, 1)? };
    n.binary(Binary::PRelu, x, slopes)
}

fn cast(n: &Node) -> Result<ValueId> {
    let x = n.input(0)?;
    let code = n.params.int(1, 0)?;
    n.cast(if code == weights::BOOL { n.truth(x)? } else { n.before_widening(x) }, weights::dtype(code)?)
}
