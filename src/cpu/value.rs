//! What flows between nodes: a shared buffer, and the layout of a tensor within it.

use std::any::Any;
use std::sync::{Arc, OnceLock};

use half::f16;

use super::context::Context;
use super::memory::{Buffer, reserved};
use super::number::Scalar;
use crate::error::{Error, Result, error};
use crate::tensor::{DType, Encoding, Layout, Tensor, with_element};

#[derive(Clone)]
pub struct Value {
    storage: Storage,
    pub dtype: DType,
    pub layout: Layout,
}

#[derive(Clone)]
enum Storage {
    Tensor(Tensor),
    /// A [`Buffer`] of the value's type.
    Recycled(Arc<dyn Any + Send + Sync>),
    Encoded(Arc<Encoded>),
}

/// An encoded constant. A kernel that has packed it never asks for its elements, so it is decoded on demand.
struct Encoded {
    constant: Tensor,
    decoded: OnceLock<Result<Tensor>>,
}

impl From<Tensor> for Value {
    fn from(tensor: Tensor) -> Self {
        let dtype = tensor.dtype();
        let layout = Layout::dense(tensor.shape());
        let storage = match tensor.encoding() {
            Some(_) => Storage::Encoded(Arc::new(Encoded { constant: tensor, decoded: OnceLock::new() })),
            None => Storage::Tensor(tensor),
        };
        Self { storage, dtype, layout }
    }
}

impl Value {
    pub fn new<T: Scalar>(buffer: Buffer<T>, layout: Layout) -> Self {
        let storage = match buffer.into_vec() {
            Ok(values) => Storage::Tensor(Tensor::vector(values)),
            Err(buffer) => Storage::Recycled(Arc::new(buffer)),
        };
        Self { storage, dtype: T::DTYPE, layout }
    }

    pub fn shape(&self) -> &[usize] {
        &self.layout.shape
    }

    pub fn rank(&self) -> usize {
        self.layout.rank()
    }

    pub fn len(&self) -> usize {
        self.layout.len()
    }

    /// The bytes of its elements, unless they are those of a tensor.
    pub fn own_bytes(&self) -> usize {
        if matches!(self.storage, Storage::Recycled(_)) { self.len() * self.dtype.size() } else { 0 }
    }

    /// For a view of an encoded constant: the same view of its bits, as `F16`, and their encoding.
    pub fn bits(&self) -> Option<(Self, Encoding)> {
        let Storage::Encoded(encoded) = &self.storage else { return None };
        Some((Self::from(encoded.constant.stored()).view(self.layout.clone()), encoded.constant.encoding()?))
    }

    /// For a view of an encoded constant: the bits of its whole buffer, and their encoding.
    pub fn encoded_buffer(&self) -> Option<(&[f16], Encoding)> {
        let Storage::Encoded(encoded) = &self.storage else { return None };
        Some((bytemuck::cast_slice(encoded.constant.as_bytes()), encoded.constant.encoding()?))
    }

    /// The whole buffer, which the layout indexes.
    pub fn buffer<T: Scalar>(&self) -> Result<&[T]> {
        let buffer = match &self.storage {
            Storage::Tensor(tensor) => tensor.as_slice().ok(),
            Storage::Recycled(buffer) => buffer.downcast_ref::<Buffer<T>>().map(|buffer| &buffer[..]),
            Storage::Encoded(encoded) => {
                let decoded = encoded.decoded.get_or_init(|| encoded.constant.decoded());
                decoded.as_ref().map_err(Error::clone)?.as_slice().ok()
            }
        };
        buffer.ok_or_else(|| error!(Internal, "a kernel for {} was given {}", T::DTYPE, self.dtype))
    }

    /// The buffer from the first element to the last. For a value with no gaps, that is its elements in memory order.
    pub fn span<T: Scalar>(&self) -> Result<&[T]> {
        Ok(if self.layout.is_empty() { &[] } else { &self.buffer()?[self.layout.offset..][..self.layout.span()] })
    }

    /// The first element of a parameter, converted.
    pub fn first<T: Scalar>(&self) -> Result<T> {
        let first = with_element!(self.dtype, S => self.span::<S>()?.first().map(|value| value.cast()));
        first.ok_or_else(|| error!(InvalidInput, "expected a scalar, not an empty tensor"))
    }

