//! Functions of single elements: arithmetic, logic and comparisons.

use std::cmp::Ordering;
use std::f32::consts::{LOG2_E, LOG10_E};

use super::Lowering::One;
use super::Table;
use crate::error::Result;
use crate::format::paddle::node::Node;
use crate::graph::{Binary, Unary, ValueId};
use crate::tensor::DType;

pub const OPERATORS: Table = &[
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
    ("bitwise_not", "X", One(|n| n.binary(Binary::Xor, n.input(0)?, n.cast(n.value(-1), n.dtype(n.input(0)?))?))),
    ("bitwise_or", "X Y", One(|n| binary(n, Binary::Or))),
    ("bitwise_xor", "X Y", One(|n| binary(n, Binary::Xor))),
    ("ceil", "X", One(|n| rounded(n, Unary::Ceil))),
    ("clip", "X Min|min Max|max", One(clip)),
    ("cos", "X", One(|n| unary(n, Unary::Cos))),
    ("cosh", "X", One(|n| unary(n, Unary::Cosh))),
    ("divide/elementwise_div", "X Y", One(|n| binary(n, Binary::Div))),
    ("elementwise_pow", "X Y", One(|n| pair(n, |[base, exponent]| pow(n, base, exponent)))),
    ("equal", "X Y", One(|n| binary(n, Binary::Equal))),
    ("erf", "X", One(|n| unary(n, Unary::Erf))),
    ("exp", "X", One(|n| unary(n, Unary::Exp))),
    ("expm1", "X", One(|n| n.sub(unary(n, Unary::Exp)?, 1.0))),
    ("floor", "X", One(|n| rounded(n, Unary::Floor))),
    ("floor_divide/elementwise_floordiv", "X Y", One(|n| pair(n, |[a, b]| floor_divide(n, a, b)))),
    ("greater_equal", "X Y", One(|n| pair(n, |[a, b]| n.less_or_equal(b, a)))),
    ("greater_than", "X Y", One(|n| pair(n, |[a, b]| n.less(b, a)))),
    ("isfinite/isfinite_v2", "X", One(|n| n.less(unary(n, Unary::Abs)?, f32::INFINITY))),
    ("isinf/isinf_v2", "X", One(|n| n.equal(unary(n, Unary::Abs)?, f32::INFINITY))),
    ("isnan/isnan_v2", "X", One(|n| unary(n, Unary::IsNan))),
    ("lerp", "X Y Weight", One(|n| n.inputs().and_then(|[x, y, weight]| n.add(x, n.mul(weight, n.sub(y, x)?)?)))),
    ("less_equal", "X Y", One(|n| binary(n, Binary::LessOrEqual))),
    ("less_than", "X Y", One(|n| binary(n, Binary::Less))),
    ("log", "X", One(|n| unary(n, Unary::Log))),
    ("log10", "X", One(|n| n.mul(unary(n, Unary::Log)?, LOG10_E))),
    ("log1p", "X", One(|n| real(n, |x| n.unary(Unary::Log, n.add(x, 1.0)?)))),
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
    ("where", "Condition X Y", One(|n| n.inputs().and_then(|[condition, a, b]| choose(n, condition, a, b)))),
];

/// Applies a `function` of floats to operand 0, which may hold integers.
pub fn real(n: &Node, function: impl FnOnce(ValueId) -> Result<ValueId>) -> Result<ValueId> {
    n.on_elements(n.inputs()?, |[x]| function(n.float_of(x)?))
}

pub fn unary(n: &Node, function: Unary) -> Result<ValueId> {
    real(n, |x| n.unary(function, x))
}

fn exact(n: &Node, function: Unary) -> Result<ValueId> {
    n.unary(function, n.input(0)?)
}

fn rounded(n: &Node, function: Unary) -> Result<ValueId> {
    if n.dtype(n.input(0)?).is_float() { unary(n, function) } else { n.input(0) }
}

fn trunc(n: &Node) -> Result<ValueId> {
    n.select(real(n, |x| n.less(x, 0.0))?, rounded(n, Unary::Ceil)?, rounded(n, Unary::Floor)?)
}

fn round(n: &Node) -> Result<ValueId> {
    match n.int_or("decimals", 0)?.clamp(-38, 38) {
        0 => rounded(n, Unary::Round),
        decimals => {
            let factor = 10_f32.powi(decimals as i32);
            n.cast(real(n, |x| n.div(n.unary(Unary::Round, n.mul(x, factor)?)?, factor))?, n.dtype(n.input(0)?))
        }
    }
}

