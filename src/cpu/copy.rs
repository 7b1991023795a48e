//! Copies a strided value into contiguous memory where a view will not do: reshapes, transposes and outputs.

use super::codes::decode;
use super::context::OpContext;
use super::loops::{GRAIN, StridedRun};
use super::memory::try_with_capacity;
use super::number::Scalar;
use super::transpose::transpose;
use super::value::{CpuValue, matrix_start, row_major};
use crate::error::Result;
use crate::tensor::{Layout, Tensor, with_element};

impl CpuValue {
    /// Returns a view if the layout allows one, and otherwise a copy.
    pub fn reshape(&self, cx: OpContext, shape: &[usize]) -> Result<Self> {
        if let Some(layout) = self.layout.reshape(shape) {
            return Ok(self.view(layout));
        }
        let dense = self.dense(cx)?;
        Ok(dense.view(Layout { offset: dense.layout.offset, ..Layout::dense(shape) }))
    }

    /// Returns this value row-major with no gaps, and copies it only if it is not.
    pub fn dense(&self, cx: OpContext) -> Result<Self> {
        self.dense_in(cx, &row_major(self.rank()))
    }

    /// Returns this value with no gaps and its axes nested in `order`, and copies it only if it is not.
    pub fn dense_in(&self, cx: OpContext, order: &[usize]) -> Result<Self> {
        let permuted = self.layout.permute(order);
        if permuted.is_dense() {
            return Ok(self.clone());
        }
        if self.code_buffer().is_some() {
            return self.dequantized(cx)?.dense_in(cx, order);
        }
        if let Some(matrices) = Layout::coalesce(&[&permuted]).pop()
            && let [.., 1, (2..)] = matrices.strides[..]
        {
            let transpose = with_element!(self.dtype, T => transpose_matrices::<T>);
            return transpose(cx, self, &matrices, Layout::dense_in(self.shape(), order));
        }
        with_element!(self.dtype, T => {
            let source = self.buffer::<T>()?;
            cx.map_in(order, [&self.layout], &|out: &mut [T], [run]: [StridedRun; 1]| run.copy(source, out))
        })
    }

    /// Decodes a quantised activation, and returns any other value as it is.
    pub fn dequantized(&self, cx: OpContext) -> Result<Self> {
        let Some((codes, samples)) = self.code_buffer() else { return Ok(self.clone()) };
        let codes = codes.span::<u8>()?;
        let sample_len = codes.len() / samples.len();
        let decoded = cx.build(Layout::dense(&[codes.len()]), 1, 1, &|mut at, mut out: &mut [f32]| {
            while !out.is_empty() {
                let part;
                (part, out) = out.split_at_mut(out.len().min(sample_len - at % sample_len));
                decode(samples[at / sample_len], &codes[at..], part);
                at += part.len();
            }
            Ok(())
        })?;
        Ok(decoded.view(self.layout.clone()))
    }

    /// Shares the elements if they are the whole of a tensor, and otherwise copies them.
    pub fn to_tensor(&self, cx: OpContext) -> Result<Tensor> {
        let dense = self.dense(cx)?;
        if let Some(tensor) = dense.backing_tensor().filter(|tensor| tensor.len() == self.len()) {
            return tensor.reshape(self.shape());
        }
        let copy = with_element!(self.dtype, T => copy_to_tensor::<T>);
        copy(&dense)
    }
}

fn copy_to_tensor<T: Scalar>(dense: &CpuValue) -> Result<Tensor> {
    let mut values = try_with_capacity(dense.len())?;
    values.extend_from_slice(dense.span::<T>()?);
    Tensor::new(dense.shape().to_vec(), values)
}

/// Copies `matrices`, whose columns are contiguous in the buffer of `x`, row-major into a value of `layout`.
fn transpose_matrices<T: Scalar>(cx: OpContext, x: &CpuValue, matrices: &Layout, layout: Layout) -> Result<CpuValue> {
    /// At least this many rows are written together, so that each cache line that is read is used in full.
    const MIN_STRIP_ROWS: usize = 32;
    let source = x.buffer::<T>()?;
    let last = matrices.rank() - 1;
    let rows = matrices.shape[last - 1];
    let columns = matrices.shape[last];
    let stride = matrices.strides[last];
    let strip = MIN_STRIP_ROWS.max(GRAIN / columns);
    cx.build(layout, strip * columns, 1, &|first, mut out: &mut [T]| {
        let mut row = first * strip;
        while !out.is_empty() {
            let count = strip.min(rows - row % rows).min(out.len() / columns);
            let start = matrix_start(matrices, row / rows) + row % rows;
            transpose(&source[start..], stride, [count, columns], out, columns);
            row += count;
            out = &mut out[count * columns..];
        }
        Ok(())
    })
}
