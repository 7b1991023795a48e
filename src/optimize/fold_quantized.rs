//! Folds the operators after which a quantised constant can stay quantised.

use crate::collections::CollectSmall;
use crate::graph::{Binary, Op, resolve_axis, resolve_index, slice_ranges};
use crate::tensor::{QuantizedElements, QuantizedMatrix, StoredCodes, Tensor, WeightRole};

/// Returns the result of `op`, which has `shape`, if that can be a quantised constant.
pub fn fold_quantized(op: &Op, inputs: &[Option<Tensor>], shape: Vec<usize>) -> Option<Tensor> {
    let input = |index: usize| inputs.get(index)?.as_ref();
    let first = input(0)?;
    if let Op::Dequantize(layout) = op {
        return StoredCodes::new(layout, first, input(1)?, input(2)).ok()?.to_constant();
    }
    let elements = first.quantized()?;
    let folded = match op {
        Op::Reshape { .. } | Op::Squeeze | Op::Unsqueeze => elements.clone(),
        Op::Transpose { order } if order[..] == [1, 0] => {
            first.quantized_as(WeightRole::Rows).or(first.quantized_as(WeightRole::Columns))?;
            QuantizedElements { is_transposed: !elements.is_transposed, ..elements.clone() }
        }
        Op::Concat { axis: 1 } => {
            let columns = |index| input(index)?.quantized_as(WeightRole::Columns);
            let parts: Vec<_> = (0..inputs.len()).map(columns).collect_small::<Option<_>>()?;
            QuantizedElements { matrix: QuantizedMatrix::concat(&parts)?, is_transposed: true }
        }
        Op::Slice | Op::Gather { .. } => {
            let matrix = elements.matrix.select_rows(&picked_rows(op, inputs, elements)?).ok()?;
            QuantizedElements { matrix, is_transposed: false }
        }
        &Op::Binary(function @ (Binary::Mul | Binary::Div)) if first.shape() == shape => {
            let factors = factor_of_each_row(elements, &shape, input(1)?)?;
            let apply = |row: usize, scale: f32| {
                let factor = factors[row % factors.len()];
                if function == Binary::Mul { scale * factor } else { scale / factor }
            };
            QuantizedElements { matrix: elements.matrix.with_scales(&apply), ..*elements }
        }
        _ => return None,
    };
    Some(Tensor::of_quantized(shape, folded))
}

/// Returns the rows of the matrix that a slice or a gather picks, if it leaves them whole. That is how importers reorder
/// a recurrent layer's gates, so only a tensor with several axes for its rows counts.
fn picked_rows(op: &Op, inputs: &[Option<Tensor>], elements: &QuantizedElements) -> Option<Vec<usize>> {
    let format = &elements.matrix.format;
    let shape = inputs[0].as_ref()?.shape();
    let (&depth, sizes) = shape.split_last()?;
    (!elements.is_transposed && format.taps == 1 && depth == format.depth && sizes.len() > 1).then_some(())?;
    let mut positions: Vec<Vec<usize>> = shape.iter().map(|&size| (0..size).collect()).collect_small();
    if let Op::Gather { axis } = *op {
        let axis = resolve_axis(axis as i64, shape.len()).ok()?;
        let indices = inputs.get(1)?.as_ref()?.to_i64s().ok()?;
        positions[axis] =
            indices.iter().map(|&index| resolve_index(index, shape[axis]).ok()).collect_small::<Option<_>>()?;
    } else {
        for (picked, range) in positions.iter_mut().zip(slice_ranges(shape, &inputs[1..]).ok()?) {
            *picked = (0..range.count as i64).map(|index| (range.start as i64 + index * range.step) as usize).collect();
        }
    }
    positions.pop()?.into_iter().eq(0..depth).then_some(())?;
    let count = positions.iter().try_fold(1_usize, |count, picked| count.checked_mul(picked.len()))?;
    (1..=format.rows).contains(&count).then_some(())?;
    let mut rows = vec![0];
    for (picked, &size) in positions.iter().zip(sizes) {
        rows = rows.iter().flat_map(|row| picked.iter().map(move |position| row * size + position)).collect();
    }
    Some(rows)
}

/// Returns the elements of `factors` if, broadcast to `shape`, they are one for all the matrix or one for each row.
fn factor_of_each_row(elements: &QuantizedElements, shape: &[usize], factors: &Tensor) -> Option<Vec<f32>> {
    let format = &elements.matrix.format;
    if factors.len() > 1 {
        let from_end = factors.shape().iter().rev().position(|&size| size == format.rows)?;
        let stride: usize = shape[shape.len() - from_end..].iter().product();
        let row_stride = if elements.is_transposed { 1 } else { format.depth };
        (factors.len() == format.rows && stride == row_stride).then_some(())?;
    }
    factors.decoded().ok()?.into_vec().ok()
}
