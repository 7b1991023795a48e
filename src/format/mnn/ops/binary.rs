//! Elementwise operators of two or more inputs. Comparisons give the integers 0 and 1.

use super::lowering::Lowering::{Image, One};
use super::lowering::OperatorTable;
use crate::collections::CollectSmall;
use crate::error::{Result, bail, ensure, error};
use crate::format::mnn::node::MnnNode;
use crate::graph::Binary::{self, *};
use crate::graph::{Unary, ValueId};
use crate::tensor::DType;

pub const OPERATORS: OperatorTable =
    &[("BinaryOp", One(binary)), ("Eltwise", One(eltwise)), ("Scale", Image(scale)), ("Select", One(select))];

enum BinaryFunction {
    Plain(Binary),
    Composed(fn(&MnnNode, ValueId, ValueId) -> Result<ValueId>),
}

fn function(code: i64) -> Option<BinaryFunction> {
    use BinaryFunction::*;
    Some(match code {
        0 => Plain(Add),
        1 => Plain(Sub),
        2 => Plain(Mul),
        3 | 7 => Plain(Div),
        4 | 9 => Plain(Max),
        5 | 8 => Plain(Min),
        6 => Composed(power),
        10 => Composed(|n, a, b| n.less(b, a)),
        11 => Composed(|n, a, b| n.less_or_equal(b, a)),
        12 => Plain(Less),
        13 => Composed(floor_divide),
        14 => Composed(|n, a, b| n.sub(a, b).and_then(|difference| n.mul(difference, difference))),
        15 => Plain(Equal),
        16 => Plain(LessOrEqual),
        // MNN's two remainders swap their sign conventions on integers.
        17 => Composed(|n, a, b| n.binary(if n.dtype(a).is_float() { Mod } else { Rem }, a, b)),
        19 => Composed(|n, a, b| n.binary(if n.dtype(a).is_float() { Rem } else { Mod }, a, b)),
        20 => Composed(|n, a, b| n.atan2(a, b)),
        21 => Composed(|n, a, b| n.or(n.as_bool(a)?, n.as_bool(b)?)),
        22 => Composed(|n, a, b| n.unary(Unary::Not, n.equal(a, b)?)),
        23 => Plain(And),
        24 => Plain(Or),
        25 => Plain(Xor),
        26 => Composed(|n, a, b| n.binary(Xor, n.as_bool(a)?, n.as_bool(b)?)),
        27 => Composed(|n, a, b| n.mul(a, power_of_two(n, b)?)),
        28 => Composed(|n, a, b| floor_divide(n, a, power_of_two(n, b)?)),
        29 => Composed(|n, a, b| n.mul(a, n.unary(Unary::Silu, b)?)),
        _ => return None,
    })
}

/// Describes the function of a `BinaryOp` for an error message, if it is not supported.
pub fn unsupported_binary(code: i64) -> Option<String> {
    function(code).is_none().then(|| format!("function {code}"))
}

fn binary(n: &MnnNode) -> Result<ValueId> {
    let a = n.input_with_layout(0)?;
    let b = n.input_with_layout(1)?;
    let code = n.params.int(0, 0)?;
    if n.rank(a.id).ok() < n.rank(b.id).ok() {
        n.set_layout(b.layout);
    }
    let function = function(code).ok_or_else(|| error!(Unsupported, "function {code} is not supported"))?;
    let activation = n.params.int(2, 0)?;
    let result = n.apply_before_nhwc([a.id, b.id], &|[a, b]| {
        let result = match function {
            BinaryFunction::Plain(function) => n.recompose(n.binary(function, a, b)?)?,
            BinaryFunction::Composed(compose) => compose(n, a, b)?,
        };
        match activation {
            0 => Ok(result),
            1 => n.unary(Unary::Relu, result),
            _ => bail!(Unsupported, "activation {activation} is not supported"),
        }
    })?;
    if n.dtype(result) == DType::Bool { n.cast(result, DType::I32) } else { Ok(result) }
}

fn power(n: &MnnNode, a: ValueId, b: ValueId) -> Result<ValueId> {
    let result = n.binary(Pow, n.cast(a, DType::F32)?, n.cast(b, DType::F32)?)?;
    if n.dtype(a).is_float() { Ok(result) } else { n.cast(n.unary(Unary::Round, result)?, n.dtype(a)) }
}

fn power_of_two(n: &MnnNode, exponent: ValueId) -> Result<ValueId> {
    let powers = n.literal((0..31).map(|bit| 1 << bit).collect_small::<Vec<_>>());
    let powers = n.cast(powers, n.dtype(exponent))?;
    n.gather(powers, 0, n.cast(exponent, DType::I32)?)
}

fn floor_divide(n: &MnnNode, a: ValueId, b: ValueId) -> Result<ValueId> {
    if n.dtype(a).is_float() {
        return n.unary(Unary::Floor, n.div(a, b)?);
    }
    let remainder = n.binary(Mod, a, b)?;
    n.div(n.sub(a, remainder)?, b)
}

fn eltwise(n: &MnnNode) -> Result<ValueId> {
    let function = n.params.choice(0, "function", &[Mul, Add, Max, Sub])?;
    let inputs = n.all_inputs()?;
    let factors = n.params.floats(1)?;
    ensure!(factors.is_empty() || factors.len() >= inputs.len(), InvalidModel, "it has fewer factors than inputs");
    let term = |index: usize| n.scaled(inputs[index], factors.get(index).copied().unwrap_or(1.0));
    let mut result = term(0)?;
    for index in 1..inputs.len() {
        result = n.apply_before_nhwc([result, term(index)?], &|[a, b]| n.binary(function, a, b))?;
    }
    Ok(result)
}

fn scale(n: &MnnNode, x: ValueId) -> Result<ValueId> {
    let external = n.params.longs(3)?;
    let factors = n.floats(1, &external, 0)?.ok_or_else(|| error!(InvalidModel, "it has no factors"))?;
    n.scale_channels(x, [factors, n.floats(2, &external, 1)?.unwrap_or_else(|| n.literal(0.0))])
}

fn select(n: &MnnNode) -> Result<ValueId> {
    let chosen = n.input_with_layout(1)?;
    n.set_layout(chosen.layout);
    n.select(n.as_bool(n.input(0)?)?, chosen.id, n.input(2)?)
}
