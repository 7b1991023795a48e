//! An input is a checkpoint's `config.json` and its `model.safetensors`.
#![no_main]

use fastrand::Rng;
use serde_json::Value;
use vkserve::testing::format::checkpoint::read_path;
use vkserve_fuzz::{integer, pick, two_files};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let folder = tempfile::tempdir().unwrap();
    let (config, weights) = two_files(input);
    std::fs::write(folder.path().join("config.json"), config).unwrap();
    std::fs::write(folder.path().join("model.safetensors"), weights).unwrap();
    let _ = vkserve_fuzz::load(|evaluate| read_path(folder.path(), evaluate));
});

/// Changes a number of the settings, or gives a tensor another shape of the same size, which keeps the file well formed.
fn change(input: &[u8], seed: u32) -> Option<Vec<u8>> {
    let rng = &mut Rng::with_seed(seed.into());
    let (config, weights) = two_files(input);
    let divider = &input[config.len()..input.len() - weights.len()];
    let (length, rest) = weights.split_first_chunk()?;
    let (header, data) = rest.split_at_checked(u64::from_le_bytes(*length).try_into().ok()?)?;
    let mut config: Value = serde_json::from_slice(config).ok()?;
    let mut header: Value = serde_json::from_slice(header).ok()?;
    if rng.bool() {
        let mut numbers: Vec<_> = config.as_object_mut()?.values_mut().filter(|value| value.is_number()).collect();
        **pick(rng, &mut numbers)? = integer(rng).into();
    } else {
        let mut shapes: Vec<_> = header.as_object_mut()?.values_mut().filter_map(|it| it.get_mut("shape")).collect();
        let shape = pick(rng, &mut shapes)?;
        let count = shape.as_array()?.iter().try_fold(1_u64, |count, size| count.checked_mul(size.as_u64()?))?;
        let rows = rng.u64(1..64);
        let choices = [vec![count], vec![count / rows, rows], vec![rows, count / rows], vec![1, count, 1]];
        **shape = rng.choice(choices)?.into();
    }
    let header = header.to_string();
    Some(
        [config.to_string().as_bytes(), divider, &(header.len() as u64).to_le_bytes(), header.as_bytes(), data]
            .concat(),
    )
}

vkserve_fuzz::mutate_with!(change);
