//! The quantisation of activations to 8 bits.
//!
//! A quantised activation keeps the type `F32` in the graph. Its elements are whole multiples of a scale, so a back end
//! may hold it as bytes, and multiply it by quantised weights in integers.

/// Rounds to a whole number of steps of `scale`, ties to even, and clamps that number to `min..=max`. The range holds 0,
/// and at most 256 numbers. NaN becomes `min`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quantization {
    pub scale: f32,
    pub min: i16,
    pub max: i16,
}

impl Quantization {
    /// Returns the quantisation to the codes `lowest..=highest`, of which `zero` stands for 0. Returns `None` if those
    /// take more than 8 bits, or `scale` is not an ordinary positive number.
    pub fn new(scale: f32, zero: i64, [lowest, highest]: [i64; 2]) -> Option<Self> {
        let steps = |code: i64| i16::try_from(code.checked_sub(zero)?).ok();
        Some(Self { scale, min: steps(lowest)?, max: steps(highest)? }).filter(Self::is_valid)
    }

    /// Returns the quantisation whose 256 codes cover `low..=high`, and 0. Its scale is not finite unless both are.
    pub fn covering(low: f32, high: f32) -> Self {
        let low = if low > 0.0 { 0.0 } else { low };
        let high = if high < 0.0 { 0.0 } else { high };
        let step = (high - low) / 255.0;
        let scale = if step == 0.0 { 1.0 } else { step };
        let zero = (-low / scale).round_ties_even().clamp(0.0, 255.0) as i16;
        Self { scale, min: -zero, max: 255 - zero }
    }

    pub fn is_valid(&self) -> bool {
        let fits_a_byte = i32::from(self.max) - i32::from(self.min) < 256;
        self.scale.is_normal() && self.scale > 0.0 && self.min <= 0 && self.max >= 0 && fits_a_byte
    }

    /// Returns the quantisation that gives the same as clipping to `low..=high` and then applying this one.
    pub fn after_clip(self, low: f32, high: f32) -> Option<Self> {
        let clipped = Self { min: self.steps(low) as i16, max: self.steps(high) as i16, ..self };
        (low <= high && clipped.is_valid()).then_some(clipped)
    }

    #[inline(always)]
    pub fn apply(self, x: f32) -> f32 {
        self.steps(x) * self.scale
    }

    #[inline(always)]
    fn steps(self, x: f32) -> f32 {
        self.clamp(x / self.scale).round_ties_even()
    }

    /// Clamps a number of steps.
    #[inline(always)]
    pub fn clamp(self, steps: f32) -> f32 {
        let raised = if steps > self.min.into() { steps } else { self.min.into() };
        if raised < self.max.into() { raised } else { self.max.into() }
    }
}
