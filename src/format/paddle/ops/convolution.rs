//! Convolution, transposed and deformable convolution, and unfold (im2col). Pooling shares the parsing of windows.

use super::lowering::Lowering::One;
use super::lowering::OperatorTable;
use crate::collections::CollectSmall;
use crate::error::{Result, bail, ensure, error};
use crate::format::builder::END;
use crate::format::paddle::node::PaddleNode;
use crate::graph::{Op, PadMode, Padding, ValueId, Window};

const TRANSPOSED: &str = "Input Filter output_size Bias > Output";

pub const OPERATORS: OperatorTable = &[
    ("conv2d|conv3d|depthwise_conv2d", "Input Filter Bias > Output", One(convolution)),
    ("conv2d_transpose|conv3d_transpose|depthwise_conv2d_transpose", TRANSPOSED, One(transposed)),
    ("deformable_conv/deformable_conv|deformable_conv_v1", "Input Offset Filter Mask > Output", One(deformable)),
    ("unfold", "X > Y", One(unfold)),
];

/// Checks that `given` has a non-negative entry for each of `axes`. An empty list becomes `default` on each axis.
pub fn sizes(name: &str, given: Vec<i64>, axes: usize, default: usize) -> Result<Vec<usize>> {
    let size = |value: i64| {
        let size = i32::try_from(value).ok().and_then(|value| usize::try_from(value).ok());
        size.ok_or_else(|| error!(InvalidModel, "\"{name}\" cannot hold {value}"))
    };
    ensure!([0, axes].contains(&given.len()), InvalidModel, "\"{name}\" has {} entries, not {axes}", given.len());
    if given.is_empty() { Ok(vec![default; axes]) } else { given.into_iter().map(size).collect_small() }
}

fn per_axis(n: &PaddleNode, name: &str, axes: usize, default: usize) -> Result<Vec<usize>> {
    sizes(name, n.ints(name)?, axes, default)
}

/// The window over the spatial axes of `x`. There is one pad for each axis, or one for each of its ends.
pub fn window(n: &PaddleNode, x: ValueId) -> Result<Window> {
    let axes = n.rank(x)?.saturating_sub(2);
    ensure!((2..=3).contains(&axes), InvalidModel, "the input has {axes} spatial axes, not 2 or 3");
    let strides = per_axis(n, "strides", axes, 1)?;
    let mut dilations = per_axis(n, "dilations", axes, 1)?;
    let pads_per_axis = if n.ints("paddings")?.len() == 2 * axes { 2 } else { 1 };
    let pads = per_axis(n, "paddings", pads_per_axis * axes, 0)?;
    let explicit: Vec<_> =
        pads.chunks(pads_per_axis).map(|ends| (ends[0] as isize, ends[pads_per_axis - 1] as isize)).collect_small();
    let choices = [
        ("EXPLICIT", Padding::Explicit(explicit)),
        ("VALID", Padding::Explicit(vec![(0, 0); axes])),
        ("SAME", Padding::SameUpper),
    ];
    let padding = n.choice("padding_algorithm", &choices)?;
    // Paddle ignores the dilations with SAME padding.
    if padding == Padding::SameUpper {
        dilations.fill(1);
    }
    Ok(Window { strides, dilations, padding })
}

fn groups(n: &PaddleNode) -> Result<usize> {
    Ok(n.positive("groups", 1)? as usize)
}

fn convolution(n: &PaddleNode) -> Result<ValueId> {
    n.on_image(&|x| n.conv(x, n.input(1)?, n.optional(2)?, window(n, x)?, groups(n)?))
}

fn transposed(n: &PaddleNode) -> Result<ValueId> {
    n.on_image(&|x| {
        let weight = n.input(1)?;
        let mut window = window(n, x)?;
        let wanted = n.int_vector(2)?;
        let axes = window.strides.len();
        // Paddle pads as it would for a plain convolution of the input, which depends on its size.
        if window.padding == Padding::SameUpper {
            let pads = |axis: usize| {
                let size = if window.strides[axis] == 1 { 1 } else { n.required_size(x, axis as i64 + 2)? };
                let slide = window.slide(axis, size, n.required_size(weight, axis as i64 + 2)?, false)?;
                Ok((slide.before, slide.after))
            };
            window.padding = Padding::Explicit((0..axes).map(pads).collect_small::<Result<Vec<_>>>()?);
        }
        // A stated output size exceeds the smallest by less than a stride, so the largest is computed and cropped.
        let mut output_padding = per_axis(n, "output_padding", axes, 0)?;
        let is_stated = n.known_size(wanted, 0) != Some(0);
        if is_stated {
            output_padding = window.strides.iter().map(|stride| stride.saturating_sub(1)).collect_small();
        }
        let op = Op::ConvTranspose { window, groups: groups(n)?, output_padding };
        let y = n.apply_optional(op, &[Some(x), Some(weight), n.optional(3)?])?;
        if is_stated {
            n.apply(Op::Slice, &[y, n.literal(vec![0; axes]), wanted, n.literal(n.spatial_axes(y)?)])
        } else {
            Ok(y)
        }
    })
}

/// Each deformable group has its own offsets, so the groups are sampled as separate images of the batch.
fn deformable(n: &PaddleNode) -> Result<ValueId> {
    // `im2col_step` only bounds the memory that Paddle takes.
    n.ignore_attributes("im2col_step");
    let [x, offsets, weight] = n.inputs()?;
    let parts = n.positive("deformable_groups", 1)?;
    let kernel = [n.required_size(weight, 2)?, n.required_size(weight, 3)?];
    let window = window(n, x)?;
    let groups_to_batch = |x| {
        let batch = n.mul(n.dim(x, 0)?, parts)?;
        let channels = n.div(n.dim(x, 1)?, parts)?;
        n.reshape_to(x, &[batch, channels, n.shape_slice(x, 2, END)?])
    };
    let mask = n.optional(3)?.map(groups_to_batch).transpose()?;
    let patches = n.deformed_patches(groups_to_batch(x)?, groups_to_batch(offsets)?, mask, &kernel, &window)?;
    let columns = n.mul(n.dim(x, 1)?, n.count_elements(weight, 2, 4)?)?;
    let patches = n.reshape_to(patches, &[n.dim(x, 0)?, columns, n.shape_slice(offsets, 2, 4)?])?;
    n.convolve_patches(patches, n.reshape(weight, [0, -1, 1, 1])?, None, groups(n)?)
}

/// im2col. The four pads are the top, left, bottom and right ones.
fn unfold(n: &PaddleNode) -> Result<ValueId> {
    let x = n.input(0)?;
    let kernel = per_axis(n, "kernel_sizes", 2, 1)?;
    let window = window(n, x)?;
    let pads @ [_, _, _, _] = &n.ints("paddings")?[..] else { bail!(InvalidModel, "it must have four pads") };
    let inputs = [Some(x), Some(n.literal(pads.to_vec())), None, Some(n.literal([2, 3]))];
    n.unfold(n.apply_optional(Op::Pad(PadMode::Constant), &inputs)?, &kernel, &window)
}
