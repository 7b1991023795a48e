//! The shape rules of matmul, normalisation, attention and recurrent layers.

use super::operands::*;
use crate::error::{Result, ensure, error};
use crate::graph::{Cell, Dim, Direction, Fact, Recurrence, Unary, resolve_axes};
use crate::tensor::{DType, Dims};

pub fn softmax(operands: &mut Operands, axis: isize) -> Result<Fact> {
    let x = operands.typed(0, FLOAT)?;
    x.shape.as_ref().map(|shape| axis_of(shape, axis)).transpose()?;
    Ok(output(x.dtype, x.shape.clone()))
}

pub fn normalize(operands: &mut Operands, axes: &[isize]) -> Result<Fact> {
    let x = operands.typed(0, FLOAT)?;
    let affine = [operands.optional(1, &[x.dtype])?, operands.optional(2, &[x.dtype])?];
    if let Some(shape) = &x.shape {
        resolve_axes(axes.iter().map(|&axis| axis as i64), shape.len())?;
        for term in affine.into_iter().filter_map(|term| term?.shape.as_ref()) {
            check_broadcasts_to(term, shape)?;
        }
    }
    Ok(output(x.dtype, x.shape.clone()))
}

pub fn matmul(operands: &mut Operands, activation: Option<Unary>) -> Result<Fact> {
    let types = &[gemm_type(operands)?];
    let a = operands.typed(0, types)?;
    let b = operands.typed(1, types)?;
    let (Some(a), Some(b)) = (&a.shape, &b.shape) else {
        let columns = operands.fresh(1);
        operands.conform(2, types, &columns)?;
        return epilogue(operands, None, activation);
    };
    let mismatch = || error!(InvalidInput, "cannot multiply {} by {}", Dims(a), Dims(b));
    let (a_batch, rows, a_inner) = match &a[..] {
        [] => return Err(mismatch()),
        [inner] => (&[][..], None, *inner),
        [batch @ .., rows, inner] => (batch, Some(*rows), *inner),
    };
    let (b_batch, b_inner, columns) = match &b[..] {
        [] => return Err(mismatch()),
        [inner] => (&[][..], *inner, None),
        [batch @ .., inner, columns] => (batch, *inner, Some(*columns)),
    };
    unify(a_inner, b_inner).ok_or_else(mismatch)?;
    let mut shape = operands.broadcast(Some(a_batch), Some(b_batch)).map_err(|_| mismatch())?.unwrap_or_default();
    shape.extend_from_slice(rows.as_slice());
    shape.extend_from_slice(columns.as_slice());
    ensure!(!shape.is_empty() || !operands.has(2), InvalidInput, "a matmul of two vectors takes no bias");
    operands.conform(2, types, &shape[shape.len().saturating_sub(1)..])?;
    epilogue(operands, Some(shape), activation)
}

/// Returns the type of all the operands of a matmul or a convolution.
pub fn gemm_type(operands: &Operands) -> Result<DType> {
    Ok(operands.typed(0, &[DType::F32, DType::F64, DType::I32])?.dtype)
}

/// Describes the output of a matmul or a convolution, after the residual in input 3 and the activation.
pub fn epilogue(operands: &mut Operands, mut shape: Shape, activation: Option<Unary>) -> Result<Fact> {
    check_activations(activation.as_slice())?;
    let dtype = gemm_type(operands)?;
    ensure!(
        dtype == DType::F32 || activation.is_none(),
        InvalidInput,
        "a matmul or convolution of {dtype} takes no activation"
    );
    if let Some(residual) = operands.optional(3, &[dtype])? {
        shape = operands.broadcast(shape.as_deref(), residual.shape.as_deref())?;
    }
    Ok(output(dtype, shape))
}

