//! Sums and their like along axes, and operators that pick the best.

use super::Lowering::{Many, One};
use super::Rows;
use crate::error::{Result, bail, ensure};
use crate::format::mnn::layout::Layout;
use crate::format::mnn::node::Node;
use crate::graph::Reduction::{self, *};
use crate::graph::{Op, ValueId};
use crate::tensor::DType;

pub const OPERATORS: Rows = &[
    ("ArgMax", One(|n| extreme(n, true))),
    ("ArgMin", One(|n| extreme(n, false))),
    ("CumSum", One(running_sum)),
    ("NonMaxSuppressionV2", One(suppress)),
    ("Reduction", One(reduce)),
    ("TopKV2", Many(top)),
];

/// The function of a `Reduction`, and whether it takes its elements as truths.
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

/// What to call the function of a `Reduction`, if it is not supported.
pub fn lacking_reduction(code: u8) -> Option<String> {
    function(code).is_none().then(|| format!("function {code}"))
}

fn reduce(n: &Node) -> Result<ValueId> {
    let x = n.input(0)?;
    let axes = n.axes(1)?;
    let code = n.params.byte(0, 0)?;
    let Some((kind, is_logical)) = function(code) else { bail!(Unsupported, "function {code} is not supported") };
    let x = if is_logical { n.cast(n.truth(x)?, DType::I32)? } else { x };
    Ok(n.node(Op::Reduce { kind, keep_axes: n.params.flag(3)? }, &[Some(x), axes])?[0])
}

fn running_sum(n: &Node) -> Result<ValueId> {
    let op = Op::CumSum { exclusive: n.params.flag(0)?, reverse: n.params.flag(1)? };
    n.apply(op, &[n.input(0)?, n.scalar(n.input(1)?)?])
}

/// In `NC4HW4` it is Caffe's, which keeps the axis and gives floats.
fn extreme(n: &Node, largest: bool) -> Result<ValueId> {
    let x = n.input(0)?;
    let axis = n.params.int(2, 0)?;
    let found = n.apply(Op::ArgExtreme { axis: axis as isize, largest, last: false }, &[x])?;
    if n.layout() != Layout::Nc4hw4 {
        return n.cast(n.squeeze(found, [axis])?, DType::I32);
    }
    let is_plain = largest && axis > 0 && [n.params.int(0, 0)?, n.params.int(1, 0)?, n.params.int(3, 0)?] == [0, 1, 0];
    ensure!(is_plain, Unsupported, "of Caffe's forms, only the index of the largest along a given axis is supported");
    n.cast(found, DType::F32)
}

fn top(n: &Node) -> Result<Vec<ValueId>> {
    let op = Op::TopK { axis: n.fixed_int(2, -1)? as isize, largest: n.params.byte(2, 1)? != 0 };
    let found = n.node(op, &[Some(n.input(0)?), Some(n.sizes(1)?)])?;
    Ok(vec![found[0], n.cast(found[1], DType::I32)?])
}

/// ONNX's form, or TensorFlow's for one picture and one class.
fn suppress(n: &Node) -> Result<ValueId> {
    let mut boxes = n.input(0)?;
    let mut scores = n.input(1)?;
    let is_single = n.rank(scores)? == 1;
    if is_single {
        boxes = n.unsqueeze(boxes, [0])?;
        scores = n.unsqueeze(scores, [0, 1])?;
    }
    let inputs = [Some(boxes), Some(scores), Some(n.sizes(2)?), n.optional(3), n.optional(4)];
    let kept = n.node(Op::NonMaxSuppression { centered_boxes: false }, &inputs)?[0];
    n.cast(if is_single { n.gather(kept, 1, 2)? } else { kept }, DType::I32)
}
