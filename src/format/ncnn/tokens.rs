//! Splits the text of a `.param` into words, and quotes words for error messages.

/// Returns the first word of `text`, and the rest. `text` must not start with white space.
pub fn split_word(text: &str) -> (&str, &str) {
    text.split_once(char::is_whitespace).map_or((text, ""), |(word, rest)| (word, rest.trim_start()))
}

/// Quotes `text`, truncated to 80 bytes.
pub fn quote(text: &str) -> String {
    let shown = &text[..text.floor_char_boundary(80)];
    format!("{shown:?}{}", if shown.len() < text.len() { "..." } else { "" })
}