pub fn attention(operands: &mut Operands) -> Result<Fact> {
    let dtype = operands.typed(0, FLOAT)?.dtype;
    let q = operands.get(0)?;
    let k = operands.typed(1, &[dtype])?;
    let v = operands.typed(2, &[dtype])?;
    let mask = operands.optional(3, &[dtype])?.map_or(Some(&[][..]), |mask| mask.shape.as_deref());
    let (Some(q), Some(k), Some(v), Some(mask)) = (&q.shape, &k.shape, &v.shape, mask) else {
        return Ok(output(dtype, None));
    };
    let mismatch = || error!(InvalidInput, "queries {}, keys {} and values {} do not fit", Dims(q), Dims(k), Dims(v));
    let (q_batch, &[queries, q_width]) = q.split_last_chunk().ok_or_else(mismatch)?;
    let (k_batch, &[keys, k_width]) = k.split_last_chunk().ok_or_else(mismatch)?;
    let (v_batch, &[values, v_width]) = v.split_last_chunk().ok_or_else(mismatch)?;
    let keys = unify(q_width, k_width).and(unify(keys, values)).ok_or_else(mismatch)?;
    let (mask_batch, mask_matrix) = mask.split_at(mask.len().saturating_sub(2));
    check_broadcasts_to(mask_matrix, &[queries, keys]).map_err(|error| error.context("the mask"))?;
    let mut batch = Some(q_batch.to_vec());
    for other in [k_batch, v_batch, mask_batch] {
        batch = operands.broadcast(batch.as_deref(), Some(other))?;
    }
    Ok(output(dtype, batch.map(|batch| [&batch[..], &[queries, v_width]].concat())))
}

pub fn varlen_attention(operands: &mut Operands, scale: f32) -> Result<Fact> {
    ensure!(scale.is_normal() && scale > 0.0, InvalidInput, "the scale is {scale}; it must be positive");
    let q = operands.ranked(0, &[DType::F32], 3)?;
    let k = operands.ranked(1, &[DType::F32], 3)?;
    let v = operands.ranked(2, &[DType::F32], 3)?;
    operands.conform(1, &[DType::F32], &[v[0], v[1], q[2]])?;
    operands.get(3)?;
    operands.conform(3, &[DType::I32], &[q[0], Dim::Fixed(2)])?;
    if let (Some(heads), Some(kv_heads)) = (q[1].size(), k[1].size()) {
        ensure!(heads.is_multiple_of(kv_heads), InvalidInput, "{heads} heads cannot share {kv_heads} heads of keys");
    }
    if operands.has(4) {
        let bias = operands.ranked(4, &[DType::F32], 2)?;
        let fits = unify(bias[0], q[1]).is_some() && bias[1].size().is_none_or(|distances| distances % 2 == 1);
        ensure!(fits, InvalidInput, "the bias {} lacks an odd number of distances for each head", Dims(&bias));
    }
    Ok(output(DType::F32, Some(vec![q[0], q[1], v[2]])))
}

pub fn recurrent(operands: &mut Operands, recurrence: &Recurrence) -> Result<Vec<Fact>> {
    let (gates, activations, states) = match recurrence.cell {
        Cell::Rnn => (1, 1, 1),
        Cell::Gru { .. } => (3, 2, 1),
        Cell::Lstm => (4, 3, 2),
    };
    let directions = if recurrence.direction == Direction::Both { 2 } else { 1 };
    let needed = directions * activations;
    let given = recurrence.activations.len();
    ensure!(given == needed, InvalidInput, "the layer takes {needed} activations, not {given}");
    check_activations(&recurrence.activations)?;
    ensure!(recurrence.clip.is_none_or(|clip| clip >= 0.0), InvalidInput, "the clip must not be negative");

    let dtype = operands.typed(0, FLOAT)?.dtype;
    let x = operands.ranked(0, FLOAT, 3)?;
    let hidden = operands.ranked(2, FLOAT, 3)?[2];
    let steps = x[0];
    let batch = x[1];
    let directions = Dim::from(directions);
    // Any symbol will do for a multiple of one: it is only compared with fixed sizes.
    let times = |count: i64| hidden.value().map_or(hidden, |size| Dim::Fixed(size.saturating_mul(count)));
    let rows = times(gates);
    let biases = times(2 * gates);
    let peepholes = times(3);
    let state = vec![directions, batch, hidden];
    operands.get(1)?;
    operands.conform(1, &[dtype], &[directions, rows, x[2]])?;
    operands.conform(2, &[dtype], &[directions, rows, hidden])?;
    operands.conform(3, &[dtype], &[directions, biases])?;
    operands.conform(4, INDEX, &[batch])?;
    operands.conform(5, &[dtype], &state)?;
    operands.conform(6, &[dtype], &state)?;
    operands.conform(7, &[dtype], &[directions, peepholes])?;
    let mut outputs = vec![output(dtype, Some(vec![steps, directions, batch, hidden]))];
    outputs.resize(1 + states, output(dtype, Some(state)));
    Ok(outputs)
}

fn check_activations(activations: &[Unary]) -> Result<()> {
    for activation in activations {
        ensure!(!matches!(activation, Unary::Not | Unary::IsNan), InvalidInput, "{activation:?} is not an activation");
    }
    Ok(())
}
