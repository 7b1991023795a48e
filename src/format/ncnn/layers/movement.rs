//! Layers that copy, reshape or reorder.

use super::Lowering::{Many, Map, One};
use super::Table;
use super::source::SIZE_IDS;
use crate::error::{Result, bail, ensure};
use crate::format::ncnn::expression;
use crate::format::ncnn::layer::{Layer, Side};
use crate::format::ncnn::params::AUTO;
use crate::graph::{ValueId, resolve_axis};

pub const LAYERS: Table = &[
    ("Concat", One(concat)),
    ("DeepCopy", Map(|_, x| Ok(x))),
    ("Diag", One(diag)),
    ("ExpandDims", One(expand_dims)),
    ("Flatten", One(|l| l.flatten(l.input(0)?, 1))),
    ("Flip", One(flip)),
    ("Noop", Many(|l| Ok(l.all_inputs()?.iter().copied().take(l.top_count).collect()))),
    ("Permute", One(permute)),
    ("PixelShuffle", One(|l| l.depth_to_space(l.input_with(0, 3)?, block(l)?, l.params.choice(1, 0, &[true, false])?))),
    ("Reorg", One(reorg)),
    ("Reshape", One(reshape)),
    ("ShuffleChannel", One(shuffle_channel)),
    ("Split", Many(|l| Ok(vec![l.input(0)?; l.top_count]))),
    ("Squeeze", One(squeeze)),
    ("Tile", One(tile)),
];

/// As the place of the batch among a `Reshape`'s sizes: there is none, and the batch is 1.
const NO_BATCH: i64 = 233;

fn concat(l: &Layer) -> Result<ValueId> {
    l.concat(l.blob_axis(l.input(0)?, l.params.int(0, 0)?)?, &l.same_batch(l.all_inputs()?)?)
}

fn reshape(l: &Layer) -> Result<ValueId> {
    l.params.forbid(3, "the permuting reshape of older versions")?;
    l.params.accept(&SIZE_IDS);
    let x = l.input(0)?;
    let mut sizes = expression::evaluate(l, 6)?.unwrap_or_default();
    if sizes.is_empty() {
        let stated = [0, 1, 2, 11].iter().take_while(|&&id| l.params.int(id, AUTO) != Ok(AUTO)).count();
        ensure!(stated > 0, InvalidModel, "it states no size");
        for &side in Side::all(stated).iter().rev() {
            sizes.push(l.value([l.params.int(SIZE_IDS[side as usize], AUTO)?]));
        }
    }
    sizes.reverse();
    match [l.params.int(12, NO_BATCH)?, l.params.int(13, NO_BATCH)?] {
        [NO_BATCH, NO_BATCH] => {}
        [from, to] => return reshape_batch(l, x, &sizes, from, to),
    }
    check_dims(sizes.len())?;
    let mut shape = vec![l.dim(x, 0)?];
    for (&size, &side) in sizes.iter().zip(Side::all(sizes.len())) {
        shape.push(if l.known_int(size) == Some(0) { l.side(x, side)? } else { size });
    }
    l.reshape_to(x, &shape)
}

/// A reshape that takes in the batch, which counts as axis `from` of the input and axis `to` of the output.
fn reshape_batch(l: &Layer, x: ValueId, sizes: &[ValueId], from: i64, to: i64) -> Result<ValueId> {
    check_dims(sizes.len() - usize::from(to != NO_BATCH))?;
    let x = if from == NO_BATCH { l.squeeze(x, [0])? } else { l.move_axis(x, 0, from)? };
    let y = l.reshape(x, l.concat(0, sizes)?)?;
    if to == NO_BATCH { l.unsqueeze(y, [0]) } else { l.move_axis(y, to, 0) }
}

fn check_dims(dims: usize) -> Result<()> {
    ensure!((1..=4).contains(&dims), InvalidModel, "its output would have {dims} dimensions; a blob has 1 to 4");
    Ok(())
}

/// Orders are numbered as they would be sorted, each written from the outermost axis in.
fn permute(l: &Layer) -> Result<ValueId> {
    let x = l.input(0)?;
    let number = l.params.at_least(0, 0, 0)?;
    let dims = l.blob_dims(x)?;
    let orders = |axes: usize| (1..=axes).product::<usize>();
    if dims == 1 {
        return Ok(x);
    }
    ensure!(number < orders(dims), InvalidModel, "there is no order {number} of {dims} dimensions");
    let mut unplaced: Vec<_> = (1..=dims).collect();
    let picks = (0..dims).rev().map(|later| unplaced.remove(number / orders(later) % (later + 1)));
    l.transpose(x, Vec::from_iter([0].into_iter().chain(picks)))
}

