//! An input is a `.pdmodel` or a `.json`, and a `.pdiparams`.
#![no_main]

mod mutate;

use vkserve::testing::format::read_paddle;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (program, params) = vkserve_fuzz::two_files(input);
    let _ = vkserve_fuzz::load(|evaluate| read_paddle(program.to_vec().into(), params, evaluate));
});

vkserve_fuzz::mutate_with!(mutate::file);
