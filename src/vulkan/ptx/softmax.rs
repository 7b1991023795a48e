//! The online softmax of flash attention, for one query whose scores four threads share.

use super::values::{Float, Predicate};

pub struct OnlineSoftmax {
    /// The largest score so far, which all four threads know.
    max: Float,
    /// This thread's share of the sum of the weights so far.
    sum: Float,
    /// The factor that turns a difference of scores into a power of two.
    to_exponent: f32,
}

impl OnlineSoftmax {
    pub fn new(to_exponent: f32) -> Self {
        Self { max: Float::variable(f32::NEG_INFINITY), sum: Float::variable(0.0), to_exponent }
    }

    /// Replaces `scores` with their unnormalised weights, and rescales the earlier `results` to the new maximum.
    pub fn advance(&self, scores: &[Float], results: &[Float]) {
        let mut max = self.max;
        for &score in scores {
            max = max.max(score);
        }
        for lane_mask in [1, 2] {
            max = max.max(max.shuffle_xor(lane_mask));
        }
        // While every score is masked, subtracting the maximum would give NaN.
        let shift = Float::select(max.eq(f32::NEG_INFINITY), 0.0, max);
        let weight = |score: Float| match self.to_exponent {
            1.0 => (score - shift).exp2(),
            factor => ((score - shift) * factor).exp2(),
        };
        let correction = weight(self.max);
        self.max.set(max);
        self.sum.set(self.sum * correction);
        for &score in scores {
            score.set(weight(score));
            self.sum.set(self.sum + score);
        }
        for &result in results {
            result.set(result * correction);
        }
    }

    /// Divides `results` by the sum of the weights. If every score was masked they are NaN, or 0 if `zero_if_masked`.
    pub fn normalize(&self, results: &[Float], zero_if_masked: Predicate) {
        let mut sum = self.sum;
        for lane_mask in [1, 2] {
            sum = sum + sum.shuffle_xor(lane_mask);
        }
        let factor = Float::select(sum.eq(0.0), Float::select(zero_if_masked, 0.0, f32::NAN), sum.recip());
        for &result in results {
            result.set(result * factor);
        }
    }
}
