//! Slicing, slice assignment (`set_value`), splitting and padding.

use super::constant::{VALUES, numbers};
use super::lowering::Lowering::{Many, One};
use super::lowering::OperatorTable;
use crate::collections::CollectSmall;
use crate::error::{Result, bail, ensure};
use crate::format::builder::END;
use crate::format::limits;
use crate::format::paddle::node::PaddleNode;
use crate::format::paddle::program::ProgramFormat;
use crate::format::paddle::scope::TensorLists;
use crate::graph::{Op, PadMode, ValueId};
use crate::tensor::Tensor;

const SLICE: &str =
    "Input StartsTensor|StartsTensorList|starts EndsTensor|EndsTensorList|ends StridesTensor|StridesTensorList|strides";
const SET_VALUE: &str = "Input StartsTensorList|starts EndsTensorList|ends StepsTensorList|steps ValueTensor";

pub const OPERATORS: OperatorTable = &[
    ("pad", "X pad_value", One(pad)),
    ("pad3d/pad3d|pad2d", "X Paddings|paddings", One(pad_image)),
    ("set_value", SET_VALUE, One(|n| set_value(n, 1, 4))),
    ("set_value_with_tensor/", "Input ValueTensor starts ends steps", One(|n| set_value(n, 2, 1))),
    ("slice|strided_slice", SLICE, One(slice)),
    (
        "split",
        "X SectionsTensorList|sections AxisTensor|axis",
        Many(|n| split(n, n.int_vector(1)?, n.required_int(2, 0)?)),
    ),
    ("split_with_num/", "X axis", Many(|n| split(n, n.literal([]), n.required_int(1, 0)?))),
    ("tril|triu/tril_triu", "X", One(triangle)),
    ("unbind|unstack", "X > Out|Y", Many(unbind)),
];

/// The pads come in pairs, from the first axis on.
fn pad(n: &PaddleNode) -> Result<ValueId> {
    let x = n.input(0)?;
    let pads = n.ints("paddings")?;
    let sides: Vec<_> = pads.iter().step_by(2).chain(pads.iter().skip(1).step_by(2)).copied().collect_small();
    n.apply(Op::Pad(PadMode::Constant), &[x, n.literal(sides), n.number(1, n.dtype(x))?])
}

/// The pairs of `pad3d` run from the last spatial axis back, and those of `pad2d` from the first on.
fn pad_image(n: &PaddleNode) -> Result<ValueId> {
    use PadMode::*;
    let modes = [("constant", Constant), ("reflect", Reflect), ("replicate", Edge), ("edge", Edge), ("circular", Wrap)];
    let mode = n.choice("mode", &modes)?;
    let fill = n.float_or("pad_value|value", 0.0)?;
    let order = if n.kind() == "pad2d" { vec![0, 2, 1, 3] } else { vec![4, 2, 0, 5, 3, 1] };
    let pads = n.gather(n.int_vector(1)?, 0, order)?;
    n.on_image(&|x| {
        let fill = (mode == Constant).then(|| n.scalar_like(x, fill)).transpose()?;
        n.apply_optional(Op::Pad(mode), &[Some(x), Some(pads), fill, Some(n.literal(n.spatial_axes(x)?))])
    })
}

/// Reads the starts, ends and steps from the operands from `first` on, as [`Op::Slice`] takes them. On each of the
/// `dropped` axes they select a single index.
fn bounds(n: &PaddleNode, first: usize, axes: &[i64], dropped: &[i64]) -> Result<[ValueId; 3]> {
    limits::check_rank(axes.len().max(dropped.len()))?;
    let starts = n.int_vector(first)?;
    let mut ends = n.int_vector(first + 1)?;
    let steps = n.int_vector(first + 2)?;
    let steps = if n.known_size(steps, 0) == Some(0) { n.literal(vec![1; axes.len()]) } else { steps };
    // Paddle may write "to the end" as `i32::MAX`, but shape inference recognises only `END`.
    if n.known(ends).is_some() {
        ends = n.select(n.less(ends, i64::from(i32::MAX))?, ends, END)?;
    }
    // `x[i]` is `i..i + 1`, so `x[-1]` ends at 0.
    let is_index = n.constant(Tensor::vector(axes.iter().map(|axis| dropped.contains(axis)).collect_small()));
    if !dropped.is_empty() {
        ends = n.select(n.and(is_index, n.equal(starts, -1)?)?, END, ends)?;
    }
    // In Paddle 2, an end of -1 with a negative step lies before the first element.
    if n.scope.program.format == ProgramFormat::Pdmodel && !n.is_non_negative(steps) {
        let reaches_start = n.and(n.less(steps, 0)?, n.equal(ends, -1)?)?;
        ends = n.select(reaches_start, i64::MIN, ends)?;
    }
    Ok([starts, ends, steps])
}

fn slice(n: &PaddleNode) -> Result<ValueId> {
    // `infer_flags` only says which bounds are tensors.
    n.ignore_attributes("infer_flags");
    let x = n.input(0)?;
    let axes = n.ints("axes")?;
    let dropped = n.ints("decrease_axis")?;
    let [starts, ends, steps] = bounds(n, 1, &axes, &dropped)?;
    let part = n.apply(Op::Slice, &[x, starts, ends, n.literal(axes), steps])?;
    if dropped.is_empty() { Ok(part) } else { n.squeeze(part, dropped) }
}

