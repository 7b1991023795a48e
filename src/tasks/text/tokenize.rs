//! Turns a call's inputs into tokens, by its options for prompts and for long texts.

use std::sync::Arc;

use super::input::Input;
use crate::collections::CollectSmall;
use crate::error::{Result, ensure, error};
use crate::format::text::{TextModel, Tokens};

/// The methods of [`TextRequest`](super::TextRequest) document these fields.
#[derive(Clone, Debug)]
pub struct TokenOptions {
    pub prompt_name: Option<String>,
    pub truncate: Option<bool>,
    pub special_tokens: bool,
}

/// A model's tokenizer, with the options of one call.
pub struct Tokenization {
    pub model: Arc<TextModel>,
    pub prompt: String,
    /// The first text of every pair, for a call whose inputs are the second ones.
    pub query: Option<Arc<str>>,
    options: TokenOptions,
}

impl Tokenization {
    pub fn new(model: Arc<TextModel>, options: &TokenOptions, query: Option<Arc<str>>) -> Result<Self> {
        let prompt = match &options.prompt_name {
            None => &model.default_prompt,
            Some(name) => model.prompts.get(name).ok_or_else(|| {
                let names: Vec<_> = model.prompts.keys().collect_small();
                error!(InvalidInput, "the model has no prompt named {name:?}; it has {names:?}")
            })?,
        };
        Ok(Self { prompt: prompt.clone(), model, query, options: options.clone() })
    }

    /// The bytes that tokenising `input` works on.
    pub fn bytes(&self, input: &Input) -> usize {
        self.prompt.len() + self.query.as_deref().map_or(0, str::len) + input.bytes()
    }

    /// Gives the tokens however many they are, if the options say not to cut them.
    pub fn tokens(&self, input: &Input) -> Result<Tokens> {
        let tokenizer = &self.model.tokenizer;
        let truncate = self.options.truncate.unwrap_or(self.model.truncates);
        let (first, second) = match (input, self.query.as_deref()) {
            (Input::Text(text), Some(query)) => (query, Some(&**text)),
            (Input::Text(text), None) => (&**text, None),
            (Input::Pair(first, second), _) => (&**first, Some(&**second)),
            (Input::Tokens(ids), _) => {
                return Ok(Tokens {
                    ids: if truncate { tokenizer.truncate(ids) } else { ids.clone() },
                    types: Vec::new(),
                });
            }
        };
        tokenizer.encode([&self.prompt, first].concat(), second, self.options.special_tokens, truncate)
    }

    /// Gives tokens that the model can take.
    pub fn model_tokens(&self, input: &Input) -> Result<Tokens> {
        let tokens = self.tokens(input)?;
        let count = tokens.ids.len();
        let limit = self.model.tokenizer.max_length;
        ensure!(count > 0, InvalidInput, "it has no token");
        ensure!(count <= limit, InvalidInput, "it has {count} tokens, and the model takes at most {limit}");
        Ok(tokens)
    }

    /// The number of each text's first tokens that pooling leaves out. That is the prompt with the special tokens before
    /// it, for a model that does not pool its prompt.
    pub fn unpooled_tokens(&self) -> Result<usize> {
        if self.model.pools_prompt || self.prompt.is_empty() {
            return Ok(0);
        }
        let ids = self.tokens(&Input::Text(String::new()))?.ids;
        Ok(ids.len() - usize::from(ids.last().is_some_and(|&id| self.model.tokenizer.is_special(id))))
    }
}
