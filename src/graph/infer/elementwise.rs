//! The shape rules of elementwise operators, which also propagate the integers of shape arithmetic.

use super::operands::*;
use crate::collections::CollectSmall;
use crate::error::{Result, ensure};
use crate::graph::{Binary, Dim, Fact, Symbols, Unary};
use crate::tensor::DType;

pub fn unary(operands: &mut Operands, function: Unary) -> Result<Fact> {
    let types = match function {
        Unary::Abs | Unary::Neg | Unary::Sign | Unary::Relu => NUMBER,
        Unary::Not => BOOL,
        Unary::Quantize(quantization) => {
            ensure!(quantization.is_valid(), InvalidInput, "{quantization:?} is no quantisation to 8 bits");
            &[DType::F32]
        }
        _ => FLOAT,
    };
    let x = operands.typed(0, types)?;
    let dtype = if function == Unary::IsNan { DType::Bool } else { x.dtype };
    Ok(propagate(operands, dtype, x.shape.clone(), &[x], &|_, dims| match (function, dims[0]) {
        (Unary::Abs | Unary::Relu, x) if x.is_size() => Some(x),
        (Unary::Abs | Unary::Neg, x) => x.value()?.checked_neg().map(Dim::Fixed),
        (Unary::Not, x) => Some(truth(x.value()? == 0)),
        _ => None,
    }))
}

pub fn binary(operands: &mut Operands, function: Binary) -> Result<Fact> {
    let a = operands.typed(0, operand_types(function))?;
    let b = operands.typed(1, &[a.dtype])?;
    let shape = operands.broadcast(a.shape.as_deref(), b.shape.as_deref())?;
    let dtype = if compares(function) { DType::Bool } else { a.dtype };
    Ok(propagate(operands, dtype, shape, &[a, b], &|symbols, dims| match (dims[0], dims[1]) {
        (Dim::Fixed(a), Dim::Fixed(b)) => compute(function, a, b).map(Dim::Fixed),
        (a, b) => simplify(function, a, b, symbols),
    }))
}

pub fn select(operands: &mut Operands) -> Result<Fact> {
    let condition = operands.typed(0, BOOL)?;
    let a = operands.get(1)?;
    let b = operands.typed(2, &[a.dtype])?;
    let shape = operands.broadcast(a.shape.as_deref(), b.shape.as_deref())?;
    let shape = operands.broadcast(condition.shape.as_deref(), shape.as_deref())?;
    Ok(propagate(operands, a.dtype, shape, &[condition, a, b], &|_, dims| match *dims {
        [Dim::Fixed(0), _, b] => Some(b),
        [Dim::Fixed(_), a, _] => Some(a),
        [_, a, b] if a == b => Some(a),
        _ => None,
    }))
}

/// A size is taken to fit in an `I32`, as a model that casts it to one does.
pub fn cast(operands: &mut Operands, dtype: DType) -> Result<Fact> {
    let x = operands.get(0)?;
    Ok(propagate(operands, dtype, x.shape.clone(), &[x], &|_, dims| match (dtype, dims[0]) {
        (DType::Bool, x) => Some(truth(x.value()? != 0)),
        (DType::I32, x) => (x.is_size() || x.value().is_some()).then_some(x),
        (_, x) => Some(x),
    }))
}

pub fn operand_types(function: Binary) -> &'static [DType] {
    match function {
        Binary::Pow | Binary::PRelu => FLOAT,
        Binary::And | Binary::Or | Binary::Xor => BITS,
        Binary::Equal => ANY,
        _ => NUMBER,
    }
}

pub fn compares(function: Binary) -> bool {
    matches!(function, Binary::Equal | Binary::Less | Binary::LessOrEqual)
}

/// Computes an element of the output from one element of each input.
type ElementRule<'a> = &'a dyn Fn(&mut Symbols, &[Dim]) -> Option<Dim>;

