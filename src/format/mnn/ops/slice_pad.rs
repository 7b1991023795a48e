//! Slicing, splitting and padding.

use super::lowering::Lowering::{Many, One};
use super::lowering::OperatorTable;
use super::strided_slice;
use crate::collections::CollectSmall;
use crate::error::{Result, bail, ensure};
use crate::format::builder::END;
use crate::format::mnn::node::MnnNode;
use crate::graph::{Op, PadMode, Reduction, ValueId};

pub const OPERATORS: OperatorTable = &[
    ("Crop", One(crop)),
    ("MatrixBandPart", One(band)),
    ("Padding", One(pad)),
    ("Slice", Many(split)),
    ("SliceTf", One(slice_tf)),
    ("StridedSlice", One(strided_slice::slice)),
];

/// The framework that a model came from decides what the numbers of a `Slice` mean.
const FROM_CAFFE: u8 = 0;
const FROM_TORCH: u8 = 4;

fn split(n: &MnnNode) -> Result<Vec<ValueId>> {
    let x = n.input(0)?;
    let axis = n.params.int(0, 0)?;
    let points = n.params.ints(1)?;
    let origin = n.params.byte(2, 0)?;
    let count = n.operator.outputs.len() as i64;
    let size = n.dim(x, axis)?;
    let multiples = |length: ValueId| -> Result<Vec<_>> { (1..=count).map(|part| n.mul(length, part)).collect_small() };
    let ends: Vec<_> = match (origin, &points[..], n.optional(1)) {
        (FROM_CAFFE, ..) => {
            points.iter().chain([&END]).take(count as usize).map(|&end| n.literal([end])).collect_small()
        }
        (FROM_TORCH, &[length], None) => multiples(n.literal([length]))?,
        (_, [] | [_], None) => multiples(n.div(size, count)?)?,
        (_, _, given) => {
            let lengths = if given.is_some() { n.sizes(1)? } else { n.literal(points) };
            // One length may be -1, which stands for the rest of the axis.
            let total = n.reduce(Reduction::Sum, lengths, [0], true)?;
            let rest = n.sub(n.sub(size, total)?, 1)?;
            let mut end = n.literal([0]);
            let next = |part| -> Result<_> {
                let length = n.gather(lengths, 0, [part])?;
                end = n.add(end, if n.known_int(length) == Some(-1) { rest } else { length })?;
                Ok(end)
            };
            (0..count).map(next).collect_small::<Result<Vec<_>>>()?
        }
    };
    let starts = [n.literal([0])].into_iter().chain(ends.iter().copied());
    starts.zip(&ends).map(|(start, &end)| n.slice(x, axis, start, end)).collect_small()
}

/// Slices by a start and a length for each axis. A length of -1 reaches the end.
fn slice_tf(n: &MnnNode) -> Result<ValueId> {
    let x = n.input(0)?;
    let starts = n.sizes(1)?;
    let lengths = n.sizes(2)?;
    let from_end = n.add(starts, n.shape(x)?)?;
    let starts = n.select(n.less(starts, 0)?, from_end, starts)?;
    let ends = n.select(n.less(lengths, 0)?, END, n.add(starts, lengths)?)?;
    n.apply(Op::Slice, &[x, starts, ends])
}

/// Crops the axes from a given one on to the sizes of the second input.
fn crop(n: &MnnNode) -> Result<ValueId> {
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

fn pad(n: &MnnNode) -> Result<ValueId> {
    let x = n.input(0)?;
    let pairs = n.sizes(1)?;
    let rank = n.rank(x)? as i64;
    let fill = n.optional(2).map(|fill| n.cast(n.as_scalar(fill)?, n.dtype(x))).transpose()?;
    let modes = [Some(PadMode::Constant), Some(PadMode::Reflect), None, Some(PadMode::Edge)];
    let Some(mode) = n.params.choice(0, "mode", &modes)? else { return symmetric_pad(n, x, pairs) };
    // MNN lists a pair for each axis. The operator takes all the leading pads, and then all the trailing ones.
    let order: Vec<_> = (0..2 * rank).map(|index| 2 * (index % rank) + index / rank).collect_small();
    let pads = n.gather(pairs, 0, order)?;
    n.apply_optional(Op::Pad(mode), &[Some(x), Some(pads), fill])
}

/// Symmetric padding: a reflection that repeats the edge.
fn symmetric_pad(n: &MnnNode, x: ValueId, pairs: ValueId) -> Result<ValueId> {
    (0..n.rank(x)? as i64).try_fold(x, |x, axis| {
        let before = n.gather(pairs, 0, [2 * axis])?;
        let after = n.gather(pairs, 0, [2 * axis + 1])?;
        let size = n.dim(x, axis)?;
        let added = n.add(before, after)?;
        if n.known_int(added) == Some(0) {
            return Ok(x);
        }
        let indices = n.sub(n.iota(n.add(size, added)?)?, before)?;
        let indices = n.max(indices, n.sub(-1, indices)?)?;
        let mirror = n.sub(n.mul(size, 2)?, 1)?;
        n.gather(x, axis, n.min(indices, n.sub(mirror, indices)?)?)
    })
}

/// Keeps a number of diagonals below and above the main one. A negative number keeps all on that side.
fn band(n: &MnnNode) -> Result<ValueId> {
    let x = n.input(0)?;
    ensure!(n.rank(x)? >= 2, InvalidModel, "its input is no matrix");
    let below = n.sub(n.iota_along(x, -2)?, n.iota_along(x, -1)?)?;
    let within = |distance, index| {
        let limit = n.sizes(index)?;
        n.or(n.less(limit, 0)?, n.less_or_equal(distance, limit)?)
    };
    let above = n.sub(0, below)?;
    let is_in_band = n.and(within(below, 1)?, within(above, 2)?)?;
    n.select(is_in_band, x, n.scalar_like(x, 0.0)?)
}
