//! Evaluates pnnx's shape expressions, such as `-1,*(0h,2),+(1c,2)`. `0h` is the height of input 0.

use super::layer::{NamedAxis, NcnnLayer};
use super::tokens::quote;
use crate::collections::CollectSmall;
use crate::error::{Result, bail, ensure, error};
use crate::graph::{Binary, Unary, ValueId};
use crate::tensor::{DType, Tensor};

/// The longest expression, in bytes. ncnn itself reads only 255.
const MAX_LENGTH: usize = 4096;

/// The entries of the list in parameter `id`, each an `I64` vector of one element, or `None` if there is no list.
pub fn evaluate(l: &NcnnLayer, id: u8) -> Result<Option<Vec<ValueId>>> {
    let Some(text) = l.params.text(id)? else { return Ok(None) };
    // pnnx may connect inputs that the expression does not use.
    l.all_inputs()?;
    entries(l, text).map(Some).map_err(|error| error.context(format_args!("expression {}", quote(text))))
}

/// The number of entries in the list `text`.
pub fn length(text: &str) -> usize {
    let depths = text.chars().scan(0, |depth, character| {
        *depth += i64::from(character == '(') - i64::from(character == ')');
        Some((character, *depth))
    });
    1 + depths.filter(|&(character, depth)| character == ',' && depth == 0).count()
}

/// Every function has a fixed number of arguments, so the words are read from the right and the brackets skipped.
fn entries(l: &NcnnLayer, text: &str) -> Result<Vec<ValueId>> {
    ensure!(text.len() <= MAX_LENGTH, Unsupported, "it is longer than the limit of {MAX_LENGTH} bytes");
    let mut stack = Vec::new();
    for word in text.rsplit(['(', ')', ',']).map(str::trim).filter(|word| !word.is_empty()) {
        let mut argument = || stack.pop().ok_or_else(|| error!(InvalidModel, "{} lacks an argument", quote(word)));
        let value = match operand(l, word)? {
            Some(value) => value,
            None => call(l, word, &mut argument)?,
        };
        stack.push(value);
    }
    ensure!(stack.len() == length(text), InvalidModel, "its brackets do not fit its functions");
    stack.into_iter().rev().map(|value| l.cast(value, DType::I64)).collect_small()
}

/// Evaluates a size such as `0w`, or a number. A whole number is an integer, even if it is written as `2.0`.
fn operand(l: &NcnnLayer, word: &str) -> Result<Option<ValueId>> {
    if let &[index @ b'0'..=b'9', letter @ (b'n' | b'c' | b'd' | b'h' | b'w')] = word.as_bytes() {
        let x = l.input(usize::from(index - b'0'))?;
        let name = b"cdhw".iter().position(|&other| other == letter);
        return match name {
            Some(name) => l.named_axis_size(x, NamedAxis::all(4)[name]).map(Some),
            None => l.dim(x, 0).map(Some),
        };
    }
    Ok(word.parse::<f64>().ok().map(|number| match number as i32 {
        whole if f64::from(whole) == number => l.literal([i64::from(whole)]),
        _ => l.constant(Tensor::vector(vec![number as f32])),
    }))
}

fn call(l: &NcnnLayer, name: &str, argument: &mut dyn FnMut() -> Result<ValueId>) -> Result<ValueId> {
    use Unary::*;
    #[rustfmt::skip]
const FLOAT_FUNCTIONS: &[(&str, Unary)] = &[
        ("acos", Acos), ("acosh", Acosh), ("asin", Asin), ("asinh", Asinh), ("atan", Atan), ("atanh", Atanh),
        ("cos", Cos), ("cosh", Cosh), ("erf", Erf), ("exp", Exp), ("log", Log), ("reciprocal", Reciprocal),
        ("sin", Sin), ("sinh", Sinh), ("sqrt", Sqrt), ("tan", Tan), ("tanh", Tanh),
    ];
    let a = argument()?;
    let as_float = || l.cast(a, DType::F32);
    if let Some(&(_, function)) = FLOAT_FUNCTIONS.iter().find(|(other, _)| *other == name) {
        return l.unary(function, as_float()?);
    }
    match name {
        "abs" => l.abs(a),
        "neg" => l.unary(Neg, a),
        "sign" => l.unary(Sign, a),
        "square" => l.mul(a, a),
        "log10" => l.div(l.log(as_float()?)?, std::f32::consts::LN_10),
        "rsqrt" => l.unary(Reciprocal, l.sqrt(as_float()?)?),
        "trunc" | "ceil" | "floor" | "round" if l.dtype(a) == DType::I64 => Ok(a),
        "trunc" => l.cast(a, DType::I64),
        "ceil" => l.cast(l.unary(Ceil, a)?, DType::I64),
        "floor" => l.cast(l.unary(Floor, a)?, DType::I64),
        // Ties round away from zero.
        "round" => l.cast(l.add(a, l.mul(l.unary(Sign, a)?, 0.5)?)?, DType::I64),
        _ => call_with_two(l, name, a, argument),
    }
}

fn call_with_two(
    l: &NcnnLayer,
    name: &str,
    a: ValueId,
    argument: &mut dyn FnMut() -> Result<ValueId>,
) -> Result<ValueId> {
    let unknown = || error!(Unsupported, "the function {} is not supported, or lacks an argument", quote(name));
    let b = argument().map_err(|_| unknown())?;
    let whole = l.dtype(a) == DType::I64 && l.dtype(b) == DType::I64;
    let in_float = |function| l.binary(function, l.cast(a, DType::F32)?, l.cast(b, DType::F32)?);
    let either = |function| if whole { l.binary(function, a, b) } else { in_float(function) };
    let power_of_two = || l.cast(l.binary(Binary::Pow, 2.0, l.cast(b, DType::F32)?)?, DType::I64);
    match name {
        "+" => either(Binary::Add),
        "-" => either(Binary::Sub),
        "*" => either(Binary::Mul),
        "max" => either(Binary::Max),
        "min" => either(Binary::Min),
        "//" if whole => l.div(a, b),
        "//" => l.unary(Unary::Floor, in_float(Binary::Div)?),
        "/" => in_float(Binary::Div),
        "pow" => in_float(Binary::Pow),
        "fmod" => in_float(Binary::Rem),
        "remainder" => in_float(Binary::Mod),
        "atan2" => l.atan2(l.cast(a, DType::F32)?, l.cast(b, DType::F32)?),
        "logaddexp" => l.log_add_exp(l.cast(a, DType::F32)?, l.cast(b, DType::F32)?),
        "and" | "or" | "xor" | "lshift" | "rshift" if !whole => bail!(InvalidModel, "\"{name}\" takes integers"),
        "and" => l.and(a, b),
        "or" => l.or(a, b),
        "xor" => l.binary(Binary::Xor, a, b),
        "lshift" => l.mul(a, power_of_two()?),
        "rshift" => {
            let divisor = power_of_two()?;
            let remainder = l.binary(Binary::Mod, a, divisor)?;
            l.div(l.sub(a, remainder)?, divisor)
        }
        _ => Err(unknown()),
    }
}
