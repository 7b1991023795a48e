//! `vks_tensor`, in both directions.

use std::ffi::{CString, c_char};
use std::marker::PhantomData;
use std::ptr;

use super::pointers::{Array, Text, c_string, null};
use super::status::{Failure, Result};
use crate::{DType, ErrorKind, Tensor, TensorInfo};

/// Numbered from 1, so a new one goes last.
const DTYPES: [DType; 8] =
    [DType::F32, DType::F16, DType::I64, DType::I32, DType::I8, DType::U8, DType::Bool, DType::F64];
const UNKNOWN: i32 = -1;
/// A `size` above this was never initialised.
const LARGEST: usize = 1024;

/// The struct of the header, with the pointers of one direction or the other.
#[derive(Clone, Copy)]
#[repr(C)]
struct Fields<Name, Shape, Data> {
    size: usize,
    name: Name,
    dtype: i32,
    rank: i32,
    shape: Shape,
    data: Data,
    bytes: usize,
}

type Incoming<'a> = Fields<Text<'a>, Array<'a, i64>, Array<'a, u8>>;
type Outgoing = Fields<*const c_char, *const i64, *const u8>;

/// A pointer to a `vks_tensor` of this or a later header. Only C can make one.
#[repr(transparent)]
pub struct Pointer<'a>(*mut Outgoing, PhantomData<&'a ()>);

impl Pointer<'_> {
    /// Copies the tensor, and gives it with its name.
    pub fn read(&self) -> Result<(String, Tensor)> {
        let later = self.later_bytes()?;
        // SAFETY: by its size, the struct has our fields and `later` bytes more.
        let (fields, later) = unsafe {
            (self.0.cast::<Incoming>().read(), std::slice::from_raw_parts(self.0.add(1).cast::<u8>(), later))
        };
        if later.iter().any(|&byte| byte != 0) {
            return Err(Failure::new(ErrorKind::Unsupported, "the tensor uses fields of a later release of vkserve"));
        }
        let name = fields.name.read("the tensor's name")?;
        Ok((name.into(), fields.copy().map_err(|failure| failure.at(&format!("input \"{name}\"")))?))
    }

    /// Points the struct at `held`, and zeroes any fields of a later header.
    pub fn write(&self, held: &Held) -> Result<()> {
        let later = self.later_bytes()?;
        let data = held.tensor.as_ref().map(Tensor::as_bytes).unwrap_or_default();
        let shape = held.shape.as_deref().unwrap_or_default();
        let fields = Outgoing {
            size: size_of::<Outgoing>() + later,
            name: held.name.as_ptr(),
            dtype: (1..).zip(DTYPES).find(|known| known.1 == held.dtype).map_or(0, |known| known.0),
            rank: held.shape.as_ref().map_or(UNKNOWN, |shape| shape.len() as i32),
            shape: address(shape),
            data: address(data),
            bytes: data.len(),
        };
        // SAFETY: by its size, the struct has our fields and `later` bytes more. Here C passes a writable one.
        unsafe {
            self.0.write(fields);
            self.0.add(1).cast::<u8>().write_bytes(0, later);
        }
        Ok(())
    }

    /// By how much the caller's struct is longer than ours.
    fn later_bytes(&self) -> Result<usize> {
        // SAFETY: it is null, or begins with its size.
        let size = *unsafe { self.0.cast::<usize>().as_ref() }.ok_or_else(|| null("the tensor"))?;
        let later = size.checked_sub(size_of::<Outgoing>()).filter(|_| size <= LARGEST);
        later.ok_or_else(|| Failure::input(format!("the tensor's size field is {size}; begin with VKS_TENSOR_INIT")))
    }
}

impl Incoming<'_> {
    fn copy(self) -> Result<Tensor> {
        let dtype = (1..).zip(DTYPES).find(|known| known.0 == self.dtype);
        let (_, dtype) = dtype.ok_or_else(|| Failure::input(format!("{} is not a dtype", self.dtype)))?;
        let rank = self.rank.try_into().map_err(|_| Failure::input(format!("the rank is {}", self.rank)))?;
        // SAFETY: each array goes with its own length.
        let (shape, data) = unsafe { (self.shape.read(rank, "the shape")?, self.data.read(self.bytes, "the data")?) };
        let sizes: Result<Vec<usize>, _> = shape.iter().map(|&size| size.try_into()).collect();
        let sizes = sizes.map_err(|_| Failure::input(format!("shape {shape:?} has a size that is out of range")))?;
        Ok(Tensor::from_bytes(dtype, sizes, data)?)
    }
}

/// A tensor or a description, in the form that C reads. It lives as long as its handle.
pub struct Held {
    name: CString,
    dtype: DType,
    shape: Option<Vec<i64>>,
    tensor: Option<Tensor>,
}

impl Held {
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
