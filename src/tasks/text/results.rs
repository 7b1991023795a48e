//! The answers of text calls, and the description of a text model.

use std::ops::Deref;

use crate::device::display_in_lower_case;

/// One result for each input, which this dereferences to.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Answer<T> {
    /// In the order of the inputs, except that a ranking has the best first.
    pub results: Vec<T>,
    /// The tokens that the model has read: with prompts and special tokens, and without what was cut off.
    pub tokens: usize,
    /// The [version](crate::ModelSpec::version) of the model that gave all the results.
    pub version: u64,
}

impl<T> Deref for Answer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.results
    }
}

impl<T> Answer<T> {
    pub(super) fn map<U>(self, convert: impl FnMut(T) -> U) -> Answer<U> {
        Answer { results: self.results.into_iter().map(convert).collect(), tokens: self.tokens, version: self.version }
    }
}

/// A text's embedding.
pub type Vector = Vec<f32>;

/// How well one document answers a query.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Ranked {
    /// The document's position among those that were given.
    pub index: usize,
    /// The sigmoid of `logit`, from 0 to 1.
    pub score: f32,
    /// The model's own output.
    pub logit: f32,
}

/// How well one label fits a text.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Class {
    /// The label's position among the model's outputs.
    pub index: usize,
    /// The label's name in `config.json`.
    pub label: std::sync::Arc<str>,
    /// The softmax over all labels. For a model with one label, or with independent labels, the sigmoid.
    pub score: f32,
    /// The model's own output.
    pub logit: f32,
}

/// One token of a text.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Token {
    /// The id that the model reads.
    pub id: u32,
    /// The token as the vocabulary spells it.
    pub text: String,
    /// Whether it is a marker such as `[CLS]`.
    pub is_special: bool,
}

/// What a model does with text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Task {
    /// Gives a vector for each text.
    Embed,
    /// Gives one score for a pair of texts. Such a model also classifies, with its one label.
    Rerank,
    /// Gives a score for each of several labels.
    Classify,
}

display_in_lower_case!(Task);

/// Describes a model that takes text.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TextInfo {
    /// What the model is for.
    pub task: Task,
    /// The most tokens of a text, with the special ones.
    pub max_length: usize,
    /// A classifier's labels, in the order of its outputs.
    pub labels: Vec<String>,
    /// The names of the repository's prompts.
    pub prompt_names: Vec<String>,
    /// `OWNER/REPO`, if the model was loaded from the hub's cache.
    pub hub_id: Option<String>,
    /// Whether texts are packed into a batch with no padding.
    pub is_packed: bool,
}
