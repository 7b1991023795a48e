//! Constants, casts, ranges and window functions.

use std::f64::consts::TAU;

use super::lowering::Lowering::{Many, One, Typed};
use super::lowering::{OperatorTable, all_outputs};
use crate::error::{Result, bail, ensure};
use crate::format::onnx::node::{OnnxNode, required};
use crate::format::onnx::types::{Binding, OnnxType, TypedValue};
use crate::graph::{Op, Unary, ValueId};
use crate::tensor::{DType, Tensor};

pub const OPERATORS: OperatorTable = &[
    ("BlackmanWindow", Typed(|n| cosine_window(n, [0.42, 0.5, 0.08]))),
    ("Cast", Typed(|n| cast(n, required("to", n.element_type("to")?)?))),
    ("CastLike", Typed(|n| cast(n, n.typed_input(1)?.declared))),
    ("Constant", Typed(constant)),
    ("ConstantOfShape", Typed(constant_of_shape)),
    ("Dropout", Many(dropout)),
    ("EyeLike", Typed(eye_like)),
    ("HammingWindow", Typed(hamming_window)),
    ("HannWindow", Typed(|n| cosine_window(n, [0.5, 0.5, 0.0]))),
    ("Identity", Typed(|n| Ok(vec![n.binding(0)?.clone()]))),
    ("Range", One(range)),
];

const F32: OnnxType = OnnxType::Native(DType::F32);
const I64: OnnxType = OnnxType::Native(DType::I64);

fn constant(n: &OnnxNode) -> Result<Vec<Binding>> {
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

fn constant_of_shape(n: &OnnxNode) -> Result<Vec<Binding>> {
    let (fill, declared) = n.tensor("value")?.unwrap_or((Tensor::scalar(0.0_f32), F32));
    let fill = n.constant(fill.reshape([])?);
    Ok(vec![Binding::new(n.expand(fill, n.input(0)?)?, declared)])
}

fn cast(n: &OnnxNode, to: OnnxType) -> Result<Vec<Binding>> {
    // These attributes concern only 8-bit floats.
    n.ignore_attributes(&["saturate", "round_mode"]);
    let TypedValue { id, declared } = n.typed_input(0)?;
    ensure!(matches!(to, OnnxType::Native(_)) || declared == to, Unsupported, "a cast to {to} is not supported");
    // In a file that computes in f16 anyway, the back end chooses when to round.
    let rounds = to == OnnxType::F16 && declared != to && !n.scope.model.computes_in_f16.get();
    let rounded = if rounds { n.cast(id, DType::F16)? } else { id };
    Ok(vec![Binding::new(n.cast(rounded, to.compute_dtype())?, to)])
}

fn dropout(n: &OnnxNode) -> Result<Vec<Option<ValueId>>> {
    // Inference drops nothing, whatever these attributes say.
    n.ignore_attributes(&["ratio", "seed", "is_test"]);
    let x = n.input(0)?;
    let ratio = n.optional(1)?;
    let trains = n.optional(2)?.is_some_and(|training| n.known_int(training) != Some(0));
    let drops_none = ratio.and_then(|ratio| n.known_float(ratio)) == Some(0.0);
    ensure!(!trains || drops_none, Unsupported, "training mode is not supported");
    if !n.has_output(1) {
        return all_outputs(&[x]);
    }
    let kept = if n.opset < 10 { n.literal(1.0) } else { n.constant(Tensor::scalar(true)) };
    all_outputs(&[x, n.expand(kept, n.shape(x)?)?])
}

fn eye_like(n: &OnnxNode) -> Result<Vec<Binding>> {
    let TypedValue { id: x, declared } = n.typed_input(0)?;
    ensure!(n.rank(x)? == 2, InvalidModel, "the input must be a matrix");
    let declared = n.element_type("dtype")?.unwrap_or(declared);
    let offsets = n.sub(n.iota_along(x, 1)?, n.iota_along(x, 0)?)?;
    let is_diagonal = n.equal(offsets, n.int_or("k", 0)?)?;
    Ok(vec![Binding::new(n.cast(is_diagonal, declared.compute_dtype())?, declared)])
}

fn range(n: &OnnxNode) -> Result<ValueId> {
    // `stash_type` asks for at least f32, and the graph has no narrower float.
    n.ignore_attributes(&["stash_type"]);
    let [start, limit, step] = n.inputs()?;
    n.apply(Op::Range, &[n.as_scalar(start)?, n.as_scalar(limit)?, n.as_scalar(step)?])
}

fn hamming_window(n: &OnnxNode) -> Result<Vec<Binding>> {
    let alpha = n.float_or("alpha", if n.opset < 29 { 25.0 / 46.0 } else { 0.54 })?;
    let beta = n.float_or("beta", if n.opset < 29 { 21.0 / 46.0 } else { 0.46 })?;
    cosine_window(n, [alpha, beta, 0.0])
}

/// `a - b * cos(t) + c * cos(2 * t)`, as `t` goes once round the circle.
fn cosine_window(n: &OnnxNode, [a, b, c]: [f32; 3]) -> Result<Vec<Binding>> {
    let size = n.cast(n.input(0)?, DType::I64)?;
    let declared = n.element_type("output_datatype")?.unwrap_or(F32);
    let float = if declared.compute_dtype() == DType::F64 { DType::F64 } else { DType::F32 };
    let is_symmetric = !n.flag("periodic", true)?;
    let period = n.cast(n.sub(size, i64::from(is_symmetric))?, float)?;
    let steps = n.cast(n.iota(size)?, float)?;
    let angle = n.div(n.mul(steps, n.scalar_like(period, TAU)?)?, period)?;
    let wave = |turns: f32, height: f32| n.mul(n.unary(Unary::Cos, n.scaled(angle, turns)?)?, height);
    let window = n.add(n.sub(a, wave(1.0, b)?)?, wave(2.0, c)?)?;
    Ok(vec![Binding::new(n.cast(window, declared.compute_dtype())?, declared)])
}
