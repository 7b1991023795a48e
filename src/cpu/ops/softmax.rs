//! Softmax and log-softmax, and the two passes over a row that attention shares with them.

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, Simd, SimdOp};

use super::activation::{INTERLEAVED, exp_from};
use super::axis_rows::AxisRows;
use super::call::OpCall;
use crate::cpu::simd::{load_partial, load_vectors, store_partial, store_vectors};
use crate::cpu::value::CpuValue;
use crate::error::Result;

pub fn softmax(call: &OpCall, axis: usize, log: bool) -> Result<CpuValue> {
    let rows = AxisRows::new(call.cx, call.input(0)?, &[axis])?;
    rows.map_blocks(call.cx, &|rows_in, out| Softmax { rows: rows_in, len: rows.len, log, out }.dispatch())
}

/// A row that holds NaN, or only -∞, becomes NaN.
struct Softmax<'a> {
    rows: &'a [f32],
    len: usize,
    log: bool,
    out: &'a mut [f32],
}

impl SimdOp for Softmax<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        self.out.copy_from_slice(self.rows);
        for (row, out) in self.rows.chunks_exact(self.len).zip(self.out.chunks_exact_mut(self.len)) {
            let highest = maximum(isa, row);
            let sum = exponentiate(isa, out, highest);
            if self.log {
                let log_sum = sum.ln();
                for (out, x) in out.iter_mut().zip(row) {
                    *out = x - highest - log_sum;
                }
            } else {
                scale_row(isa, out, sum.recip());
            }
        }
    }
}

/// If `row` holds NaN, the result is any of its elements, or -∞.
#[inline(always)]
pub fn maximum<I: Isa>(isa: I, row: &[f32]) -> f32 {
    let ops = isa.f32();
    let mut parts = row.chunks_exact(ops.len());
    let mut highest = ops.splat(f32::NEG_INFINITY);
    for part in &mut parts {
        highest = ops.max(highest, ops.load(part));
    }
    if !parts.remainder().is_empty() {
        highest = ops.max(highest, load_partial(isa, parts.remainder(), f32::NEG_INFINITY));
    }
    // The compiler finds the maximum of integers in a few vector instructions, and that of floats lane by lane. This
    // mapping keeps the order of floats, and is its own inverse.
    let ordered = |bits: i32| bits ^ ((bits >> 31) & i32::MAX);
    let mut best = i32::MIN;
    for lane in highest.to_array().as_ref() {
        best = best.max(ordered(lane.to_bits().cast_signed()));
    }
    f32::from_bits(ordered(best).cast_unsigned())
}

/// Replaces each element x by e^(x - highest), and returns their sum.
#[inline(always)]
pub fn exponentiate<I: Isa>(isa: I, row: &mut [f32], highest: f32) -> f32 {
    let ops = isa.f32();
    let mut sums = ops.zero();
    let mut groups = row.chunks_exact_mut(INTERLEAVED * ops.len());
    for group in &mut groups {
        let powers = exp_from(isa, load_vectors::<I, INTERLEAVED>(isa, group), highest);
        store_vectors(isa, powers, group);
        sums = ops.add(sums, ops.add(ops.add(powers[0], powers[1]), ops.add(powers[2], powers[3])));
    }
    let mut parts = groups.into_remainder().chunks_exact_mut(ops.len());
    for part in &mut parts {
        let [powers] = exp_from(isa, [ops.load(part)], highest);
        ops.store(powers, part);
        sums = ops.add(sums, powers);
    }
    let rest = parts.into_remainder();
    if !rest.is_empty() {
        let [powers] = exp_from(isa, [load_partial(isa, rest, f32::NEG_INFINITY)], highest);
        store_partial(isa, powers, rest);
        sums = ops.add(sums, powers);
    }
    ops.sum(sums)
}

#[inline(always)]
pub fn scale_row<I: Isa>(isa: I, row: &mut [f32], factor: f32) {
    let ops = isa.f32();
    let mut parts = row.chunks_exact_mut(ops.len());
    for part in &mut parts {
        ops.store(ops.mul(ops.load(part), ops.splat(factor)), part);
    }
    for x in parts.into_remainder() {
        *x *= factor;
    }
}
