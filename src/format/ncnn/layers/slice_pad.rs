//! Slicing and padding: `Slice`, `Crop`, `CopyTo` and `Padding`.

use super::lowering::LayerTable;
use super::lowering::Lowering::{Many, One};
use crate::collections::CollectSmall;
use crate::error::{Result, bail, ensure};
use crate::format::builder::END;
use crate::format::ncnn::expression;
use crate::format::ncnn::layer::{NamedAxis, NcnnLayer};
use crate::format::ncnn::params::AUTO;
use crate::graph::{Op, PadMode, ValueId};

pub const LAYERS: LayerTable =
    &[("CopyTo", One(copy_to)), ("Crop", One(crop)), ("Padding", One(padding)), ("Slice", Many(slice))];

/// The parameters that hold the offsets along C, D, H and W.
const OFFSET_IDS: [u8; 4] = [2, 13, 1, 0];

/// Splits an axis into pieces, given their lengths or the indices at which to split.
fn slice(l: &NcnnLayer) -> Result<Vec<ValueId>> {
    let x = l.input(0)?;
    let lengths = l.params.ints(0)?;
    let indices = l.params.ints(2)?;
    let count = l.top_count;
    let axis = l.blob_axis(x, l.params.int(1, 0)?)?;
    let enough = if indices.is_empty() { lengths.len() >= count } else { indices.len() + 1 >= count };
    ensure!(enough, InvalidModel, "it does not say where each of its {count} outputs ends");
    let size = l.dim(x, axis)?;
    let mut start = l.literal([0]);
    let mut pieces = Vec::new();
    for index in 0..count {
        let end = match (&indices[..], index + 1 == count) {
            ([], _) if lengths[index] == AUTO => {
                let share = l.div(l.sub(size, start)?, (count - index) as i64)?;
                l.add(start, share)?
            }
            ([], _) => l.add(start, lengths[index])?,
            (_, true) => size,
            _ => from_start(l, indices[index], size)?,
        };
        check_span(l, x, axis, start, end)?;
        pieces.push(l.slice(x, axis, start, end)?);
        start = end;
    }
    Ok(pieces)
}

/// Resolves a negative `index` against `size`.
fn from_start(l: &NcnnLayer, index: i64, size: ValueId) -> Result<ValueId> {
    if index < 0 { l.add(size, index) } else { Ok(l.literal([index])) }
}

/// Refuses a range that is known to be empty or out of bounds.
fn check_span(l: &NcnnLayer, x: ValueId, axis: i64, start: ValueId, end: ValueId) -> Result<()> {
    if let (Some(start), Some(end)) = (l.known_int(start), l.known_int(end)) {
        let fits = 0 <= start && start < end && l.known_size(x, axis).is_none_or(|size| end <= size as i64);
        ensure!(fits, InvalidModel, "{start}..{end} is no part of axis {} of its input", axis - 1);
    }
    Ok(())
}

fn crop(l: &NcnnLayer) -> Result<ValueId> {
    const SIZE_IDS: [u8; 4] = [5, 14, 4, 3];
    const MARGIN_IDS: [u8; 4] = [8, 15, 7, 6];
    l.params.ignore(&[OFFSET_IDS, SIZE_IDS, MARGIN_IDS].concat());
    let list = |expression_id, id| {
        let plain: Vec<_> = l.params.ints(id)?.into_iter().take(5).map(|number| l.literal([number])).collect_small();
        Ok(expression::evaluate(l, expression_id)?.unwrap_or(plain))
    };
    let mut x = l.input(0)?;
    let starts = list(19, 9)?;
    let ends = list(20, 10)?;
    let axes = list(21, 11)?;
    if !starts.is_empty() && !ends.is_empty() {
        return crop_ranges(l, x, &starts, &ends, &axes);
    }
    let reference = (l.input_count() > 1).then(|| l.input(1)).transpose()?;
    ensure!(l.params.int(0, 0)? != AUTO, Unsupported, "a region that is read from a blob (0=-233) is not supported");
    let dims = l.blob_dims(x)?;
    for (axis, &name) in (1..).zip(NamedAxis::all(dims)) {
        let offset = l.params.at_least(0, OFFSET_IDS[name as usize], 0)? as i64;
        let end = match reference {
            Some(reference) if name == NamedAxis::C && l.blob_dims(reference)? != dims => continue,
            Some(reference) => l.add(l.named_axis_size(reference, name)?, offset)?,
            None => {
                let margin = l.params.at_least(0, MARGIN_IDS[name as usize], 0)?;
                let limit = l.sub(l.dim(x, axis)?, margin as i64)?;
                match l.params.int(SIZE_IDS[name as usize], 0)? {
                    AUTO => limit,
                    size @ 1.. => l.min(limit, offset + size)?,
                    size => bail!(InvalidModel, "it cannot crop axis {} to a size of {size}", axis - 1),
                }
            }
        };
        check_span(l, x, axis, l.literal([offset]), end)?;
        x = l.slice(x, axis, [offset], end)?;
    }
    Ok(x)
}

