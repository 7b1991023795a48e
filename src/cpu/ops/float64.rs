//! Softmax, normalisation and attention as plain loops in f64. Their f32 kernels are vectorised by hand.

use super::axis_rows::AxisRows;
use super::call::OpCall;
use super::elementwise::binary;
use super::matmul::matmul;
use super::weight_cache::WeightCache;
use crate::cpu::context::OpContext;
use crate::cpu::value::{CpuValue, row_major};
use crate::error::Result;
use crate::graph::{Binary, resolve_axes};
use crate::tensor::Tensor;

pub fn softmax(call: &OpCall, axis: usize, log: bool) -> Result<CpuValue> {
    AxisRows::new(call.cx, call.input(0)?, &[axis])?.rewrite(call.cx, &|row| softmax_of_row(row, log))
}

fn softmax_of_row(row: &mut [f64], log: bool) {
    let highest = row.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let sum: f64 = row.iter().map(|x| (x - highest).exp()).sum();
    for x in row {
        *x = if log { *x - highest - sum.ln() } else { (*x - highest).exp() / sum };
    }
}

pub fn normalize(call: &OpCall, axes: &[isize], epsilon: f32, center: bool) -> Result<CpuValue> {
    let axes = resolve_axes(axes.iter().map(|&axis| axis as i64), call.shape.len())?;
    let mut out = AxisRows::new(call.cx, call.input(0)?, &axes)?.rewrite(call.cx, &|row: &mut [f64]| {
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

pub fn attention(call: &OpCall, scale: f32, zero_masked_rows: bool) -> Result<CpuValue> {
    let cx = call.cx;
    let keys = call.input(1)?;
    let mut order = row_major(keys.rank());
    order.swap(keys.rank() - 2, keys.rank() - 1);
    let (batch, matrix) = call.shape.split_at(call.shape.len() - 2);
    let key_count = keys.shape()[keys.rank() - 2];
    if key_count == 0 {
        return CpuValue::from(Tensor::scalar(0.0_f64)).broadcast(call.shape);
    }
    let shape = [batch, &[matrix[0], key_count]].concat();

    let queries = call.input(0)?;
    let queries = queries.broadcast(&[batch, &queries.shape()[queries.rank() - 2..]].concat())?;
    let dot_products = plain_matmul(cx, queries, keys.permute(&order), &shape)?;
    let mut scores = binary(cx, Binary::Mul, &dot_products, &Tensor::scalar(f64::from(scale)).into(), &shape)?;
    if let Some(mask) = call.optional(3) {
        scores = binary(cx, Binary::Add, &scores, mask, &shape)?;
    }
    let weights = AxisRows::new(cx, &scores, &[shape.len() - 1])?.rewrite(cx, &|row: &mut [f64]| {
        if zero_masked_rows && row.iter().all(|&score| score == f64::NEG_INFINITY) {
            row.fill(0.0);
        } else {
            softmax_of_row(row, false);
        }
    })?;
    plain_matmul(cx, weights, call.input(2)?.clone(), call.shape)
}

fn plain_matmul(cx: OpContext, a: CpuValue, b: CpuValue, shape: &[usize]) -> Result<CpuValue> {
    matmul(&OpCall { cx, inputs: &[Some(a), Some(b)], shape, weight_cache: &WeightCache::default() }, None)
}
