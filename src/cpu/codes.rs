//! Converts between quantised activations and their codes. A code is the number of steps above the lowest value.

use super::simd::vectorized;
use crate::graph::Quantization;

/// Adding this to a float below 2²² rounds it to a whole number, ties to even, which is then in the sum's lowest bits.
pub const ROUNDER: f32 = (3 << 22) as f32;

/// The code of 0.
pub fn zero_code(quantization: Quantization) -> u8 {
    quantization.min.unsigned_abs() as u8
}

/// The code of a value that is `steps` times the scale.
#[inline(always)]
pub fn code_of_steps(quantization: Quantization, steps: f32) -> u8 {
    ((quantization.clamp(steps) + ROUNDER).to_bits() as i32 - i32::from(quantization.min)) as u8
}

#[inline(always)]
pub fn value_of(quantization: Quantization, code: u8) -> f32 {
    (i32::from(code) + i32::from(quantization.min)) as f32 * quantization.scale
}

pub fn encode(quantization: Quantization, values: &[f32], codes: &mut [u8]) {
    vectorized(
        #[inline(always)]
        move || {
            for (code, &value) in codes.iter_mut().zip(values) {
                *code = code_of_steps(quantization, value / quantization.scale);
            }
        },
    );
}

pub fn decode(quantization: Quantization, codes: &[u8], values: &mut [f32]) {
    vectorized(
        #[inline(always)]
        move || {
            for (value, &code) in values.iter_mut().zip(codes) {
                *value = value_of(quantization, code);
            }
        },
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codes_give_back_what_quantising_in_floats_gives() {
        let mut values = Vec::from_iter((-700..700).map(|quarter| quarter as f32 / 8.0));
        values.extend([f32::NAN, f32::INFINITY, f32::MIN]);
        for (min, max) in [(0, 255), (-255, 0), (-127, 127), (-3, 12)] {
            let quantization = Quantization { scale: 0.5, min, max };
            let mut codes = vec![0; values.len()];
            let mut decoded = vec![0.0; values.len()];
            encode(quantization, &values, &mut codes);
            decode(quantization, &codes, &mut decoded);
            assert_eq!(decoded, Vec::from_iter(values.iter().map(|&value| quantization.apply(value))));
        }
    }
}
