//! Resampling: `Interp`, `GridSample` and deformable convolution.

use super::lowering::LayerTable;
use super::lowering::Lowering::One;
use super::window;
use crate::collections::CollectSmall;
use crate::error::{Result, bail, ensure};
use crate::format::lowerings::grid_sample::{self, GridFilter, GridPadding, GridSampler, pick_nearest};
use crate::format::ncnn::expression;
use crate::format::ncnn::layer::{NamedAxis, NcnnLayer};
use crate::graph::{Coordinates, Filter, Op, Resampling, Rounding, ValueId};
use crate::tensor::{DType, Tensor};

pub const LAYERS: LayerTable =
    &[("DeformableConv2D", One(deformable_conv)), ("GridSample", One(grid_sample)), ("Interp", One(interp))];

const NEAREST: Filter = Filter::Nearest(Rounding::Floor);
const FILTERS: [Filter; 3] = [
    NEAREST,
    Filter::Linear { antialias: false },
    Filter::Cubic { a: -0.75, exclude_outside: false, antialias: false },
];

/// Resizes the H and W of an image, or the W of a matrix. A vector becomes an image with a channel for each element.
fn interp(l: &NcnnLayer) -> Result<ValueId> {
    let given = l.input(0)?;
    let dims = l.blob_dims(given)?;
    ensure!(dims <= 3, Unsupported, "its input has 4 dimensions");
    let x = if dims == 1 { l.unsqueeze(given, [2, 3])? } else { given };
    let filter = l.params.choice(0, 1, &FILTERS)?;
    let corners = l.params.flag(6)?;
    let scales = [l.params.float(1, 1.0)?, l.params.float(2, 1.0)?];
    let stated = stated_sizes(l, x)?;
    // Each entry is an axis to resize, and its index in the `[height, width]` lists.
    let axes = if dims == 2 { &[(2, 1)][..] } else { &[(2, 0), (3, 1)] };
    let coordinates = match filter {
        NEAREST => Coordinates::Asymmetric,
        _ if corners => Coordinates::AlignCorners,
        _ => Coordinates::HalfPixel,
    };
    let resize = Op::Resize(Resampling { filter, coordinates });
    let factors = [1.0, 1.0].into_iter().chain(axes.iter().map(|&(_, side)| scales[side]));
    let factors = l.constant(Tensor::vector(factors.collect_small()));

    // With these scales, which are the usual ones, the resize operator samples the same positions as ncnn.
    let is_plain = |scale: f32| scale == scale.round() && (filter != NEAREST || (scale as u32).is_power_of_two());
    if stated.is_none() && axes.iter().all(|&(_, side)| is_plain(scales[side])) {
        return l.apply(resize, &[x, factors]);
    }
    let as_float = |size| l.cast(size, DType::F32);
    let size = |&(axis, side): &(i64, usize)| match stated {
        Some(sizes) => Ok(sizes[side]),
        None => l.cast(l.mul(as_float(l.dim(x, axis)?)?, scales[side])?, DType::I64),
    };
    let sizes = axes.iter().map(size).collect_small::<Result<Vec<_>>>()?;
    let before = l.shape(x)?;
    let after = l.concat(0, &[&[l.shape_slice(x, 0, 2)?], &sizes[..]].concat())?;
    // ncnn may ignore a scale that is too close to 1 to change a size. The linear filter does so for each axis, the
    // nearest filter only if neither size changes, and the cubic filter never.
    if filter == NEAREST {
        let keeps_height = l.equal(l.dim(x, 2)?, sizes[0])?;
        let keeps_width = l.equal(l.dim(x, -1)?, sizes[sizes.len() - 1])?;
        let is_unchanged = l.and(keeps_height, keeps_width)?;
        return axes.iter().zip(sizes).try_fold(x, |y, (&(axis, side), to)| {
            let from = l.dim(x, axis)?;
            let step = if stated.is_some() {
                l.div(as_float(from)?, as_float(to)?)?
            } else {
                l.select(is_unchanged, 1.0, scales[side].recip())?
            };
            pick_nearest(l, y, axis, [from, to], step)
        });
    }
    if stated.is_some() || corners {
        return l.apply_optional(resize, &[Some(x), None, Some(after)]);
    }
    let factors = if filter == FILTERS[1] { l.select(l.equal(before, after)?, 1.0, factors)? } else { factors };
    // The reshape changes no data. It tells shape inference the sizes that are known.
    l.reshape_to(l.apply(resize, &[x, factors])?, &[after])
}

/// The output's height and width, unless they follow from the scales.
fn stated_sizes(l: &NcnnLayer, x: ValueId) -> Result<Option<[ValueId; 2]>> {
    let fixed = [l.params.at_least(0, 3, 0)?, l.params.at_least(0, 4, 0)?];
    let from_blob = l.params.flag(5)?;
    Ok(match expression::evaluate(l, 9)?.as_deref() {
        Some(&[width]) => Some([l.named_axis_size(x, NamedAxis::H)?, width]),
        Some(&[width, height]) => Some([height, width]),
        Some(sizes) => bail!(InvalidModel, "its expression gives {} sizes, not 1 or 2", sizes.len()),
        None if from_blob => {
            let reference = l.input(1)?;
            Some([l.named_axis_size(reference, NamedAxis::H)?, l.named_axis_size(reference, NamedAxis::W)?])
        }
        None => (!fixed.contains(&0)).then(|| fixed.map(|size| l.literal([size as i64]))),
    })
}

fn grid_sample(l: &NcnnLayer) -> Result<ValueId> {
    let dims = l.blob_dims(l.input(0)?)?;
    ensure!(dims >= 3, InvalidModel, "its input has no channels");
    let blobs = l.same_batch(&[l.input(0)?, l.input_with_dims(1, dims)?])?;
    let grid = if l.params.flag(3)? { l.move_axis(blobs[1], 1, -1)? } else { blobs[1] };
    let sampler = GridSampler {
        filter: l.params.choice(0, 1, &[GridFilter::Linear, GridFilter::Nearest, GridFilter::Cubic])?,
        padding: l.params.choice(1, 1, &[GridPadding::Zeros, GridPadding::Border, GridPadding::Reflection])?,
        align_corners: l.params.flag(2)?,
    };
    grid_sample::grid_sample(l, blobs[0], grid, sampler)
}

/// Samples the input at each tap's offset position, and then convolves the samples with a 1x1 kernel.
fn deformable_conv(l: &NcnnLayer) -> Result<ValueId> {
    let kernel = window::kernel(l)?;
    let window = window::of_convolution(l)?;
    let outputs = l.params.positive(0)?;
    let columns = l.weights_per(6, &[outputs, kernel[0], kernel[1]])? * kernel[0] * kernel[1];
    let weight = l.tagged_weights(&[outputs, columns, 1, 1])?;
    let bias = l.bias(5, outputs)?;
    let blobs = l.same_batch(&[l.input_with_dims(0, 3)?, l.input_with_dims(1, 3)?])?;
    let mask = (l.input_count() > 2).then(|| l.input_with_dims(2, 3)).transpose()?;
    let patches = l.deformed_patches(blobs[0], blobs[1], mask, &kernel, &window)?;
    let shape = [l.dim(blobs[1], 0)?, l.literal([columns as i64]), l.shape_slice(blobs[1], 2, 4)?];
    l.activate(l.convolve_patches(l.reshape_to(patches, &shape)?, weight, bias, 1)?)
}
