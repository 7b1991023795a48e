//! One input of a text call.

/// A text, a pair of texts, or token ids. Calls take anything that converts into this, such as `&str` and `String`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Input {
    /// One text.
    Text(String),
    /// Two texts that the model reads together, such as a premise and a hypothesis.
    Pair(String, String),
    /// Ids from the model's own tokenizer, with its special tokens. No prompt is added.
    Tokens(Vec<u32>),
}

impl Input {
    pub(super) fn bytes(&self) -> usize {
        match self {
            Self::Text(text) => text.len(),
            Self::Pair(first, second) => first.len() + second.len(),
            Self::Tokens(ids) => size_of_val(&ids[..]),
        }
    }
}

impl From<String> for Input {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl From<&str> for Input {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl From<&String> for Input {
    fn from(text: &String) -> Self {
        Self::Text(text.clone())
    }
}

impl<A: Into<String>, B: Into<String>> From<(A, B)> for Input {
    fn from((first, second): (A, B)) -> Self {
        Self::Pair(first.into(), second.into())
    }
}

impl From<Vec<u32>> for Input {
    fn from(ids: Vec<u32>) -> Self {
        Self::Tokens(ids)
    }
}
