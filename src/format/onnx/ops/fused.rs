//! The fused `com.microsoft` operators that ONNX Runtime's optimisers write. Each is decomposed here, and vkserve's
//! optimiser fuses the parts again.

use super::attention::{append_to_past, hide_unless, relative_positions, score_scale, sum_masks};
use super::conv_pool::conv;
use super::elementwise::swish;
use super::lowering::Lowering::{Many, One};
use super::lowering::{OperatorTable, all_outputs};
use super::matmul::gemm;
use super::qlinear::dequantized_matmul;
use super::recurrent::activation;
use crate::error::{Result, bail, ensure};
use crate::format::builder::END;
use crate::format::onnx::node::OnnxNode;
use crate::graph::{Op, Reduction, Unary, ValueId};
use crate::tensor::DType;

pub const OPERATORS: OperatorTable = &[
    ("Attention", Many(attention)),
    ("BiasGelu", One(|n| n.unary(Unary::Gelu, n.add(n.input(0)?, n.input(1)?)?))),
    ("EmbedLayerNormalization", Many(embed_layer_norm)),
    ("FastGelu", One(|n| n.unary(Unary::GeluTanh, n.add_optional(n.input(0)?, n.optional(1)?)?))),
    ("FusedConv", One(fused_conv)),
    ("FusedGemm", One(|n| activate(n, gemm(n)?, n.float("activation_alpha")?, n.float("activation_beta")?))),
    ("FusedMatMul", One(fused_matmul)),
    ("Gelu", One(|n| n.unary(Unary::Gelu, n.input(0)?))),
    ("MultiHeadAttention", Many(multi_head_attention)),
    ("QAttention", Many(quantized_attention)),
    ("QuickGelu", One(|n| swish(n, 1.702))),
    ("SkipLayerNormalization", Many(|n| skip_layer_norm(n, n.optional(3)?, n.optional(4)?, true))),
    ("SkipSimplifiedLayerNormalization", Many(|n| skip_layer_norm(n, None, n.optional(3)?, false))),
];

fn activate(n: &OnnxNode, x: ValueId, alpha: Option<f32>, beta: Option<f32>) -> Result<ValueId> {
    let Some(name) = n.string("activation")?.filter(|name| !name.is_empty()) else { return Ok(x) };
    n.unary(activation(&name, &mut alpha.into_iter(), &mut beta.into_iter())?, x)
}

fn fused_conv(n: &OnnxNode) -> Result<ValueId> {
    let y = conv(n, n.input(0)?, n.input(1)?, n.optional(2)?)?;
    let sum = n.add_optional(y, n.optional(3)?)?;
    let parameters = n.floats("activation_params")?.unwrap_or_default();
    activate(n, sum, parameters.first().copied(), parameters.get(1).copied())
}

fn fused_matmul(n: &OnnxNode) -> Result<ValueId> {
    let operand = |index, rows_first, transposed| {
        let x = if n.flag(rows_first, false)? { n.move_axis(n.input(index)?, 0, -2)? } else { n.input(index)? };
        n.transpose_matrices(x, n.flag(transposed, false)?)
    };
    let y = n.matmul(operand(0, "transBatchA", "transA")?, operand(1, "transBatchB", "transB")?)?;
    n.scaled(y, n.float_or("alpha", 1.0)?)
}

fn normalize(n: &OnnxNode, x: ValueId, scale: ValueId, bias: Option<ValueId>, center: bool) -> Result<ValueId> {
    let op = Op::Normalize { axes: vec![-1], epsilon: n.float_or("epsilon", 1e-12)?, center };
    n.apply_optional(op, &[Some(x), Some(scale), bias])
}

fn skip_layer_norm(
    n: &OnnxNode,
    beta: Option<ValueId>,
    bias: Option<ValueId>,
    center: bool,
) -> Result<Vec<Option<ValueId>>> {
    let [x, skip, gamma] = n.inputs()?;
    let sum = n.add(n.add_optional(x, bias)?, skip)?;
    Ok(vec![Some(normalize(n, sum, gamma, beta, center)?), None, None, Some(sum)])
}

fn embed_layer_norm(n: &OnnxNode) -> Result<Vec<Option<ValueId>>> {
    // `mask_index_type` only says whether the second output is used.
    n.ignore_attributes(&["mask_index_type"]);
    let tokens = n.input(0)?;
    let positions = n.optional(8)?.map_or_else(|| n.iota(n.dim(tokens, 1)?), Ok)?;
    let word_embeddings = n.gather(n.input(2)?, 0, tokens)?;
    let position_embeddings = n.gather(n.input(3)?, 0, positions)?;
    let mut sum = n.add(word_embeddings, position_embeddings)?;
    if let Some(segments) = n.optional(1)? {
        sum = n.add(sum, n.gather(n.input(4)?, 0, segments)?)?;
    }
    let lengths = match n.optional(7)? {
        Some(mask) => n.reduce(Reduction::Sum, mask, [1], false)?,
        None => n.expand(n.cast(n.literal(0), DType::I32)?, n.dim(tokens, 0)?)?,
    };
    all_outputs(&[normalize(n, sum, n.input(5)?, n.optional(6)?, true)?, lengths, sum])
}

fn attention(n: &OnnxNode) -> Result<Vec<Option<ValueId>>> {
    let projected = n.matmul(n.input(0)?, n.input(1)?)?;
    self_attention(n, projected, n.optional(3)?, n.optional(4)?, n.optional(5)?)
}

