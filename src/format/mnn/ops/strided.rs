//! `StridedSlice`, in ONNX's form and in TensorFlow's.

use crate::error::{Result, ensure};
use crate::format::builder::END;
use crate::format::limits;
use crate::format::mnn::node::Node;
use crate::graph::{Op, ValueId};

pub fn slice(n: &Node) -> Result<ValueId> {
    let x = n.input(0)?;
    let starts = n.sizes(1)?;
    let ends = n.sizes(2)?;
    let list = |index| n.optional(index).map(|_| n.sizes(index)).transpose();
    if n.params.int(7, 0)? == 0 {
        return with_masks(n, x, [starts, ends], list(3)?);
    }
    Ok(n.node(Op::Slice, &[Some(x), Some(starts), Some(open_ended(n, ends)), list(3)?, list(4)?])?[0])
}

/// The converter clamps "to the end" to 32 bits, which hides that a slice keeps a dynamic size.
fn open_ended(n: &Node, ends: ValueId) -> ValueId {
    let widen = |end| if end == i64::from(i32::MAX) { END } else { end };
    n.known_ints(ends).map_or(ends, |ends| n.value(Vec::from_iter(ends.into_iter().map(widen))))
}

/// Each entry is an index as Python writes one, and each mask has a bit for each entry.
fn with_masks(n: &Node, x: ValueId, [starts, ends]: [ValueId; 2], steps: Option<ValueId>) -> Result<ValueId> {
    let [no_start, no_end, ellipsis, new_axis, single] = [2, 3, 4, 5, 6].map(|slot| n.params.int(slot, 0));
    let no_start = no_start?;
    let no_end = no_end?;
    let ellipsis = ellipsis?;
    let new_axis = new_axis?;
    let single = single?;
    let entries = n.fixed_size(starts, 0)?;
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
            x = n.gather(x, axis, if is(no_start) { n.value(0) } else { n.scalar(pick(starts)?)? })?;
        } else {
            let step = steps.map_or(Ok(n.value([1])), pick)?;
            let by_direction = |back: i64, forth: i64| n.select(n.less(step, 0)?, back, forth);
            let start = if is(no_start) { by_direction(-1, 0)? } else { pick(starts)? };
            let end = if is(no_end) { by_direction(i64::MIN, END)? } else { pick(ends)? };
            x = n.apply(Op::Slice, &[x, start, end, n.value([axis]), step])?;
            axis += 1;
        }
    }
    Ok(x)
}
