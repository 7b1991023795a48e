//! Functions of several elements. Comparisons give the integers 0 and 1.

use super::Lowering::{Image, One};
use super::Rows;
use crate::error::{Result, bail, ensure, error};
use crate::format::mnn::node::Node;
use crate::graph::Binary::{self, *};
use crate::graph::{Unary, ValueId};
use crate::tensor::DType;

pub const OPERATORS: Rows =
    &[("BinaryOp", One(binary)), ("Eltwise", One(eltwise)), ("Scale", Image(scale)), ("Select", One(select))];

enum Function {
    Plain(Binary),
    Composed(fn(&Node, ValueId, ValueId) -> Result<ValueId>),
}

fn function(code: i64) -> Option<Function> {
    use Function::*;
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
        // Each of the two remainders takes the other's sign on integers.
        17 => Composed(|n, a, b| n.binary(if n.dtype(a).is_float() { Mod } else { Rem }, a, b)),
        19 => Composed(|n, a, b| n.binary(if n.dtype(a).is_float() { Rem } else { Mod }, a, b)),
        20 => Composed(|n, a, b| n.atan2(a, b)),
        21 => Composed(|n, a, b| n.or(n.truth(a)?, n.truth(b)?)),
        22 => Composed(|n, a, b| n.unary(Unary::Not, n.equal(a, b)?)),
        23 => Plain(And),
        24 => Plain(Or),
        25 => Plain(Xor),
        26 => Composed(|n, a, b| n.binary(Xor, n.truth(a)?, n.truth(b)?)),
        27 => Composed(|n, a, b| n.mul(a, power_of_two(n, b)?)),
        28 => Composed(|n, a, b| floor_divide(n, a, power_of_two(n, b)?)),
        29 => Composed(|n, a, b| n.mul(a, n.unary(Unary::Silu, b)?)),
        _ => return None,
    })
}

/// What to call the function of a `BinaryOp`, if it is not supported.
pub fn lacking_binary(code: i64) -> Option<String> {
    function(code).is_none().then(|| format!("function {code}"))
}

fn binary(n: &Node) -> Result<ValueId> {
    let a = n.placed(0)?;
    let b = n.placed(1)?;
    let code = n.params.int(0, 0)?;
    if n.rank(a.id).ok() < n.rank(b.id).ok() {
        n.set_layout(b.layout);
    }
    let function = function(code).ok_or_else(|| error!(Unsupported, "function {code} is not supported"))?;
    let activation = n.params.int(2, 0)?;
    let result = n.beneath_layouts([a.id, b.id], |[a, b]| {
        let result = match function {
            Function::Plain(function) => n.respelt(n.binary(function, a, b)?)?,
            Function::Composed(compose) => compose(n, a, b)?,
        };
        match activation {
            0 => Ok(result),
            1 => n.unary(Unary::Relu, result),
            _ => bail!(Unsupported, "activation {activation} is not supported"),
        }
    })?;
    if n.dtype(result) == DType::Bool { n.cast(result, DType::I32) } else { Ok(result) }
}

fn power(n: &Node, a: ValueId, b: ValueId) -> Result<ValueId> {
    let result = n.binary(Pow, n.cast(a, DType::F32)?, n.cast(b, DType::F32)?)?;
    if n.dtype(a).is_float() { Ok(result) } else { n.cast(n.unary(Unary::Round, result)?, n.dtype(a)) }
}

fn power_of_two(n: &Node, exponent: ValueId) -> Result<ValueId> {
    let powers = n.cast(n.value(Vec::from_iter((0..31).map(|bit| 1 << bit))), n.dtype(exponent))?;
    n.gather(powers, 0, n.cast(exponent, DType::I32)?)
}

fn floor_divide(n: &Node, a: ValueId, b: ValueId) -> Result<ValueId> {
    if n.dtype(a).is_float() { n.unary(Unary::Floor, n.div(a, b)?) } else { n.div(n.sub(a, n.binary(Mod, a, b)?)?, b) }
}

fn eltwise(n: &Node) -> Result<ValueId> {
    let function = n.params.choice(0, "function", &[Mul, Add, Max, Sub])?;
    let inputs = n.all_inputs()?;
    let factors = n.params.floats(1)?;
    ensure!(factors.is_empty() || factors.len() >= inputs.len(), InvalidModel, "it has fewer factors than inputs");
    let term = |index: usize| n.scaled(inputs[index], factors.get(index).copied().unwrap_or(1.0));
    (1..inputs.len())
        .try_fold(term(0)?, |sum, index| n.beneath_layouts([sum, term(index)?], |[a, b]| n.binary(function, a, b)))
}

fn scale(n: &Node, x: ValueId) -> Result<ValueId> {
    let external = n.params.longs(3)?;
    let factors = n.floats(1, &external, 0)?.ok_or_else(|| error!(InvalidModel, "it has no factors"))?;
    n.scale_channels(x, [factors, n.floats(2, &external, 1)?.unwrap_or_else(|| n.value(0.0))])
}

fn select(n: &Node) -> Result<ValueId> {
    let chosen = n.placed(1)?;
    n.set_layout(chosen.layout);
    n.select(n.truth(n.input(0)?)?, chosen.id, n.input(2)?)
}
