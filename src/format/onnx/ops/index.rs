//! Indexing: gather, scatter, top-k, one-hot and non-maximum suppression.

use super::lowering::Lowering::{Many, One};
use super::lowering::{OperatorTable, all_outputs};
use crate::error::{Result, ensure, error};
use crate::format::onnx::node::{OnnxNode, required};
use crate::graph::{Binary, Op, ValueId, resolve_axis};
use crate::tensor::DType;

pub const OPERATORS: OperatorTable = &[
    ("Compress", One(compress)),
    ("Gather", One(|n| n.apply(Op::Gather { axis: axis(n)? }, &n.inputs::<2>()?))),
    ("GatherElements", One(|n| n.apply(Op::GatherElements { axis: axis(n)? }, &n.inputs::<2>()?))),
    ("GatherND", One(gather_nd)),
    ("NonMaxSuppression", One(non_max_suppression)),
    ("NonZero", One(|n| n.apply(Op::NonZero, &[n.input(0)?]))),
    ("OneHot", One(one_hot)),
    ("ReverseSequence", One(reverse_sequence)),
    ("Scatter", One(scatter_elements)),
    ("ScatterElements", One(scatter_elements)),
    ("ScatterND", One(|n| n.apply(Op::ScatterNd { combine: combine(n)? }, &n.inputs::<3>()?))),
    ("TensorScatter", One(tensor_scatter)),
    ("TopK", Many(top_k)),
    ("Trilu", One(trilu)),
];

fn axis(n: &OnnxNode) -> Result<isize> {
    Ok(n.int_or("axis", 0)? as isize)
}

fn combine(n: &OnnxNode) -> Result<Option<Binary>> {
    use Binary::*;
    let choices = [("none", None), ("add", Some(Add)), ("mul", Some(Mul)), ("min", Some(Min)), ("max", Some(Max))];
    n.choice("reduction", &choices)
}

fn compress(n: &OnnxNode) -> Result<ValueId> {
    let [x, condition] = n.inputs()?;
    let kept = n.squeeze(n.apply(Op::NonZero, &[condition])?, [0])?;
    match n.int("axis")? {
        Some(axis) => n.gather(x, axis, kept),
        None => n.gather(n.reshape(x, [-1])?, 0, kept),
    }
}

fn gather_nd(n: &OnnxNode) -> Result<ValueId> {
    let batch_axes =
        n.int_or("batch_dims", 0)?.try_into().map_err(|_| error!(InvalidModel, "batch_dims is negative"))?;
    n.apply(Op::GatherNd { batch_axes }, &n.inputs::<2>()?)
}

fn non_max_suppression(n: &OnnxNode) -> Result<ValueId> {
    let op = Op::NonMaxSuppression { centered_boxes: n.flag("center_point_box", false)? };
    n.apply_optional(op, &n.optionals(5)?)
}

fn one_hot(n: &OnnxNode) -> Result<ValueId> {
    let [indices, depth, values] = n.inputs()?;
    let axis = resolve_axis(n.int_or("axis", -1)?, n.rank(indices)? + 1)? as i64;
    let depth = n.as_scalar(n.cast(depth, DType::I64)?)?;
    let mut indices = n.unsqueeze(n.cast(indices, DType::I64)?, [axis])?;
    if n.opset >= 11 {
        indices = n.select(n.less(indices, 0)?, n.add(indices, depth)?, indices)?;
    }
    let hot = n.equal(indices, n.align_to_axis(n.iota(depth)?, indices, axis)?)?;
    n.select(hot, n.gather(values, 0, 1)?, n.gather(values, 0, 0)?)
}

fn reverse_sequence(n: &OnnxNode) -> Result<ValueId> {
    let [x, lengths] = n.inputs()?;
    n.reverse_sequence(x, lengths, n.int_or("time_axis", 0)?, n.int_or("batch_axis", 1)?)
}

fn scatter_elements(n: &OnnxNode) -> Result<ValueId> {
    n.apply(Op::ScatterElements { axis: axis(n)?, combine: combine(n)? }, &n.inputs::<3>()?)
}

/// Writes `update` into a KV `cache` along one axis. Each row of the batch has its own start index.
fn tensor_scatter(n: &OnnxNode) -> Result<ValueId> {
    let [cache, update] = n.inputs()?;
    let axis = n.int_or("axis", -2)?;
    let starts = n.optional(2)?.map(|starts| n.align_to_axis(starts, update, 0)).transpose()?;
    let mut places = n.add_optional(n.iota_along(update, axis)?, starts)?;
    if n.choice("mode", &[("linear", false), ("circular", true)])? {
        places = n.binary(Binary::Mod, places, n.dim(cache, axis)?)?;
    }
    let op = Op::ScatterElements { axis: axis as isize, combine: None };
    n.apply(op, &[cache, n.expand(places, n.shape(update)?)?, update])
}

fn top_k(n: &OnnxNode) -> Result<Vec<Option<ValueId>>> {
    // Sorted results are also valid where the order is free.
    n.ignore_attributes(&["sorted"]);
    let k = if n.opset < 10 { n.literal([required("k", n.int("k")?)?]) } else { n.input(1)? };
    let op = Op::TopK { axis: n.int_or("axis", -1)? as isize, largest: n.flag("largest", true)? };
    all_outputs(&n.add_node(op, &[Some(n.input(0)?), Some(k)])?)
}

fn trilu(n: &OnnxNode) -> Result<ValueId> {
    let x = n.input(0)?;
    let k = n.optional(1)?.map_or(Ok(n.literal(0)), |k| n.as_scalar(k))?;
    ensure!(n.rank(x)? >= 2, InvalidModel, "the input must have at least two axes");
    n.trilu(x, k, n.flag("upper", true)?)
}
