//! Resizing and grid sampling.

use super::lowering::Lowering::Image;
use super::lowering::OperatorTable;
use crate::collections::CollectSmall;
use crate::error::{Result, bail, ensure};
use crate::format::builder::END;
use crate::format::lowerings::grid_sample::{GridFilter, GridPadding, GridSampler, grid_sample};
use crate::format::mnn::layout::MnnLayout;
use crate::format::mnn::node::MnnNode;
use crate::graph::Coordinates::*;
use crate::graph::{Filter, Op, Resampling, Rounding, ValueId};
use crate::tensor::{DType, Tensor};

pub const OPERATORS: OperatorTable =
    &[("GridSample", Image(grid)), ("Interp", Image(interpolate)), ("Resize", Image(resize))];

const LINEAR: Filter = Filter::Linear { antialias: false };

fn interpolate(n: &MnnNode, x: ValueId) -> Result<ValueId> {
    let p = n.params;
    let rank = n.rank(x)?;
    ensure!((3..=5).contains(&rank), Unsupported, "only 1 to 3 spatial axes can be resized");
    let filter = match p.int(4, 0)? {
        1 => Filter::Nearest(Rounding::Floor),
        2 => LINEAR,
        3 => Filter::Cubic { a: p.float(9, -0.75)?, exclude_outside: false, antialias: false },
        4 => Filter::Nearest(Rounding::HalfDown),
        code => bail!(Unsupported, "filter {code} is not supported"),
    };
    let stated = [
        None,
        Some(AlignCorners),
        Some(HalfPixel),
        Some(PytorchHalfPixel),
        Some(Asymmetric),
        Some(TfHalfPixelForNearest),
    ];
    let coordinates = match p.choice(10, "coordinate mode", &stated)? {
        Some(coordinates) => coordinates,
        None if p.flag(6)? && filter != Filter::Nearest(Rounding::Floor) => HalfPixel,
        None if p.flag(5)? => AlignCorners,
        None => Asymmetric,
    };
    let how = Resampling { filter, coordinates };

    let Some(mut given) = n.optional(1) else {
        // The lists hold depth, height and width. A single spatial axis counts as the height.
        let used = [1..2, 1..3, 0..3][rank - 3].clone();
        let sizes = [p.int(12, 0)?, p.int(3, 0)?, p.int(2, 0)?];
        let scales = [p.float(11, 0.0)?, p.float(1, 0.0)?, p.float(0, 0.0)?];
        return match &sizes[used.clone()] {
            sizes if sizes.contains(&0) => by_factors(n, x, how, &scales[used]),
            sizes => to_spatial_sizes(n, x, how, n.literal(sizes.to_vec())),
        };
    };
    if n.required_size(given, 0)? != rank {
        return to_spatial_sizes(n, x, how, n.sizes(1)?);
    }
    if n.layout() == MnnLayout::Nhwc {
        let mut order = vec![0, -1];
        order.extend(1..rank as i64 - 1);
        given = n.gather(given, 0, order)?;
    }
    match n.dtype(given).is_float() {
        // With aligned corners, MNN samples by the rounded size and not by the scale.
        true if coordinates == AlignCorners => to_sizes(n, x, how, scaled_sizes(n, n.shape(x)?, given)?),
        true => n.apply(Op::Resize(how), &[x, given]),
        false => to_sizes(n, x, how, n.cast(given, DType::I64)?),
    }
}

fn resize(n: &MnnNode, x: ValueId) -> Result<ValueId> {
    let factors = [n.params.float(1, 0.0)?, n.params.float(0, 0.0)?];
    by_factors(n, x, Resampling { filter: LINEAR, coordinates: Asymmetric }, &factors)
}

/// MNN computes sizes from the factors, and samples by those sizes. For whole factors both ways agree.
fn by_factors(n: &MnnNode, x: ValueId, how: Resampling, factors: &[f32]) -> Result<ValueId> {
    if factors.iter().all(|factor| factor.fract() == 0.0) {
        return n.apply(Op::Resize(how), &[x, n.constant(Tensor::vector([&[1.0; 2], factors].concat()))]);
    }
    let factors = n.constant(Tensor::vector(factors.to_vec()));
    to_spatial_sizes(n, x, how, scaled_sizes(n, n.shape_slice(x, 2, END)?, factors)?)
}

fn scaled_sizes(n: &MnnNode, sizes: ValueId, factors: ValueId) -> Result<ValueId> {
    let scaled = |axis| {
        let size = n.gather(sizes, 0, [axis])?;
        let factor = n.gather(factors, 0, [axis])?;
        match n.known_float(factor) {
            Some(whole) if whole.fract() == 0.0 => n.mul(size, whole as i64),
            _ => n.cast(n.mul(n.cast(size, DType::F32)?, factor)?, DType::I64),
        }
    };
    n.concat(0, &(0..n.required_size(sizes, 0)? as i64).map(scaled).collect_small::<Result<Vec<_>>>()?)
}

fn to_spatial_sizes(n: &MnnNode, x: ValueId, how: Resampling, sizes: ValueId) -> Result<ValueId> {
    to_sizes(n, x, how, n.concat(0, &[n.shape_slice(x, 0, 2)?, sizes])?)
}

fn to_sizes(n: &MnnNode, x: ValueId, how: Resampling, sizes: ValueId) -> Result<ValueId> {
    n.apply_optional(Op::Resize(how), &[Some(x), None, Some(sizes)])
}

fn grid(n: &MnnNode, x: ValueId) -> Result<ValueId> {
    ensure!(!n.params.flag(3)?, Unsupported, "its gradient is not supported");
    let sampler = GridSampler {
        filter: n.params.choice(0, "filter", &[GridFilter::Linear, GridFilter::Nearest])?,
        padding: n.params.choice(1, "border", &[GridPadding::Zeros, GridPadding::Border, GridPadding::Reflection])?,
        align_corners: n.params.flag(2)?,
    };
    grid_sample(n, x, n.input(1)?, sampler)
}
