//! Paddle's element types.

use std::fmt;

use crate::error::{Result, error};
use crate::tensor::DType;

/// An element type, identified by its number in Paddle's protobuf.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PaddleType(pub i64);

struct TypeInfo {
    code: i64,
    /// The type's name in an attribute of a `.json`.
    name: &'static str,
    /// The type's name in a tensor type of a `.json`.
    short_name: &'static str,
    /// The type of such a value in the graph, or `None` if the type is not supported.
    compute_dtype: Option<DType>,
}

const TYPES: &[TypeInfo] = &[
    TypeInfo { code: 0, name: "bool", short_name: "bool", compute_dtype: Some(DType::Bool) },
    TypeInfo { code: 1, name: "int16", short_name: "i16", compute_dtype: None },
    TypeInfo { code: 2, name: "int32", short_name: "i32", compute_dtype: Some(DType::I32) },
    TypeInfo { code: 3, name: "int64", short_name: "i64", compute_dtype: Some(DType::I64) },
    TypeInfo { code: 4, name: "float16", short_name: "f16", compute_dtype: Some(DType::F32) },
    TypeInfo { code: 5, name: "float32", short_name: "f32", compute_dtype: Some(DType::F32) },
    TypeInfo { code: 6, name: "float64", short_name: "f64", compute_dtype: Some(DType::F64) },
    TypeInfo { code: 20, name: "uint8", short_name: "ui8", compute_dtype: Some(DType::U8) },
    TypeInfo { code: 21, name: "int8", short_name: "i8", compute_dtype: Some(DType::I8) },
    TypeInfo { code: 22, name: "bfloat16", short_name: "bf16", compute_dtype: Some(DType::F32) },
    TypeInfo { code: 23, name: "complex64", short_name: "c64", compute_dtype: None },
    TypeInfo { code: 24, name: "complex128", short_name: "c128", compute_dtype: None },
];

impl PaddleType {
    pub const F16: Self = Self(4);
    pub const BF16: Self = Self(22);
    const UNKNOWN: Self = Self(i64::MAX);

    pub fn named(name: &str) -> Self {
        let info = TYPES.iter().find(|info| info.name == name || info.short_name == name);
        info.map_or(Self::UNKNOWN, |info| Self(info.code))
    }

    fn info(self) -> Option<&'static TypeInfo> {
        TYPES.iter().find(|info| info.code == self.0)
    }

    /// The type of such a value in the graph.
    pub fn compute_dtype(self) -> Result<DType> {
        let dtype = self.info().and_then(|info| info.compute_dtype);
        dtype.ok_or_else(|| error!(Unsupported, "the type {self} is not supported"))
    }

    /// The type of such a value as a model's input or output.
    pub fn io_dtype(self) -> Result<DType> {
        match self {
            Self::F16 => Ok(DType::F16),
            Self::BF16 => Err(error!(Unsupported, "the type {self} is not supported")),
            _ => self.compute_dtype(),
        }
    }
}

impl fmt::Display for PaddleType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.info().map_or("that it has", |info| info.name))
    }
}

/// The type and shape that a program declares for a tensor. A negative size is dynamic.
#[derive(Clone, Debug, PartialEq)]
pub struct PaddleTensorType {
    pub element: PaddleType,
    pub sizes: Vec<i64>,
}
