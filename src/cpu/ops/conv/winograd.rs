//! 3×3 convolutions by Winograd's F(2×2, 3×3): 16 multiplications for a tile of four pixels, in place of 36.
//!
//! A tile's inputs and the filters are each transformed into 4×4 points. Each point is one GEMM over the channels, and
//! each output pixel is a signed sum of nine points. Larger tiles would save more, but lose a digit of precision.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};

use crate::cpu::context::OpContext;
use crate::cpu::memory::{PooledBuffer, try_filled};
use crate::cpu::ops::call::OpCall;
use crate::cpu::ops::epilogue::{Epilogue, clamped};
use crate::cpu::ops::gemm::GemmShape;
use crate::cpu::ops::gemm::MAX_BAND_ROWS;
use crate::cpu::ops::gemm::Rhs;
use crate::cpu::ops::gemm::{Lhs, RowReader, infallible_reader};
use crate::cpu::ops::sliding_window::channels_last;
use crate::cpu::value::CpuValue;
use crate::error::Result;
use crate::graph::{Window, WindowAxis};
use crate::tensor::{DType, Layout};

const POINTS: usize = 16;
/// Along one axis, a point is one input plus or minus another.
const INPUT_TRANSFORM: [([usize; 2], f32); 4] = [([0, 2], -1.0), ([1, 2], 1.0), ([2, 1], -1.0), ([1, 3], -1.0)];
/// Along one axis, these are the coefficients of the three taps for each point.
const FILTER_TRANSFORM: [[f32; 3]; 4] = [[1.0, 0.0, 0.0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0.0, 0.0, 1.0]];
/// Along one axis, pixel `i` of a tile is point `i`, and the two after it with this sign.
const OUTPUT_TRANSFORM: [f32; 2] = [1.0, -1.0];
/// With fewer channels or filters the transforms cost more than they save.
const MIN_CHANNELS: usize = 32;
/// Wider layers tend to have few pixels, and reading 16/9 as many weights would slow them down.
const MAX_CHANNELS_TIMES_FILTERS: usize = 256 * 256;
/// With fewer tiles for each thread, the threads divide the weights between them, and not the image.
const MIN_TILES_PER_THREAD: usize = 40;

/// The choice does not depend on the input, so that a node keeps only one form of its weights.
pub fn is_applicable(weight: &CpuValue, window: &Window, groups: usize) -> bool {
    let &[filters, channels, 3, 3] = weight.shape() else { return false };
    let is_plain = groups == 1 && window.strides.iter().chain(&window.dilations).all(|&step| step == 1);
    weight.dtype == DType::F32
        && is_plain
        && filters.min(channels) >= MIN_CHANNELS
        && filters * channels <= MAX_CHANNELS_TIMES_FILTERS
}

/// Returns the transformed weights as `[points, channels, filters]`.
pub fn weights(call: &OpCall) -> Result<Rhs> {
    call.weight_cache.weights(call.cx, 1, 1, &|| {
        let weight = call.input(1)?.dense_in(call.cx, &Layout::channels_last(4))?;
        let filters = weight.shape()[0];
        let channels = weight.shape()[1];
        let taps = weight.span::<f32>()?;
        let layout = Layout::dense(&[filters, POINTS, channels]);
        let points = call.cx.build(layout, channels, 9, &|first, out: &mut [f32]| {
            for (at, out) in (first..).zip(out.chunks_exact_mut(channels)) {
                let vertical = FILTER_TRANSFORM[at % POINTS / 4];
                let horizontal = FILTER_TRANSFORM[at % 4];
                out.fill(0.0);
                for (tap, taps) in taps[at / POINTS * 9 * channels..].chunks_exact(channels).take(9).enumerate() {
                    let coefficient = vertical[tap / 3] * horizontal[tap % 3];
                    out.iter_mut().zip(taps).for_each(|(out, tap)| *out += coefficient * tap);
                }
            }
            Ok(())
        })?;
        Ok(points.permute(&[1, 2, 0]))
    })
}

