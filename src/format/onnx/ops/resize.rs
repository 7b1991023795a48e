//! Resizing, in its three generations.

use super::Lowering::One;
use super::Table;
use crate::error::{Result, bail, ensure};
use crate::format::onnx::node::{Node, required};
use crate::graph::{Coordinates, Filter, Op, PadMode, Reduction, Resampling, Rounding, Unary, ValueId};
use crate::tensor::{DType, Tensor};

pub const OPERATORS: Table = &[
    ("Resize", One(|n| if n.opset < 11 { by_scales(n, n.input(1)?) } else { resize(n) })),
    ("Upsample", One(upsample)),
];

fn upsample(n: &Node) -> Result<ValueId> {
    let scales = match n.opset {
        ..7 => vec![1.0, 1.0, n.float_or("height_scale", 1.0)?, n.float_or("width_scale", 1.0)?],
        7..9 => required("scales", n.floats("scales")?)?,
        _ => return by_scales(n, n.input(1)?),
    };
    by_scales(n, n.constant(Tensor::vector(scales)))
}

/// Before opset 11, `nearest` rounds down on an axis that grows and up on one that shrinks.
fn by_scales(n: &Node, scales: ValueId) -> Result<ValueId> {
    let apply = |filter, x, scales| resample(n, Resampling { filter, coordinates: Coordinates::Asymmetric }, x, scales);
    if n.choice("mode", &[("nearest", false), ("linear", true), ("bilinear", true)])? {
        return apply(Filter::Linear { antialias: false }, n.input(0)?, [Some(scales), None]);
    }
    let grown = apply(Filter::Nearest(Rounding::Floor), n.input(0)?, [Some(n.max(scales, 1.0)?), None])?;
    if n.known_float(n.reduce(Reduction::Min, scales, [0], false)?).is_some_and(|least| least >= 1.0) {
        return Ok(grown);
    }
    apply(Filter::Nearest(Rounding::Ceil), grown, [Some(n.min(scales, 1.0)?), None])
}

fn resample(n: &Node, how: Resampling, x: ValueId, [scales, sizes]: [Option<ValueId>; 2]) -> Result<ValueId> {
    let dtype = n.dtype(x);
    let exact =
        matches!((dtype, how.filter), (DType::F32 | DType::F64, _) | (DType::U8 | DType::I8, Filter::Nearest(_)));
    ensure!(exact, Unsupported, "{dtype} cannot be resized in this mode");
    n.cast(n.node(Op::Resize(how), &[Some(n.float_of(x)?), scales, sizes])?[0], dtype)
}

fn resampling(n: &Node) -> Result<Resampling> {
    use {Coordinates::*, Rounding::*};
    let roundings = [("round_prefer_floor", HalfDown), ("round_prefer_ceil", HalfUp), ("floor", Floor), ("ceil", Ceil)];
    let antialias = n.flag("antialias", false)?;
    let exclude_outside = n.flag("exclude_outside", false)?;
    let filters = [
        ("nearest", Filter::Nearest(n.choice("nearest_mode", &roundings)?)),
        ("linear", Filter::Linear { antialias }),
        ("cubic", Filter::Cubic { a: n.float_or("cubic_coeff_a", -0.75)?, exclude_outside, antialias }),
    ];
    let coordinates = [
        ("half_pixel", HalfPixel),
        ("half_pixel_symmetric", HalfPixelSymmetric),
        ("pytorch_half_pixel", PytorchHalfPixel),
        ("tf_half_pixel_for_nn", TfHalfPixelForNearest),
        ("align_corners", AlignCorners),
        ("asymmetric", Asymmetric),
    ];
    let filter = n.choice("mode", &filters)?;
    let reweighs = exclude_outside && filter == Filter::Linear { antialias: true };
    ensure!(!reweighs, Unsupported, "exclude_outside is not supported with linear antialiasing");
    Ok(Resampling { filter, coordinates: n.choice("coordinate_transformation_mode", &coordinates)? })
}

fn resize(n: &Node) -> Result<ValueId> {
    // These two serve only `tf_crop_and_resize`, which is refused.
    n.accept(&["extrapolation_value"]);
    n.optional(1)?;
    let x = n.input(0)?;
    let how = resampling(n)?;
    let axes = n.ints("axes")?;
    let given = |index| Ok(n.optional(index)?.filter(|&list| n.size(list, 0) != Some(0)));
    // Writes the entries for `axes` over those of a list that has one for every axis.
    let complete = |list, whole| match &axes {
        Some(axes) => n.apply(Op::ScatterElements { axis: 0, combine: None }, &[whole, n.value(axes.clone()), list]),
        None => Ok(list),
    };
    let policies = [("stretch", None), ("not_larger", Some(Reduction::Min)), ("not_smaller", Some(Reduction::Max))];
    let policy = n.choice("keep_aspect_ratio_policy", &policies)?;
    let shape = n.shape(x)?;
    let ones = || n.expand(1.0, n.shape(shape)?);
    match (given(2)?, given(3)?, policy) {
        (Some(scales), None, _) => resample(n, how, x, [Some(complete(scales, ones()?)?), None]),
        (None, Some(sizes), None) => resample(n, how, x, [None, Some(complete(sizes, shape)?)]),
        (None, Some(sizes), Some(pick)) => {
            let old = n.cast(axes.clone().map_or(Ok(shape), |axes| n.gather(shape, 0, axes))?, DType::F32)?;
            let scale = n.reduce(pick, n.div(n.cast(sizes, DType::F32)?, old)?, [0], true)?;
            resize_rounding_sizes(n, how, x, complete(n.expand(scale, n.shape(sizes)?)?, ones()?)?)
        }
        _ => bail!(InvalidModel, "exactly one of scales and sizes must be given"),
    }
}

/// Resizes by `scales`, to sizes that are rounded to the nearest and not down: extends the far edges, and crops.
fn resize_rounding_sizes(n: &Node, how: Resampling, x: ValueId, scales: ValueId) -> Result<ValueId> {
    let ignores_sizes = matches!(how.coordinates, Coordinates::HalfPixel | Coordinates::Asymmetric)
        && !matches!(how.filter, Filter::Cubic { exclude_outside: true, .. });
    ensure!(ignores_sizes, Unsupported, "keep_aspect_ratio_policy is not supported in this mode");
    let shape = n.shape(x)?;
    let sizes = n.cast(n.add(n.mul(n.cast(shape, DType::F32)?, scales)?, 0.5)?, DType::I64)?;
    let margin = n.select(n.equal(scales, 1.0)?, 0.0, n.unary(Unary::Ceil, n.div(1.0, scales)?)?)?;
    let zeros = n.expand(0, n.shape(shape)?)?;
    let extended = n.apply(Op::Pad(PadMode::Edge), &[x, n.concat(0, &[zeros, n.cast(margin, DType::I64)?])?])?;
    n.apply(Op::Slice, &[resample(n, how, extended, [Some(scales), None])?, zeros, sizes])
}
