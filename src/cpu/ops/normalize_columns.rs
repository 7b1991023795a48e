//! Normalises along axes that are not innermost, as InstanceNorm on a channels-last image does, with no transpose.

use super::reduce::ReductionLayout;
use crate::cpu::context::OpContext;
use crate::cpu::memory::try_filled;
use crate::cpu::simd::vectorized;
use crate::cpu::value::CpuValue;
use crate::error::Result;
use crate::tensor::Layout;

/// The moments of this many rows are summed in f32 while the rows are in cache. Blocks are merged in f64.
const BLOCK_ROWS: usize = 64;

/// A norm of each column of `[outer, len, inner]`.
pub struct ColumnNorm<'a> {
    pub input: &'a ReductionLayout,
    pub epsilon: f32,
    pub center: bool,
    /// The scale and the bias, with one element for each column of each matrix.
    pub terms: [Option<&'a [f32]>; 2],
}

impl ColumnNorm<'_> {
    pub fn compute(&self, cx: OpContext) -> Result<CpuValue> {
        let &ReductionLayout { ref value, len, inner, .. } = self.input;
        let data = value.span::<f32>()?;
        let blocks = len.div_ceil(BLOCK_ROWS);
        let matrices = data.len() / (len * inner);
        let mut moments = cx.allocate::<f32>(&[matrices, blocks, 2, inner])?;
        let inputs = data.chunks(len * inner).flat_map(|matrix| matrix.chunks(BLOCK_ROWS * inner));
        cx.parallel_for(inputs.zip(moments.chunks_mut(2 * inner)), &|jobs| {
            jobs.for_each(|(block, moments)| self.block_moments(block, moments));
            Ok(())
        })?;

        let mut coefficients = cx.allocate::<f32>(&[matrices, 3, inner])?;
        cx.parallel_for(coefficients.chunks_mut(3 * inner).enumerate(), &|jobs| {
            for (matrix, out) in jobs {
                self.merge(matrix, &moments[matrix * blocks * 2 * inner..][..blocks * 2 * inner], out)?;
            }
            Ok(())
        })?;

        let layout = Layout { offset: 0, ..value.layout.clone() };
        cx.build(layout, inner, 1, &|first, out: &mut [f32]| {
            vectorized(
                #[inline(always)]
                || {
                    for (row, out) in (first..).zip(out.chunks_exact_mut(inner)) {
                        let x = &data[row * inner..][..inner];
                        let [mean, scale, bias] =
                            [0, 1, 2].map(|part| &coefficients[(row / len * 3 + part) * inner..][..inner]);
                        for column in 0..inner {
                            out[column] = (x[column] - mean[column]) * scale[column] + bias[column];
                        }
                    }
                },
            );
            Ok(())
        })
    }

    /// Writes the mean of each column, and then each column's sum of squared deviations from that mean.
    fn block_moments(&self, block: &[f32], moments: &mut [f32]) {
        let inner = self.input.inner;
        moments.fill(0.0);
        let (means, squares) = moments.split_at_mut(inner);
        vectorized(
            #[inline(always)]
            || {
                if self.center {
                    for row in block.chunks_exact(inner) {
                        means.iter_mut().zip(row).for_each(|(sum, x)| *sum += x);
                    }
                    means.iter_mut().for_each(|sum| *sum /= (block.len() / inner) as f32);
                }
                for row in block.chunks_exact(inner) {
                    for ((sum, x), mean) in squares.iter_mut().zip(row).zip(&*means) {
                        *sum += (x - mean) * (x - mean);
                    }
                }
            },
        );
    }

    /// Merges the moments of one matrix's blocks. Writes each column's mean, then the scales, and then the biases.
    fn merge(&self, matrix: usize, moments: &[f32], out: &mut [f32]) -> Result<()> {
        let &ReductionLayout { len, inner, .. } = self.input;
        let rows = |block: usize| BLOCK_ROWS.min(len - block * BLOCK_ROWS) as f64;
        let mut means = try_filled(inner, 0.0)?;
        let mut squares = try_filled(inner, 0.0)?;
        for (block, moments) in moments.chunks_exact(2 * inner).enumerate() {
            let share = rows(block) / len as f64;
            means.iter_mut().zip(moments).for_each(|(mean, &part)| *mean += share * f64::from(part));
        }
        for (block, moments) in moments.chunks_exact(2 * inner).enumerate() {
            for column in 0..inner {
                let shift = f64::from(moments[column]) - means[column];
                squares[column] += f64::from(moments[inner + column]) + rows(block) * shift * shift;
            }
        }
        for column in 0..inner {
            let [scale, bias] = self.terms.map(|term| Some(term?[matrix * inner + column]));
            let variance = (squares[column] / len as f64) as f32;
            out[column] = means[column] as f32;
            out[inner + column] = scale.unwrap_or(1.0) / (variance + self.epsilon).sqrt();
            out[2 * inner + column] = bias.unwrap_or(0.0);
        }
        Ok(())
    }
}
