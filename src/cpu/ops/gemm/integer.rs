//! Multiplies quantised activations by quantised weights in integers. The scales and zero points are applied in the
//! epilogue, which may quantise the result again.

use super::driver::{GemmJob, GemmShape, JobWorker};
use super::lhs::{BandReader, Lhs};
use super::packing::pieces;
use crate::cpu::codes::{code_of_steps, zero_code};
use crate::cpu::context::OpContext;
use crate::cpu::number::{Number, Scalar};
use crate::cpu::ops::epilogue::Epilogue;
use crate::cpu::simd::vectorized;
use crate::cpu::value::CpuValue;
use crate::cpu::vnni::{TILE_PANELS, TILE_ROWS, TileSums, Vnni};
use crate::error::Result;
use crate::graph::{Quantization, Unary};
use crate::tensor::{Layout, PANEL_ROWS, PanelLine, QuantizedMatrix, WeightRole};

/// The sum of more products than this could overflow 32 bits.
const MAX_DEPTH: usize = 1 << 16;
const TILE_COLUMNS: usize = TILE_PANELS * PANEL_ROWS;

#[derive(Clone, Copy)]
pub struct IntegerWeights<'a> {
    matrix: &'a QuantizedMatrix,
    vnni: Vnni,
}

/// A GEMM of `m` rows, which `samples` cut into equal parts that each have their own quantisation.
#[derive(Clone, Copy)]
pub struct IntegerGemm<'a> {
    pub m: usize,
    pub lhs: &'a dyn Lhs<u8>,
    pub samples: &'a [Quantization],
    pub weights: IntegerWeights<'a>,
    pub epilogue: &'a Epilogue<'a, f32>,
}

/// Returns the weights that `b` holds, if they can be multiplied in integers on this processor.
pub fn integer_weights(b: &CpuValue, role: WeightRole) -> Option<IntegerWeights<'_>> {
    let matrix = b.quantized_weights(role)?;
    let format = &matrix.format;
    (format.bits == 8 && format.block.is_none() && format.depth <= MAX_DEPTH).then_some(())?;
    Some(IntegerWeights { matrix, vnni: Vnni::fastest()? })
}

impl IntegerGemm<'_> {
    /// `layout` describes the result, whose memory is `[m, n]`.
    pub fn run(self, cx: OpContext, layout: Layout) -> Result<CpuValue> {
        if let Some(Unary::Quantize(quantization)) = self.epilogue.function {
            let finish = move |steps| code_of_steps(quantization, steps);
            let codes = self.run_with(cx, layout, quantization.scale.recip(), finish, &|_| {})?;
            return Ok(CpuValue::of_codes(codes, vec![quantization]));
        }
        let (low, high) = self.epilogue.bounds;
        self.run_with(cx, layout, 1.0, move |x| x.clamped(low, high), &|out| self.epilogue.activate(out))
    }

    /// Each result is multiplied by `factor` before `finish` gets it.
    fn run_with<O: Scalar>(
        self,
        cx: OpContext,
        layout: Layout,
        factor: f32,
        finish: impl Fn(f32) -> O + Copy + Sync,
        activate: &(dyn Fn(&mut [O]) + Sync),
    ) -> Result<CpuValue> {
        let format = &self.weights.matrix.format;
        let batches = self.samples.len();
        let shape = GemmShape { batches, groups: 1, m: self.m / batches, k: format.depth, n: format.rows };
        let out = shape.run_jobs(cx, &|height| {
            let bands = BandReader::new(cx, self.lhs, [height, shape.k]);
            Box::new(IntegerWorker { cx, gemm: self, bands, row_sums: Vec::new(), factor, finish, activate })
        })?;
        Ok(CpuValue::new(out, layout))
    }
}

struct IntegerWorker<'a, O, F> {
    cx: OpContext<'a>,
    gemm: IntegerGemm<'a>,
    bands: BandReader<'a, u8>,
    /// The sum of each row of the band, in steps. It is needed only if the weights have zero points.
    row_sums: Vec<f32>,
    factor: f32,
    finish: F,
    activate: &'a (dyn Fn(&mut [O]) + Sync),
}

/// What the epilogue needs of the columns of one tile. The scales and biases include `factor`.
#[repr(C, align(64))]
struct ColumnTerms {
    /// The part of each sum that comes from the activations' zero point.
    offsets: [i32; TILE_COLUMNS],
    zeros: [f32; TILE_COLUMNS],
    /// The activations' scale times the weights'.
    scales: [f32; TILE_COLUMNS],
    biases: [f32; TILE_COLUMNS],
    factor: f32,
}

