//! The fused operators that ONNX Runtime's optimisers write into files. They are taken apart for ours to fuse again.

use super::Lowering::{Many, One};
use super::attention::{append, hide_unless, lead, score_scale, sum_masks};
use super::elementwise::swish;
use super::linear::gemm;
use super::quantize::real_product;
use super::recurrent::activation;
use super::window::conv;
use super::{Table, all};
use crate::error::{Result, bail, ensure};
use crate::format::builder::END;
use crate::format::onnx::node::Node;
use crate::graph::{Op, Reduction, Unary, ValueId};
use crate::tensor::DType;

pub const OPERATORS: Table = &[
    ("Attention", Many(attention)),
    ("BiasGelu", One(|n| n.unary(Unary::Gelu, n.add(n.input(0)?, n.input(1)?)?))),
    ("EmbedLayerNormalization", Many(embed_layer_norm)),
    ("FastGelu", One(|n| n.unary(Unary::GeluTanh, n.plus(n.input(0)?, n.optional(1)?)?))),
    ("FusedConv", One(fused_conv)),
    ("FusedGemm", One(|n| activate(n, gemm(n)?, [n.float("activation_alpha")?, n.float("activation_beta")?]))),
    ("FusedMatMul", One(fused_matmul)),
    ("Gelu", One(|n| n.unary(Unary::Gelu, n.input(0)?))),
    ("MultiHeadAttention", Many(multi_head_attention)),
    ("QAttention", Many(|n| self_attention(n, real_product(n, [0, 3, 6], [1, 4, 7])?, [5, 8], None))),
    ("QuickGelu", One(|n| swish(n, 1.702))),
    ("SkipLayerNormalization", Many(|n| skip_layer_norm(n, n.optional(3)?, n.optional(4)?, true))),
    ("SkipSimplifiedLayerNormalization", Many(|n| skip_layer_norm(n, None, n.optional(3)?, false))),
];

fn activate(n: &Node, x: ValueId, [alpha, beta]: [Option<f32>; 2]) -> Result<ValueId> {
    let Some(name) = n.string("activation")?.filter(|name| !name.is_empty()) else { return Ok(x) };
    n.unary(activation(&name, &mut alpha.into_iter(), &mut beta.into_iter())?, x)
}

fn fused_conv(n: &Node) -> Result<ValueId> {
    let sum = n.plus(conv(n, n.input(0)?, n.input(1)?, n.optional(2)?)?, n.optional(3)?)?;
    let parameters = n.floats("activation_params")?.unwrap_or_default();
    activate(n, sum, [0, 1].map(|index| parameters.get(index).copied()))
}

fn fused_matmul(n: &Node) -> Result<ValueId> {
    let operand = |index, rows_first, transposed| {
        let x = if n.flag(rows_first, false)? { n.move_axis(n.input(index)?, 0, -2)? } else { n.input(index)? };
        if n.flag(transposed, false)? && n.rank(x)? > 1 { n.move_axis(x, -1, -2) } else { Ok(x) }
    };
    let product = n.matmul(operand(0, "transBatchA", "transA")?, operand(1, "transBatchB", "transB")?)?;
    n.scaled(product, n.float_or("alpha", 1.0)?)
}

fn normalize(n: &Node, x: ValueId, scale: ValueId, bias: Option<ValueId>, center: bool) -> Result<ValueId> {
    let op = Op::Normalize { axes: vec![-1], epsilon: n.float_or("epsilon", 1e-12)?, center };
    Ok(n.node(op, &[Some(x), Some(scale), bias])?[0])
}

fn skip_layer_norm(
    n: &Node,
    beta: Option<ValueId>,
    bias: Option<ValueId>,
    center: bool,
) -> Result<Vec<Option<ValueId>>> {
    let [x, skip, gamma] = n.inputs()?;
    let sum = n.add(n.plus(x, bias)?, skip)?;
    Ok(vec![Some(normalize(n, sum, gamma, beta, center)?), None, None, Some(sum)])
}

fn embed_layer_norm(n: &Node) -> Result<Vec<Option<ValueId>>> {
    // It says whether the second output is used.
    n.accept(&["mask_index_type"]);
    let tokens = n.input(0)?;
    let positions = n.optional(8)?.map_or_else(|| n.iota(n.dim(tokens, 1)?), Ok)?;
    let mut sum = n.add(n.gather(n.input(2)?, 0, tokens)?, n.gather(n.input(3)?, 0, positions)?)?;
    if let Some(segments) = n.optional(1)? {
        sum = n.add(sum, n.gather(n.input(4)?, 0, segments)?)?;
    }
    let lengths = match n.optional(7)? {
        Some(mask) => n.reduce(Reduction::Sum, mask, [1], false)?,
        None => n.expand(n.cast(n.value(0), DType::I32)?, n.dim(tokens, 0)?)?,
    };
    all([normalize(n, sum, n.input(5)?, n.optional(6)?, true)?, lengths, sum])
}

