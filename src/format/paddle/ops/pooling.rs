//! Pools.

use super::Lowering::One;
use super::Table;
use super::convolution::{sizes, window};
use crate::error::Result;
use crate::format::layers::pooling::round_up;
use crate::format::paddle::node::Node;
use crate::graph::{Op, Padding, Pooling, Reduction, ValueId, Window};

const OPERANDS: &str = "X ksize|kernel_size";

pub const OPERATORS: Table = &[("pool2d|pool3d|max_pool2d_with_index|max_pool3d_with_index", OPERANDS, One(pool))];

fn pool(n: &Node) -> Result<ValueId> {
    let kind = n.choice("pooling_type", &[("max", Reduction::Max), ("avg", Reduction::Mean)])?;
    let is_global = n.flag("global_pooling", false)?;
    let is_adaptive = n.flag("adaptive", false)?;
    let mut ceil = n.flag("ceil_mode", false)?;
    let count_padding = !n.flag("exclusive", true)?;
    let pooling = if kind == Reduction::Max { Pooling::Max } else { Pooling::Average { count_padding } };
    n.on_image(|x| {
        let mut window = window(n, x)?;
        let kernel = n.fixed_list(1)?;
        if is_global || is_adaptive && kernel.iter().all(|&size| size == 1) {
            return n.global_pool(kind, x);
        }
        let kernel = sizes("kernel_size", kernel, window.strides.len(), 1)?;
        if is_adaptive {
            return adaptive(n, x, &kernel, kind, pooling);
        }
        // Unlike the operator's own `ceil`, Paddle's keeps a last window that starts in the padding. Further pads give
        // that, wherever they do not count towards an average.
        match &mut window.padding {
            Padding::Explicit(pads) if ceil && pooling != (Pooling::Average { count_padding: true }) => {
                round_up(pads, &window.strides);
                ceil = false;
            }
            padding => ceil &= *padding != Padding::SameUpper,
        }
        n.apply(Op::Pool { kind: pooling, kernel, window, ceil }, &[x])
    })
}

/// Pools to `counts` positions: with one window if they divide the sizes, and else axis by axis.
fn adaptive(n: &Node, x: ValueId, counts: &[usize], kind: Reduction, pooling: Pooling) -> Result<ValueId> {
    let mut axes = (2..).zip(counts.iter().copied());
    let even =
        |(axis, count)| n.size(x, axis).filter(|&size| size > 0 && size.is_multiple_of(count)).map(|size| size / count);
    let Some(kernel) = axes.clone().map(even).collect::<Option<Vec<_>>>() else {
        return axes.try_fold(x, |x, (axis, count)| n.adaptive_pool(x, axis, count as i64, kind));
    };
    if kernel.iter().all(|&size| size == 1) {
        return Ok(x);
    }
    let window = Window::undilated(kernel.clone(), Padding::Explicit(vec![(0, 0); kernel.len()]));
    n.apply(Op::Pool { kind: pooling, kernel, window, ceil: false }, &[x])
}