/// `x[starts:ends:steps] = value`, where the bounds are the operands from `first` on.
fn set_value(n: &PaddleNode, first: usize, value: usize) -> Result<ValueId> {
    // `dtype` repeats the operand's type.
    n.ignore_attributes("dtype");
    let x = n.input(0)?;
    let axes = n.ints("axes")?;
    let shape = n.literal(n.ints("shape")?);
    let value = match n.optional(value)? {
        Some(value) => n.cast(value, n.dtype(x)).inspect(|_| n.ignore_attributes(VALUES))?,
        None => n.reshape_to(numbers(n, VALUES, n.dtype(x))?, &[shape])?,
    };
    let dropped = n.ints("decrease_axes")?;
    let bounds = bounds(n, first, &axes, &dropped)?;

    // The loop slices one axis at a time. Afterwards each part is written back into its whole, innermost first.
    let mut part = x;
    let mut slices = Vec::new();
    for (index, &axis) in (0..).zip(&axes) {
        let start = n.gather(bounds[0], 0, [index])?;
        let end = n.gather(bounds[1], 0, [index])?;
        let step = n.gather(bounds[2], 0, [index])?;
        slices.push((part, axis, [start, end, step]));
        part = n.apply(Op::Slice, &[part, start, end, n.literal([axis]), step])?;
    }
    // The value broadcasts against the part as Python sees it.
    let added = n.ints("none_axes")?;
    let rank = n.rank(x)? as i64;
    let mut shape = vec![n.literal([])];
    for axis in 0..=rank {
        shape.extend((0..).zip(&added).filter(|&(earlier, &at)| at == axis + earlier).map(|_| n.literal([1])));
        if axis < rank && !dropped.contains(&axis) {
            shape.push(n.dim(part, axis)?);
        }
    }
    let value = n.expand(value, n.concat(0, &shape)?)?;
    let filled = n.reshape_to(value, &[n.shape(part)?])?;
    slices.into_iter().rev().try_fold(filled, |part, (whole, axis, bounds)| replace(n, whole, axis, bounds, part))
}

fn replace(
    n: &PaddleNode,
    whole: ValueId,
    axis: i64,
    [start, end, step]: [ValueId; 3],
    part: ValueId,
) -> Result<ValueId> {
    if n.known_int(step) == Some(1) {
        let before = n.slice(whole, axis, [0], start)?;
        let part_end = n.add(n.dim(before, axis)?, n.dim(part, axis)?)?;
        let after = n.slice(whole, axis, part_end, [END])?;
        return n.reshape_to(n.concat(axis, &[before, part, after])?, &[n.shape(whole)?]);
    }
    let indices = n.iota(n.dim(whole, axis)?)?;
    let indices = n.apply(Op::Slice, &[indices, start, end, n.literal([0]), step])?;
    let indices = n.expand(n.align_to_axis(indices, whole, axis)?, n.shape(part)?)?;
    n.apply(Op::ScatterElements { axis: axis as isize, combine: None }, &[whole, indices, part])
}

/// Splits into `num` equal parts, or by `sizes`. One size may be -1, which takes the rest.
fn split(n: &PaddleNode, sizes: ValueId, axis: i64) -> Result<TensorLists> {
    let x = n.input(0)?;
    let count = n.int_or("num", 0)?;
    let whole = n.dim(x, axis)?;
    let listed = n.required_size(sizes, 0)?;
    let sizes = if count > 0 {
        limits::check_nodes(count as usize)?;
        let is_even = n.known_int(whole).is_none_or(|size| size % count == 0);
        ensure!(is_even, InvalidModel, "axis {axis} does not split into {count} equal parts");
        vec![n.div(whole, count)?; count as usize]
    } else {
        n.scope.work.add_operands(listed)?;
        let mut sizes =
            (0..listed as i64).map(|index| n.gather(sizes, 0, [index])).collect_small::<Result<Vec<_>>>()?;
        let total = sizes.iter().try_fold(n.literal([0]), |total, &size| n.add(total, size))?;
        match (sizes.iter_mut().find(|size| n.known_int(**size) == Some(-1)), n.known_int(n.equal(total, whole)?)) {
            (Some(rest), _) => *rest = n.sub(n.sub(whole, total)?, 1)?,
            (None, Some(0)) => bail!(InvalidModel, "the sections do not add up to the size of axis {axis}"),
            (None, _) => {}
        }
        sizes
    };
    let mut start = n.literal([0]);
    let mut parts = Vec::new();
    for size in sizes {
        let end = n.add(start, size)?;
        parts.push(with_size(n, n.slice(x, axis, start, end)?, axis, size)?);
        start = end;
    }
    Ok(vec![parts])
}

/// Tells shape inference the `size` of a slice, which it cannot infer if the sliced axis is dynamic.
fn with_size(n: &PaddleNode, x: ValueId, axis: i64, size: ValueId) -> Result<ValueId> {
    if n.known_size(x, axis).is_some() || n.known(size).is_none() {
        return Ok(x);
    }
    let axis = n.axis(x, axis)? as i64;
    n.reshape_to(x, &[n.shape_slice(x, 0, axis)?, size, n.shape_slice(x, axis + 1, END)?])
}

fn unbind(n: &PaddleNode) -> Result<TensorLists> {
    let x = n.input(0)?;
    let axis = n.int_or("axis", 0)?;
    let count = match usize::try_from(n.int_or("num", 0)?) {
        Ok(count @ 1..) => count,
        _ => n.required_size(x, axis)?,
    };
    limits::check_nodes(count)?;
    Ok(vec![(0..count as i64).map(|index| n.gather(x, axis, index)).collect_small::<Result<Vec<_>>>()?])
}

fn triangle(n: &PaddleNode) -> Result<ValueId> {
    let is_lower = n.flag("lower", n.kind().trim_end_matches('_') == "tril")?;
    n.trilu(n.input(0)?, n.literal(n.int_or("diagonal", 0)?), !is_lower)
}
