//! Runs a batched, grouped GEMM on the threads.
//!
//! A job takes a band of the output's rows, or some columns of a band, and multiplies it a panel at a time.

use std::ops::Range;

use super::lhs::{BandReader, Lhs, RowReader};
use super::microkernel::GemmOutput;
use super::packing::{panel_width, pieces};
use super::panel::PanelMultiplier;
use super::partition::{MAX_BAND_ROWS, Partition};
use super::rhs::Rhs;
use crate::cpu::context::OpContext;
use crate::cpu::memory::PooledBuffer;
use crate::cpu::number::Scalar;
use crate::cpu::ops::epilogue::Epilogue;
use crate::cpu::ops::matrix::GemmElement;
use crate::error::Result;

/// `batches * groups` GEMMs of `[m, k] @ [k, n]`. The output has the shape `[batches, m, groups, n]`.
#[derive(Clone, Copy, Debug)]
pub struct GemmShape {
    pub batches: usize,
    pub groups: usize,
    pub m: usize,
    pub k: usize,
    pub n: usize,
}

/// A GEMM with its operands. With one group, it can be the left operand of another GEMM and never exist in full.
#[derive(Clone, Copy)]
pub struct LazyGemm<'a, T> {
    pub shape: GemmShape,
    pub lhs: &'a dyn Lhs<T>,
    pub rhs: &'a Rhs,
    pub epilogue: &'a Epilogue<'a, T>,
}

/// Some columns of one band of one group.
pub struct GemmJob {
    pub batch: usize,
    pub group: usize,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

/// Computes one thread's jobs, whose output has elements of type `O`.
pub trait JobWorker<O> {
    /// Computes `job`. `out` starts at the job's first element, and has `stride` elements from one row to the next.
    fn multiply(&mut self, job: &GemmJob, out: &mut [O], stride: usize) -> Result<()>;

    /// Applies the activation that `multiply` has left out.
    fn activate(&self, out: &mut [O]);
}

/// Creates a worker for jobs of up to so many rows.
type NewWorker<'a, 'w, O> = &'a (dyn Fn(usize) -> Box<dyn JobWorker<O> + 'w> + Sync);

/// The state that one thread keeps between its jobs.
struct GemmWorker<'a, T: GemmElement> {
    gemm: LazyGemm<'a, T>,
    multiplier: PanelMultiplier<'a>,
    bands: BandReader<'a, T>,
}

impl GemmShape {
    pub fn single(m: usize, k: usize, n: usize) -> Self {
        Self { batches: 1, groups: 1, m, k, n }
    }

    pub fn run<T: GemmElement>(
        self,
        cx: OpContext,
        lhs: &dyn Lhs<T>,
        rhs: &Rhs,
        epilogue: &Epilogue<T>,
    ) -> Result<PooledBuffer<T>> {
        // Weights that came with the request are packed here if more than one band will read them.
        let _charge;
        let rhs = match rhs {
            Rhs::Plain(matrices) if self.batches == 1 && self.m > MAX_BAND_ROWS => {
                _charge = cx.memory.charge_scratch(matrices.len() as u64 * matrices.dtype.size() as u64)?;
                &Rhs::pack(cx, matrices.clone())?
            }
            rhs => rhs,
        };
        self.run_jobs(cx, &|height| Box::new(GemmWorker::new(cx, LazyGemm { shape: self, lhs, rhs, epilogue }, height)))
    }

