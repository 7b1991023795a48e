//! Operators that read a shape, or that rearrange elements in a pattern that does not depend on them.

use super::Lowering::{Many, One};
use super::{Table, all};
use crate::error::{Result, ensure};
use crate::format::builder::END;
use crate::format::onnx::node::{Node, required};
use crate::graph::{Op, PadMode, ValueId};
use crate::tensor::DType;

pub const OPERATORS: Table = &[
    ("CenterCropPad", One(center_crop_pad)),
    ("Concat", One(|n| n.concat(required("axis", n.int("axis")?)?, &n.all_inputs()?))),
    ("DepthToSpace", One(|n| n.depth_to_space(n.input(0)?, n.positive("blocksize", None)?, channel_major(n)?))),
    ("Expand", One(|n| n.apply(Op::Expand, &n.inputs::<2>()?))),
    ("Flatten", One(|n| n.flatten(n.input(0)?, n.int_or("axis", 1)?))),
    ("Pad", One(pad)),
    ("Reshape", One(|n| n.apply(Op::Reshape { allow_zero: n.flag("allowzero", false)? }, &n.inputs::<2>()?))),
    ("Shape", One(shape)),
    ("Size", One(|n| n.scalar(n.count(n.input(0)?, 0, END)?))),
    ("Slice", One(slice)),
    ("SpaceToDepth", One(|n| n.space_to_depth(n.input(0)?, n.positive("blocksize", None)?, channel_major(n)?))),
    ("Split", Many(split)),
    ("Squeeze", One(squeeze)),
    ("Tile", One(|n| n.tile(n.input(0)?, n.input(1)?))),
    ("Transpose", One(transpose)),
    ("Unsqueeze", One(|n| n.unsqueeze(n.input(0)?, vector(n, required("axes", n.list("axes", 1, 13)?)?)?))),
];

/// Some exporters give a scalar for a list of one.
fn vector(n: &Node, list: ValueId) -> Result<ValueId> {
    if n.rank(list) == Ok(0) { n.reshape(list, [1]) } else { Ok(list) }
}

fn channel_major(n: &Node) -> Result<bool> {
    n.choice("mode", &[("DCR", false), ("CRD", true)])
}

fn center_crop_pad(n: &Node) -> Result<ValueId> {
    let [x, target] = n.inputs()?;
    let axes = n.value(n.ints("axes")?.unwrap_or(Vec::from_iter(0..n.rank(x)? as i64)));
    let growth = n.sub(n.cast(target, DType::I64)?, n.gather(n.shape(x)?, 0, axes)?)?;
    let before = n.div(growth, 2)?;
    let pads = n.concat(0, &[before, n.sub(growth, before)?])?;
    Ok(n.node(Op::Pad(PadMode::Constant), &[Some(x), Some(pads), None, Some(axes)])?[0])
}

fn pad(n: &Node) -> Result<ValueId> {
    use PadMode::*;
    let mode = n.choice("mode", &[("constant", Constant), ("edge", Edge), ("reflect", Reflect), ("wrap", Wrap)])?;
    let pads = required("pads", n.list("pads", 1, 11)?)?;
    let fill = if n.opset < 11 { n.float("value")?.map(|fill| n.value(fill)) } else { n.optional(2)? };
    let fill = fill.filter(|_| mode == Constant).map(|fill| n.scalar(fill)).transpose()?;
    Ok(n.node(Op::Pad(mode), &[Some(n.input(0)?), Some(pads), fill, n.optional(3)?])?[0])
}

fn shape(n: &Node) -> Result<ValueId> {
    match (n.int_or("start", 0)?, n.int_or("end", END)?) {
        (0, END) => n.shape(n.input(0)?),
        (start, end) => n.shape_part(n.input(0)?, start, end),
    }
}

fn slice(n: &Node) -> Result<ValueId> {
    let starts = required("starts", n.list("starts", 1, 10)?)?;
    let ends = required("ends", n.list("ends", 2, 10)?)?;
    Ok(n.node(Op::Slice, &[Some(n.input(0)?), Some(starts), Some(ends), n.list("axes", 3, 10)?, n.optional(4)?])?[0])
}

fn split(n: &Node) -> Result<Vec<Option<ValueId>>> {
    let x = n.input(0)?;
    let axis = n.int_or("axis", 0)?;
    let count = n.output_count() as i64;
    let asked = n.int_or("num_outputs", count)?;
    ensure!(asked == count && count > 0, InvalidModel, "the node has {count} outputs for {asked} parts");
    if let Some(sizes) = n.list("split", 1, 13)?.filter(|&sizes| n.size(sizes, 0) != Some(0)) {
        return all(split_by(n, x, axis, sizes, n.output_count())?);
    }
    let uneven = n.opset < 18 && n.size(x, axis).is_some_and(|size| size as i64 % count != 0);
    ensure!(!uneven, InvalidModel, "axis {axis} does not split into {count} equal parts");
    let each = n.div(n.add(n.dim(x, axis)?, count - 1)?, count)?;
    (0..count).map(|part| n.slice(x, axis, n.mul(each, part)?, n.mul(each, part + 1)?).map(Some)).collect()
}

/// Cuts `x` into `count` parts whose lengths are in the vector `sizes`.
pub fn split_by(n: &Node, x: ValueId, axis: i64, sizes: ValueId, count: usize) -> Result<Vec<ValueId>> {
    let given = n.size(sizes, 0).unwrap_or(count);
    ensure!(given == count, InvalidModel, "there are {given} sizes for {count} parts");
    let known = n.known_ints(sizes).filter(|sizes| sizes.len() == count);
    if let Some(known) = &known {
        let total = known.iter().try_fold(0_usize, |total, &size| total.checked_add(size.try_into().ok()?));
        let fits = total.is_some_and(|total| n.size(x, axis).is_none_or(|size| size == total));
        ensure!(fits, InvalidModel, "the sizes {known:?} do not add up to that of axis {axis}");
    }
    let mut start = n.value([0]);
    let part = |index: usize| {
        let size =
            known.as_ref().map_or_else(|| n.gather(sizes, 0, [index as i64]), |known| Ok(n.value([known[index]])));
        let end = n.add(start, size?)?;
        n.slice(x, axis, std::mem::replace(&mut start, end), end)
    };
    (0..count).map(part).collect()
}

fn squeeze(n: &Node) -> Result<ValueId> {
    match n.list("axes", 1, 13)?.filter(|&axes| n.size(axes, 0) != Some(0)) {
        Some(axes) => n.squeeze(n.input(0)?, vector(n, axes)?),
        None => n.apply(Op::Squeeze, &[n.input(0)?]),
    }
}

fn transpose(n: &Node) -> Result<ValueId> {
    let x = n.input(0)?;
    match n.sizes("perm")? {
        Some(order) => n.transpose(x, order),
        None => n.transpose(x, Vec::from_iter((0..n.rank(x)?).rev())),
    }
}
