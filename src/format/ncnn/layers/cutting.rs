//! Layers that take a part of a blob, replace one, or add a border.

use super::Lowering::{Many, One};
use super::Table;
use crate::error::{Result, bail, ensure};
use crate::format::builder::END;
use crate::format::ncnn::expression;
use crate::format::ncnn::layer::{Layer, Side};
use crate::format::ncnn::params::AUTO;
use crate::graph::{Op, PadMode, ValueId};

pub const LAYERS: Table =
    &[("CopyTo", One(copy_to)), ("Crop", One(crop)), ("Padding", One(padding)), ("Slice", Many(slice))];

/// The parameters that hold the offsets of the sides C, D, H and W.
const OFFSET_IDS: [u8; 4] = [2, 13, 1, 0];

/// Cuts an axis into pieces, given their lengths or the places between them.
fn slice(l: &Layer) -> Result<Vec<ValueId>> {
    let x = l.input(0)?;
    let lengths = l.params.ints(0)?;
    let places = l.params.ints(2)?;
    let count = l.top_count;
    let axis = l.blob_axis(x, l.params.int(1, 0)?)?;
    let enough = if places.is_empty() { lengths.len() >= count } else { places.len() + 1 >= count };
    ensure!(enough, InvalidModel, "it does not say where each of its {count} outputs ends");
    let size = l.dim(x, axis)?;
    let mut start = l.value([0]);
    let piece = |index: usize| {
        let end = match (&places[..], index + 1 == count) {
            ([], _) if lengths[index] == AUTO => l.add(start, l.div(l.sub(size, start)?, (count - index) as i64)?)?,
            ([], _) => l.add(start, lengths[index])?,
            (_, true) => size,
            _ => from_start(l, places[index], size)?,
        };
        check_span(l, x, axis, start, end)?;
        l.slice(x, axis, std::mem::replace(&mut start, end), end)
    };
    (0..count).map(piece).collect()
}

fn from_start(l: &Layer, place: i64, size: ValueId) -> Result<ValueId> {
    if place < 0 { l.add(size, place) } else { Ok(l.value([place])) }
}

/// Refuses a span that is known to be empty or to overhang the axis.
fn check_span(l: &Layer, x: ValueId, axis: i64, start: ValueId, end: ValueId) -> Result<()> {
    if let (Some(start), Some(end)) = (l.known_int(start), l.known_int(end)) {
        let fits = 0 <= start && start < end && l.size(x, axis).is_none_or(|size| end <= size as i64);
        ensure!(fits, InvalidModel, "{start}..{end} is no part of axis {} of its input", axis - 1);
    }
    Ok(())
}

fn crop(l: &Layer) -> Result<ValueId> {
    const SIZE_IDS: [u8; 4] = [5, 14, 4, 3];
    const MARGIN_IDS: [u8; 4] = [8, 15, 7, 6];
    l.params.accept(&[OFFSET_IDS, SIZE_IDS, MARGIN_IDS].concat());
    let list = |expression_id, id| {
        let plain: Vec<_> = l.params.ints(id)?.into_iter().take(5).map(|number| l.value([number])).collect();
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
    for (axis, &side) in (1..).zip(Side::all(dims)) {
        let offset = l.params.at_least(0, OFFSET_IDS[side as usize], 0)? as i64;
        let end = match reference {
            Some(reference) if side == Side::C && l.blob_dims(reference)? != dims => continue,
            Some(reference) => l.add(l.side(reference, side)?, offset)?,
            None => {
                let limit = l.sub(l.dim(x, axis)?, l.params.at_least(0, MARGIN_IDS[side as usize], 0)? as i64)?;
                match l.params.int(SIZE_IDS[side as usize], 0)? {
                    AUTO => limit,
                    size @ 1.. => l.min(limit, offset + size)?,
                    size => bail!(InvalidModel, "it cannot crop axis {} to a size of {size}", axis - 1),
                }
            }
        };
        check_span(l, x, axis, l.value([offset]), end)?;
        x = l.slice(x, axis, [offset], end)?;
    }
    Ok(x)
}

/// As in NumPy, except that an end of 0 is the axis's own.
fn crop_ranges(l: &Layer, mut x: ValueId, starts: &[ValueId], ends: &[ValueId], axes: &[ValueId]) -> Result<ValueId> {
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
        let end = l.select(l.or(l.equal(end, AUTO)?, l.equal(end, 0)?)?, END, end)?;
        x = l.slice(x, l.blob_axis(x, axis)?, start, end)?;
    }
    Ok(x)
}