/// Slices as NumPy does, except that an end of 0 means the end of the axis.
fn crop_ranges(
    l: &NcnnLayer,
    mut x: ValueId,
    starts: &[ValueId],
    ends: &[ValueId],
    axes: &[ValueId],
) -> Result<ValueId> {
    let count = if axes.is_empty() { starts.len() } else { axes.len() };
    ensure!(
        count <= 4 && starts.len() == count && ends.len() == count,
        InvalidModel,
        "its starts, ends and axes do not pair up"
    );
    for (index, (&start, &end)) in starts.iter().zip(ends).enumerate() {
        let Some(axis) = axes.get(index).map_or(Some(index as i64), |&axis| l.known_int(axis)) else {
            bail!(Unsupported, "the axes must be known when the model loads");
        };
        let start = l.select(l.equal(start, AUTO)?, 0, start)?;
        let is_open = l.or(l.equal(end, AUTO)?, l.equal(end, 0)?)?;
        let end = l.select(is_open, END, end)?;
        x = l.slice(x, l.blob_axis(x, axis)?, start, end)?;
    }
    Ok(x)
}

/// Writes the second input over a part of the first.
fn copy_to(l: &NcnnLayer) -> Result<ValueId> {
    l.params.ignore(&OFFSET_IDS);
    // The ends, which pnnx may write, follow from the second input.
    l.params.ignore(&[10]);
    let dims = l.blob_dims(l.input(0)?)?;
    let starts = l.params.ints(9)?;
    let axes = l.params.ints(11)?;
    let blobs = l.same_batch(&[l.input(0)?, l.with_dims(l.input(1)?, dims)?])?;
    let mut offsets = vec![0; dims];
    if starts.is_empty() {
        for (offset, &name) in offsets.iter_mut().zip(NamedAxis::all(dims)) {
            *offset = l.params.at_least(0, OFFSET_IDS[name as usize], 0)? as i64;
        }
    }
    for (index, &start) in starts.iter().enumerate() {
        let axis = l.blob_axis(blobs[0], axes.get(index).copied().unwrap_or(index as i64))?;
        offsets[axis as usize - 1] = if start == AUTO { 0 } else { start };
    }
    paste(l, blobs[0], blobs[1], 1, &offsets)
}

/// Writes `part` into `whole`. Both have the same sizes before `axis`, and `offsets` apply to the axes from there on.
fn paste(l: &NcnnLayer, whole: ValueId, part: ValueId, axis: i64, offsets: &[i64]) -> Result<ValueId> {
    let [offset, inner @ ..] = offsets else { return Ok(part) };
    let start = from_start(l, *offset, l.dim(whole, axis)?)?;
    let end = l.add(start, l.dim(part, axis)?)?;
    check_span(l, whole, axis, start, end)?;
    let middle = paste(l, l.slice(whole, axis, start, end)?, part, axis + 1, inner)?;
    l.concat(axis, &[l.slice(whole, axis, [0], start)?, middle, l.slice(whole, axis, end, [END])?])
}

fn padding(l: &NcnnLayer) -> Result<ValueId> {
    let x = l.input(0)?;
    let fill = l.params.float(5, 0.0)?;
    let channels = l.params.at_least(0, 6, 0)?;
    let mode = l.params.choice(4, 0, &[PadMode::Constant, PadMode::Edge, PadMode::Reflect])?;
    // The pads "front" and "behind" apply to the channels, or to the depth if the blob has one.
    let amounts = |ids: [u8; 3]| -> Result<Vec<_>> {
        ids.iter().map(|&id| Ok(l.params.at_least(0, id, 0)? as i64)).collect_small()
    };
    let count = l.blob_dims(x)?.min(3);
    let before = amounts([7, 0, 2])?;
    let after = amounts([8, 1, 3])?;
    let pads = l.literal([&before[3 - count..], &after[3 - count..]].concat());
    let axes = l.literal(Vec::from_iter(-(count as i64)..0));
    let pad = |x, fill: f32| l.apply(Op::Pad(mode), &[x, pads, l.literal(fill), axes]);
    let fills = (channels > 0).then(|| l.raw_weights(&[channels])).transpose()?;
    match fills.filter(|_| count == 3 && mode == PadMode::Constant) {
        Some(fills) => {
            let border = pad(l.expand(0.0, l.shape_slice(x, 1, END)?)?, 1.0)?;
            l.add(pad(x, 0.0)?, l.mul(border, l.align_to_axis(fills, x, 1)?)?)
        }
        None => pad(x, fill),
    }
}
