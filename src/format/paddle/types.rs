//! Paddle's element types.

use std::fmt;

use crate::error::{Result, error};
use crate::tensor::DType;

/// A type, by its number in the protobuf.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Element(pub i64);

/// The number, the name in a `.json` program's attributes and in its types, and the type that holds it in a graph.
const ELEMENTS: &[(i64, [&str; 2], Option<DType>)] = &[
    (0, ["bool", "bool"], Some(DType::Bool)),
    (1, ["int16", "i16"], None),
    (2, ["int32", "i32"], Some(DType::I32)),
    (3, ["int64", "i64"], Some(DType::I64)),
    (4, ["float16", "f16"], Some(DType::F32)),
    (5, ["float32", "f32"], Some(DType::F32)),
    (6, ["float64", "f64"], Some(DType::F64)),
    (20, ["uint8", "ui8"], Some(DType::U8)),
    (21, ["int8", "i8"], Some(DType::I8)),
    (22, ["bfloat16", "bf16"], Some(DType::F32)),
    (23, ["complex64", "c64"], None),
    (24, ["complex128", "c128"], None),
];

impl Element {
    pub const F16: Self = Self(4);
    pub const BF16: Self = Self(22);
    const UNKNOWN: Self = Self(i64::MAX);

    pub fn named(name: &str) -> Self {
        ELEMENTS.iter().find(|(_, names, _)| names.contains(&name)).map_or(Self::UNKNOWN, |row| Self(row.0))
    }

    /// The type that holds this one inside a graph.
    pub fn inside(self) -> Result<DType> {
        let dtype = ELEMENTS.iter().find(|row| row.0 == self.0).and_then(|row| row.2);
        dtype.ok_or_else(|| error!(Unsupported, "the type {self} is not supported"))
    }

    /// This type bit for bit, as an input or an output needs it.
    pub fn exactly(self) -> Result<DType> {
        match self {
            Self::F16 => Ok(DType::F16),
            Self::BF16 => Err(error!(Unsupported, "the type {self} is not supported")),
            _ => self.inside(),
        }
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(ELEMENTS.iter().find(|row| row.0 == self.0).map_or("that it has", |row| row.1[0]))
    }
}

/// What a program says of a tensor. A negative size is dynamic.
#[derive(Clone, Debug, PartialEq)]
pub struct Declared {
    pub element: Element,
    pub sizes: Vec<i64>,
}
