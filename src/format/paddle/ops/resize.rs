//! Operators that read an image between its pixels.

use super::Lowering::One;
use super::Table;
use crate::error::{Result, ensure};
use crate::format::builder::END;
use crate::format::layers::sampling::{Outside, Sampler, affine_grid, pick_nearest, sample};
use crate::format::paddle::node::Node;
use crate::graph::{Coordinates, Filter, Op, Reduction, Resampling, Rounding, Unary, ValueId};
use crate::tensor::{DType, Tensor};

const NAMES: &str = "bicubic_interp|bilinear_interp|linear_interp|nearest_interp|trilinear_interp/\
    bicubic_interp_v2|bilinear_interp_v2|linear_interp_v2|nearest_interp_v2|trilinear_interp_v2";
const OPERANDS: &str = "X OutSize SizeTensor Scale|scale";

pub const OPERATORS: Table = &[
    (
        "affine_grid",
        "Theta OutputShape|output_shape > Output",
        One(|n| affine_grid(n, n.input(0)?, n.list(1)?, corners(n)?)),
    ),
    ("grid_sample/grid_sampler", "X Grid > Output", One(grid_sample)),
    (NAMES, OPERANDS, One(|n| n.on_image(|x| interpolate(n, x, true)))),
    ("/bilinear_interp|nearest_interp", OPERANDS, One(|n| n.on_image(|x| interpolate(n, x, false)))),
];

fn corners(n: &Node) -> Result<bool> {
    n.flag("align_corners", true)
}

fn grid_sample(n: &Node) -> Result<ValueId> {
    use Outside::*;
    let width = n.choice("mode", &[("bilinear", 2), ("nearest", 1)])?;
    let outside = n.choice("padding_mode", &[("zeros", Zeros), ("border", Border), ("reflection", Reflection)])?;
    sample(n, n.input(0)?, n.input(1)?, Sampler { width, outside, corners: corners(n)? })
}

fn resampling(n: &Node) -> Result<Resampling> {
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

/// Sizes go before scales, and tensors before attributes. In the oldest operators a scale only gives the sizes, and
/// does not place the samples.
fn interpolate(n: &Node, x: ValueId, scales_place: bool) -> Result<ValueId> {
    let axes = n.spatial_axes(x)?.len();
    let how = resampling(n)?;
    ensure!((1..=3).contains(&axes), InvalidModel, "the input has {axes} spatial axes, not 1 to 3");
    let stated = [n.int_or("out_d", 0)?, n.int_or("out_h", 0)?, n.int_or("out_w", 0)?];
    let given = [n.list(2)?, n.list(1)?].into_iter().find(|&sizes| n.size(sizes, 0) != Some(0));
    let is_set = |&scales: &ValueId| {
        n.known(scales)
            .is_none_or(|scales| scales.as_slice::<f32>().is_ok_and(|all| all.first().is_some_and(|&it| it > 0.0)))
    };
    let scales = n.optional(3)?.map(|scales| n.cast(scales, DType::F32)).transpose()?.filter(is_set);
    let scales = scales.filter(|_| given.is_none()).map(|scales| n.expand(scales, [axes as i64])).transpose()?;
    let scaled = |scales| n.cast(n.mul(n.cast(n.shape_part(x, 2, END)?, DType::F32)?, scales)?, DType::I64);
    let sizes = scales.map_or_else(|| Ok(given.unwrap_or(n.value(stated[3 - axes..].to_vec()))), scaled)?;

    let scales = scales.filter(|_| scales_place && how.coordinates != Coordinates::AlignCorners);
    let scales = scales.map(|scales| ones_if_unchanged(n, x, sizes, scales)).transpose()?;
    let whole = |scales| {
        n.known(scales).is_some_and(|it| it.as_slice::<f32>().is_ok_and(|all| all.iter().all(|it| it.fract() == 0.0)))
    };
    if matches!(how.filter, Filter::Nearest(Rounding::Floor)) && !scales.map_or_else(|| repeats(n, x, sizes), whole) {
        return (0..axes as i64).try_fold(x, |x, axis| nearest(n, x, axis, sizes, scales));
    }
    let inputs = match scales {
        Some(scales) => [Some(x), Some(n.concat(0, &[n.constant(Tensor::vector(vec![1_f32; 2])), scales])?), None],
        None => [Some(x), None, Some(n.concat(0, &[n.shape_part(x, 0, 2)?, sizes])?)],
    };
    Ok(n.node(Op::Resize(how), &inputs)?[0])
}

/// Paddle copies an image that keeps all its sizes, whatever the scales are.
fn ones_if_unchanged(n: &Node, x: ValueId, sizes: ValueId, scales: ValueId) -> Result<ValueId> {
    let changes_every_size = |scale: &f32| !(1.0..2.0).contains(scale);
    if n.known(scales).is_some_and(|it| it.as_slice().is_ok_and(|all| all.iter().any(changes_every_size))) {
        return Ok(scales);
    }
    let growth = n.unary(Unary::Abs, n.sub(sizes, n.shape_part(x, 2, END)?)?)?;
    n.select(n.cast(n.reduce(Reduction::Max, growth, [0], true)?, DType::Bool)?, scales, n.like(scales, 1)?)
}

/// Whether `sizes` are known to be multiples of those of `x`.
fn repeats(n: &Node, x: ValueId, sizes: ValueId) -> bool {
    let divides = |(axis, size): (i64, i64)| n.size(x, axis).is_some_and(|own| size.checked_rem(own as i64) == Some(0));
    n.known_ints(sizes).is_some_and(|sizes| (2..).zip(sizes).all(divides))
}

/// Picks the pixels along one spatial axis. A place on the border between two must round as Paddle's does.
fn nearest(n: &Node, x: ValueId, axis: i64, sizes: ValueId, scales: Option<ValueId>) -> Result<ValueId> {
    let from = n.dim(x, axis + 2)?;
    let to = n.gather(sizes, 0, [axis])?;
    let real = |x| n.cast(x, DType::F32);
    let step = match scales {
        Some(scales) => n.div(1.0, n.gather(scales, 0, [axis])?)?,
        None => n.div(real(from)?, real(to)?)?,
    };
    pick_nearest(n, x, axis + 2, [from, to], step)
}
