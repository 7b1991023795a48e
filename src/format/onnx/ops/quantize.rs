//! The operators that quantise and dequantise (the QDQ form), and those on weights that are quantised in blocks.

use super::codes::{Quantized, align_parameter, note_quantized, quantize_dynamically, saturate, subtract_and_scale};
use super::lowering::Lowering::{Many, One, Typed};
use super::lowering::OperatorTable;
use crate::collections::CollectSmall;
use crate::error::{Result, ensure, error};
use crate::format::onnx::node::OnnxNode;
use crate::format::onnx::types::{Binding, OnnxType};
use crate::graph::{Binary, ValueId};
use crate::tensor::{CodeLayout, DType, Dims, Tensor};

pub const OPERATORS: OperatorTable = &[
    ("DequantizeLinear", Typed(dequantize_linear)),
    ("DynamicQuantizeLinear", Many(dynamic_quantize_linear)),
    ("QuantizeLinear", Typed(quantize_linear)),
];

pub const MICROSOFT_OPERATORS: OperatorTable = &[
    ("DequantizeLinear", Typed(dequantize_linear)),
    ("GatherBlockQuantized", One(gather_block_quantized)),
    ("MatMulNBits", One(matmul_n_bits)),
    ("QuantizeLinear", Typed(quantize_linear)),
];

/// The axis along which a QDQ node's parameters vary, and the size of its blocks if it has any.
fn axis_and_block(n: &OnnxNode) -> Result<(i64, Option<i64>)> {
    let block = n.int_or("block_size", 0)?;
    ensure!(block >= 0, InvalidModel, "block_size is negative");
    Ok((n.int_or("axis", 1)?, Some(block).filter(|&block| block > 0)))
}

/// Returns the scale and zero point of a QDQ node, shaped to broadcast against its first input.
fn broadcast_parameters(n: &OnnxNode) -> Result<(ValueId, Option<ValueId>)> {
    let x = n.input(0)?;
    let (axis, block) = axis_and_block(n)?;
    let shape = |parameter| match block {
        None => align_parameter(n, parameter, x, axis),
        Some(block) => n.gather(parameter, axis, n.div(n.iota(n.dim(x, axis)?)?, block)?),
    };
    Ok((shape(n.input(1)?)?, n.optional(2)?.map(shape).transpose()?))
}

fn quantize_linear(n: &OnnxNode) -> Result<Vec<Binding>> {
    // `saturate` concerns only 8-bit floats.
    n.ignore_attributes(&["saturate"]);
    let (scale, zero) = broadcast_parameters(n)?;
    let of_zero = zero.map(|_| n.typed_input(2)).transpose()?.map(|zero| zero.declared);
    let to = n.element_type("output_dtype")?.or(of_zero).unwrap_or(OnnxType::Native(DType::U8));
    let x = n.cast(n.input(0)?, DType::F32)?;
    let mut steps = n.div(x, n.cast(scale, DType::F32)?)?;
    let divides_in_f16 = n.element_type("precision")?.unwrap_or(n.typed_input(1)?.declared) == OnnxType::F16;
    if divides_in_f16 {
        steps = n.cast(n.cast(steps, DType::F16)?, DType::F32)?;
    }
    let codes = saturate(n, steps, zero, to)?;
    if !divides_in_f16 {
        note_quantized(n, x, Quantized { codes, ..Quantized::of_inputs(n, [0, 1, 2])? }, to)?;
    }
    Ok(vec![Binding::new(codes, to)])
}

fn dequantize_linear(n: &OnnxNode) -> Result<Vec<Binding>> {
    let x = Quantized::of_inputs(n, [0, 1, 2])?;
    let value = match axis_and_block(n)? {
        // With one scale for all, `axis` means nothing.
        (_, None) if n.known_sizes(x.scale).is_some_and(|sizes| sizes.iter().all(|&size| size == 1)) => {
            x.dequantize(n, 0)?
        }
        (axis, None) => x.dequantize(n, axis)?,
        (axis, Some(block)) if x.is_weights(n) => dequantize_blocks(n, x, axis, block as usize, false)?,
        (_, Some(_)) => {
            let (scale, zero) = broadcast_parameters(n)?;
            subtract_and_scale(n, x.codes, scale, zero)?
        }
    };
    let declared = n.element_type("output_dtype")?.unwrap_or(n.typed_input(1)?.declared);
    Ok(vec![Binding::new(value, declared)])
}

fn dynamic_quantize_linear(n: &OnnxNode) -> Result<Vec<Option<ValueId>>> {
    let Quantized { codes, scale, zero } = quantize_dynamically(n, n.input(0)?)?;
    Ok(vec![Some(codes), Some(scale), zero])
}

