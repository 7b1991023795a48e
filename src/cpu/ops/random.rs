//! Uniform random floats strictly between 0 and 1, the same as `random.comp` gives for the same key.

use super::call::OpCall;
use crate::cpu::value::CpuValue;
use crate::error::Result;
use crate::graph::fresh_seed;
use crate::tensor::Layout;

pub fn uniform(call: &OpCall, seed: Option<u64>) -> Result<CpuValue> {
    let key = seed.unwrap_or_else(fresh_seed);
    call.cx.build(Layout::dense(call.shape), 4, 8, &|first, out: &mut [f32]| {
        for (counter, out) in (first as u64..).zip(out.chunks_mut(4)) {
            let words = philox([counter as u32, (counter >> 32) as u32, 0, 0], [key as u32, (key >> 32) as u32]);
            out.iter_mut().zip(words).for_each(|(out, word)| *out = ((word >> 9) as f32 + 0.5) / (1 << 23) as f32);
        }
        Ok(())
    })
}

/// Computes Philox-4x32-10, the generator of Salmon, Moraes, Dror and Shaw.
fn philox(mut counter: [u32; 4], mut key: [u32; 2]) -> [u32; 4] {
    for _ in 0..10 {
        let first = u64::from(counter[0]) * 0xd251_1f53;
        let second = u64::from(counter[2]) * 0xcd9e_8d57;
        counter = [
            (second >> 32) as u32 ^ counter[1] ^ key[0],
            second as u32,
            (first >> 32) as u32 ^ counter[3] ^ key[1],
            first as u32,
        ];
        key = [key[0].wrapping_add(0x9e37_79b9), key[1].wrapping_add(0xbb67_ae85)];
    }
    counter
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_generator_gives_its_authors_known_answers() {
        assert_eq!(philox([0; 4], [0; 2]), [0x6627_e8d5, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8]);
        assert_eq!(philox([u32::MAX; 4], [u32::MAX; 2]), [0x408f_276d, 0x41c8_3b0e, 0xa20b_c7c6, 0x6d54_51fd]);
    }
}
