//! BERT, and RoBERTa with XLM-R and CamemBERT, which differ from it in their first position and their head.

use super::blocks::{Architecture, Blocks};
use super::post_norm::{PostNormEncoder, classify};
use crate::error::Result;
use crate::graph::{Unary, ValueId};

pub const BERT: Architecture = Architecture {
    prefix: "bert.",
    encode: |blocks| encode(blocks, None),
    classify: |blocks, x| classify(blocks, x, ["pooler.dense", "classifier"], Unary::Tanh),
};

pub const ROBERTA: Architecture = Architecture {
    prefix: "roberta.",
    encode: |blocks| encode(blocks, Some(blocks.config.get_or("pad_token_id", 1)?)),
    classify: |blocks, x| classify(blocks, x, ["classifier.dense", "classifier.out_proj"], Unary::Tanh),
};

fn encode(blocks: &Blocks, padding: Option<u16>) -> Result<ValueId> {
    let words = blocks.token_embeddings("embeddings.word_embeddings")?;
    let types = blocks.type_embeddings("embeddings.token_type_embeddings")?;
    let positions = blocks.position_embeddings("embeddings.position_embeddings", padding)?;
    PostNormEncoder::like_bert(blocks)?.encode(blocks, blocks.b.add(blocks.b.add(words, types)?, positions)?)
}
