//! Operators that combine the elements along some axes.

use super::Lowering::One;
use super::Table;
use crate::error::Result;
use crate::format::onnx::node::Node;
use crate::graph::{Op, Reduction, Unary, ValueId};
use crate::tensor::DType;

pub const OPERATORS: Table = &[
    ("ArgMax", One(|n| arg_extreme(n, true))),
    ("ArgMin", One(|n| arg_extreme(n, false))),
    ("CumSum", One(cum_sum)),
    ("ReduceL1", One(|n| reduce(n, Reduction::Sum, n.unary(Unary::Abs, n.input(0)?)?))),
    ("ReduceL2", One(|n| as_float(n, |x| n.unary(Unary::Sqrt, reduce(n, Reduction::Sum, n.mul(x, x)?)?)))),
    ("ReduceLogSum", One(|n| as_float(n, |x| n.unary(Unary::Log, reduce(n, Reduction::Sum, x)?)))),
    ("ReduceLogSumExp", One(|n| as_float(n, |x| log_sum_exp(n, x)))),
    ("ReduceMax", One(|n| extreme(n, Reduction::Max))),
    ("ReduceMean", One(|n| reduce(n, Reduction::Mean, n.input(0)?))),
    ("ReduceMin", One(|n| extreme(n, Reduction::Min))),
    ("ReduceProd", One(|n| reduce(n, Reduction::Product, n.input(0)?))),
    ("ReduceSum", One(|n| reduce_over(n, Reduction::Sum, n.input(0)?, axes(n, 13)?, keeps_axes(n)?))),
    ("ReduceSumSquare", One(|n| reduce(n, Reduction::Sum, n.mul(n.input(0)?, n.input(0)?)?))),
];

fn keeps_axes(n: &Node) -> Result<bool> {
    n.flag("keepdims", true)
}

/// The axes as [`Op::Reduce`] takes them. They became an input at opset `moved`.
fn axes(n: &Node, moved: i64) -> Result<Option<ValueId>> {
    let empty_means_none = n.flag("noop_with_empty_axes", false)?;
    let Some(axes) = n.list("axes", 1, moved)? else { return Ok(empty_means_none.then(|| n.value([]))) };
    let axes = n.vector(axes)?;
    match n.size(axes, 0) {
        _ if empty_means_none => Ok(Some(axes)),
        Some(count) => Ok((count > 0).then_some(axes)),
        // Whether the list is empty shows only in a run: then it is topped up with every axis.
        None => {
            let rank = n.dim(n.shape(n.input(0)?)?, 0)?;
            let rest = n.iota(n.select(n.equal(n.dim(axes, 0)?, 0)?, rank, 0)?)?;
            n.concat(0, &[axes, rest]).map(Some)
        }
    }
}

fn reduce_over(n: &Node, kind: Reduction, x: ValueId, axes: Option<ValueId>, keep_axes: bool) -> Result<ValueId> {
    Ok(n.node(Op::Reduce { kind, keep_axes }, &[Some(x), axes])?[0])
}

fn reduce(n: &Node, kind: Reduction, x: ValueId) -> Result<ValueId> {
    reduce_over(n, kind, x, axes(n, 18)?, keeps_axes(n)?)
}

fn extreme(n: &Node, kind: Reduction) -> Result<ValueId> {
    let x = n.input(0)?;
    match n.dtype(x) {
        DType::Bool => n.cast(reduce(n, kind, n.cast(x, DType::U8)?)?, DType::Bool),
        _ => reduce(n, kind, x),
    }
}

/// Applies a function of floats to an input that may hold integers.
fn as_float(n: &Node, function: impl Fn(ValueId) -> Result<ValueId>) -> Result<ValueId> {
    let x = n.input(0)?;
    n.cast(function(n.float_of(x)?)?, n.dtype(x))
}

/// Takes out the largest element first, so that nothing overflows.
fn log_sum_exp(n: &Node, x: ValueId) -> Result<ValueId> {
    let axes = axes(n, 18)?;
    let largest = reduce_over(n, Reduction::Max, x, axes, true)?;
    let shift = n.select(n.less(n.unary(Unary::Abs, largest)?, f32::INFINITY)?, largest, 0.0)?;
    let sum = reduce(n, Reduction::Sum, n.unary(Unary::Exp, n.sub(x, shift)?)?)?;
    n.add(n.unary(Unary::Log, sum)?, reduce(n, Reduction::Max, shift)?)
}

fn arg_extreme(n: &Node, largest: bool) -> Result<ValueId> {
    let axis = n.int_or("axis", 0)?;
    let last = n.flag("select_last_index", false)?;
    let indices = n.apply(Op::ArgExtreme { axis: axis as isize, largest, last }, &[n.input(0)?])?;
    if keeps_axes(n)? { Ok(indices) } else { n.squeeze(indices, [axis]) }
}

fn cum_sum(n: &Node) -> Result<ValueId> {
    let op = Op::CumSum { exclusive: n.flag("exclusive", false)?, reverse: n.flag("reverse", false)? };
    n.apply(op, &[n.input(0)?, n.scalar(n.input(1)?)?])
}
