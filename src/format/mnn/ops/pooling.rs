//! Max and average pooling, in 2D and 3D.

use super::lowering::Lowering::Image;
use super::lowering::OperatorTable;
use crate::error::{Result, bail, ensure};
use crate::format::mnn::node::{MnnNode, positive};
use crate::graph::{Op, Padding, PoolKind, Reduction, ValueId, Window};

pub const OPERATORS: OperatorTable = &[("Pooling", Image(pool)), ("Pooling3D", Image(pool_3d))];

#[derive(Clone, Copy, PartialEq)]
enum PoolPadding {
    Stated,
    Valid,
    Same,
}

/// The slots of the parameters that 2D and 3D pooling share.
struct PoolSlots {
    is_global: u16,
    is_average: u16,
    mode: u16,
}

/// The pooling window along one axis.
struct AxisWindow {
    kernel: i64,
    stride: i64,
    pads: (i64, i64),
}

fn pool(n: &MnnNode, x: ValueId) -> Result<ValueId> {
    let p = n.params;
    let listed = n.params.ints(11)?;
    let [rows, columns] = match listed[..] {
        [] => [p.int(1, 0)?, p.int(0, 0)?].map(|pad| (pad, pad)),
        [top, bottom] => [(top, bottom), (0, 0)],
        [top, left, bottom, right] => [(top, bottom), (left, right)],
        _ => bail!(InvalidModel, "it has {} pads", listed.len()),
    };
    let windows = [
        AxisWindow { kernel: p.int(4, 0)?, stride: p.int(6, 0)?, pads: rows },
        AxisWindow { kernel: p.int(3, 0)?, stride: p.int(5, 0)?, pads: columns },
    ];
    // By default MNN counts Caffe's pads in an average, but not a list of pads, which comes from ONNX.
    let stated = p.choice(12, "count", &[None, Some(true), Some(false)])?;
    let count_padding = stated.or((!listed.is_empty()).then_some(false));
    let slots = PoolSlots { is_global: 2, is_average: 7, mode: 8 };
    let ceil = p.byte(10, 1)? != 0;
    n.at_rank_4(x, &|x| lower_pool(n, x, &slots, &windows, count_padding, ceil))
}

fn pool_3d(n: &MnnNode, x: ValueId) -> Result<ValueId> {
    let strides = n.params.ints(0)?;
    let kernels = n.params.ints(1)?;
    let pads = n.params.ints(2)?;
    let entry = |list: &[i64], axis: usize| list.get(axis).copied().unwrap_or(0);
    let window = |axis| AxisWindow {
        kernel: entry(&kernels, axis),
        stride: entry(&strides, axis),
        pads: (entry(&pads, axis), entry(&pads, axis)),
    };
    let slots = PoolSlots { is_global: 5, is_average: 3, mode: 4 };
    lower_pool(n, x, &slots, &[window(0), window(1), window(2)], None, false)
}

fn lower_pool(
    n: &MnnNode,
    x: ValueId,
    slots: &PoolSlots,
    windows: &[AxisWindow],
    count_padding: Option<bool>,
    ceil: bool,
) -> Result<ValueId> {
    let is_average = n.params.choice(slots.is_average, "function", &[false, true])?;
    if n.params.flag(slots.is_global)? {
        return n.global_pool(if is_average { Reduction::Mean } else { Reduction::Max }, x);
    }
    let mode = n.params.choice(slots.mode, "padding", &[PoolPadding::Stated, PoolPadding::Valid, PoolPadding::Same])?;
    let is_padded = windows.iter().any(|window| window.pads != (0, 0));
    ensure!(mode == PoolPadding::Stated || !is_padded, InvalidModel, "it has both pads and a rule for them");

    let mut kernel = Vec::new();
    let mut strides = Vec::new();
    let mut pads = Vec::new();
    for (axis, &AxisWindow { kernel: length, stride, pads: (before, after) }) in (2..).zip(windows) {
        // MNN clamps the kernel to the padded input.
        let size = n.known_size(x, axis).filter(|_| mode != PoolPadding::Same);
        let padded_size = size.map_or(length, |size| size as i64 + before + after);
        kernel.push(positive(length.min(padded_size), "a kernel's side")?);
        // The converter writes 0 where ONNX gave no stride.
        strides.push(positive(if stride == 0 { 1 } else { stride }, "a stride")?);
        pads.push((before as isize, after as isize));
    }
    let padding = if mode == PoolPadding::Same { Padding::SameUpper } else { Padding::Explicit(pads) };
    let average = PoolKind::Average { count_padding: count_padding.unwrap_or(mode == PoolPadding::Stated) };
    let kind = if is_average { average } else { PoolKind::Max };
    let window = Window::undilated(strides, padding);
    n.apply(Op::Pool { kind, kernel, window, ceil: ceil && mode == PoolPadding::Stated }, &[x])
}