    pub(super) fn run_jobs<T: Scalar>(self, cx: OpContext, new_worker: NewWorker<T>) -> Result<PooledBuffer<T>> {
        let mut out = cx.allocate::<T>(&[self.batches, self.m, self.groups, self.n])?;
        if out.is_empty() {
            return Ok(out);
        }
        let partition = self.partition(cx);
        let width = self.groups * self.n;
        let mut rest = &mut out[..];
        let bands = partition.bands_of_batches(self.batches).map(|(batch, rows)| {
            let band;
            (band, rest) = std::mem::take(&mut rest).split_at_mut(rows.len() * width);
            (batch, rows, band)
        });

        if let Some(span) = partition.span {
            let mut jobs = Vec::new();
            for (batch, rows, band) in bands {
                self.split_band(batch, rows, span, band, &mut jobs);
            }
            cx.parallel_for(jobs.into_iter(), &|jobs| {
                let mut worker = new_worker(partition.height());
                let mut scratch = cx.allocate::<T>(&[partition.height(), span])?;
                for (job, out_rows) in jobs {
                    let width = job.columns.len();
                    let scratch = &mut scratch[..job.rows.len() * width];
                    worker.multiply(&job, scratch, width)?;
                    worker.activate(scratch);
                    for (index, out) in out_rows.into_iter().enumerate() {
                        out.copy_from_slice(&scratch[index * width..][..width]);
                    }
                }
                Ok(())
            })?;
        } else {
            cx.parallel_for(bands, &|bands| {
                let mut worker = new_worker(partition.height());
                for (batch, rows, out) in bands {
                    for group in 0..self.groups {
                        let job = GemmJob { batch, group, rows: rows.clone(), columns: 0..self.n };
                        worker.multiply(&job, &mut out[group * self.n..], width)?;
                    }
                    worker.activate(out);
                }
                Ok(())
            })?;
        }
        Ok(out)
    }

    pub fn partition(self, cx: OpContext) -> Partition {
        Partition::of([self.batches, self.groups], [self.m, self.k, self.n], cx.threads())
    }

    /// Splits one band of the output into jobs of at most `span` columns, each with its piece of every row.
    fn split_band<'a, T>(
        self,
        batch: usize,
        rows: Range<usize>,
        span: usize,
        band: &'a mut [T],
        jobs: &mut Vec<(GemmJob, Vec<&'a mut [T]>)>,
    ) {
        let first_job = jobs.len();
        for group in 0..self.groups {
            for columns in pieces(self.n, span) {
                jobs.push((GemmJob { batch, group, rows: rows.clone(), columns }, Vec::with_capacity(rows.len())));
            }
        }
        for mut rest in band.chunks_mut(self.groups * self.n) {
            for (job, out_rows) in &mut jobs[first_job..] {
                let piece;
                (piece, rest) = rest.split_at_mut(job.columns.len());
                out_rows.push(piece);
            }
        }
    }
}

impl<T: GemmElement> Lhs<T> for LazyGemm<'_, T> {
    fn row_reader<'a>(&'a self, cx: OpContext<'a>) -> Result<RowReader<'a, T>> {
        let mut worker = GemmWorker::new(cx, *self, MAX_BAND_ROWS);
        let n = self.shape.n;
        Ok(Box::new(move |batch, rows, out| {
            for (first, out) in rows.step_by(MAX_BAND_ROWS).zip(out.chunks_mut(MAX_BAND_ROWS * n)) {
                let job = GemmJob { batch, group: 0, rows: first..first + out.len() / n, columns: 0..n };
                worker.multiply(&job, out, n)?;
                self.epilogue.activate(out);
            }
            Ok(())
        }))
    }
}

impl<'a, T: GemmElement> GemmWorker<'a, T> {
    /// Creates a worker for jobs of up to `height` rows.
    fn new(cx: OpContext<'a>, gemm: LazyGemm<'a, T>, height: usize) -> Self {
        let bands = BandReader::new(cx, gemm.lhs, [height, gemm.shape.k]);
        Self { gemm, multiplier: PanelMultiplier::new(cx), bands }
    }
}

