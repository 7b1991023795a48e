//! Elementwise operators: arithmetic, logic and comparisons.

use std::cmp::Ordering;
use std::f32::consts::{LOG2_E, LOG10_E};

use super::lowering::Lowering::One;
use super::lowering::OperatorTable;
use crate::error::Result;
use crate::format::paddle::node::PaddleNode;
use crate::graph::{Binary, Unary, ValueId};
use crate::tensor::DType;

pub const OPERATORS: OperatorTable = &[
    ("abs", "X", One(|n| exact(n, Unary::Abs))),
    ("acos", "X", One(|n| unary(n, Unary::Acos))),
    ("acosh", "X", One(|n| unary(n, Unary::Acosh))),
    ("add/elementwise_add", "X Y", One(|n| binary(n, Binary::Add))),
    ("add_n/sum", "X", One(add_all)),
    ("asin", "X", One(|n| unary(n, Unary::Asin))),
    ("asinh", "X", One(|n| unary(n, Unary::Asinh))),
    ("atan", "X", One(|n| unary(n, Unary::Atan))),
    ("atan2", "X1 X2", One(atan2)),
    ("atanh", "X", One(|n| unary(n, Unary::Atanh))),
    ("bitwise_and", "X Y", One(|n| binary(n, Binary::And))),
    ("bitwise_not", "X", One(bitwise_not)),
    ("bitwise_or", "X Y", One(|n| binary(n, Binary::Or))),
    ("bitwise_xor", "X Y", One(|n| binary(n, Binary::Xor))),
    ("ceil", "X", One(|n| rounded(n, Unary::Ceil))),
    ("clip", "X Min|min Max|max", One(clip)),
    ("cos", "X", One(|n| unary(n, Unary::Cos))),
    ("cosh", "X", One(|n| unary(n, Unary::Cosh))),
    ("divide/elementwise_div", "X Y", One(|n| binary(n, Binary::Div))),
    ("elementwise_pow", "X Y", One(|n| on_two_operands(n, &|base, exponent| pow(n, base, exponent)))),
    ("equal", "X Y", One(|n| binary(n, Binary::Equal))),
    ("erf", "X", One(|n| unary(n, Unary::Erf))),
    ("exp", "X", One(|n| unary(n, Unary::Exp))),
    ("expm1", "X", One(|n| n.sub(unary(n, Unary::Exp)?, 1.0))),
    ("floor", "X", One(|n| rounded(n, Unary::Floor))),
    ("floor_divide/elementwise_floordiv", "X Y", One(|n| on_two_operands(n, &|a, b| floor_divide(n, a, b)))),
    ("greater_equal", "X Y", One(|n| on_two_operands(n, &|a, b| n.less_or_equal(b, a)))),
    ("greater_than", "X Y", One(|n| on_two_operands(n, &|a, b| n.less(b, a)))),
    ("isfinite/isfinite_v2", "X", One(|n| n.less(unary(n, Unary::Abs)?, f32::INFINITY))),
    ("isinf/isinf_v2", "X", One(|n| n.equal(unary(n, Unary::Abs)?, f32::INFINITY))),
    ("isnan/isnan_v2", "X", One(|n| unary(n, Unary::IsNan))),
    ("lerp", "X Y Weight", One(lerp)),
    ("less_equal", "X Y", One(|n| binary(n, Binary::LessOrEqual))),
    ("less_than", "X Y", One(|n| binary(n, Binary::Less))),
    ("log", "X", One(|n| unary(n, Unary::Log))),
    ("log10", "X", One(|n| n.mul(unary(n, Unary::Log)?, LOG10_E))),
    ("log1p", "X", One(|n| on_floats(n, &|x| n.log(n.add(x, 1.0)?)))),
    ("log2", "X", One(|n| n.mul(unary(n, Unary::Log)?, LOG2_E))),
    ("logical_and", "X Y", One(|n| logical(n, Binary::And))),
    ("logical_not", "X", One(|n| n.unary(Unary::Not, n.cast(n.input(0)?, DType::Bool)?))),
    ("logical_or", "X Y", One(|n| logical(n, Binary::Or))),
    ("logical_xor", "X Y", One(|n| logical(n, Binary::Xor))),
    ("masked_fill/", "X Mask Value", One(masked_fill)),
    ("maximum/elementwise_max", "X Y", One(|n| binary(n, Binary::Max))),
    ("minimum/elementwise_min", "X Y", One(|n| binary(n, Binary::Min))),
    ("multiply/elementwise_mul", "X Y", One(|n| binary(n, Binary::Mul))),
    ("not_equal", "X Y", One(|n| n.unary(Unary::Not, binary(n, Binary::Equal)?))),
    ("pow", "X FactorTensor|factor|y", One(|n| pow(n, n.input(0)?, n.number(1, DType::F64)?))),
    ("reciprocal", "X", One(|n| unary(n, Unary::Reciprocal))),
    ("remainder/elementwise_mod", "X Y", One(|n| binary(n, Binary::Mod))),
    ("round", "X", One(round)),
    ("rsqrt", "X", One(|n| n.unary(Unary::Reciprocal, unary(n, Unary::Sqrt)?))),
    ("scale", "X ScaleTensor|scale BiasTensor|bias", One(scale)),
    ("sign", "X", One(|n| exact(n, Unary::Sign))),
    ("sin", "X", One(|n| unary(n, Unary::Sin))),
    ("sinh", "X", One(|n| unary(n, Unary::Sinh))),
    ("sqrt", "X", One(|n| unary(n, Unary::Sqrt))),
    ("square", "X", One(|n| n.mul(n.input(0)?, n.input(0)?))),
    ("subtract/elementwise_sub", "X Y", One(|n| binary(n, Binary::Sub))),
    ("tan", "X", One(|n| unary(n, Unary::Tan))),
    ("trunc", "X", One(trunc)),
    ("where", "Condition X Y", One(|n| select(n, n.input(0)?, n.input(1)?, n.input(2)?))),
];

