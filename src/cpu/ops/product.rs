//! The tiled, threaded product behind matrix products, convolutions and recurrent cells.
//!
//! The output is cut into bands of rows. A job takes a span of one band's columns, multiplies it a panel at a time
//! into a tile that stays in cache, and stores each tile through the epilogue. Where one panel is as wide as the
//! output, it is multiplied straight into it.

use std::ops::Range;

use rten_simd::ops::BitOps;
use rten_simd::{Isa, SimdOp};

use super::epilogue::Epilogue;
use super::gemm::{Factor, Gemm, Matrix, Stack};
use super::weights::{Weights, panel_width};
use crate::cpu::context::Context;
use crate::cpu::memory::{Buffer, CACHE_LINE};
use crate::cpu::simd::vectorized;
use crate::error::Result;

/// Rows in a band: the most that rten-gemm takes as one block, and so does not try to share out again.
pub const BAND: usize = if cfg!(target_arch = "x86_64") { 66 } else { 64 };
/// Bands are cut to a multiple of the rows that rten-gemm's kernel holds in registers.
const REGISTER_ROWS: usize = if cfg!(target_arch = "x86_64") { 6 } else { 4 };
/// Jobs wanted for each thread, so that they finish at about the same time.
const JOBS_PER_THREAD: usize = 4;

/// The left sides of a product.
pub trait Left<T>: Sync {
    /// Whether `rows` needs scratch memory, as large as what it returns.
    fn gathers(&self) -> bool {
        false
    }

    fn rows<'a>(&'a self, matrix: usize, rows: Range<usize>, scratch: &'a mut [T]) -> Matrix<'a, T>;
}

impl<T: Factor> Left<T> for Stack<'_, T> {
    fn rows<'a>(&'a self, matrix: usize, rows: Range<usize>, _: &'a mut [T]) -> Matrix<'a, T> {
        self.get(matrix).narrow(0, rows)
    }
}

impl<T: Factor> Left<T> for Matrix<'_, T> {
    fn rows<'a>(&'a self, _: usize, rows: Range<usize>, _: &'a mut [T]) -> Matrix<'a, T> {
        self.narrow(0, rows)
    }
}

/// `batches * groups` products of `[rows, depth] @ [depth, columns]`. The output is `[batches, rows, groups, columns]`.
#[derive(Clone, Copy)]
pub struct Product {
    pub batches: usize,
    pub groups: usize,
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
}

struct Job<'a, T> {
    batch: usize,
    group: usize,
    first_row: usize,
    columns: Range<usize>,
    /// Those columns of each row.
    out: Vec<&'a mut [T]>,
}

impl Product {
    pub fn single(rows: usize, depth: usize, columns: usize) -> Self {
        Self { batches: 1, groups: 1, rows, depth, columns }
    }

    pub fn run<T: Factor>(
        self,
        cx: Context,
        left: &dyn Left<T>,
        right: &Weights,
        epilogue: &Epilogue<T>,
    ) -> Result<Buffer<T>> {
        let mut out = cx.allocate::<T>(&[self.batches, self.rows, self.groups, self.columns])?;
        if out.is_empty() {
            return Ok(out);
        }
        // Weights that came with the request are packed here if more than one band will read them.
        let right = match right {
            Weights::Plain(matrices) if self.batches == 1 && self.rows > BAND && Gemm::takes_packed(cx, T::DTYPE) => {
                &Weights::pack(cx, matrices.clone())?
            }
            right => right,
        };
        let band = self.rows.div_ceil(self.rows.div_ceil(BAND)).next_multiple_of(REGISTER_ROWS).min(self.rows);
        let (width, panel) = (self.groups * self.columns, panel_width(self.depth, self.columns));
        let bands = out.chunks_mut(self.rows * width).enumerate().flat_map(|(batch, out)| {
            out.chunks_mut(band * width).enumerate().map(move |(index, out)| (batch, index * band, out))
        });
        let count = self.batches * self.groups * self.rows.div_ceil(band);
        let scratch = || cx.allocate::<T>(&[usize::from(left.gathers()), band, self.depth]);

        if panel == width {
            cx.share(count, bands, |bands| {
                let (gemm, mut scratch) = (Gemm::new::<T>(cx), scratch()?);
                for (batch, first_row, out) in bands {
                    let a = left.rows(batch, first_row..first_row + out.len() / width, &mut scratch);
                    gemm.multiply(out, a, right.panel(batch, 0..width)?)?;
                    self.finish_in_place(out, batch * self.rows + first_row, epilogue);
                }
                Ok(())
            })?;
            return Ok(out);
        }

        let spans = if cx.threads() == 1 { 1 } else { (JOBS_PER_THREAD * cx.threads()).div_ceil(count) };
        let span = self.columns.div_ceil(spans).next_multiple_of(panel);
        let jobs = bands.flat_map(|(batch, first_row, out)| self.cut(batch, first_row, span, out));
        cx.share(count * self.columns.div_ceil(span), jobs, |jobs| {
            let (gemm, mut scratch, mut tile) = (Gemm::new::<T>(cx), scratch()?, cx.allocate::<T>(&[band, panel])?);
            for mut job in jobs {
                let matrix = job.batch * self.groups + job.group;
                let a = left.rows(matrix, job.first_row..job.first_row + job.out.len(), &mut scratch);
                for first in job.columns.clone().step_by(panel) {
                    let panel = first..job.columns.end.min(first + panel);
                    let tile = &mut tile[..job.out.len() * panel.len()];
                    Prefetch { product: self, job: &job, panel: &panel, residual: epilogue.residual }.dispatch();
                    gemm.multiply(tile, a, right.panel(matrix, panel.clone())?)?;
                    self.store(&mut job, tile, panel, epilogue);
                }
                job.out.iter_mut().for_each(|row| epilogue.activate(row));
            }
            Ok(())
        })?;
        Ok(out)
    }

