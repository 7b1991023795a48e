//! `Range(N)` numbers the rows, which a row must never learn. The numbers have one harmless use: a row looks up its own
//! part of a tensor, as in `mask[arange(N), arange(L)]`. Exporters spell that as a `GatherNd`, or as a `Gather` of
//! `n * L + position` from the flattened tensor.

use super::sizes::{ONE, entries};
use super::step::{COUNTS, Holds, Known, Place, Role, Step, Verdict};
use crate::graph::{Binary, Dim, Op, resolve_axis};
use crate::tensor::DType;

const LEAKS: &str = "depends on a row's position in the batch";

pub fn range(step: &Step) -> Verdict<Role> {
    let is_count = [Dim::Fixed(0), step.batch, ONE]
        .iter()
        .enumerate()
        .all(|(index, &expected)| step.entries(index).is_ok_and(|entries| entries == [expected]));
    if !is_count || step.output.dtype != DType::I64 {
        return Err(COUNTS);
    }
    Ok(Role::Stacked(Place { axis: 0, outer: ONE, size: step.batch }, Holds::Numbers { step: ONE, offset: false }))
}

/// Whether a node with only shared inputs gives positions.
pub fn gives_positions(step: &Step) -> bool {
    match step.op {
        Op::Range => step.entries(0) == Ok(vec![Dim::Fixed(0)]) && step.entries(2) == Ok(vec![ONE]),
        op => (rearranges(op) || matches!(op, Op::Slice)) && step.input(0).is_some_and(holds_positions),
    }
}

/// Where the result has the batch, if the node is a lookup in which each row reads only its own part.
pub fn lookup(step: &mut Step) -> Option<Place> {
    let ((table, Holds::Rows), (place, indices)) = (step.stacked(0)?, step.stacked(1)?) else { return None };
    match (step.op, indices) {
        (Op::GatherNd { batch_axes: 0 }, Holds::Keys) => (table.axis == 0 && table.size == step.batch).then_some(place),
        // All rows have the same offsets. One that reaches into the next row takes the last row out of range, so the
        // batch fails as each row alone does.
        (&Op::Gather { axis }, Holds::Numbers { step: stride, .. }) => {
            let axis = resolve_axis(axis as i64, step.shape(0).ok()?.len()).ok()?;
            let size = step.symbols.ratio(&[step.batch, stride], &[])?;
            (table == Place { axis, outer: ONE, size }).then_some(Place { axis: axis + place.axis, ..place })
        }
        _ => None,
    }
}

/// What the output of any other node with a stacked output holds.
pub fn holds(step: &mut Step) -> Verdict<Holds> {
    let is_plain = |index| step.stacked(index).is_none_or(|(_, holds)| holds == Holds::Rows);
    let mut numbered = (0..step.inputs.len()).filter(|&index| !is_plain(index));
    let Some(index) = numbered.next() else { return Ok(Holds::Rows) };
    let is_alone = numbered.next().is_none();
    let Some((_, numbers @ Holds::Numbers { step: stride, offset })) = step.stacked(index) else { return Err(LEAKS) };
    match step.op {
        op if rearranges(op) => Ok(numbers),
        Op::Binary(function @ (Binary::Add | Binary::Sub | Binary::Mul | Binary::Min | Binary::Max)) => {
            let other = step.input(1 - index).filter(|other| matches!(other.role, Role::Shared { .. }));
            let stride = match (function, other.and_then(|other| entries(&other.fact)).as_deref()) {
                (Binary::Add, _) if other.is_some_and(holds_positions) => Some(stride),
                (Binary::Mul, Some(&[factor])) if !offset => step.symbols.ratio(&[stride, factor], &[]),
                _ => None,
            };
            Ok(stride.map_or(Holds::Unknown, |step| Holds::Numbers { step, offset: *function == Binary::Add }))
        }
        &Op::Concat { axis } if index == 0 && is_alone && stride == ONE && !offset => {
            let shape = step.shape(0)?;
            let is_first_column = resolve_axis(axis as i64, shape.len()).is_ok_and(|axis| shape[axis..] == [ONE]);
            if is_first_column { Ok(Holds::Keys) } else { Err(LEAKS) }
        }
        _ => Err(LEAKS),
    }
}

fn rearranges(op: &Op) -> bool {
    matches!(op, Op::Reshape { .. } | Op::Squeeze | Op::Unsqueeze | Op::Transpose { .. } | Op::Expand)
}

/// A negative offset would count from the end in a row alone, and reach the row before it in a batch.
fn holds_positions(value: &Known) -> bool {
    /// Bounds both the time spent on a constant, and its elements, so that no sum of them wraps.
    const MOST: usize = 1 << 14;
    let small = value.fact.constant().filter(|tensor| tensor.len() <= MOST).and_then(|tensor| tensor.as_slice().ok());
    matches!(value.role, Role::Shared { natural: true, .. })
        || small.is_some_and(|numbers: &[i64]| numbers.iter().all(|number| (0..=MOST as i64).contains(number)))
}
