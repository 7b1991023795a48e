//! Grid sampling, affine grids and nearest-neighbour resizing, as weighted sums of gathered pixels.

use crate::collections::CollectSmall;
use crate::error::{Result, ensure};
use crate::format::builder::{Builder, END};
use crate::graph::{Binary, Op, Unary, ValueId};
use crate::tensor::DType;

#[derive(Clone, Copy)]
pub struct GridSampler {
    pub filter: GridFilter,
    pub padding: GridPadding,
    /// If set, -1 and 1 are the centres of the outermost pixels. If not, they are the outer edges of those pixels.
    pub align_corners: bool,
}

/// An interpolation filter. The discriminant is the number of pixels that it reads along each axis.
#[derive(Clone, Copy, PartialEq)]
pub enum GridFilter {
    Nearest = 1,
    Linear = 2,
    Cubic = 4,
}

/// The value of pixels outside the image.
#[derive(Clone, Copy, PartialEq)]
pub enum GridPadding {
    Zeros,
    Border,
    Reflection,
}

/// A pixel to read for each output position, and its weight in the result.
#[derive(Clone, Copy)]
struct FilterTap {
    index: ValueId,
    weight: ValueId,
}

/// Samples `x [N,C,...]` at the coordinates `grid [N,...,axes]`, which run from -1 to 1 and list the last axis first.
pub fn grid_sample(b: &Builder, x: ValueId, grid: ValueId, sampler: GridSampler) -> Result<ValueId> {
    let axes = b.rank(x)? as i64 - 2;
    ensure!((1..=3).contains(&axes), Unsupported, "only 1 to 3 spatial axes can be sampled");
    let flat_shape = [b.dim(grid, 0)?, b.literal([1]), b.count_elements(grid, 1, -1)?, b.literal([axes])];
    let coordinates = b.reshape_to(grid, &flat_shape)?;
    let mut taps = vec![FilterTap { index: b.literal(0), weight: b.literal(1.0) }];
    for axis in 0..axes {
        let size = b.dim(x, axis + 2)?;
        let inner_taps = axis_taps(b, b.gather(coordinates, 3, axes - 1 - axis)?, size, sampler)?;
        for outer in std::mem::take(&mut taps) {
            for inner in &inner_taps {
                let index = b.add(b.mul(outer.index, size)?, inner.index)?;
                taps.push(FilterTap { index, weight: b.mul(outer.weight, inner.weight)? });
            }
        }
    }
    let planes = b.shape_slice(x, 0, 2)?;
    let pixels = b.reshape_to(x, &[planes, b.count_elements(x, 2, END)?])?;
    let index_shape = b.concat(0, &[planes, b.literal([1])])?;
    let term = |tap: &FilterTap| {
        let indices = b.expand(tap.index, index_shape)?;
        b.mul(b.apply(Op::GatherElements { axis: 2 }, &[pixels, indices])?, tap.weight)
    };
    let mut sum = term(&taps[0])?;
    for tap in &taps[1..] {
        sum = b.add(sum, term(tap)?)?;
    }
    b.reshape_to(sum, &[planes, b.shape_slice(grid, 1, -1)?])
}

/// Resizes an axis between two sizes by taking every `step`-th pixel. The index is multiplied by `step` in f32, as in
/// ncnn and Paddle, which sometimes picks another pixel than exact arithmetic would.
pub fn pick_nearest(b: &Builder, x: ValueId, axis: i64, [from, to]: [ValueId; 2], step: ValueId) -> Result<ValueId> {
    let positions = b.cast(b.iota(to)?, DType::F32)?;
    let indices = b.cast(b.mul(positions, step)?, DType::I64)?;
    b.gather(x, axis, b.min(indices, b.sub(from, 1)?)?)
}

