//! Operators that cut parts out of a tensor, put parts into it, or pad it.

use super::Lowering::{Many, One};
use super::Table;
use super::constant::{VALUES, numbers};
use crate::error::{Result, bail, ensure};
use crate::format::builder::END;
use crate::format::limits;
use crate::format::paddle::node::Node;
use crate::format::paddle::signature::{Generation, Results};
use crate::graph::{Op, PadMode, ValueId};
use crate::tensor::Tensor;

const SLICE: &str =
    "Input StartsTensor|StartsTensorList|starts EndsTensor|EndsTensorList|ends StridesTensor|StridesTensorList|strides";
const SET_VALUE: &str = "Input StartsTensorList|starts EndsTensorList|ends StepsTensorList|steps ValueTensor";

pub const OPERATORS: Table = &[
    ("pad", "X pad_value", One(pad)),
    ("pad3d/pad3d|pad2d", "X Paddings|paddings", One(pad_image)),
    ("set_value", SET_VALUE, One(|n| set_value(n, 1, 4))),
    ("set_value_with_tensor/", "Input ValueTensor starts ends steps", One(|n| set_value(n, 2, 1))),
    ("slice|strided_slice", SLICE, One(slice)),
    ("split", "X SectionsTensorList|sections AxisTensor|axis", Many(|n| split(n, n.list(1)?, n.fixed_or(2, 0)?))),
    ("split_with_num/", "X axis", Many(|n| split(n, n.value([]), n.fixed_or(1, 0)?))),
    ("tril|triu/tril_triu", "X", One(triangle)),
    ("unbind|unstack", "X > Out|Y", Many(unbind)),
];

/// The pads come in pairs, from the first axis on.
fn pad(n: &Node) -> Result<ValueId> {
    let x = n.input(0)?;
    let pads = n.ints("paddings")?;
    let sides = Vec::from_iter(pads.iter().step_by(2).chain(pads.iter().skip(1).step_by(2)).copied());
    n.apply(Op::Pad(PadMode::Constant), &[x, n.value(sides), n.number(1, n.dtype(x))?])
}

/// The pairs of `pad3d` run from the last spatial axis back, and those of `pad2d` from the first on.
fn pad_image(n: &Node) -> Result<ValueId> {
    use PadMode::*;
    let modes = [("constant", Constant), ("reflect", Reflect), ("replicate", Edge), ("edge", Edge), ("circular", Wrap)];
    let mode = n.choice("mode", &modes)?;
    let fill = n.float_or("pad_value|value", 0.0)?;
    let order = if n.kind() == "pad2d" { vec![0, 2, 1, 3] } else { vec![4, 2, 0, 5, 3, 1] };
    let pads = n.gather(n.list(1)?, 0, order)?;
    n.on_image(|x| {
        let fill = (mode == Constant).then(|| n.like(x, fill)).transpose()?;
        Ok(n.node(Op::Pad(mode), &[Some(x), Some(pads), fill, Some(n.value(n.spatial_axes(x)?))])?[0])
    })
}

/// The starts, ends and steps along `axes` as [`Op::Slice`] takes them, from the operands from `first` on. Along the
/// `dropped` axes they pick one index.
fn bounds(n: &Node, first: usize, axes: &[i64], dropped: &[i64]) -> Result<[ValueId; 3]> {
    limits::check_rank(axes.len().max(dropped.len()))?;
    let starts = n.list(first)?;
    let mut ends = n.list(first + 1)?;
    let steps = n.list(first + 2)?;
    let steps = if n.size(steps, 0) == Some(0) { n.value(vec![1; axes.len()]) } else { steps };
    // "To the end" may be the largest 32-bit number, and the shape rules know only their own.
    if n.known(ends).is_some() {
        ends = n.select(n.less(ends, i64::from(i32::MAX))?, ends, END)?;
    }
    // `x[i]` is `i..i + 1`, so `x[-1]` ends at 0.
    let is_index = n.constant(Tensor::vector(axes.iter().map(|axis| dropped.contains(axis)).collect()));
    if !dropped.is_empty() {
        ends = n.select(n.and(is_index, n.equal(starts, -1)?)?, END, ends)?;
    }
    // Going backwards in Paddle 2, an end of -1 lies before the first element.
    if n.scope.program.generation == Generation::Pdmodel && !n.holds_sizes(steps) {
        ends = n.select(n.and(n.less(steps, 0)?, n.equal(ends, -1)?)?, i64::MIN, ends)?;
    }
    Ok([starts, ends, steps])
}

fn slice(n: &Node) -> Result<ValueId> {
    // They say which bounds are tensors.
    n.accept("infer_flags");
    let x = n.input(0)?;
    let axes = n.ints("axes")?;
    let dropped = n.ints("decrease_axis")?;
    let [starts, ends, steps] = bounds(n, 1, &axes, &dropped)?;
    let part = n.apply(Op::Slice, &[x, starts, ends, n.value(axes), steps])?;
    if dropped.is_empty() { Ok(part) } else { n.squeeze(part, dropped) }
}

