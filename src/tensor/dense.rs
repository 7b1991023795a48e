//! The public tensor type: an immutable, dense array in host memory.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use half::f16;

use super::dtype::{DType, Data, Element, Stored, with_element};
use super::encoding::Encoding;
use super::quantized_constant::QuantizedElements;
use super::shape::{Dims, element_count};
use crate::error::{Error, Result, bail, ensure, error};

/// An immutable, row-major array in host memory. Clones and row slices share their elements.
///
/// ```
/// let batch = vkserve::Tensor::new([3, 2], vec![0.0_f32, 1.0, 2.0, 3.0, 4.0, 5.0])?;
/// assert_eq!(batch.rows(1..2)?.as_slice::<f32>()?, [2.0, 3.0]);
/// # Ok::<(), vkserve::Error>(())
/// ```
#[derive(Clone)]
pub struct Tensor {
    pub(super) data: Arc<Data>,
    /// The index in `data` of the first element.
    pub(super) start: usize,
    pub(super) shape: Vec<usize>,
    /// Set only for a constant of a graph. `data` then holds the bits that stand for its `F32` elements.
    pub(super) encoding: Option<Encoding>,
}

impl Tensor {
    /// Takes `values` without copying them. Fails unless they fill `shape` exactly.
    pub fn new<T: Element>(shape: impl Into<Vec<usize>>, values: Vec<T>) -> Result<Self> {
        let len = values.len();
        Self::from_data(shape.into(), T::wrap(values), len)
    }

    fn from_data(shape: Vec<usize>, data: Data, given: usize) -> Result<Self> {
        let needed = element_count(&shape)?;
        ensure!(needed == given, InvalidInput, "shape {} holds {needed} elements, not {given}", Dims(&shape));
        Ok(Self::unchecked(shape, data))
    }

    pub(super) fn unchecked(shape: Vec<usize>, data: Data) -> Self {
        Self { data: Arc::new(data), start: 0, shape, encoding: None }
    }

    /// A tensor of rank 0.
    pub fn scalar<T: Element>(value: T) -> Self {
        Self::unchecked(Vec::new(), T::wrap(vec![value]))
    }

    /// A tensor of rank 1.
    pub fn vector<T: Element>(values: Vec<T>) -> Self {
        Self::unchecked(vec![values.len()], T::wrap(values))
    }

    /// Copies elements from their bytes in native order. For `Bool`, any byte but 0 is true. Fails unless they fill
    /// `shape` exactly, and with `OutOfMemory` if there is no room for the copy.
    pub fn from_bytes(dtype: DType, shape: impl Into<Vec<usize>>, bytes: &[u8]) -> Result<Self> {
        Self::copy_from_bytes(dtype, shape.into(), bytes)
    }

    /// As [`Self::from_bytes`], but shares `bytes` if they are aligned. Booleans are copied, since they must be 0 or 1.
    #[cfg(feature = "server")]
    pub(crate) fn from_shared_bytes(dtype: DType, shape: Vec<usize>, bytes: prost::bytes::Bytes) -> Result<Self> {
        let fits = element_count(&shape)? * dtype.size() == bytes.len();
        if fits && dtype != DType::Bool && bytes.as_ptr().addr().is_multiple_of(dtype.size()) {
            Ok(Self::unchecked(shape, Data::Shared(dtype, bytes)))
        } else {
            Self::copy_from_bytes(dtype, shape, &bytes)
        }
    }

    fn copy_from_bytes(dtype: DType, shape: Vec<usize>, bytes: &[u8]) -> Result<Self> {
        fn zeroed<T: bytemuck::Zeroable>(bytes: usize) -> Result<Vec<T>> {
            bytemuck::try_zeroed_vec(bytes / size_of::<T>())
                .map_err(|()| error!(OutOfMemory, "there is no room to copy {bytes} bytes"))
        }
        fn copy<T: Element + bytemuck::Pod>(shape: Vec<usize>, bytes: &[u8]) -> Result<Tensor> {
            let mut values = zeroed::<T>(bytes.len())?;
            bytemuck::cast_slice_mut(&mut values).copy_from_slice(bytes);
            Tensor::new(shape, values)
        }
        let needed = element_count(&shape)? * dtype.size();
        let given = bytes.len();
        ensure!(needed == given, InvalidInput, "{dtype} {} takes {needed} bytes, not {given}", Dims(&shape));
        match dtype {
            DType::F32 => copy::<f32>(shape, bytes),
            DType::F16 => copy::<f16>(shape, bytes),
            DType::F64 => copy::<f64>(shape, bytes),
            DType::I64 => copy::<i64>(shape, bytes),
            DType::I32 => copy::<i32>(shape, bytes),
            DType::I8 => copy::<i8>(shape, bytes),
            DType::U8 => copy::<u8>(shape, bytes),
            DType::Bool => {
                let mut values = zeroed::<bool>(bytes.len())?;
                values.iter_mut().zip(bytes).for_each(|(value, &byte)| *value = byte != 0);
                Self::new(shape, values)
            }
        }
    }

