//! Pads a tensor along one axis, and trims it again.

use half::f16;

use crate::error::{Result, error};
use crate::tensor::{DType, Dims, Element, Tensor, element_count, with_element};

/// `tensor` with `axis` trimmed or padded to `length`. `fill` is a scalar of the tensor's type.
pub fn resize_axis(tensor: &Tensor, axis: usize, length: usize, fill: Option<&Tensor>) -> Result<Tensor> {
    if tensor.shape()[axis] == length {
        return Ok(tensor.clone());
    }
    let inner: usize = tensor.shape()[axis + 1..].iter().product();
    let old_run = tensor.shape()[axis] * inner;
    let mut shape = tensor.shape().to_vec();
    shape[axis] = length;
    with_element!(tensor.dtype(), T => resize_runs::<T>(tensor, shape, old_run, length * inner, fill))
}

/// Trims or pads each run of `old_run` elements to `new_run`.
fn resize_runs<T: Element>(
    tensor: &Tensor,
    shape: Vec<usize>,
    old_run: usize,
    new_run: usize,
    fill: Option<&Tensor>,
) -> Result<Tensor> {
    let fill = match fill {
        Some(fill) => fill.as_slice()?[0],
        None => T::default(),
    };
    let mut values = Vec::new();
    if values.try_reserve_exact(element_count(&shape)?).is_err() {
        return Err(out_of_memory(&shape));
    }
    for run in tensor.as_slice::<T>()?.chunks(old_run.max(1)) {
        let end = values.len() + new_run;
        values.extend_from_slice(&run[..old_run.min(new_run)]);
        values.resize(end, fill);
    }
    Tensor::new(shape, values)
}

fn out_of_memory(shape: &[usize]) -> crate::Error {
    error!(OutOfMemory, "the host has no room for a tensor of shape {}", Dims(shape))
}

/// `value` as a scalar of `dtype`. Gives `None` if `dtype` is an integer type that cannot hold it exactly.
pub fn scalar(dtype: DType, value: f64) -> Option<Tensor> {
    let integer = Some(value as i64).filter(|&integer| integer as f64 == value);
    match dtype {
        DType::F32 => Some(Tensor::scalar(value as f32)),
        DType::F16 => Some(Tensor::scalar(f16::from_f64(value))),
        DType::F64 => Some(Tensor::scalar(value)),
        DType::I64 => integer.map(Tensor::scalar),
        DType::I32 => i32::try_from(integer?).ok().map(Tensor::scalar),
        DType::I8 => i8::try_from(integer?).ok().map(Tensor::scalar),
        DType::U8 => u8::try_from(integer?).ok().map(Tensor::scalar),
        DType::Bool => matches!(integer?, 0 | 1).then(|| Tensor::scalar(value == 1.0)),
    }
}
