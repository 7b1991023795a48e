//! Quantised operators, in QDQ and QLinear form. Integer matmuls and convolutions accumulate exactly in `I32`, and
//! everything else is computed in `F32`.

use super::conv_pool::{average_pool, conv};
use super::lowering::Lowering::{Many, One, Typed};
use super::lowering::{OperatorTable, all_outputs};
use super::matmul::transposing_matmul;
use super::norm::{over_axis_in_opset, softmax};
use crate::collections::CollectSmall;
use crate::error::{Result, bail, ensure};
use crate::format::onnx::node::{OnnxNode, required};
use crate::format::onnx::types::{Binding, OnnxType};
use crate::graph::{Binary, Op, Reduction, Unary, ValueId};
use crate::tensor::DType;

pub const OPERATORS: OperatorTable = &[
    ("ConvInteger", One(|n| conv(n, minus_zero_point(n, 0, 2, 0)?, minus_zero_point(n, 1, 3, 0)?, None))),
    ("DequantizeLinear", Typed(dequantize_linear)),
    ("DynamicQuantizeLinear", Many(|n| all_outputs(&quantize_dynamically(n, n.input(0)?)?))),
    ("MatMulInteger", One(|n| n.matmul(minus_zero_point(n, 0, 2, -2)?, minus_zero_point(n, 1, 3, -1)?))),
    ("QLinearConv", One(qlinear_conv)),
    ("QLinearMatMul", One(qlinear_matmul)),
    ("QuantizeLinear", One(quantize_linear)),
];

pub const MICROSOFT_OPERATORS: OperatorTable = &[
    ("DequantizeLinear", Typed(dequantize_linear)),
    ("DynamicQuantizeMatMul", One(dynamic_quantize_matmul)),
    ("MatMulIntegerToFloat", One(matmul_integer_to_float)),
    ("QGemm", One(qgemm)),
    ("QLinearAdd", One(|n| qlinear_binary(n, Binary::Add))),
    ("QLinearAveragePool", One(|n| qlinear_pool(n, average_pool))),
    ("QLinearConcat", One(qlinear_concat)),
    ("QLinearGlobalAveragePool", One(|n| qlinear_pool(n, |n, x| n.global_pool(Reduction::Mean, x)))),
    ("QLinearLeakyRelu", One(|n| qlinear_unary(n, Unary::LeakyRelu { alpha: n.float_or("alpha", 0.01)? }))),
    ("QLinearMul", One(|n| qlinear_binary(n, Binary::Mul))),
    ("QLinearSigmoid", One(|n| qlinear_unary(n, Unary::Sigmoid))),
    ("QLinearSoftmax", One(qlinear_softmax)),
    ("QuantizeLinear", One(quantize_linear)),
];

/// The indices of the three inputs that make up a quantised tensor.
pub struct QuantizedInput {
    pub data: usize,
    pub scale: usize,
    pub zero_point: usize,
}

/// Shapes a scale or a zero point to broadcast against `x`. A vector runs along `axis`.
fn align_parameter(n: &OnnxNode, parameter: ValueId, x: ValueId, axis: i64) -> Result<ValueId> {
    match (n.rank(parameter)?, n.known_size(parameter, 0)) {
        (1, Some(1)) => n.as_scalar(parameter),
        (1, _) => n.align_to_axis(parameter, x, axis),
        _ => Ok(parameter),
    }
}

/// Input `index` as `I32`, minus the optional zero point in input `zero`.
fn minus_zero_point(n: &OnnxNode, index: usize, zero: usize, axis: i64) -> Result<ValueId> {
    let x = n.cast(n.input(index)?, DType::I32)?;
    let Some(zero) = n.optional(zero)? else { return Ok(x) };
    n.sub(x, n.cast(align_parameter(n, zero, x, axis)?, DType::I32)?)
}

fn dequantize(n: &OnnxNode, x: ValueId, scale: ValueId, zero: Option<ValueId>) -> Result<ValueId> {
    let mut x = n.cast(x, DType::F32)?;
    if let Some(zero) = zero {
        x = n.sub(x, n.cast(zero, DType::F32)?)?;
    }
    n.mul(x, scale)
}

