//! Attention, and the other building blocks of language models. Heads are `[N,heads,L,D]`.

use super::Lowering::{Many, One};
use super::{Table, all};
use crate::error::{Result, ensure};
use crate::format::builder::END;
use crate::format::onnx::node::Node;
use crate::graph::{Op, Padding, Reduction, Unary, ValueId, Window};
use crate::tensor::DType;

pub const OPERATORS: Table =
    &[("Attention", Many(attention)), ("CausalConvWithState", Many(causal_conv)), ("RotaryEmbedding", One(rotary))];

/// The node's `scale`, by default one over the root of a head's size.
pub fn score_scale(n: &Node, query: ValueId) -> Result<f32> {
    match n.float("scale")? {
        Some(scale) if scale != 0.0 => Ok(scale),
        _ => Ok((n.fixed_size(query, -1)? as f32).sqrt().recip()),
    }
}

/// `new` after the keys or values of earlier steps, if there are any.
pub fn append(n: &Node, past: Option<ValueId>, new: ValueId) -> Result<ValueId> {
    past.map_or(Ok(new), |past| n.concat(2, &[past, new]))
}

/// How far each key lies ahead of each query, whose positions start at `first`.
pub fn lead(n: &Node, query: ValueId, key: ValueId, first: Option<ValueId>) -> Result<ValueId> {
    n.sub(n.iota(n.dim(key, 2)?)?, n.plus(n.unsqueeze(n.iota(n.dim(query, 2)?)?, [1])?, first)?)
}

/// The sum of the masks, if there are any.
pub fn sum_masks(n: &Node, masks: impl IntoIterator<Item = ValueId>) -> Result<Option<ValueId>> {
    masks.into_iter().try_fold(None, |sum, mask| n.plus(mask, sum).map(Some))
}

pub fn hide_unless(n: &Node, visible: ValueId) -> Result<ValueId> {
    n.select(visible, 0.0, f32::NEG_INFINITY)
}

fn attention(n: &Node) -> Result<Vec<Option<ValueId>>> {
    // Softmax is always computed in f32.
    n.accept(&["softmax_precision"]);
    let packed = n.rank(n.input(0)?)? == 3;
    let heads = |index, name| {
        let x = n.input(index)?;
        if packed {
            return n.split_heads(x, n.positive(name, None)?);
        }
        ensure!(n.rank(x)? == 4, InvalidModel, "input {index} must have rank 3 or 4");
        let agrees = n.int(name)?.zip(n.size(x, 1)).is_none_or(|(stated, actual)| stated == actual as i64);
        ensure!(agrees, InvalidModel, "{name} is not the number of heads of input {index}");
        Ok(x)
    };
    let query = heads(0, "q_num_heads")?;
    let present_key = append(n, n.optional(4)?, heads(1, "kv_num_heads")?)?;
    let present_value = append(n, n.optional(5)?, heads(2, "kv_num_heads")?)?;
    let key = share_heads(n, present_key, query)?;
    let value = share_heads(n, present_value, query)?;
    let scale = score_scale(n, query)?;
    let mask = mask(n, query, key)?;
    let cap = n.float_or("softcap", 0.0)?;
    let stage = n.int_or("qk_matmul_output_mode", 0)?;
    ensure!((0..4).contains(&stage), InvalidModel, "qk_matmul_output_mode cannot be {stage}");

    let (y, shown) = if cap > 0.0 || n.wants(3) {
        let scores = n.scaled(n.matmul(query, n.move_axis(key, 3, 2)?)?, scale)?;
        let capped = if cap > 0.0 { n.mul(n.unary(Unary::Tanh, n.div(scores, cap)?)?, cap)? } else { scores };
        let masked = n.plus(capped, mask)?;
        let blind = n.equal(n.reduce(Reduction::Max, masked, [-1], true)?, f32::NEG_INFINITY)?;
        let weights = n.select(blind, 0.0, n.apply(Op::Softmax { axis: -1, log: false }, &[masked])?)?;
        (n.matmul(weights, value)?, Some([scores, capped, masked, weights][stage as usize]))
    } else {
        let op = Op::Attention { scale, zero_masked_rows: true };
        (n.node(op, &[Some(query), Some(key), Some(value), mask])?[0], None)
    };
    Ok(vec![Some(if packed { n.merge_heads(y)? } else { y }), Some(present_key), Some(present_value), shown])
}