/// Writes the second input over a part of the first.
fn copy_to(l: &Layer) -> Result<ValueId> {
    l.params.accept(&OFFSET_IDS);
    // The ends, which pnnx may write, follow from the second input.
    l.params.accept(&[10]);
    let dims = l.blob_dims(l.input(0)?)?;
    let starts = l.params.ints(9)?;
    let axes = l.params.ints(11)?;
    let blobs = l.same_batch(&[l.input(0)?, l.with_dims(l.input(1)?, dims)?])?;
    let mut offsets = vec![0; dims];
    if starts.is_empty() {
        for (offset, &side) in offsets.iter_mut().zip(Side::all(dims)) {
            *offset = l.params.at_least(0, OFFSET_IDS[side as usize], 0)? as i64;
        }
    }
    for (index, &start) in starts.iter().enumerate() {
        let axis = l.blob_axis(blobs[0], axes.get(index).copied().unwrap_or(index as i64))?;
        offsets[axis as usize - 1] = if start == AUTO { 0 } else { start };
    }
    paste(l, blobs[0], blobs[1], 1, &offsets)
}

/// `whole` and `part` agree in their axes before `axis`, and `offsets` are for the rest.
fn paste(l: &Layer, whole: ValueId, part: ValueId, axis: i64, offsets: &[i64]) -> Result<ValueId> {
    let [offset, inner @ ..] = offsets else { return Ok(part) };
    let start = from_start(l, *offset, l.dim(whole, axis)?)?;
    let end = l.add(start, l.dim(part, axis)?)?;
    check_span(l, whole, axis, start, end)?;
    let middle = paste(l, l.slice(whole, axis, start, end)?, part, axis + 1, inner)?;
    l.concat(axis, &[l.slice(whole, axis, [0], start)?, middle, l.slice(whole, axis, end, [END])?])
}

fn padding(l: &Layer) -> Result<ValueId> {
    let x = l.input(0)?;
    let fill = l.params.float(5, 0.0)?;
    let channels = l.params.at_least(0, 6, 0)?;
    let mode = l.params.choice(4, 0, &[PadMode::Constant, PadMode::Edge, PadMode::Reflect])?;
    // Front and behind are for the channels, or for the depth if there is one.
    let amounts =
        |ids: [u8; 3]| ids.iter().map(|&id| Ok(l.params.at_least(0, id, 0)? as i64)).collect::<Result<Vec<_>>>();
    let count = l.blob_dims(x)?.min(3);
    let pads = l.value([&amounts([7, 0, 2])?[3 - count..], &amounts([8, 1, 3])?[3 - count..]].concat());
    let axes = l.value(Vec::from_iter(-(count as i64)..0));
    let pad = |x, fill: f32| l.apply(Op::Pad(mode), &[x, pads, l.value(fill), axes]);
    let fills = (channels > 0).then(|| l.plain(&[channels])).transpose()?;
    match fills.filter(|_| count == 3 && mode == PadMode::Constant) {
        Some(fills) => {
            let border = pad(l.expand(0.0, l.shape_part(x, 1, END)?)?, 1.0)?;
            l.add(pad(x, 0.0)?, l.mul(border, l.along(fills, x, 1)?)?)
        }
        None => pad(x, fill),
    }
}
