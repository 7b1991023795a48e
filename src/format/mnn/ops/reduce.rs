//! Reductions, argmax, top-k and non-maximum suppression (NMS).

use super::lowering::Lowering::{Many, One};
use super::lowering::OperatorTable;
use crate::error::{Result, bail, ensure};
use crate::format::mnn::layout::MnnLayout;
use crate::format::mnn::node::MnnNode;
use crate::graph::Reduction::{self, *};
use crate::graph::{Op, ValueId};
use crate::tensor::DType;

pub const OPERATORS: OperatorTable = &[
    ("ArgMax", One(|n| extreme(n, true))),
    ("ArgMin", One(|n| extreme(n, false))),
    ("CumSum", One(cum_sum)),
    ("NonMaxSuppressionV2", One(non_max_suppression)),
    ("Reduction", One(reduce)),
    ("TopKV2", Many(top_k)),
];

/// The function of a `Reduction`, and a flag that is set for the logical ones (any and all).
fn function(code: u8) -> Option<(Reduction, bool)> {
    Some(match code {
        0 => (Sum, false),
        3 => (Mean, false),
        4 => (Max, false),
        5 => (Min, false),
        6 => (Product, false),
        7 => (Max, true),
        8 => (Min, true),
        _ => return None,
    })
}

/// Describes the function of a `Reduction` for an error message, if it is not supported.
pub fn unsupported_reduction(code: u8) -> Option<String> {
    function(code).is_none().then(|| format!("function {code}"))
}

fn reduce(n: &MnnNode) -> Result<ValueId> {
    let x = n.input(0)?;
    let axes = n.axes(1)?;
    let code = n.params.byte(0, 0)?;
    let Some((kind, is_logical)) = function(code) else { bail!(Unsupported, "function {code} is not supported") };
    let x = if is_logical { n.cast(n.as_bool(x)?, DType::I32)? } else { x };
    n.apply_optional(Op::Reduce { kind, keep_axes: n.params.flag(3)? }, &[Some(x), axes])
}

fn cum_sum(n: &MnnNode) -> Result<ValueId> {
    let op = Op::CumSum { exclusive: n.params.flag(0)?, reverse: n.params.flag(1)? };
    n.apply(op, &[n.input(0)?, n.as_scalar(n.input(1)?)?])
}

/// Argmax or argmin. In `NC4HW4` the operator is Caffe's, which keeps the axis and returns floats.
fn extreme(n: &MnnNode, largest: bool) -> Result<ValueId> {
    let x = n.input(0)?;
    let axis = n.params.int(2, 0)?;
    let found = n.apply(Op::ArgExtreme { axis: axis as isize, largest, last: false }, &[x])?;
    if n.layout() != MnnLayout::Nc4hw4 {
        return n.cast(n.squeeze(found, [axis])?, DType::I32);
    }
    let is_plain = largest && axis > 0 && [n.params.int(0, 0)?, n.params.int(1, 0)?, n.params.int(3, 0)?] == [0, 1, 0];
    ensure!(is_plain, Unsupported, "of Caffe's forms, only the index of the largest along a given axis is supported");
    n.cast(found, DType::F32)
}

fn top_k(n: &MnnNode) -> Result<Vec<ValueId>> {
    let op = Op::TopK { axis: n.required_int(2, -1)? as isize, largest: n.params.byte(2, 1)? != 0 };
    let found = n.add_node(op, &[Some(n.input(0)?), Some(n.sizes(1)?)])?;
    Ok(vec![found[0], n.cast(found[1], DType::I32)?])
}

/// Takes ONNX's form, or TensorFlow's for one image and one class.
fn non_max_suppression(n: &MnnNode) -> Result<ValueId> {
    let mut boxes = n.input(0)?;
    let mut scores = n.input(1)?;
    let is_single = n.rank(scores)? == 1;
    if is_single {
        boxes = n.unsqueeze(boxes, [0])?;
        scores = n.unsqueeze(scores, [0, 1])?;
    }
    let inputs = [Some(boxes), Some(scores), Some(n.sizes(2)?), n.optional(3), n.optional(4)];
    let kept = n.apply_optional(Op::NonMaxSuppression { centered_boxes: false }, &inputs)?;
    n.cast(if is_single { n.gather(kept, 1, 2)? } else { kept }, DType::I32)
}
