//! 3×3 convolutions by Winograd's algorithm: F(4×4, 3×3) takes 1/4 of the multiplications, and F(2×2, 3×3) 4/9.
//!
//! A tile's inputs and the filters are each transformed into 6×6 or 4×4 points. Each point is one GEMM over the
//! channels, and the results are transformed into the tile's pixels. Tiles are numbered through the whole batch.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use rten_simd::SimdOp;

use super::winograd_transforms::{InputTransform, MAX_SIDE, OutputTransform, filter_coefficients};
use crate::cpu::context::OpContext;
use crate::cpu::memory::{CACHE_LINE, PooledBuffer, try_filled};
use crate::cpu::ops::call::OpCall;
use crate::cpu::ops::epilogue::Epilogue;
use crate::cpu::ops::gemm::{GemmShape, MAX_BAND_ROWS, Rhs, TILE_ROWS, band_rows, pieces};
use crate::cpu::ops::matrix::MatrixBatch;
use crate::cpu::ops::sliding_window::channels_last;
use crate::cpu::value::CpuValue;
use crate::error::Result;
use crate::graph::{Window, WindowAxis};
use crate::tensor::{DType, Layout, WeightRole};

/// The transforms need a whole vector of channels and of filters.
const MIN_CHANNELS: usize = 16;
/// These bound channels times filters. Wide layers tend to have few pixels, so that reading their weights takes much of
/// their time, and large tiles have 4 times the weights where small ones have 16/9.
const MAX_WIDTH_FOR_LARGE_TILES: usize = 256 * 128;
const MAX_WIDTH: usize = 512 * 512;
/// With fewer tiles for each thread, the threads divide the weights between them, and not the image. The wide layers,
/// which have small tiles, need twice as many.
const MIN_TILES_PER_THREAD: usize = 24;
/// The points of a block of tiles, before and after the GEMMs, should have about this many elements, to stay in cache.
const BLOCK_ELEMENTS: usize = 64 << 10;

/// Returns the side of a tile of points, if the algorithm applies. The choice does not depend on the input, so that a
/// node keeps only one form of its weights.
pub fn tile_side(weight: &CpuValue, window: &Window, groups: usize) -> Option<usize> {
    let &[filters, channels, 3, 3] = weight.shape() else { return None };
    let is_plain = groups == 1 && window.strides.iter().chain(&window.dilations).all(|&step| step == 1);
    let fits = filters.min(channels) >= MIN_CHANNELS && filters * channels <= MAX_WIDTH;
    let side = if filters * channels <= MAX_WIDTH_FOR_LARGE_TILES { 6 } else { 4 };
    let is_float = weight.dtype == DType::F32 && weight.quantized_weights(WeightRole::Rows).is_none();
    (is_float && is_plain && fits).then_some(side)
}

/// Returns the transformed weights as `[points, channels, filters]`.
pub fn weights(call: &OpCall, side: usize) -> Result<Rhs> {
    call.weight_cache.weights(call.cx, 1, 1, &|| {
        let weight = call.input(1)?.dense_in(call.cx, &[1, 2, 3, 0])?;
        let filters = weight.shape()[0];
        let channels = weight.shape()[1];
        let taps = weight.span::<f32>()?;
        let count = side * side;
        let layout = Layout::dense(&[channels, count, filters]);
        let points = call.cx.build(layout, filters, 9, &|first, out: &mut [f32]| {
            for (at, out) in (first..).zip(out.chunks_exact_mut(filters)) {
                let vertical = filter_coefficients(side, at % count / side);
                let horizontal = filter_coefficients(side, at % side);
                out.fill(0.0);
                for (tap, taps) in taps[at / count * 9 * filters..].chunks_exact(filters).take(9).enumerate() {
                    let coefficient = vertical[tap / 3] * horizontal[tap % 3];
                    if coefficient != 0.0 {
                        out.iter_mut().zip(taps).for_each(|(out, tap)| *out += coefficient * tap);
                    }
                }
            }
            Ok(())
        })?;
        Ok(points.permute(&[1, 0, 2]))
    })
}

