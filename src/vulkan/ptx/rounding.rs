//! Quantisation in registers, with no conversion instructions, which are slow.
//!
//! Floats near 1.5 × 2²³ are whole numbers, one apart. So adding that offset rounds a number, ties to even, and leaves it
//! in the lowest bits.

use super::values::{Float, Int, compute};

const OFFSET: f32 = 12_582_912.0;

pub struct Rounding {
    scale: Float,
    inverse_scale: Float,
    /// The lowest and the highest step, plus the offset.
    lowest: Float,
    highest: Float,
}

impl Rounding {
    pub fn new(scale: Float, steps_below_zero: Int, steps_above_zero: Int) -> Self {
        let offset = Int::Literal(OFFSET.to_bits());
        let lowest = Float::from_bits(offset - steps_below_zero);
        Self { scale, inverse_scale: scale.recip(), lowest, highest: Float::from_bits(offset + steps_above_zero) }
    }

    /// Takes the parameters of `QUANTIZE` in `functions.glsl`.
    pub fn of_activation(alpha: Float, beta: Float) -> Self {
        let steps = (beta + OFFSET).to_bits();
        Self::new(alpha, steps.byte(1), steps.byte(0))
    }

    pub fn apply(&self, x: Float) -> Float {
        (self.offset_steps(x) - OFFSET) * self.scale
    }

    /// Rounds four values, and returns the word of their codes.
    pub fn encode(&self, values: &[Float]) -> Int {
        // The upper bits of the steps overflow into their neighbours, and those of the lowest step take that back.
        let mut word = self.lowest.to_bits() * 0x0101_0101_u32.wrapping_neg();
        for (index, &value) in values.iter().enumerate() {
            word = self.offset_steps(value).to_bits() * (1 << (8 * index)) + word;
        }
        word
    }

    /// Returns the number of steps that code number `index` of `word` stands for.
    pub fn decode_steps(&self, word: Int, index: u32) -> Float {
        let offset_code: Float = compute!("prmt.b32", word, OFFSET.to_bits(), 0x7650 + index);
        offset_code + (self.lowest - 2.0 * OFFSET)
    }

    /// NaN becomes the lowest step.
    fn offset_steps(&self, x: Float) -> Float {
        x.mul_add(self.inverse_scale, OFFSET).max(self.lowest).min(self.highest)
    }
}
