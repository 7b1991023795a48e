//! Pools.

use super::Lowering::Image;
use super::Rows;
use crate::error::{Result, bail, ensure};
use crate::format::mnn::node::{Node, positive};
use crate::graph::{Op, Padding, Pooling, Reduction, ValueId, Window};

pub const OPERATORS: Rows = &[("Pooling", Image(pool)), ("Pooling3D", Image(pool_3d))];

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Stated,
    Valid,
    Same,
}

/// The slots of what both have.
struct Slots {
    is_global: u16,
    is_average: u16,
    mode: u16,
}

/// Along one axis.
struct Side {
    kernel: i64,
    stride: i64,
    pads: (i64, i64),
}

fn pool(n: &Node, x: ValueId) -> Result<ValueId> {
    let p = n.params;
    let listed = n.params.ints(11)?;
    let [rows, columns] = match listed[..] {
        [] => [p.int(1, 0)?, p.int(0, 0)?].map(|pad| (pad, pad)),
        [top, bottom] => [(top, bottom), (0, 0)],
        [top, left, bottom, right] => [(top, bottom), (left, right)],
        _ => bail!(InvalidModel, "it has {} pads", listed.len()),
    };
    let sides = [
        Side { kernel: p.int(4, 0)?, stride: p.int(6, 0)?, pads: rows },
        Side { kernel: p.int(3, 0)?, stride: p.int(5, 0)?, pads: columns },
    ];
    // Left to itself it counts Caffe's pads, and not a list of them, which comes from ONNX.
    let count_padding =
        p.choice(12, "count", &[None, Some(true), Some(false)])?.or((!listed.is_empty()).then_some(false));
    let slots = Slots { is_global: 2, is_average: 7, mode: 8 };
    let ceil = p.byte(10, 1)? != 0;
    n.in_two_dimensions(x, |x| slide(n, x, slots, &sides, count_padding, ceil))
}

fn pool_3d(n: &Node, x: ValueId) -> Result<ValueId> {
    let strides = n.params.ints(0)?;
    let kernels = n.params.ints(1)?;
    let pads = n.params.ints(2)?;
    let entry = |list: &[i64], axis: usize| list.get(axis).copied().unwrap_or(0);
    let side = |axis| Side {
        kernel: entry(&kernels, axis),
        stride: entry(&strides, axis),
        pads: (entry(&pads, axis), entry(&pads, axis)),
    };
    slide(n, x, Slots { is_global: 5, is_average: 3, mode: 4 }, &[0, 1, 2].map(side), None, false)
}

fn slide(
    n: &Node,
    x: ValueId,
    slots: Slots,
    sides: &[Side],
    count_padding: Option<bool>,
    ceil: bool,
) -> Result<ValueId> {
    let is_average = n.params.choice(slots.is_average, "function", &[false, true])?;
    if n.params.flag(slots.is_global)? {
        return n.global_pool(if is_average { Reduction::Mean } else { Reduction::Max }, x);
    }
    let mode = n.params.choice(slots.mode, "padding", &[Mode::Stated, Mode::Valid, Mode::Same])?;
    let is_padded = sides.iter().any(|side| side.pads != (0, 0));
    ensure!(mode == Mode::Stated || !is_padded, InvalidModel, "it has both pads and a rule for them");

    let mut kernel = Vec::new();
    let mut strides = Vec::new();
    let mut pads = Vec::new();
    for (axis, &Side { kernel: length, stride, pads: (before, after) }) in (2..).zip(sides) {
        // A kernel is cut down to its input.
        let room = n.size(x, axis).filter(|_| mode != Mode::Same).map_or(length, |size| size as i64 + before + after);
        kernel.push(positive(length.min(room), "a kernel's side")?);
        // The converter writes 0 where ONNX gave no stride.
        strides.push(positive(if stride == 0 { 1 } else { stride }, "a stride")?);
        pads.push((before as isize, after as isize));
    }
    let padding = if mode == Mode::Same { Padding::SameUpper } else { Padding::Explicit(pads) };
    let average = Pooling::Average { count_padding: count_padding.unwrap_or(mode == Mode::Stated) };
    let kind = if is_average { average } else { Pooling::Max };
    let window = Window::undilated(strides, padding);
    n.apply(Op::Pool { kind, kernel, window, ceil: ceil && mode == Mode::Stated }, &[x])
}
