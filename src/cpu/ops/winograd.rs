//! 3×3 convolutions by Winograd's F(2×2, 3×3): 16 multiplications for a tile of four pixels, in place of 36.
//!
//! A tile's inputs and the filters each become 4×4 points. Each point is one product over the channels, and each pixel is
//! a signed sum of nine of those. Larger tiles would save more, but lose a digit of precision.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};

use super::Call;
use super::epilogue::{Epilogue, bounded};
use super::image::channels_last;
use super::left::{Gatherer, Left, copier};
use super::product::Product;
use super::tiling::BAND;
use super::weights::Weights;
use crate::cpu::context::Context;
use crate::cpu::memory::{Buffer, filled};
use crate::cpu::value::Value;
use crate::error::Result;
use crate::graph::{Window, WindowAxis};
use crate::tensor::{DType, Layout};

const POINTS: usize = 16;
/// Along one axis, a point is one input plus or minus another.
const FROM_INPUTS: [([usize; 2], f32); 4] = [([0, 2], -1.0), ([1, 2], 1.0), ([2, 1], -1.0), ([1, 3], -1.0)];
/// Along one axis, each point's share of each tap.
const FROM_TAPS: [[f32; 3]; 4] = [[1.0, 0.0, 0.0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0.0, 0.0, 1.0]];
/// Along one axis, pixel `i` of a tile is point `i`, and the two after it with this sign.
const TO_PIXELS: [f32; 2] = [1.0, -1.0];
/// With fewer channels or filters the sums cost more than they save.
const FEWEST: usize = 32;
/// The most channels times filters. Wider layers tend to have few pixels, and the 16/9 as many weights would hold them up.
const WIDEST: usize = 256 * 256;
/// With fewer tiles for each thread, the threads divide the weights between them, and not the image.
const OWN_TILES: usize = 40;

/// It does not depend on the input, so that a node keeps one form of its weights.
pub fn suits(weight: &Value, window: &Window, groups: usize) -> bool {
    let &[filters, channels, 3, 3] = weight.shape() else { return false };
    let is_plain = groups == 1 && window.strides.iter().chain(&window.dilations).all(|&step| step == 1);
    weight.dtype == DType::F32 && is_plain && filters.min(channels) >= FEWEST && filters * channels <= WIDEST
}

/// Input 1 as `[points, channels, filters]`.
pub fn weights(call: &Call) -> Result<Weights> {
    call.packed.weights(call.cx, [1, 1], || {
        let weight = call.input(1)?.dense_in(call.cx, &Layout::channels_last(4))?;
        let filters = weight.shape()[0];
        let channels = weight.shape()[1];
        let taps = weight.span::<f32>()?;
        let layout = Layout::dense(&[filters, POINTS, channels]);
        let points = call.cx.build(layout, channels, 9, &|first, out: &mut [f32]| {
            for (at, out) in (first..).zip(out.chunks_exact_mut(channels)) {
                let down = FROM_TAPS[at % POINTS / 4];
                let across = FROM_TAPS[at % 4];
                out.fill(0.0);
                for (tap, taps) in taps[at / POINTS * 9 * channels..].chunks_exact(channels).take(9).enumerate() {
                    let share = down[tap / 3] * across[tap % 3];
                    out.iter_mut().zip(taps).for_each(|(out, tap)| *out += share * tap);
                }
            }
            Ok(())
        })?;
        Ok(points.permute(&[1, 2, 0]))
    })
}

/// The output, channels last. None if a sum is not finite: the differences here make NaN of what may be an infinity.
pub fn conv(call: &Call, [_, down, across]: [WindowAxis; 3], epilogue: &Epilogue<f32>) -> Result<Option<Buffer<f32>>> {
    let cx = call.cx;
    let weights = weights(call)?;
    let x = channels_last(call.cx, call.input(0)?)?;
    let images = x.shape()[0];
    let channels = x.shape()[1];
    let filters = epilogue.bias.len();
    let high = down.output.div_ceil(2);
    let wide = across.output.div_ceil(2);
    let mut out = cx.allocate::<f32>(&[images, down.output, across.output, filters])?;
    let zeros = filled(channels.max(POINTS * filters), 0.0)?;
    let is_finite = AtomicBool::new(true);
    let first_line = |row: usize| row / high * down.output + row % high * 2;
    let line_len = across.output * filters;

    let fill = |cx: Context, rows: Range<usize>, out: &mut [f32]| {
        let tiles = InputTiles { x: &x, data: x.span()?, slides: [down, across], first_row: rows.start, zeros: &zeros };
        let product =
            Product { batches: 1, groups: POINTS, rows: rows.len() * wide, depth: channels, columns: filters };
        let points = product.run(cx, &tiles, &weights, &Epilogue::new(&zeros, None, None))?;
        cx.share((first_line(rows.start)..).zip(out.chunks_exact_mut(line_len)), |lines| {
            for (line, out) in lines {
                let image = line / down.output;
                let y = line % down.output;
                let points = &points[(image * high + y / 2 - rows.start) * wide * POINTS * filters..];
                if !(Line { points, y: y % 2, epilogue: epilogue.from(0, line * line_len), out }).dispatch() {
                    is_finite.store(false, Ordering::Relaxed);
                }
                epilogue.activate(out);
            }
            Ok(())
        })
    };

    let rows = images * high;
    let threads = cx.threads();
    if rows < threads || rows * wide < OWN_TILES * threads {
        fill(cx, 0..rows, &mut out)?;
    } else {
        // A job is a few rows of tiles, whose products are still in its core's cache when it sums them.
        let count = (rows * wide).div_ceil(2 * BAND).next_multiple_of(threads).min(rows);
        let mut rest = &mut out[..];
        let start = |job: usize| (job as u64 * rows as u64 / count as u64) as usize;
        let jobs = (0..count).map(|job| {
            let rows = start(job)..start(job + 1);
            let out = std::mem::take(&mut rest);
            let len = (first_line(rows.end) - first_line(rows.start)) * line_len;
            let own;
            (own, rest) = out.split_at_mut(len);
            (rows, own)
        });
        cx.share(jobs, |jobs| {
            for (rows, out) in jobs {
                fill(cx.alone(), rows, out)?;
            }
            Ok(())
        })?;
    }
    Ok(is_finite.into_inner().then_some(out))
}