/// Repeats each head of `x` for the neighbouring heads of `query` that share it.
fn share_heads(n: &Node, x: ValueId, query: ValueId) -> Result<ValueId> {
    if n.size(x, 1).is_some_and(|heads| heads == 1 || n.size(query, 1) == Some(heads)) {
        return Ok(x);
    }
    n.gather(x, 1, n.div(n.iota(n.dim(query, 1)?)?, n.div(n.dim(query, 1)?, n.dim(x, 1)?)?)?)
}

/// All that the node adds to its scores.
fn mask(n: &Node, query: ValueId, key: ValueId) -> Result<Option<ValueId>> {
    let mut masks = Vec::new();
    let keys = n.dim(key, 2)?;
    if let Some(given) = n.optional(3)? {
        let given = if n.dtype(given) == DType::Bool { hide_unless(n, given)? } else { n.float_of(given)? };
        let missing = n.sub(keys, n.dim(given, -1)?)?;
        let whole = n.opset < 24 || n.known_int(missing) == Some(0);
        masks.push(if whole { given } else { n.pad_axis(given, -1, [n.value([0]), missing], f32::NEG_INFINITY)? });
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
        masks.push(hide_unless(n, n.less_or_equal(lead(n, query, key, first)?, ahead)?)?);
    }
    if behind >= 0 {
        masks.push(hide_unless(n, n.less_or_equal(-behind, lead(n, query, key, first)?)?)?);
    }
    sum_masks(n, masks)
}

fn rotary(n: &Node) -> Result<ValueId> {
    let given = n.input(0)?;
    let packed = n.rank(given)? == 3;
    // With four axes the shape tells it.
    n.accept(&["num_heads"]);
    let x = if packed { n.reshape(given, [0, 0, n.positive("num_heads", None)?, -1])? } else { given };
    let table = |index| {
        let rows = n.optional(3)?.map_or(n.input(index), |positions| n.gather(n.input(index)?, 0, positions))?;
        n.unsqueeze(rows, [if packed { 2 } else { 1 }])
    };
    let cos = table(1)?;
    let sin = table(2)?;
    let turned = match n.int_or("rotary_embedding_dim", 0)? {
        0 => n.dim(x, 3)?,
        count => n.value([count]),
    };
    // The two numbers of a pair are neighbours, or else half the turned part apart.
    let (pairs, axis) = if n.flag("interleaved", false)? { ([0, 0, 0, -1, 2], 4) } else { ([0, 0, 0, 2, -1], 3) };
    let pairs = n.reshape(n.slice(x, 3, [0], turned)?, pairs)?;
    let a = n.gather(pairs, axis, 0)?;
    let b = n.gather(pairs, axis, 1)?;
    let parts = [n.sub(n.mul(a, cos)?, n.mul(b, sin)?)?, n.add(n.mul(a, sin)?, n.mul(b, cos)?)?];
    let y = n.concat(3, &[n.reshape(n.stack(axis, &parts)?, [0, 0, 0, -1])?, n.slice(x, 3, turned, [END])?])?;
    if packed { n.reshape(y, [0, 0, -1]) } else { Ok(y) }
}

/// A depthwise convolution over time, whose state is the end of what it has seen.
fn causal_conv(n: &Node) -> Result<Vec<Option<ValueId>>> {
    let [x, weight] = n.inputs()?;
    let dilation = n.positive("dilation", Some(1))?;
    let seen = match n.optional(3)? {
        Some(past) => n.concat(2, &[past, x])?,
        None => n.pad_axis(x, 2, [n.mul(n.sub(n.dim(weight, 2)?, 1)?, dilation)?, n.value([0])], 0.0)?,
    };
    let window =
        Window { strides: vec![1], dilations: vec![dilation as usize], padding: Padding::Explicit(vec![(0, 0)]) };
    let activation =
        n.choice("activation", &[("none", None), ("silu", Some(Unary::Silu)), ("swish", Some(Unary::Silu))])?;
    let op = Op::Conv { window, groups: n.fixed_size(weight, 0)?, activation };
    all([n.node(op, &[Some(seen), Some(weight), n.optional(2)?])?[0], n.slice(seen, 2, n.dim(x, 2)?, [END])?])
}
