//! The `com.microsoft` operators of onnxruntime-genai's decoders: grouped-query attention with its KV cache, and rotary
//! embeddings.

use super::attention::{hide_unless, rotate, score_scale, soft_cap};
use super::lowering::Lowering::{Many, One};
use super::lowering::{OperatorTable, all_outputs};
use crate::error::{Result, ensure};
use crate::format::builder::END;
use crate::format::onnx::node::OnnxNode;
use crate::graph::{Op, ValueId};
use crate::tensor::DType;

pub const OPERATORS: OperatorTable =
    &[("GroupQueryAttention", Many(group_query_attention)), ("RotaryEmbedding", One(rotary_embedding))];

/// Where the new tokens of each row of a batch go in the KV cache. None of this depends on a layer's own cache, so the
/// optimiser computes it once for all layers.
struct CachePositions {
    /// The most tokens that a row has after this step, as `[1]`.
    total: ValueId,
    /// Each row's number of tokens after this step, as `[N,1]`.
    lengths: ValueId,
    /// Each row's number of tokens before this step, as `[N,1]`.
    past_lengths: ValueId,
    /// The position of each new token, as `[N,S]`.
    new: ValueId,
}

impl CachePositions {
    /// A first prompt may be padded at its end, so a row's length may be less than its number of new tokens.
    fn new(n: &OnnxNode, new_tokens: ValueId, total: ValueId) -> Result<Self> {
        let lengths = n.add(n.reshape(n.cast(n.input(5)?, DType::I64)?, [-1, 1])?, 1)?;
        let past_lengths = n.max(n.sub(lengths, new_tokens)?, 0)?;
        // The lookup fails for a row that is longer than the total.
        let new = n.gather(n.iota(total)?, 0, n.add(past_lengths, n.iota(new_tokens)?)?)?;
        Ok(Self { total, lengths, past_lengths, new })
    }

    /// Puts the `new` keys or values, `[N,heads,S,D]`, behind each row's `past` ones. A row that is shorter than the total
    /// ends in zeros, and one whose past is missing fails.
    fn append(&self, n: &OnnxNode, past: Option<ValueId>, new: ValueId) -> Result<ValueId> {
        let leading_sizes = n.concat(0, &[n.dim(new, 0)?, n.dim(new, 1)?, n.literal([1])])?;
        let zeros = n.expand(n.scalar_like(new, 0)?, n.concat(0, &[leading_sizes, n.dim(new, 3)?])?)?;
        let joined = n.concat(2, &Vec::from_iter([new, zeros].into_iter().chain(past)))?;

        let new_tokens = n.dim(new, 2)?;
        let positions = n.iota(self.total)?;
        let in_new = n.min(n.sub(positions, self.past_lengths)?, new_tokens)?;
        let in_past = n.add(positions, n.add(new_tokens, 1)?)?;
        let sources = n.select(n.less(positions, self.past_lengths)?, in_past, in_new)?;
        let sources = n.expand(n.unsqueeze(sources, [1])?, leading_sizes)?;
        n.apply(Op::GatherNd { batch_axes: 2 }, &[joined, n.unsqueeze(sources, [3])?])
    }

    /// The additive mask, as `[N,1,1,S,total]`.
    fn mask(&self, n: &OnnxNode) -> Result<ValueId> {
        let keys = n.iota(self.total)?;
        let queries = n.unsqueeze(self.new, [1, 2, 4])?;
        let mut is_visible = n.less(keys, n.unsqueeze(self.lengths, [1, 2, 4])?)?;
        if n.flag("causal", true)? {
            is_visible = n.and(is_visible, n.less_or_equal(keys, queries)?)?;
        }
        let window = n.int_or("local_window_size", -1)?;
        if window >= 0 {
            is_visible = n.and(is_visible, n.less(n.sub(queries, keys)?, window)?)?;
        }
        hide_unless(n, is_visible)
    }
}

fn group_query_attention(n: &OnnxNode) -> Result<Vec<Option<ValueId>>> {
    n.forbid("qk_output")?;
    n.forbid("sliding_window_cache")?;
    let heads = n.positive("num_heads", None)?;
    let kv_heads = n.positive("kv_num_heads", None)?;
    ensure!(heads % kv_heads == 0, InvalidModel, "num_heads must be a multiple of kv_num_heads");
    let [mut query, mut key, value] = split_into_heads(n, heads, kv_heads)?;
    let new_tokens = n.dim(query, 2)?;
    let total = n.as_vector(n.cast(n.input(6)?, DType::I64)?)?;
    let cache = CachePositions::new(n, new_tokens, total)?;

    let interleaved = n.flag("rotary_interleaved", false)?;
    let given_positions = n.optional(9)?;
    if n.flag("do_rotary", false)? {
        let positions = match given_positions {
            // Of a first prompt's positions, only the very first counts.
            Some(given) => {
                let first = n.slice(n.as_vector(given)?, 0, [0], [1])?;
                n.select(n.equal(total, new_tokens)?, n.add(first, n.iota(new_tokens)?)?, given)?
            }
            None => cache.new,
        };
        let [cos, sin] = [7, 8].map(|index| n.unsqueeze(n.gather(n.input(index)?, 0, positions)?, [1]));
        let tables = [cos?, sin?];
        let rotary_dim = n.mul(n.dim(tables[0], 3)?, 2)?;
        query = rotate(n, query, tables, rotary_dim, interleaved)?;
        key = rotate(n, key, tables, rotary_dim, interleaved)?;
    } else {
        n.optional(7)?;
        n.optional(8)?;
    }
    let keys = cache.append(n, n.optional(3)?, key)?;
    let values = cache.append(n, n.optional(4)?, value)?;

    let mut mask = cache.mask(n)?;
    if let Some(bias) = n.optional(10)? {
        mask = n.add(mask, group_heads(n, n.expand(bias, [heads, 1, 1])?, kv_heads)?)?;
    }
    let grouped = [group_heads(n, query, kv_heads)?, n.unsqueeze(keys, [2])?, n.unsqueeze(values, [2])?];
    let y = n.reshape_to(attend(n, grouped, mask)?, &[n.shape(query)?])?;
    // A cache that came with room to spare keeps its size.
    let spare = n.optional(3)?.map_or(Ok(n.literal([0])), |past| n.max(n.sub(n.dim(past, 2)?, total)?, 0))?;
    let padded = |cache| n.pad_axis(cache, 2, [n.literal([0]), spare], 0.0);
    all_outputs(&[n.merge_heads(y)?, padded(keys)?, padded(values)?])
}

