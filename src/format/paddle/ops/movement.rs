//! Shapes and data movement: reshape, transpose, concat, expand, tile and roll.

use super::lowering::Lowering::{Many, One};
use super::lowering::OperatorTable;
use crate::collections::CollectSmall;
use crate::error::{Result, ensure};
use crate::format::builder::END;
use crate::format::limits;
use crate::format::paddle::node::PaddleNode;
use crate::format::paddle::scope::TensorLists;
use crate::graph::{Binary, ValueId, resolve_axis};
use crate::tensor::DType;

pub const OPERATORS: OperatorTable = &[
    ("broadcast_tensors", "X", Many(|n| Ok(vec![broadcast(n, &n.some_tensors(0)?)?]))),
    ("channel_shuffle/channel_shuffle|shuffle_channel", "X", One(channel_shuffle)),
    ("concat", "X AxisTensor|axis", One(concat)),
    ("expand/expand_v2", "X Shape|expand_shapes_tensor|shape", One(expand)),
    ("expand_as/expand_as_v2", "X Y", One(expand_as)),
    ("flatten/flatten_contiguous_range", "X", One(flatten)),
    ("/flatten|flatten2", "X", One(|n| n.flatten(n.input(0)?, n.int_or("axis", 1)?))),
    ("flip", "X", One(|n| n.flip(n.input(0)?, n.ints("axis")?))),
    ("meshgrid", "X", Many(meshgrid)),
    ("pixel_shuffle", "X", One(|n| n.on_image(&|x| n.depth_to_space(x, n.positive("upscale_factor", 1)?, true)))),
    ("pixel_unshuffle", "X", One(|n| n.on_image(&|x| n.space_to_depth(x, n.positive("downscale_factor", 1)?, true)))),
    ("repeat_interleave", "X", One(repeat_interleave)),
    ("reshape/reshape|reshape2", "X ShapeTensor|Shape|shape", One(|n| n.reshape(n.input(0)?, n.int_vector(1)?))),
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

/// Broadcasts `parts` to their common shape.
pub fn broadcast(n: &PaddleNode, parts: &[ValueId]) -> Result<Vec<ValueId>> {
    let whole = parts.iter().try_fold(n.literal(0), |whole, &part| n.expand(whole, n.shape(part)?))?;
    parts.iter().map(|&part| n.expand(part, n.shape(whole)?)).collect_small()
}

fn channel_shuffle(n: &PaddleNode) -> Result<ValueId> {
    let groups = n.positive("groups|group", 1)?;
    n.on_image(&|x| n.shuffle_channels(x, &[n.literal([groups]), n.div(n.dim(x, 1)?, groups)?]))
}

fn concat(n: &PaddleNode) -> Result<ValueId> {
    n.concat(n.required_int(1, 0)?, &n.some_tensors(0)?)
}

/// Paddle's shape arithmetic mixes `I32` and `I64`, so such parts are widened.
fn stack(n: &PaddleNode) -> Result<ValueId> {
    let mut parts = n.some_tensors(0)?;
    if parts.iter().any(|&part| n.dtype(part) == DType::I64) {
        for part in parts.iter_mut().filter(|part| n.dtype(**part) == DType::I32) {
            *part = n.cast(*part, DType::I64)?;
        }
    }
    n.stack(n.int_or("axis", 0)?, &parts)
}

/// Broadcasts operand 0 to `shape`, in which -1 keeps the operand's size.
fn expand_to(n: &PaddleNode, shape: ValueId) -> Result<ValueId> {
    n.expand(n.input(0)?, n.select(n.equal(shape, -1)?, 1, shape)?)
}

fn expand(n: &PaddleNode) -> Result<ValueId> {
    expand_to(n, n.int_vector(1)?)
}

fn expand_as(n: &PaddleNode) -> Result<ValueId> {
    let stated = n.literal(n.ints("target_shape")?);
    expand_to(n, n.optional(1)?.map_or(Ok(stated), |other| n.shape(other))?)
}

fn flatten(n: &PaddleNode) -> Result<ValueId> {
    let x = n.with_rank(n.input(0)?, 1)?;
    let start = n.axis(x, n.int_or("start_axis", 1)?)? as i64;
    let stop = n.axis(x, n.int_or("stop_axis", 1)?)? as i64;
    ensure!(start <= stop, InvalidModel, "it starts at axis {start} and stops at axis {stop}");
    n.merge_axes(x, start, stop + 1)
}

fn meshgrid(n: &PaddleNode) -> Result<TensorLists> {
    let vectors = n.some_tensors(0)?;
    limits::check_rank(vectors.len())?;
    let sizes = vectors.iter().map(|&vector| n.count_elements(vector, 0, END)).collect_small::<Result<Vec<_>>>()?;
    let shape = n.concat(0, &sizes)?;
    let spread = |(axis, &vector): (usize, &ValueId)| {
        let along_axis = [vec![-1], vec![1; vectors.len() - axis - 1]].concat();
        n.expand(n.reshape(vector, along_axis)?, shape)
    };
    Ok(vec![vectors.iter().enumerate().map(spread).collect_small::<Result<Vec<_>>>()?])
}

fn repeat_interleave(n: &PaddleNode) -> Result<ValueId> {
    // `output_size` only repeats the size that results.
    n.ignore_attributes("output_size");
    let x = n.input(0)?;
    let repeats = n.positive("repeats|Repeats", 1)?;
    let axis = n.axis(x, n.int_or("axis|dim", 0)?)? as i64;
    let mut spread = vec![1; n.rank(x)? - axis as usize];
    spread[0] = repeats;
    let parts = [n.shape_slice(x, 0, axis)?, n.mul(n.dim(x, axis)?, repeats)?, n.shape_slice(x, axis + 1, END)?];
    n.reshape_to(n.expand(n.unsqueeze(x, [axis + 1])?, spread)?, &parts)
}

/// Without an axis, the flattened tensor is rolled.
fn roll(n: &PaddleNode) -> Result<ValueId> {
    let x = n.input(0)?;
    let shifts = n.int_vector(1)?;
    let axes = n.ints("axis")?;
    let along = |x, (index, axis): (i64, i64)| {
        let size = n.dim(x, axis)?;
        let shift = n.binary(Binary::Mod, n.gather(shifts, 0, [index])?, n.max(size, 1)?)?;
        let split = n.sub(size, shift)?;
        n.concat(axis, &[n.slice(x, axis, split, [END])?, n.slice(x, axis, [0], split)?])
    };
    let rolled = if axes.is_empty() { along(n.reshape(x, [-1])?, (0, 0)) } else { (0..).zip(axes).try_fold(x, along) };
    n.reshape_to(rolled?, &[n.shape(x)?])
}

/// Paddle keeps a named axis whose size is not 1. A dynamic axis is dropped if it is named, and kept if no axis is
/// named.
fn squeeze(n: &PaddleNode) -> Result<ValueId> {
    let x = n.input(0)?;
    let named = n.required_ints(1)?;
    let rank = n.rank(x)?;
    let named = named.into_iter().map(|axis| resolve_axis(axis, rank.max(1))).collect_small::<Result<Vec<_>>>()?;
    let is_dropped = |&axis: &i64| match n.known_size(x, axis) {
        size if named.is_empty() => size == Some(1),
        size => named.contains(&(axis as usize)) && size.is_none_or(|size| size == 1),
    };
    let axes: Vec<_> = (0..rank as i64).filter(is_dropped).collect_small();
    if axes.is_empty() { Ok(x) } else { n.squeeze(x, axes) }
}

/// The axes are inserted one after another, so each refers to the result of the one before.
fn unsqueeze(n: &PaddleNode) -> Result<ValueId> {
    n.required_ints(1)?.into_iter().try_fold(n.input(0)?, |x, axis| n.unsqueeze(x, [axis]))
}

/// If the shape and the repeats differ in length, the shorter gets leading ones.
fn tile(n: &PaddleNode) -> Result<ValueId> {
    let x = n.input(0)?;
    let repeats = n.int_vector(1)?;
    let count = n.required_size(repeats, 0)?;
    limits::check_rank(count)?;
    let ones = n.literal(vec![1; n.rank(x)?.saturating_sub(count)]);
    n.tile(n.with_rank(x, count)?, n.concat(0, &[ones, repeats])?)
}

fn transpose(n: &PaddleNode) -> Result<ValueId> {
    // `data_format` is only a hint for oneDNN.
    n.ignore_attributes("data_format");
    let x = n.input(0)?;
    n.transpose(x, n.ints("perm|axis")?.into_iter().map(|axis| n.axis(x, axis)).collect_small::<Result<Vec<_>>>()?)
}
