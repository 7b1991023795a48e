//! The encoder of the BERT family, in which a LayerNorm follows each residual connection, and its usual head.

use super::blocks::Blocks;
use crate::error::Result;
use crate::format::text::pooling::PoolingMode;
use crate::graph::{Unary, ValueId};

pub struct PostNormEncoder {
    /// A layer's tensors are named `{stack}.{number}.{part}`.
    pub stack: &'static str,
    /// The query, key, value and output projections, and the norm after them.
    pub attention: [&'static str; 5],
    /// The two linear layers, and the norm after them.
    pub feed_forward: [&'static str; 3],
    pub layer_count: usize,
    pub heads: usize,
    pub activation: Unary,
    pub epsilon: f32,
    /// Is added to the attention scores, by head and distance.
    pub bias: Option<ValueId>,
}

impl PostNormEncoder {
    /// An encoder with BERT's names and settings.
    pub fn like_bert(blocks: &Blocks) -> Result<Self> {
        Ok(Self {
            stack: "encoder.layer",
            attention: [
                "attention.self.query",
                "attention.self.key",
                "attention.self.value",
                "attention.output.dense",
                "attention.output.LayerNorm",
            ],
            feed_forward: ["intermediate.dense", "output.dense", "output.LayerNorm"],
            layer_count: blocks.count("num_hidden_layers")?,
            heads: blocks.count("num_attention_heads")?,
            activation: blocks.activation("hidden_act", "gelu")?,
            epsilon: blocks.config.get_or("layer_norm_eps", 1e-12)?,
            bias: None,
        })
    }

    pub fn encode(&self, blocks: &Blocks, embeddings: ValueId) -> Result<ValueId> {
        let Blocks { b, layers, .. } = *blocks;
        let mut x = layers.layer_norm(embeddings, "embeddings.LayerNorm", self.epsilon)?;
        for layer in 0..self.layer_count {
            let name = |part| format!("{}.{layer}.{part}", self.stack);
            let [query, key, value, output, norm] = self.attention.map(name);
            let project = |name: &str| blocks.split_heads(layers.linear(x, name)?, self.heads);
            let attended =
                blocks.attend([project(&query)?, project(&key)?, project(&value)?], blocks.whole_text, self.bias)?;
            x = layers.layer_norm(b.add(layers.linear(attended, &output)?, x)?, &norm, self.epsilon)?;

            let [up, down, norm] = self.feed_forward.map(name);
            let hidden = b.unary(self.activation, layers.linear(x, &up)?)?;
            x = layers.layer_norm(b.add(layers.linear(hidden, &down)?, x)?, &norm, self.epsilon)?;
        }
        Ok(x)
    }
}

/// Two linear layers on each text's first token, with an activation between them.
pub fn classify(blocks: &Blocks, x: ValueId, [first, second]: [&str; 2], activation: Unary) -> Result<ValueId> {
    let pooled = blocks.spans.pool(x, PoolingMode::Cls)?;
    blocks.layers.linear(blocks.b.unary(activation, blocks.layers.linear(pooled, first)?)?, second)
}