fn expand_dims(l: &Layer) -> Result<ValueId> {
    [0, 1, 2, 11].iter().try_for_each(|&id| l.params.forbid(id, "the flag that older versions have for an axis"))?;
    let x = l.input(0)?;
    let axes = l.params.ints(3)?;
    let dims = l.blob_dims(x)? + axes.len();
    check_dims(dims)?;
    let axes = axes.iter().map(|&axis| Ok(resolve_axis(axis, dims)? as i64 + 1));
    l.unsqueeze(x, axes.collect::<Result<Vec<_>>>()?)
}

/// ncnn drops a named axis only if it is 1, but a rank cannot wait for a request. So an axis of unknown size is taken
/// to be 1 if it is singled out, and to be more if every axis is named.
fn squeeze(l: &Layer) -> Result<ValueId> {
    let x = l.input(0)?;
    let flags = SIZE_IDS.iter().map(|&id| l.params.flag(id)).collect::<Result<Vec<_>>>()?;
    let mut axes = l.params.ints(3)?.iter().map(|&axis| l.blob_axis(x, axis)).collect::<Result<Vec<_>>>()?;
    let sides = Side::all(l.blob_dims(x)?);
    if axes.is_empty() {
        axes.extend((1..).zip(sides).filter_map(|(axis, &side)| flags[side as usize].then_some(axis)));
    }
    axes.sort_unstable();
    axes.dedup();
    let singled_out = axes.len() < sides.len();
    axes.retain(|&axis| l.size(x, axis).map_or(singled_out, |size| size == 1));
    axes.truncate(sides.len() - 1);
    if axes.is_empty() { Ok(x) } else { l.squeeze(x, axes) }
}

fn flip(l: &Layer) -> Result<ValueId> {
    l.params.ints(0)?.iter().try_fold(l.input(0)?, |x, &axis| l.flip(x, vec![l.blob_axis(x, axis)?]))
}

fn tile(l: &Layer) -> Result<ValueId> {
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
    l.tile(x, l.value(repeats))
}

fn block(l: &Layer) -> Result<i64> {
    Ok(l.params.at_least(1, 0, 1)? as i64)
}

/// Rows and columns that fill no block are dropped.
fn reorg(l: &Layer) -> Result<ValueId> {
    let block = block(l)?;
    let trim = |x, axis| l.slice(x, axis, [0], l.mul(l.div(l.dim(x, axis)?, block)?, block)?);
    l.space_to_depth(trim(trim(l.input_with(0, 3)?, 2)?, 3)?, block, l.params.choice(1, 0, &[true, false])?)
}

fn shuffle_channel(l: &Layer) -> Result<ValueId> {
    let x = l.input(0)?;
    let groups = block(l)?;
    ensure!(l.blob_dims(x)? >= 3, InvalidModel, "its input has no channels");
    let split = if l.params.flag(1)? { [-1, groups] } else { [groups, -1] };
    l.shuffle_channels(x, &[l.value(split)])
}

/// Makes a vector the diagonal of a square, or takes a matrix's.
fn diag(l: &Layer) -> Result<ValueId> {
    let x = l.input(0)?;
    let offset = l.params.int(0, 0)?;
    let down = (-offset).max(0);
    let right = offset.max(0);
    match l.blob_dims(x)? {
        1 => {
            let row = l.unsqueeze(l.pad_axis(x, 1, [l.value([right]), l.value([down])], 0.0)?, [1])?;
            let columns = l.positions(row, 2)?;
            l.select(l.equal(l.add(l.unsqueeze(columns, [1])?, offset)?, columns)?, row, 0.0)
        }
        2 => {
            let height = l.dim(x, 1)?;
            let width = l.dim(x, 2)?;
            let steps = l.iota(l.min(l.sub(height, down)?, l.sub(width, right)?)?)?;
            l.gather(l.flatten(x, 1)?, 1, l.add(l.mul(l.add(steps, down)?, width)?, l.add(steps, right)?)?)
        }
        dims => bail!(InvalidModel, "its input has {dims} dimensions, not 1 or 2"),
    }
}
