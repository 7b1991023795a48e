//! The transforms of Winograd's F(2×2, 3×3) and F(4×4, 3×3), vectorised across channels.
//!
//! `SIDE` is the side of a tile of inputs or of points: 4 or 6. A tile of outputs is two smaller.

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};

use crate::cpu::ops::epilogue::Epilogue;
use crate::cpu::simd::{clamped, vector_starts};

pub const MAX_SIDE: usize = 6;
/// The transforms prefetch this far along each line. The processor does not follow so many short streams by itself.
const PREFETCH_PIXELS: usize = 8;
/// F(4, 3) interpolates at 0, ±A, ±B and ∞. These round less than the usual 1 and 2, and their powers are exact.
const A: f32 = 0.75;
const B: f32 = 1.5;

/// Returns the coefficients of the three taps for one point, along one axis.
pub fn filter_coefficients(side: usize, point: usize) -> [f32; 3] {
    let powers = |x: f32, other: f32| [1.0, x, x * x].map(|power| power / (2.0 * x * x * (x * x - other * other)));
    match (side, point) {
        (4, _) => [[1.0, 0.0, 0.0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0.0, 0.0, 1.0]][point],
        (_, 0) => [1.0 / (A * A * B * B), 0.0, 0.0],
        (_, 1) => powers(A, B),
        (_, 2) => powers(-A, B),
        (_, 3) => powers(B, A),
        (_, 4) => powers(-B, A),
        _ => [0.0, 0.0, 1.0],
    }
}

/// Transforms inputs into points along one axis.
#[inline(always)]
fn to_points<I: Isa, const SIDE: usize>(isa: I, x: [I::F32; MAX_SIDE]) -> [I::F32; MAX_SIDE] {
    let ops = isa.f32();
    if SIDE == 4 {
        return [ops.sub(x[0], x[2]), ops.add(x[1], x[2]), ops.sub(x[2], x[1]), ops.sub(x[3], x[1]), x[4], x[5]];
    }
    let mut points = x;
    for (point, first) in [(0, 0), (5, 1)] {
        let upper = ops.mul_add(ops.splat(-A * A - B * B), x[first + 2], x[first + 4]);
        points[point] = ops.mul_add(ops.splat(A * A * B * B), x[first], upper);
    }
    for (point, own, other) in [(1, A, B), (3, B, A)] {
        let even = ops.mul_add(ops.splat(-other * other), x[2], x[4]);
        let odd = ops.mul_add(ops.splat(-other * other), x[1], x[3]);
        points[point] = ops.mul_add(ops.splat(own), odd, even);
        points[point + 1] = ops.mul_add(ops.splat(-own), odd, even);
    }
    points
}

/// Transforms points into outputs along one axis.
#[inline(always)]
fn to_outputs<I: Isa, const SIDE: usize>(isa: I, points: [I::F32; MAX_SIDE]) -> [I::F32; MAX_SIDE - 2] {
    let ops = isa.f32();
    let even_a = ops.add(points[1], points[2]);
    let odd_a = ops.sub(points[1], points[2]);
    if SIDE == 4 {
        return [ops.add(points[0], even_a), ops.add(odd_a, points[3]), ops.zero(), ops.zero()];
    }
    let even_b = ops.add(points[3], points[4]);
    let odd_b = ops.sub(points[3], points[4]);
    [
        ops.add(points[0], ops.add(even_a, even_b)),
        ops.mul_add(ops.splat(A), odd_a, ops.mul(ops.splat(B), odd_b)),
        ops.mul_add(ops.splat(A * A), even_a, ops.mul(ops.splat(B * B), even_b)),
        ops.mul_add(ops.splat(A * A * A), odd_a, ops.mul_add(ops.splat(B * B * B), odd_b, points[5])),
    ]
}

/// Transforms one tile of the input.
pub struct InputTransform<'a> {
    pub side: usize,
    /// The channels of each pixel, by line and by column.
    pub pixels: &'a [[&'a [f32]; MAX_SIDE]; MAX_SIDE],
    pub channels: usize,
    /// The tile's `[points, channels]`.
    pub out: &'a mut [f32],
}

