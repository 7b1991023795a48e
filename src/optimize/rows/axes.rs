//! What each operator does with each axis of its inputs, and so where the batch goes.

use super::sizes::ONE;
use super::step::{COUNTS, MIXES, OBSCURE, Place, Role, Step, Verdict};
use crate::graph::{Op, resolve_axis};

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    /// Position `i` of the axis reaches only position `i` of this axis of the first output, if that has the same size.
    Kept(usize),
    /// The same, or the axis has size 1 and is repeated.
    Spread(usize),
    Mixed,
}

/// Where the first output has the batch. All stacked inputs must bring it there.
pub fn destination(step: &Step) -> Verdict<Place> {
    let mut found = None;
    for (index, input) in step.operands() {
        let Role::Stacked(place, _) = input.role else { continue };
        if step.op.is_parameter(index) {
            return Err("takes a shape or an axis from the data of a row");
        }
        let (Fate::Kept(axis) | Fate::Spread(axis)) = fate(step, index, place.axis)? else { return Err(MIXES) };
        let place = Place { axis, ..place };
        if *found.get_or_insert(place) != place {
            return Err(MIXES);
        }
    }
    found.ok_or(COUNTS)
}

/// The axes of shared inputs that run along the batch at `place` and are not repeated for each row, as
/// `(input, axis)`.
pub fn misfits(step: &Step, place: Place) -> Verdict<Vec<(usize, usize)>> {
    let mut misfits = Vec::new();
    for (index, input) in step.operands() {
        if !matches!(input.role, Role::Shared { .. }) || step.op.is_parameter(index) {
            continue;
        }
        for (axis, &dim) in step.shape(index)?.iter().enumerate() {
            let fate = fate(step, index, axis)?;
            if fate == Fate::Kept(place.axis) || (fate == Fate::Spread(place.axis) && dim != ONE) {
                misfits.push((index, axis));
            }
        }
    }
    Ok(misfits)
}

/// The fate of `axis` of input `index`, which is not a parameter. The node has passed its shape rule.
fn fate(step: &Step, index: usize, axis: usize) -> Verdict<Fate> {
    use Fate::{Kept, Mixed, Spread};
    let rank_of = |index| step.shape(index).map(<[_]>::len);
    let rank = rank_of(index)?;
    let output_rank = step.output_shape()?.len();
    let resolve = |axis: isize, rank| resolve_axis(axis as i64, rank).map_err(|_| OBSCURE);
    let from_end = rank - 1 - axis;
    let at_end = |from_end: usize| output_rank.checked_sub(from_end + 1).ok_or(OBSCURE);
    let kept_if = |is_kept: bool| if is_kept { Kept(axis) } else { Mixed };
    let without = |dropped: Vec<usize>| {
        if dropped.contains(&axis) { Mixed } else { Kept(axis - dropped.iter().filter(|&&other| other < axis).count()) }
    };
    // The number of coordinates in each index, and the number of axes that list the indices.
    let coordinates = || match step.shape(1)?.split_last() {
        Some((depth, leading)) => Ok((depth.size().ok_or(OBSCURE)?, leading.len())),
        None => Err(OBSCURE),
    };
    Ok(match step.op {
        Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Cast(_) | Op::Expand => Spread(at_end(from_end)?),
        Op::Squeeze => without(step.axes(1, rank)?),
        Op::Unsqueeze => {
            let added = step.axes(1, output_rank)?;
            (0..output_rank).filter(|axis| !added.contains(axis)).nth(axis).map_or(Mixed, Kept)
        }
        Op::Transpose { order } => order.iter().position(|&source| source == axis).map_or(Mixed, Kept),
        // Their shape rules keep a symbolic size only for an axis that they leave alone.
        Op::Slice | Op::Pad(_) | Op::Resize(_) => kept_if(index == 0),
        Op::Concat { axis: along }
        | Op::ScatterElements { axis: along, .. }
        | Op::ArgExtreme { axis: along, .. }
        | Op::Softmax { axis: along, .. }
        | Op::TopK { axis: along, .. } => kept_if(axis != resolve(*along, rank)?),
        Op::Gather { axis: along } => match resolve(*along, rank_of(0)?)? {
            along if index == 1 => Kept(along + axis),
            along if axis > along => Kept(at_end(from_end)?),
            along => kept_if(axis < along),
        },
        Op::GatherElements { axis: along } => kept_if(index == 1 || axis != resolve(*along, rank)?),
        Op::GatherNd { .. } if index == 1 => kept_if(from_end > 0),
        Op::GatherNd { batch_axes } if axis >= batch_axes + coordinates()?.0 => Kept(at_end(from_end)?),
        Op::GatherNd { batch_axes } => kept_if(axis < *batch_axes),
        Op::ScatterNd { .. } => match (index, coordinates()?) {
            (0, (depth, _)) => kept_if(axis >= depth),
            (2, (_, leading)) if axis >= leading => Kept(at_end(from_end)?),
            _ => Mixed,
        },
        Op::Reduce { keep_axes: false, .. } => without(step.axes(1, rank)?),
        Op::Reduce { .. } | Op::CumSum { .. } => kept_if(!step.axes(1, rank)?.contains(&axis)),
        Op::Normalize { axes, .. } => match at_end(from_end)? {
            to if axes.iter().any(|&along| resolve(along, output_rank) == Ok(to)) => Mixed,
            to if index == 0 => Kept(to),
            to => Spread(to),
        },
        // A factor that is a vector leaves the product without that factor's axis.
        Op::MatMul { .. } => match (index, from_end) {
            (0, 0) | (1, 1) => Mixed,
            (1, 0) if rank == 1 => Mixed,
            (1 | 2, 0) => Kept(at_end(0)?),
            (0 | 1, _) => match from_end - usize::from(rank_of(1 - index)? == 1) {
                0 => Kept(at_end(0)?),
                from_end => Spread(at_end(from_end)?),
            },
            _ => Spread(at_end(from_end)?),
        },
        Op::Conv { .. } if index == 3 || (index, axis) == (0, 0) => Spread(at_end(from_end)?),
        Op::Conv { .. } => Mixed,
        Op::ConvTranspose { .. } | Op::ResizePicture(_) => kept_if((index, axis) == (0, 0)),
        Op::Pool { .. } => kept_if(axis < 2),
        Op::Attention { .. } => match (index, from_end) {
            (_, 0) | (1 | 2, 1) => Mixed,
            (0, 1) => Kept(at_end(1)?),
            _ => Spread(at_end(from_end)?),
        },
        Op::Recurrent(_) if matches!((index, axis), (0 | 5 | 6, 1) | (4, 0)) => Kept(2),
        Op::Recurrent(_) => Mixed,
        // These have rules of their own.
        Op::Shape | Op::Reshape { .. } | Op::Range | Op::Random { .. } => Mixed,
        Op::NonZero | Op::NonMaxSuppression { .. } => return Err("gives one list for all the rows of a batch"),
        Op::If { .. } => return Err("chooses a branch for all the rows of a batch"),
    })
}