/// Describes the output, with `rule` applied to the inputs' elements if any of them are known. Where `rule` gives
/// `None`, or a value that would wrap, the element is unknown.
fn propagate(operands: &mut Operands, dtype: DType, shape: Shape, inputs: &[&Fact], rule: ElementRule) -> Fact {
    let fact = output(dtype, shape);
    let Some(count) = length(&fact).filter(|&count| count <= MAX_TRACKED && !dtype.is_float()) else { return fact };
    if inputs.iter().all(|input| elements(input).is_none()) {
        return fact;
    }
    let lists: Vec<_> = inputs.iter().map(|input| operands.entries(input).unwrap_or_default()).collect_small();
    if lists.iter().any(|list| list.len() != 1 && list.len() != count) {
        return fact;
    }
    let fits = |dim: &Dim| dtype != DType::I32 || dim.value().is_none_or(|value| i32::try_from(value).is_ok());
    let results = (0..count).map(|index| {
        let arguments: Vec<_> = lists.iter().map(|list| list[index % list.len()]).collect_small();
        let result = rule(operands.symbols, &arguments);
        result.filter(fits).unwrap_or_else(|| operands.symbols.signed())
    });
    tracked(dtype, fact.shape, Some(results.collect_small()))
}

fn compute(function: Binary, a: i64, b: i64) -> Option<i64> {
    match function {
        Binary::Add => a.checked_add(b),
        Binary::Sub => a.checked_sub(b),
        Binary::Mul => a.checked_mul(b),
        Binary::Div => a.checked_div(b),
        Binary::Rem => a.checked_rem(b),
        Binary::Mod => a.checked_rem(b).map(|rest| if rest != 0 && (rest < 0) != (b < 0) { rest + b } else { rest }),
        Binary::Min => Some(a.min(b)),
        Binary::Max => Some(a.max(b)),
        Binary::Equal => Some((a == b).into()),
        Binary::Less => Some((a < b).into()),
        Binary::LessOrEqual => Some((a <= b).into()),
        Binary::And => Some(a & b),
        Binary::Or => Some(a | b),
        Binary::Xor => Some(a ^ b),
        Binary::Pow | Binary::PRelu => None,
    }
}

/// Computes `function` of two integers of which at least one is a symbol.
fn simplify(function: Binary, a: Dim, b: Dim, symbols: &mut Symbols) -> Option<Dim> {
    let sizes = a.is_size() && b.is_size();
    let below = |low: Dim, high: Dim| low.value().is_some_and(|low| low < 0) && high.is_size();
    match (function, a, b) {
        (Binary::Add, Dim::Fixed(0), other) | (Binary::Add | Binary::Sub, other, Dim::Fixed(0)) => Some(other),
        (Binary::Mul, ONE, other) | (Binary::Mul | Binary::Div, other, ONE) => Some(other),
        (Binary::Sub | Binary::Less, ..) if a == b => Some(Dim::Fixed(0)),
        (Binary::Equal | Binary::LessOrEqual, ..) if a == b => Some(truth(true)),
        (Binary::Min | Binary::Max, ..) if a == b => Some(a),
        (Binary::Equal, ..) if below(a, b) || below(b, a) => Some(truth(false)),
        (Binary::Less, _, Dim::Fixed(..=0)) if a.is_size() => Some(truth(false)),
        (Binary::LessOrEqual, Dim::Fixed(..=0), _) if b.is_size() => Some(truth(true)),
        (Binary::Mul, ..) if sizes => symbols.ratio(&[a, b], &[]),
        (Binary::Div, ..) if sizes => Some(symbols.ratio(&[a], &[b]).unwrap_or_else(|| symbols.fresh())),
        (Binary::Add | Binary::Min | Binary::Max | Binary::Rem | Binary::Mod, ..) if sizes => Some(symbols.fresh()),
        _ => None,
    }
}

fn truth(value: bool) -> Dim {
    Dim::Fixed(value.into())
}
