//! Attention, rotary embeddings (RoPE) and causal convolution. Queries, keys and values are `[N,heads,L,D]`.

use super::lowering::Lowering::{Many, One};
use super::lowering::{OperatorTable, all_outputs};
use crate::error::{Result, ensure};
use crate::format::builder::END;
use crate::format::onnx::node::OnnxNode;
use crate::graph::{Op, Padding, Reduction, Unary, ValueId, Window};
use crate::tensor::DType;

pub const OPERATORS: OperatorTable =
    &[("Attention", Many(attention)), ("CausalConvWithState", Many(causal_conv)), ("RotaryEmbedding", One(rotary))];

/// The node's `scale`, by default `1 / sqrt(head size)`.
pub fn score_scale(n: &OnnxNode, query: ValueId) -> Result<f32> {
    match n.float("scale")? {
        Some(scale) if scale != 0.0 => Ok(scale),
        _ => Ok((n.required_size(query, -1)? as f32).sqrt().recip()),
    }
}

/// Appends `new` keys or values to the KV cache `past`, if there is one.
pub fn append_to_past(n: &OnnxNode, past: Option<ValueId>, new: ValueId) -> Result<ValueId> {
    past.map_or(Ok(new), |past| n.concat(2, &[past, new]))
}

/// Each key's position minus each query's position, as `[queries, keys]`. The first query is at position `first`.
pub fn relative_positions(n: &OnnxNode, query: ValueId, key: ValueId, first: Option<ValueId>) -> Result<ValueId> {
    let keys = n.iota(n.dim(key, 2)?)?;
    let queries = n.unsqueeze(n.iota(n.dim(query, 2)?)?, [1])?;
    n.sub(keys, n.add_optional(queries, first)?)
}

/// The sum of the masks, if there are any.
pub fn sum_masks(n: &OnnxNode, masks: Vec<ValueId>) -> Result<Option<ValueId>> {
    masks.into_iter().try_fold(None, |sum, mask| n.add_optional(mask, sum).map(Some))
}

/// Turns a boolean mask into an additive one: 0 where `visible`, and minus infinity elsewhere.
pub fn hide_unless(n: &OnnxNode, visible: ValueId) -> Result<ValueId> {
    n.select(visible, 0.0, f32::NEG_INFINITY)
}

/// Squeezes `scores` into the range from `-cap` to `cap`. A cap of 0 leaves them as they are.
pub fn soft_cap(n: &OnnxNode, scores: ValueId, cap: f32) -> Result<ValueId> {
    if cap > 0.0 { n.mul(n.unary(Unary::Tanh, n.div(scores, cap)?)?, cap) } else { Ok(scores) }
}

fn attention(n: &OnnxNode) -> Result<Vec<Option<ValueId>>> {
    // Softmax is always computed in f32.
    n.ignore_attributes(&["softmax_precision"]);
    let has_merged_heads = n.rank(n.input(0)?)? == 3;
    let heads = |index, name| {
        let x = n.input(index)?;
        if has_merged_heads {
            return n.split_heads(x, n.positive(name, None)?);
        }
        ensure!(n.rank(x)? == 4, InvalidModel, "input {index} must have rank 3 or 4");
        let agrees = n.int(name)?.zip(n.known_size(x, 1)).is_none_or(|(stated, actual)| stated == actual as i64);
        ensure!(agrees, InvalidModel, "{name} is not the number of heads of input {index}");
        Ok(x)
    };
    let query = heads(0, "q_num_heads")?;
    let present_key = append_to_past(n, n.optional(4)?, heads(1, "kv_num_heads")?)?;
    let present_value = append_to_past(n, n.optional(5)?, heads(2, "kv_num_heads")?)?;
    let key = repeat_kv_heads(n, present_key, query)?;
    let value = repeat_kv_heads(n, present_value, query)?;
    let scale = score_scale(n, query)?;
    let mask = mask(n, query, key)?;
    let cap = n.float_or("softcap", 0.0)?;
    let stage = n.int_or("qk_matmul_output_mode", 0)?;
    ensure!((0..4).contains(&stage), InvalidModel, "qk_matmul_output_mode cannot be {stage}");

    let mut qk_output = None;
    let y = if cap > 0.0 || n.has_output(3) {
        let scores = n.scaled(n.matmul(query, n.move_axis(key, 3, 2)?)?, scale)?;
        let capped = soft_cap(n, scores, cap)?;
        let masked = n.add_optional(capped, mask)?;
        let is_fully_masked = n.equal(n.reduce(Reduction::Max, masked, [-1], true)?, f32::NEG_INFINITY)?;
        let weights = n.select(is_fully_masked, 0.0, n.softmax(masked, -1)?)?;
        qk_output = Some([scores, capped, masked, weights][stage as usize]);
        n.matmul(weights, value)?
    } else {
        let op = Op::Attention { scale, zero_masked_rows: true };
        n.apply_optional(op, &[Some(query), Some(key), Some(value), mask])?
    };
    let y = if has_merged_heads { n.merge_heads(y)? } else { y };
    Ok(vec![Some(y), Some(present_key), Some(present_value), qk_output])
}

/// Grouped-query attention (GQA): repeats each key or value head of `x` for the query heads that share it.
fn repeat_kv_heads(n: &OnnxNode, x: ValueId, query: ValueId) -> Result<ValueId> {
    if n.known_size(x, 1).is_some_and(|heads| heads == 1 || n.known_size(query, 1) == Some(heads)) {
        return Ok(x);
    }
    let query_heads = n.dim(query, 1)?;
    let group_size = n.div(query_heads, n.dim(x, 1)?)?;
    let repeated = n.expand(n.unsqueeze(x, [2])?, n.concat(0, &[group_size, n.literal([1, 1])])?)?;
    n.reshape_to(repeated, &[n.dim(x, 0)?, query_heads, n.dim(x, 2)?, n.dim(x, 3)?])
}

