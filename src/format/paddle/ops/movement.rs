//! Operators that rearrange elements in a pattern that does not depend on them.

use super::Lowering::{Many, One};
use super::Table;
use crate::error::{Result, ensure};
use crate::format::builder::END;
use crate::format::limits;
use crate::format::paddle::node::Node;
use crate::format::paddle::signature::Results;
use crate::graph::{Binary, ValueId, resolve_axis};
use crate::tensor::DType;

pub const OPERATORS: Table = &[
    ("broadcast_tensors", "X", Many(|n| Ok(vec![broadcast(n, &n.some_tensors(0)?)?]))),
    ("channel_shuffle/channel_shuffle|shuffle_channel", "X", One(channel_shuffle)),
    ("concat", "X AxisTensor|axis", One(concat)),
    ("expand/expand_v2", "X Shape|expand_shapes_tensor|shape", One(expand)),
    ("expand_as/expand_as_v2", "X Y", One(expand_as)),
    ("flatten/flatten_contiguous_range", "X", One(flatten)),
    ("/flatten|flatten2", "X", One(|n| n.flatten(n.input(0)?, n.int_or("axis", 1)?))),
    ("flip", "X", One(|n| n.flip(n.input(0)?, n.ints("axis")?))),
    ("meshgrid", "X", Many(meshgrid)),
    ("pixel_shuffle", "X", One(|n| n.on_image(|x| n.depth_to_space(x, n.positive("upscale_factor", 1)?, true)))),
    ("pixel_unshuffle", "X", One(|n| n.on_image(|x| n.space_to_depth(x, n.positive("downscale_factor", 1)?, true)))),
    ("repeat_interleave", "X", One(repeat_interleave)),
    ("reshape/reshape|reshape2", "X ShapeTensor|Shape|shape", One(|n| n.reshape(n.input(0)?, n.list(1)?))),
    ("roll", "X ShiftsTensor|shifts", One(roll)),
    ("squeeze/squeeze|squeeze2", "X axes", One(squeeze)),
    ("stack", "X > Y", One(stack)),
    (
        "tile/tile|expand",
        "X RepeatTimes|repeat_times_tensor|repeat_times|ExpandTimes|expand_times_tensor|expand_times",
        One(tile),
    ),
    ("transpose/transpose|transpose2", "X", One(transpose)),
    ("unsqueeze/unsqueeze|unsqueeze2", "X AxesTensorList|AxesTensor|axes", One(unsqueeze)),
];

/// Expands each of `parts` to the shape that they have together.
pub fn broadcast(n: &Node, parts: &[ValueId]) -> Result<Vec<ValueId>> {
    let whole = parts.iter().try_fold(n.value(0), |whole, &part| n.expand(whole, n.shape(part)?))?;
    parts.iter().map(|&part| n.expand(part, n.shape(whole)?)).collect()
}

fn channel_shuffle(n: &Node) -> Result<ValueId> {
    let groups = n.positive("groups|group", 1)?;
    n.on_image(|x| n.shuffle_channels(x, &[n.value([groups]), n.div(n.dim(x, 1)?, groups)?]))
}

fn concat(n: &Node) -> Result<ValueId> {
    n.concat(n.fixed_or(1, 0)?, &n.some_tensors(0)?)
}

/// Shape arithmetic mixes the two widths of integers.
fn stack(n: &Node) -> Result<ValueId> {
    let mut parts = n.some_tensors(0)?;
    if parts.iter().any(|&part| n.dtype(part) == DType::I64) {
        for part in parts.iter_mut().filter(|part| n.dtype(**part) == DType::I32) {
            *part = n.cast(*part, DType::I64)?;
        }
    }
    n.stack(n.int_or("axis", 0)?, &parts)
}

/// A size of -1 keeps the operand's.
fn expand_to(n: &Node, shape: ValueId) -> Result<ValueId> {
    n.expand(n.input(0)?, n.select(n.equal(shape, -1)?, 1, shape)?)
}

fn expand(n: &Node) -> Result<ValueId> {
    expand_to(n, n.list(1)?)
}

fn expand_as(n: &Node) -> Result<ValueId> {
    let stated = n.value(n.ints("target_shape")?);
    expand_to(n, n.optional(1)?.map_or(Ok(stated), |other| n.shape(other))?)
}

