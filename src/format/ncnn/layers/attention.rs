//! Attention and rotary embeddings (RoPE).

use super::lowering::LayerTable;
use super::lowering::Lowering::One;
use crate::error::{Result, ensure};
use crate::format::ncnn::layer::NcnnLayer;
use crate::graph::{Binary, Op, ValueId};
use crate::tensor::DType;

pub const LAYERS: LayerTable =
    &[("MultiHeadAttention", One(multi_head)), ("RotaryEmbed", One(rotary)), ("SDPA", One(scaled_dot_product))];

/// The mask, as `[N, heads or 1, queries, keys]`, if the flag says that the last input is one.
fn mask(l: &NcnnLayer) -> Result<Option<ValueId>> {
    // The layout of the KV cache is private to each of ncnn's back ends.
    l.params.forbid(7, "a key-value cache")?;
    l.params.flag(5)?.then(|| l.with_dims(l.input(l.input_count().max(2) - 1)?, 3)).transpose()
}

fn attend(l: &NcnnLayer, [q, k, v]: [ValueId; 3], mask: Option<ValueId>, scale: f32) -> Result<ValueId> {
    l.apply_optional(Op::Attention { scale, zero_masked_rows: false }, &[Some(q), Some(k), Some(v), mask])
}

/// With fewer than three inputs besides the mask, the last input also serves as the missing key or value.
fn multi_head(l: &NcnnLayer) -> Result<ValueId> {
    let mask = mask(l)?;
    let width = l.params.positive(0)?;
    let heads = l.params.at_least(1, 1, 1)?;
    ensure!(width.is_multiple_of(heads), InvalidModel, "a width of {width} does not make {heads} heads");
    let given = l.input_count() - usize::from(mask.is_some());
    ensure!((1..=3).contains(&given), InvalidModel, "it takes 1 to 3 inputs besides a mask, not {given}");
    let widths = [l.weights_per(2, &[width])?, l.params.at_least(1, 3, width)?, l.params.at_least(1, 4, width)?];
    let projections = projections(l, [[width, widths[0]], [width, widths[1]], [width, widths[2]], [widths[0], width]])?;
    let project = |index: usize| {
        let x = l.with_dims(l.input(index.min(given - 1))?, 2)?;
        ensure!(l.blob_dims(x)? == 2, InvalidModel, "an input has more than 2 dimensions");
        l.split_heads(projections[index].apply(l, x)?, heads as i64)
    };
    let scale = l.params.float(6, ((width / heads) as f32).sqrt().recip())?;
    let mixed = attend(l, [project(0)?, project(1)?, project(2)?], mask, scale)?;
    projections[3].apply(l, l.merge_heads(mixed)?)
}

/// One of the four layers of a `MultiHeadAttention`.
struct Projection {
    /// `[outputs, inputs]`.
    weight: ValueId,
    bias: ValueId,
    input_scales: Option<ValueId>,
}

impl Projection {
    fn apply(&self, l: &NcnnLayer, x: ValueId) -> Result<ValueId> {
        let depth = l.required_size(self.weight, 1)?;
        let x = l.block_format()?.map_or(Ok(x), |format| l.block_input(format, x, self.input_scales, depth))?;
        l.add(l.matmul(x, l.transpose(self.weight, [1, 0])?)?, self.bias)
    }
}

/// Reads the projections of the queries, the keys, the values and the result. In an int8 layer ncnn quantises the
/// activations too, each of its back ends in its own way. Here they stay floats.
fn projections(l: &NcnnLayer, shapes: [[usize; 2]; 4]) -> Result<Vec<Projection>> {
    let blocks = l.block_format()?;
    let is_quantized = l.params.flag(18)?;
    let mut projections = Vec::new();
    for shape in shapes {
        let weight =
            blocks.map_or_else(|| l.weights_or_codes(&shape, is_quantized), |format| l.block_codes(format, shape))?;
        projections.push(Projection { weight, bias: l.raw_weights(&shape[..1])?, input_scales: None });
    }
    for (index, Projection { weight, .. }) in projections.iter_mut().enumerate().filter(|_| is_quantized) {
        *weight = match blocks {
            Some(format) => l.with_next_block_scales(format, *weight)?,
            None => l.with_next_scales(*weight, 0, if index == 3 { 1 } else { shapes[index][0] })?,
        };
    }
    if blocks.is_some_and(|format| format.scales_input) {
        for (projection, shape) in projections.iter_mut().zip(shapes) {
            projection.input_scales = Some(l.raw_weights(&shape[1..])?);
        }
    }
    Ok(projections)
}

