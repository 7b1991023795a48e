//! `StridedSlice`, in ONNX's form and in TensorFlow's.

use crate::collections::CollectSmall;
use crate::error::{Result, ensure};
use crate::format::builder::END;
use crate::format::limits;
use crate::format::mnn::node::MnnNode;
use crate::graph::{Op, ValueId};

pub fn slice(n: &MnnNode) -> Result<ValueId> {
    let x = n.input(0)?;
    let starts = n.sizes(1)?;
    let ends = n.sizes(2)?;
    let list = |index| n.optional(index).map(|_| n.sizes(index)).transpose();
    if n.params.int(7, 0)? == 0 {
        return with_masks(n, x, [starts, ends], list(3)?);
    }
    n.apply_optional(Op::Slice, &[Some(x), Some(starts), Some(open_ended(n, ends)), list(3)?, list(4)?])
}

/// Restores "to the end", which the converter clamps to 32 bits. Shape inference can then see that a dynamic size is
/// kept.
fn open_ended(n: &MnnNode, ends: ValueId) -> ValueId {
    let widen = |end| if end == i64::from(i32::MAX) { END } else { end };
    n.known_ints(ends).map_or(ends, |ends| n.literal(ends.into_iter().map(widen).collect_small::<Vec<_>>()))
}

/// TensorFlow's form. Each entry is one part of a Python index such as `x[1:, ..., None, 0]`, and each mask has a bit
/// for each entry.
fn with_masks(n: &MnnNode, x: ValueId, [starts, ends]: [ValueId; 2], steps: Option<ValueId>) -> Result<ValueId> {
    let no_start = n.params.int(2, 0)?;
    let no_end = n.params.int(3, 0)?;
    let ellipsis = n.params.int(4, 0)?;
    let new_axis = n.params.int(5, 0)?;
    let single = n.params.int(6, 0)?;
    let entries = n.required_size(starts, 0)?;
    limits::check_rank(entries)?;
    ensure!(ellipsis.count_ones() <= 1, InvalidModel, "it has more than one ellipsis");
    let indexed = (0..entries).filter(|entry| (ellipsis | new_axis) >> entry & 1 == 0).count();

    let rank = n.rank(x)?;
    let mut x = x;
    let mut axis = 0;
    for entry in 0..entries as i64 {
        let is = |mask: i64| mask >> entry & 1 == 1;
        let pick = |list| n.gather(list, 0, [entry]);
        if is(ellipsis) {
            axis += rank.saturating_sub(indexed) as i64;
        } else if is(new_axis) {
            x = n.unsqueeze(x, [axis])?;
            axis += 1;
        } else if is(single) {
            x = n.gather(x, axis, if is(no_start) { n.literal(0) } else { n.as_scalar(pick(starts)?)? })?;
        } else {
            let step = steps.map_or(Ok(n.literal([1])), pick)?;
            let by_direction = |back: i64, forth: i64| n.select(n.less(step, 0)?, back, forth);
            let start = if is(no_start) { by_direction(-1, 0)? } else { pick(starts)? };
            let end = if is(no_end) { by_direction(i64::MIN, END)? } else { pick(ends)? };
            x = n.apply(Op::Slice, &[x, start, end, n.literal([axis]), step])?;
            axis += 1;
        }
    }
    Ok(x)
}