/// The additive mask: the sum of the mask input, the padding mask, and the causal or sliding-window mask.
fn mask(n: &OnnxNode, query: ValueId, key: ValueId) -> Result<Option<ValueId>> {
    let mut masks = Vec::new();
    let keys = n.dim(key, 2)?;
    if let Some(given) = n.optional(3)? {
        let given = if n.dtype(given) == DType::Bool { hide_unless(n, given)? } else { n.as_float(given)? };
        let missing = n.sub(keys, n.dim(given, -1)?)?;
        let is_whole = n.opset < 24 || n.known_int(missing) == Some(0);
        let padded =
            if is_whole { given } else { n.pad_axis(given, -1, [n.literal([0]), missing], f32::NEG_INFINITY)? };
        masks.push(padded);
    }
    let mut first = n.optional(4)?.map(|past| n.dim(past, 2)).transpose()?;
    if let Some(lengths) = n.optional(6)? {
        let lengths = n.reshape(lengths, [-1, 1, 1, 1])?;
        masks.push(hide_unless(n, n.less(n.iota(keys)?, lengths)?)?);
        first = first.or(Some(n.sub(lengths, n.dim(query, 2)?)?));
    }
    let behind = n.int_or("left_window_size", -1)?;
    let ahead = n.int_or("right_window_size", -1)?;
    let ahead = if n.flag("is_causal", false)? { 0 } else { ahead };
    if ahead >= 0 {
        let offsets = relative_positions(n, query, key, first)?;
        masks.push(hide_unless(n, n.less_or_equal(offsets, ahead)?)?);
    }
    if behind >= 0 {
        let offsets = relative_positions(n, query, key, first)?;
        masks.push(hide_unless(n, n.less_or_equal(-behind, offsets)?)?);
    }
    sum_masks(n, masks)
}

fn rotary(n: &OnnxNode) -> Result<ValueId> {
    let given = n.input(0)?;
    let has_merged_heads = n.rank(given)? == 3;
    // An input of rank 4 has the number of heads in its shape.
    n.ignore_attributes(&["num_heads"]);
    let x = if has_merged_heads { n.reshape(given, [0, 0, n.positive("num_heads", None)?, -1])? } else { given };
    let table = |index| {
        let rows = match n.optional(3)? {
            Some(positions) => n.gather(n.input(index)?, 0, positions)?,
            None => n.input(index)?,
        };
        n.unsqueeze(rows, [if has_merged_heads { 2 } else { 1 }])
    };
    let cos = table(1)?;
    let sin = table(2)?;
    let rotary_dim = match n.int_or("rotary_embedding_dim", 0)? {
        0 => n.dim(x, 3)?,
        count => n.literal([count]),
    };
    let y = rotate(n, x, [cos, sin], rotary_dim, n.flag("interleaved", false)?)?;
    if has_merged_heads { n.reshape(y, [0, 0, -1]) } else { Ok(y) }
}

/// Rotates the first `rotary_dim` elements of each head of `x`, which has rank 4. The two elements of a pair are
/// neighbours if `interleaved`, and else `rotary_dim / 2` apart.
pub fn rotate(
    n: &OnnxNode,
    x: ValueId,
    [cos, sin]: [ValueId; 2],
    rotary_dim: ValueId,
    interleaved: bool,
) -> Result<ValueId> {
    let pair_shape = if interleaved { [0, 0, 0, -1, 2] } else { [0, 0, 0, 2, -1] };
    let axis = if interleaved { 4 } else { 3 };
    let is_whole = n.known_size(x, 3).is_some_and(|size| n.known_int(rotary_dim) == Some(size as i64));
    let pairs = n.reshape(if is_whole { x } else { n.slice(x, 3, [0], rotary_dim)? }, pair_shape)?;
    let a = n.gather(pairs, axis, 0)?;
    let b = n.gather(pairs, axis, 1)?;
    let rotated_a = n.sub(n.mul(a, cos)?, n.mul(b, sin)?)?;
    let rotated_b = n.add(n.mul(a, sin)?, n.mul(b, cos)?)?;
    let rotated = n.reshape(n.stack(axis, &[rotated_a, rotated_b])?, [0, 0, 0, -1])?;
    if is_whole { Ok(rotated) } else { n.concat(3, &[rotated, n.slice(x, 3, rotary_dim, [END])?]) }
}

/// A causal depthwise convolution over time. The state holds the last steps of the input, for the next call.
fn causal_conv(n: &OnnxNode) -> Result<Vec<Option<ValueId>>> {
    let [x, weight] = n.inputs()?;
    let dilation = n.positive("dilation", Some(1))?;
    let history = match n.optional(3)? {
        Some(past) => n.concat(2, &[past, x])?,
        None => {
            let state_length = n.mul(n.sub(n.dim(weight, 2)?, 1)?, dilation)?;
            n.pad_axis(x, 2, [state_length, n.literal([0])], 0.0)?
        }
    };
    let window =
        Window { strides: vec![1], dilations: vec![dilation as usize], padding: Padding::Explicit(vec![(0, 0)]) };
    let activation =
        n.choice("activation", &[("none", None), ("silu", Some(Unary::Silu)), ("swish", Some(Unary::Silu))])?;
    let op = Op::Conv { window, groups: n.required_size(weight, 0)?, activation };
    let y = n.apply_optional(op, &[Some(history), Some(weight), n.optional(2)?])?;
    let state = n.slice(history, 2, n.dim(x, 2)?, [END])?;
    all_outputs(&[y, state])
}