/// Applies a float `function` to operand 0, which is cast first if it holds integers.
pub fn on_floats(n: &PaddleNode, function: &dyn Fn(ValueId) -> Result<ValueId>) -> Result<ValueId> {
    n.on_elements(&|x| function(n.as_float(x)?))
}

pub fn unary(n: &PaddleNode, function: Unary) -> Result<ValueId> {
    on_floats(n, &|x| n.unary(function, x))
}

/// Applies a `function` that also works on integers.
fn exact(n: &PaddleNode, function: Unary) -> Result<ValueId> {
    n.unary(function, n.input(0)?)
}

fn bitwise_not(n: &PaddleNode) -> Result<ValueId> {
    let x = n.input(0)?;
    n.binary(Binary::Xor, x, n.cast(n.literal(-1), n.dtype(x))?)
}

fn lerp(n: &PaddleNode) -> Result<ValueId> {
    let [x, y, weight] = n.inputs()?;
    n.add(x, n.mul(weight, n.sub(y, x)?)?)
}

fn rounded(n: &PaddleNode, function: Unary) -> Result<ValueId> {
    if n.dtype(n.input(0)?).is_float() { unary(n, function) } else { n.input(0) }
}

fn trunc(n: &PaddleNode) -> Result<ValueId> {
    n.select(on_floats(n, &|x| n.less(x, 0.0))?, rounded(n, Unary::Ceil)?, rounded(n, Unary::Floor)?)
}

fn round(n: &PaddleNode) -> Result<ValueId> {
    match n.int_or("decimals", 0)?.clamp(-38, 38) {
        0 => rounded(n, Unary::Round),
        decimals => {
            let factor = 10_f32.powi(decimals as i32);
            let rounded = on_floats(n, &|x| n.div(n.unary(Unary::Round, n.mul(x, factor)?)?, factor))?;
            n.cast(rounded, n.dtype(n.input(0)?))
        }
    }
}

/// Applies `function` to two operands, promoted to the wider of their types. If the node has an `axis`, the operand of
/// lower rank broadcasts against the other's axes from there on, instead of the last axes.
fn on_two_operands(n: &PaddleNode, function: &dyn Fn(ValueId, ValueId) -> Result<ValueId>) -> Result<ValueId> {
    let [mut a, mut b] = n.inputs()?;
    if let axis @ 0.. = n.int_or("axis", -1)? {
        match n.rank(a)?.cmp(&n.rank(b)?) {
            Ordering::Less => a = align_at_axis(n, a, b, axis)?,
            Ordering::Equal => {}
            Ordering::Greater => b = align_at_axis(n, b, a, axis)?,
        }
    }
    let width = |&dtype: &DType| (dtype.is_float(), dtype.size(), dtype != DType::Bool);
    let dtype = std::cmp::max_by_key(n.dtype(a), n.dtype(b), width);
    n.on_broadcast(&[n.cast(a, dtype)?, n.cast(b, dtype)?], &|operands| function(operands[0], operands[1]))
}

