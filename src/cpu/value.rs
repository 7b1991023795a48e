//! The tensors that flow between nodes on the CPU: a shared buffer, and a strided layout over it.

use std::any::Any;
use std::sync::{Arc, OnceLock};

use super::memory::{PooledBuffer, try_with_capacity};
use super::number::{Scalar, Widened};
use crate::error::{Error, Result, error};
use crate::graph::Quantization;
use crate::tensor::{DType, Encoding, Layout, QuantizedMatrix, Tensor, WeightRole, with_element};

#[derive(Clone)]
pub struct CpuValue {
    backing: Backing,
    pub dtype: DType,
    pub layout: Layout,
}

#[derive(Clone)]
enum Backing {
    Tensor(Tensor),
    /// A [`PooledBuffer`] of the value's element type.
    Pooled(Arc<dyn Any + Send + Sync>),
    Encoded(Arc<EncodedConstant>),
    Quantized(Arc<QuantizedActivation>),
}

/// An encoded constant. A kernel that has packed it never asks for its elements, so it is decoded on demand.
struct EncodedConstant {
    tensor: Tensor,
    /// If the constant has 16-bit floats, their bits as `F16`.
    bits: Tensor,
    decoded: OnceLock<Result<Tensor>>,
}

/// An `F32` activation that is held as `U8` codes. Its views show each element once.
struct QuantizedActivation {
    codes: CpuValue,
    /// The buffer of codes is cut into equal parts, one for each of these.
    samples: Vec<Quantization>,
}

impl From<Tensor> for CpuValue {
    fn from(tensor: Tensor) -> Self {
        let dtype = tensor.dtype();
        let layout = Layout::dense(tensor.shape());
        let backing = if tensor.is_encoded() {
            Backing::Encoded(Arc::new(EncodedConstant { bits: tensor.stored(), tensor, decoded: OnceLock::new() }))
        } else {
            Backing::Tensor(tensor)
        };
        Self { backing, dtype, layout }
    }
}

impl CpuValue {
    pub fn new<T: Scalar>(buffer: PooledBuffer<T>, layout: Layout) -> Self {
        let backing = match buffer.into_vec() {
            Ok(values) => Backing::Tensor(Tensor::vector(values)),
            Err(buffer) => Backing::Pooled(Arc::new(buffer)),
        };
        Self { backing, dtype: T::DTYPE, layout }
    }

