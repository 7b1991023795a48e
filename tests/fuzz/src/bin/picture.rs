//! An input is a JPEG, PNG or WebP file.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Err(error) = vkserve::testing::decode_picture(input, 3) {
        assert_eq!(error.kind(), vkserve::ErrorKind::InvalidInput, "{error}");
    }
});