/// Rounds `steps`, adds the zero point, and saturates.
fn saturate(n: &OnnxNode, steps: ValueId, zero: Option<ValueId>, dtype: DType) -> Result<ValueId> {
    let clip = match dtype {
        DType::U8 => Unary::Clip { min: 0.0, max: 255.0 },
        DType::I8 => Unary::Clip { min: -128.0, max: 127.0 },
        _ => bail!(Unsupported, "quantising to {dtype} is not supported"),
    };
    let mut rounded = n.unary(Unary::Round, steps)?;
    if let Some(zero) = zero {
        rounded = n.add(rounded, n.cast(zero, DType::F32)?)?;
    }
    n.cast(n.unary(clip, rounded)?, dtype)
}

/// Dequantises input `index`. The next two inputs are its per-tensor scale and zero point.
fn dequantized_input(n: &OnnxNode, index: usize) -> Result<ValueId> {
    let zero = n.optional(index + 2)?.map(|zero| n.as_scalar(zero)).transpose()?;
    dequantize(n, n.input(index)?, n.as_scalar(n.input(index + 1)?)?, zero)
}

/// Quantises a result by the scale at input `scale` and the zero point after it.
fn requantize(n: &OnnxNode, y: ValueId, scale: usize) -> Result<ValueId> {
    let zero = n.optional(scale + 1)?.map(|zero| n.as_scalar(zero)).transpose()?;
    let steps = n.div(y, n.as_scalar(n.input(scale)?)?)?;
    let dtype = n.dtype(zero.unwrap_or(n.input(0)?));
    saturate(n, steps, zero, dtype)
}

/// The scale and zero point of a QDQ node. They may be per tensor, per axis or blockwise.
fn qdq_parameters(n: &OnnxNode) -> Result<(ValueId, Option<ValueId>)> {
    let x = n.input(0)?;
    let axis = n.int_or("axis", 1)?;
    let block = n.int_or("block_size", 0)?;
    ensure!(block >= 0, InvalidModel, "block_size is negative");
    let shape = |parameter| match block {
        0 => align_parameter(n, parameter, x, axis),
        _ => {
            let blocks = n.div(n.iota(n.dim(x, axis)?)?, block)?;
            n.gather(parameter, axis, blocks)
        }
    };
    Ok((shape(n.input(1)?)?, n.optional(2)?.map(shape).transpose()?))
}

fn quantize_linear(n: &OnnxNode) -> Result<ValueId> {
    // `saturate` concerns only 8-bit floats.
    n.ignore_attributes(&["saturate"]);
    let (scale, zero) = qdq_parameters(n)?;
    let stated = n.element_type("output_dtype")?.map(OnnxType::io_dtype).transpose()?;
    let dtype = stated.or(zero.map(|zero| n.dtype(zero))).unwrap_or(DType::U8);
    let x = n.cast(n.input(0)?, DType::F32)?;
    let mut steps = n.div(x, n.cast(scale, DType::F32)?)?;
    if n.element_type("precision")?.unwrap_or(n.typed_input(1)?.declared) == OnnxType::F16 {
        steps = n.cast(n.cast(steps, DType::F16)?, DType::F32)?;
    }
    saturate(n, steps, zero, dtype)
}

fn dequantize_linear(n: &OnnxNode) -> Result<Vec<Binding>> {
    let (scale, zero) = qdq_parameters(n)?;
    let declared = n.element_type("output_dtype")?.unwrap_or(n.typed_input(1)?.declared);
    Ok(vec![Binding::new(dequantize(n, n.input(0)?, scale, zero)?, declared)])
}

/// Returns `x` as `U8`, its scale and its zero point. The quantised range covers the range of `x`, and 0.
fn quantize_dynamically(n: &OnnxNode, x: ValueId) -> Result<[ValueId; 3]> {
    let extreme = |kind| n.apply(Op::Reduce { kind, keep_axes: false }, &[x]);
    let low = n.min(extreme(Reduction::Min)?, 0.0)?;
    let high = n.max(extreme(Reduction::Max)?, 0.0)?;
    let step = n.div(n.sub(high, low)?, 255.0)?;
    let scale = n.select(n.equal(low, high)?, 1.0, step)?;
    let zero = saturate(n, n.div(n.unary(Unary::Neg, low)?, scale)?, None, DType::U8)?;
    Ok([saturate(n, n.div(x, scale)?, Some(zero), DType::U8)?, scale, zero])
}

