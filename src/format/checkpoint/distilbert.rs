//! DistilBERT: BERT under other names, without token types.

use super::blocks::{Architecture, Blocks};
use super::post_norm::{PostNormEncoder, classify};
use crate::error::Result;
use crate::graph::{Unary, ValueId};

pub const DISTILBERT: Architecture = Architecture {
    prefix: "distilbert.",
    encode,
    classify: |blocks, x| classify(blocks, x, ["pre_classifier", "classifier"], Unary::Relu),
};

fn encode(blocks: &Blocks) -> Result<ValueId> {
    let encoder = PostNormEncoder {
        stack: "transformer.layer",
        attention: ["attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin", "sa_layer_norm"],
        feed_forward: ["ffn.lin1", "ffn.lin2", "output_layer_norm"],
        layer_count: blocks.count("n_layers")?,
        heads: blocks.count("n_heads")?,
        activation: blocks.activation("activation", "gelu")?,
        epsilon: 1e-12,
        bias: None,
    };
    let words = blocks.token_embeddings("embeddings.word_embeddings")?;
    let positions = blocks.position_embeddings("embeddings.position_embeddings", None)?;
    encoder.encode(blocks, blocks.b.add(words, positions)?)
}
