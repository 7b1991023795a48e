//! Operators that combine the elements along some axes.

use super::Lowering::One;
use super::Table;
use crate::error::Result;
use crate::format::paddle::node::Node;
use crate::graph::{Binary, Op, Reduction, Unary, ValueId};
use crate::tensor::DType;

const OPERANDS: &str = "X AxisTensor|AxisTensorList|dim|axis";

pub const OPERATORS: Table = &[
    ("all/reduce_all", OPERANDS, One(|n| reduce(n, Reduction::Min, n.cast(n.input(0)?, DType::Bool)?))),
    ("any/reduce_any", OPERANDS, One(|n| reduce(n, Reduction::Max, n.cast(n.input(0)?, DType::Bool)?))),
    ("argmax/arg_max", "X axis", One(|n| arg_extreme(n, true))),
    ("argmin/arg_min", "X axis", One(|n| arg_extreme(n, false))),
    ("cumsum", "X axis", One(cumulative_sum)),
    ("frobenius_norm", OPERANDS, One(frobenius_norm)),
    ("logsumexp", OPERANDS, One(log_sum_exp)),
    ("max|amax/reduce_max|reduce_amax", OPERANDS, One(|n| plain(n, Reduction::Max))),
    ("mean|mean_all/reduce_mean|mean", OPERANDS, One(|n| plain(n, Reduction::Mean))),
    ("min|amin/reduce_min|reduce_amin", OPERANDS, One(|n| plain(n, Reduction::Min))),
    ("p_norm", "X", One(p_norm)),
    ("prod/reduce_prod", OPERANDS, One(|n| plain(n, Reduction::Product))),
    ("sum/reduce_sum", OPERANDS, One(|n| plain(n, Reduction::Sum))),
];

fn keeps_axes(n: &Node) -> Result<bool> {
    n.flag("keepdim|keepdims|keep_dim", false)
}

/// No axis means every axis.
fn axes(n: &Node, x: ValueId) -> Result<Vec<i64>> {
    let named = n.fixed_list(1)?;
    let rank = n.rank(x)?;
    Ok(if n.flag("reduce_all", false)? || named.is_empty() || rank == 0 { (0..rank as i64).collect() } else { named })
}

fn reduce(n: &Node, kind: Reduction, x: ValueId) -> Result<ValueId> {
    // The operand has these by now.
    n.accept("in_dtype|out_dtype");
    n.reduce(kind, x, axes(n, x)?, keeps_axes(n)?)
}

/// Unless a type is named, a sum of flags or of 32-bit integers has 64 bits.
fn plain(n: &Node, kind: Reduction) -> Result<ValueId> {
    let x = n.input(0)?;
    let widens = kind == Reduction::Sum && matches!(n.dtype(x), DType::Bool | DType::I32);
    let usual = if widens { DType::I64 } else { n.dtype(x) };
    reduce(n, kind, n.cast(x, n.element_type("dtype|out_dtype")?.unwrap_or(usual))?)
}

fn frobenius_norm(n: &Node) -> Result<ValueId> {
    n.unary(Unary::Sqrt, reduce(n, Reduction::Sum, n.mul(n.input(0)?, n.input(0)?)?)?)
}

/// Takes out the largest element first, so that nothing overflows.
fn log_sum_exp(n: &Node) -> Result<ValueId> {
    let x = n.input(0)?;
    let peak =
        n.unary(Unary::Clip { min: f32::MIN, max: f32::MAX }, n.reduce(Reduction::Max, x, axes(n, x)?, true)?)?;
    let sum = reduce(n, Reduction::Sum, n.unary(Unary::Exp, n.sub(x, peak)?)?)?;
    n.add(n.unary(Unary::Log, sum)?, reduce(n, Reduction::Max, peak)?)
}

fn p_norm(n: &Node) -> Result<ValueId> {
    // It guards only the gradient.
    n.accept("epsilon");
    let x = n.input(0)?;
    let axis = n.int_or("axis", -1)?;
    let axes = if n.flag("asvector", false)? { (0..n.rank(x)? as i64).collect() } else { vec![axis] };
    let over = |kind, x| n.reduce(kind, x, axes.clone(), keeps_axes(n)?);
    let sizes = n.unary(Unary::Abs, x)?;
    let power = |x, by: f32| n.binary(Binary::Pow, x, by);
    match n.float_or("porder", 2.0)? {
        0.0 => over(Reduction::Sum, n.unary(Unary::Sign, sizes)?),
        1.0 => over(Reduction::Sum, sizes),
        2.0 => n.unary(Unary::Sqrt, over(Reduction::Sum, n.mul(x, x)?)?),
        f32::INFINITY => over(Reduction::Max, sizes),
        f32::NEG_INFINITY => over(Reduction::Min, sizes),
        order => power(over(Reduction::Sum, power(sizes, order)?)?, order.recip()),
    }
}

/// The operand and its axis. With `flatten`, all its elements are one row.
fn row(n: &Node) -> Result<(ValueId, i64)> {
    let x = n.input(0)?;
    let axis = n.fixed_or(1, -1)?;
    if n.flag("flatten", false)? { Ok((n.reshape(x, [-1])?, 0)) } else { Ok((x, axis)) }
}

fn arg_extreme(n: &Node, largest: bool) -> Result<ValueId> {
    let (x, axis) = row(n)?;
    let indices = n.apply(Op::ArgExtreme { axis: axis as isize, largest, last: false }, &[x])?;
    let indices =
        if keeps_axes(n)? { n.with_rank(indices, n.rank(n.input(0)?)?)? } else { n.squeeze(indices, [axis])? };
    n.cast(indices, n.element_type("dtype")?.unwrap_or(DType::I64))
}

fn cumulative_sum(n: &Node) -> Result<ValueId> {
    let (x, axis) = row(n)?;
    let op = Op::CumSum { exclusive: n.flag("exclusive", false)?, reverse: n.flag("reverse", false)? };
    n.apply(op, &[x, n.value(axis)])
}
