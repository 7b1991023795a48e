//! The inputs of a graph that takes texts of different lengths packed end to end, with no padding between them.

use crate::collections::CollectSmall;
use crate::signature::{Axis, TensorInfo};
use crate::tensor::DType;

/// How a request's padded rows of tokens become the inputs of a packed graph.
///
/// The graph has five `I32` inputs, in this order:
///
/// - `ids [tokens]`, `types [tokens]` and `positions [tokens]`.
/// - `key_ranges [tokens,2]`: the start and the end of each token's text.
/// - `spans [texts,3]`: each text's start, its first token that is pooled, and the end of those tokens.
///
/// Each output has one row for each text.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TokenPacking {
    /// The most tokens of one text.
    pub max_length: usize,
    pub vocabulary: usize,
    /// The number of token types. With fewer than two, a request gives none.
    pub type_count: usize,
    /// As in RoBERTa, positions start after this number, and a token with this id has it as its position.
    pub padding_position: Option<i32>,
    /// Tokens with this id at the end of a text are not pooled.
    pub unpooled_last_id: Option<i32>,
    /// A request says how many of each text's first tokens are a prompt, which is not pooled.
    pub takes_prompt_length: bool,
}

impl TokenPacking {
    pub const IDS: &str = "input_ids";
    pub const MASK: &str = "attention_mask";
    pub const TYPES: &str = "token_type_ids";
    pub const PROMPT_LENGTH: &str = "prompt_length";

    /// The inputs that a request gives.
    pub fn request_inputs(&self) -> Vec<TensorInfo> {
        let input = |name: &str, axes: &[&str]| {
            let axes = axes.iter().map(|&axis| Axis::Dynamic(Some(axis.into()))).collect_small();
            TensorInfo::new(name, DType::I64, Some(axes))
        };
        let tokens = |name| input(name, &["batch", "length"]);
        let mut inputs = vec![tokens(Self::IDS), tokens(Self::MASK)];
        inputs.extend((self.type_count > 1).then(|| tokens(Self::TYPES)));
        inputs.extend(self.takes_prompt_length.then(|| input(Self::PROMPT_LENGTH, &["batch"])));
        inputs
    }

    /// The shapes of the graph's inputs.
    pub fn graph_shapes(texts: usize, tokens: usize) -> Vec<Vec<usize>> {
        vec![vec![tokens], vec![tokens], vec![tokens], vec![tokens, 2], vec![texts, 3]]
    }
}