/// Computes the channels-last output. Returns `None` if a sum is not finite, because the transforms make NaN of what
/// may be an infinity, and spread it over a whole tile.
pub fn conv(
    call: &OpCall,
    side: usize,
    [_, vertical, horizontal]: [WindowAxis; 3],
    epilogue: &Epilogue<f32>,
) -> Result<Option<PooledBuffer<f32>>> {
    let cx = call.cx;
    let x = &channels_last(cx, call.input(0)?)?;
    let filters = epilogue.bias.len();
    let layer = Winograd {
        x,
        weights: weights(call, side)?,
        side,
        vertical,
        horizontal,
        tile_rows: vertical.output.div_ceil(side - 2),
        tile_columns: horizontal.output.div_ceil(side - 2),
        line_len: horizontal.output * filters,
        epilogue,
        zeros: try_filled(x.shape()[1].max(side * side * filters), 0.0)?,
        is_finite: AtomicBool::new(true),
    };
    let mut out = cx.allocate::<f32>(&[x.shape()[0], vertical.output, horizontal.output, filters])?;
    let rows = x.shape()[0] * layer.tile_rows;
    let tiles = rows * layer.tile_columns;
    let threads = cx.threads();
    let min_tiles = if side == MAX_SIDE { MIN_TILES_PER_THREAD } else { 2 * MIN_TILES_PER_THREAD };
    if rows < threads || tiles < min_tiles * threads {
        layer.fill(cx, 0..rows, tiles, &mut out)?;
    } else {
        let count = (tiles / (2 * MAX_BAND_ROWS)).max(1).next_multiple_of(threads).min(rows);
        let start = |job: usize| (job as u64 * rows as u64 / count as u64) as usize;
        let mut rest = &mut out[..];
        let jobs = (0..count).map(|job| start(job)..start(job + 1)).map(|rows| layer.split_off(rows, &mut rest));
        cx.parallel_for(jobs, &|jobs| {
            for (rows, out) in jobs {
                layer.fill(cx.serial(), rows.clone(), layer.block_len(rows.len() * layer.tile_columns), out)?;
            }
            Ok(())
        })?;
    }
    Ok(layer.is_finite.into_inner().then_some(out))
}

struct Winograd<'a> {
    x: &'a CpuValue,
    weights: Rhs,
    side: usize,
    vertical: WindowAxis,
    horizontal: WindowAxis,
    /// The rows and the columns of tiles in one image.
    tile_rows: usize,
    tile_columns: usize,
    /// The elements in a line of the output.
    line_len: usize,
    epilogue: &'a Epilogue<'a, f32>,
    /// Serves as a pixel outside the image, and as the bias of the GEMMs.
    zeros: Vec<f32>,
    is_finite: AtomicBool,
}