/// Applies `function` to two operands in the wider of their types. With an `axis`, the one of lower rank lines up with
/// the other's axes from there on, and not with its last ones.
fn pair(n: &Node, function: impl FnOnce([ValueId; 2]) -> Result<ValueId>) -> Result<ValueId> {
    let [mut a, mut b] = n.inputs()?;
    if let axis @ 0.. = n.int_or("axis", -1)?
        && n.rank(a)? != n.rank(b)?
    {
        let (long, short) = if n.rank(a)? < n.rank(b)? { (b, &mut a) } else { (a, &mut b) };
        let own = n.rank(*short)? as i64;
        let room = (n.rank(long)? - n.axis(long, axis)?) as i64;
        *short = match own.cmp(&room) {
            Ordering::Less => n.unsqueeze(*short, Vec::from_iter(own..room))?,
            Ordering::Equal => *short,
            Ordering::Greater => n.squeeze(*short, Vec::from_iter(room..own))?,
        };
    }
    let width = |&dtype: &DType| (dtype.is_float(), dtype.size(), dtype != DType::Bool);
    let dtype = std::cmp::max_by_key(n.dtype(a), n.dtype(b), width);
    n.on_elements([n.cast(a, dtype)?, n.cast(b, dtype)?], function)
}

fn binary(n: &Node, function: Binary) -> Result<ValueId> {
    pair(n, |[a, b]| match (n.dtype(a), function) {
        (DType::Bool, Binary::Mul) => n.and(a, b),
        (DType::Bool, Binary::Add) => n.or(a, b),
        _ => n.binary(function, a, b),
    })
}

fn add_all(n: &Node) -> Result<ValueId> {
    let terms = n.some_tensors(0)?;
    terms[1..].iter().try_fold(terms[0], |sum, &term| n.add(sum, term))
}

fn logical(n: &Node, function: Binary) -> Result<ValueId> {
    pair(n, |[a, b]| n.binary(function, n.cast(a, DType::Bool)?, n.cast(b, DType::Bool)?))
}

fn choose(n: &Node, condition: ValueId, a: ValueId, b: ValueId) -> Result<ValueId> {
    n.select(n.cast(condition, DType::Bool)?, a, b)
}

fn masked_fill(n: &Node) -> Result<ValueId> {
    let [x, mask, fill] = n.inputs()?;
    choose(n, mask, n.cast(fill, n.dtype(x))?, x)
}

/// The shape rules follow a plain division of sizes, and not the longer way that negative numbers need.
fn floor_divide(n: &Node, a: ValueId, b: ValueId) -> Result<ValueId> {
    match n.dtype(a) {
        DType::F32 | DType::F64 => n.unary(Unary::Round, n.div(n.sub(a, n.binary(Binary::Mod, a, b)?)?, b)?),
        _ if n.holds_sizes(a) && n.holds_sizes(b) => n.div(a, b),
        _ => n.div(n.sub(a, n.binary(Binary::Mod, a, b)?)?, b),
    }
}

fn pow(n: &Node, base: ValueId, exponent: ValueId) -> Result<ValueId> {
    match n.dtype(base) {
        float @ (DType::F32 | DType::F64) => n.binary(Binary::Pow, base, n.cast(exponent, float)?),
        dtype => n.cast(n.integer_power(n.cast(base, DType::I64)?, n.cast(exponent, DType::I64)?)?, dtype),
    }
}

fn atan2(n: &Node) -> Result<ValueId> {
    n.atan2(n.float_of(n.input(0)?)?, n.float_of(n.input(1)?)?)
}

fn clip(n: &Node) -> Result<ValueId> {
    let x = n.input(0)?;
    let [low, high] = [n.number(1, DType::F32)?, n.number(2, DType::F32)?];
    if let (DType::F32, Some(min), Some(max)) = (n.dtype(x), n.known_float(low), n.known_float(high)) {
        return unary(n, Unary::Clip { min, max });
    }
    // An absent bound is written as the end of a range, which a narrower integer would wrap.
    let widest = if n.dtype(x).size() == 8 { i64::MAX as f32 } else { i32::MAX as f32 };
    let bounded = |x, function, index, bound| match n.known_float(bound) {
        Some(bound) if !n.dtype(x).is_float() && bound.abs() >= widest => Ok(x),
        _ => n.binary(function, x, n.number(index, n.dtype(x))?),
    };
    bounded(bounded(x, Binary::Max, 1, low)?, Binary::Min, 2, high)
}

/// Python's `x + 1` and `x * 2` are both this, so the half that does nothing is left out.
fn scale(n: &Node) -> Result<ValueId> {
    let dtype = n.dtype(n.input(0)?);
    let step = |x, function, index, neutral: f64| match n.optional(index)? {
        Some(term) if !n.known(term).is_some_and(|known| known.iter_f64().eq([neutral])) => {
            n.binary(function, x, n.number(index, dtype)?)
        }
        _ => Ok(x),
    };
    n.on_elements(n.inputs()?, |[x]| match n.flag("bias_after_scale", true)? {
        true => step(step(x, Binary::Mul, 1, 1.0)?, Binary::Add, 2, 0.0),
        false => step(step(x, Binary::Add, 2, 0.0)?, Binary::Mul, 1, 1.0),
    })
}