fn attention(n: &Node) -> Result<Vec<Option<ValueId>>> {
    self_attention(n, n.matmul(n.input(0)?, n.input(1)?)?, [3, 4], n.optional(5)?)
}

/// `projected` holds queries, keys and values side by side. `mask` and `past` are indices of inputs.
fn self_attention(
    n: &Node,
    projected: ValueId,
    [mask, past]: [usize; 2],
    bias: Option<ValueId>,
) -> Result<Vec<Option<ValueId>>> {
    n.forbid("do_rotary")?;
    n.forbid("past_present_share_buffer")?;
    n.forbid("rotary_embedding_dim")?;
    let projected = n.plus(projected, n.optional(2)?)?;
    let heads = n.positive("num_heads", None)?;
    let [keys, values] = match n.sizes("qkv_hidden_sizes")?.as_deref() {
        None | Some([]) => [1, 2].map(|thirds| n.fixed_size(projected, -1).map(|size| size / 3 * thirds)),
        Some(&[query, key, _]) => [Ok(query), Ok(query + key)],
        Some(_) => bail!(InvalidModel, "qkv_hidden_sizes must have three entries"),
    };
    let keys = keys? as i64;
    let values = values? as i64;
    let part = |start, end| n.split_heads(n.slice(projected, -1, [start], [end])?, heads);
    let past = |index| n.optional(past)?.map(|both| n.gather(both, 0, index)).transpose();
    let key = append(n, past(0)?, part(keys, values)?)?;
    let value = append(n, past(1)?, part(values, END)?)?;
    let y = attend(n, [part(0, keys)?, key, value], n.optional(mask)?, bias)?;
    Ok(vec![Some(y), n.wants(1).then(|| n.stack(0, &[key, value])).transpose()?])
}

fn multi_head_attention(n: &Node) -> Result<Vec<Option<ValueId>>> {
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
        n.split_heads(n.plus(x, bias.transpose()?)?, heads)
    };
    let key = append(n, n.optional(6)?, part(1)?)?;
    let value = append(n, n.optional(7)?, part(2)?)?;
    all([attend(n, [part(0)?, key, value], n.optional(4)?, n.optional(5)?)?, key, value])
}

fn attend(
    n: &Node,
    [query, key, value]: [ValueId; 3],
    mask: Option<ValueId>,
    bias: Option<ValueId>,
) -> Result<ValueId> {
    let mut masks = Vec::from_iter(bias);
    let penalty = n.float_or("mask_filter_value", -10000.0)?;
    if let Some(mask) = mask {
        masks.push(n.select(visible_keys(n, n.cast(mask, DType::I64)?, key)?, 0.0, penalty)?);
    }
    if n.flag("unidirectional", false)? {
        let first = n.sub(n.dim(key, 2)?, n.dim(query, 2)?)?;
        masks.push(hide_unless(n, n.less_or_equal(lead(n, query, key, Some(first))?, 0)?)?);
    }
    let op = Op::Attention { scale: score_scale(n, query)?, zero_masked_rows: false };
    n.merge_heads(n.node(op, &[Some(query), Some(key), Some(value), sum_masks(n, masks)?])?[0])
}

/// A mask holds a flag for each key, or for each query and key. As a vector it holds where each row's keys end, and
/// then perhaps where they start.
fn visible_keys(n: &Node, mask: ValueId, key: ValueId) -> Result<ValueId> {
    match n.rank(mask)? {
        1 => {
            let rows = n.dim(key, 0)?;
            let positions = n.iota(n.dim(key, 2)?)?;
            if n.dims(mask).zip(n.dims(key)).is_some_and(|(mask, key)| mask.first() == key.first()) {
                return n.less(positions, n.unsqueeze(mask, [1, 2, 3])?);
            }
            let missing = n.max(n.sub(n.mul(rows, 2)?, n.dim(mask, 0)?)?, 0)?;
            let both = n.pad_axis(mask, 0, [n.value([0]), missing], 0.0)?;
            let both = n.reshape_to(both, &[n.value([2]), rows, n.value([1, 1, 1])])?;
            n.and(n.less(positions, n.gather(both, 0, 0)?)?, n.less_or_equal(n.gather(both, 0, 1)?, positions)?)
        }
        2 => n.less(0, n.unsqueeze(mask, [1, 2])?),
        3 => n.less(0, n.unsqueeze(mask, [1])?),
        rank => bail!(Unsupported, "a mask of rank {rank} is not supported"),
    }
}
