//! Converts f32 to f16 at the speed of memory.

use half::f16;
use rten_simd::ops::{BitOps, FloatOps, NarrowSaturate, NumOps};
use rten_simd::{Isa, Simd, SimdOp};

/// Rounds to the nearest. Like the kernels, it keeps finite values finite. It never reads `halves`, which is as long as
/// `values` and may lie across a bus.
pub fn narrow(values: &[f32], halves: &mut [f16]) {
    Narrow { values, halves }.dispatch();
}

struct Narrow<'a> {
    values: &'a [f32],
    halves: &'a mut [f16],
}

impl SimdOp for Narrow<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let (ops, limit) = (isa.f32(), f16::MAX.to_f32());
        let (low, high, infinity) = (ops.splat(-limit), ops.splat(limit), ops.splat(f32::INFINITY));
        let (mut values, mut halves) =
            (self.values.chunks_exact(2 * ops.len()), self.halves.chunks_exact_mut(2 * ops.len()));
        for (values, halves) in values.by_ref().zip(halves.by_ref()) {
            let [a, b] = ops.load_many::<2>(values);
            let a = ops.select(ops.clamp(a, low, high), a, ops.lt(ops.abs(a), infinity));
            let b = ops.select(ops.clamp(b, low, high), b, ops.lt(ops.abs(b), infinity));
            for (half, narrowed) in halves.iter_mut().zip(ops.narrow_saturate(a, b).to_array()) {
                *half = f16::from_bits(narrowed.to_bits());
            }
        }
        for (half, &value) in halves.into_remainder().iter_mut().zip(values.remainder()) {
            *half = f16::from_f32(if value.is_finite() { value.clamp(-limit, limit) } else { value });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_lane_and_the_tail_round_alike() {
        let cases = [
            (0.1, 0x2e66),
            (-3.4e38, 0xfbff),
            (65520.0, 0x7bff),
            (f32::NEG_INFINITY, 0xfc00),
            (6e-8, 1),
            (-0.0, 0x8000),
        ];
        let cases = cases.into_iter().chain([(f32::NAN, 0x7e00)]).cycle().take(7 * 32 + 7);
        let (values, expected): (Vec<f32>, Vec<u16>) = cases.unzip();
        let mut halves = vec![f16::ONE; values.len()];
        narrow(&values, &mut halves);
        assert_eq!(halves.into_iter().map(f16::to_bits).collect::<Vec<_>>(), expected);
    }
}
