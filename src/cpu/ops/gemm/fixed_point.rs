//! Multiplies a few rows of floats by quantised weights with VNNI, and loses no precision by it.
//!
//! Each block of a row is scaled to 23-bit integers, which are written as three signed bytes. Three integer products
//! take a third of the instructions that unpacking the weights into floats would.

use super::driver::{GemmJob, GemmShape, JobWorker};
use crate::cpu::codes::ROUNDER;
use crate::cpu::context::OpContext;
use crate::cpu::memory::PooledBuffer;
use crate::cpu::ops::epilogue::Epilogue;
use crate::cpu::simd::vectorized;
use crate::cpu::vnni::{AddProducts, Vnni, VnniKernel, prefetch_line};
use crate::error::Result;
use crate::tensor::{PANEL_ROWS, PanelLine, QuantizedFormat, QuantizedMatrix, QuantizedPanel};

/// More rows than this repay unpacking the weights.
pub const MAX_FIXED_POINT_ROWS: usize = 6;
const DIGITS: usize = 3;
/// The elements that one step of the kernel takes.
const GROUP: usize = 8;
/// The block of a row whose weights have none. Short blocks keep an outlier from costing the others their precision.
const DEFAULT_BLOCK: usize = 128;
/// The sum of more products than this could overflow 32 bits.
const MAX_BLOCK: usize = 1 << 16;

/// A group of elements, by digit. Each of the two words has the bytes that go with one word of unpacked codes.
type DigitGroup = [[[i8; 4]; 2]; DIGITS];

struct FixedPointBlock {
    /// The value of the integer 1.
    step: f32,
    /// For each digit, the sum over the block.
    digit_sums: [i32; DIGITS],
    /// The sum of the block's integers.
    sum: f32,
}

struct FixedPointRow {
    groups: Vec<DigitGroup>,
    blocks: Vec<FixedPointBlock>,
}

pub struct FixedPointGemm<'a> {
    rows: Vec<FixedPointRow>,
    matrix: &'a QuantizedMatrix,
    vnni: Vnni,
}

impl<'a> FixedPointGemm<'a> {
    /// Returns `None` if the processor has no VNNI, or an element of the row-major `a` is not finite.
    pub fn new(a: &[f32], matrix: &'a QuantizedMatrix) -> Option<Self> {
        let format = &matrix.format;
        let vnni = Vnni::fastest().filter(|_| block_len(format) <= MAX_BLOCK)?;
        let convert = |row| {
            vectorized(
                #[inline(always)]
                || FixedPointRow::new(row, format),
            )
        };
        let rows = a.chunks(format.depth).map(convert).collect::<Option<_>>()?;
        Some(Self { rows, matrix, vnni })
    }

    pub fn run(&self, cx: OpContext, epilogue: &Epilogue<f32>) -> Result<PooledBuffer<f32>> {
        let shape = GemmShape::single(self.rows.len(), self.matrix.format.depth, self.matrix.format.rows);
        shape.run_jobs(cx, &|_| Box::new(FixedPointWorker { cx, gemm: self, epilogue }))
    }
}

fn block_len(format: &QuantizedFormat) -> usize {
    format.block.unwrap_or(DEFAULT_BLOCK)
}

impl FixedPointRow {
    #[inline(always)]
    fn new(values: &[f32], format: &QuantizedFormat) -> Option<Self> {
        let mut values = values.to_vec();
        values.resize(values.len().next_multiple_of(GROUP), 0.0);
        let mut groups = Vec::with_capacity(values.len() / GROUP);
        let mut blocks = Vec::new();
        for values in values.chunks(block_len(format)) {
            let step = step_of(values)?;
            let inverse = step.recip();
            let mut digit_sums = [0; DIGITS];
            for values in values.as_chunks::<GROUP>().0 {
                let mut digits = [[0; GROUP]; DIGITS];
                for (k, value) in values.iter().enumerate() {
                    [digits[0][k], digits[1][k], digits[2][k]] = digits_of(value * inverse);
                }
                let mut group = DigitGroup::default();
                for ((words, sum), digits) in group.iter_mut().zip(&mut digit_sums).zip(digits) {
                    *sum += digits.iter().sum::<i32>();
                    let [a, b, c, d, e, f, g, h] = digits;
                    // The even 4-bit codes of a word are unpacked together, and so are the odd ones.
                    let ordered = if format.bits == 4 { [a, c, e, g, b, d, f, h] } else { digits };
                    *words = bytemuck::cast(ordered.map(|digit| digit as i8));
                }
                groups.push(group);
            }
            blocks.push(FixedPointBlock { step, digit_sums, sum: join_digits(digit_sums) });
        }
        Some(Self { groups, blocks })
    }
}

/// Returns the power of two in whose units every value is below 2²², or `None` if one is not finite.
#[inline(always)]
fn step_of(values: &[f32]) -> Option<f32> {
    let exponent = values.iter().fold(0, |largest, value| largest.max(value.abs().to_bits() >> 23));
    (exponent < 255).then(|| f32::from_bits((exponent.max(22) - 21) << 23))
}

/// Rounds `steps`, and returns its digits in base 256, each from -128 to 127 and the lowest first.
#[inline(always)]
fn digits_of(steps: f32) -> [i32; DIGITS] {
    let rounded = (steps + ROUNDER).to_bits() as i32 - ROUNDER.to_bits() as i32;
    let raised = rounded + 0x80_8080;
    [(raised & 255) - 128, (raised >> 8 & 255) - 128, (raised >> 16) - 128]
}

