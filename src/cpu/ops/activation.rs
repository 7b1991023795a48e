//! The activations that are built on an exponential, and the base-2 exponential that softmax shares with them.
//!
//! Each function takes several vectors and advances them in step. One vector is a chain of about twenty dependent
//! instructions, which leaves most of a core idle.

use std::f32::consts::{LN_2, LOG2_E};

use rten_simd::ops::{BitOps, FloatOps, IntOps, NumOps};
use rten_simd::{Isa, Simd, SimdOp};

use crate::cpu::simd::{clamped, load_vectors, store_partial, store_vectors};

/// The vectors that advance in step.
pub const INTERLEAVED: usize = 4;

/// A minimax fit of 2^x on [-0.5, 0.5], highest power first, with a relative error of 2e-7.
const EXP2: [f32; 6] = [0.001_326_473_9, 0.009_671_517, 0.055_507_336, 0.240_222_42, LN_2, 1.0];
/// A minimax fit of log2 Φ(-x) for x ≥ 0, where Φ is the normal CDF. It adds 2e-7 to GELU's error.
const LOG2_TAIL: [f32; 7] =
    [2.386_143_6e-5, -0.000_689_339_77, 0.007_823_499, -0.053_027_656, -0.459_041_54, -1.151_121_9, -1.0];
/// Here [`LOG2_TAIL`] reaches -127, so that the tail is exactly zero.
const TAIL_END: f32 = 12.98;
/// The tanh approximation of GELU is x · sigmoid(x · p(x²)), with this polynomial p.
const GELU_TANH: [f32; 2] = [0.071_354_814, 1.595_769_2];

#[derive(Clone, Copy)]
pub enum Activation {
    Sigmoid,
    Silu,
    Gelu,
    GeluTanh,
}

/// Evaluates `$body` for each index `$i` of `N` vectors. A closure might not be inlined into the vectorised function.
macro_rules! each {
    ($ops:ident, $i:ident => $body:expr) => {{
        let mut results = [$ops.zero(); N];
        for $i in 0..N {
            results[$i] = $body;
        }
        results
    }};
}

impl Activation {
    /// Applies the activation in place.
    pub fn apply(self, values: &mut [f32]) {
        ActivationKernel { activation: self, values }.dispatch();
    }

    #[inline(always)]
    fn of<I: Isa, const N: usize>(self, isa: I, x: [I::F32; N]) -> [I::F32; N] {
        let ops = isa.f32();
        match self {
            Self::Sigmoid => times_sigmoid(isa, [ops.one(); N], x),
            Self::Silu => times_sigmoid(isa, x, x),
            Self::GeluTanh => {
                let slope = polynomial(isa, each!(ops, i => ops.mul(x[i], x[i])), GELU_TANH);
                times_sigmoid(isa, x, each!(ops, i => ops.mul(x[i], slope[i])))
            }
            Self::Gelu => {
                let distance = each!(ops, i => ops.min(ops.abs(x[i]), ops.splat(TAIL_END)));
                let tail = exp2_in_range(isa, polynomial(isa, distance, LOG2_TAIL));
                let below = each!(ops, i => ops.select(tail[i], ops.sub(ops.one(), tail[i]), ops.lt(x[i], ops.zero())));
                each!(ops, i => ops.mul(x[i], below[i]))
            }
        }
    }
}

struct ActivationKernel<'a> {
    activation: Activation,
    values: &'a mut [f32],
}

impl SimdOp for ActivationKernel<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let ops = isa.f32();
        let mut groups = self.values.chunks_exact_mut(INTERLEAVED * ops.len());
        for group in &mut groups {
            store_vectors(isa, self.activation.of(isa, load_vectors::<I, INTERLEAVED>(isa, group)), group);
        }
        for part in groups.into_remainder().chunks_mut(ops.len()) {
            let [y] = self.activation.of(isa, [ops.load_pad(part).0]);
            if part.len() == ops.len() { ops.store(y, part) } else { store_partial(isa, y, part) }
        }
    }
}

/// Returns e^(x - offset). A result that would be subnormal may be zero, and one over 2^127.5 is infinite.
#[inline(always)]
pub fn exp_from<I: Isa, const N: usize>(isa: I, x: [I::F32; N], offset: f32) -> [I::F32; N] {
    let ops = isa.f32();
    exp2(isa, each!(ops, i => ops.mul(ops.sub(x[i], ops.splat(offset)), ops.splat(LOG2_E))))
}

#[inline(always)]
fn times_sigmoid<I: Isa, const N: usize>(isa: I, factor: [I::F32; N], x: [I::F32; N]) -> [I::F32; N] {
    let ops = isa.f32();
    let power = exp2(isa, each!(ops, i => ops.mul(x[i], ops.splat(-LOG2_E))));
    each!(ops, i => ops.div(factor[i], ops.add(power[i], ops.one())))
}

#[inline(always)]
fn exp2<I: Isa, const N: usize>(isa: I, x: [I::F32; N]) -> [I::F32; N] {
    let ops = isa.f32();
    exp2_in_range(isa, each!(ops, i => clamped(isa, x[i], (-127.0, 128.0))))
}

/// `x` must be NaN, or round to between -127, which gives zero, and 128, which gives infinity.
#[inline(always)]
fn exp2_in_range<I: Isa, const N: usize>(isa: I, x: [I::F32; N]) -> [I::F32; N] {
    let ops = isa.f32();
    // Adding this rounds to a whole number, and leaves that number's biased exponent in the lowest bits.
    let rounder = ops.splat(12_582_912.0 + 127.0);
    let rounded = each!(ops, i => ops.add(x[i], rounder));
    let fraction = polynomial(isa, each!(ops, i => ops.sub(x[i], ops.sub(rounded[i], rounder))), EXP2);
    each!(ops, i => ops.mul(fraction[i], isa.i32().shift_left::<23>(rounded[i].reinterpret_cast()).reinterpret_cast()))
}

#[inline(always)]
fn polynomial<I: Isa, const N: usize, const TERMS: usize>(
    isa: I,
    x: [I::F32; N],
    coefficients: [f32; TERMS],
) -> [I::F32; N] {
    let ops = isa.f32();
    let mut sums = [ops.splat(coefficients[0]); N];
    for &coefficient in &coefficients[1..] {
        sums = each!(ops, i => ops.mul_add(sums[i], x[i], ops.splat(coefficient)));
    }
    sums
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::ops::unary_f64;
    use crate::graph::Unary;

    #[test]
    fn activations_are_within_a_few_roundings_of_f64_and_agree_on_nan_and_infinity() {
        let mut inputs = Vec::from_iter((-20_000..=20_000).map(|step| step as f32 / 997.0));
        for large in [87.0, 89.0, 200.0, 1e10, f32::MAX, f32::INFINITY, f32::NAN] {
            inputs.extend([large, -large]);
        }
        for (activation, function) in [
            (Activation::Sigmoid, Unary::Sigmoid),
            (Activation::Silu, Unary::Silu),
            (Activation::Gelu, Unary::Gelu),
            (Activation::GeluTanh, Unary::GeluTanh),
        ] {
            let mut outputs = inputs.clone();
            activation.apply(&mut outputs);
            for (&x, &y) in inputs.iter().zip(&outputs) {
                let actual = f64::from(y);
                let expected = unary_f64::unary(function, x.into());
                let is_close = (actual - expected).abs() <= 3e-7 * expected.abs().max(1.0);
                let is_same = actual == expected || actual.is_nan() && expected.is_nan();
                assert!(if expected.is_finite() { is_close } else { is_same }, "{function:?}({x}) is {y}");
            }
        }
    }
}
