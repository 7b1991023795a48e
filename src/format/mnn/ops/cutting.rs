//! Slices, splits and pads.

use super::Lowering::{Many, One};
use super::{Rows, strided};
use crate::error::{Result, bail, ensure};
use crate::format::builder::END;
use crate::format::mnn::node::Node;
use crate::graph::{Op, PadMode, Reduction, ValueId};

pub const OPERATORS: Rows = &[
    ("Crop", One(crop)),
    ("MatrixBandPart", One(band)),
    ("Padding", One(pad)),
    ("Slice", Many(split)),
    ("SliceTf", One(window)),
    ("StridedSlice", One(strided::slice)),
];

/// Where a model came from decides what the numbers of a `Slice` mean.
const FROM_CAFFE: u8 = 0;
const FROM_TORCH: u8 = 4;

fn split(n: &Node) -> Result<Vec<ValueId>> {
    let x = n.input(0)?;
    let axis = n.params.int(0, 0)?;
    let points = n.params.ints(1)?;
    let origin = n.params.byte(2, 0)?;
    let count = n.operator.outputs.len() as i64;
    let size = n.dim(x, axis)?;
    let multiples = |length: ValueId| (1..=count).map(|part| n.mul(length, part)).collect::<Result<Vec<_>>>();
    let ends = match (origin, &points[..], n.optional(1)) {
        (FROM_CAFFE, ..) => points.iter().chain([&END]).take(count as usize).map(|&end| n.value([end])).collect(),
        (FROM_TORCH, &[length], None) => multiples(n.value([length]))?,
        (_, [] | [_], None) => multiples(n.div(size, count)?)?,
        (_, _, given) => {
            let lengths = if given.is_some() { n.sizes(1)? } else { n.value(points) };
            // One length may be -1, for what the others leave.
            let rest = n.sub(n.sub(size, n.reduce(Reduction::Sum, lengths, [0], true)?)?, 1)?;
            let mut end = n.value([0]);
            let next = |part| {
                let length = n.gather(lengths, 0, [part])?;
                end = n.add(end, if n.known_int(length) == Some(-1) { rest } else { length })?;
                Ok(end)
            };
            (0..count).map(next).collect::<Result<_>>()?
        }
    };
    let starts = [n.value([0])].into_iter().chain(ends.iter().copied());
    starts.zip(&ends).map(|(start, &end)| n.slice(x, axis, start, end)).collect()
}

/// A start and a length for each axis. A length of -1 reaches the end.
fn window(n: &Node) -> Result<ValueId> {
    let x = n.input(0)?;
    let starts = n.sizes(1)?;
    let lengths = n.sizes(2)?;
    let starts = n.select(n.less(starts, 0)?, n.add(starts, n.shape(x)?)?, starts)?;
    n.apply(Op::Slice, &[x, starts, n.select(n.less(lengths, 0)?, END, n.add(starts, lengths)?)?])
}

/// From an axis on, the sizes of the second input.
fn crop(n: &Node) -> Result<ValueId> {
    let x = n.input(0)?;
    let like = n.input(1)?;
    let offsets = n.params.ints(1)?;
    let first = n.axis(x, n.params.int(0, 2)?)?;
    (first..n.rank(x)?).try_fold(x, |x, axis| {
        let offset = match offsets[..] {
            [] => 0,
            [offset] => offset,
            _ if axis - first < offsets.len() => offsets[axis - first],
            _ => bail!(InvalidModel, "it has no offset for axis {axis}"),
        };
        n.slice(x, axis as i64, [offset], n.add(n.dim(like, axis as i64)?, offset)?)
    })
}

fn pad(n: &Node) -> Result<ValueId> {
    let x = n.input(0)?;
    let pairs = n.sizes(1)?;
    let rank = n.rank(x)? as i64;
    let fill = n.optional(2).map(|fill| n.cast(n.scalar(fill)?, n.dtype(x))).transpose()?;
    let modes = [Some(PadMode::Constant), Some(PadMode::Reflect), None, Some(PadMode::Edge)];
    let Some(mode) = n.params.choice(0, "mode", &modes)? else { return mirror(n, x, pairs) };
    let order = (0..2).flat_map(|side| (0..rank).map(move |axis| 2 * axis + side));
    Ok(n.node(Op::Pad(mode), &[Some(x), Some(n.gather(pairs, 0, Vec::from_iter(order))?), fill])?[0])
}

/// Reflection that repeats the edge.
fn mirror(n: &Node, x: ValueId, pairs: ValueId) -> Result<ValueId> {
    (0..n.rank(x)? as i64).try_fold(x, |x, axis| {
        let before = n.gather(pairs, 0, [2 * axis])?;
        let after = n.gather(pairs, 0, [2 * axis + 1])?;
        let size = n.dim(x, axis)?;
        let added = n.add(before, after)?;
        if n.known_int(added) == Some(0) {
            return Ok(x);
        }
        let places = n.sub(n.iota(n.add(size, added)?)?, before)?;
        let places = n.max(places, n.sub(-1, places)?)?;
        n.gather(x, axis, n.min(places, n.sub(n.sub(n.mul(size, 2)?, 1)?, places)?)?)
    })
}

/// So many diagonals below and above the main one, or all if the number is negative.
fn band(n: &Node) -> Result<ValueId> {
    let x = n.input(0)?;
    ensure!(n.rank(x)? >= 2, InvalidModel, "its input is no matrix");
    let below = n.sub(n.positions(x, -2)?, n.positions(x, -1)?)?;
    let within = |distance, index| {
        let limit = n.sizes(index)?;
        n.or(n.less(limit, 0)?, n.less_or_equal(distance, limit)?)
    };
    n.select(n.and(within(below, 1)?, within(n.sub(0, below)?, 2)?)?, x, n.like(x, 0.0)?)
}
