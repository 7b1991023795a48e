//! Reductions, norms, argmax and cumulative sums.

use super::lowering::Lowering::One;
use super::lowering::OperatorTable;
use crate::collections::CollectSmall;
use crate::error::Result;
use crate::format::paddle::node::PaddleNode;
use crate::graph::{Binary, Op, Reduction, Unary, ValueId};
use crate::tensor::DType;

const OPERANDS: &str = "X AxisTensor|AxisTensorList|dim|axis";

pub const OPERATORS: OperatorTable = &[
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

fn keeps_axes(n: &PaddleNode) -> Result<bool> {
    n.flag("keepdim|keepdims|keep_dim", false)
}

/// The axes to reduce. An empty list means every axis.
fn axes(n: &PaddleNode, x: ValueId) -> Result<Vec<i64>> {
    let named = n.required_ints(1)?;
    let rank = n.rank(x)?;
    Ok(if n.flag("reduce_all", false)? || named.is_empty() || rank == 0 { (0..rank as i64).collect() } else { named })
}

fn reduce(n: &PaddleNode, kind: Reduction, x: ValueId) -> Result<ValueId> {
    // The caller has already cast the operand.
    n.ignore_attributes("in_dtype|out_dtype");
    n.reduce(kind, x, axes(n, x)?, keeps_axes(n)?)
}

/// Unless the node names a type, a sum of booleans or of `I32` is an `I64`.
fn plain(n: &PaddleNode, kind: Reduction) -> Result<ValueId> {
    let x = n.input(0)?;
    let widens = kind == Reduction::Sum && matches!(n.dtype(x), DType::Bool | DType::I32);
    let usual = if widens { DType::I64 } else { n.dtype(x) };
    reduce(n, kind, n.cast(x, n.element_type("dtype|out_dtype")?.unwrap_or(usual))?)
}

fn frobenius_norm(n: &PaddleNode) -> Result<ValueId> {
    let x = n.input(0)?;
    n.sqrt(reduce(n, Reduction::Sum, n.mul(x, x)?)?)
}

/// Subtracts the maximum first, so that `exp` cannot overflow.
fn log_sum_exp(n: &PaddleNode) -> Result<ValueId> {
    let x = n.input(0)?;
    let peak = n.reduce(Reduction::Max, x, axes(n, x)?, true)?;
    let peak = n.unary(Unary::Clip { min: f32::MIN, max: f32::MAX }, peak)?;
    let sum = reduce(n, Reduction::Sum, n.exp(n.sub(x, peak)?)?)?;
    n.add(n.log(sum)?, reduce(n, Reduction::Max, peak)?)
}

fn p_norm(n: &PaddleNode) -> Result<ValueId> {
    // `epsilon` guards only the gradient.
    n.ignore_attributes("epsilon");
    let x = n.input(0)?;
    let axis = n.int_or("axis", -1)?;
    let axes = if n.flag("asvector", false)? { (0..n.rank(x)? as i64).collect_small() } else { vec![axis] };
    let over = |kind, x| n.reduce(kind, x, axes.clone(), keeps_axes(n)?);
    let sizes = n.abs(x)?;
    let power = |x, by: f32| n.binary(Binary::Pow, x, by);
    match n.float_or("porder", 2.0)? {
        0.0 => over(Reduction::Sum, n.unary(Unary::Sign, sizes)?),
        1.0 => over(Reduction::Sum, sizes),
        2.0 => n.sqrt(over(Reduction::Sum, n.mul(x, x)?)?),
        f32::INFINITY => over(Reduction::Max, sizes),
        f32::NEG_INFINITY => over(Reduction::Min, sizes),
        order => power(over(Reduction::Sum, power(sizes, order)?)?, order.recip()),
    }
}

/// The operand and the axis to work along. With `flatten`, the operand is flattened first.
fn operand_and_axis(n: &PaddleNode) -> Result<(ValueId, i64)> {
    let x = n.input(0)?;
    let axis = n.required_int(1, -1)?;
    if n.flag("flatten", false)? { Ok((n.reshape(x, [-1])?, 0)) } else { Ok((x, axis)) }
}

fn arg_extreme(n: &PaddleNode, largest: bool) -> Result<ValueId> {
    let (x, axis) = operand_and_axis(n)?;
    let indices = n.apply(Op::ArgExtreme { axis: axis as isize, largest, last: false }, &[x])?;
    let indices =
        if keeps_axes(n)? { n.with_rank(indices, n.rank(n.input(0)?)?)? } else { n.squeeze(indices, [axis])? };
    n.cast(indices, n.element_type("dtype")?.unwrap_or(DType::I64))
}

fn cumulative_sum(n: &PaddleNode) -> Result<ValueId> {
    let (x, axis) = operand_and_axis(n)?;
    let op = Op::CumSum { exclusive: n.flag("exclusive", false)?, reverse: n.flag("reverse", false)? };
    n.apply(op, &[x, n.literal(axis)])
}
