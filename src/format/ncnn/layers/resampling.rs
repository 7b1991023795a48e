//! Layers that read an image between its pixels.

use super::Lowering::One;
use super::{Table, window};
use crate::error::{Result, bail, ensure};
use crate::format::layers::sampling::{Outside, Sampler, pick_nearest, sample};
use crate::format::ncnn::expression;
use crate::format::ncnn::layer::{Layer, Side};
use crate::graph::{Coordinates, Filter, Op, Resampling, Rounding, ValueId};
use crate::tensor::{DType, Tensor};

pub const LAYERS: Table =
    &[("DeformableConv2D", One(deformable_conv)), ("GridSample", One(grid_sample)), ("Interp", One(interp))];

const NEAREST: Filter = Filter::Nearest(Rounding::Floor);
const FILTERS: [Filter; 3] = [
    NEAREST,
    Filter::Linear { antialias: false },
    Filter::Cubic { a: -0.75, exclude_outside: false, antialias: false },
];

/// Resizes the H and W of an image, or the W of a matrix. A vector becomes an image with a channel for each element.
fn interp(l: &Layer) -> Result<ValueId> {
    let given = l.input(0)?;
    let dims = l.blob_dims(given)?;
    ensure!(dims <= 3, Unsupported, "its input has 4 dimensions");
    let x = if dims == 1 { l.unsqueeze(given, [2, 3])? } else { given };
    let filter = l.params.choice(0, 1, &FILTERS)?;
    let corners = l.params.flag(6)?;
    let scales = [l.params.float(1, 1.0)?, l.params.float(2, 1.0)?];
    let stated = stated_sizes(l, x)?;
    // The axes to resize, each with its place in the lists of height and width.
    let axes = if dims == 2 { &[(2, 1)][..] } else { &[(2, 0), (3, 1)] };
    let coordinates = match filter {
        NEAREST => Coordinates::Asymmetric,
        _ if corners => Coordinates::AlignCorners,
        _ => Coordinates::HalfPixel,
    };
    let resize = Op::Resize(Resampling { filter, coordinates });
    let factors = [1.0, 1.0].into_iter().chain(axes.iter().map(|&(_, side)| scales[side]));
    let factors = l.constant(Tensor::vector(factors.collect()));

    // With these scales, the usual ones, the operator reads the same places as ncnn does.
    let is_plain = |scale: f32| scale == scale.round() && (filter != NEAREST || (scale as u32).is_power_of_two());
    if stated.is_none() && axes.iter().all(|&(_, side)| is_plain(scales[side])) {
        return l.apply(resize, &[x, factors]);
    }
    let real = |size| l.cast(size, DType::F32);
    let size = |&(axis, side): &(i64, usize)| match stated {
        Some(sizes) => Ok(sizes[side]),
        None => l.cast(l.mul(real(l.dim(x, axis)?)?, scales[side])?, DType::I64),
    };
    let sizes = axes.iter().map(size).collect::<Result<Vec<_>>>()?;
    let before = l.shape(x)?;
    let after = l.concat(0, &[&[l.shape_part(x, 0, 2)?], &sizes[..]].concat())?;
    // A scale that is too near 1 to change a size is ignored: by the linear filter for that axis, by the nearest only
    // if neither changes, and by the cubic never.
    if filter == NEAREST {
        let idle = l.and(l.equal(l.dim(x, 2)?, sizes[0])?, l.equal(l.dim(x, -1)?, sizes[sizes.len() - 1])?)?;
        return axes.iter().zip(sizes).try_fold(x, |y, (&(axis, side), to)| {
            let from = l.dim(x, axis)?;
            let step = if stated.is_some() {
                l.div(real(from)?, real(to)?)?
            } else {
                l.select(idle, 1.0, scales[side].recip())?
            };
            pick_nearest(l, y, axis, [from, to], step)
        });
    }
    if stated.is_some() || corners {
        return Ok(l.node(resize, &[Some(x), None, Some(after)])?[0]);
    }
    let factors = if filter == FILTERS[1] { l.select(l.equal(before, after)?, 1.0, factors)? } else { factors };
    // The reshape changes nothing, but keeps the sizes that are known.
    l.reshape_to(l.apply(resize, &[x, factors])?, &[after])
}

/// The output's height and width, unless they follow from the scales.
fn stated_sizes(l: &Layer, x: ValueId) -> Result<Option<[ValueId; 2]>> {
    let fixed = [l.params.at_least(0, 3, 0)?, l.params.at_least(0, 4, 0)?];
    let from_blob = l.params.flag(5)?;
    Ok(match expression::evaluate(l, 9)?.as_deref() {
        Some(&[width]) => Some([l.side(x, Side::H)?, width]),
        Some(&[width, height]) => Some([height, width]),
        Some(sizes) => bail!(InvalidModel, "its expression gives {} sizes, not 1 or 2", sizes.len()),
        None if from_blob => Some([l.side(l.input(1)?, Side::H)?, l.side(l.input(1)?, Side::W)?]),
        None => (!fixed.contains(&0)).then(|| fixed.map(|size| l.value([size as i64]))),
    })
}

fn grid_sample(l: &Layer) -> Result<ValueId> {
    let dims = l.blob_dims(l.input(0)?)?;
    ensure!(dims >= 3, InvalidModel, "its input has no channels");
    let blobs = l.same_batch(&[l.input(0)?, l.input_with(1, dims)?])?;
    let grid = if l.params.flag(3)? { l.move_axis(blobs[1], 1, -1)? } else { blobs[1] };
    let outside = l.params.choice(1, 1, &[Outside::Zeros, Outside::Border, Outside::Reflection])?;
    sample(
        l,
        blobs[0],
        grid,
        Sampler { width: l.params.choice(0, 1, &[2, 1, 4])?, outside, corners: l.params.flag(2)? },
    )
}

/// Samples every tap at its shifted place, and then convolves the samples with a 1x1 kernel.
fn deformable_conv(l: &Layer) -> Result<ValueId> {
    let kernel = window::kernel(l)?;
    let window = window::of_convolution(l)?;
    let outputs = l.params.positive(0)?;
    let columns = l.weights_per(6, &[outputs, kernel[0], kernel[1]])? * kernel[0] * kernel[1];
    let weight = l.tagged(&[outputs, columns, 1, 1])?;
    let bias = l.bias(5, outputs)?;
    let blobs = l.same_batch(&[l.input_with(0, 3)?, l.input_with(1, 3)?])?;
    let mask = (l.input_count() > 2).then(|| l.input_with(2, 3)).transpose()?;
    let patches = l.deformed_patches([blobs[0], blobs[1]], mask, &kernel, &window)?;
    let shape = [l.dim(blobs[1], 0)?, l.value([columns as i64]), l.shape_part(blobs[1], 2, 4)?];
    l.activate(l.convolve_patches([l.reshape_to(patches, &shape)?, weight], bias, 1)?)
}
