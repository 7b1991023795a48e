//! Element types, shapes and tensors as the protocol spells them.

use prost::bytes::Bytes;

use crate::error::{ensure, error};
use crate::{DType, Result, Tensor};

/// The most axes of a tensor, and so the deepest nesting of its JSON.
pub const MAX_RANK: usize = 32;

/// Each type with its name, and its number in a model's configuration.
pub(super) const TYPES: [(DType, &str, i32); 8] = [
    (DType::F32, "FP32", 11),
    (DType::F16, "FP16", 10),
    (DType::F64, "FP64", 12),
    (DType::I64, "INT64", 9),
    (DType::I32, "INT32", 8),
    (DType::I8, "INT8", 6),
    (DType::U8, "UINT8", 2),
    (DType::Bool, "BOOL", 1),
];

pub fn datatype(dtype: DType) -> &'static str {
    TYPES.iter().find(|row| row.0 == dtype).map_or("INVALID", |row| row.1)
}

pub fn parse_datatype(datatype: &str) -> Result<DType> {
    TYPES.iter().find(|row| row.1 == datatype).map(|row| row.0).ok_or_else(|| {
        error!(InvalidInput, "the datatype {datatype:?} is none of {}", TYPES.map(|row| row.1).join(", "))
    })
}

pub fn parse_shape(sizes: &[i64]) -> Result<Vec<usize>> {
    ensure!(sizes.len() <= MAX_RANK, InvalidInput, "a shape has more than {MAX_RANK} axes");
    let shape: Result<_, _> = sizes.iter().map(|&size| usize::try_from(size)).collect();
    shape.map_err(|_| error!(InvalidInput, "the shape {sizes:?} has a negative size"))
}

pub fn wire_shape(shape: &[usize]) -> Vec<i64> {
    shape.iter().map(|&size| size as i64).collect()
}

/// The elements, without a copy.
pub fn tensor_bytes(tensor: Tensor) -> Bytes {
    struct Owner(Tensor);
    impl AsRef<[u8]> for Owner {
        fn as_ref(&self) -> &[u8] {
            self.0.as_bytes()
        }
    }
    Bytes::from_owner(Owner(tensor))
}
