//! Operators that make a tensor from nothing, or that decide its type.

use std::f64::consts::TAU;

use super::Lowering::{Many, One, Typed};
use super::{Table, all};
use crate::error::{Result, bail, ensure};
use crate::format::onnx::node::{Node, required};
use crate::format::onnx::types::{Binding, Type, Value};
use crate::graph::{Op, Unary, ValueId};
use crate::tensor::{DType, Tensor};

pub const OPERATORS: Table = &[
    ("BlackmanWindow", Typed(|n| cosine_window(n, [0.42, 0.5, 0.08]))),
    ("Cast", Typed(|n| cast(n, required("to", n.element_type("to")?)?))),
    ("CastLike", Typed(|n| cast(n, n.typed(1)?.declared))),
    ("Constant", Typed(constant)),
    ("ConstantOfShape", Typed(constant_of_shape)),
    ("Dropout", Many(dropout)),
    ("EyeLike", Typed(eye_like)),
    ("HammingWindow", Typed(hamming_window)),
    ("HannWindow", Typed(|n| cosine_window(n, [0.5, 0.5, 0.0]))),
    ("Identity", Typed(|n| Ok(vec![n.binding(0)?.clone()]))),
    ("Range", One(range)),
];

const F32: Type = Type::Native(DType::F32);
const I64: Type = Type::Native(DType::I64);

fn constant(n: &Node) -> Result<Vec<Binding>> {
    let (tensor, declared) = if let Some(value) = n.tensor("value")? {
        value
    } else if let Some(value) = n.float("value_float")? {
        (Tensor::scalar(value), F32)
    } else if let Some(values) = n.floats("value_floats")? {
        (Tensor::vector(values), F32)
    } else if let Some(value) = n.int("value_int")? {
        (Tensor::scalar(value), I64)
    } else if let Some(values) = n.ints("value_ints")? {
        (Tensor::vector(values), I64)
    } else {
        n.check_all_read()?;
        bail!(InvalidModel, "the constant has no value");
    };
    Ok(vec![Binding::new(n.constant(tensor), declared)])
}

fn constant_of_shape(n: &Node) -> Result<Vec<Binding>> {
    let (fill, declared) = n.tensor("value")?.unwrap_or((Tensor::scalar(0.0_f32), F32));
    Ok(vec![Binding::new(n.expand(n.constant(fill.reshape([])?), n.input(0)?)?, declared)])
}

fn cast(n: &Node, to: Type) -> Result<Vec<Binding>> {
    // These concern only 8-bit floats.
    n.accept(&["saturate", "round_mode"]);
    let Value { id, declared } = n.typed(0)?;
    ensure!(to != Type::Bf16 || declared == to, Unsupported, "a cast to bf16 is not supported");
    // Where the file computes in f16 anyway, when to round is the back end's choice.
    let rounds = to == Type::F16 && declared != to && !n.scope.model.computes_in_f16.get();
    let rounded = if rounds { n.cast(id, DType::F16)? } else { id };
    Ok(vec![Binding::new(n.cast(rounded, to.inside())?, to)])
}

fn dropout(n: &Node) -> Result<Vec<Option<ValueId>>> {
    // Outside training nothing is dropped, whatever these say.
    n.accept(&["ratio", "seed", "is_test"]);
    let x = n.input(0)?;
    let ratio = n.optional(1)?;
    let trains = n.optional(2)?.is_some_and(|training| n.known_int(training) != Some(0));
    let drops_none = ratio.and_then(|ratio| n.known_float(ratio)) == Some(0.0);
    ensure!(!trains || drops_none, Unsupported, "training mode is not supported");
    if !n.wants(1) {
        return all([x]);
    }
    let kept = if n.opset < 10 { n.value(1.0) } else { n.constant(Tensor::scalar(true)) };
    all([x, n.expand(kept, n.shape(x)?)?])
}

fn eye_like(n: &Node) -> Result<Vec<Binding>> {
    let Value { id: x, declared } = n.typed(0)?;
    ensure!(n.rank(x)? == 2, InvalidModel, "the input must be a matrix");
    let declared = n.element_type("dtype")?.unwrap_or(declared);
    let diagonal = n.equal(n.sub(n.positions(x, 1)?, n.positions(x, 0)?)?, n.int_or("k", 0)?)?;
    Ok(vec![Binding::new(n.cast(diagonal, declared.inside())?, declared)])
}

fn range(n: &Node) -> Result<ValueId> {
    // It asks for at least f32, and no float is narrower here.
    n.accept(&["stash_type"]);
    let [start, limit, step] = n.inputs()?;
    n.apply(Op::Range, &[n.scalar(start)?, n.scalar(limit)?, n.scalar(step)?])
}

fn hamming_window(n: &Node) -> Result<Vec<Binding>> {
    let [alpha, beta] = if n.opset < 29 { [25.0 / 46.0, 21.0 / 46.0] } else { [0.54, 0.46] };
    cosine_window(n, [n.float_or("alpha", alpha)?, n.float_or("beta", beta)?, 0.0])
}

/// `a - b * cos(t) + c * cos(2 * t)`, as `t` goes once round the circle.
fn cosine_window(n: &Node, [a, b, c]: [f32; 3]) -> Result<Vec<Binding>> {
    let size = n.cast(n.input(0)?, DType::I64)?;
    let declared = n.element_type("output_datatype")?.unwrap_or(F32);
    let float = if declared.inside() == DType::F64 { DType::F64 } else { DType::F32 };
    let period = n.cast(n.sub(size, i64::from(!n.flag("periodic", true)?))?, float)?;
    let angle = n.div(n.mul(n.cast(n.iota(size)?, float)?, n.like(period, TAU)?)?, period)?;
    let wave = |turns: f32, height: f32| n.mul(n.unary(Unary::Cos, n.scaled(angle, turns)?)?, height);
    let window = n.add(n.sub(a, wave(1.0, b)?)?, wave(2.0, c)?)?;
    Ok(vec![Binding::new(n.cast(window, declared.inside())?, declared)])
}
