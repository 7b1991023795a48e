//! Elementwise operators: arithmetic, logic, comparisons and activations.

use super::codes::scaled_sums;
use super::lowering::Lowering::One;
use super::lowering::OperatorTable;
use crate::collections::CollectSmall;
use crate::error::{Result, ensure};
use crate::format::onnx::node::{OnnxNode, required};
use crate::graph::{Binary, Op, Unary, ValueId};
use crate::tensor::{DType, Tensor};

pub const OPERATORS: OperatorTable = &[
    ("Abs", One(|n| unary(n, Unary::Abs))),
    ("Acos", One(|n| unary(n, Unary::Acos))),
    ("Acosh", One(|n| unary(n, Unary::Acosh))),
    ("Add", One(|n| binary(n, Binary::Add))),
    ("And", One(|n| binary(n, Binary::And))),
    ("Asin", One(|n| unary(n, Unary::Asin))),
    ("Asinh", One(|n| unary(n, Unary::Asinh))),
    ("Atan", One(|n| unary(n, Unary::Atan))),
    ("Atanh", One(|n| unary(n, Unary::Atanh))),
    ("BitShift", One(bit_shift)),
    ("BitwiseAnd", One(|n| binary(n, Binary::And))),
    ("BitwiseNot", One(bitwise_not)),
    ("BitwiseOr", One(|n| binary(n, Binary::Or))),
    ("BitwiseXor", One(|n| binary(n, Binary::Xor))),
    ("Ceil", One(|n| unary(n, Unary::Ceil))),
    ("Celu", One(|n| n.celu(n.input(0)?, n.float_or("alpha", 1.0)?))),
    ("Clip", One(clip)),
    ("Cos", One(|n| unary(n, Unary::Cos))),
    ("Cosh", One(|n| unary(n, Unary::Cosh))),
    ("Div", One(|n| binary(n, Binary::Div))),
    ("Elu", One(|n| unary(n, Unary::Elu { alpha: n.float_or("alpha", 1.0)? }))),
    ("Equal", One(|n| binary(n, Binary::Equal))),
    ("Erf", One(|n| unary(n, Unary::Erf))),
    ("Exp", One(|n| unary(n, Unary::Exp))),
    ("Floor", One(|n| unary(n, Unary::Floor))),
    ("Gelu", One(|n| unary(n, n.choice("approximate", &[("none", Unary::Gelu), ("tanh", Unary::GeluTanh)])?))),
    ("Greater", One(|n| swapped(n, Binary::Less))),
    ("GreaterOrEqual", One(|n| swapped(n, Binary::LessOrEqual))),
    ("HardSigmoid", One(hard_sigmoid)),
    ("HardSwish", One(|n| unary(n, Unary::HardSwish { alpha: 1.0 / 6.0, beta: 0.5 }))),
    ("IsInf", One(is_inf)),
    ("IsNaN", One(|n| unary(n, Unary::IsNan))),
    ("LeakyRelu", One(|n| unary(n, Unary::LeakyRelu { alpha: n.float_or("alpha", 0.01)? }))),
    ("Less", One(|n| binary(n, Binary::Less))),
    ("LessOrEqual", One(|n| binary(n, Binary::LessOrEqual))),
    ("Log", One(|n| unary(n, Unary::Log))),
    ("Max", One(|n| variadic(n, Binary::Max))),
    ("Mean", One(|n| n.div(variadic(n, Binary::Add)?, n.input_count() as f32))),
    ("Min", One(|n| variadic(n, Binary::Min))),
    ("Mish", One(|n| unary(n, Unary::Mish))),
    ("Mod", One(|n| binary(n, if n.flag("fmod", false)? { Binary::Rem } else { Binary::Mod }))),
    ("Mul", One(mul)),
    ("Neg", One(|n| unary(n, Unary::Neg))),
    ("Not", One(|n| unary(n, Unary::Not))),
    ("Or", One(|n| binary(n, Binary::Or))),
    ("PRelu", One(prelu)),
    ("Pow", One(pow)),
    ("Reciprocal", One(|n| unary(n, Unary::Reciprocal))),
    ("Relu", One(|n| unary(n, Unary::Relu))),
    ("Round", One(|n| unary(n, Unary::Round))),
    ("Selu", One(selu)),
    ("Shrink", One(shrink)),
    ("Sigmoid", One(|n| unary(n, Unary::Sigmoid))),
    ("Sign", One(|n| unary(n, Unary::Sign))),
    ("Sin", One(|n| unary(n, Unary::Sin))),
    ("Sinh", One(|n| unary(n, Unary::Sinh))),
    ("Softplus", One(|n| unary(n, Unary::Softplus))),
    ("Softsign", One(|n| n.div(n.input(0)?, n.add(unary(n, Unary::Abs)?, 1.0)?))),
    ("Sqrt", One(|n| unary(n, Unary::Sqrt))),
    ("Sub", One(|n| binary(n, Binary::Sub))),
    ("Sum", One(|n| variadic(n, Binary::Add))),
    ("Swish", One(|n| swish(n, 1.0))),
    ("Tan", One(|n| unary(n, Unary::Tan))),
    ("Tanh", One(|n| unary(n, Unary::Tanh))),
    ("ThresholdedRelu", One(thresholded_relu)),
    ("Where", One(|n| n.apply(Op::Select, &n.inputs::<3>()?))),
    ("Xor", One(|n| binary(n, Binary::Xor))),
];

