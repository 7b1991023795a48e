//! ModernBERT: pre-norm layers with rotary positions and gated units, most of which attend within a window.

use std::num::NonZeroUsize;

use super::blocks::{Architecture, Blocks};
use crate::error::Result;
use crate::format::text::pooling::PoolingMode;
use crate::graph::ValueId;

pub const MODERNBERT: Architecture = Architecture { prefix: "model.", encode, classify };

fn encode(blocks: &Blocks) -> Result<ValueId> {
    let Blocks { b, layers, config, .. } = *blocks;
    let heads = blocks.count("num_attention_heads")?;
    let head_size = blocks.count("hidden_size")? / heads;
    let activation = blocks.activation("hidden_activation", "gelu")?;
    let period = config.get::<NonZeroUsize>("global_attn_every_n_layers")?.map_or(3, NonZeroUsize::get);
    let reach = config.get_or("local_attention", 128_usize)? / 2;
    let global_rotation =
        blocks.rotation(head_size, "rope_parameters/full_attention", "global_rope_theta", 160_000.0)?;
    let local_rotation =
        blocks.rotation(head_size, "rope_parameters/sliding_attention", "local_rope_theta", 10_000.0)?;
    let window = blocks.window(reach, reach)?;

    let mut x = norm(blocks, blocks.token_embeddings("embeddings.tok_embeddings")?, "embeddings.norm")?;
    for (layer, is_sliding) in blocks.sliding_layers(|layer| layer % period > 0)?.into_iter().enumerate() {
        let name = |part| format!("layers.{layer}.{part}");
        let (ranges, rotation) =
            if is_sliding { (window, local_rotation) } else { (blocks.whole_text, global_rotation) };
        let input = if layer == 0 { x } else { norm(blocks, x, &name("attn_norm"))? };
        let [q, k, v] = blocks.split(layers.linear(input, &name("attn.Wqkv"))?)?;
        let rotated = |x| blocks.rotate(blocks.split_heads(x, heads)?, rotation);
        let attended = blocks.attend([rotated(q)?, rotated(k)?, blocks.split_heads(v, heads)?], ranges, None)?;
        x = b.add(layers.linear(attended, &name("attn.Wo"))?, x)?;

        let [hidden, gate] = blocks.split(layers.linear(norm(blocks, x, &name("mlp_norm"))?, &name("mlp.Wi"))?)?;
        x = b.add(layers.linear(b.mul(b.unary(activation, hidden)?, gate)?, &name("mlp.Wo"))?, x)?;
    }
    norm(blocks, x, "final_norm")
}

fn classify(blocks: &Blocks, x: ValueId) -> Result<ValueId> {
    let pooled = blocks.spans.pool(x, blocks.config.get_or("classifier_pooling", PoolingMode::Cls)?)?;
    let activation = blocks.activation("classifier_activation", "gelu")?;
    let hidden = blocks.b.unary(activation, blocks.layers.linear(pooled, "head.dense")?)?;
    blocks.layers.linear(norm(blocks, hidden, "head.norm")?, "classifier")
}

fn norm(blocks: &Blocks, x: ValueId, name: &str) -> Result<ValueId> {
    blocks.layers.layer_norm(x, name, blocks.config.get_or("norm_eps", 1e-5)?)
}
