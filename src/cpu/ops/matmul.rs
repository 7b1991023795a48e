//! The `MatMul` operator: NumPy's broadcasting rules on top of GEMM.

use super::call::OpCall;
use super::elementwise::binary;
use super::epilogue::Epilogue;
use super::fusion::{KernelOutput, with_epilogue};
use super::gemm::{FixedPointGemm, GemmShape, IntegerGemm, MAX_FIXED_POINT_ROWS, Rhs, integer_weights};
use super::matrix::{GemmElement, MatrixBatch, with_gemm_element};
use crate::cpu::value::{CpuValue, row_major};
use crate::error::Result;
use crate::graph::{Binary, Unary};
use crate::tensor::{DType, Layout, WeightRole, broadcast_shapes};

/// Returns input 1 if it is one matrix that every batch shares, as a layer's weights are.
pub fn shared_weights(call: &OpCall) -> Result<Option<Rhs>> {
    let Some(b) = call.optional(1) else { return Ok(None) };
    if let Some(weights) = b.quantized_weights(WeightRole::Columns) {
        return Ok(Some(Rhs::Quantized { matrix: weights.clone(), first_row: 0 }));
    }
    let shape = match *b.shape() {
        [k] => [k, 1],
        [ref batch @ .., k, n] if batch.iter().all(|&size| size == 1) => [k, n],
        _ => return Ok(None),
    };
    let arrange = || {
        let b = b.reshape(call.cx, &shape)?;
        // The loop for other types wants contiguous rows; packing takes any layout.
        if b.dtype == DType::F32 { Ok(b) } else { b.dense(call.cx) }
    };
    call.weight_cache.weights(call.cx, 1, 0, &arrange).map(Some)
}

pub fn matmul(call: &OpCall, activation: Option<Unary>) -> Result<CpuValue> {
    let cx = call.cx;
    let a = call.input(0)?;
    let b = call.input(1)?;
    let (a_batch, a_matrix) = a.shape().split_at(a.rank().saturating_sub(2));
    let (b_batch, b_matrix) = b.shape().split_at(b.rank().saturating_sub(2));
    // A vector has no axis for its rows or its columns, and neither has the result.
    let row_axis = &a_matrix[..a_matrix.len() - 1];
    let column_axis = &b_matrix[1..];
    let m = row_axis.iter().product();
    let k = b_matrix[0];
    let n = column_axis.iter().product();
    let batch = broadcast_shapes(a_batch, b_batch)?;
    let batches: usize = batch.iter().product();

    let shape = [&batch[..], row_axis, column_axis].concat();
    let output = KernelOutput { shape: &shape, order: &row_major(shape.len()), columns: n, takes_residual: true };
    if let (Some((codes, samples)), Some(weights)) = (a.codes(), integer_weights(b, WeightRole::Columns)) {
        let codes = codes.reshape(cx, &[batches * m, k])?;
        let lhs = &MatrixBatch::new(&codes)?;
        return with_epilogue(call, &output, activation, &|epilogue| {
            IntegerGemm { m: batches * m, lhs, samples, weights, epilogue }.run(cx, Layout::dense(&shape))
        });
    }
    if let Some(matrix) = b.quantized_weights(WeightRole::Columns).filter(|_| batches * m <= MAX_FIXED_POINT_ROWS)
        && let Some(gemm) = FixedPointGemm::new(a.dense_in(cx, &row_major(a.rank()))?.span()?, matrix)
    {
        return with_epilogue(call, &output, activation, &|epilogue| {
            Ok(CpuValue::new(gemm.run(cx, epilogue)?, Layout::dense(&shape)))
        });
    }
    let (gemm, a, b) = match shared_weights(call)? {
        Some(b) => (GemmShape::single(batches * m, k, n), a.reshape(cx, &[batches * m, k])?, b),
        None => {
            let a = a.broadcast(&[&batch[..], &[m, k]].concat())?;
            let b = b.broadcast(&[&batch[..], &[k, n]].concat())?;
            (GemmShape { batches, groups: 1, m, k, n }, a, Rhs::Plain(b))
        }
    };
    if b_matrix.len() == 1 && call.optional(2).is_some_and(|bias| bias.len() > 1) {
        return with_bias_along_rows(call, &shape, activation);
    }
    with_gemm_element!(a.dtype, T => {
        with_epilogue::<T>(call, &output, activation, &|epilogue| multiply(call, gemm, &a, &b, epilogue, &shape))
    })
}

fn multiply<T: GemmElement>(
    call: &OpCall,
    gemm: GemmShape,
    a: &CpuValue,
    b: &Rhs,
    epilogue: &Epilogue<T>,
    shape: &[usize],
) -> Result<CpuValue> {
    let out = gemm.run(call.cx, &MatrixBatch::new(a)?, b, epilogue)?;
    Ok(CpuValue::new(out, Layout::dense(shape)))
}

/// When `b` is a vector, the last axis of the result is not the GEMM's N. The bias is then added to the residual.
fn with_bias_along_rows(call: &OpCall, shape: &[usize], activation: Option<Unary>) -> Result<CpuValue> {
    let mut added = call.input(2)?.broadcast(shape)?;
    if let Some(residual) = call.optional(3) {
        added = binary(call.cx, Binary::Add, &added, residual, call.shape)?;
    }
    let inputs = [call.optional(0).cloned(), call.optional(1).cloned(), None, Some(added)];
    matmul(&OpCall { inputs: &inputs, ..*call }, activation)
}