fn unary(n: &OnnxNode, function: Unary) -> Result<ValueId> {
    n.unary(function, n.input(0)?)
}

fn binary(n: &OnnxNode, function: Binary) -> Result<ValueId> {
    n.apply(Op::Binary(function), &operands(n)?)
}

fn mul(n: &OnnxNode) -> Result<ValueId> {
    let [a, b] = operands(n)?;
    scaled_sums(n, [a, b])?.map_or_else(|| n.mul(a, b), Ok)
}

fn swapped(n: &OnnxNode, function: Binary) -> Result<ValueId> {
    let [a, b] = operands(n)?;
    n.binary(function, b, a)
}

/// The two operands. Before opset 7, `b` may broadcast against the axes of `a` from `axis` on, instead of the last
/// axes.
fn operands(n: &OnnxNode) -> Result<[ValueId; 2]> {
    let [a, b] = n.inputs()?;
    if n.opset >= 7 {
        return Ok([a, b]);
    }
    let broadcasts = n.flag("broadcast", false)?;
    let Some(axis) = n.int("axis")?.filter(|_| broadcasts) else { return Ok([a, b]) };
    let rank = n.rank(b)? as i64;
    let wanted_rank = (n.rank(a)? - n.axis(a, axis)?) as i64;
    Ok([a, n.unsqueeze(b, Vec::from_iter(rank..wanted_rank))?])
}

fn variadic(n: &OnnxNode, function: Binary) -> Result<ValueId> {
    n.all_inputs()?[1..].iter().try_fold(n.input(0)?, |a, &b| n.binary(function, a, b))
}

fn bitwise_not(n: &OnnxNode) -> Result<ValueId> {
    let x = n.input(0)?;
    n.binary(Binary::Xor, x, n.cast(n.literal(-1), n.dtype(x))?)
}

fn bit_shift(n: &OnnxNode) -> Result<ValueId> {
    let [x, bits] = n.inputs()?;
    ensure!(n.dtype(x) == DType::U8, Unsupported, "only u8 can be shifted");
    required("direction", n.string("direction")?)?;
    let function = n.choice("direction", &[("LEFT", Binary::Mul), ("RIGHT", Binary::Div)])?;
    let powers = n.constant(Tensor::vector((0..=8).map(|bits| 1_i32 << bits).collect_small()));
    let bits = n.min(n.cast(bits, DType::I64)?, 8)?;
    let factor = n.gather(powers, 0, bits)?;
    let shifted = n.binary(function, n.cast(x, DType::I32)?, factor)?;
    n.cast(shifted, DType::U8)
}

