//! Random number generators, as speech and diffusion models use them. A node without a seed gives new numbers in every
//! run.

use std::f32::consts::TAU;

use super::lowering::Lowering::Typed;
use super::lowering::OperatorTable;
use crate::error::{Result, ensure};
use crate::format::onnx::node::{OnnxNode, required};
use crate::format::onnx::types::{Binding, OnnxType};
use crate::graph::{Op, Unary, ValueId};
use crate::tensor::DType;

pub const OPERATORS: OperatorTable = &[
    ("RandomNormal", Typed(|n| of_stated_shape(n, normal))),
    ("RandomNormalLike", Typed(|n| like_input(n, normal))),
    ("RandomUniform", Typed(|n| of_stated_shape(n, uniform))),
    ("RandomUniformLike", Typed(|n| like_input(n, uniform))),
];

/// Generates f32 random numbers of a given shape.
type Distribution = fn(&OnnxNode, ValueId) -> Result<ValueId>;

fn of_stated_shape(n: &OnnxNode, distribution: Distribution) -> Result<Vec<Binding>> {
    let shape = n.literal(required("shape", n.ints("shape")?)?);
    with_declared_type(n, distribution(n, shape)?, OnnxType::Native(DType::F32))
}

fn like_input(n: &OnnxNode, distribution: Distribution) -> Result<Vec<Binding>> {
    let like = n.typed_input(0)?;
    with_declared_type(n, distribution(n, n.shape(like.id)?)?, like.declared)
}

fn with_declared_type(n: &OnnxNode, numbers: ValueId, default: OnnxType) -> Result<Vec<Binding>> {
    let declared = n.element_type("dtype")?.unwrap_or(default);
    ensure!(declared.compute_dtype().is_float(), InvalidModel, "random numbers must be of a float type");
    Ok(vec![Binding::new(n.cast(numbers, declared.compute_dtype())?, declared)])
}

fn uniform(n: &OnnxNode, shape: ValueId) -> Result<ValueId> {
    let low = n.float_or("low", 0.0)?;
    let high = n.float_or("high", 1.0)?;
    n.add(n.scaled(draw(n, shape)?, high - low)?, low)
}

/// Normally distributed numbers, by the Box-Muller transform.
fn normal(n: &OnnxNode, shape: ValueId) -> Result<ValueId> {
    let log = n.log(draw(n, shape)?)?;
    let radius = n.sqrt(n.mul(log, -2.0)?)?;
    let angle = n.mul(draw(n, shape)?, TAU)?;
    let standard = n.mul(radius, n.unary(Unary::Cos, angle)?)?;
    n.add(n.scaled(standard, n.float_or("scale", 1.0)?)?, n.float_or("mean", 0.0)?)
}

/// Uniform numbers between 0 and 1. Each draw from one seed gets its own stream, so the steps of a loop differ.
fn draw(n: &OnnxNode, shape: ValueId) -> Result<ValueId> {
    let seed = n.float("seed")?.map(|seed| u64::from(n.next_random_draw()) << 32 | u64::from(seed.to_bits()));
    n.apply(Op::Random { seed }, &[shape])
}
