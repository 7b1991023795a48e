//! Qwen3: a causal decoder with RMS norms, rotary positions, gated units and grouped heads of keys.

use super::blocks::{Architecture, Blocks};
use crate::error::Result;
use crate::format::text::pooling::PoolingMode;
use crate::graph::ValueId;

pub const QWEN3: Architecture = Architecture { prefix: "model.", encode, classify };

fn encode(blocks: &Blocks) -> Result<ValueId> {
    let Blocks { b, layers, config, .. } = *blocks;
    config.allow_only("use_bidirectional_attention", false)?;
    let heads = blocks.count("num_attention_heads")?;
    let kv_heads = config.get_or("num_key_value_heads", heads)?;
    let epsilon = config.get_or("rms_norm_eps", 1e-6)?;
    let activation = blocks.activation("hidden_act", "silu")?;
    let rotation = blocks.rotation(config.get_or("head_dim", 128)?, "rope_parameters", "rope_theta", 10_000.0)?;
    let has_window = config.get_or("use_sliding_window", false)?;
    let first_sliding = config.get_or("max_window_layers", 28)?;
    let is_causal = config.get_or("is_causal", true)?;
    if has_window {
        config.allow_only("is_causal", true)?;
    }
    let full = if is_causal { blocks.window(usize::MAX, 0)? } else { blocks.whole_text };
    let window = blocks.window(config.get_or("sliding_window", 4096_usize)?.saturating_sub(1), 0)?;
    let sliding_layers = blocks.sliding_layers(|layer| has_window && layer >= first_sliding)?;

    let mut x = blocks.token_embeddings("embed_tokens")?;
    for (layer, is_sliding) in sliding_layers.into_iter().enumerate() {
        let name = |part: &str| format!("layers.{layer}.{part}");
        let input = layers.rms_norm(x, &name("input_layernorm"), epsilon)?;
        let project = |part, heads| blocks.split_heads(layers.linear(input, &name(part))?, heads);
        let rotated = |x, norm| blocks.rotate(layers.rms_norm(x, &name(norm), epsilon)?, rotation);
        let q = rotated(project("self_attn.q_proj", heads)?, "self_attn.q_norm")?;
        let k = rotated(project("self_attn.k_proj", kv_heads)?, "self_attn.k_norm")?;
        let v = project("self_attn.v_proj", kv_heads)?;
        let attended = blocks.attend([q, k, v], if is_sliding { window } else { full }, None)?;
        x = b.add(layers.linear(attended, &name("self_attn.o_proj"))?, x)?;

        let input = layers.rms_norm(x, &name("post_attention_layernorm"), epsilon)?;
        let gate = b.unary(activation, layers.linear(input, &name("mlp.gate_proj"))?)?;
        let hidden = b.mul(gate, layers.linear(input, &name("mlp.up_proj"))?)?;
        x = b.add(layers.linear(hidden, &name("mlp.down_proj"))?, x)?;
    }
    layers.rms_norm(x, "norm", epsilon)
}

/// Scores the last token that is not the padding token.
fn classify(blocks: &Blocks, x: ValueId) -> Result<ValueId> {
    blocks.packing.borrow_mut().unpooled_last_id = blocks.config.get("pad_token_id")?;
    blocks.layers.linear(blocks.spans.pool(x, PoolingMode::LastToken)?, "score")
}