/// The coordinates to which `theta [N, axes, axes + 1]` maps the pixels of an image whose shape is `size`.
pub fn affine_grid(b: &Builder, theta: ValueId, size: ValueId, align_corners: bool) -> Result<ValueId> {
    let axes = b.required_size(size, 0)? as i64 - 2;
    ensure!((2..=3).contains(&axes), InvalidModel, "size must have 4 or 5 entries");
    let extent = b.slice(size, 0, [2], [END])?;
    // Each position becomes the row (x, y, z, 1), where x runs along the last axis.
    let mut columns = Vec::new();
    for axis in (0..axes).rev() {
        let count = b.gather(extent, 0, axis)?;
        let index = b.cast(b.iota(count)?, DType::F32)?;
        let count = b.cast(count, DType::F32)?;
        let fraction = match align_corners {
            true => b.div(index, b.max(b.sub(count, 1.0)?, 1.0)?)?,
            false => b.div(b.add(index, 0.5)?, count)?,
        };
        let coordinate = b.sub(b.mul(fraction, 2.0)?, 1.0)?;
        let coordinate = b.unsqueeze(coordinate, Vec::from_iter(1..axes - axis))?;
        columns.push(b.expand(coordinate, extent)?);
    }
    columns.push(b.expand(1.0, extent)?);
    let positions = b.reshape(b.stack(-1, &columns)?, [-1, axes + 1])?;
    let moved = b.matmul(positions, b.transpose(theta, [0, 2, 1])?)?;
    b.reshape_to(moved, &[b.dim(theta, 0)?, extent, b.literal([axes])])
}

/// The filter taps along one axis of `size`, for a `coordinate` that runs from -1 to 1.
fn axis_taps(b: &Builder, coordinate: ValueId, size: ValueId, sampler: GridSampler) -> Result<Vec<FilterTap>> {
    let GridSampler { filter, padding, align_corners } = sampler;
    let last = b.sub(size, 1)?;
    let span = b.cast(if align_corners { last } else { size }, DType::F32)?;
    let doubled = b.mul(b.add(coordinate, 1.0)?, span)?;
    let doubled = b.sub(doubled, if align_corners { 0.0 } else { 1.0 })?;
    // The clip keeps a far position outside the image, but within the range of an integer.
    let position = b.unary(Unary::Clip { min: -1e9, max: 1e9 }, b.mul(doubled, 0.5)?)?;
    let base = b.unary(if filter == GridFilter::Nearest { Unary::Round } else { Unary::Floor }, position)?;
    let fraction = b.sub(position, base)?;
    let base = b.cast(base, DType::I64)?;

    let tap = |offset: i64| {
        let distance = b.abs(b.sub(fraction, offset as f32)?)?;
        let mut weight = match (filter, offset) {
            (GridFilter::Nearest, _) => b.literal(1.0),
            (GridFilter::Linear, _) => b.sub(1.0, distance)?,
            // Keys's cubic kernel with a = -0.75.
            (GridFilter::Cubic, 0 | 1) => cubic_polynomial(b, distance, [1.25, -2.25, 0.0, 1.0])?,
            (GridFilter::Cubic, _) => cubic_polynomial(b, distance, [-0.75, 3.75, -6.0, 3.0])?,
        };
        let wanted = b.add(base, offset)?;
        if padding == GridPadding::Reflection {
            let edge = i64::from(!align_corners);
            let mirror = b.add(b.mul(last, 2)?, edge)?;
            let period = b.max(b.add(mirror, edge)?, 1)?;
            let folded = b.binary(Binary::Mod, wanted, period)?;
            return Ok(FilterTap { index: b.min(folded, b.sub(mirror, folded)?)?, weight });
        }
        let index = b.min(b.max(wanted, 0)?, last)?;
        if padding == GridPadding::Zeros {
            weight = b.select(b.equal(index, wanted)?, weight, 0.0)?;
        }
        Ok(FilterTap { index, weight })
    };
    let width = filter as i64;
    (-((width - 1) / 2)..=width / 2).map(tap).collect_small()
}

/// Evaluates a cubic by Horner's rule. The highest coefficient comes first.
fn cubic_polynomial(b: &Builder, x: ValueId, coefficients: [f32; 4]) -> Result<ValueId> {
    let mut sum = b.literal(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = b.add(b.mul(sum, x)?, coefficient)?;
    }
    Ok(sum)
}
