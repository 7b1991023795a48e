//! An input is a `.mnn` file.
#![no_main]

use fastrand::Rng;
use vkserve::testing::format::read_bytes;
use vkserve_fuzz::{integer, pick};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let _ = vkserve_fuzz::load(|evaluate| read_bytes(input.to_vec().into(), evaluate));
});

/// Changes one small number. Small numbers are mostly sizes, axes, indices and codes, and rarely the offsets that keep
/// a file well formed.
fn change(input: &[u8], seed: u32) -> Option<Vec<u8>> {
    let mut changed = input.to_vec();
    let rng = &mut Rng::with_seed(seed.into());
    let is_small =
        |word: &&mut [u8; 4]| matches!(i32::from_le_bytes(**word), number @ -8..640 if number < 8 || number % 4 != 0);
    let mut words: Vec<_> = changed.as_chunks_mut().0.iter_mut().filter(is_small).collect();
    let number = if rng.u8(..8) == 0 { rng.i64(0..160) } else { integer(rng) };
    **pick(rng, &mut words)? = (number.clamp(i32::MIN.into(), i32::MAX.into()) as i32).to_le_bytes();
    Some(changed)
}

vkserve_fuzz::mutate_with!(change);