impl SimdOp for InputTransform<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        if self.side == 4 { self.run::<I, 4>(isa) } else { self.run::<I, 6>(isa) }
    }
}

impl InputTransform<'_> {
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "the loops transpose")]
    fn run<I: Isa, const SIDE: usize>(self, isa: I) {
        let ops = isa.f32();
        let mut columns = [[ops.zero(); MAX_SIDE]; SIDE];
        for at in vector_starts(self.channels, ops.len()) {
            for y in 0..SIDE {
                let mut line = [ops.zero(); MAX_SIDE];
                for x in 0..SIDE {
                    let values = &self.pixels[y][x][at..at + ops.len()];
                    line[x] = ops.load(values);
                    if x >= 2 {
                        ops.prefetch(values.as_ptr().wrapping_add(PREFETCH_PIXELS * self.channels));
                    }
                }
                let points = to_points::<I, SIDE>(isa, line);
                for x in 0..SIDE {
                    columns[x][y] = points[x];
                }
            }
            for x in 0..SIDE {
                let points = to_points::<I, SIDE>(isa, columns[x]);
                for y in 0..SIDE {
                    let start = (y * SIDE + x) * self.channels + at;
                    ops.store(points[y], &mut self.out[start..start + ops.len()]);
                }
            }
        }
    }
}

/// Fills one tile of the output, and returns true if the sums were finite.
pub struct OutputTransform<'a> {
    pub side: usize,
    /// The tile's results of the GEMMs, as `[points, filters]`.
    pub points: &'a [f32],
    /// The lines and the columns of the tile that lie inside the image.
    pub size: [usize; 2],
    /// The elements in a line of the image.
    pub line_len: usize,
    /// The epilogue and the output start at the tile's first pixel.
    pub epilogue: Epilogue<'a, f32>,
    pub out: &'a mut [f32],
}

impl SimdOp for OutputTransform<'_> {
    type Output = bool;

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) -> bool {
        if self.side == 4 { self.run::<I, 4>(isa) } else { self.run::<I, 6>(isa) }
    }
}

impl OutputTransform<'_> {
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "the loops transpose")]
    fn run<I: Isa, const SIDE: usize>(self, isa: I) -> bool {
        let ops = isa.f32();
        let filters = self.epilogue.bias.len();
        let mut nan_detectors = [ops.zero(); MAX_SIDE - 2];
        let mut lines = [[ops.zero(); MAX_SIDE]; MAX_SIDE - 2];
        for at in vector_starts(filters, ops.len()) {
            for x in 0..SIDE {
                let mut column = [ops.zero(); MAX_SIDE];
                for y in 0..SIDE {
                    let start = (y * SIDE + x) * filters + at;
                    column[y] = ops.load(&self.points[start..start + ops.len()]);
                }
                let outputs = to_outputs::<I, SIDE>(isa, column);
                for y in 0..SIDE - 2 {
                    lines[y][x] = outputs[y];
                }
            }
            let bias = ops.load(&self.epilogue.bias[at..]);
            for y in 0..self.size[0].min(SIDE - 2) {
                let sums = to_outputs::<I, SIDE>(isa, lines[y]);
                for x in 0..SIDE - 2 {
                    if x < self.size[1] {
                        nan_detectors[x] = ops.mul_add(sums[x], ops.zero(), nan_detectors[x]);
                        let start = y * self.line_len + x * filters + at;
                        let ahead = start + PREFETCH_PIXELS * filters;
                        ops.prefetch(self.out.as_ptr().wrapping_add(ahead));
                        let mut sum = ops.add(sums[x], bias);
                        if let Some(residual) = self.epilogue.residual {
                            ops.prefetch(residual.as_ptr().wrapping_add(ahead));
                            sum = ops.add(sum, ops.load(&residual[start..start + ops.len()]));
                        }
                        ops.store(clamped(isa, sum, self.epilogue.bounds), &mut self.out[start..start + ops.len()]);
                    }
                }
            }
        }
        let [a, b, c, d] = nan_detectors;
        ops.sum(ops.add(ops.add(a, b), ops.add(c, d))) == 0.0
    }
}
