//! Random numbers, as speech and diffusion models use them. A node with no seed draws afresh in every run.

use std::f32::consts::TAU;

use super::Lowering::Typed;
use super::Table;
use crate::error::{Result, ensure};
use crate::format::onnx::node::{Node, required};
use crate::format::onnx::types::{Binding, Type};
use crate::graph::{Op, Unary, ValueId};
use crate::tensor::DType;

pub const OPERATORS: Table = &[
    ("RandomNormal", Typed(|n| of_stated_shape(n, normal))),
    ("RandomNormalLike", Typed(|n| like_input(n, normal))),
    ("RandomUniform", Typed(|n| of_stated_shape(n, uniform))),
    ("RandomUniformLike", Typed(|n| like_input(n, uniform))),
];

/// Gives f32 noise of a shape.
type Distribution = fn(&Node, ValueId) -> Result<ValueId>;

fn of_stated_shape(n: &Node, distribution: Distribution) -> Result<Vec<Binding>> {
    let shape = n.value(required("shape", n.ints("shape")?)?);
    typed(n, distribution(n, shape)?, Type::Native(DType::F32))
}

fn like_input(n: &Node, distribution: Distribution) -> Result<Vec<Binding>> {
    let like = n.typed(0)?;
    typed(n, distribution(n, n.shape(like.id)?)?, like.declared)
}

fn typed(n: &Node, noise: ValueId, usual: Type) -> Result<Vec<Binding>> {
    let declared = n.element_type("dtype")?.unwrap_or(usual);
    ensure!(declared.inside().is_float(), InvalidModel, "noise must be of a float type");
    Ok(vec![Binding::new(n.cast(noise, declared.inside())?, declared)])
}

fn uniform(n: &Node, shape: ValueId) -> Result<ValueId> {
    let low = n.float_or("low", 0.0)?;
    let high = n.float_or("high", 1.0)?;
    n.add(n.scaled(draw(n, shape)?, high - low)?, low)
}

/// By the Box-Muller transform.
fn normal(n: &Node, shape: ValueId) -> Result<ValueId> {
    let radius = n.unary(Unary::Sqrt, n.mul(n.unary(Unary::Log, draw(n, shape)?)?, -2.0)?)?;
    let standard = n.mul(radius, n.unary(Unary::Cos, n.mul(draw(n, shape)?, TAU)?)?)?;
    n.add(n.scaled(standard, n.float_or("scale", 1.0)?)?, n.float_or("mean", 0.0)?)
}

/// Numbers between 0 and 1. Each draw from one seed has a stream of its own, so the steps of a loop differ.
fn draw(n: &Node, shape: ValueId) -> Result<ValueId> {
    let seed = n.float("seed")?.map(|seed| u64::from(n.next_repetition()) << 32 | u64::from(seed.to_bits()));
    n.apply(Op::Random { seed }, &[shape])
}