/// Adds or removes trailing axes of `x`, so that its first axis lines up with `axis` of `other`.
fn align_at_axis(n: &PaddleNode, x: ValueId, other: ValueId, axis: i64) -> Result<ValueId> {
    let rank = n.rank(x)? as i64;
    let wanted = (n.rank(other)? - n.axis(other, axis)?) as i64;
    match rank.cmp(&wanted) {
        Ordering::Less => n.unsqueeze(x, Vec::from_iter(rank..wanted)),
        Ordering::Equal => Ok(x),
        Ordering::Greater => n.squeeze(x, Vec::from_iter(wanted..rank)),
    }
}

fn binary(n: &PaddleNode, function: Binary) -> Result<ValueId> {
    on_two_operands(n, &|a, b| match (n.dtype(a), function) {
        (DType::Bool, Binary::Mul) => n.and(a, b),
        (DType::Bool, Binary::Add) => n.or(a, b),
        _ => n.binary(function, a, b),
    })
}

fn add_all(n: &PaddleNode) -> Result<ValueId> {
    let terms = n.some_tensors(0)?;
    terms[1..].iter().try_fold(terms[0], |sum, &term| n.add(sum, term))
}

fn logical(n: &PaddleNode, function: Binary) -> Result<ValueId> {
    on_two_operands(n, &|a, b| n.binary(function, n.cast(a, DType::Bool)?, n.cast(b, DType::Bool)?))
}

fn select(n: &PaddleNode, condition: ValueId, a: ValueId, b: ValueId) -> Result<ValueId> {
    n.select(n.cast(condition, DType::Bool)?, a, b)
}

fn masked_fill(n: &PaddleNode) -> Result<ValueId> {
    let [x, mask, fill] = n.inputs()?;
    select(n, mask, n.cast(fill, n.dtype(x))?, x)
}

fn floor_divide(n: &PaddleNode, a: ValueId, b: ValueId) -> Result<ValueId> {
    let is_float = matches!(n.dtype(a), DType::F32 | DType::F64);
    // Shape inference can follow a plain division of sizes, but not the correction that negative numbers need.
    if !is_float && n.is_non_negative(a) && n.is_non_negative(b) {
        return n.div(a, b);
    }
    let remainder = n.binary(Binary::Mod, a, b)?;
    let quotient = n.div(n.sub(a, remainder)?, b)?;
    if is_float { n.unary(Unary::Round, quotient) } else { Ok(quotient) }
}

fn pow(n: &PaddleNode, base: ValueId, exponent: ValueId) -> Result<ValueId> {
    match n.dtype(base) {
        float @ (DType::F32 | DType::F64) => n.binary(Binary::Pow, base, n.cast(exponent, float)?),
        dtype => n.cast(n.integer_power(n.cast(base, DType::I64)?, n.cast(exponent, DType::I64)?)?, dtype),
    }
}

fn atan2(n: &PaddleNode) -> Result<ValueId> {
    n.atan2(n.as_float(n.input(0)?)?, n.as_float(n.input(1)?)?)
}

fn clip(n: &PaddleNode) -> Result<ValueId> {
    let x = n.input(0)?;
    let low = n.number(1, DType::F32)?;
    let high = n.number(2, DType::F32)?;
    if n.dtype(x) == DType::F32
        && let Some(min) = n.known_float(low)
        && let Some(max) = n.known_float(high)
    {
        return unary(n, Unary::Clip { min, max });
    }
    // Paddle writes an absent bound as an extreme value, which would wrap around in a narrower integer type.
    let widest = if n.dtype(x).size() == 8 { i64::MAX as f32 } else { i32::MAX as f32 };
    let bounded = |x, function, index, bound| match n.known_float(bound) {
        Some(bound) if !n.dtype(x).is_float() && bound.abs() >= widest => Ok(x),
        _ => n.binary(function, x, n.number(index, n.dtype(x))?),
    };
    bounded(bounded(x, Binary::Max, 1, low)?, Binary::Min, 2, high)
}

/// `x * scale + bias`. Python's `x + 1` and `x * 2` both become this operator, so a neutral step is left out.
fn scale(n: &PaddleNode) -> Result<ValueId> {
    let dtype = n.dtype(n.input(0)?);
    let step = |x, function, index, neutral: f64| match n.optional(index)? {
        Some(term) if !n.known(term).is_some_and(|known| known.iter_f64().eq([neutral])) => {
            n.binary(function, x, n.number(index, dtype)?)
        }
        _ => Ok(x),
    };
    n.on_elements(&|x| match n.flag("bias_after_scale", true)? {
        true => step(step(x, Binary::Mul, 1, 1.0)?, Binary::Add, 2, 0.0),
        false => step(step(x, Binary::Add, 2, 0.0)?, Binary::Mul, 1, 1.0),
    })
}