#[inline(always)]
fn join_digits([low, middle, high]: [i32; DIGITS]) -> f32 {
    (high as f32).mul_add(256.0, middle as f32).mul_add(256.0, low as f32)
}

struct FixedPointWorker<'a> {
    cx: OpContext<'a>,
    gemm: &'a FixedPointGemm<'a>,
    epilogue: &'a Epilogue<'a, f32>,
}

impl JobWorker<f32> for FixedPointWorker<'_> {
    fn multiply(&mut self, job: &GemmJob, out: &mut [f32], stride: usize) -> Result<()> {
        let FixedPointGemm { rows, matrix, vnni } = self.gemm;
        for column in job.columns.clone().step_by(PANEL_ROWS) {
            self.cx.checkpoint()?;
            let panel = matrix.panel(column);
            let width = PANEL_ROWS.min(job.columns.end - column);
            for (index, out) in job.rows.clone().zip(out.chunks_mut(stride)) {
                let row = &rows[index];
                let sums = match matrix.format.bits {
                    4 => vnni.run(RowByPanel::<4> { row, panel }),
                    _ => vnni.run(RowByPanel::<8> { row, panel }),
                };
                let out = &mut out[column - job.columns.start..][..width];
                out.copy_from_slice(&sums[..width]);
                self.epilogue.starting_at(column, index * matrix.format.rows + column).finish(out, 0);
            }
        }
        Ok(())
    }

    fn activate(&self, out: &mut [f32]) {
        self.epilogue.activate(out);
    }
}

/// The products of one row with each row of a panel, whose codes have `BITS` bits.
struct RowByPanel<'a, const BITS: usize> {
    row: &'a FixedPointRow,
    panel: QuantizedPanel<'a>,
}

impl<const BITS: usize> VnniKernel for RowByPanel<'_, BITS> {
    type Output = [f32; PANEL_ROWS];

    #[inline(always)]
    fn run(self, add_products: impl AddProducts) -> Self::Output {
        let Self { row, panel } = self;
        let groups_per_block = block_len(panel.format) / GROUP;
        let lines_per_group = BITS / 4;
        // Memory sets the pace, so the next panel is fetched meanwhile.
        let next_panel = panel.format.panel_lines();
        let mut totals = [0.0; PANEL_ROWS];
        let parts = row.groups.chunks(groups_per_block).zip(panel.codes.chunks(groups_per_block * lines_per_group));
        for (index, (block, (groups, lines))) in row.blocks.iter().zip(parts).enumerate() {
            // The sums start so that they cancel what makes the codes unsigned.
            let mut sums = [PanelLine::splat(0); DIGITS];
            for (sum, digit_sum) in sums.iter_mut().zip(block.digit_sums) {
                *sum = PanelLine::splat(-digit_sum << (BITS - 1));
            }
            for (group, lines) in groups.iter().zip(lines.chunks_exact(lines_per_group)) {
                lines.iter().for_each(|line| prefetch_line(line, next_panel));
                let codes = unsigned_codes::<BITS>(lines);
                for (sum, words) in sums.iter_mut().zip(group) {
                    *sum = add_products(*sum, codes[0], PanelLine::splat(bytemuck::cast(words[0])));
                    *sum = add_products(*sum, codes[1], PanelLine::splat(bytemuck::cast(words[1])));
                }
            }
            let weight_block = if panel.format.block.is_some() { index } else { 0 };
            let scales = panel.scales(weight_block);
            let zeros = panel.zeros(weight_block);
            prefetch_line(scales, next_panel);
            prefetch_line(zeros, next_panel);
            for (lane, total) in totals.iter_mut().enumerate() {
                let products = join_digits([sums[0].0[lane], sums[1].0[lane], sums[2].0[lane]]);
                *total = (zeros[lane].mul_add(-block.sum, products) * block.step).mul_add(scales[lane], *total);
            }
        }
        totals
    }
}

/// Unpacks a group of codes into two lines of bytes, and adds half their range to make them unsigned.
#[inline(always)]
fn unsigned_codes<const BITS: usize>(lines: &[PanelLine]) -> [PanelLine; 2] {
    const SIGNS_OF_BYTES: i32 = i32::from_le_bytes([0x80; 4]);
    let low_nibbles = |word: i32| (word ^ 0x0808_0808) & 0x0f0f_0f0f;
    let mut codes = [PanelLine::splat(0); 2];
    for lane in 0..PANEL_ROWS {
        [codes[0].0[lane], codes[1].0[lane]] = match BITS {
            4 => [low_nibbles(lines[0].0[lane]), low_nibbles(lines[0].0[lane] >> 4)],
            _ => [lines[0].0[lane] ^ SIGNS_OF_BYTES, lines[1].0[lane] ^ SIGNS_OF_BYTES],
        };
    }
    codes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn digits_give_back_each_value_to_within_a_step() {
        let values = [3.999_999_8, -3.999_999_8, 2.0, -1e-3, 0.0, 1.234_567, 1e-30];
        for factor in [1.0, 1e-20, 8e37] {
            let values = values.map(|value| value * factor);
            let step = step_of(&values).unwrap();
            assert!(step <= values[0] / (1 << 21) as f32);
            for value in values {
                assert!((join_digits(digits_of(value / step)) * step - value).abs() <= step);
            }
        }
        assert_eq!([f32::NAN, f32::NEG_INFINITY].map(|value| step_of(&[1.0, value])), [None; 2]);
    }
}
