//! `vks_tensor`: copies a tensor in from C, and points C at a tensor of ours.

use std::ffi::{CString, c_char};
use std::marker::PhantomData;
use std::ptr;

use super::pointers::{ArrayArg, StrArg, c_string, null};
use super::status::{CError, Result};
use crate::{DType, ErrorKind, Tensor, TensorInfo};

/// C numbers these from 1, so a new type must go last.
const DTYPES: [DType; 8] =
    [DType::F32, DType::F16, DType::I64, DType::I32, DType::I8, DType::U8, DType::Bool, DType::F64];
const UNKNOWN: i32 = -1;
/// A struct whose `size` field is larger than this was never initialised.
const MAX_STRUCT_BYTES: usize = 1024;

/// The layout of `vks_tensor`. The pointer types differ between a tensor that is read and one that is written.
#[derive(Clone, Copy)]
#[repr(C)]
struct CTensor<Name, Shape, Data> {
    size: usize,
    name: Name,
    dtype: i32,
    rank: i32,
    shape: Shape,
    data: Data,
    bytes: usize,
}

type TensorFromC<'a> = CTensor<StrArg<'a>, ArrayArg<'a, i64>, ArrayArg<'a, u8>>;
type TensorForC = CTensor<*const c_char, *const i64, *const u8>;

/// A pointer to a `vks_tensor` of this or a later header. Only C can make one.
#[repr(transparent)]
pub struct TensorPointer<'a>(*mut TensorForC, PhantomData<&'a ()>);

impl TensorPointer<'_> {
    /// Returns the tensor's name and a copy of the tensor.
    pub fn read(&self) -> Result<(String, Tensor)> {
        let extra_bytes = self.extra_bytes()?;
        // SAFETY: by its size, the struct has our fields and `extra_bytes` bytes more.
        let fields = unsafe { self.0.cast::<TensorFromC>().read() };
        // SAFETY: as above.
        let later_fields = unsafe { std::slice::from_raw_parts(self.0.add(1).cast::<u8>(), extra_bytes) };
        if later_fields.iter().any(|&byte| byte != 0) {
            return Err(CError::new(ErrorKind::Unsupported, "the tensor uses fields of a later release of vkserve"));
        }
        let name = fields.name.read("the tensor's name")?;
        Ok((name.into(), fields.copy().map_err(|error| error.context(&format!("input \"{name}\"")))?))
    }

    /// Points the struct at `exported`, and zeroes any fields of a later header.
    pub fn write(&self, exported: &ExportedTensor) -> Result<()> {
        let extra_bytes = self.extra_bytes()?;
        let data = exported.tensor.as_ref().map(Tensor::as_bytes).unwrap_or_default();
        let shape = exported.shape.as_deref().unwrap_or_default();
        let fields = TensorForC {
            size: size_of::<TensorForC>() + extra_bytes,
            name: exported.name.as_ptr(),
            dtype: DTYPES.iter().position(|&dtype| dtype == exported.dtype).map_or(0, |index| index as i32 + 1),
            rank: exported.shape.as_ref().map_or(UNKNOWN, |shape| shape.len() as i32),
            shape: address(shape),
            data: address(data),
            bytes: data.len(),
        };
        // SAFETY: by its size, the struct has our fields and `extra_bytes` bytes more. Here C passes a writable one.
        unsafe {
            self.0.write(fields);
            self.0.add(1).cast::<u8>().write_bytes(0, extra_bytes);
        }
        Ok(())
    }

    /// The number of bytes by which the caller's struct, from a later header, is longer than ours.
    fn extra_bytes(&self) -> Result<usize> {
        // SAFETY: the pointer is null, or points to a struct that begins with its size.
        let size = *unsafe { self.0.cast::<usize>().as_ref() }.ok_or_else(|| null("the tensor"))?;
        let extra_bytes = size.checked_sub(size_of::<TensorForC>()).filter(|_| size <= MAX_STRUCT_BYTES);
        extra_bytes.ok_or_else(|| {
            CError::invalid_input(format!("the tensor's size field is {size}; begin with VKS_TENSOR_INIT"))
        })
    }
}

impl TensorFromC<'_> {
    fn copy(self) -> Result<Tensor> {
        let dtype = (1..).zip(DTYPES).find(|&(number, _)| number == self.dtype);
        let (_, dtype) = dtype.ok_or_else(|| CError::invalid_input(format!("{} is not a dtype", self.dtype)))?;
        let rank = self.rank.try_into().map_err(|_| CError::invalid_input(format!("the rank is {}", self.rank)))?;
        // SAFETY: each array goes with its own length.
        let shape = unsafe { self.shape.read(rank, "the shape") }?;
        // SAFETY: as above.
        let data = unsafe { self.data.read(self.bytes, "the data") }?;
        let sizes: Result<Vec<usize>, _> = shape.iter().map(|&size| size.try_into()).collect();
        let sizes =
            sizes.map_err(|_| CError::invalid_input(format!("shape {shape:?} has a size that is out of range")))?;
        Ok(Tensor::from_bytes(dtype, sizes, data)?)
    }
}

/// A tensor or a tensor's description, in the form that C reads. C's pointers into it are valid as long as its handle is.
pub struct ExportedTensor {
    name: CString,
    dtype: DType,
    shape: Option<Vec<i64>>,
    tensor: Option<Tensor>,
}

impl ExportedTensor {
    pub fn description(info: &TensorInfo) -> Self {
        let size = |size: Option<usize>| size.map_or(UNKNOWN.into(), |size| size as i64);
        let shape = info.shape().map(|axes| axes.iter().map(|axis| size(axis.size())).collect());
        Self { name: c_string(info.name()), dtype: info.dtype(), shape, tensor: None }
    }

    pub fn value((name, tensor): (&str, &Tensor)) -> Self {
        let shape = tensor.shape().iter().map(|&size| size as i64).collect();
        Self { name: c_string(name), dtype: tensor.dtype(), shape: Some(shape), tensor: Some(tensor.clone()) }
    }
}

fn address<T>(items: &[T]) -> *const T {
    if items.is_empty() { ptr::null() } else { items.as_ptr() }
}
