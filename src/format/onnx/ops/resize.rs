//! `Upsample` and `Resize`, in all their opset versions.

use super::lowering::Lowering::One;
use super::lowering::OperatorTable;
use crate::error::{Result, bail, ensure};
use crate::format::onnx::node::{OnnxNode, required};
use crate::graph::{Coordinates, Filter, Op, PadMode, Reduction, Resampling, Rounding, Unary, ValueId};
use crate::tensor::{DType, Tensor};

pub const OPERATORS: OperatorTable = &[
    ("Resize", One(|n| if n.opset < 11 { by_scales(n, n.input(1)?) } else { resize(n) })),
    ("Upsample", One(upsample)),
];

fn upsample(n: &OnnxNode) -> Result<ValueId> {
    let scales = match n.opset {
        ..7 => vec![1.0, 1.0, n.float_or("height_scale", 1.0)?, n.float_or("width_scale", 1.0)?],
        7..9 => required("scales", n.floats("scales")?)?,
        _ => return by_scales(n, n.input(1)?),
    };
    by_scales(n, n.constant(Tensor::vector(scales)))
}

/// Before opset 11, `nearest` rounds down on an axis that grows and up on one that shrinks.
fn by_scales(n: &OnnxNode, scales: ValueId) -> Result<ValueId> {
    let apply = |filter, x, scales| {
        let resampling = Resampling { filter, coordinates: Coordinates::Asymmetric };
        resample(n, resampling, x, Some(scales), None)
    };
    if n.choice("mode", &[("nearest", false), ("linear", true), ("bilinear", true)])? {
        return apply(Filter::Linear { antialias: false }, n.input(0)?, scales);
    }
    let grown = apply(Filter::Nearest(Rounding::Floor), n.input(0)?, n.max(scales, 1.0)?)?;
    if n.known_float(n.reduce(Reduction::Min, scales, [0], false)?).is_some_and(|least| least >= 1.0) {
        return Ok(grown);
    }
    apply(Filter::Nearest(Rounding::Ceil), grown, n.min(scales, 1.0)?)
}

fn resample(
    n: &OnnxNode,
    how: Resampling,
    x: ValueId,
    scales: Option<ValueId>,
    sizes: Option<ValueId>,
) -> Result<ValueId> {
    let dtype = n.dtype(x);
    let exact =
        matches!((dtype, how.filter), (DType::F32 | DType::F64, _) | (DType::U8 | DType::I8, Filter::Nearest(_)));
    ensure!(exact, Unsupported, "{dtype} cannot be resized in this mode");
    let resized = n.apply_optional(Op::Resize(how), &[Some(n.as_float(x)?), scales, sizes])?;
    n.cast(resized, dtype)
}

fn resampling(n: &OnnxNode) -> Result<Resampling> {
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

fn resize(n: &OnnxNode) -> Result<ValueId> {
    // `extrapolation_value` and the `roi` input serve only `tf_crop_and_resize`, which is refused.
    n.ignore_attributes(&["extrapolation_value"]);
    n.optional(1)?;
    let x = n.input(0)?;
    let how = resampling(n)?;
    let axes = n.ints("axes")?;
    let given = |index| Ok(n.optional(index)?.filter(|&list| n.known_size(list, 0) != Some(0)));
    // Extends a list for `axes` to one for every axis, taking the other entries from `whole`.
    let complete = |list, whole| match &axes {
        Some(axes) => n.apply(Op::ScatterElements { axis: 0, combine: None }, &[whole, n.literal(axes.clone()), list]),
        None => Ok(list),
    };
    let policies = [("stretch", None), ("not_larger", Some(Reduction::Min)), ("not_smaller", Some(Reduction::Max))];
    let policy = n.choice("keep_aspect_ratio_policy", &policies)?;
    let shape = n.shape(x)?;
    let ones = || n.expand(1.0, n.shape(shape)?);
    match (given(2)?, given(3)?, policy) {
        (Some(scales), None, _) => resample(n, how, x, Some(complete(scales, ones()?)?), None),
        (None, Some(sizes), None) => resample(n, how, x, None, Some(complete(sizes, shape)?)),
        (None, Some(sizes), Some(pick)) => {
            let old_sizes = axes.clone().map_or(Ok(shape), |axes| n.gather(shape, 0, axes))?;
            let ratios = n.div(n.cast(sizes, DType::F32)?, n.cast(old_sizes, DType::F32)?)?;
            let scale = n.reduce(pick, ratios, [0], true)?;
            let scales = n.expand(scale, n.shape(sizes)?)?;
            resize_rounding_sizes(n, how, x, complete(scales, ones()?)?)
        }
        _ => bail!(InvalidModel, "exactly one of scales and sizes must be given"),
    }
}

/// Resizes by `scales` with the output sizes rounded to the nearest integer. The resize operator rounds down, so the
/// input is padded at its far edges and the result is cropped.
fn resize_rounding_sizes(n: &OnnxNode, how: Resampling, x: ValueId, scales: ValueId) -> Result<ValueId> {
    let ignores_sizes = matches!(how.coordinates, Coordinates::HalfPixel | Coordinates::Asymmetric)
        && !matches!(how.filter, Filter::Cubic { exclude_outside: true, .. });
    ensure!(ignores_sizes, Unsupported, "keep_aspect_ratio_policy is not supported in this mode");
    let shape = n.shape(x)?;
    let exact_sizes = n.mul(n.cast(shape, DType::F32)?, scales)?;
    let sizes = n.cast(n.add(exact_sizes, 0.5)?, DType::I64)?;
    let one_output_pixel = n.unary(Unary::Ceil, n.div(1.0, scales)?)?;
    let margin = n.select(n.equal(scales, 1.0)?, 0.0, one_output_pixel)?;
    let zeros = n.expand(0, n.shape(shape)?)?;
    let pads = n.concat(0, &[zeros, n.cast(margin, DType::I64)?])?;
    let extended = n.apply(Op::Pad(PadMode::Edge), &[x, pads])?;
    let resized = resample(n, how, extended, Some(scales), None)?;
    n.apply(Op::Slice, &[resized, zeros, sizes])
}
