//! Functions of single elements: arithmetic, logic, comparisons and activations.

use super::Lowering::One;
use super::Table;
use crate::error::{Result, ensure};
use crate::format::onnx::node::{Node, required};
use crate::graph::{Binary, Op, Unary, ValueId};
use crate::tensor::{DType, Tensor};

pub const OPERATORS: Table = &[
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
    ("Greater", One(|n| operands(n).and_then(|[a, b]| n.less(b, a)))),
    ("GreaterOrEqual", One(|n| operands(n).and_then(|[a, b]| n.less_or_equal(b, a)))),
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
    ("Mul", One(|n| binary(n, Binary::Mul))),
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
    ("ThresholdedRelu", One(|n| n.select(n.less(n.float_or("alpha", 1.0)?, n.input(0)?)?, n.input(0)?, 0.0))),
    ("Where", One(|n| n.apply(Op::Select, &n.inputs::<3>()?))),
    ("Xor", One(|n| binary(n, Binary::Xor))),
];

fn unary(n: &Node, function: Unary) -> Result<ValueId> {
    n.unary(function, n.input(0)?)
}

fn binary(n: &Node, function: Binary) -> Result<ValueId> {
    n.apply(Op::Binary(function), &operands(n)?)
}

/// Before opset 7, `b` may line up with the axes of `a` from `axis` on, and not with its last ones.
fn operands(n: &Node) -> Result<[ValueId; 2]> {
    let [a, b] = n.inputs()?;
    if n.opset >= 7 {
        return Ok([a, b]);
    }
    let (true, Some(axis)) = (n.flag("broadcast", false)?, n.int("axis")?) else { return Ok([a, b]) };
    let own = n.rank(b)? as i64;
    let spanned = (n.rank(a)? - n.axis(a, axis)?) as i64;
    Ok([a, n.unsqueeze(b, Vec::from_iter(own..spanned))?])
}

fn variadic(n: &Node, function: Binary) -> Result<ValueId> {
    n.all_inputs()?[1..].iter().try_fold(n.input(0)?, |a, &b| n.binary(function, a, b))
}

fn bitwise_not(n: &Node) -> Result<ValueId> {
    let x = n.input(0)?;
    n.binary(Binary::Xor, x, n.cast(n.value(-1), n.dtype(x))?)
}

fn bit_shift(n: &Node) -> Result<ValueId> {
    let [x, bits] = n.inputs()?;
    ensure!(n.dtype(x) == DType::U8, Unsupported, "only u8 can be shifted");
    required("direction", n.string("direction")?)?;
    let function = n.choice("direction", &[("LEFT", Binary::Mul), ("RIGHT", Binary::Div)])?;
    let powers = n.constant(Tensor::vector((0..=8).map(|bits| 1_i32 << bits).collect()));
    let factor = n.gather(powers, 0, n.min(n.cast(bits, DType::I64)?, 8)?)?;
    n.cast(n.binary(function, n.cast(x, DType::I32)?, factor)?, DType::U8)
}

fn clip(n: &Node) -> Result<ValueId> {
    if n.opset < 11 {
        return unary(n, Unary::Clip { min: n.float_or("min", f32::MIN)?, max: n.float_or("max", f32::MAX)? });
    }
    let x = n.input(0)?;
    let low = n.optional(1)?;
    let high = n.optional(2)?;
    let known = |bound: Option<ValueId>, default| bound.map_or(Some(default), |bound| n.known_float(bound));
    if let (DType::F32, Some(min), Some(max)) = (n.dtype(x), known(low, f32::NEG_INFINITY), known(high, f32::INFINITY))
    {
        return n.unary(Unary::Clip { min, max }, x);
    }
    let raised = low.map_or(Ok(x), |low| n.max(x, n.scalar(low)?))?;
    high.map_or(Ok(raised), |high| n.min(raised, n.scalar(high)?))
}

fn hard_sigmoid(n: &Node) -> Result<ValueId> {
    unary(n, Unary::HardSigmoid { alpha: n.float_or("alpha", 0.2)?, beta: n.float_or("beta", 0.5)? })
}

fn is_inf(n: &Node) -> Result<ValueId> {
    // Nothing equals NaN.
    let test = |name, infinity| n.equal(n.input(0)?, if n.flag(name, true)? { infinity } else { f32::NAN });
    n.or(test("detect_positive", f32::INFINITY)?, test("detect_negative", f32::NEG_INFINITY)?)
}

fn prelu(n: &Node) -> Result<ValueId> {
    let [x, mut slope] = n.inputs()?;
    // Before broadcasting came in, a vector had one slope for each channel.
    if n.opset < 7 && n.rank(slope)? == 1 && n.rank(x)? > 2 {
        slope = n.along(slope, x, 1)?;
    }
    match n.dtype(x) {
        DType::F32 | DType::F64 => n.binary(Binary::PRelu, x, slope),
        _ => n.select(n.less(x, n.like(x, 0.0)?)?, n.mul(x, slope)?, x),
    }
}

fn pow(n: &Node) -> Result<ValueId> {
    let [base, exponent] = operands(n)?;
    let real = |float| n.binary(Binary::Pow, n.cast(base, float)?, n.cast(exponent, float)?);
    let dtype = n.dtype(base);
    if dtype.is_float() {
        return real(dtype);
    }
    let exact = n.cast(n.integer_power(n.cast(base, DType::I64)?, n.cast(exponent, DType::I64)?)?, dtype)?;
    if !n.dtype(exponent).is_float() {
        return Ok(exact);
    }
    n.select(n.equal(n.unary(Unary::Floor, exponent)?, exponent)?, exact, n.cast(real(n.dtype(exponent))?, dtype)?)
}

fn selu(n: &Node) -> Result<ValueId> {
    n.mul(unary(n, Unary::Elu { alpha: n.float_or("alpha", 1.673_263_2)? })?, n.float_or("gamma", 1.050_701)?)
}

fn shrink(n: &Node) -> Result<ValueId> {
    let given = n.input(0)?;
    let bias = n.float_or("bias", 0.0)?;
    let limit = n.float_or("lambd", 0.5)?;
    n.cast(n.shrink(n.float_of(given)?, bias, limit)?, n.dtype(given))
}

pub fn swish(n: &Node, default_alpha: f32) -> Result<ValueId> {
    n.swish(n.input(0)?, n.float_or("alpha", default_alpha)?)
}