/// `x[starts:ends:steps] = value`, where the bounds are the operands from `first` on.
fn set_value(n: &Node, first: usize, value: usize) -> Result<ValueId> {
    // The operand says it too.
    n.accept("dtype");
    let x = n.input(0)?;
    let axes = n.ints("axes")?;
    let shape = n.value(n.ints("shape")?);
    let value = match n.optional(value)? {
        Some(value) => n.cast(value, n.dtype(x)).inspect(|_| n.accept(VALUES))?,
        None => n.reshape_to(numbers(n, VALUES, n.dtype(x))?, &[shape])?,
    };
    let dropped = n.ints("decrease_axes")?;
    let bounds = bounds(n, first, &axes, &dropped)?;

    // Cuts down one axis at a time, and then puts each part back.
    let mut part = x;
    let mut cuts = Vec::new();
    for (index, &axis) in (0..).zip(&axes) {
        let [start, end, step] = bounds.map(|list| n.gather(list, 0, [index]));
        let start = start?;
        let end = end?;
        let step = step?;
        cuts.push((part, axis, [start, end, step]));
        part = n.apply(Op::Slice, &[part, start, end, n.value([axis]), step])?;
    }
    // The value broadcasts against the part as Python sees it.
    let added = n.ints("none_axes")?;
    let rank = n.rank(x)? as i64;
    let mut shape = vec![n.value([])];
    for axis in 0..=rank {
        shape.extend((0..).zip(&added).filter(|&(earlier, &at)| at == axis + earlier).map(|_| n.value([1])));
        if axis < rank && !dropped.contains(&axis) {
            shape.push(n.dim(part, axis)?);
        }
    }
    let filled = n.reshape_to(n.expand(value, n.concat(0, &shape)?)?, &[n.shape(part)?])?;
    cuts.into_iter().rev().try_fold(filled, |part, (whole, axis, bounds)| replace(n, whole, axis, bounds, part))
}

fn replace(n: &Node, whole: ValueId, axis: i64, [start, end, step]: [ValueId; 3], part: ValueId) -> Result<ValueId> {
    if n.known_int(step) == Some(1) {
        let before = n.slice(whole, axis, [0], start)?;
        let after = n.slice(whole, axis, n.add(n.dim(before, axis)?, n.dim(part, axis)?)?, [END])?;
        return n.reshape_to(n.concat(axis, &[before, part, after])?, &[n.shape(whole)?]);
    }
    let places = n.apply(Op::Slice, &[n.iota(n.dim(whole, axis)?)?, start, end, n.value([0]), step])?;
    let places = n.expand(n.along(places, whole, axis)?, n.shape(part)?)?;
    n.apply(Op::ScatterElements { axis: axis as isize, combine: None }, &[whole, places, part])
}

/// Into `num` equal parts, or by `sizes`, of which one may be -1 and takes the rest.
fn split(n: &Node, sizes: ValueId, axis: i64) -> Result<Results> {
    let x = n.input(0)?;
    let count = n.int_or("num", 0)?;
    let whole = n.dim(x, axis)?;
    let listed = n.fixed_size(sizes, 0)?;
    let sizes = if count > 0 {
        limits::check_nodes(count as usize)?;
        let is_even = n.known_int(whole).is_none_or(|size| size % count == 0);
        ensure!(is_even, InvalidModel, "axis {axis} does not split into {count} equal parts");
        vec![n.div(whole, count)?; count as usize]
    } else {
        n.scope.count(listed)?;
        let mut sizes = (0..listed as i64).map(|index| n.gather(sizes, 0, [index])).collect::<Result<Vec<_>>>()?;
        let total = sizes.iter().try_fold(n.value([0]), |total, &size| n.add(total, size))?;
        match (sizes.iter_mut().find(|size| n.known_int(**size) == Some(-1)), n.known_int(n.equal(total, whole)?)) {
            (Some(rest), _) => *rest = n.sub(n.sub(whole, total)?, 1)?,
            (None, Some(0)) => bail!(InvalidModel, "the sections do not add up to the size of axis {axis}"),
            (None, _) => {}
        }
        sizes
    };
    let mut start = n.value([0]);
    let part = |size| {
        let end = n.add(start, size)?;
        let part = n.slice(x, axis, std::mem::replace(&mut start, end), end)?;
        with_size(n, part, axis, size)
    };
    Ok(vec![sizes.into_iter().map(part).collect::<Result<_>>()?])
}

/// Tells the shape rules a `size` that they cannot work out, since the axis that it was cut from is dynamic.
fn with_size(n: &Node, x: ValueId, axis: i64, size: ValueId) -> Result<ValueId> {
    if n.size(x, axis).is_some() || n.known(size).is_none() {
        return Ok(x);
    }
    let axis = n.axis(x, axis)? as i64;
    n.reshape_to(x, &[n.shape_part(x, 0, axis)?, size, n.shape_part(x, axis + 1, END)?])
}

fn unbind(n: &Node) -> Result<Results> {
    let x = n.input(0)?;
    let axis = n.int_or("axis", 0)?;
    let count = match usize::try_from(n.int_or("num", 0)?) {
        Ok(count @ 1..) => count,
        _ => n.fixed_size(x, axis)?,
    };
    limits::check_nodes(count)?;
    Ok(vec![(0..count as i64).map(|index| n.gather(x, axis, index)).collect::<Result<_>>()?])
}

fn triangle(n: &Node) -> Result<ValueId> {
    let is_lower = n.flag("lower", n.kind().trim_end_matches('_') == "tril")?;
    n.triangle(n.input(0)?, n.value(n.int_or("diagonal", 0)?), !is_lower)
}
