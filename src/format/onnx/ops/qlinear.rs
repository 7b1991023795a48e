//! The operators that take codes: integer products, and the QLinear form.
//!
//! A product whose operands are known to be quantised becomes a product of their numbers, which a back end may run in
//! integers. Any other product is computed exactly in `I32`.

use super::codes::{
    Quantized, align_parameter, find_dequantized, note_quantized, quantize_dynamically, saturate, subtract_and_scale,
};
use super::conv_pool::{average_pool, conv};
use super::lowering::Lowering::One;
use super::lowering::OperatorTable;
use super::matmul::transposing_matmul;
use super::norm::{over_axis_in_opset, softmax};
use crate::collections::CollectSmall;
use crate::error::Result;
use crate::format::builder::Dequantized;
use crate::format::onnx::node::{OnnxNode, required};
use crate::format::onnx::types::OnnxType;
use crate::graph::{Binary, Reduction, Unary, ValueId};
use crate::tensor::DType;

pub const OPERATORS: OperatorTable = &[
    ("ConvInteger", One(|n| integer_product(n, CONV))),
    ("MatMulInteger", One(|n| integer_product(n, MATMUL))),
    ("QLinearConv", One(qlinear_conv)),
    ("QLinearMatMul", One(qlinear_matmul)),
];

pub const MICROSOFT_OPERATORS: OperatorTable = &[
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
];

/// A matmul or a convolution.
#[derive(Clone, Copy)]
struct GemmLowering {
    multiply: fn(&OnnxNode, ValueId, ValueId) -> Result<ValueId>,
    /// For each operand, the axis along which a vector of its parameters runs.
    operand_axes: [i64; 2],
    /// For each operand, that same axis in the result.
    result_axes: [i64; 2],
}

const MATMUL: GemmLowering =
    GemmLowering { multiply: |n, a, b| n.matmul(a, b), operand_axes: [-2, -1], result_axes: [-2, -1] };
const CONV: GemmLowering =
    GemmLowering { multiply: |n, x, w| conv(n, x, w, None), operand_axes: [0, 0], result_axes: [0, 1] };

impl GemmLowering {
    /// The `I32` sums of the operands' codes less their zero points.
    fn sums(self, n: &OnnxNode, operands: [(ValueId, Option<ValueId>); 2]) -> Result<ValueId> {
        let centered = |index: usize| {
            let (codes, zero) = operands[index];
            let x = n.cast(codes, DType::I32)?;
            let Some(zero) = zero else { return Ok(x) };
            n.sub(x, n.cast(align_parameter(n, zero, x, self.operand_axes[index])?, DType::I32)?)
        };
        (self.multiply)(n, centered(0)?, centered(1)?)
    }

    /// The `F32` product of `a` and `b`. `bias` is in the units of the integer sums.
    fn numbers(self, n: &OnnxNode, a: Quantized, b: Quantized, bias: Option<ValueId>) -> Result<ValueId> {
        let scale_of = |result| {
            let a_scale = align_parameter(n, a.scale, result, self.result_axes[0])?;
            n.mul(a_scale, align_parameter(n, b.scale, result, self.result_axes[1])?)
        };
        let bias_of = |result| bias.map(|bias| align_parameter(n, bias, result, self.result_axes[1])).transpose();
        if let (Some(a), Some(b)) = (a.as_operand(n, self.operand_axes[0])?, b.as_operand(n, self.operand_axes[1])?) {
            let y = (self.multiply)(n, a, b)?;
            return n
                .add_optional(y, bias_of(y)?.map(|bias| subtract_and_scale(n, bias, scale_of(y)?, None)).transpose()?);
        }
        let sums = self.sums(n, [(a.codes, a.zero), (b.codes, b.zero)])?;
        subtract_and_scale(n, n.add_optional(sums, bias_of(sums)?)?, scale_of(sums)?, None)
    }
}

/// Gives `I32` sums. The nodes that scale them come later, so the product of the operands' numbers is only noted.
fn integer_product(n: &OnnxNode, product: GemmLowering) -> Result<ValueId> {
    let operands = [(n.input(0)?, n.optional(2)?), (n.input(1)?, n.optional(3)?)];
    let sums = product.sums(n, operands)?;
    let mut values = Vec::new();
    let mut scales = Vec::new();
    for ((codes, zero), axis) in operands.into_iter().zip(product.operand_axes) {
        let unscaled = Quantized { codes, scale: n.literal(1.0), zero };
        if let Some((value, scale)) = find_dequantized(n, codes, zero)? {
            values.push(value);
            scales.push(scale);
        } else {
            values.extend(unscaled.as_operand(n, axis)?);
        }
    }
    if let [a, b] = values[..] {
        n.note_dequantized(sums, Dequantized { value: (product.multiply)(n, a, b)?, scales, zero: None });
    }
    Ok(sums)
}

/// Multiplies two quantised matrices, each given by the indices of its codes, scale and zero point.
pub fn dequantized_matmul(n: &OnnxNode, a: [usize; 3], b: [usize; 3]) -> Result<ValueId> {
    MATMUL.numbers(n, Quantized::of_inputs(n, a)?, Quantized::of_inputs(n, b)?, None)
}

/// Input `index`, whose scale and zero point are the next two inputs.
fn quantized_input(n: &OnnxNode, index: usize) -> Result<Quantized> {
    Quantized::of_inputs(n, [index, index + 1, index + 2])
}

fn dequantized_input(n: &OnnxNode, index: usize) -> Result<ValueId> {
    quantized_input(n, index)?.dequantize(n, 0)
}

/// Quantises a result by the scale at input `index` and the zero point after it.
fn requantize(n: &OnnxNode, y: ValueId, index: usize) -> Result<ValueId> {
    let scale = n.input(index)?;
    let zero = n.optional(index + 1)?;
    let to = OnnxType::Native(n.dtype(zero.unwrap_or(n.input(0)?)));
    let steps = n.div(y, n.as_scalar(scale)?)?;
    let codes = saturate(n, steps, zero.map(|zero| n.as_scalar(zero)).transpose()?, to)?;
    note_quantized(n, y, Quantized { codes, scale, zero }, to)?;
    Ok(codes)
}

fn matmul_integer_to_float(n: &OnnxNode) -> Result<ValueId> {
    n.add_optional(dequantized_matmul(n, [0, 2, 4], [1, 3, 5])?, n.optional(6)?)
}

fn qlinear_matmul(n: &OnnxNode) -> Result<ValueId> {
    requantize(n, dequantized_matmul(n, [0, 1, 2], [3, 4, 5])?, 6)
}

fn qlinear_conv(n: &OnnxNode) -> Result<ValueId> {
    requantize(n, CONV.numbers(n, quantized_input(n, 0)?, quantized_input(n, 3)?, n.optional(8)?)?, 6)
}

fn dynamic_quantize_matmul(n: &OnnxNode) -> Result<ValueId> {
    let y = MATMUL.numbers(n, quantize_dynamically(n, n.input(0)?)?, quantized_input(n, 1)?, None)?;
    n.add_optional(y, n.optional(4)?)
}

fn qgemm(n: &OnnxNode) -> Result<ValueId> {
    let columns = if n.flag("transB", false)? { 0 } else { 1 };
    let gemm = GemmLowering { multiply: transposing_matmul, operand_axes: [0, columns], ..MATMUL };
    let y = gemm.numbers(n, quantized_input(n, 0)?, quantized_input(n, 3)?, n.optional(6)?)?;
    let y = n.scaled(y, n.float_or("alpha", 1.0)?)?;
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