    fn finish_in_place<T: Factor>(self, band: &mut [T], first_row: usize, epilogue: &Epilogue<T>) {
        vectorized(
            #[inline(always)]
            || {
                for (row, out) in band.chunks_exact_mut(self.columns).enumerate() {
                    let sums = out.iter_mut().map(|out| (*out, out));
                    epilogue.store(sums, 0, self.position(first_row, row, 0));
                }
            },
        );
        epilogue.activate(band);
    }

    /// Cuts one band of the output into jobs of at most `span` columns.
    fn cut<T>(self, batch: usize, first_row: usize, span: usize, band: &mut [T]) -> Vec<Job<'_, T>> {
        let rows = band.chunks_mut(self.groups * self.columns);
        let mut jobs = Vec::new();
        for group in 0..self.groups {
            for first in (0..self.columns).step_by(span) {
                let columns = first..self.columns.min(first + span);
                jobs.push(Job { batch, group, first_row, columns, out: Vec::with_capacity(rows.len()) });
            }
        }
        for mut rest in rows {
            for job in &mut jobs {
                let part;
                (part, rest) = rest.split_at_mut(job.columns.len());
                job.out.push(part);
            }
        }
        jobs
    }

    /// Where a column of a row, counted from `first_row` of the whole output, lies in it.
    #[inline(always)]
    fn position(self, first_row: usize, row: usize, column: usize) -> usize {
        (first_row + row) * self.groups * self.columns + column
    }

    fn store<T: Factor>(self, job: &mut Job<T>, tile: &[T], panel: Range<usize>, epilogue: &Epilogue<T>) {
        let (column, skipped) = (job.group * self.columns + panel.start, panel.start - job.columns.start);
        let job_start = job.batch * self.rows + job.first_row;
        vectorized(
            #[inline(always)]
            || {
                for (row, (out, sums)) in job.out.iter_mut().zip(tile.chunks_exact(panel.len())).enumerate() {
                    let sums = sums.iter().copied().zip(&mut out[skipped..]);
                    epilogue.store(sums, column, self.position(job_start, row, column));
                }
            },
        );
    }
}

/// Fetches what a tile's store will read and write. Its rows are too short for the processor to see them coming.
struct Prefetch<'a, T> {
    product: Product,
    job: &'a Job<'a, T>,
    panel: &'a Range<usize>,
    residual: Option<&'a [T]>,
}

impl<T> SimdOp for Prefetch<'_, T> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let Self { product, job, panel, residual } = self;
        let fetch = |part: &[T]| {
            for line in part[..panel.len()].chunks(CACHE_LINE / size_of::<T>()) {
                isa.f32().prefetch(line.as_ptr().cast());
            }
        };
        let (first_row, column) = (job.batch * product.rows + job.first_row, job.group * product.columns + panel.start);
        for (row, out) in job.out.iter().enumerate() {
            fetch(&out[panel.start - job.columns.start..]);
            if let Some(residual) = residual {
                fetch(&residual[product.position(first_row, row, column)..]);
            }
        }
    }
}
