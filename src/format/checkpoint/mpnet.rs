//! MPNet: RoBERTa without token types, and with a learnt bias for the distance from a query to a key.

use super::blocks::{Architecture, Blocks};
use super::post_norm::{PostNormEncoder, classify};
use crate::error::Result;
use crate::graph::{Unary, ValueId};

pub const MPNET: Architecture = Architecture {
    prefix: "mpnet.",
    encode,
    classify: |blocks, x| classify(blocks, x, ["classifier.dense", "classifier.out_proj"], Unary::Tanh),
};

/// All longer distances are in the same bucket as this one.
const RADIUS: i64 = 91;

fn encode(blocks: &Blocks) -> Result<ValueId> {
    let b = blocks.b;
    let buckets: Vec<_> = (-RADIUS..=RADIUS).map(bucket).collect();
    let bias = b.gather(blocks.layers.matrix("encoder.relative_attention_bias")?, 0, buckets)?;
    let encoder = PostNormEncoder {
        attention: [
            "attention.attn.q",
            "attention.attn.k",
            "attention.attn.v",
            "attention.attn.o",
            "attention.LayerNorm",
        ],
        bias: Some(b.transpose(bias, [1, 0])?),
        ..PostNormEncoder::like_bert(blocks)?
    };
    let words = blocks.token_embeddings("embeddings.word_embeddings")?;
    let positions = blocks.position_embeddings("embeddings.position_embeddings", Some(1))?;
    encoder.encode(blocks, b.add(words, positions)?)
}

/// Each direction has 16 buckets: one for each distance below 8, and then two for each doubling.
fn bucket(distance: i64) -> i64 {
    let size = distance.abs();
    let bucket = if size < 8 { size } else { 2 + i64::from((size * size).ilog2()) };
    bucket + if distance > 0 { 16 } else { 0 }
}