    /// The elements of a parameter in row-major order, converted.
    pub fn list<T: Scalar>(&self) -> Result<Vec<T>> {
        let mut list = reserved(self.len())?;
        with_element!(self.dtype, S => {
            let buffer = self.buffer::<S>()?;
            list.extend(self.layout.positions().map(|position| buffer[position].cast::<T>()));
        });
        Ok(list)
    }

    /// The same buffer under another layout.
    pub fn view(&self, layout: Layout) -> Self {
        Self { storage: self.storage.clone(), dtype: self.dtype, layout }
    }

    pub fn permute(&self, order: &[usize]) -> Self {
        self.view(self.layout.permute(order))
    }

    /// `count` positions of `axis` from `start`.
    pub fn narrow(&self, axis: usize, start: usize, count: usize) -> Self {
        self.view(self.layout.slice(axis, start, count, 1))
    }

    pub fn broadcast(&self, shape: &[usize]) -> Result<Self> {
        let layout = self.layout.broadcast(shape);
        Ok(self.view(layout.ok_or_else(|| error!(Internal, "{:?} does not broadcast to {shape:?}", self.shape()))?))
    }

    /// A view if the layout allows one, else a copy.
    pub fn reshape(&self, cx: Context, shape: &[usize]) -> Result<Self> {
        if let Some(layout) = self.layout.reshape(shape) {
            return Ok(self.view(layout));
        }
        let dense = self.dense(cx)?;
        Ok(dense.view(Layout { offset: dense.layout.offset, ..Layout::dense(shape) }))
    }

    /// This value row-major with no gaps, copied only if it is not.
    pub fn dense(&self, cx: Context) -> Result<Self> {
        self.dense_in(cx, &row_major(self.rank()))
    }

    /// This value with no gaps and its axes nested in `order`, copied only if it is not.
    pub fn dense_in(&self, cx: Context, order: &[usize]) -> Result<Self> {
        let permuted = self.layout.permute(order);
        if permuted.is_dense() {
            return Ok(self.clone());
        }
        if let Some(matrices) = Layout::coalesce(&[&permuted]).pop()
            && let [.., 1, (2..)] = matrices.strides[..]
        {
            let layout = Layout::dense_in(self.shape(), order);
            return with_element!(self.dtype, T => transpose(cx, self.buffer::<T>()?, &matrices, layout));
        }
        with_element!(self.dtype, T => {
            let source = self.buffer::<T>()?;
            cx.map_in(order, [&self.layout], &|out: &mut [T], [lane]| lane.copy(source, out))
        })
    }

    /// Shares the elements if they are the whole of a tensor, and otherwise copies them.
    pub fn to_tensor(&self, cx: Context) -> Result<Tensor> {
        let dense = self.dense(cx)?;
        match &dense.storage {
            Storage::Tensor(tensor) if tensor.len() == self.len() => tensor.reshape(self.shape()),
            _ => with_element!(self.dtype, T => {
                let mut values = reserved(self.len())?;
                values.extend_from_slice(dense.span::<T>()?);
                Tensor::new(self.shape(), values)
            }),
        }
    }
}

/// Copies `matrices`, whose columns are contiguous in `source`, row-major into a value of `layout`.
fn transpose<T: Scalar>(cx: Context, source: &[T], matrices: &Layout, layout: Layout) -> Result<Value> {
    /// Rows that are written together, so that each cache line that is read is used in full.
    const STRIP: usize = 16;
    let last = matrices.rank() - 1;
    let rows = matrices.shape[last - 1];
    let columns = matrices.shape[last];
    let stride = matrices.strides[last];
    let strip = STRIP.max(1024 / columns);
    cx.build(layout, strip * columns, 1, &|first, mut out: &mut [T]| {
        let mut row = first * strip;
        while !out.is_empty() {
            let count = strip.min(rows - row % rows).min(out.len() / columns);
            let start = matrix_start(matrices, row / rows) + row % rows;
            for column in 0..columns {
                for (out, &x) in out.chunks_exact_mut(columns).zip(&source[start + column * stride..][..count]) {
                    out[column] = x;
                }
            }
            row += count;
            out = &mut out[count * columns..];
        }
        Ok(())
    })
}

/// Where the matrix with this row-major `number` starts in a layout `[..., rows, columns]`.
pub fn matrix_start(layout: &Layout, mut number: usize) -> usize {
    let mut start = layout.offset;
    for (size, stride) in layout.axes().rev().skip(2) {
        start += number % size * stride;
        number /= size;
    }
    start
}

/// The axis order of a row-major tensor.
pub fn row_major(rank: usize) -> Vec<usize> {
    (0..rank).collect()
}
