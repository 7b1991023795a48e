//! The operators whose f32 kernels are vectorised by hand, as plain loops in f64.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::elementwise::binary;
use super::matmul::matmul;
use super::rows::Rows;
use super::{Call, Packed};
use crate::cpu::context::Context;
use crate::cpu::number::Number;
use crate::cpu::value::{Value, row_major};
use crate::error::Result;
use crate::graph::{Binary, Unary, resolve_axes};
use crate::tensor::Tensor;

/// A function that gives `Bool` gives 0 or 1.
pub fn unary(function: Unary, x: f64) -> f64 {
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    let softplus = || x.bounded(0.0, f64::INFINITY) + (-x.abs()).exp().ln_1p();
    let hard_sigmoid = |alpha: f32, beta: f32| (f64::from(alpha) * x + f64::from(beta)).bounded(0.0, 1.0);
    match function {
        Unary::Abs => x.abs(),
        Unary::Neg => -x,
        Unary::Sign if x == 0.0 => x,
        Unary::Sign => x.signum(),
        Unary::Not => f64::from(x == 0.0),
        Unary::IsNan => f64::from(x.is_nan()),
        Unary::Floor => x.floor(),
        Unary::Ceil => x.ceil(),
        Unary::Round => x.round_ties_even(),
        Unary::Sqrt => x.sqrt(),
        Unary::Reciprocal => x.recip(),
        Unary::Exp => x.exp(),
        Unary::Log => x.ln(),
        Unary::Erf => libm::erf(x),
        Unary::Sin => x.sin(),
        Unary::Cos => x.cos(),
        Unary::Tan => x.tan(),
        Unary::Asin => x.asin(),
        Unary::Acos => x.acos(),
        Unary::Atan => x.atan(),
        Unary::Sinh => x.sinh(),
        Unary::Cosh => x.cosh(),
        Unary::Tanh => x.tanh(),
        Unary::Asinh => libm::asinh(x),
        Unary::Acosh => libm::acosh(x),
        Unary::Atanh => libm::atanh(x),
        Unary::Relu => x.bounded(0.0, f64::INFINITY),
        Unary::Sigmoid => sigmoid(x),
        Unary::Softplus => softplus(),
        Unary::Gelu => 0.5 * x * libm::erfc(-x * FRAC_1_SQRT_2),
        Unary::GeluTanh => x * sigmoid(2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * x * (1.0 + 0.044715 * x * x)),
        Unary::Silu => x * sigmoid(x),
        Unary::Mish => x * softplus().tanh(),
        Unary::LeakyRelu { alpha } if x < 0.0 => f64::from(alpha) * x,
        Unary::Elu { alpha } if x < 0.0 => f64::from(alpha) * x.exp_m1(),
        Unary::LeakyRelu { .. } | Unary::Elu { .. } => x,
        Unary::HardSigmoid { alpha, beta } => hard_sigmoid(alpha, beta),
        Unary::HardSwish { alpha, beta } => x * hard_sigmoid(alpha, beta),
        Unary::Clip { min, max } => x.bounded(min.into(), max.into()),
    }
}

pub fn softmax(call: &Call, axis: usize, log: bool) -> Result<Value> {
    Rows::new(call.cx, call.input(0)?, &[axis])?.rewrite(call.cx, &|row| softmax_of_row(row, log))
}

fn softmax_of_row(row: &mut [f64], log: bool) {
    let highest = row.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let sum: f64 = row.iter().map(|x| (x - highest).exp()).sum();
    for x in row {
        *x = if log { *x - highest - sum.ln() } else { (*x - highest).exp() / sum };
    }
}

pub fn normalize(call: &Call, axes: &[isize], epsilon: f32, center: bool) -> Result<Value> {
    let axes = resolve_axes(axes.iter().map(|&axis| axis as i64), call.shape.len())?;
    let mut out = Rows::new(call.cx, call.input(0)?, &axes)?.rewrite(call.cx, &|row: &mut [f64]| {
        let count = row.len() as f64;
        let mean = if center { row.iter().sum::<f64>() / count } else { 0.0 };
        let variance = row.iter().map(|x| (x - mean) * (x - mean)).sum::<f64>() / count;
        let deviation = (variance + f64::from(epsilon)).sqrt();
        row.iter_mut().for_each(|x| *x = (*x - mean) / deviation);
    })?;
    for (function, index) in [(Binary::Mul, 1), (Binary::Add, 2)] {
        if let Some(term) = call.optional(index) {
            out = binary(call.cx, function, &out, term, call.shape)?;
        }
    }
    Ok(out)
}

pub fn attention(call: &Call, scale: f32, zero_masked_rows: bool) -> Result<Value> {
    let cx = call.cx;
    let keys = call.input(1)?;
    let mut order = row_major(keys.rank());
    order.swap(keys.rank() - 2, keys.rank() - 1);
    let (batch, matrix) = call.shape.split_at(call.shape.len() - 2);
    let key_count = keys.shape()[keys.rank() - 2];
    if key_count == 0 {
        return Value::from(Tensor::scalar(0.0_f64)).broadcast(call.shape);
    }
    let shape = [batch, &[matrix[0], key_count]].concat();

    let queries = call.input(0)?;
    let queries = queries.broadcast(&[batch, &queries.shape()[queries.rank() - 2..]].concat())?;
    let products = product(cx, queries, keys.permute(&order), &shape)?;
    let mut scores = binary(cx, Binary::Mul, &products, &Tensor::scalar(f64::from(scale)).into(), &shape)?;
    if let Some(mask) = call.optional(3) {
        scores = binary(cx, Binary::Add, &scores, mask, &shape)?;
    }
    let weights = Rows::new(cx, &scores, &[shape.len() - 1])?.rewrite(cx, &|row: &mut [f64]| {
        if zero_masked_rows && row.iter().all(|&score| score == f64::NEG_INFINITY) {
            row.fill(0.0);
        } else {
            softmax_of_row(row, false);
        }
    })?;
    product(cx, weights, call.input(2)?.clone(), call.shape)
}

fn product(cx: Context, a: Value, b: Value, shape: &[usize]) -> Result<Value> {
    matmul(&Call { cx, inputs: &[Some(a), Some(b)], shape, packed: &Packed::default() }, None)
}