    /// The zeros take no memory until they are read.
    pub(crate) fn zeros(dtype: DType, shape: Vec<usize>) -> Result<Self> {
        let count = element_count(&shape)?;
        let no_room = |()| error!(OutOfMemory, "there is no room for {count} zeros");
        with_element!(dtype, T => Self::new(shape, bytemuck::try_zeroed_vec::<T>(count).map_err(no_room)?))
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        if self.encoding.is_some() { DType::F32 } else { self.data.dtype() }
    }

    /// The size of each axis, outermost first.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Returns true if some axis has size 0.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The elements in row-major order. Fails if they are not of type `T`.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        let values = T::view(&self.data).filter(|_| self.encoding.is_none());
        let values = values.and_then(|values| values.get(self.start..self.start + self.len()));
        values.ok_or_else(|| self.borrow_error(T::DTYPE))
    }

    /// Returns true for a constant of a graph whose elements must be decoded before they can be borrowed.
    pub(crate) fn is_encoded(&self) -> bool {
        self.encoding.is_some() || matches!(*self.data, Data::Quantized(_))
    }

    /// Explains why the elements cannot be borrowed as `wanted`.
    fn borrow_error(&self, wanted: DType) -> Error {
        if self.is_stripped() {
            Error::stripped_constant()
        } else if self.is_encoded() {
            error!(Internal, "a constant is encoded")
        } else {
            error!(InvalidInput, "the tensor holds {}, not {wanted}", self.dtype())
        }
    }

    /// The elements' bytes in native order.
    pub fn as_bytes(&self) -> &[u8] {
        if let Data::Quantized(elements) = &*self.data {
            return elements.matrix.bytes();
        }
        let size = self.data.dtype().size();
        self.data.bytes().get(self.start * size..(self.start + self.len()) * size).unwrap_or_default()
    }

    /// The elements of any type as `f64`, in row-major order. Booleans are 0 and 1, and integers beyond 2⁵³ are rounded.
    pub fn iter_f64(&self) -> impl ExactSizeIterator<Item = f64> + Clone {
        (self.start..self.start + self.len()).map(|index| match (self.encoding, &*self.data) {
            (Some(encoding), Data::F16(bits)) => encoding.decode_one(bits[index]).into(),
            (_, data) => data.widened(index),
        })
    }

    /// The elements as a vector, copied only if another tensor shares them.
    pub fn into_vec<T: Element>(self) -> Result<Vec<T>> {
        self.into_unshared().or_else(|shared| Ok(shared.as_slice()?.to_vec()))
    }

    /// Returns the vector behind this tensor, or the tensor itself if it is shared, a slice, or of another type.
    pub(crate) fn into_unshared<T: Element>(self) -> Result<Vec<T>, Self> {
        if self.encoding.is_some() || T::view(&self.data).map(<[T]>::len) != Some(self.len()) {
            return Err(self);
        }
        match Arc::try_unwrap(self.data) {
            Ok(data) => Ok(T::take(data).unwrap_or_default()),
            Err(data) => Err(Self { data, ..self }),
        }
    }

    /// A range of the first axis, without a copy.
    pub fn rows(&self, rows: Range<usize>) -> Result<Self> {
        let fits = self.shape.first().is_some_and(|&count| rows.start <= rows.end && rows.end <= count);
        ensure!(fits, InvalidInput, "a tensor of shape {} has no rows {rows:?}", Dims(&self.shape));
        let mut slice = self.clone();
        slice.start += rows.start * self.shape[1..].iter().product::<usize>();
        slice.shape[0] = rows.len();
        Ok(slice)
    }

    /// Returns a tensor that keeps no other elements alive, as some rows of a batch would.
    pub(crate) fn detached(self) -> Result<Self> {
        let is_whole = self.data.bytes().len() == self.as_bytes().len();
        if is_whole { Ok(self) } else { Self::from_bytes(self.dtype(), self.shape(), self.as_bytes()) }
    }

    /// Returns a tensor of another shape that shares these elements.
    pub fn reshape(&self, shape: impl Into<Vec<usize>>) -> Result<Self> {
        self.with_shape(shape.into())
    }

    fn with_shape(&self, shape: Vec<usize>) -> Result<Self> {
        let fits = element_count(&shape)? == self.len();
        ensure!(fits, InvalidInput, "cannot reshape {} to {}", Dims(&self.shape), Dims(&shape));
        Ok(Self { data: self.data.clone(), start: self.start, shape, encoding: self.encoding })
    }

    /// Returns the type and shape without the elements, for a constant whose elements are kept elsewhere. No caller of
    /// the library sees such a tensor.
    pub(crate) fn stripped(&self) -> Self {
        let data = match &*self.data {
            Data::Quantized(elements) => {
                Data::Quantized(Box::new(QuantizedElements { matrix: elements.matrix.stripped(), ..**elements }))
            }
            data => with_element!(data.dtype(), T => <T as Stored>::wrap(Vec::new())),
        };
        Self { data: Arc::new(data), start: 0, shape: self.shape.clone(), encoding: self.encoding }
    }

    pub(crate) fn is_stripped(&self) -> bool {
        self.data.bytes().is_empty() && !self.is_empty()
    }

    /// The elements of an integer or boolean tensor, widened.
    pub(crate) fn to_i64s(&self) -> Result<Vec<i64>> {
        fn widen<T: Element + Into<i64>>(tensor: &Tensor) -> Result<Vec<i64>> {
            Ok(tensor.as_slice::<T>()?.iter().map(|&value| value.into()).collect())
        }
        match self.dtype() {
            DType::I64 => widen::<i64>(self),
            DType::I32 => widen::<i32>(self),
            DType::I8 => widen::<i8>(self),
            DType::U8 => widen::<u8>(self),
            DType::Bool => widen::<bool>(self),
            float => bail!(InvalidInput, "expected integers, not {float}"),
        }
    }
}

