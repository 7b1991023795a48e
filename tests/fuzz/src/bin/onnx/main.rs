//! An input is an `.onnx` file.
#![no_main]

mod mutate;

use vkserve::testing::format::read_bytes;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let _ = vkserve_fuzz::load(|evaluate| read_bytes(input.to_vec().into(), evaluate));
});

vkserve_fuzz::mutate_with!(mutate::file);
