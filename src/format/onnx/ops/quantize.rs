//! Quantised operators. Integer products are summed exactly in `I32`, and everything else is computed in `F32`.

use super::Lowering::{Many, One, Typed};
use super::linear::gemm_product;
use super::norm::softmax_over;
use super::window::{average_pool, conv};
use super::{Table, all};
use crate::error::{Result, bail, ensure};
use crate::format::onnx::node::{Node, required};
use crate::format::onnx::types::{Binding, Type};
use crate::graph::{Binary, Op, Reduction, Unary, ValueId};
use crate::tensor::DType;

pub const OPERATORS: Table = &[
    ("ConvInteger", One(|n| conv(n, centered(n, 0, 2, 0)?, centered(n, 1, 3, 0)?, None))),
    ("DequantizeLinear", Typed(dequantize_linear)),
    ("DynamicQuantizeLinear", Many(|n| all(quantize_dynamically(n, n.input(0)?)?))),
    ("MatMulInteger", One(|n| n.matmul(centered(n, 0, 2, -2)?, centered(n, 1, 3, -1)?))),
    ("QLinearConv", One(qlinear_conv)),
    ("QLinearMatMul", One(qlinear_matmul)),
    ("QuantizeLinear", One(quantize_linear)),
];

pub const MICROSOFT_OPERATORS: Table = &[
    ("DequantizeLinear", Typed(dequantize_linear)),
    ("DynamicQuantizeMatMul", One(dynamic_quantize_matmul)),
    ("MatMulIntegerToFloat", One(|n| n.plus(real_product(n, [0, 2, 4], [1, 3, 5])?, n.optional(6)?))),
    ("QGemm", One(qgemm)),
    ("QLinearAdd", One(|n| requantize(n, n.binary(Binary::Add, real(n, 0)?, real(n, 3)?)?, 6))),
    ("QLinearAveragePool", One(|n| qlinear_pool(n, |x| average_pool(n, x)))),
    ("QLinearConcat", One(qlinear_concat)),
    ("QLinearGlobalAveragePool", One(|n| qlinear_pool(n, |x| n.global_pool(Reduction::Mean, x)))),
    ("QLinearLeakyRelu", One(|n| qlinear_unary(n, Unary::LeakyRelu { alpha: n.float_or("alpha", 0.01)? }))),
    ("QLinearMul", One(|n| requantize(n, n.binary(Binary::Mul, real(n, 0)?, real(n, 3)?)?, 6))),
    ("QLinearSigmoid", One(|n| qlinear_unary(n, Unary::Sigmoid))),
    ("QLinearSoftmax", One(qlinear_softmax)),
    ("QuantizeLinear", One(quantize_linear)),
];

/// Shapes a scale or a zero point to broadcast against `x`. A vector runs along `axis`.
fn spread(n: &Node, parameter: ValueId, x: ValueId, axis: i64) -> Result<ValueId> {
    match (n.rank(parameter)?, n.size(parameter, 0)) {
        (1, Some(1)) => n.scalar(parameter),
        (1, _) => n.along(parameter, x, axis),
        _ => Ok(parameter),
    }
}

/// Input `index` as `I32`, less the zero point that input `zero` may give.
fn centered(n: &Node, index: usize, zero: usize, axis: i64) -> Result<ValueId> {
    let x = n.cast(n.input(index)?, DType::I32)?;
    n.optional(zero)?.map_or(Ok(x), |zero| n.sub(x, n.cast(spread(n, zero, x, axis)?, DType::I32)?))
}

fn dequantize(n: &Node, x: ValueId, scale: ValueId, zero: Option<ValueId>) -> Result<ValueId> {
    let x = n.cast(x, DType::F32)?;
    n.mul(zero.map_or(Ok(x), |zero| n.sub(x, n.cast(zero, DType::F32)?))?, scale)
}

/// Rounds `steps`, adds the zero point, and saturates.
fn saturate(n: &Node, steps: ValueId, zero: Option<ValueId>, dtype: DType) -> Result<ValueId> {
    let (min, max) = match dtype {
        DType::U8 => (0.0, 255.0),
        DType::I8 => (-128.0, 127.0),
        _ => bail!(Unsupported, "quantising to {dtype} is not supported"),
    };
    let shifted = n.plus(n.unary(Unary::Round, steps)?, zero.map(|zero| n.cast(zero, DType::F32)).transpose()?)?;
    n.cast(n.unary(Unary::Clip { min, max }, shifted)?, dtype)
}

/// The real numbers that input `index` stands for, whose one scale and zero point follow it.
fn real(n: &Node, index: usize) -> Result<ValueId> {
    let zero = n.optional(index + 2)?.map(|zero| n.scalar(zero)).transpose()?;
    dequantize(n, n.input(index)?, n.scalar(n.input(index + 1)?)?, zero)
}

/// Quantises a result by the scale at input `scale` and the zero point after it.
fn requantize(n: &Node, y: ValueId, scale: usize) -> Result<ValueId> {
    let zero = n.optional(scale + 1)?.map(|zero| n.scalar(zero)).transpose()?;
    saturate(n, n.div(y, n.scalar(n.input(scale)?)?)?, zero, n.dtype(zero.unwrap_or(n.input(0)?)))
}

/// The scale and zero point of a QDQ node: for the tensor, for each position of an axis, or for each block of them.
fn qdq_parameters(n: &Node) -> Result<(ValueId, Option<ValueId>)> {
    let x = n.input(0)?;
    let axis = n.int_or("axis", 1)?;
    let block = n.int_or("block_size", 0)?;
    ensure!(block >= 0, InvalidModel, "block_size is negative");
    let shape = |parameter| match block {
        0 => spread(n, parameter, x, axis),
        _ => n.gather(parameter, axis, n.div(n.iota(n.dim(x, axis)?)?, block)?),
    };
    Ok((shape(n.input(1)?)?, n.optional(2)?.map(shape).transpose()?))
}