/// The inputs are `[heads, length, width]`. Several query heads may share one key and value head (GQA).
fn scaled_dot_product(l: &NcnnLayer) -> Result<ValueId> {
    // Parameter 18 lets ncnn quantise the activations, which stay floats here.
    l.params.ignore(&[18]);
    let mask = mask(l)?;
    let heads = |index| {
        let x = l.with_dims(l.input(index)?, 3)?;
        ensure!(l.blob_dims(x)? == 3, Unsupported, "input {index} has 4 dimensions");
        Ok(x)
    };
    let mut q = heads(0)?;
    let k = heads(1)?;
    let v = heads(2)?;
    let scale = match (l.params.float(6, 0.0)?, l.known_size(q, 3)) {
        (0.0, Some(width)) => (width as f32).sqrt().recip(),
        (0.0, None) => {
            let width = l.cast(l.dim(q, 3)?, DType::F32)?;
            q = l.div(q, l.sqrt(width)?)?;
            1.0
        }
        (scale, _) => scale,
    };
    let groups = l.dim(k, 1)?;
    if l.known_int(l.equal(l.dim(q, 1)?, groups)?) == Some(1) {
        return attend(l, [q, k, v], mask, scale);
    }
    let grouped = |x| {
        let heads = l.dim(x, 1)?;
        let groups = l.min(heads, groups)?;
        l.reshape_to(x, &[l.dim(x, 0)?, groups, l.div(heads, groups)?, l.shape_slice(x, 2, 4)?])
    };
    let operands = [grouped(q)?, l.unsqueeze(k, [2])?, l.unsqueeze(v, [2])?];
    let y = attend(l, operands, mask.map(grouped).transpose()?, scale)?;
    l.reshape_to(y, &[l.dim(y, 0)?, l.dim(q, 1)?, l.shape_slice(y, 3, 5)?])
}

/// The tables of cosines and sines have a row for each position, and a column for each pair. Unless the pairs are
/// interleaved, a table may instead have a column for each element.
fn rotary(l: &NcnnLayer) -> Result<ValueId> {
    let x = l.input_with_dims(0, 3)?;
    let interleaved = l.params.flag(0)?;
    let length = l.dim(x, 2)?;
    let width = l.dim(x, 3)?;
    let elements = l.iota(width)?;
    let half = l.div(width, 2)?;
    // For each element, `pair` is the index of its pair, and `member` is 0 or 1 within that pair.
    let pair = if interleaved { l.div(elements, 2)? } else { l.binary(Binary::Rem, elements, half)? };
    let member = if interleaved { l.binary(Binary::Rem, elements, 2)? } else { l.div(elements, half)? };
    let distance = if interleaved { l.literal([1]) } else { half };
    let table = |index| {
        let table = l.slice(l.with_dims(l.input(index)?, 3)?, 2, [0], length)?;
        if interleaved {
            return l.gather(table, 3, pair);
        }
        let is_full_width = l.equal(l.dim(table, 3)?, width)?;
        l.gather(table, 3, l.select(is_full_width, elements, pair)?)
    };
    let sign = l.sub(l.mul(member, 2)?, 1)?;
    let partners = l.gather(x, 3, l.sub(elements, l.mul(sign, distance)?)?)?;
    let cos_term = l.mul(x, table(1)?)?;
    let signed_sin = l.mul(table(2)?, l.cast(sign, DType::F32)?)?;
    l.add(cos_term, l.mul(partners, signed_sin)?)
}
