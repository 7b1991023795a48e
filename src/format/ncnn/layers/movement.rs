//! Shapes and data movement: reshape, permute, concat, tile and shuffles.

use super::input::SIZE_IDS;
use super::lowering::LayerTable;
use super::lowering::Lowering::{Many, Map, One};
use crate::collections::CollectSmall;
use crate::error::{Result, bail, ensure};
use crate::format::ncnn::expression;
use crate::format::ncnn::layer::{NamedAxis, NcnnLayer};
use crate::format::ncnn::params::AUTO;
use crate::graph::{ValueId, resolve_axis};

pub const LAYERS: LayerTable = &[
    ("Concat", One(concat)),
    ("DeepCopy", Map(|_, x| Ok(x))),
    ("Diag", One(diag)),
    ("ExpandDims", One(expand_dims)),
    ("Flatten", One(|l| l.flatten(l.input(0)?, 1))),
    ("Flip", One(flip)),
    ("Noop", Many(|l| Ok(l.all_inputs()?.iter().copied().take(l.top_count).collect_small()))),
    ("Permute", One(permute)),
    ("PixelShuffle", One(pixel_shuffle)),
    ("Reorg", One(reorg)),
    ("Reshape", One(reshape)),
    ("ShuffleChannel", One(shuffle_channel)),
    ("Split", Many(|l| Ok(vec![l.input(0)?; l.top_count]))),
    ("Squeeze", One(squeeze)),
    ("Tile", One(tile)),
];

/// As a `Reshape`'s batch axis, this value says that the shape has none and the batch size is 1.
const NO_BATCH: i64 = 233;

fn concat(l: &NcnnLayer) -> Result<ValueId> {
    let axis = l.blob_axis(l.input(0)?, l.params.int(0, 0)?)?;
    l.concat(axis, &l.same_batch(l.all_inputs()?)?)
}

fn reshape(l: &NcnnLayer) -> Result<ValueId> {
    l.params.forbid(3, "the permuting reshape of older versions")?;
    l.params.ignore(&SIZE_IDS);
    let x = l.input(0)?;
    let mut sizes = expression::evaluate(l, 6)?.unwrap_or_default();
    if sizes.is_empty() {
        let stated = [0, 1, 2, 11].iter().take_while(|&&id| l.params.int(id, AUTO) != Ok(AUTO)).count();
        ensure!(stated > 0, InvalidModel, "it states no size");
        for &name in NamedAxis::all(stated).iter().rev() {
            sizes.push(l.literal([l.params.int(SIZE_IDS[name as usize], AUTO)?]));
        }
    }
    sizes.reverse();
    let input_batch_axis = l.params.int(12, NO_BATCH)?;
    let output_batch_axis = l.params.int(13, NO_BATCH)?;
    if input_batch_axis != NO_BATCH || output_batch_axis != NO_BATCH {
        return reshape_batch(l, x, &sizes, input_batch_axis, output_batch_axis);
    }
    check_dims(sizes.len())?;
    let mut shape = vec![l.dim(x, 0)?];
    for (&size, &name) in sizes.iter().zip(NamedAxis::all(sizes.len())) {
        shape.push(if l.known_int(size) == Some(0) { l.named_axis_size(x, name)? } else { size });
    }
    l.reshape_to(x, &shape)
}

/// A reshape that includes the batch, which counts as axis `from` of the input and as axis `to` of the output.
fn reshape_batch(l: &NcnnLayer, x: ValueId, sizes: &[ValueId], from: i64, to: i64) -> Result<ValueId> {
    check_dims(sizes.len() - usize::from(to != NO_BATCH))?;
    let x = if from == NO_BATCH { l.squeeze(x, [0])? } else { l.move_axis(x, 0, from)? };
    let y = l.reshape(x, l.concat(0, sizes)?)?;
    if to == NO_BATCH { l.unsqueeze(y, [0]) } else { l.move_axis(y, to, 0) }
}

fn check_dims(dims: usize) -> Result<()> {
    ensure!((1..=4).contains(&dims), InvalidModel, "its output would have {dims} dimensions; a blob has 1 to 4");
    Ok(())
}

/// ncnn numbers the permutations in lexicographic order, with the outermost axis first.
fn permute(l: &NcnnLayer) -> Result<ValueId> {
    let x = l.input(0)?;
    let number = l.params.at_least(0, 0, 0)?;
    let dims = l.blob_dims(x)?;
    let orders = |axes: usize| (1..=axes).product::<usize>();
    if dims == 1 {
        return Ok(x);
    }
    ensure!(number < orders(dims), InvalidModel, "there is no order {number} of {dims} dimensions");
    let mut unplaced: Vec<_> = (1..=dims).collect_small();
    let mut order = vec![0];
    for later in (0..dims).rev() {
        order.push(unplaced.remove(number / orders(later) % (later + 1)));
    }
    l.transpose(x, order)
}

