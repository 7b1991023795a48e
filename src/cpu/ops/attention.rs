//! Scaled dot-product attention in f32, fused so that the scores exist for only a band of queries at a time.

use rten_simd::SimdOp;

use super::call::OpCall;
use super::gemm::{BandReader, MAX_BAND_ROWS, PanelMultiplier};
use super::matrix::{Matrix, MatrixBatch};
use super::softmax::Softmax;
use crate::cpu::value::CpuValue;
use crate::error::Result;
use crate::tensor::Layout;

pub fn attention(call: &OpCall, scale: f32, zero_masked_rows: bool) -> Result<CpuValue> {
    let cx = call.cx;
    let rank = call.shape.len();
    let batch = &call.shape[..rank - 2];
    let queries = call.shape[rank - 2];
    let width = call.shape[rank - 1];
    let batched = |value: &CpuValue| value.broadcast(&[batch, &value.shape()[value.rank() - 2..]].concat());
    let q = batched(call.input(0)?)?;
    let k = batched(call.input(1)?)?;
    let v = batched(call.input(2)?)?;
    let keys = k.shape()[rank - 2];
    let mask = call.optional(3).map(|mask| mask.broadcast(&[batch, &[queries, keys]].concat())).transpose()?;
    let q = MatrixBatch::<f32>::new(&q)?;
    let k = MatrixBatch::new(&k)?;
    let v = MatrixBatch::new(&v)?;
    let mask = mask.as_ref().map(MatrixBatch::<f32>::new).transpose()?;

    let mut out = cx.allocate::<f32>(call.shape)?;
    // Keys and values are packed anew for each band, so bands are as tall as keeps every thread busy.
    let heads = out.len() / (queries * width);
    let band = if heads >= 2 * cx.threads() { 2 * MAX_BAND_ROWS } else { MAX_BAND_ROWS }.min(queries);
    let jobs = out.chunks_mut(queries * width).enumerate().flat_map(|(head, out)| {
        out.chunks_mut(band * width).enumerate().map(move |(index, out)| (head, index * band, out))
    });
    cx.parallel_for(jobs, &|jobs| {
        let mut gemm = PanelMultiplier::new(cx);
        let mut scores = cx.allocate::<f32>(&[band, keys])?;
        let mut q = BandReader::new(cx, &q, [band, q.get(0).shape[1]]);
        for (head, first, out) in jobs {
            let rows = first..first + out.len() / width;
            let scores = &mut scores[..rows.len() * keys];
            gemm.multiply_whole(q.get(head, rows.clone())?, k.get(head).transposed(), scores)?;
            let mask = mask.as_ref().map(|mask| mask.get(head));
            for (row, scores) in rows.clone().zip(scores.chunks_mut(keys.max(1))) {
                scores_to_weights(scores, scale, mask.map(|mask| mask.slice(0, row..row + 1)), zero_masked_rows);
            }
            gemm.multiply_whole(Matrix::dense(scores, [rows.len(), keys]), v.get(head), out)?;
        }
        Ok(())
    })?;
    Ok(CpuValue::new(out, Layout::dense(call.shape)))
}

/// Scales and masks one query's scores, and applies softmax.
fn scores_to_weights(scores: &mut [f32], scale: f32, mask: Option<Matrix<f32>>, zero_masked_rows: bool) {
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
