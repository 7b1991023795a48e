//! Maps each axis of an operator's inputs to an axis of its output, and so finds where the batch goes.

use super::roles::{BatchAxis, BatchRole, DEPENDS_ON_BATCH_SIZE, MIXES_ROWS, NodeView, ProofResult, UNKNOWN_SHAPE};
use super::sizes::ONE;
use crate::graph::{Op, resolve_axis};

#[derive(Clone, Copy, PartialEq)]
enum AxisMapping {
    /// Position `i` of the axis reaches only position `i` of this axis of the first output, if that has the same size.
    Kept(usize),
    /// Like `Kept`, unless the axis has size 1 and is broadcast.
    Broadcast(usize),
    Mixed,
}

/// Returns the batch axis of the first output. All batched inputs must agree on it.
pub fn destination(view: &NodeView) -> ProofResult<BatchAxis> {
    let mut found = None;
    for (index, input) in view.operands() {
        let BatchRole::Batched(batch_axis, _) = input.role else { continue };
        if view.op.is_parameter(index) {
            return Err("takes a shape or an axis from the data of a row");
        }
        let (AxisMapping::Kept(axis) | AxisMapping::Broadcast(axis)) = mapping(view, index, batch_axis.axis)? else {
            return Err(MIXES_ROWS);
        };
        let batch_axis = BatchAxis { axis, ..batch_axis };
        if *found.get_or_insert(batch_axis) != batch_axis {
            return Err(MIXES_ROWS);
        }
    }
    found.ok_or(DEPENDS_ON_BATCH_SIZE)
}

/// Lists, as `(input, axis)`, the axes of invariant inputs that run along `batch_axis` and are not broadcast to each
/// row.
pub fn unbroadcast_axes(view: &NodeView, batch_axis: BatchAxis) -> ProofResult<Vec<(usize, usize)>> {
    let mut unbroadcast_axes = Vec::new();
    for (index, input) in view.operands() {
        if !matches!(input.role, BatchRole::Invariant { .. }) || view.op.is_parameter(index) {
            continue;
        }
        for (axis, &dim) in view.shape(index)?.iter().enumerate() {
            let mapping = mapping(view, index, axis)?;
            if mapping == AxisMapping::Kept(batch_axis.axis)
                || (mapping == AxisMapping::Broadcast(batch_axis.axis) && dim != ONE)
            {
                unbroadcast_axes.push((index, axis));
            }
        }
    }
    Ok(unbroadcast_axes)
}

/// Maps `axis` of input `index`, which is not a parameter. The node has passed its shape rule.
fn mapping(view: &NodeView, index: usize, axis: usize) -> ProofResult<AxisMapping> {
    use AxisMapping::{Broadcast, Kept, Mixed};
    let rank_of = |index| view.shape(index).map(<[_]>::len);
    let rank = rank_of(index)?;
    let output_rank = view.output_shape()?.len();
    let resolve = |axis: isize, rank| resolve_axis(axis as i64, rank).map_err(|_| UNKNOWN_SHAPE);
    let from_end = rank - 1 - axis;
    let at_end = |from_end: usize| output_rank.checked_sub(from_end + 1).ok_or(UNKNOWN_SHAPE);
    let kept_if = |is_kept: bool| if is_kept { Kept(axis) } else { Mixed };
    let without = |dropped: Vec<usize>| {
        if dropped.contains(&axis) { Mixed } else { Kept(axis - dropped.iter().filter(|&&other| other < axis).count()) }
    };
    // This gives the number of coordinates in each index, and the number of axes that list the indices.
    let coordinates = || match view.shape(1)?.split_last() {
        Some((depth, leading)) => Ok((depth.size().ok_or(UNKNOWN_SHAPE)?, leading.len())),
        None => Err(UNKNOWN_SHAPE),
    };
    Ok(match view.op {
        Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Cast(_) | Op::Expand => Broadcast(at_end(from_end)?),
        Op::Squeeze => without(view.axes(1, rank)?),
        Op::Unsqueeze => {
            let added = view.axes(1, output_rank)?;
            (0..output_rank).filter(|axis| !added.contains(axis)).nth(axis).map_or(Mixed, Kept)
        }
        Op::Transpose { order } => order.iter().position(|&source| source == axis).map_or(Mixed, Kept),
        // The shape rules of these operators keep a symbolic size only for an axis that they leave alone.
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
        Op::Reduce { keep_axes: false, .. } => without(view.axes(1, rank)?),
        Op::Reduce { .. } | Op::CumSum { .. } => kept_if(!view.axes(1, rank)?.contains(&axis)),
        Op::Normalize { axes, .. } => match at_end(from_end)? {
            to if axes.iter().any(|&along| resolve(along, output_rank) == Ok(to)) => Mixed,
            to if index == 0 => Kept(to),
            to => Broadcast(to),
        },
        // If an operand is a vector, the result lacks that operand's axis.
        Op::MatMul { .. } => match (index, from_end) {
            (0, 0) | (1, 1) => Mixed,
            (1, 0) if rank == 1 => Mixed,
            (1 | 2, 0) => Kept(at_end(0)?),
            (0 | 1, _) => match from_end - usize::from(rank_of(1 - index)? == 1) {
                0 => Kept(at_end(0)?),
                from_end => Broadcast(at_end(from_end)?),
            },
            _ => Broadcast(at_end(from_end)?),
        },
        Op::Conv { .. } if index == 3 || (index, axis) == (0, 0) => Broadcast(at_end(from_end)?),
        Op::Conv { .. } => Mixed,
        Op::ConvTranspose { .. } | Op::ResizePicture(_) => kept_if((index, axis) == (0, 0)),
        Op::Pool { .. } => kept_if(axis < 2),
        Op::Attention { .. } => match (index, from_end) {
            (_, 0) | (1 | 2, 1) => Mixed,
            (0, 1) => Kept(at_end(1)?),
            _ => Broadcast(at_end(from_end)?),
        },
        Op::Recurrent(_) if matches!((index, axis), (0 | 5 | 6, 1) | (4, 0)) => Kept(2),
        Op::Recurrent(_) | Op::Dequantize(_) | Op::VarlenAttention { .. } => Mixed,
        // `requests` gives each request a range of its own. It needs the rows of one to lie together.
        Op::QuantizeDynamic { .. } => kept_if(view.batched(0).is_some_and(|(batch_axis, _)| batch_axis.outer == ONE)),
        // These have rules of their own.
        Op::Shape | Op::Reshape { .. } | Op::Range | Op::Random { .. } => Mixed,
        Op::NonZero | Op::NonMaxSuppression { .. } => return Err("gives one list for all the rows of a batch"),
        Op::If { .. } => return Err("chooses a branch for all the rows of a batch"),
        Op::Loop { .. } => return Err("takes one number of steps for all the rows of a batch"),
    })
}