/// Computes the channels-last output. Returns `None` if a sum is not finite, because the transforms subtract, and so
/// make NaN of what may be an infinity.
pub fn conv(
    call: &OpCall,
    [_, vertical, horizontal]: [WindowAxis; 3],
    epilogue: &Epilogue<f32>,
) -> Result<Option<PooledBuffer<f32>>> {
    let cx = call.cx;
    let weights = weights(call)?;
    let x = channels_last(call.cx, call.input(0)?)?;
    let images = x.shape()[0];
    let channels = x.shape()[1];
    let filters = epilogue.bias.len();
    let tile_rows = vertical.output.div_ceil(2);
    let tile_columns = horizontal.output.div_ceil(2);
    let mut out = cx.allocate::<f32>(&[images, vertical.output, horizontal.output, filters])?;
    let zeros = try_filled(channels.max(POINTS * filters), 0.0)?;
    let is_finite = AtomicBool::new(true);
    let first_line = |row: usize| row / tile_rows * vertical.output + row % tile_rows * 2;
    let line_len = horizontal.output * filters;

    let fill = |cx: OpContext, rows: Range<usize>, out: &mut [f32]| {
        let tiles = InputTiles {
            x: &x,
            data: x.span()?,
            window_axes: [vertical, horizontal],
            first_row: rows.start,
            zeros: &zeros,
        };
        let gemm = GemmShape { batches: 1, groups: POINTS, m: rows.len() * tile_columns, k: channels, n: filters };
        let points = gemm.run(cx, &tiles, &weights, &Epilogue::new(&zeros, None, None))?;
        cx.parallel_for((first_line(rows.start)..).zip(out.chunks_exact_mut(line_len)), &|lines| {
            for (line, out) in lines {
                let image = line / vertical.output;
                let y = line % vertical.output;
                let points = &points[(image * tile_rows + y / 2 - rows.start) * tile_columns * POINTS * filters..];
                let line_epilogue = epilogue.starting_at(0, line * line_len);
                let transform = OutputTransform { points, y: y % 2, epilogue: line_epilogue, out };
                if !transform.dispatch() {
                    is_finite.store(false, Ordering::Relaxed);
                }
                epilogue.activate(out);
            }
            Ok(())
        })
    };

    let rows = images * tile_rows;
    let threads = cx.threads();
    if rows < threads || rows * tile_columns < MIN_TILES_PER_THREAD * threads {
        fill(cx, 0..rows, &mut out)?;
    } else {
        // A job is a few rows of tiles, whose points are still in the core's cache for the output transform.
        let count = (rows * tile_columns).div_ceil(2 * MAX_BAND_ROWS).next_multiple_of(threads).min(rows);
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
        cx.parallel_for(jobs, &|jobs| {
            for (rows, out) in jobs {
                fill(cx.serial(), rows, out)?;
            }
            Ok(())
        })?;
    }
    Ok(is_finite.into_inner().then_some(out))
}

/// Fills the upper or the lower line of pixels of a row of tiles, and returns true if the sums were finite.
struct OutputTransform<'a> {
    /// The results of the GEMMs, as `[tiles, points, filters]`.
    points: &'a [f32],
    y: usize,
    epilogue: Epilogue<'a, f32>,
    out: &'a mut [f32],
}

impl SimdOp for OutputTransform<'_> {
    type Output = bool;

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) -> bool {
        let ops = isa.f32();
        let filters = self.epilogue.bias.len();
        let vertical = ops.splat(OUTPUT_TRANSFORM[self.y]);
        let mut nan_detector = ops.zero();
        for (x, out) in self.out.chunks_exact_mut(filters).enumerate() {
            let horizontal = ops.splat(OUTPUT_TRANSFORM[x % 2]);
            let points = &self.points[(x / 2 * POINTS + self.y * 4 + x % 2) * filters..];
            for at in vector_starts(filters, ops.len()) {
                let mut rows = [ops.zero(); 3];
                for (index, row) in rows.iter_mut().enumerate() {
                    let points = &points[4 * index * filters + at..];
                    let others = ops.add(ops.load(&points[filters..]), ops.load(&points[2 * filters..]));
                    *row = ops.mul_add(horizontal, others, ops.load(points));
                }
                let mut sum = ops.mul_add(vertical, ops.add(rows[1], rows[2]), rows[0]);
                nan_detector = ops.add(nan_detector, ops.mul(sum, ops.zero()));
                sum = ops.add(sum, ops.load(&self.epilogue.bias[at..]));
                if let Some(residual) = self.epilogue.residual {
                    sum = ops.add(sum, ops.load(&residual[x * filters + at..]));
                }
                ops.store(clamped(isa, sum, self.epilogue.bounds), &mut out[at..]);
            }
        }
        ops.sum(nan_detector) == 0.0
    }
}

