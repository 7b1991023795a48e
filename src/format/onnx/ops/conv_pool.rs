//! Convolution, transposed convolution and pooling.

use super::lowering::Lowering::{Many, One};
use super::lowering::{OperatorTable, all_outputs};
use crate::collections::CollectSmall;
use crate::error::{Result, bail, ensure};
use crate::format::builder::END;
use crate::format::lowerings::pooling::pad_for_ceil_mode;
use crate::format::onnx::node::{OnnxNode, required};
use crate::graph::{Binary, Op, Padding, PoolKind, Reduction, ValueId, Window};

pub const OPERATORS: OperatorTable = &[
    ("AveragePool", One(|n| average_pool(n, n.input(0)?))),
    ("Conv", One(|n| conv(n, n.input(0)?, n.input(1)?, n.optional(2)?))),
    ("ConvTranspose", One(conv_transpose)),
    ("GlobalAveragePool", One(|n| n.global_pool(Reduction::Mean, n.input(0)?))),
    ("GlobalLpPool", One(|n| lp_norm(n, |n, powers| n.global_pool(Reduction::Sum, powers)))),
    ("GlobalMaxPool", One(|n| n.global_pool(Reduction::Max, n.input(0)?))),
    ("LpPool", One(|n| lp_norm(n, sum_pool))),
    ("MaxPool", Many(max_pool)),
];

/// A list attribute with `count` entries. If the attribute is absent, each entry is `default`.
fn per_axis(n: &OnnxNode, name: &str, count: usize, default: usize) -> Result<Vec<usize>> {
    let list = n.sizes(name)?.filter(|list| !list.is_empty()).unwrap_or(vec![default; count]);
    ensure!(list.len() == count, InvalidModel, "\"{name}\" has {} entries, not {count}", list.len());
    Ok(list)
}

/// The window over `axes` spatial axes.
fn window(n: &OnnxNode, axes: usize) -> Result<Window> {
    ensure!((1..=3).contains(&axes), Unsupported, "a window over {axes} axes is not supported, only over 1 to 3");
    let pads = per_axis(n, "pads", 2 * axes, 0)?;
    let explicit = (0..axes).map(|axis| (pads[axis] as isize, pads[axes + axis] as isize)).collect_small();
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
fn conv_geometry(n: &OnnxNode, weight: ValueId) -> Result<(Window, usize)> {
    let stated = n.sizes("kernel_shape")?.filter(|kernel| !kernel.is_empty());
    for (axis, &size) in stated.iter().flatten().enumerate() {
        let actual = n.known_size(weight, axis as i64 + 2).unwrap_or(size);
        ensure!(actual == size, InvalidModel, "kernel_shape says {size} where the weights have {actual}");
    }
    let axes = match stated {
        Some(kernel) => kernel.len(),
        None => n.rank(weight)?.saturating_sub(2),
    };
    Ok((window(n, axes)?, n.positive("group", Some(1))? as usize))
}

pub fn conv(n: &OnnxNode, x: ValueId, weight: ValueId, bias: Option<ValueId>) -> Result<ValueId> {
    let (window, groups) = conv_geometry(n, weight)?;
    n.conv(x, weight, bias, window, groups)
}

fn conv_transpose(n: &OnnxNode) -> Result<ValueId> {
    let [x, weight] = n.inputs()?;
    let (mut window, groups) = conv_geometry(n, weight)?;
    let axes = window.strides.len();
    let output_padding = per_axis(n, "output_padding", axes, 0)?;
    if let Some(wanted) = n.sizes("output_shape")?.filter(|sizes| !sizes.is_empty()) {
        ensure!([axes, axes + 2].contains(&wanted.len()), InvalidModel, "output_shape has {} entries", wanted.len());
        let odd_at_end = window.padding == Padding::SameUpper;
        window.padding = Padding::Explicit(vec![(0, 0); axes]);
        let pads = |axis: usize| {
            let input = n.required_size(x, axis as i64 + 2)?;
            let kernel = n.required_size(weight, axis as i64 + 2)?;
            let full = window.slide_transposed(axis, input, kernel, output_padding[axis])?.output;
            let excess = full as isize - wanted[wanted.len() - axes + axis] as isize;
            let before = if odd_at_end { excess / 2 } else { excess - excess / 2 }.max(0);
            Ok((before, excess - before))
        };
        window.padding = Padding::Explicit((0..axes).map(pads).collect_small::<Result<Vec<_>>>()?);
    }
    n.apply_optional(Op::ConvTranspose { window, groups, output_padding }, &n.optionals(3)?)
}

struct PoolGeometry {
    kernel: Vec<usize>,
    window: Window,
    ceil: bool,
}

fn pool_geometry(n: &OnnxNode) -> Result<PoolGeometry> {
    let kernel = required("kernel_shape", n.sizes("kernel_shape")?)?;
    let window = window(n, kernel.len())?;
    let ceil = n.flag("ceil_mode", false)? && matches!(window.padding, Padding::Explicit(_));
    Ok(PoolGeometry { kernel, window, ceil })
}

fn pool(n: &OnnxNode, kind: PoolKind, x: ValueId) -> Result<ValueId> {
    let PoolGeometry { kernel, window, ceil } = pool_geometry(n)?;
    n.apply(Op::Pool { kind, kernel, window, ceil }, &[x])
}

pub fn average_pool(n: &OnnxNode, x: ValueId) -> Result<ValueId> {
    pool(n, PoolKind::Average { count_padding: n.flag("count_include_pad", false)? }, x)
}

fn max_pool(n: &OnnxNode) -> Result<Vec<Option<ValueId>>> {
    // `storage_order` concerns only the output of indices, which is refused.
    n.ignore_attributes(&["storage_order"]);
    let x = n.input(0)?;
    let pooled = pool(n, PoolKind::Max, n.as_float(x)?)?;
    all_outputs(&[n.cast(pooled, n.dtype(x))?])
}

/// The `p`-norm over the elements that `sum` adds up.
fn lp_norm(n: &OnnxNode, sum: fn(&OnnxNode, ValueId) -> Result<ValueId>) -> Result<ValueId> {
    let p = n.positive("p", Some(2))? as f32;
    let powers = n.binary(Binary::Pow, n.abs(n.input(0)?)?, p)?;
    n.binary(Binary::Pow, sum(n, powers)?, 1.0 / p)
}

fn sum_pool(n: &OnnxNode, x: ValueId) -> Result<ValueId> {
    let PoolGeometry { kernel, mut window, ceil } = pool_geometry(n)?;
    let taps = kernel.iter().map(|&size| size as f32).product();
    let kind = PoolKind::Average { count_padding: true };
    if !ceil {
        return n.scaled(pool(n, kind, x)?, taps);
    }
    // A window that overhangs the padding would have a smaller divisor, so pad that far and crop to the true size.
    let Padding::Explicit(pads) = &mut window.padding else { bail!(Internal, "ceil mode without explicit pads") };
    pad_for_ceil_mode(pads, &window.strides);
    let axes = n.spatial_axes(x)?;
    let sizes = n.shape_slice(pool(n, kind, x)?, 2, END)?;
    let means = n.apply(Op::Pool { kind, kernel, window, ceil: false }, &[x])?;
    let cropped = n.apply(Op::Slice, &[means, n.literal(vec![0; axes.len()]), sizes, n.literal(axes)])?;
    n.scaled(cropped, taps)
}
