//! Matrix products with NumPy's rules, and attention.

use rten_simd::SimdOp;

use super::Call;
use super::elementwise::binary;
use super::epilogue::{Output, with_epilogue};
use super::gemm::Gemm;
use super::left::Bands;
use super::matrix::{Factor, Matrix, Stack, with_factor};
use super::product::Product;
use super::softmax::Softmax;
use super::tiling::BAND;
use super::weights::Weights;
use crate::cpu::value::{Value, row_major};
use crate::error::Result;
use crate::graph::{Binary, Unary};
use crate::tensor::{DType, Layout, broadcast_shapes};

/// Input 1 if it is one matrix that every batch shares, as a layer's weights are.
pub fn shared_weights(call: &Call) -> Result<Option<Weights>> {
    let Some(b) = call.optional(1) else { return Ok(None) };
    let shape = match *b.shape() {
        [depth] => [depth, 1],
        [ref batch @ .., depth, columns] if batch.iter().all(|&size| size == 1) => [depth, columns],
        _ => return Ok(None),
    };
    let arrange = || {
        let b = b.reshape(call.cx, &shape)?;
        // The loop for other types wants contiguous rows; packing takes any layout.
        if b.dtype == DType::F32 { Ok(b) } else { b.dense(call.cx) }
    };
    call.packed.weights(call.cx, [1, 0], arrange).map(Some)
}

pub fn matmul(call: &Call, activation: Option<Unary>) -> Result<Value> {
    with_factor!(call.input(0)?.dtype, T => multiply::<T>(call, activation))
}

fn multiply<T: Factor>(call: &Call, activation: Option<Unary>) -> Result<Value> {
    let cx = call.cx;
    let a = call.input(0)?;
    let b = call.input(1)?;
    let (a_batch, a_matrix) = a.shape().split_at(a.rank().saturating_sub(2));
    let (b_batch, b_matrix) = b.shape().split_at(b.rank().saturating_sub(2));
    // A vector has no axis for its rows or its columns, and neither has the product.
    let row_axis = &a_matrix[..a_matrix.len() - 1];
    let column_axis = &b_matrix[1..];
    let rows = row_axis.iter().product();
    let depth = b_matrix[0];
    let columns = column_axis.iter().product();
    let batch = broadcast_shapes(a_batch, b_batch)?;
    let batches: usize = batch.iter().product();

    let (product, a, b) = match shared_weights(call)? {
        Some(b) => (Product::single(batches * rows, depth, columns), a.reshape(cx, &[batches * rows, depth])?, b),
        None => {
            let a = a.broadcast(&[&batch[..], &[rows, depth]].concat())?;
            let b = b.broadcast(&[&batch[..], &[depth, columns]].concat())?;
            (Product { batches, groups: 1, rows, depth, columns }, a, Weights::Plain(b))
        }
    };
    let shape = [&batch[..], row_axis, column_axis].concat();
    let output = Output { shape: &shape, order: &row_major(shape.len()), columns, takes_residual: true };
    if b_matrix.len() == 1 && call.optional(2).is_some_and(|bias| bias.len() > 1) {
        return with_bias_along_rows::<T>(call, &shape, activation);
    }
    with_epilogue::<T>(call, &output, activation, |epilogue| {
        Ok(Value::new(product.run(cx, &Stack::new(&a)?, &b, epilogue)?, Layout::dense(&shape)))
    })
}

/// When `b` is a vector, the product's last axis is not its columns. The bias then joins the residual.
fn with_bias_along_rows<T: Factor>(call: &Call, shape: &[usize], activation: Option<Unary>) -> Result<Value> {
    let mut added = call.input(2)?.broadcast(shape)?;
    if let Some(residual) = call.optional(3) {
        added = binary(call.cx, Binary::Add, &added, residual, call.shape)?;
    }
    let inputs = [call.optional(0).cloned(), call.optional(1).cloned(), None, Some(added)];
    multiply::<T>(&Call { inputs: &inputs, ..*call }, activation)
}

/// Takes a band of queries at a time, so the scores never exist in full.
pub fn attention(call: &Call, scale: f32, zero_masked_rows: bool) -> Result<Value> {
    let cx = call.cx;
    let rank = call.shape.len();
    let batch = &call.shape[..rank - 2];
    let queries = call.shape[rank - 2];
    let width = call.shape[rank - 1];
    let batched = |value: &Value| value.broadcast(&[batch, &value.shape()[value.rank() - 2..]].concat());
    let q = batched(call.input(0)?)?;
    let k = batched(call.input(1)?)?;
    let v = batched(call.input(2)?)?;
    let keys = k.shape()[rank - 2];
    let mask = call.optional(3).map(|mask| mask.broadcast(&[batch, &[queries, keys]].concat())).transpose()?;
    let q = Stack::<f32>::new(&q)?;
    let k = Stack::new(&k)?;
    let v = Stack::new(&v)?;
    let mask = mask.as_ref().map(Stack::<f32>::new).transpose()?;

    let mut out = cx.allocate::<f32>(call.shape)?;
    // Keys and values are packed anew for each band, so bands are as tall as keeps every thread busy.
    let heads = out.len() / (queries * width);
    let band = if heads >= 2 * cx.threads() { 2 * BAND } else { BAND }.min(queries);
    let jobs = out.chunks_mut(queries * width).enumerate().flat_map(|(head, out)| {
        out.chunks_mut(band * width).enumerate().map(move |(index, out)| (head, index * band, out))
    });
    cx.share(jobs, |jobs| {
        let mut gemm = Gemm::new(cx);
        let mut scores = cx.allocate::<f32>(&[band, keys])?;
        let mut q = Bands::new(cx, &q, [band, q.get(0).shape[1]]);
        for (head, first, out) in jobs {
            let rows = first..first + out.len() / width;
            let scores = &mut scores[..rows.len() * keys];
            gemm.multiply_whole(q.get(head, rows.clone())?, k.get(head).transposed(), scores)?;
            let mask = mask.as_ref().map(|mask| mask.get(head));
            for (row, scores) in rows.clone().zip(scores.chunks_mut(keys.max(1))) {
                weigh(scores, scale, mask.map(|mask| mask.narrow(0, row..row + 1)), zero_masked_rows);
            }
            gemm.multiply_whole(Matrix::dense(scores, [rows.len(), keys]), v.get(head), out)?;
        }
        Ok(())
    })?;
    Ok(Value::new(out, Layout::dense(call.shape)))
}

/// Turns one query's scores into its weights.
fn weigh(scores: &mut [f32], scale: f32, mask: Option<Matrix<f32>>, zero_masked_rows: bool) {
    match mask {
        None => scores.iter_mut().for_each(|score| *score *= scale),
        Some(Matrix { data, strides: [_, 1], .. }) => {
            scores.iter_mut().zip(data).for_each(|(score, mask)| *score = *score * scale + mask);
        }
        Some(Matrix { data, strides: [_, stride], .. }) => {
            scores.iter_mut().enumerate().for_each(|(key, score)| *score = *score * scale + data[key * stride]);
        }
    }
    if zero_masked_rows && scores.iter().all(|&score| score == f32::NEG_INFINITY) {
        scores.fill(0.0);
    } else {
        Softmax { row: scores, log: false }.dispatch();
    }
}