    /// Returns the `F32` value that `codes` stand for. They fill their buffer.
    pub fn of_codes(codes: Self, samples: Vec<Quantization>) -> Self {
        let layout = codes.layout.clone();
        Self {
            backing: Backing::Quantized(Arc::new(QuantizedActivation { codes, samples })),
            dtype: DType::F32,
            layout,
        }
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

    /// Returns the bytes that this value keeps allocated. A view of a tensor keeps none of its own.
    pub fn own_bytes(&self) -> usize {
        if matches!(self.backing, Backing::Pooled(_)) { self.len() * self.dtype.size() } else { 0 }
    }

    /// If this is a view of an encoded constant, returns the bits of the whole constant as `F16`, and their encoding.
    pub fn encoded_bits(&self) -> Option<(&Tensor, Encoding)> {
        let Backing::Encoded(encoded) = &self.backing else { return None };
        Some((&encoded.bits, encoded.tensor.encoding()?))
    }

    /// Returns the matrix of a quantised constant, if this is the whole of one that suits `role`.
    pub fn quantized_weights(&self, role: WeightRole) -> Option<&QuantizedMatrix> {
        let Backing::Encoded(encoded) = &self.backing else { return None };
        let is_whole = self.shape() == encoded.tensor.shape() && self.layout.is_dense();
        encoded.tensor.quantized_as(role).filter(|_| is_whole)
    }

    /// If this is a quantised activation, returns its whole buffer of codes, and the quantisations of equal parts of it.
    pub fn code_buffer(&self) -> Option<(&Self, &[Quantization])> {
        let Backing::Quantized(quantized) = &self.backing else { return None };
        Some((&quantized.codes, &quantized.samples))
    }

    /// Returns the `U8` codes of a quantised activation, with the quantisations of equal parts of its first axis. Returns
    /// `None` if the parts lie along another axis.
    pub fn codes(&self) -> Option<(Self, &[Quantization])> {
        let (codes, samples) = self.code_buffer()?;
        let follows_samples =
            |(size, stride): (usize, usize)| size.is_multiple_of(samples.len()) && size * stride == codes.len();
        let is_usable = samples.len() == 1 || self.layout.axes().next().is_some_and(follows_samples);
        is_usable.then(|| (codes.view(self.layout.clone()), samples))
    }

    /// Returns the tensor that this is a view of, unless the buffer is pooled or encoded.
    pub fn backing_tensor(&self) -> Option<&Tensor> {
        if let Backing::Tensor(tensor) = &self.backing { Some(tensor) } else { None }
    }

    /// Returns the whole buffer, which the layout indexes.
    pub fn buffer<T: Scalar>(&self) -> Result<&[T]> {
        let buffer = match &self.backing {
            Backing::Tensor(tensor) => tensor.as_slice().ok(),
            Backing::Pooled(buffer) => buffer.downcast_ref::<PooledBuffer<T>>().map(|buffer| &**buffer),
            Backing::Encoded(encoded) => encoded.decoded()?.as_slice().ok(),
            Backing::Quantized(_) => None,
        };
        buffer.ok_or_else(|| self.type_error(T::DTYPE))
    }

    fn type_error(&self, expected: DType) -> Error {
        error!(Internal, "a kernel for {expected} was given {}", self.dtype)
    }

    /// Returns the buffer from the first element to the last. Without gaps, that is the elements in memory order.
    pub fn span<T: Scalar>(&self) -> Result<&[T]> {
        Ok(if self.layout.is_empty() { &[] } else { &self.buffer()?[self.layout.offset..][..self.layout.span()] })
    }

    /// Returns the first element, converted to `T`.
    pub fn first<T: Scalar>(&self) -> Result<T> {
        Ok(self.first_widened()?.cast())
    }

    fn first_widened(&self) -> Result<Widened> {
        let first = with_element!(self.dtype, S => self.span::<S>()?.first().map(|value| value.widened()));
        first.ok_or_else(|| error!(InvalidInput, "expected a scalar, not an empty tensor"))
    }

    /// Copies the elements, which must be of type `T`, in row-major order.
    pub fn to_vec<T: Scalar>(&self) -> Result<Vec<T>> {
        let buffer = self.buffer::<T>()?;
        let mut values = try_with_capacity(self.len())?;
        values.extend(self.layout.positions().map(|position| buffer[position]));
        Ok(values)
    }

    /// Returns the same buffer under another layout.
    pub fn view(&self, layout: Layout) -> Self {
        Self { backing: self.backing.clone(), dtype: self.dtype, layout }
    }

    pub fn permute(&self, order: &[usize]) -> Self {
        self.view(self.layout.permute(order))
    }

    /// Returns a view of `count` positions of `axis`, from `start` on.
    pub fn slice(&self, axis: usize, start: usize, count: usize) -> Self {
        self.view(self.layout.slice(axis, start, count, 1))
    }

    pub fn broadcast(&self, shape: &[usize]) -> Result<Self> {
        let layout = self.layout.broadcast(shape);
        Ok(self.view(layout.ok_or_else(|| error!(Internal, "{:?} does not broadcast to {shape:?}", self.shape()))?))
    }
}

impl EncodedConstant {
    fn decoded(&self) -> Result<&Tensor> {
        let decoded = self.decoded.get_or_init(|| self.tensor.decoded());
        decoded.as_ref().map_err(Error::clone)
    }
}

/// Returns where the matrix with the row-major index `number` starts in a layout `[..., rows, columns]`.
pub fn matrix_start(layout: &Layout, mut number: usize) -> usize {
    let mut start = layout.offset;
    for (size, stride) in layout.axes().rev().skip(2) {
        start += number % size * stride;
        number /= size;
    }
    start
}

/// Returns the axis order of a row-major tensor.
pub fn row_major(rank: usize) -> Vec<usize> {
    (0..rank).collect()
}
