//! Resizing, and sampling at given places.

use super::Lowering::Image;
use super::Rows;
use crate::error::{Result, bail, ensure};
use crate::format::builder::END;
use crate::format::layers::sampling::{Outside, Sampler, sample};
use crate::format::mnn::layout::Layout;
use crate::format::mnn::node::Node;
use crate::graph::Coordinates::*;
use crate::graph::{Filter, Op, Resampling, Rounding, ValueId};
use crate::tensor::{DType, Tensor};

pub const OPERATORS: Rows = &[("GridSample", Image(grid)), ("Interp", Image(interpolate)), ("Resize", Image(resize))];

const LINEAR: Filter = Filter::Linear { antialias: false };

fn interpolate(n: &Node, x: ValueId) -> Result<ValueId> {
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
        // Depth, height and width. One spatial axis is a height.
        let used = [1..2, 1..3, 0..3][rank - 3].clone();
        let sizes = [p.int(12, 0)?, p.int(3, 0)?, p.int(2, 0)?];
        let scales = [p.float(11, 0.0)?, p.float(1, 0.0)?, p.float(0, 0.0)?];
        return match &sizes[used.clone()] {
            sizes if sizes.contains(&0) => by_factors(n, x, how, &scales[used]),
            sizes => to_spatial_sizes(n, x, how, n.value(sizes.to_vec())),
        };
    };
    if n.fixed_size(given, 0)? != rank {
        return to_spatial_sizes(n, x, how, n.sizes(1)?);
    }
    if n.layout() == Layout::Nhwc {
        given = n.gather(given, 0, Vec::from_iter([0, -1].into_iter().chain(1..rank as i64 - 1)))?;
    }
    match n.dtype(given).is_float() {
        // Corners are aligned to the size as it is rounded.
        true if coordinates == AlignCorners => to_sizes(n, x, how, scaled_sizes(n, n.shape(x)?, given)?),
        true => n.apply(Op::Resize(how), &[x, given]),
        false => to_sizes(n, x, how, n.cast(given, DType::I64)?),
    }
}

fn resize(n: &Node, x: ValueId) -> Result<ValueId> {
    let factors = [n.params.float(1, 0.0)?, n.params.float(0, 0.0)?];
    by_factors(n, x, Resampling { filter: LINEAR, coordinates: Asymmetric }, &factors)
}

/// The factors give the sizes, and it is those that place the samples. For whole factors that is the same.
fn by_factors(n: &Node, x: ValueId, how: Resampling, factors: &[f32]) -> Result<ValueId> {
    if factors.iter().all(|factor| factor.fract() == 0.0) {
        return n.apply(Op::Resize(how), &[x, n.constant(Tensor::vector([&[1.0; 2], factors].concat()))]);
    }
    let factors = n.constant(Tensor::vector(factors.to_vec()));
    to_spatial_sizes(n, x, how, scaled_sizes(n, n.shape_part(x, 2, END)?, factors)?)
}

fn scaled_sizes(n: &Node, sizes: ValueId, factors: ValueId) -> Result<ValueId> {
    let scaled = |axis| {
        let size = n.gather(sizes, 0, [axis])?;
        let factor = n.gather(factors, 0, [axis])?;
        match n.known_float(factor) {
            Some(whole) if whole.fract() == 0.0 => n.mul(size, whole as i64),
            _ => n.cast(n.mul(n.cast(size, DType::F32)?, factor)?, DType::I64),
        }
    };
    n.concat(0, &(0..n.fixed_size(sizes, 0)? as i64).map(scaled).collect::<Result<Vec<_>>>()?)
}

fn to_spatial_sizes(n: &Node, x: ValueId, how: Resampling, sizes: ValueId) -> Result<ValueId> {
    to_sizes(n, x, how, n.concat(0, &[n.shape_part(x, 0, 2)?, sizes])?)
}

fn to_sizes(n: &Node, x: ValueId, how: Resampling, sizes: ValueId) -> Result<ValueId> {
    Ok(n.node(Op::Resize(how), &[Some(x), None, Some(sizes)])?[0])
}

fn grid(n: &Node, x: ValueId) -> Result<ValueId> {
    ensure!(!n.params.flag(3)?, Unsupported, "its gradient is not supported");
    let width = n.params.choice(0, "filter", &[2, 1])?;
    let outside = n.params.choice(1, "border", &[Outside::Zeros, Outside::Border, Outside::Reflection])?;
    sample(n, x, n.input(1)?, Sampler { width, outside, corners: n.params.flag(2)? })
}