/// Dequantises weights that have a scale for every `block` positions of `axis`.
fn dequantize_blocks(n: &OnnxNode, weights: Quantized, axis: i64, block: usize, has_nibbles: bool) -> Result<ValueId> {
    let axis = n.axis(weights.codes, axis)?;
    let block = (0..n.rank(weights.codes)?).map(|other| if other == axis { block } else { 1 }).collect_small();
    let channel_axis = usize::from(axis == 0).min(n.rank(weights.codes)? - 1);
    n.dequantize(weights.codes, weights.scale, weights.zero, CodeLayout { block, channel_axis, has_nibbles })
}

/// Splits the bytes of the last axis into its first `count` codes, which have `bits` each and start at the lowest bit.
fn unpack_codes(n: &OnnxNode, bytes: ValueId, bits: i64, count: i64) -> Result<ValueId> {
    if bits == 8 {
        return n.slice(bytes, -1, [0], [count]);
    }
    let places = n.constant(Tensor::vector((0..8 / bits).map(|index| 1_u8 << (index * bits)).collect_small()));
    let mask = n.constant(Tensor::scalar((1_u8 << bits) - 1));
    let codes = n.binary(Binary::And, n.div(n.unsqueeze(bytes, [-1])?, places)?, mask)?;
    let joined = n.reshape(codes, [vec![0; n.rank(bytes)? - 1], vec![-1]].concat())?;
    n.slice(joined, -1, [0], [count])
}

/// Dequantises rows of `count` unsigned codes that are packed into bytes, with a scale for every `block` of them. Zero
/// points are packed likewise, or are floats, or are absent and then in the middle of the codes' range.
fn dequantize_packed(n: &OnnxNode, packed: Quantized, bits: i64, block: i64, count: i64) -> Result<ValueId> {
    ensure!([2, 4, 8].contains(&bits), Unsupported, "codes of {bits} bits are not supported");
    let sizes =
        n.known_sizes(packed.codes).ok_or_else(|| error!(Unsupported, "quantised weights need a fixed shape"))?;
    let Some((&bytes, rows)) = sizes.split_last().filter(|_| n.dtype(packed.codes) == DType::U8) else {
        return Err(error!(InvalidModel, "its weights are no rows of unsigned bytes"));
    };
    let stored = bytes as i64 * (8 / bits);
    ensure!(stored >= count, InvalidModel, "its weights {} hold fewer than {count} codes in a row", Dims(&sizes));
    let row_count = rows.iter().product::<usize>() as i64;
    let blocks = (count + block - 1) / block;
    let zero = match packed.zero {
        Some(zero) if n.dtype(zero) == DType::U8 => unpack_codes(n, n.reshape(zero, [row_count, -1])?, bits, blocks)?,
        Some(zero) => zero,
        None => n.expand((1 << (bits - 1)) as f32, [row_count, blocks])?,
    };
    let has_nibbles = bits == 4 && count % 2 == 0;
    let codes = match has_nibbles {
        true if stored == count => packed.codes,
        true => n.slice(packed.codes, -1, [0], [count / 2])?,
        false if bits == 8 && stored == count => packed.codes,
        false => unpack_codes(n, packed.codes, bits, count)?,
    };
    dequantize_blocks(n, Quantized { codes, zero: Some(zero), ..packed }, -1, block as usize, has_nibbles)
}

fn matmul_n_bits(n: &OnnxNode) -> Result<ValueId> {
    // `accuracy_level` allows less precision than is used here.
    n.ignore_attributes(&["accuracy_level"]);
    let packed = Quantized::of_inputs(n, [1, 2, 3])?;
    let codes = n.reshape(packed.codes, [n.positive("N", None)?, -1])?;
    let bits = n.int_or("bits", 4)?;
    let weights = dequantize_packed(
        n,
        Quantized { codes, ..packed },
        bits,
        n.positive("block_size", None)?,
        n.positive("K", None)?,
    )?;
    n.add_optional(n.matmul(n.input(0)?, n.transpose(weights, [1, 0])?)?, n.optional(5)?)
}

fn gather_block_quantized(n: &OnnxNode) -> Result<ValueId> {
    let table = Quantized::of_inputs(n, [0, 2, 3])?;
    let bits = n.int_or("bits", 4)?;
    let block = n.positive("block_size", Some(128))?;
    let axis = n.int_or("quantize_axis", 1)?;
    let table = if n.typed_input(0)?.declared == OnnxType::Native(DType::U8) {
        let is_last = n.axis(table.codes, axis)? + 1 == n.rank(table.codes)?;
        ensure!(is_last, Unsupported, "a table of bytes must be quantised along its last axis");
        let count = n.required_size(table.codes, -1)? as i64 * 8 / bits.max(1);
        dequantize_packed(n, table, bits, block, count)?
    } else {
        dequantize_blocks(n, table, axis, block as usize, false)?
    };
    n.gather(table, n.int_or("gather_axis", 0)?, n.input(1)?)
}