/// Tensors are equal if they have the same type, shape and bits, so a NaN equals itself.
impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        let has_same_elements = match (&*self.data, &*other.data) {
            (Data::Quantized(own), Data::Quantized(others)) => own == others && self.start == other.start,
            (Data::Quantized(_), _) | (_, Data::Quantized(_)) => false,
            _ => self.as_bytes() == other.as_bytes(),
        };
        (self.dtype(), self.encoding, &self.shape) == (other.dtype(), other.encoding, &other.shape) && has_same_elements
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 8;
        write!(f, "{}{} ", self.dtype(), Dims(&self.shape))?;
        let mut list = f.debug_list();
        with_element!(self.dtype(), T => list.entries(self.as_slice::<T>().unwrap_or_default().iter().take(SHOWN)));
        if self.len() > SHOWN { list.finish_non_exhaustive() } else { list.finish() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vector_goes_in_and_out_without_a_copy() {
        let values = vec![1.0_f32; 6];
        let address = values.as_ptr();
        let back = Tensor::new([2, 3], values).unwrap().into_vec::<f32>().unwrap();
        assert_eq!(back.as_ptr(), address);
    }

    #[test]
    fn a_row_slice_yields_only_its_rows() {
        let rows = Tensor::new([3, 2], (0..6).collect::<Vec<i32>>()).unwrap().rows(1..3).unwrap();
        assert_eq!(rows.rows(1..2).unwrap(), Tensor::new([1, 2], vec![4, 5]).unwrap());
        assert!(rows.iter_f64().eq([2.0, 3.0, 4.0, 5.0]));
        assert_eq!(rows.into_vec::<i32>().unwrap(), [2, 3, 4, 5]);
    }

    #[cfg(feature = "server")]
    #[test]
    fn aligned_bytes_are_shared_and_read_like_any_elements() {
        static VALUES: [i32; 4] = [1, 2, 3, 4];
        let bytes = prost::bytes::Bytes::from_static(bytemuck::cast_slice(&VALUES));
        let shared = Tensor::from_shared_bytes(DType::I32, vec![2, 2], bytes.clone()).unwrap();
        assert_eq!(shared.as_slice::<i32>().unwrap().as_ptr(), VALUES.as_ptr());
        assert!(shared.as_slice::<f32>().is_err() && shared.rows(1..2).unwrap().iter_f64().eq([3.0, 4.0]));
        assert_eq!(shared.into_vec::<i32>().unwrap(), [1, 2, 3, 4]);

        let unaligned = Tensor::from_shared_bytes(DType::I32, vec![1], bytes.slice(1..5)).unwrap();
        assert_eq!(unaligned.as_slice::<i32>().unwrap(), [2 << 24]);
        let booleans = Tensor::from_shared_bytes(DType::Bool, vec![2], bytes.slice(3..5)).unwrap();
        assert_eq!(booleans.as_bytes(), [0, 1]);
        assert!(Tensor::from_shared_bytes(DType::I32, vec![3], bytes).is_err());
    }

    #[test]
    fn mismatches_are_named() {
        let message = |result: Result<Tensor>| result.unwrap_err().to_string();
        assert_eq!(message(Tensor::new([2, 3], vec![0_u8; 5])), "shape [2,3] holds 6 elements, not 5");
        assert_eq!(message(Tensor::from_bytes(DType::F32, [2], &[0; 7])), "f32 [2] takes 8 bytes, not 7");
        assert_eq!(message(Tensor::scalar(1).rows(0..1)), "a tensor of shape [] has no rows 0..1");
        assert!(message(Tensor::new([usize::MAX, 0, 2], Vec::<u8>::new())).ends_with("is too large"));
    }
}
