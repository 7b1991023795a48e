//! Element types, shapes and tensors as the protocol spells them.

use prost::bytes::Bytes;

use crate::collections::CollectSmall;
use crate::error::{ensure, error};
use crate::{DType, Result, Tensor};

/// The most axes of a tensor, and so the deepest nesting of its JSON.
pub const MAX_RANK: usize = 32;

/// The `datatype` of strings, which no tensor of the engine has.
pub const BYTES: &str = "BYTES";

struct ProtocolType {
    dtype: DType,
    /// The `datatype` in a request or a response.
    name: &'static str,
    /// The `data_type` in Triton's model configuration.
    number: i32,
}

const TYPES: [ProtocolType; 8] = [
    ProtocolType { dtype: DType::F32, name: "FP32", number: 11 },
    ProtocolType { dtype: DType::F16, name: "FP16", number: 10 },
    ProtocolType { dtype: DType::F64, name: "FP64", number: 12 },
    ProtocolType { dtype: DType::I64, name: "INT64", number: 9 },
    ProtocolType { dtype: DType::I32, name: "INT32", number: 8 },
    ProtocolType { dtype: DType::I8, name: "INT8", number: 6 },
    ProtocolType { dtype: DType::U8, name: "UINT8", number: 2 },
    ProtocolType { dtype: DType::Bool, name: "BOOL", number: 1 },
];

/// The protocol's name for a type, such as `FP32`.
pub fn datatype(dtype: DType) -> &'static str {
    TYPES.iter().find(|known| known.dtype == dtype).map_or("INVALID", |known| known.name)
}

/// The number of a type in Triton's model configuration.
pub fn type_number(dtype: DType) -> i32 {
    TYPES.iter().find(|known| known.dtype == dtype).map_or(0, |known| known.number)
}

pub fn datatype_of_number(number: i32) -> &'static str {
    TYPES.iter().find(|known| known.number == number).map_or("INVALID", |known| known.name)
}

pub fn parse_datatype(datatype: &str) -> Result<DType> {
    TYPES.iter().find(|known| known.name == datatype).map(|known| known.dtype).ok_or_else(|| {
        error!(InvalidInput, "the datatype {datatype:?} is none of {}", TYPES.map(|known| known.name).join(", "))
    })
}

pub fn parse_shape(sizes: &[i64]) -> Result<Vec<usize>> {
    ensure!(sizes.len() <= MAX_RANK, InvalidInput, "a shape has more than {MAX_RANK} axes");
    let shape: Result<_, _> = sizes.iter().map(|&size| usize::try_from(size)).collect_small();
    shape.map_err(|_| error!(InvalidInput, "the shape {sizes:?} has a negative size"))
}

pub fn wire_shape(shape: &[usize]) -> Vec<i64> {
    shape.iter().map(|&size| size as i64).collect_small()
}

/// Shares a tensor's elements as bytes, without copying them.
pub fn tensor_bytes(tensor: Tensor) -> Bytes {
    struct Owner(Tensor);
    impl AsRef<[u8]> for Owner {
        fn as_ref(&self) -> &[u8] {
            self.0.as_bytes()
        }
    }
    Bytes::from_owner(Owner(tensor))
}
