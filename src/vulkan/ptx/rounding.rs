//! Quantisation in registers, without the instructions that round floats, which are slow.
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

    /// Returns the code of `x`, which `pack_codes` has yet to clamp to 0..=255.
    pub fn unclamped_code(&self, x: Float) -> Float {
        x.mul_add(self.inverse_scale, OFFSET) - self.lowest
    }

    pub fn highest_code(&self) -> Float {
        self.highest - self.lowest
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

/// Clamps four whole numbers to 0..=255, and packs them. The assembler needs one instruction for each two. NaN becomes 0.
pub fn pack_codes(codes: &[Float]) -> Int {
    codes.chunks(2).rev().fold(Int::variable(0), |upper, pair| {
        let [first, second]: [Int; 2] = [0, 1].map(|index| compute!("cvt.rni.s32.f32", pair[index]));
        compute!("cvt.pack.sat.u8.s32.b32", second, first, upper)
    })
}
