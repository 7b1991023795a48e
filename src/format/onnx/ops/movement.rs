//! Shapes and data movement: reshape, transpose, slice, split, concat, pad and tile.

use super::lowering::Lowering::{Many, One};
use super::lowering::{OperatorTable, all_outputs};
use crate::collections::CollectSmall;
use crate::error::{Result, ensure};
use crate::format::builder::END;
use crate::format::onnx::node::{OnnxNode, required};
use crate::graph::{Op, PadMode, ValueId};
use crate::tensor::DType;

pub const OPERATORS: OperatorTable = &[
    ("CenterCropPad", One(center_crop_pad)),
    ("Concat", One(|n| n.concat(required("axis", n.int("axis")?)?, &n.all_inputs()?))),
    ("DepthToSpace", One(|n| n.depth_to_space(n.input(0)?, n.positive("blocksize", None)?, channel_major(n)?))),
    ("Expand", One(|n| n.apply(Op::Expand, &n.inputs::<2>()?))),
    ("Flatten", One(|n| n.flatten(n.input(0)?, n.int_or("axis", 1)?))),
    ("Pad", One(pad)),
    ("Reshape", One(|n| n.apply(Op::Reshape { allow_zero: n.flag("allowzero", false)? }, &n.inputs::<2>()?))),
    ("Shape", One(shape)),
    ("Size", One(|n| n.as_scalar(n.count_elements(n.input(0)?, 0, END)?))),
    ("Slice", One(slice)),
    ("SpaceToDepth", One(|n| n.space_to_depth(n.input(0)?, n.positive("blocksize", None)?, channel_major(n)?))),
    ("Split", Many(split)),
    ("Squeeze", One(squeeze)),
    ("Tile", One(|n| n.tile(n.input(0)?, n.input(1)?))),
    ("Transpose", One(transpose)),
    ("Unsqueeze", One(unsqueeze)),
];

/// Some exporters write a scalar where a list of one axis belongs.
fn axes_vector(n: &OnnxNode, list: ValueId) -> Result<ValueId> {
    if n.rank(list) == Ok(0) { n.reshape(list, [1]) } else { Ok(list) }
}

fn channel_major(n: &OnnxNode) -> Result<bool> {
    n.choice("mode", &[("DCR", false), ("CRD", true)])
}

fn center_crop_pad(n: &OnnxNode) -> Result<ValueId> {
    let [x, target] = n.inputs()?;
    let axes = n.literal(n.ints("axes")?.unwrap_or(Vec::from_iter(0..n.rank(x)? as i64)));
    let sizes = n.gather(n.shape(x)?, 0, axes)?;
    let growth = n.sub(n.cast(target, DType::I64)?, sizes)?;
    let before = n.div(growth, 2)?;
    let pads = n.concat(0, &[before, n.sub(growth, before)?])?;
    n.apply_optional(Op::Pad(PadMode::Constant), &[Some(x), Some(pads), None, Some(axes)])
}

fn pad(n: &OnnxNode) -> Result<ValueId> {
    use PadMode::*;
    let mode = n.choice("mode", &[("constant", Constant), ("edge", Edge), ("reflect", Reflect), ("wrap", Wrap)])?;
    let pads = required("pads", n.attribute_or_input("pads", 1, 11)?)?;
    let fill = if n.opset < 11 { n.float("value")?.map(|fill| n.literal(fill)) } else { n.optional(2)? };
    let fill = fill.filter(|_| mode == Constant).map(|fill| n.as_scalar(fill)).transpose()?;
    n.apply_optional(Op::Pad(mode), &[Some(n.input(0)?), Some(pads), fill, n.optional(3)?])
}

fn shape(n: &OnnxNode) -> Result<ValueId> {
    match (n.int_or("start", 0)?, n.int_or("end", END)?) {
        (0, END) => n.shape(n.input(0)?),
        (start, end) => n.shape_slice(n.input(0)?, start, end),
    }
}

fn slice(n: &OnnxNode) -> Result<ValueId> {
    let starts = required("starts", n.attribute_or_input("starts", 1, 10)?)?;
    let ends = required("ends", n.attribute_or_input("ends", 2, 10)?)?;
    let axes = n.attribute_or_input("axes", 3, 10)?;
    n.apply_optional(Op::Slice, &[Some(n.input(0)?), Some(starts), Some(ends), axes, n.optional(4)?])
}

fn split(n: &OnnxNode) -> Result<Vec<Option<ValueId>>> {
    let x = n.input(0)?;
    let axis = n.int_or("axis", 0)?;
    let count = n.output_count() as i64;
    let asked = n.int_or("num_outputs", count)?;
    ensure!(asked == count && count > 0, InvalidModel, "the node has {count} outputs for {asked} parts");
    if let Some(sizes) = n.attribute_or_input("split", 1, 13)?.filter(|&sizes| n.known_size(sizes, 0) != Some(0)) {
        return all_outputs(&split_by(n, x, axis, sizes, n.output_count())?);
    }
    let uneven = n.opset < 18 && n.known_size(x, axis).is_some_and(|size| size as i64 % count != 0);
    ensure!(!uneven, InvalidModel, "axis {axis} does not split into {count} equal parts");
    let length = n.div(n.add(n.dim(x, axis)?, count - 1)?, count)?;
    let part = |index: i64| n.slice(x, axis, n.mul(length, index)?, n.mul(length, index + 1)?);
    all_outputs(&(0..count).map(part).collect_small::<Result<Vec<_>>>()?)
}

/// Splits `x` into `count` parts whose lengths are in the vector `sizes`.
pub fn split_by(n: &OnnxNode, x: ValueId, axis: i64, sizes: ValueId, count: usize) -> Result<Vec<ValueId>> {
    let given = n.known_size(sizes, 0).unwrap_or(count);
    ensure!(given == count, InvalidModel, "there are {given} sizes for {count} parts");
    let known = n.known_ints(sizes).filter(|sizes| sizes.len() == count);
    if let Some(known) = &known {
        let total = known.iter().try_fold(0_usize, |total, &size| total.checked_add(size.try_into().ok()?));
        let fits = total.is_some_and(|total| n.known_size(x, axis).is_none_or(|size| size == total));
        ensure!(fits, InvalidModel, "the sizes {known:?} do not add up to that of axis {axis}");
    }
    let mut start = n.literal([0]);
    let mut parts = Vec::new();
    for index in 0..count {
        let size = match &known {
            Some(known) => n.literal([known[index]]),
            None => n.gather(sizes, 0, [index as i64])?,
        };
        let end = n.add(start, size)?;
        parts.push(n.slice(x, axis, start, end)?);
        start = end;
    }
    Ok(parts)
}

fn squeeze(n: &OnnxNode) -> Result<ValueId> {
    match n.attribute_or_input("axes", 1, 13)?.filter(|&axes| n.known_size(axes, 0) != Some(0)) {
        Some(axes) => n.squeeze(n.input(0)?, axes_vector(n, axes)?),
        None => n.apply(Op::Squeeze, &[n.input(0)?]),
    }
}

fn unsqueeze(n: &OnnxNode) -> Result<ValueId> {
    let x = n.input(0)?;
    let axes = required("axes", n.attribute_or_input("axes", 1, 13)?)?;
    n.unsqueeze(x, axes_vector(n, axes)?)
}

fn transpose(n: &OnnxNode) -> Result<ValueId> {
    let x = n.input(0)?;
    match n.sizes("perm")? {
        Some(order) => n.transpose(x, order),
        None => n.transpose(x, (0..n.rank(x)?).rev().collect_small::<Vec<_>>()),
    }
}