/// The queries, keys and values as `[N,heads,S,D]`. The first input may hold all three side by side.
fn split_into_heads(n: &OnnxNode, heads: i64, kv_heads: i64) -> Result<[ValueId; 3]> {
    let first = n.input(0)?;
    if let Some((key, value)) = n.optional(1)?.zip(n.optional(2)?) {
        return Ok([n.split_heads(first, heads)?, n.split_heads(key, kv_heads)?, n.split_heads(value, kv_heads)?]);
    }
    let first_value = heads.saturating_add(kv_heads);
    let all = n.split_heads(first, first_value.saturating_add(kv_heads))?;
    let part = |start, end| n.slice(all, 1, [start], [end]);
    Ok([part(0, heads)?, part(heads, first_value)?, part(first_value, END)?])
}

/// Splits axis 1 of `x` into key-value heads, and the query heads that share each.
fn group_heads(n: &OnnxNode, x: ValueId, kv_heads: i64) -> Result<ValueId> {
    let group_size = n.div(n.dim(x, 1)?, kv_heads)?;
    n.reshape_to(x, &[n.dim(x, 0)?, n.literal([kv_heads]), group_size, n.dim(x, 2)?, n.dim(x, 3)?])
}

/// A sink is one more score in each softmax, which has no value.
fn attend(n: &OnnxNode, [query, key, value]: [ValueId; 3], mask: ValueId) -> Result<ValueId> {
    let scale = score_scale(n, query)?;
    let cap = n.float_or("softcap", 0.0)?;
    let is_smooth = n.int("smooth_softmax")? == Some(1);
    let sinks = match n.optional(11)? {
        Some(sinks) => Some(n.reshape_to(sinks, &[n.dim(query, 1)?, n.literal([-1, 1, 1])])?),
        None => is_smooth.then(|| n.literal(0.0)),
    };
    if cap <= 0.0 && sinks.is_none() {
        return n.apply(Op::Attention { scale, zero_masked_rows: true }, &[query, key, value, mask]);
    }
    let scores = n.scaled(n.matmul(query, n.move_axis(key, 4, 3)?)?, scale)?;
    let scores = n.add(soft_cap(n, scores, cap)?, mask)?;
    // Without a sink, a very low one still gives a row of padding zeros in place of NaNs.
    let sinks = sinks.unwrap_or_else(|| n.literal(f32::MIN));
    let sinks = n.expand(sinks, n.concat(0, &[n.shape_slice(scores, 0, 4)?, n.literal([1])])?)?;
    let weights = n.softmax(n.concat(4, &[scores, sinks])?, -1)?;
    n.matmul(n.slice(weights, 4, [0], [-1])?, value)
}

/// The positions are `[N,S]`, or else one number: the position of the first token.
fn rotary_embedding(n: &OnnxNode) -> Result<ValueId> {
    // ONNX Runtime does not use `scale` either.
    n.ignore_attributes(&["scale"]);
    n.forbid("is_packed_batching")?;
    let [given, positions, cos, sin] = n.inputs()?;
    let heads = n.int_or("num_heads", 0)?;
    let is_partial = n.int_or("rotary_embedding_dim", 0)? > 0;
    let rotary_dim = n.mul(n.dim(cos, 1)?, 2)?;
    let has_merged_heads = n.rank(given)? == 3;
    let x = match (has_merged_heads, is_partial) {
        (false, _) => given,
        (true, true) => n.reshape(given, [0, 0, heads.max(1), -1])?,
        (true, false) => n.reshape(given, n.concat(0, &[n.literal([0, 0, -1]), rotary_dim])?)?,
    };
    let (token_axis, head_axis) = if has_merged_heads { (1, 2) } else { (2, 1) };
    let positions = match n.rank(positions)? {
        2 => positions,
        _ => n.add(n.reshape(positions, [1, 1])?, n.iota(n.dim(x, token_axis)?)?)?,
    };
    let table = |table| n.unsqueeze(n.gather(table, 0, positions)?, [head_axis]);
    let y = rotate(n, x, [table(cos)?, table(sin)?], rotary_dim, n.flag("interleaved", false)?)?;
    if has_merged_heads { n.reshape(y, [0, 0, -1]) } else { Ok(y) }
}