fn quantized_attention(n: &OnnxNode) -> Result<Vec<Option<ValueId>>> {
    self_attention(n, dequantized_matmul(n, [0, 3, 6], [1, 4, 7])?, n.optional(5)?, n.optional(8)?, None)
}

/// `projected` holds queries, keys and values side by side. `past` stacks the cached keys and values.
fn self_attention(
    n: &OnnxNode,
    projected: ValueId,
    mask: Option<ValueId>,
    past: Option<ValueId>,
    bias: Option<ValueId>,
) -> Result<Vec<Option<ValueId>>> {
    n.forbid("do_rotary")?;
    n.forbid("past_present_share_buffer")?;
    n.forbid("rotary_embedding_dim")?;
    let projected = n.add_optional(projected, n.optional(2)?)?;
    let heads = n.positive("num_heads", None)?;
    let query_width;
    let key_width;
    match n.sizes("qkv_hidden_sizes")?.as_deref() {
        None | Some([]) => {
            query_width = n.required_size(projected, -1)? / 3;
            key_width = query_width;
        }
        Some(&[query, key, _]) => {
            query_width = query;
            key_width = key;
        }
        Some(_) => bail!(InvalidModel, "qkv_hidden_sizes must have three entries"),
    }
    let key_start = query_width as i64;
    let value_start = (query_width + key_width) as i64;
    let part = |start, end| n.split_heads(n.slice(projected, -1, [start], [end])?, heads);
    let past = |index| past.map(|both| n.gather(both, 0, index)).transpose();
    let key = append_to_past(n, past(0)?, part(key_start, value_start)?)?;
    let value = append_to_past(n, past(1)?, part(value_start, END)?)?;
    let y = attend(n, [part(0, key_start)?, key, value], mask, bias)?;
    Ok(vec![Some(y), n.has_output(1).then(|| n.stack(0, &[key, value])).transpose()?])
}

fn multi_head_attention(n: &OnnxNode) -> Result<Vec<Option<ValueId>>> {
    let separate = n.rank(n.input(0)?)? == 3 && n.optional(2)?.is_some();
    ensure!(separate, Unsupported, "packed queries, keys and values are not supported");
    let heads = n.positive("num_heads", None)?;
    let width = n.dim(n.input(0)?, 2)?;
    let part = |index: usize| {
        let x = n.input(index)?;
        // Keys and values that come split into heads have had their bias added.
        if n.rank(x)? == 4 {
            return Ok(x);
        }
        let start = n.mul(width, index as i64)?;
        let bias = n.optional(3)?.map(|bias| n.slice(bias, 0, start, n.add(start, n.dim(x, 2)?)?));
        n.split_heads(n.add_optional(x, bias.transpose()?)?, heads)
    };
    let key = append_to_past(n, n.optional(6)?, part(1)?)?;
    let value = append_to_past(n, n.optional(7)?, part(2)?)?;
    let y = attend(n, [part(0)?, key, value], n.optional(4)?, n.optional(5)?)?;
    all_outputs(&[y, key, value])
}

fn attend(
    n: &OnnxNode,
    [query, key, value]: [ValueId; 3],
    mask: Option<ValueId>,
    bias: Option<ValueId>,
) -> Result<ValueId> {
    let mut masks = Vec::from_iter(bias);
    let penalty = n.float_or("mask_filter_value", -10000.0)?;
    if let Some(mask) = mask {
        let is_visible = visible_keys(n, n.cast(mask, DType::I64)?, key)?;
        masks.push(n.select(is_visible, 0.0, penalty)?);
    }
    if n.flag("unidirectional", false)? {
        let first = n.sub(n.dim(key, 2)?, n.dim(query, 2)?)?;
        let offsets = relative_positions(n, query, key, Some(first))?;
        masks.push(hide_unless(n, n.less_or_equal(offsets, 0)?)?);
    }
    let op = Op::Attention { scale: score_scale(n, query)?, zero_masked_rows: false };
    let y = n.apply_optional(op, &[Some(query), Some(key), Some(value), sum_masks(n, masks)?])?;
    n.merge_heads(y)
}

/// Converts ONNX Runtime's mask to booleans. At rank 2 the mask has a flag for each key, and at rank 3 for each query
/// and key. At rank 1 it lists where each row's keys end, optionally followed by where they start.
fn visible_keys(n: &OnnxNode, mask: ValueId, key: ValueId) -> Result<ValueId> {
    match n.rank(mask)? {
        1 => {
            let rows = n.dim(key, 0)?;
            let positions = n.iota(n.dim(key, 2)?)?;
            if n.dims(mask).zip(n.dims(key)).is_some_and(|(mask, key)| mask.first() == key.first()) {
                return n.less(positions, n.unsqueeze(mask, [1, 2, 3])?);
            }
            let full_length = n.mul(rows, 2)?;
            let missing = n.max(n.sub(full_length, n.dim(mask, 0)?)?, 0)?;
            let both = n.pad_axis(mask, 0, [n.literal([0]), missing], 0.0)?;
            let both = n.reshape_to(both, &[n.literal([2]), rows, n.literal([1, 1, 1])])?;
            let is_before_end = n.less(positions, n.gather(both, 0, 0)?)?;
            let is_after_start = n.less_or_equal(n.gather(both, 0, 1)?, positions)?;
            n.and(is_before_end, is_after_start)
        }
        2 => n.less(0, n.unsqueeze(mask, [1, 2])?),
        3 => n.less(0, n.unsqueeze(mask, [1])?),
        rank => bail!(Unsupported, "a mask of rank {rank} is not supported"),
    }
}
