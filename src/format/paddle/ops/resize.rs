//! Resizing (interpolation) and grid sampling.

use super::lowering::Lowering::One;
use super::lowering::OperatorTable;
use crate::error::{Result, ensure};
use crate::format::builder::END;
use crate::format::lowerings::grid_sample::{self, GridFilter, GridPadding, GridSampler, affine_grid, pick_nearest};
use crate::format::paddle::node::PaddleNode;
use crate::graph::{Coordinates, Filter, Op, Reduction, Resampling, Rounding, ValueId};
use crate::tensor::{DType, Tensor};

const NAMES: &str = "bicubic_interp|bilinear_interp|linear_interp|nearest_interp|trilinear_interp/\
    bicubic_interp_v2|bilinear_interp_v2|linear_interp_v2|nearest_interp_v2|trilinear_interp_v2";
const OPERANDS: &str = "X OutSize SizeTensor Scale|scale";

pub const OPERATORS: OperatorTable = &[
    (
        "affine_grid",
        "Theta OutputShape|output_shape > Output",
        One(|n| affine_grid(n, n.input(0)?, n.int_vector(1)?, corners(n)?)),
    ),
    ("grid_sample/grid_sampler", "X Grid > Output", One(grid_sample)),
    (NAMES, OPERANDS, One(|n| n.on_image(&|x| interpolate(n, x, true)))),
    ("/bilinear_interp|nearest_interp", OPERANDS, One(|n| n.on_image(&|x| interpolate(n, x, false)))),
];

fn corners(n: &PaddleNode) -> Result<bool> {
    n.flag("align_corners", true)
}

fn grid_sample(n: &PaddleNode) -> Result<ValueId> {
    use GridPadding::*;
    let sampler = GridSampler {
        filter: n.choice("mode", &[("bilinear", GridFilter::Linear), ("nearest", GridFilter::Nearest)])?,
        padding: n.choice("padding_mode", &[("zeros", Zeros), ("border", Border), ("reflection", Reflection)])?,
        align_corners: corners(n)?,
    };
    grid_sample::grid_sample(n, n.input(0)?, n.input(1)?, sampler)
}

fn resampling(n: &PaddleNode) -> Result<Resampling> {
    let linear = Filter::Linear { antialias: false };
    let corners = corners(n)?;
    let nearest = Filter::Nearest(if corners { Rounding::HalfUp } else { Rounding::Floor });
    let cubic = Filter::Cubic { a: -0.75, exclude_outside: false, antialias: false };
    let filters =
        [("bilinear", linear), ("linear", linear), ("trilinear", linear), ("nearest", nearest), ("bicubic", cubic)];
    let filter = n.choice("interp_method", &filters)?;
    let from_the_edge = n.flag("align_mode", true)?;
    let coordinates = match filter {
        _ if corners => Coordinates::AlignCorners,
        Filter::Nearest(_) => Coordinates::Asymmetric,
        Filter::Linear { .. } if from_the_edge => Coordinates::Asymmetric,
        _ => Coordinates::PaddleHalfPixel,
    };
    Ok(Resampling { filter, coordinates })
}

/// Sizes take precedence over scales, and tensors over attributes. In the oldest operators a scale only determines the
/// sizes, which `samples_by_scale = false` selects.
fn interpolate(n: &PaddleNode, x: ValueId, samples_by_scale: bool) -> Result<ValueId> {
    let axes = n.spatial_axes(x)?.len();
    let how = resampling(n)?;
    ensure!((1..=3).contains(&axes), InvalidModel, "the input has {axes} spatial axes, not 1 to 3");
    let stated = [n.int_or("out_d", 0)?, n.int_or("out_h", 0)?, n.int_or("out_w", 0)?];
    let given = [n.int_vector(2)?, n.int_vector(1)?].into_iter().find(|&sizes| n.known_size(sizes, 0) != Some(0));
    let mut scales = n.optional(3)?.map(|scales| n.cast(scales, DType::F32)).transpose()?;
    let is_set =
        |scales| n.known(scales).is_none() || known_scales(n, scales).first().is_some_and(|&first| first > 0.0);
    scales = scales.filter(|&scales| given.is_none() && is_set(scales));
    scales = scales.map(|scales| n.expand(scales, [axes as i64])).transpose()?;
    let sizes = match scales {
        Some(scales) => {
            let old_sizes = n.cast(n.shape_slice(x, 2, END)?, DType::F32)?;
            n.cast(n.mul(old_sizes, scales)?, DType::I64)?
        }
        None => given.unwrap_or(n.literal(stated[3 - axes..].to_vec())),
    };

    scales = scales.filter(|_| samples_by_scale && how.coordinates != Coordinates::AlignCorners);
    scales = scales.map(|scales| ones_if_unchanged(n, x, sizes, scales)).transpose()?;
    let has_whole_scales = match scales {
        Some(scales) => n.known(scales).is_some() && known_scales(n, scales).iter().all(|scale| scale.fract() == 0.0),
        None => are_multiples(n, x, sizes),
    };
    if how.filter == Filter::Nearest(Rounding::Floor) && !has_whole_scales {
        return (0..axes as i64).try_fold(x, |x, axis| nearest(n, x, axis, sizes, scales));
    }
    let inputs = match scales {
        Some(scales) => [Some(x), Some(n.concat(0, &[n.constant(Tensor::vector(vec![1_f32; 2])), scales])?), None],
        None => [Some(x), None, Some(n.concat(0, &[n.shape_slice(x, 0, 2)?, sizes])?)],
    };
    n.apply_optional(Op::Resize(how), &inputs)
}

/// The elements of the f32 vector `scales`, or none if they are not known.
fn known_scales(n: &PaddleNode, scales: ValueId) -> Vec<f32> {
    n.known(scales).and_then(|scales| scales.into_vec().ok()).unwrap_or_default()
}

/// Paddle copies an image that keeps all its sizes, whatever the scales are.
fn ones_if_unchanged(n: &PaddleNode, x: ValueId, sizes: ValueId, scales: ValueId) -> Result<ValueId> {
    let changes_every_size = |scale: &f32| !(1.0..2.0).contains(scale);
    if known_scales(n, scales).iter().any(changes_every_size) {
        return Ok(scales);
    }
    let growth = n.abs(n.sub(sizes, n.shape_slice(x, 2, END)?)?)?;
    let any_size_changes = n.cast(n.reduce(Reduction::Max, growth, [0], true)?, DType::Bool)?;
    n.select(any_size_changes, scales, n.scalar_like(scales, 1)?)
}

/// Returns true if `sizes` are known to be multiples of the spatial sizes of `x`.
fn are_multiples(n: &PaddleNode, x: ValueId, sizes: ValueId) -> bool {
    let divides =
        |(axis, size): (i64, i64)| n.known_size(x, axis).is_some_and(|own| size.checked_rem(own as i64) == Some(0));
    n.known_ints(sizes).is_some_and(|sizes| (2..).zip(sizes).all(divides))
}

/// Resizes one spatial axis by nearest neighbour. A position on the border between two pixels must round as in Paddle.
fn nearest(n: &PaddleNode, x: ValueId, axis: i64, sizes: ValueId, scales: Option<ValueId>) -> Result<ValueId> {
    let from = n.dim(x, axis + 2)?;
    let to = n.gather(sizes, 0, [axis])?;
    let as_float = |x| n.cast(x, DType::F32);
    let step = match scales {
        Some(scales) => n.div(1.0, n.gather(scales, 0, [axis])?)?,
        None => n.div(as_float(from)?, as_float(to)?)?,
    };
    pick_nearest(n, x, axis + 2, [from, to], step)
}
