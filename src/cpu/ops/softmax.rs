//! Softmax and log-softmax of one row, which attention also uses.
//!
//! rten-vecmath has a softmax too, but its search for the maximum is not inlined into the vectorised function, and then
//! makes a call for each instruction.

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, Simd, SimdOp, SimdUnaryOp};
use rten_vecmath::Exp;

use super::axis_rows::AxisRows;
use super::call::OpCall;
use crate::cpu::value::CpuValue;
use crate::error::Result;

pub fn softmax(call: &OpCall, axis: usize, log: bool) -> Result<CpuValue> {
    AxisRows::new(call.cx, call.input(0)?, &[axis])?.rewrite(call.cx, &|row| Softmax { row, log }.dispatch())
}

/// An in-place softmax. A row that holds NaN, or only -∞, becomes NaN.
pub struct Softmax<'a> {
    pub row: &'a mut [f32],
    pub log: bool,
}

impl SimdOp for Softmax<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let Self { row, log } = self;
        let ops = isa.f32();
        let (whole, rest) = row.split_at_mut(row.len() / ops.len() * ops.len());
        let mut highest = ops.splat(f32::NEG_INFINITY);
        for part in whole.chunks_exact(ops.len()) {
            highest = ops.max(highest, ops.load(part));
        }
        let highest = highest.to_array().into_iter().chain(rest.iter().copied()).fold(f32::NEG_INFINITY, f32::max);

        let mut sums = ops.zero();
        for part in whole.chunks_exact_mut(ops.len()) {
            let powers = Exp::apply(isa, ops.sub(ops.load(part), ops.splat(highest)));
            sums = ops.add(sums, powers);
            if !log {
                ops.store(powers, part);
            }
        }
        let mut sum = ops.sum(sums);
        if !rest.is_empty() {
            let powers = Exp::apply(isa, ops.sub(ops.load_pad(rest).0, ops.splat(highest)));
            for (x, power) in rest.iter_mut().zip(powers.to_array()) {
                sum += power;
                *x = if log { *x } else { power };
            }
        }

        if log {
            let log_sum = sum.ln();
            row.iter_mut().for_each(|x| *x = *x - highest - log_sum);
        } else {
            let reciprocal = sum.recip();
            row.iter_mut().for_each(|x| *x *= reciprocal);
        }
    }
}
