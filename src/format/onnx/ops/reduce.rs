//! Reductions, argmax and cumulative sums.

use super::lowering::Lowering::One;
use super::lowering::OperatorTable;
use crate::error::Result;
use crate::format::onnx::node::OnnxNode;
use crate::graph::{Op, Reduction, ValueId};
use crate::tensor::DType;

pub const OPERATORS: OperatorTable = &[
    ("ArgMax", One(|n| arg_extreme(n, true))),
    ("ArgMin", One(|n| arg_extreme(n, false))),
    ("CumSum", One(cum_sum)),
    ("ReduceL1", One(|n| reduce(n, Reduction::Sum, n.abs(n.input(0)?)?))),
    ("ReduceL2", One(|n| as_float(n, |n, x| n.sqrt(reduce(n, Reduction::Sum, n.mul(x, x)?)?)))),
    ("ReduceLogSum", One(|n| as_float(n, |n, x| n.log(reduce(n, Reduction::Sum, x)?)))),
    ("ReduceLogSumExp", One(|n| as_float(n, log_sum_exp))),
    ("ReduceMax", One(|n| extreme(n, Reduction::Max))),
    ("ReduceMean", One(|n| reduce(n, Reduction::Mean, n.input(0)?))),
    ("ReduceMin", One(|n| extreme(n, Reduction::Min))),
    ("ReduceProd", One(|n| reduce(n, Reduction::Product, n.input(0)?))),
    ("ReduceSum", One(|n| reduce_over(n, Reduction::Sum, n.input(0)?, axes(n, 13)?, keeps_axes(n)?))),
    ("ReduceSumSquare", One(|n| reduce(n, Reduction::Sum, n.mul(n.input(0)?, n.input(0)?)?))),
];

fn keeps_axes(n: &OnnxNode) -> Result<bool> {
    n.flag("keepdims", true)
}

/// The axes as [`Op::Reduce`] takes them. They are an attribute before opset `input_since`, and an input from then on.
fn axes(n: &OnnxNode, input_since: i64) -> Result<Option<ValueId>> {
    let empty_means_none = n.flag("noop_with_empty_axes", false)?;
    let Some(axes) = n.attribute_or_input("axes", 1, input_since)? else {
        return Ok(empty_means_none.then(|| n.literal([])));
    };
    let axes = n.as_vector(axes)?;
    match n.known_size(axes, 0) {
        _ if empty_means_none => Ok(Some(axes)),
        Some(count) => Ok((count > 0).then_some(axes)),
        // The list's length is known only at run time. If the list is empty then, every axis is appended to it.
        None => {
            let rank = n.dim(n.shape(n.input(0)?)?, 0)?;
            let is_empty = n.equal(n.dim(axes, 0)?, 0)?;
            let rest = n.iota(n.select(is_empty, rank, 0)?)?;
            n.concat(0, &[axes, rest]).map(Some)
        }
    }
}

fn reduce_over(n: &OnnxNode, kind: Reduction, x: ValueId, axes: Option<ValueId>, keep_axes: bool) -> Result<ValueId> {
    n.apply_optional(Op::Reduce { kind, keep_axes }, &[Some(x), axes])
}

fn reduce(n: &OnnxNode, kind: Reduction, x: ValueId) -> Result<ValueId> {
    reduce_over(n, kind, x, axes(n, 18)?, keeps_axes(n)?)
}

fn extreme(n: &OnnxNode, kind: Reduction) -> Result<ValueId> {
    let x = n.input(0)?;
    match n.dtype(x) {
        DType::Bool => n.cast(reduce(n, kind, n.cast(x, DType::U8)?)?, DType::Bool),
        _ => reduce(n, kind, x),
    }
}

/// Applies a function of floats to an input that may hold integers.
fn as_float(n: &OnnxNode, function: fn(&OnnxNode, ValueId) -> Result<ValueId>) -> Result<ValueId> {
    let x = n.input(0)?;
    n.cast(function(n, n.as_float(x)?)?, n.dtype(x))
}

/// Subtracts the maximum first, so that `exp` cannot overflow.
fn log_sum_exp(n: &OnnxNode, x: ValueId) -> Result<ValueId> {
    let axes = axes(n, 18)?;
    let largest = reduce_over(n, Reduction::Max, x, axes, true)?;
    let shift = n.select(n.less(n.abs(largest)?, f32::INFINITY)?, largest, 0.0)?;
    let sum = reduce(n, Reduction::Sum, n.exp(n.sub(x, shift)?)?)?;
    n.add(n.log(sum)?, reduce(n, Reduction::Max, shift)?)
}

fn arg_extreme(n: &OnnxNode, largest: bool) -> Result<ValueId> {
    let axis = n.int_or("axis", 0)?;
    let last = n.flag("select_last_index", false)?;
    let indices = n.apply(Op::ArgExtreme { axis: axis as isize, largest, last }, &[n.input(0)?])?;
    if keeps_axes(n)? { Ok(indices) } else { n.squeeze(indices, [axis]) }
}

fn cum_sum(n: &OnnxNode) -> Result<ValueId> {
    let op = Op::CumSum { exclusive: n.flag("exclusive", false)?, reverse: n.flag("reverse", false)? };
    n.apply(op, &[n.input(0)?, n.as_scalar(n.input(1)?)?])
}
