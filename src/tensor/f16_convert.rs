//! Converts between f32 and f16 with SIMD, at the speed of memory.

use half::f16;
use rten_simd::ops::{BitOps, Extend, FloatOps, MaskOps, NarrowSaturate, NumOps};
use rten_simd::{Isa, Simd, SimdOp};

/// The least f32 whose nearest f16 is infinity.
const ROUNDS_TO_INFINITY: f32 = 65520.0;

/// Converts `values` to the nearest f16, but saturates where a finite value would become infinite. Returns true if a
/// value saturated. `halves` has the same length. It is never read, because it may be memory across a PCIe bus.
pub fn narrow(values: &[f32], halves: &mut [f16]) -> bool {
    Narrow { values, halves }.dispatch()
}

/// Converts `halves` into `values`, which has the same length.
pub fn widen(halves: &[f16], values: &mut [f32]) {
    Widen { halves, values }.dispatch();
}

struct Widen<'a> {
    halves: &'a [f16],
    values: &'a mut [f32],
}

impl SimdOp for Widen<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let ops = isa.f16();
        let floats = isa.f32();
        let bits = isa.u16();
        let mut halves = self.halves.chunks_exact(ops.len());
        let mut values = self.values.chunks_exact_mut(ops.len());
        for (halves, values) in halves.by_ref().zip(values.by_ref()) {
            let halves = ops.from_bits(bits.load(bytemuck::cast_slice(halves)).to_bits());
            let (low, high) = values.split_at_mut(floats.len());
            floats.store(ops.extend_low(halves), low);
            floats.store(ops.extend_high(halves), high);
        }
        values.into_remainder().iter_mut().zip(halves.remainder()).for_each(|(value, half)| *value = half.to_f32());
    }
}

struct Narrow<'a> {
    values: &'a [f32],
    halves: &'a mut [f16],
}

impl SimdOp for Narrow<'_> {
    type Output = bool;

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) -> bool {
        let ops = isa.f32();
        let masks = isa.m32();
        let limit = f16::MAX.to_f32();
        let low = ops.splat(-limit);
        let high = ops.splat(limit);
        let infinity = ops.splat(f32::INFINITY);
        let mut values = self.values.chunks_exact(2 * ops.len());
        let mut halves = self.halves.chunks_exact_mut(2 * ops.len());
        let mut saturated = false;
        for (values, halves) in values.by_ref().zip(halves.by_ref()) {
            let mut pair = ops.load_many::<2>(values);
            for x in &mut pair {
                let overflows = ops.ge(ops.abs(*x), ops.splat(ROUNDS_TO_INFINITY));
                if masks.any(overflows) {
                    let saturates = masks.and(overflows, ops.lt(ops.abs(*x), infinity));
                    saturated |= masks.any(saturates);
                    *x = ops.select(ops.clamp(*x, low, high), *x, saturates);
                }
            }
            let [a, b] = pair;
            for (half, narrowed) in halves.iter_mut().zip(ops.narrow_saturate(a, b).to_array()) {
                *half = f16::from_bits(narrowed.to_bits());
            }
        }
        for (half, &value) in halves.into_remainder().iter_mut().zip(values.remainder()) {
            let saturates = (ROUNDS_TO_INFINITY..f32::INFINITY).contains(&value.abs());
            saturated |= saturates;
            *half = f16::from_f32(if saturates { limit.copysign(value) } else { value });
        }
        saturated
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_half_widens_exactly() {
        let halves: Vec<_> = (0..=u16::MAX).map(f16::from_bits).filter(|half| !half.is_nan()).collect();
        let mut values = vec![f32::NAN; halves.len()];
        widen(&halves, &mut values);
        assert!(halves.iter().zip(values).all(|(half, value)| half.to_f32().to_bits() == value.to_bits()));
    }

    #[test]
    fn only_a_finite_value_that_would_round_to_infinity_counts_as_saturated() {
        let cases = [(65519.0, false), (-65520.0, true), (3e38, true), (f32::INFINITY, false), (f32::NAN, false)];
        for (value, saturates) in cases {
            for at in [0, 37, 66] {
                let mut values = [1.0; 67];
                values[at] = value;
                assert_eq!(narrow(&values, &mut [f16::ZERO; 67]), saturates, "{value} at {at}");
            }
        }
    }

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
