//! An input is a `.param` and a `.bin`.
#![no_main]

mod mutate;

use vkserve::testing::format::read_ncnn;
use vkserve::{Error, Result};

/// Zeros are valid weights for any layer.
const SPARE: usize = 1 << 16;

fn load(param: &[u8], bin: &[u8]) -> Result<()> {
    vkserve_fuzz::load(|evaluate| read_ncnn(param, bin.to_vec().into(), evaluate)).map(drop)
}

fn bytes_left_over(error: Error) -> Option<usize> {
    let message = error.to_string();
    message.strip_prefix("the .bin has ")?.split_once(" of its ")?.0.parse().ok()
}

// A changed `.param` seldom fits its weights, so they are made to fit: only then is the optimiser reached.
libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (param, bin) = vkserve_fuzz::two_files(input);
    if load(param, bin).is_err_and(|error| error.to_string().contains("the .bin")) {
        let padded = [bin, &[0; SPARE]].concat();
        if let Some(extra) = load(param, &padded).err().and_then(bytes_left_over) {
            let _ = load(param, &padded[..padded.len() - extra]);
        }
    }
});

vkserve_fuzz::mutate_with!(mutate::file);