/// Fills the upper or the lower line of pixels of a row of tiles, and says whether the sums were finite.
struct Line<'a> {
    /// `[tiles, points, filters]`.
    points: &'a [f32],
    y: usize,
    epilogue: Epilogue<'a, f32>,
    out: &'a mut [f32],
}

impl SimdOp for Line<'_> {
    type Output = bool;

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) -> bool {
        let ops = isa.f32();
        let filters = self.epilogue.bias.len();
        let down = ops.splat(TO_PIXELS[self.y]);
        let mut nothing = ops.zero();
        for (x, out) in self.out.chunks_exact_mut(filters).enumerate() {
            let across = ops.splat(TO_PIXELS[x % 2]);
            let points = &self.points[(x / 2 * POINTS + self.y * 4 + x % 2) * filters..];
            for at in vectors(filters, ops.len()) {
                let mut rows = [ops.zero(); 3];
                for (index, row) in rows.iter_mut().enumerate() {
                    let points = &points[4 * index * filters + at..];
                    let others = ops.add(ops.load(&points[filters..]), ops.load(&points[2 * filters..]));
                    *row = ops.mul_add(across, others, ops.load(points));
                }
                let mut sum = ops.mul_add(down, ops.add(rows[1], rows[2]), rows[0]);
                nothing = ops.add(nothing, ops.mul(sum, ops.zero()));
                sum = ops.add(sum, ops.load(&self.epilogue.bias[at..]));
                if let Some(residual) = self.epilogue.residual {
                    sum = ops.add(sum, ops.load(&residual[x * filters + at..]));
                }
                ops.store(bounded(isa, sum, self.epilogue.bounds), &mut out[at..]);
            }
        }
        ops.sum(nothing) == 0.0
    }
}

/// Where each vector of `len` elements starts. The last may overlap the one before it.
#[inline(always)]
fn vectors(len: usize, lanes: usize) -> impl Iterator<Item = usize> {
    (0..len.div_ceil(lanes)).map(move |vector| (vector * lanes).min(len - lanes))
}

/// For each point, a matrix with one row for each tile.
struct InputTiles<'a> {
    x: &'a Value,
    data: &'a [f32],
    slides: [WindowAxis; 2],
    /// Of tiles, counted through the whole batch.
    first_row: usize,
    /// Stands in for a pixel outside the image.
    zeros: &'a [f32],
}

impl Left<f32> for InputTiles<'_> {
    fn gatherer<'a>(&'a self, _: Context<'a>) -> Result<Gatherer<'a, f32>> {
        copier(|point, rows, out| self.gather(point, rows, out))
    }
}

impl InputTiles<'_> {
    fn gather(&self, point: usize, rows: Range<usize>, out: &mut [f32]) {
        Gather { tiles: self, point, rows, out }.dispatch();
    }
}

struct Gather<'a> {
    tiles: &'a InputTiles<'a>,
    point: usize,
    rows: Range<usize>,
    out: &'a mut [f32],
}

impl SimdOp for Gather<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let ops = isa.f32();
        let &InputTiles { x, data, slides: [down, across], first_row, zeros } = self.tiles;
        let strides = [0, 2, 3].map(|axis| x.layout.strides[axis]);
        let channels = x.shape()[1];
        let (ys, down_sign) = FROM_INPUTS[self.point / 4];
        let (xs, across_sign) = FROM_INPUTS[self.point % 4];
        let down_sign = ops.splat(down_sign);
        let across_sign = ops.splat(across_sign);
        let high = down.output.div_ceil(2);
        let wide = across.output.div_ceil(2);
        let inside = |slide: WindowAxis, at: usize| at.checked_add_signed(-slide.before).filter(|&at| at < slide.input);
        let mut outs = self.out.chunks_exact_mut(channels);
        for row in self.rows.start / wide..self.rows.end.div_ceil(wide) {
            let image = (first_row + row) / high;
            let y = (first_row + row) % high * 2;
            let [upper, lower] = ys.map(|it| Some(image * strides[0] + inside(down, y + it)? * strides[1]));
            let columns = self.rows.start.saturating_sub(row * wide)..wide.min(self.rows.end - row * wide);
            for (column, out) in columns.zip(&mut outs) {
                let pixel = |line: Option<usize>, x: usize| match (line, inside(across, 2 * column + x)) {
                    (Some(line), Some(x)) => &data[line + x * strides[2]..][..channels],
                    _ => &zeros[..channels],
                };
                let [a, b, c, d] = [pixel(upper, xs[0]), pixel(upper, xs[1]), pixel(lower, xs[0]), pixel(lower, xs[1])];
                for at in vectors(channels, ops.len()) {
                    let upper = ops.mul_add(across_sign, ops.load(&b[at..]), ops.load(&a[at..]));
                    let lower = ops.mul_add(across_sign, ops.load(&d[at..]), ops.load(&c[at..]));
                    ops.store(ops.mul_add(down_sign, lower, upper), &mut out[at..]);
                }
            }
        }
    }
}
