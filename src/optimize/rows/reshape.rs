//! Where a reshape puts the batch. It moves no element, so the batch must keep its place in the flat order.

use super::sizes::ONE;
use super::step::{COUNTS, Place, Step, Verdict};
use crate::graph::{Dim, Symbols};

const LOSES: &str = "reshapes in a way that may not keep the rows of a batch apart";

/// `counted` is the entry of the new shape that is a multiple of N, if there is one.
pub fn destination(step: &mut Step, allow_zero: bool, counted: Option<usize>) -> Verdict<Place> {
    if step.stacked(1).is_some() {
        return Err("takes a shape from the data of a row");
    }
    let (from, _) = step.stacked(0).ok_or(COUNTS)?;
    let old = step.shape(0)?;
    let new = step.output_shape()?;
    let entries = step.entries(1)?;
    let axis = new.iter().position(|&dim| step.involves_batch(dim)).ok_or(LOSES)?;

    // The shape rule tells what holds if the reshape succeeds. It must also succeed for every N.
    let grows = match counted {
        Some(counted) => counted == axis,
        None => matches!(entries[axis], Dim::Fixed(-1 | 0)),
    };
    let may_copy_batch = !allow_zero
        && from.axis != axis
        && entries.get(from.axis).is_some_and(|&entry| entry != Dim::Fixed(-1) && entry != new[from.axis]);
    if !grows || may_copy_batch {
        return Err(LOSES);
    }

    // Either side of the batch settles the other, so one of them may have sizes that are not known.
    let size = new[axis];
    let batch = step.batch;
    let symbols = &mut *step.symbols;
    let outer = symbols.ratio(&[&old[..from.axis], &[from.outer]].concat(), &new[..axis]).or_else(|| {
        let inner = symbols.ratio(&old[from.axis..], &[&new[axis + 1..], &[from.outer, batch]].concat())?;
        symbols.ratio(&[size], &[inner, batch])
    });
    let outer = outer.filter(|&outer| symbols.ratio(&[size], &[outer, batch]).is_some()).ok_or(LOSES)?;
    Ok(Place { axis, outer, size })
}

/// The axis of `new`, a shape for one row, that should take the batch which `old` has at `from`.
///
/// Between two axes it could end the first or start the second. It starts the second, as in `[L,N*heads,64]`, unless
/// that holds the features, as in `[L*N,C]`.
pub fn choose_axis(symbols: &mut Symbols, old: &[Dim], from: Place, new: &[Dim]) -> Option<usize> {
    let before = [&old[..from.axis], &[from.outer]].concat();
    let rank = |axis: usize| {
        let outer = symbols.ratio(&before, &new[..axis])?;
        symbols.ratio(&[new[axis]], &[outer])?;
        let is_features = axis + 1 == new.len();
        Some(((new[axis] != ONE, new[axis] == ONE && axis != from.axis, is_features, outer != ONE), axis))
    };
    (0..new.len()).filter_map(rank).min().map(|(_, axis)| axis)
}
