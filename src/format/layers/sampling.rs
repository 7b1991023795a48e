//! Sampling an image at computed places, as sums of gathered pixels.

use crate::error::{Result, ensure};
use crate::format::builder::{Builder, END};
use crate::graph::{Binary, Op, Unary, ValueId};
use crate::tensor::DType;

#[derive(Clone, Copy)]
pub struct Sampler {
    /// Pixels read along each axis: 1 for the nearest, 2 for linear and 4 for cubic.
    pub width: i64,
    pub outside: Outside,
    /// -1 and 1 are the centres of the outermost pixels, and not their outer edges.
    pub corners: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Outside {
    Zeros,
    Border,
    Reflection,
}

/// A pixel to read for each output position, and its share of the result.
#[derive(Clone, Copy)]
struct Tap {
    index: ValueId,
    weight: ValueId,
}

/// Reads `x [N,C,...]` at the places `grid [N,...,axes]`, which run from -1 to 1 and give the last axis first.
pub fn sample(n: &Builder, x: ValueId, grid: ValueId, sampler: Sampler) -> Result<ValueId> {
    let axes = n.rank(x)? as i64 - 2;
    ensure!((1..=3).contains(&axes), Unsupported, "only 1 to 3 spatial axes can be sampled");
    let places = n.reshape_to(grid, &[n.dim(grid, 0)?, n.value([1]), n.count(grid, 1, -1)?, n.value([axes])])?;
    let mut taps = vec![Tap { index: n.value(0), weight: n.value(1.0) }];
    for axis in 0..axes {
        let size = n.dim(x, axis + 2)?;
        let own = axis_taps(n, n.gather(places, 3, axes - 1 - axis)?, size, sampler)?;
        let join = |(outer, inner): (&Tap, &Tap)| {
            let index = n.add(n.mul(outer.index, size)?, inner.index)?;
            Ok(Tap { index, weight: n.mul(outer.weight, inner.weight)? })
        };
        let pairs = taps.iter().flat_map(|outer| own.iter().map(move |inner| (outer, inner)));
        taps = pairs.map(join).collect::<Result<_>>()?;
    }
    let planes = n.shape_part(x, 0, 2)?;
    let pixels = n.reshape_to(x, &[planes, n.count(x, 2, END)?])?;
    let spread = n.concat(0, &[planes, n.value([1])])?;
    let term = |tap: &Tap| {
        n.mul(n.apply(Op::GatherElements { axis: 2 }, &[pixels, n.expand(tap.index, spread)?])?, tap.weight)
    };
    let sum = taps[1..].iter().try_fold(term(&taps[0])?, |sum, tap| n.add(sum, term(tap)?))?;
    n.reshape_to(sum, &[planes, n.shape_part(grid, 1, -1)?])
}

/// Resizes an axis between two sizes by taking every `step`-th pixel. The product is in f32, as in ncnn and Paddle,
/// which now and then picks another pixel than a division would.
pub fn pick_nearest(n: &Builder, x: ValueId, axis: i64, [from, to]: [ValueId; 2], step: ValueId) -> Result<ValueId> {
    let places = n.cast(n.mul(n.cast(n.iota(to)?, DType::F32)?, step)?, DType::I64)?;
    n.gather(x, axis, n.min(places, n.sub(from, 1)?)?)
}

/// The places to which `theta [N, axes, axes + 1]` maps the pixels of an image whose shape is `size`.
pub fn affine_grid(n: &Builder, theta: ValueId, size: ValueId, corners: bool) -> Result<ValueId> {
    let axes = n.fixed_size(size, 0)? as i64 - 2;
    ensure!((2..=3).contains(&axes), InvalidModel, "size must have 4 or 5 entries");
    let extent = n.slice(size, 0, [2], [END])?;
    // Each position as the row (x, y, z, 1), where x runs along the last axis.
    let mut columns = Vec::new();
    for axis in (0..axes).rev() {
        let count = n.gather(extent, 0, axis)?;
        let index = n.cast(n.iota(count)?, DType::F32)?;
        let count = n.cast(count, DType::F32)?;
        let fraction = match corners {
            true => n.div(index, n.max(n.sub(count, 1.0)?, 1.0)?)?,
            false => n.div(n.add(index, 0.5)?, count)?,
        };
        let place = n.unsqueeze(n.sub(n.mul(fraction, 2.0)?, 1.0)?, Vec::from_iter(1..axes - axis))?;
        columns.push(n.expand(place, extent)?);
    }
    columns.push(n.expand(1.0, extent)?);
    let moved = n.matmul(n.reshape(n.stack(-1, &columns)?, [-1, axes + 1])?, n.transpose(theta, [0, 2, 1])?)?;
    n.reshape_to(moved, &[n.dim(theta, 0)?, extent, n.value([axes])])
}

/// The taps along one axis of `size`, for places that run from -1 to 1.
fn axis_taps(n: &Builder, place: ValueId, size: ValueId, sampler: Sampler) -> Result<Vec<Tap>> {
    use Outside::*;
    let Sampler { width, outside, corners } = sampler;
    let last = n.sub(size, 1)?;
    let span = n.cast(if corners { last } else { size }, DType::F32)?;
    let place = n.mul(n.sub(n.mul(n.add(place, 1.0)?, span)?, if corners { 0.0 } else { 1.0 })?, 0.5)?;
    // Far places stay far, and within what an integer can hold.
    let place = n.unary(Unary::Clip { min: -1e9, max: 1e9 }, place)?;
    let base = n.unary(if width == 1 { Unary::Round } else { Unary::Floor }, place)?;
    let fraction = n.sub(place, base)?;
    let base = n.cast(base, DType::I64)?;

    let tap = |offset: i64| {
        let distance = n.unary(Unary::Abs, n.sub(fraction, offset as f32)?)?;
        let cubic = |terms: [f32; 4]| {
            terms[1..].iter().try_fold(n.value(terms[0]), |sum, &term| n.add(n.mul(sum, distance)?, term))
        };
        let weight = match (width, offset) {
            (1, _) => n.value(1.0),
            (2, _) => n.sub(1.0, distance)?,
            // Keys's kernel with a = -0.75.
            (_, 0 | 1) => cubic([1.25, -2.25, 0.0, 1.0])?,
            _ => cubic([-0.75, 3.75, -6.0, 3.0])?,
        };
        let wanted = n.add(base, offset)?;
        if outside == Reflection {
            let mirror = n.add(n.mul(last, 2)?, i64::from(!corners))?;
            let folded = n.binary(Binary::Mod, wanted, n.max(n.add(mirror, i64::from(!corners))?, 1)?)?;
            return Ok(Tap { index: n.min(folded, n.sub(mirror, folded)?)?, weight });
        }
        let index = n.min(n.max(wanted, 0)?, last)?;
        Ok(Tap {
            index,
            weight: if outside == Zeros { n.select(n.equal(index, wanted)?, weight, 0.0)? } else { weight },
        })
    };
    (-((width - 1) / 2)..=width / 2).map(tap).collect()
}
