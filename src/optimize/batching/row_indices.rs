//! Tracks the row indices that `Range(N)` gives, on which no output may depend. They have one harmless use: a row looks
//! up its own part of a tensor, as in `mask[arange(N), arange(L)]`. Exporters write that as a `GatherNd`, or as a
//! `Gather` of `n * L + position` from the flattened tensor.

use super::roles::{BatchAxis, BatchRole, DEPENDS_ON_BATCH_SIZE, NodeView, ProofResult, ProvenValue, RowContents};
use super::sizes::{ONE, entries};
use crate::graph::{Binary, Dim, Op, resolve_axis};
use crate::tensor::DType;

const DEPENDS_ON_ROW_INDEX: &str = "depends on a row's position in the batch";

pub fn range(view: &NodeView) -> ProofResult<BatchRole> {
    let is_count = [Dim::Fixed(0), view.batch, ONE]
        .iter()
        .enumerate()
        .all(|(index, &expected)| view.entries(index).is_ok_and(|entries| entries == [expected]));
    if !is_count || view.output.dtype != DType::I64 {
        return Err(DEPENDS_ON_BATCH_SIZE);
    }
    Ok(BatchRole::Batched(
        BatchAxis { axis: 0, outer: ONE, size: view.batch },
        RowContents::RowIndices { stride: ONE, offset: false },
    ))
}

/// Returns true if a node with only invariant inputs gives positions.
pub fn gives_positions(view: &NodeView) -> bool {
    match view.op {
        Op::Range => view.entries(0) == Ok(vec![Dim::Fixed(0)]) && view.entries(2) == Ok(vec![ONE]),
        op => (rearranges(op) || matches!(op, Op::Slice)) && view.input(0).is_some_and(holds_positions),
    }
}

/// Returns the batch axis of the result, if the node is a lookup in which each row reads only its own part.
pub fn lookup(view: &mut NodeView) -> Option<BatchAxis> {
    let ((table, RowContents::Data), (batch_axis, indices)) = (view.batched(0)?, view.batched(1)?) else { return None };
    match (view.op, indices) {
        (Op::GatherNd { batch_axes: 0 }, RowContents::Coordinates) => {
            (table.axis == 0 && table.size == view.batch).then_some(batch_axis)
        }
        // All rows have the same offsets. One that reaches into the next row takes the last row out of range, so the
        // batch fails as each row alone does.
        (&Op::Gather { axis }, RowContents::RowIndices { stride, .. }) => {
            let axis = resolve_axis(axis as i64, view.shape(0).ok()?.len()).ok()?;
            let size = view.symbols.ratio(&[view.batch, stride], &[])?;
            (table == BatchAxis { axis, outer: ONE, size })
                .then_some(BatchAxis { axis: axis + batch_axis.axis, ..batch_axis })
        }
        _ => None,
    }
}

/// Returns the row contents of the batched output of any other node.
pub fn row_contents(view: &mut NodeView) -> ProofResult<RowContents> {
    let is_plain = |index| view.batched(index).is_none_or(|(_, row_contents)| row_contents == RowContents::Data);
    let mut numbered = (0..view.inputs.len()).filter(|&index| !is_plain(index));
    let Some(index) = numbered.next() else { return Ok(RowContents::Data) };
    let is_alone = numbered.next().is_none();
    let Some((_, numbers @ RowContents::RowIndices { stride, offset })) = view.batched(index) else {
        return Err(DEPENDS_ON_ROW_INDEX);
    };
    match view.op {
        op if rearranges(op) => Ok(numbers),
        Op::Binary(function @ (Binary::Add | Binary::Sub | Binary::Mul | Binary::Min | Binary::Max)) => {
            let other = view.input(1 - index).filter(|other| matches!(other.role, BatchRole::Invariant { .. }));
            let stride = match (function, other.and_then(|other| entries(&other.fact)).as_deref()) {
                (Binary::Add, _) if other.is_some_and(holds_positions) => Some(stride),
                (Binary::Mul, Some(&[factor])) if !offset => view.symbols.ratio(&[stride, factor], &[]),
                _ => None,
            };
            Ok(stride.map_or(RowContents::Unknown, |stride| RowContents::RowIndices {
                stride,
                offset: *function == Binary::Add,
            }))
        }
        &Op::Concat { axis } if index == 0 && is_alone && stride == ONE && !offset => {
            let shape = view.shape(0)?;
            let is_first_column = resolve_axis(axis as i64, shape.len()).is_ok_and(|axis| shape[axis..] == [ONE]);
            if is_first_column { Ok(RowContents::Coordinates) } else { Err(DEPENDS_ON_ROW_INDEX) }
        }
        _ => Err(DEPENDS_ON_ROW_INDEX),
    }
}

fn rearranges(op: &Op) -> bool {
    matches!(op, Op::Reshape { .. } | Op::Squeeze | Op::Unsqueeze | Op::Transpose { .. } | Op::Expand)
}

/// A negative offset would count from the end in a row alone, and reach the row before it in a batch.
fn holds_positions(value: &ProvenValue) -> bool {
    /// Bounds both the time spent on a constant, and its elements, so that no sum of them wraps.
    const MAX_POSITION: usize = 1 << 14;
    let small =
        value.fact.constant().filter(|tensor| tensor.len() <= MAX_POSITION).and_then(|tensor| tensor.as_slice().ok());
    matches!(value.role, BatchRole::Invariant { holds_positions: true, .. })
        || small.is_some_and(|numbers: &[i64]| numbers.iter().all(|number| (0..=MAX_POSITION as i64).contains(number)))
}
