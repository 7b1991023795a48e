//! Max, average, global and adaptive pooling.

use super::convolution::{sizes, window};
use super::lowering::Lowering::One;
use super::lowering::OperatorTable;
use crate::collections::CollectSmall;
use crate::error::Result;
use crate::format::lowerings::pooling::pad_for_ceil_mode;
use crate::format::paddle::node::PaddleNode;
use crate::graph::{Op, Padding, PoolKind, Reduction, ValueId, Window};

const OPERANDS: &str = "X ksize|kernel_size";

pub const OPERATORS: OperatorTable =
    &[("pool2d|pool3d|max_pool2d_with_index|max_pool3d_with_index", OPERANDS, One(pool))];

fn pool(n: &PaddleNode) -> Result<ValueId> {
    let kind = n.choice("pooling_type", &[("max", Reduction::Max), ("avg", Reduction::Mean)])?;
    let is_global = n.flag("global_pooling", false)?;
    let is_adaptive = n.flag("adaptive", false)?;
    let ceil_mode = n.flag("ceil_mode", false)?;
    let count_padding = !n.flag("exclusive", true)?;
    let pooling = if kind == Reduction::Max { PoolKind::Max } else { PoolKind::Average { count_padding } };
    n.on_image(&|x| {
        let mut window = window(n, x)?;
        let kernel = n.required_ints(1)?;
        if is_global || is_adaptive && kernel.iter().all(|&size| size == 1) {
            return n.global_pool(kind, x);
        }
        let kernel = sizes("kernel_size", kernel, window.strides.len(), 1)?;
        if is_adaptive {
            return adaptive(n, x, &kernel, kind, pooling);
        }
        // Unlike the pool operator's `ceil`, Paddle's keeps a last window that starts in the padding. Extra pads give
        // the same result, unless pads count towards an average.
        let mut ceil = ceil_mode;
        match &mut window.padding {
            Padding::Explicit(pads) if ceil && pooling != (PoolKind::Average { count_padding: true }) => {
                pad_for_ceil_mode(pads, &window.strides);
                ceil = false;
            }
            padding => ceil &= *padding != Padding::SameUpper,
        }
        n.apply(Op::Pool { kind: pooling, kernel, window, ceil }, &[x])
    })
}

/// Pools to `counts` positions: with one pool operator if the counts divide the sizes, and else axis by axis.
fn adaptive(n: &PaddleNode, x: ValueId, counts: &[usize], kind: Reduction, pooling: PoolKind) -> Result<ValueId> {
    let mut axes = (2..).zip(counts.iter().copied());
    let even = |(axis, count)| {
        n.known_size(x, axis).filter(|&size| size > 0 && size.is_multiple_of(count)).map(|size| size / count)
    };
    let Some(kernel) = axes.clone().map(even).collect_small::<Option<Vec<_>>>() else {
        return axes.try_fold(x, |x, (axis, count)| n.adaptive_pool(x, axis, count as i64, kind));
    };
    if kernel.iter().all(|&size| size == 1) {
        return Ok(x);
    }
    let window = Window::undilated(kernel.clone(), Padding::Explicit(vec![(0, 0); kernel.len()]));
    n.apply(Op::Pool { kind: pooling, kernel, window, ceil: false }, &[x])
}