impl<O: Scalar, F: Fn(f32) -> O + Copy> JobWorker<O> for IntegerWorker<'_, O, F> {
    fn multiply(&mut self, job: &GemmJob, out: &mut [O], stride: usize) -> Result<()> {
        let IntegerGemm { m, samples, weights: IntegerWeights { matrix, vnni }, epilogue, .. } = self.gemm;
        let format = &matrix.format;
        let quantization = samples[job.batch];
        let first_row = job.batch * (m / samples.len()) + job.rows.start;
        let height = job.rows.len();
        let a = self.bands.get(0, first_row..first_row + height)?;
        self.row_sums.clear();
        if format.has_zeros {
            self.row_sums.extend((0..height).map(|row| sum_of_steps(a.row(row), quantization)));
        }
        self.row_sums.resize(height, 0.0);

        let mut sums: TileSums = bytemuck::Zeroable::zeroed();
        for columns in pieces(job.columns.len(), TILE_COLUMNS) {
            self.cx.checkpoint()?;
            let first_column = job.columns.start + columns.start;
            let biases = &epilogue.bias[first_column..][..columns.len()];
            let terms = vectorized(
                #[inline(always)]
                || ColumnTerms::new(matrix, first_column, biases, quantization, self.factor),
            );
            let is_plain = columns.len() == TILE_COLUMNS && !format.has_zeros && epilogue.residual.is_none();
            let mut panels: [&[PanelLine]; TILE_PANELS] = Default::default();
            let panels = &mut panels[..columns.len().div_ceil(PANEL_ROWS)];
            for (index, panel) in panels.iter_mut().enumerate() {
                *panel = matrix.panel(first_column + index * PANEL_ROWS).codes;
            }
            for rows in pieces(height, TILE_ROWS) {
                let tile_rows: [_; TILE_ROWS] = std::array::from_fn(|row| a.row((rows.start + row).min(height - 1)));
                vnni.multiply(&tile_rows[..rows.len()], panels, &mut sums);
                let finish = self.finish;
                let out = &mut out[rows.start * stride + columns.start..];
                if is_plain {
                    vectorized(
                        #[inline(always)]
                        || terms.finish_plain_tile(&sums[..rows.len()], finish, out, stride),
                    );
                    continue;
                }
                vectorized(
                    #[inline(always)]
                    || {
                        for ((row, sums), out) in rows.zip(&sums).zip(out.chunks_mut(stride)) {
                            let at = (first_row + row) * format.rows + first_column;
                            let residual = epilogue.residual.map(|all| &all[at..][..columns.len()]);
                            let out = &mut out[..columns.len()];
                            terms.finish_row(bytemuck::cast_ref(sums), self.row_sums[row], residual, finish, out);
                        }
                    },
                );
            }
        }
        Ok(())
    }

    fn activate(&self, out: &mut [O]) {
        (self.activate)(out);
    }
}

impl ColumnTerms {
    #[inline(always)]
    fn new(matrix: &QuantizedMatrix, first: usize, biases: &[f32], quantization: Quantization, factor: f32) -> Self {
        let zeros = [0.0; TILE_COLUMNS];
        let mut terms = Self { offsets: [0; TILE_COLUMNS], zeros, scales: zeros, biases: zeros, factor };
        terms.biases.iter_mut().zip(biases).for_each(|(term, bias)| *term = bias * factor);
        for start in (0..biases.len()).step_by(PANEL_ROWS) {
            let panel = matrix.panel(first + start);
            terms.zeros[start..][..PANEL_ROWS].copy_from_slice(panel.zeros(0));
            terms.scales[start..][..PANEL_ROWS].copy_from_slice(panel.scales(0));
            terms.offsets[start..][..PANEL_ROWS].copy_from_slice(&panel.code_sums.0);
        }
        terms.scales.iter_mut().for_each(|scale| *scale *= quantization.scale * factor);
        terms.offsets.iter_mut().for_each(|sum| *sum = sum.wrapping_mul(zero_code(quantization).into()));
        terms
    }

    /// Finishes a tile of full width that has no residual and no zero points, which is the usual kind in a convolution.
    #[inline(always)]
    fn finish_plain_tile<O: Scalar>(
        &self,
        sums: &[[PanelLine; TILE_PANELS]],
        finish: impl Fn(f32) -> O,
        out: &mut [O],
        stride: usize,
    ) {
        for (row, sums) in sums.iter().enumerate() {
            let sums: &[i32; TILE_COLUMNS] = bytemuck::cast_ref(sums);
            for (at, out) in out[row * stride..][..TILE_COLUMNS].iter_mut().enumerate() {
                let steps = sums[at].wrapping_sub(self.offsets[at]) as f32;
                *out = finish(steps.mul_add(self.scales[at], self.biases[at]));
            }
        }
    }

    #[inline(always)]
    fn finish_row<O: Scalar>(
        &self,
        sums: &[i32; TILE_COLUMNS],
        row_sum: f32,
        residual: Option<&[f32]>,
        finish: impl Fn(f32) -> O,
        out: &mut [O],
    ) {
        let mut values = [0.0; TILE_COLUMNS];
        for (at, value) in values.iter_mut().enumerate() {
            let steps = self.zeros[at].mul_add(-row_sum, sums[at].wrapping_sub(self.offsets[at]) as f32);
            *value = steps.mul_add(self.scales[at], self.biases[at]);
        }
        if let Some(residual) = residual {
            values.iter_mut().zip(residual).for_each(|(value, term)| *value = term.mul_add(self.factor, *value));
        }
        // The two loops are separate so that the usual case has a constant length.
        match <&mut [O; TILE_COLUMNS]>::try_from(&mut *out) {
            Ok(out) => (0..TILE_COLUMNS).for_each(|at| out[at] = finish(values[at])),
            Err(_) => out.iter_mut().zip(&values).for_each(|(out, &value)| *out = finish(value)),
        }
    }
}

fn sum_of_steps(codes: &[u8], quantization: Quantization) -> f32 {
    let sum = vectorized(
        #[inline(always)]
        || codes.iter().fold(0_i32, |sum, &code| sum.wrapping_add(code.into())),
    );
    (sum + codes.len() as i32 * i32::from(quantization.min)) as f32
}