fn clip(n: &OnnxNode) -> Result<ValueId> {
    if n.opset < 11 {
        return unary(n, Unary::Clip { min: n.float_or("min", f32::MIN)?, max: n.float_or("max", f32::MAX)? });
    }
    let x = n.input(0)?;
    let low = n.optional(1)?;
    let high = n.optional(2)?;
    let known = |bound: Option<ValueId>, default| bound.map_or(Some(default), |bound| n.known_float(bound));
    if n.dtype(x) == DType::F32
        && let Some(min) = known(low, f32::NEG_INFINITY)
        && let Some(max) = known(high, f32::INFINITY)
    {
        return n.unary(Unary::Clip { min, max }, x);
    }
    let raised = low.map_or(Ok(x), |low| n.max(x, n.as_scalar(low)?))?;
    high.map_or(Ok(raised), |high| n.min(raised, n.as_scalar(high)?))
}

fn hard_sigmoid(n: &OnnxNode) -> Result<ValueId> {
    unary(n, Unary::HardSigmoid { alpha: n.float_or("alpha", 0.2)?, beta: n.float_or("beta", 0.5)? })
}

fn is_inf(n: &OnnxNode) -> Result<ValueId> {
    // A test that is switched off compares with NaN, which equals nothing.
    let test = |name, infinity| n.equal(n.input(0)?, if n.flag(name, true)? { infinity } else { f32::NAN });
    n.or(test("detect_positive", f32::INFINITY)?, test("detect_negative", f32::NEG_INFINITY)?)
}

fn prelu(n: &OnnxNode) -> Result<ValueId> {
    let [x, mut slope] = n.inputs()?;
    // Before opset 7, a vector has one slope for each channel.
    if n.opset < 7 && n.rank(slope)? == 1 && n.rank(x)? > 2 {
        slope = n.align_to_axis(slope, x, 1)?;
    }
    match n.dtype(x) {
        DType::F32 | DType::F64 => n.binary(Binary::PRelu, x, slope),
        _ => n.select(n.less(x, n.scalar_like(x, 0.0)?)?, n.mul(x, slope)?, x),
    }
}

fn pow(n: &OnnxNode) -> Result<ValueId> {
    let [base, exponent] = operands(n)?;
    let float_power = |float| n.binary(Binary::Pow, n.cast(base, float)?, n.cast(exponent, float)?);
    let dtype = n.dtype(base);
    if dtype.is_float() {
        return float_power(dtype);
    }
    let exact = n.integer_power(n.cast(base, DType::I64)?, n.cast(exponent, DType::I64)?)?;
    let exact = n.cast(exact, dtype)?;
    if !n.dtype(exponent).is_float() {
        return Ok(exact);
    }
    let is_whole = n.equal(n.unary(Unary::Floor, exponent)?, exponent)?;
    let approximate = n.cast(float_power(n.dtype(exponent))?, dtype)?;
    n.select(is_whole, exact, approximate)
}

fn selu(n: &OnnxNode) -> Result<ValueId> {
    let elu = unary(n, Unary::Elu { alpha: n.float_or("alpha", 1.673_263_2)? })?;
    n.mul(elu, n.float_or("gamma", 1.050_701)?)
}

fn thresholded_relu(n: &OnnxNode) -> Result<ValueId> {
    let x = n.input(0)?;
    n.select(n.less(n.float_or("alpha", 1.0)?, x)?, x, 0.0)
}

fn shrink(n: &OnnxNode) -> Result<ValueId> {
    let given = n.input(0)?;
    let bias = n.float_or("bias", 0.0)?;
    let limit = n.float_or("lambd", 0.5)?;
    n.cast(n.shrink(n.as_float(given)?, bias, limit)?, n.dtype(given))
}

pub fn swish(n: &OnnxNode, default_alpha: f32) -> Result<ValueId> {
    n.swish(n.input(0)?, n.float_or("alpha", default_alpha)?)
}
