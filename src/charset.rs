//! Decodes the bytes of a text file: UTF-8, or UTF-16 if a byte order mark (BOM) says so. The mark is dropped.
//!
//! The library and the command both compile this file, so it imports nothing from either.

use std::borrow::Cow;

/// Decodes `bytes`, with U+FFFD in place of each malformed sequence.
pub fn decode_lossy(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

/// Decodes `bytes`, or returns `None` if they are malformed. A NUL counts as malformed: text that has one is binary
/// data, or UTF-16 without its mark.
#[cfg(any(feature = "hub", feature = "server"))]
pub fn decode(bytes: &[u8]) -> Option<Cow<'_, str>> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    (!is_malformed && !text.contains('\0')).then_some(text)
}