impl<T: GemmElement> JobWorker<T> for GemmWorker<'_, T> {
    fn activate(&self, out: &mut [T]) {
        self.gemm.epilogue.activate(out);
    }

    fn multiply(&mut self, job: &GemmJob, out: &mut [T], stride: usize) -> Result<()> {
        let GemmShape { groups, m, k, n, .. } = self.gemm.shape;
        let matrix = job.batch * groups + job.group;
        let residual_stride = groups * n;
        let a = self.bands.get(matrix, job.rows.clone())?;
        for panel in pieces(job.columns.len(), panel_width(k, n)) {
            let first = job.columns.start + panel.start;
            let row = job.batch * m + job.rows.start;
            let column = job.group * n + first;
            let epilogue = self.gemm.epilogue.starting_at(column, row * residual_stride + column);
            let out = &mut out[panel.start..];
            let output = GemmOutput { out, columns: panel.len(), stride, epilogue, residual_stride };
            self.multiplier.multiply(a, self.gemm.rhs.panel(matrix, first..first + panel.len())?, output)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Tensor;
    use crate::cpu::CpuPool;
    use crate::cpu::memory::WorkingMemory;
    use crate::cpu::ops::matrix::MatrixBatch;
    use crate::cpu::value::CpuValue;
    use crate::graph::Unary;

    /// Returns whole numbers, so that sums are exact in any order.
    fn numbers(len: usize, step: usize) -> Vec<f32> {
        (0..len).map(|at| ((at * step + at / 7) % 11) as f32 - 5.0).collect()
    }

    fn matrices(shape: [usize; 3], step: usize, is_transposed: bool) -> CpuValue {
        let order = if is_transposed { [0, 2, 1] } else { [0, 1, 2] };
        let tensor = Tensor::new(order.map(|axis| shape[axis]), numbers(shape.iter().product(), step));
        CpuValue::from(tensor.unwrap()).permute(&order)
    }

    fn check(cx: OpContext, gemm: GemmShape, is_transposed: bool) -> Result<()> {
        let GemmShape { batches, groups, m: rows, k: depth, n: columns } = gemm;
        let a = matrices([batches * groups, rows, depth], 3, is_transposed);
        let b = matrices([batches * groups, depth, columns], 5, is_transposed);
        let width = groups * columns;
        let of_a = a.to_vec::<f32>()?;
        let of_b = b.to_vec::<f32>()?;
        let bias = numbers(width, 2);
        let residual = numbers(batches * rows * width, 4);
        let element = |at: usize| {
            let matrix = at / width / rows * groups + at % width / columns;
            let row = at / width % rows;
            let column = at % columns;
            let term = |k| of_a[(matrix * rows + row) * depth + k] * of_b[(matrix * depth + k) * columns + column];
            (0..depth).map(term).sum::<f32>() + bias[at % width] + residual[at]
        };
        let sums = Vec::from_iter((0..residual.len()).map(element));
        let activations = [(Unary::Relu, (|x| x.max(0.0)) as fn(f32) -> f32), (Unary::Neg, |x| -x)];
        let bits = Tensor::vector(b.buffer::<f32>()?.iter().copied().map(half::f16::from_f32).collect());
        let encoded = CpuValue::from(bits.encoded_as(crate::tensor::Encoding::F16)?).view(b.layout.clone());
        let forms = |b: CpuValue| [Rhs::Plain(b.clone()), Rhs::pack(cx, b).unwrap()];
        for right in [b, encoded].into_iter().flat_map(forms) {
            for (activation, function) in activations {
                let epilogue = Epilogue::new(&bias, Some(&residual), Some(activation));
                let out = gemm.run(cx, &MatrixBatch::new(&a)?, &right, &epilogue)?;
                let is_right = out.iter().copied().eq(sums.iter().copied().map(function));
                assert!(is_right, "{gemm:?} with {activation:?} on {} threads", cx.threads());
            }
        }
        Ok(())
    }

    #[test]
    fn a_gemm_is_exact_however_it_is_partitioned_and_laid_out() {
        let shapes = [
            [1, 1, 1, 1100, 70],
            [1, 1, 7, 1025, 131],
            [1, 1, 70, 513, 65],
            [1, 1, 900, 5, 24],
            [1, 1, 9, 600, 3],
            [1, 1, 9, 0, 5],
            [1, 3, 20, 520, 67],
            [1, 5, 800, 3, 2],
            [3, 1, 67, 9, 530],
        ];
        for threads in [1, 3] {
            let cpu_pool = CpuPool::new(Some(threads));
            let memory = WorkingMemory::plain();
            for [batches, groups, rows, depth, columns] in shapes {
                let gemm = GemmShape { batches, groups, m: rows, k: depth, n: columns };
                for is_transposed in [false, true] {
                    OpContext::new(&cpu_pool, &memory).on_worker(|cx| check(cx, gemm, is_transposed)).unwrap();
                }
            }
        }
    }
}
