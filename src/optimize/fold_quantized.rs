//! Folds the operators after which a quantised constant can stay quantised.

use crate::collections::CollectSmall;
use crate::graph::{Binary, Op};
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