fn flatten(n: &Node) -> Result<ValueId> {
    let x = n.with_rank(n.input(0)?, 1)?;
    let start = n.axis(x, n.int_or("start_axis", 1)?)? as i64;
    let stop = n.axis(x, n.int_or("stop_axis", 1)?)? as i64;
    ensure!(start <= stop, InvalidModel, "it starts at axis {start} and stops at axis {stop}");
    n.merge_axes(x, start, stop + 1)
}

fn meshgrid(n: &Node) -> Result<Results> {
    let vectors = n.some_tensors(0)?;
    limits::check_rank(vectors.len())?;
    let shape = n.concat(0, &vectors.iter().map(|&vector| n.count(vector, 0, END)).collect::<Result<Vec<_>>>()?)?;
    let spread = |(axis, &vector): (usize, &ValueId)| {
        n.expand(n.reshape(vector, [&[-1][..], &vec![1; vectors.len() - axis - 1]].concat())?, shape)
    };
    Ok(vec![vectors.iter().enumerate().map(spread).collect::<Result<_>>()?])
}

fn repeat_interleave(n: &Node) -> Result<ValueId> {
    // It only says the size that follows.
    n.accept("output_size");
    let x = n.input(0)?;
    let repeats = n.positive("repeats|Repeats", 1)?;
    let axis = n.axis(x, n.int_or("axis|dim", 0)?)? as i64;
    let mut spread = vec![1; n.rank(x)? - axis as usize];
    spread[0] = repeats;
    let parts = [n.shape_part(x, 0, axis)?, n.mul(n.dim(x, axis)?, repeats)?, n.shape_part(x, axis + 1, END)?];
    n.reshape_to(n.expand(n.unsqueeze(x, [axis + 1])?, spread)?, &parts)
}

/// With no axis, all the elements roll as one row.
fn roll(n: &Node) -> Result<ValueId> {
    let x = n.input(0)?;
    let shifts = n.list(1)?;
    let axes = n.ints("axis")?;
    let along = |x, (index, axis): (i64, i64)| {
        let size = n.dim(x, axis)?;
        let cut = n.sub(size, n.binary(Binary::Mod, n.gather(shifts, 0, [index])?, n.max(size, 1)?)?)?;
        n.concat(axis, &[n.slice(x, axis, cut, [END])?, n.slice(x, axis, [0], cut)?])
    };
    let rolled = if axes.is_empty() { along(n.reshape(x, [-1])?, (0, 0)) } else { (0..).zip(axes).try_fold(x, along) };
    n.reshape_to(rolled?, &[n.shape(x)?])
}

/// Paddle keeps a named axis whose size is not 1. One that is dynamic is taken to be 1 if it is named, and else kept.
fn squeeze(n: &Node) -> Result<ValueId> {
    let x = n.input(0)?;
    let named = n.fixed_list(1)?;
    let rank = n.rank(x)?;
    let named = named.into_iter().map(|axis| resolve_axis(axis, rank.max(1))).collect::<Result<Vec<_>>>()?;
    let goes = |&axis: &i64| match n.size(x, axis) {
        size if named.is_empty() => size == Some(1),
        size => named.contains(&(axis as usize)) && size.is_none_or(|size| size == 1),
    };
    let axes = Vec::from_iter((0..rank as i64).filter(goes));
    if axes.is_empty() { Ok(x) } else { n.squeeze(x, axes) }
}

/// Each axis counts in the result of the one before.
fn unsqueeze(n: &Node) -> Result<ValueId> {
    n.fixed_list(1)?.into_iter().try_fold(n.input(0)?, |x, axis| n.unsqueeze(x, [axis]))
}

/// The shorter of the shape and the repeats is filled up with leading ones.
fn tile(n: &Node) -> Result<ValueId> {
    let x = n.input(0)?;
    let repeats = n.list(1)?;
    let count = n.fixed_size(repeats, 0)?;
    limits::check_rank(count)?;
    let ones = n.value(vec![1; n.rank(x)?.saturating_sub(count)]);
    n.tile(n.with_rank(x, count)?, n.concat(0, &[ones, repeats])?)
}

fn transpose(n: &Node) -> Result<ValueId> {
    // It is a hint for one library.
    n.accept("data_format");
    let x = n.input(0)?;
    n.transpose(x, n.ints("perm|axis")?.into_iter().map(|axis| n.axis(x, axis)).collect::<Result<Vec<_>>>()?)
}