/// Yields where each vector of a row of `len` elements starts. The last may overlap the one before it.
#[inline(always)]
fn vector_starts(len: usize, lanes: usize) -> impl Iterator<Item = usize> {
    (0..len.div_ceil(lanes)).map(move |vector| (vector * lanes).min(len - lanes))
}

/// The transformed input: for each point, a matrix with one row for each tile.
struct InputTiles<'a> {
    x: &'a CpuValue,
    data: &'a [f32],
    window_axes: [WindowAxis; 2],
    /// The first row of tiles, numbered through the whole batch.
    first_row: usize,
    /// The channels of a pixel outside the image.
    zeros: &'a [f32],
}

impl Lhs<f32> for InputTiles<'_> {
    fn row_reader<'a>(&'a self, _: OpContext<'a>) -> Result<RowReader<'a, f32>> {
        infallible_reader(|point, rows, out| InputTransform { tiles: self, point, rows, out }.dispatch())
    }
}

struct InputTransform<'a> {
    tiles: &'a InputTiles<'a>,
    point: usize,
    rows: Range<usize>,
    out: &'a mut [f32],
}

impl SimdOp for InputTransform<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let ops = isa.f32();
        let &InputTiles { x, data, window_axes: [vertical, horizontal], first_row, zeros } = self.tiles;
        let strides = [0, 2, 3].map(|axis| x.layout.strides[axis]);
        let channels = x.shape()[1];
        let (ys, vertical_sign) = INPUT_TRANSFORM[self.point / 4];
        let (xs, horizontal_sign) = INPUT_TRANSFORM[self.point % 4];
        let vertical_sign = ops.splat(vertical_sign);
        let horizontal_sign = ops.splat(horizontal_sign);
        let tile_rows = vertical.output.div_ceil(2);
        let tile_columns = horizontal.output.div_ceil(2);
        let inside = |along: WindowAxis, at: usize| at.checked_add_signed(-along.before).filter(|&at| at < along.input);
        let mut outs = self.out.chunks_exact_mut(channels);
        for row in self.rows.start / tile_columns..self.rows.end.div_ceil(tile_columns) {
            let image = (first_row + row) / tile_rows;
            let y = (first_row + row) % tile_rows * 2;
            let [upper, lower] = ys.map(|it| Some(image * strides[0] + inside(vertical, y + it)? * strides[1]));
            let columns = self.rows.start.saturating_sub(row * tile_columns)
                ..tile_columns.min(self.rows.end - row * tile_columns);
            for (column, out) in columns.zip(&mut outs) {
                let pixel = |line: Option<usize>, x: usize| match (line, inside(horizontal, 2 * column + x)) {
                    (Some(line), Some(x)) => &data[line + x * strides[2]..][..channels],
                    _ => &zeros[..channels],
                };
                let a = pixel(upper, xs[0]);
                let b = pixel(upper, xs[1]);
                let c = pixel(lower, xs[0]);
                let d = pixel(lower, xs[1]);
                for at in vector_starts(channels, ops.len()) {
                    let upper = ops.mul_add(horizontal_sign, ops.load(&b[at..]), ops.load(&a[at..]));
                    let lower = ops.mul_add(horizontal_sign, ops.load(&d[at..]), ops.load(&c[at..]));
                    ops.store(ops.mul_add(vertical_sign, lower, upper), &mut out[at..]);
                }
            }
        }
    }
}