fn expand_dims(l: &NcnnLayer) -> Result<ValueId> {
    for id in [0, 1, 2, 11] {
        l.params.forbid(id, "the flag that older versions have for an axis")?;
    }
    let x = l.input(0)?;
    let axes = l.params.ints(3)?;
    let dims = l.blob_dims(x)? + axes.len();
    check_dims(dims)?;
    let axes = axes.iter().map(|&axis| resolve_axis(axis, dims).map(|axis| axis as i64 + 1));
    l.unsqueeze(x, axes.collect_small::<Result<Vec<_>>>()?)
}

/// ncnn drops a named axis only if its size is 1, but ranks must be known at load time. So a dynamic axis is dropped if
/// the layer names only some axes, and kept if the layer names them all.
fn squeeze(l: &NcnnLayer) -> Result<ValueId> {
    let x = l.input(0)?;
    let flags = SIZE_IDS.iter().map(|&id| l.params.flag(id)).collect_small::<Result<Vec<_>>>()?;
    let listed = l.params.ints(3)?.iter().map(|&axis| l.blob_axis(x, axis)).collect_small::<Result<Vec<_>>>()?;
    let names = NamedAxis::all(l.blob_dims(x)?);
    let mut axes = Vec::new();
    for (axis, &name) in (1..).zip(names) {
        let is_named = if listed.is_empty() { flags[name as usize] } else { listed.contains(&axis) };
        if is_named {
            axes.push(axis);
        }
    }
    let names_only_some = axes.len() < names.len();
    axes.retain(|&axis| l.known_size(x, axis).map_or(names_only_some, |size| size == 1));
    axes.truncate(names.len() - 1);
    if axes.is_empty() { Ok(x) } else { l.squeeze(x, axes) }
}

fn flip(l: &NcnnLayer) -> Result<ValueId> {
    l.params.ints(0)?.iter().try_fold(l.input(0)?, |x, &axis| l.flip(x, vec![l.blob_axis(x, axis)?]))
}

fn tile(l: &NcnnLayer) -> Result<ValueId> {
    let axis = l.params.int(0, 0)?;
    let times = l.params.at_least(1, 1, 1)?;
    let listed = l.params.ints(2)?;
    ensure!(
        listed.len() <= 4 && listed.iter().all(|&times| times > 0),
        InvalidModel,
        "it cannot repeat {listed:?} times"
    );
    let x = l.with_dims(l.input(0)?, listed.len())?;
    let mut repeats = [vec![1; l.rank(x)? - listed.len()], listed.clone()].concat();
    if listed.is_empty() {
        repeats[l.blob_axis(x, axis)? as usize] = times as i64;
    }
    l.tile(x, l.literal(repeats))
}

fn block(l: &NcnnLayer) -> Result<i64> {
    Ok(l.params.at_least(1, 0, 1)? as i64)
}

fn pixel_shuffle(l: &NcnnLayer) -> Result<ValueId> {
    let channel_major = l.params.choice(1, 0, &[true, false])?;
    l.depth_to_space(l.input_with_dims(0, 3)?, block(l)?, channel_major)
}

/// Space to depth. Rows and columns that do not fill a block are dropped.
fn reorg(l: &NcnnLayer) -> Result<ValueId> {
    let block = block(l)?;
    let trim = |x, axis| {
        let blocks = l.div(l.dim(x, axis)?, block)?;
        l.slice(x, axis, [0], l.mul(blocks, block)?)
    };
    let x = trim(trim(l.input_with_dims(0, 3)?, 2)?, 3)?;
    let channel_major = l.params.choice(1, 0, &[true, false])?;
    l.space_to_depth(x, block, channel_major)
}

fn shuffle_channel(l: &NcnnLayer) -> Result<ValueId> {
    let x = l.input(0)?;
    let groups = block(l)?;
    ensure!(l.blob_dims(x)? >= 3, InvalidModel, "its input has no channels");
    let split = if l.params.flag(1)? { [-1, groups] } else { [groups, -1] };
    l.shuffle_channels(x, &[l.literal(split)])
}

/// Turns a vector into a diagonal matrix, or extracts the diagonal of a matrix.
fn diag(l: &NcnnLayer) -> Result<ValueId> {
    let x = l.input(0)?;
    let offset = l.params.int(0, 0)?;
    let down = (-offset).max(0);
    let right = offset.max(0);
    match l.blob_dims(x)? {
        1 => {
            let row = l.unsqueeze(l.pad_axis(x, 1, [l.literal([right]), l.literal([down])], 0.0)?, [1])?;
            let columns = l.iota_along(row, 2)?;
            let diagonal_columns = l.add(l.unsqueeze(columns, [1])?, offset)?;
            l.select(l.equal(diagonal_columns, columns)?, row, 0.0)
        }
        2 => {
            let height = l.dim(x, 1)?;
            let width = l.dim(x, 2)?;
            let length = l.min(l.sub(height, down)?, l.sub(width, right)?)?;
            let steps = l.iota(length)?;
            let row_starts = l.mul(l.add(steps, down)?, width)?;
            let indices = l.add(row_starts, l.add(steps, right)?)?;
            l.gather(l.flatten(x, 1)?, 1, indices)
        }
        dims => bail!(InvalidModel, "its input has {dims} dimensions, not 1 or 2"),
    }
}
