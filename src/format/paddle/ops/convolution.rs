//! Convolutions, and the windows that they share with pools.

use super::Lowering::One;
use super::Table;
use crate::error::{Result, bail, ensure, error};
use crate::format::builder::END;
use crate::format::paddle::node::Node;
use crate::graph::{Op, PadMode, Padding, ValueId, Window};

const TRANSPOSED: &str = "Input Filter output_size Bias > Output";

pub const OPERATORS: Table = &[
    ("conv2d|conv3d|depthwise_conv2d", "Input Filter Bias > Output", One(convolution)),
    ("conv2d_transpose|conv3d_transpose|depthwise_conv2d_transpose", TRANSPOSED, One(transposed)),
    ("deformable_conv/deformable_conv|deformable_conv_v1", "Input Offset Filter Mask > Output", One(deformable)),
    ("unfold", "X > Y", One(unfold)),
];

/// A list in which nothing is negative, with an entry for each of `axes`. If it is empty, each is `default`.
pub fn sizes(name: &str, given: Vec<i64>, axes: usize, default: usize) -> Result<Vec<usize>> {
    let size = |value: i64| {
        let size = i32::try_from(value).ok().and_then(|value| usize::try_from(value).ok());
        size.ok_or_else(|| error!(InvalidModel, "\"{name}\" cannot hold {value}"))
    };
    ensure!([0, axes].contains(&given.len()), InvalidModel, "\"{name}\" has {} entries, not {axes}", given.len());
    if given.is_empty() { Ok(vec![default; axes]) } else { given.into_iter().map(size).collect() }
}

fn per_axis(n: &Node, name: &str, axes: usize, default: usize) -> Result<Vec<usize>> {
    sizes(name, n.ints(name)?, axes, default)
}

/// The window over the spatial axes of `x`. There is one pad for each axis, or one for each of its ends.
pub fn window(n: &Node, x: ValueId) -> Result<Window> {
    let axes = n.rank(x)?.saturating_sub(2);
    ensure!((2..=3).contains(&axes), InvalidModel, "the input has {axes} spatial axes, not 2 or 3");
    let strides = per_axis(n, "strides", axes, 1)?;
    let mut dilations = per_axis(n, "dilations", axes, 1)?;
    let each = if n.ints("paddings")?.len() == 2 * axes { 2 } else { 1 };
    let pads = per_axis(n, "paddings", each * axes, 0)?;
    let explicit = pads.chunks(each).map(|ends| (ends[0] as isize, ends[each - 1] as isize)).collect();
    let choices = [
        ("EXPLICIT", Padding::Explicit(explicit)),
        ("VALID", Padding::Explicit(vec![(0, 0); axes])),
        ("SAME", Padding::SameUpper),
    ];
    let padding = n.choice("padding_algorithm", &choices)?;
    // Paddle drops the dilations where it works out the pads.
    if padding == Padding::SameUpper {
        dilations.fill(1);
    }
    Ok(Window { strides, dilations, padding })
}

fn groups(n: &Node) -> Result<usize> {
    Ok(n.positive("groups", 1)? as usize)
}

fn convolution(n: &Node) -> Result<ValueId> {
    n.on_image(|x| {
        let op = Op::Conv { window: window(n, x)?, groups: groups(n)?, activation: None };
        Ok(n.node(op, &[Some(x), Some(n.input(1)?), n.optional(2)?])?[0])
    })
}

fn transposed(n: &Node) -> Result<ValueId> {
    n.on_image(|x| {
        let weight = n.input(1)?;
        let mut window = window(n, x)?;
        let wanted = n.list(2)?;
        let axes = window.strides.len();
        // Paddle pads as it would for a plain convolution of the input, which depends on its size.
        if window.padding == Padding::SameUpper {
            let pads = |axis: usize| {
                let size = if window.strides[axis] == 1 { 1 } else { n.fixed_size(x, axis as i64 + 2)? };
                let slide = window.slide(axis, size, n.fixed_size(weight, axis as i64 + 2)?, false)?;
                Ok((slide.before, slide.after))
            };
            window.padding = Padding::Explicit((0..axes).map(pads).collect::<Result<_>>()?);
        }
        // A stated size lies less than a stride beyond the least, so it is cut from the largest.
        let mut output_padding = per_axis(n, "output_padding", axes, 0)?;
        let is_stated = n.size(wanted, 0) != Some(0);
        if is_stated {
            output_padding = window.strides.iter().map(|stride| stride.saturating_sub(1)).collect();
        }
        let op = Op::ConvTranspose { window, groups: groups(n)?, output_padding };
        let y = n.node(op, &[Some(x), Some(weight), n.optional(3)?])?[0];
        if is_stated {
            n.apply(Op::Slice, &[y, n.value(vec![0; axes]), wanted, n.value(n.spatial_axes(y)?)])
        } else {
            Ok(y)
        }
    })
}

/// Each group of channels has its own shifts, so the groups are sampled as if they were images of their own.
fn deformable(n: &Node) -> Result<ValueId> {
    // It only bounds the memory that Paddle takes.
    n.accept("im2col_step");
    let [x, shifts, weight] = n.inputs()?;
    let parts = n.positive("deformable_groups", 1)?;
    let kernel = [n.fixed_size(weight, 2)?, n.fixed_size(weight, 3)?];
    let window = window(n, x)?;
    let apart =
        |x| n.reshape_to(x, &[n.mul(n.dim(x, 0)?, parts)?, n.div(n.dim(x, 1)?, parts)?, n.shape_part(x, 2, END)?]);
    let mask = n.optional(3)?.map(apart).transpose()?;
    let patches = n.deformed_patches([apart(x)?, apart(shifts)?], mask, &kernel, &window)?;
    let shape = [n.dim(x, 0)?, n.mul(n.dim(x, 1)?, n.count(weight, 2, 4)?)?, n.shape_part(shifts, 2, 4)?];
    n.convolve_patches([n.reshape_to(patches, &shape)?, n.reshape(weight, [0, -1, 1, 1])?], None, groups(n)?)
}

/// Its pads are the top, left, bottom and right ones.
fn unfold(n: &Node) -> Result<ValueId> {
    let x = n.input(0)?;
    let kernel = per_axis(n, "kernel_sizes", 2, 1)?;
    let window = window(n, n.input(0)?)?;
    let pads @ [_, _, _, _] = &n.ints("paddings")?[..] else { bail!(InvalidModel, "it must have four pads") };
    let inputs = [Some(x), Some(n.value(pads.to_vec())), None, Some(n.value([2, 3]))];
    n.unfold(n.node(Op::Pad(PadMode::Constant), &inputs)?[0], &kernel, &window)
}