fn quantize_linear(n: &Node) -> Result<ValueId> {
    // It concerns only 8-bit floats.
    n.accept(&["saturate"]);
    let (scale, zero) = qdq_parameters(n)?;
    let stated = n.element_type("output_dtype")?.map(Type::exactly).transpose()?;
    let dtype = stated.or(zero.map(|zero| n.dtype(zero))).unwrap_or(DType::U8);
    let mut steps = n.div(n.cast(n.input(0)?, DType::F32)?, n.cast(scale, DType::F32)?)?;
    if n.element_type("precision")?.unwrap_or(n.typed(1)?.declared) == Type::F16 {
        steps = n.cast(n.cast(steps, DType::F16)?, DType::F32)?;
    }
    saturate(n, steps, zero, dtype)
}

fn dequantize_linear(n: &Node) -> Result<Vec<Binding>> {
    let (scale, zero) = qdq_parameters(n)?;
    let declared = n.element_type("output_dtype")?.unwrap_or(n.typed(1)?.declared);
    Ok(vec![Binding::new(dequantize(n, n.input(0)?, scale, zero)?, declared)])
}

/// `x` as `U8`, with the scale and the zero point that cover its range and 0.
fn quantize_dynamically(n: &Node, x: ValueId) -> Result<[ValueId; 3]> {
    let extreme = |kind| n.apply(Op::Reduce { kind, keep_axes: false }, &[x]);
    let low = n.min(extreme(Reduction::Min)?, 0.0)?;
    let high = n.max(extreme(Reduction::Max)?, 0.0)?;
    let scale = n.select(n.equal(low, high)?, 1.0, n.div(n.sub(high, low)?, 255.0)?)?;
    let zero = saturate(n, n.div(n.unary(Unary::Neg, low)?, scale)?, None, DType::U8)?;
    Ok([saturate(n, n.div(x, scale)?, Some(zero), DType::U8)?, scale, zero])
}

/// The `F32` product of two quantised matrices. Each is given as the inputs that hold it, its scale and its zero point.
pub fn real_product(n: &Node, a: [usize; 3], b: [usize; 3]) -> Result<ValueId> {
    let sums = n.cast(n.matmul(centered(n, a[0], a[2], -2)?, centered(n, b[0], b[2], -1)?)?, DType::F32)?;
    n.mul(sums, n.mul(spread(n, n.input(a[1])?, sums, -2)?, spread(n, n.input(b[1])?, sums, -1)?)?)
}

fn qlinear_matmul(n: &Node) -> Result<ValueId> {
    requantize(n, real_product(n, [0, 1, 2], [3, 4, 5])?, 6)
}

fn qlinear_conv(n: &Node) -> Result<ValueId> {
    let sums = conv(n, centered(n, 0, 2, 0)?, centered(n, 3, 5, 0)?, None)?;
    let sums = n.plus(sums, n.optional(8)?.map(|bias| n.along(bias, sums, 1)).transpose()?)?;
    let scale = n.mul(n.scalar(n.input(1)?)?, spread(n, n.input(4)?, sums, 1)?)?;
    requantize(n, dequantize(n, sums, scale, None)?, 6)
}

fn dynamic_quantize_matmul(n: &Node) -> Result<ValueId> {
    let [a, scale, zero] = quantize_dynamically(n, n.input(0)?)?;
    let sums = n.matmul(n.sub(n.cast(a, DType::I32)?, n.cast(zero, DType::I32)?)?, centered(n, 1, 3, -1)?)?;
    n.plus(dequantize(n, sums, n.mul(scale, n.input(2)?)?, None)?, n.optional(4)?)
}

fn qgemm(n: &Node) -> Result<ValueId> {
    let columns = if n.flag("transB", false)? { 0 } else { 1 };
    let sums = n.plus(gemm_product(n, centered(n, 0, 2, 0)?, centered(n, 3, 5, columns)?)?, n.optional(6)?)?;
    let scale = n.scaled(n.mul(n.input(1)?, n.input(4)?)?, n.float_or("alpha", 1.0)?)?;
    let y = dequantize(n, sums, scale, None)?;
    if n.optional(7)?.is_some() { requantize(n, y, 7) } else { Ok(y) }
}

fn qlinear_unary(n: &Node, function: Unary) -> Result<ValueId> {
    requantize(n, n.unary(function, real(n, 0)?)?, 3)
}

fn qlinear_softmax(n: &Node) -> Result<ValueId> {
    let opset = required("opset", n.int("opset")?)?;
    let axis = n.int_or("axis", -1)?;
    requantize(n, softmax_over(n, real(n, 0)?, axis, opset)?, 3)
}

fn qlinear_pool(n: &Node, pool: impl Fn(ValueId) -> Result<ValueId>) -> Result<ValueId> {
    let channels = if n.flag("channels_last", false)? { -1 } else { 1 };
    requantize(n, n.move_axis(pool(n.move_axis(real(n, 0)?, channels, 1)?)?, 1, channels)?, 3)
}

fn qlinear_concat(n: &Node) -> Result<ValueId> {
    let parts = (2..n.input_count()).step_by(3).map(|index| real(n, index)).collect::<Result<Vec<_>>>()?;
    requantize(n, n.concat(required("axis", n.int("axis")?)?, &parts)?, 0)
}
