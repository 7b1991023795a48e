//! Finds where a reshape puts the batch. A reshape moves no element, so the batch must keep its place in the flat
//! order.

use super::roles::{BatchAxis, DEPENDS_ON_BATCH_SIZE, NodeView, ProofResult};
use super::sizes::ONE;
use crate::graph::{Dim, Symbols};

const RESHAPE_MIXES_ROWS: &str = "reshapes in a way that may not keep the rows of a batch apart";

/// Returns the output's batch axis. `batch_entry` is the entry of the new shape that is a multiple of N, if there is
/// one.
pub fn destination(view: &mut NodeView, allow_zero: bool, batch_entry: Option<usize>) -> ProofResult<BatchAxis> {
    if view.batched(1).is_some() {
        return Err("takes a shape from the data of a row");
    }
    let (from, _) = view.batched(0).ok_or(DEPENDS_ON_BATCH_SIZE)?;
    let old = view.shape(0)?;
    let new = view.output_shape()?;
    let entries = view.entries(1)?;
    let axis = new.iter().position(|&dim| view.involves_batch(dim)).ok_or(RESHAPE_MIXES_ROWS)?;

    // The shape rule tells what holds if the reshape succeeds. The reshape must also succeed for every N.
    let grows = match batch_entry {
        Some(batch_entry) => batch_entry == axis,
        None => matches!(entries[axis], Dim::Fixed(-1 | 0)),
    };
    let may_copy_batch = !allow_zero
        && from.axis != axis
        && entries.get(from.axis).is_some_and(|&entry| entry != Dim::Fixed(-1) && entry != new[from.axis]);
    if !grows || may_copy_batch {
        return Err(RESHAPE_MIXES_ROWS);
    }

    // The sizes on one side of the batch decide those on the other, so one side may have sizes that are not known.
    let size = new[axis];
    let batch = view.batch;
    let symbols = &mut *view.symbols;
    let outer = symbols.ratio(&[&old[..from.axis], &[from.outer]].concat(), &new[..axis]).or_else(|| {
        let inner = symbols.ratio(&old[from.axis..], &[&new[axis + 1..], &[from.outer, batch]].concat())?;
        symbols.ratio(&[size], &[inner, batch])
    });
    let outer = outer.filter(|&outer| symbols.ratio(&[size], &[outer, batch]).is_some()).ok_or(RESHAPE_MIXES_ROWS)?;
    Ok(BatchAxis { axis, outer, size })
}

/// Chooses the axis of `new`, a shape for one row, that should take the batch which `old` has at `from`.
///
/// Between two axes, the batch could end the first or start the second. It starts the second, as in `[L,N*heads,64]`,
/// unless that axis holds the features, as in `[L*N,C]`.
pub fn choose_axis(symbols: &mut Symbols, old: &[Dim], from: BatchAxis, new: &[Dim]) -> Option<usize> {
    let before = [&old[..from.axis], &[from.outer]].concat();
    let rank = |axis: usize| {
        let outer = symbols.ratio(&before, &new[..axis])?;
        symbols.ratio(&[new[axis]], &[outer])?;
        let is_features = axis + 1 == new.len();
        let is_one = new[axis] == ONE;
        // The earlier a drawback is listed, the more it weighs.
        let drawbacks = [!is_one, is_one && axis != from.axis, is_features, outer != ONE];
        Some((drawbacks, axis))
    };
    (0..new.len()).filter_map(rank).min().map(|(_, axis)| axis)
}
