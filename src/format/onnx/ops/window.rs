//! Operators that slide a window over an image: convolutions and pools.

use super::Lowering::{Many, One};
use super::{Table, all};
use crate::error::{Result, bail, ensure};
use crate::format::builder::END;
use crate::format::layers::pooling::round_up;
use crate::format::onnx::node::{Node, required};
use crate::graph::{Binary, Op, Padding, Pooling, Reduction, Unary, ValueId, Window};

pub const OPERATORS: Table = &[
    ("AveragePool", One(|n| average_pool(n, n.input(0)?))),
    ("Conv", One(|n| conv(n, n.input(0)?, n.input(1)?, n.optional(2)?))),
    ("ConvTranspose", One(conv_transpose)),
    ("GlobalAveragePool", One(|n| n.global_pool(Reduction::Mean, n.input(0)?))),
    ("GlobalLpPool", One(|n| lp(n, |powers| n.global_pool(Reduction::Sum, powers)))),
    ("GlobalMaxPool", One(|n| n.global_pool(Reduction::Max, n.input(0)?))),
    ("LpPool", One(|n| lp(n, |powers| sum_pool(n, powers)))),
    ("MaxPool", Many(max_pool)),
];

/// A list with an entry for each of `count` places, `default` in each if it is absent.
fn per_axis(n: &Node, name: &str, count: usize, default: usize) -> Result<Vec<usize>> {
    let list = n.sizes(name)?.filter(|list| !list.is_empty()).unwrap_or(vec![default; count]);
    ensure!(list.len() == count, InvalidModel, "\"{name}\" has {} entries, not {count}", list.len());
    Ok(list)
}

/// The window over `axes` spatial axes.
pub fn window(n: &Node, axes: usize) -> Result<Window> {
    ensure!((1..=3).contains(&axes), Unsupported, "a window over {axes} axes is not supported, only over 1 to 3");
    let pads = per_axis(n, "pads", 2 * axes, 0)?;
    let explicit = (0..axes).map(|axis| (pads[axis] as isize, pads[axes + axis] as isize)).collect();
    let choices = [
        ("NOTSET", Padding::Explicit(explicit)),
        ("VALID", Padding::Explicit(vec![(0, 0); axes])),
        ("SAME_UPPER", Padding::SameUpper),
        ("SAME_LOWER", Padding::SameLower),
    ];
    let padding = n.choice("auto_pad", &choices)?;
    Ok(Window { strides: per_axis(n, "strides", axes, 1)?, dilations: per_axis(n, "dilations", axes, 1)?, padding })
}

/// The window and the number of groups of a convolution.
fn conv_geometry(n: &Node, weight: ValueId) -> Result<(Window, usize)> {
    let stated = n.sizes("kernel_shape")?.filter(|kernel| !kernel.is_empty());
    for (axis, &size) in stated.iter().flatten().enumerate() {
        let actual = n.size(weight, axis as i64 + 2).unwrap_or(size);
        ensure!(actual == size, InvalidModel, "kernel_shape says {size} where the weights have {actual}");
    }
    let axes = stated.map_or_else(|| n.rank(weight).map(|rank| rank.saturating_sub(2)), |kernel| Ok(kernel.len()))?;
    Ok((window(n, axes)?, n.positive("group", Some(1))? as usize))
}

pub fn conv(n: &Node, x: ValueId, weight: ValueId, bias: Option<ValueId>) -> Result<ValueId> {
    let (window, groups) = conv_geometry(n, weight)?;
    Ok(n.node(Op::Conv { window, groups, activation: None }, &[Some(x), Some(weight), bias])?[0])
}

fn conv_transpose(n: &Node) -> Result<ValueId> {
    let [x, weight] = n.inputs()?;
    let (mut window, groups) = conv_geometry(n, weight)?;
    let axes = window.strides.len();
    let output_padding = per_axis(n, "output_padding", axes, 0)?;
    if let Some(wanted) = n.sizes("output_shape")?.filter(|sizes| !sizes.is_empty()) {
        ensure!([axes, axes + 2].contains(&wanted.len()), InvalidModel, "output_shape has {} entries", wanted.len());
        let odd_at_end = window.padding == Padding::SameUpper;
        window.padding = Padding::Explicit(vec![(0, 0); axes]);
        let pads = |axis: usize| {
            let [input, kernel] = [x, weight].map(|value| n.fixed_size(value, axis as i64 + 2));
            let full = window.slide_transposed(axis, input?, kernel?, output_padding[axis])?.output;
            let excess = full as isize - wanted[wanted.len() - axes + axis] as isize;
            let before = if odd_at_end { excess / 2 } else { excess - excess / 2 }.max(0);
            Ok((before, excess - before))
        };
        window.padding = Padding::Explicit((0..axes).map(pads).collect::<Result<_>>()?);
    }
    Ok(n.node(Op::ConvTranspose { window, groups, output_padding }, &n.optionals(3)?)?[0])
}

fn pool_geometry(n: &Node) -> Result<(Vec<usize>, Window, bool)> {
    let kernel = required("kernel_shape", n.sizes("kernel_shape")?)?;
    let window = window(n, kernel.len())?;
    let ceil = n.flag("ceil_mode", false)? && matches!(window.padding, Padding::Explicit(_));
    Ok((kernel, window, ceil))
}

fn pool(n: &Node, kind: Pooling, x: ValueId) -> Result<ValueId> {
    let (kernel, window, ceil) = pool_geometry(n)?;
    n.apply(Op::Pool { kind, kernel, window, ceil }, &[x])
}

pub fn average_pool(n: &Node, x: ValueId) -> Result<ValueId> {
    pool(n, Pooling::Average { count_padding: n.flag("count_include_pad", false)? }, x)
}

fn max_pool(n: &Node) -> Result<Vec<Option<ValueId>>> {
    // It concerns only the indices, which are refused.
    n.accept(&["storage_order"]);
    let x = n.input(0)?;
    all([n.cast(pool(n, Pooling::Max, n.float_of(x)?)?, n.dtype(x))?])
}

/// The `p`-norm of what `sum` adds up.
fn lp(n: &Node, sum: impl Fn(ValueId) -> Result<ValueId>) -> Result<ValueId> {
    let p = n.positive("p", Some(2))? as f32;
    n.binary(Binary::Pow, sum(n.binary(Binary::Pow, n.unary(Unary::Abs, n.input(0)?)?, p)?)?, 1.0 / p)
}

fn sum_pool(n: &Node, x: ValueId) -> Result<ValueId> {
    let (kernel, mut window, ceil) = pool_geometry(n)?;
    let taps = kernel.iter().map(|&size| size as f32).product();
    let kind = Pooling::Average { count_padding: true };
    if !ceil {
        return n.scaled(pool(n, kind, x)?, taps);
    }
    // A window that overhangs the padding would have a smaller divisor, so pad that far and crop to the true size.
    let Padding::Explicit(pads) = &mut window.padding else { bail!(Internal, "ceil mode without explicit pads") };
    round_up(pads, &window.strides);
    let axes = n.spatial_axes(x)?;
    let sizes = n.shape_part(pool(n, kind, x)?, 2, END)?;
    let means = n.apply(Op::Pool { kind, kernel, window, ceil: false }, &[x])?;
    n.scaled(n.apply(Op::Slice, &[means, n.value(vec![0; axes.len()]), sizes, n.value(axes)])?, taps)
}