/// Multiplies two quantised matrices in `I32`, and scales the result to `F32`.
pub fn dequantized_matmul(n: &OnnxNode, a: QuantizedInput, b: QuantizedInput) -> Result<ValueId> {
    let sums =
        n.matmul(minus_zero_point(n, a.data, a.zero_point, -2)?, minus_zero_point(n, b.data, b.zero_point, -1)?)?;
    let sums = n.cast(sums, DType::F32)?;
    let row_scales = align_parameter(n, n.input(a.scale)?, sums, -2)?;
    let column_scales = align_parameter(n, n.input(b.scale)?, sums, -1)?;
    n.mul(sums, n.mul(row_scales, column_scales)?)
}

fn matmul_integer_to_float(n: &OnnxNode) -> Result<ValueId> {
    let a = QuantizedInput { data: 0, scale: 2, zero_point: 4 };
    let b = QuantizedInput { data: 1, scale: 3, zero_point: 5 };
    n.add_optional(dequantized_matmul(n, a, b)?, n.optional(6)?)
}

fn qlinear_matmul(n: &OnnxNode) -> Result<ValueId> {
    let a = QuantizedInput { data: 0, scale: 1, zero_point: 2 };
    let b = QuantizedInput { data: 3, scale: 4, zero_point: 5 };
    requantize(n, dequantized_matmul(n, a, b)?, 6)
}

fn qlinear_conv(n: &OnnxNode) -> Result<ValueId> {
    let sums = conv(n, minus_zero_point(n, 0, 2, 0)?, minus_zero_point(n, 3, 5, 0)?, None)?;
    let sums = n.add_optional(sums, n.optional(8)?.map(|bias| n.align_to_axis(bias, sums, 1)).transpose()?)?;
    let input_scale = n.as_scalar(n.input(1)?)?;
    let weight_scale = align_parameter(n, n.input(4)?, sums, 1)?;
    let scale = n.mul(input_scale, weight_scale)?;
    requantize(n, dequantize(n, sums, scale, None)?, 6)
}

fn dynamic_quantize_matmul(n: &OnnxNode) -> Result<ValueId> {
    let [a, scale, zero] = quantize_dynamically(n, n.input(0)?)?;
    let a = n.sub(n.cast(a, DType::I32)?, n.cast(zero, DType::I32)?)?;
    let sums = n.matmul(a, minus_zero_point(n, 1, 3, -1)?)?;
    let y = dequantize(n, sums, n.mul(scale, n.input(2)?)?, None)?;
    n.add_optional(y, n.optional(4)?)
}

fn qgemm(n: &OnnxNode) -> Result<ValueId> {
    let columns = if n.flag("transB", false)? { 0 } else { 1 };
    let sums = transposing_matmul(n, minus_zero_point(n, 0, 2, 0)?, minus_zero_point(n, 3, 5, columns)?)?;
    let sums = n.add_optional(sums, n.optional(6)?)?;
    let scale = n.mul(n.input(1)?, n.input(4)?)?;
    let scale = n.scaled(scale, n.float_or("alpha", 1.0)?)?;
    let y = dequantize(n, sums, scale, None)?;
    if n.optional(7)?.is_some() { requantize(n, y, 7) } else { Ok(y) }
}

fn qlinear_unary(n: &OnnxNode, function: Unary) -> Result<ValueId> {
    requantize(n, n.unary(function, dequantized_input(n, 0)?)?, 3)
}

fn qlinear_binary(n: &OnnxNode, function: Binary) -> Result<ValueId> {
    requantize(n, n.binary(function, dequantized_input(n, 0)?, dequantized_input(n, 3)?)?, 6)
}

fn qlinear_softmax(n: &OnnxNode) -> Result<ValueId> {
    let opset = required("opset", n.int("opset")?)?;
    let axis = n.int_or("axis", -1)?;
    requantize(n, over_axis_in_opset(n, dequantized_input(n, 0)?, axis, opset, softmax)?, 3)
}

fn qlinear_pool(n: &OnnxNode, pool: fn(&OnnxNode, ValueId) -> Result<ValueId>) -> Result<ValueId> {
    let channels = if n.flag("channels_last", false)? { -1 } else { 1 };
    let x = n.move_axis(dequantized_input(n, 0)?, channels, 1)?;
    let y = n.move_axis(pool(n, x)?, 1, channels)?;
    requantize(n, y, 3)
}

fn qlinear_concat(n: &OnnxNode) -> Result<ValueId> {
    let parts =
        (2..n.input_count()).step_by(3).map(|index| dequantized_input(n, index)).collect_small::<Result<Vec<_>>>()?;
    requantize(n, n.concat(required("axis", n.int("axis")?)?, &parts)?, 0)
}