impl Winograd<'_> {
    /// Returns where a row of tiles starts in the output.
    fn row_start(&self, row: usize) -> usize {
        (row / self.tile_rows * self.vertical.output + row % self.tile_rows * (self.side - 2)) * self.line_len
    }

    /// Takes the output of some rows of tiles off the front of `rest`.
    fn split_off<'a>(&self, rows: Range<usize>, rest: &mut &'a mut [f32]) -> (Range<usize>, &'a mut [f32]) {
        let own;
        (own, *rest) = std::mem::take(rest).split_at_mut(self.row_start(rows.end) - self.row_start(rows.start));
        (rows, own)
    }

    /// Returns how many of a job's `tiles` to take at once. Each block reads all the weights, so a wide layer, whose
    /// points cannot stay in cache anyway, takes as many tiles as a GEMM's band has rows.
    fn block_len(&self, tiles: usize) -> usize {
        let channels = self.x.shape()[1];
        let filters = self.epilogue.bias.len();
        let tile_elements = self.side * self.side * (channels + filters);
        let fitting = (BLOCK_ELEMENTS / tile_elements).min(MAX_BAND_ROWS);
        let most = if fitting < 2 * TILE_ROWS { band_rows(channels, filters) } else { fitting };
        tiles.div_ceil(tiles.div_ceil(most)).next_multiple_of(TILE_ROWS)
    }

    /// Computes some rows of tiles, `block_len` tiles at a time.
    fn fill(&self, cx: OpContext, rows: Range<usize>, block_len: usize, out: &mut [f32]) -> Result<()> {
        let channels = self.x.shape()[1];
        let filters = self.epilogue.bias.len();
        let count = self.side * self.side;
        let first = rows.start * self.tile_columns;
        for block in pieces(rows.len() * self.tile_columns, block_len) {
            let tiles = first + block.start..first + block.end;
            let inputs = self.transform_inputs(cx, tiles.clone())?;
            let gemm = GemmShape { batches: 1, groups: count, m: tiles.len(), k: channels, n: filters };
            let no_epilogue = Epilogue::new(&self.zeros, None, None);
            let points = gemm.run(cx, &MatrixBatch::new(&inputs)?, &self.weights, &no_epilogue)?;
            let touched = tiles.start / self.tile_columns..tiles.end.div_ceil(self.tile_columns);
            let mut rest = &mut out[self.row_start(touched.start) - self.row_start(rows.start)..];
            cx.parallel_for(touched.map(|row| self.split_off(row..row + 1, &mut rest)), &|jobs| {
                jobs.for_each(|(row, out)| self.transform_outputs(row.start, &tiles, &points, out));
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Returns the points of `tiles` as `[points, tiles, channels]`.
    fn transform_inputs(&self, cx: OpContext, tiles: Range<usize>) -> Result<CpuValue> {
        let &Self { x, side, .. } = self;
        let data = x.span::<f32>()?;
        let strides = &x.layout.strides;
        let channels = x.shape()[1];
        // The extra cache line keeps the rows of one point's matrix from falling into the same set of the cache.
        let tile_len = side * side * channels + CACHE_LINE / size_of::<f32>();
        let inside = |along: WindowAxis, at: usize| at.checked_add_signed(-along.before).filter(|&at| at < along.input);
        let points = cx.build(Layout::dense(&[tiles.len(), tile_len]), tile_len, 1, &|first, out: &mut [f32]| {
            for (tile, out) in (tiles.start + first..).zip(out.chunks_exact_mut(tile_len)) {
                let row = tile / self.tile_columns;
                let image = row / self.tile_rows * strides[0];
                let top = row % self.tile_rows * (side - 2);
                let left = tile % self.tile_columns * (side - 2);
                let mut pixels = [[&self.zeros[..]; MAX_SIDE]; MAX_SIDE];
                for (y, line) in pixels[..side].iter_mut().enumerate() {
                    let Some(y) = inside(self.vertical, top + y) else { continue };
                    for (x, pixel) in line[..side].iter_mut().enumerate() {
                        if let Some(x) = inside(self.horizontal, left + x) {
                            *pixel = &data[image + y * strides[2] + x * strides[3]..];
                        }
                    }
                }
                InputTransform { side, pixels: &pixels, channels, out }.dispatch();
            }
            Ok(())
        })?;
        let shape = vec![side * side, tiles.len(), channels];
        Ok(points.view(Layout { shape, strides: vec![channels, tile_len, 1], offset: 0 }))
    }

    /// Fills those of `tiles` that lie in one `row`. `points` is `[tiles, points, filters]`, and `out` is that row.
    fn transform_outputs(&self, row: usize, tiles: &Range<usize>, points: &[f32], out: &mut [f32]) {
        let &Self { side, line_len, .. } = self;
        let filters = self.epilogue.bias.len();
        let first = row * self.tile_columns;
        let row_epilogue = self.epilogue.starting_at(0, self.row_start(row));
        let lines = out.len() / line_len;
        for tile in tiles.start.max(first)..tiles.end.min(first + self.tile_columns) {
            let left = (tile - first) * (side - 2);
            let transform = OutputTransform {
                side,
                points: &points[(tile - tiles.start) * side * side * filters..],
                size: [lines, self.horizontal.output - left],
                line_len,
                epilogue: row_epilogue.starting_at(0, left * filters),
                out: &mut out[left * filters..],
            };
            if !transform.dispatch() {
                self.is_finite.store(false, Ordering::Relaxed);
            }
        }
        if tiles.end >= first + self.tile_columns {
            self.epilogue.activate(out);
        }
    }
}
