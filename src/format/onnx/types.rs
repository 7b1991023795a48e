//! ONNX's element types, and the typed values that names are bound to during an import.

use std::fmt;
use std::rc::Rc;

use crate::error::{Result, bail};
use crate::graph::ValueId;
use crate::tensor::DType;

/// An element type as the file declares it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnnxType {
    Native(DType),
    /// bf16 is allowed only in constants, and is computed as f32.
    Bf16,
    /// An integer of 4 or 16 bits. These are allowed only as the codes of quantised values, inside a model.
    Code {
        bits: u32,
        is_signed: bool,
    },
}

impl fmt::Display for OnnxType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Native(dtype) => dtype.fmt(f),
            Self::Bf16 => f.write_str("bf16"),
            Self::Code { bits, is_signed } => write!(f, "{}{bits}", if is_signed { 'i' } else { 'u' }),
        }
    }
}

impl OnnxType {
    pub const F16: Self = Self::Native(DType::F16);

    pub fn from_code(code: i64) -> Result<Self> {
        const NAMES: &str = "undefined f32 u8 i8 u16 i16 i32 i64 string bool f16 f64 u32 u64 complex64 complex128 bf16 \
            f8e4m3fn f8e4m3fnuz f8e5m2 f8e5m2fnuz u4 i4 f4e2m1 f8e8m0 u2 i2";
        Ok(match code {
            1 => Self::Native(DType::F32),
            2 => Self::Native(DType::U8),
            3 => Self::Native(DType::I8),
            4 | 5 => Self::Code { bits: 16, is_signed: code == 5 },
            21 | 22 => Self::Code { bits: 4, is_signed: code == 22 },
            6 => Self::Native(DType::I32),
            7 => Self::Native(DType::I64),
            9 => Self::Native(DType::Bool),
            10 => Self::F16,
            11 => Self::Native(DType::F64),
            16 => Self::Bf16,
            ..=0 => bail!(InvalidModel, "{code} is not an element type"),
            _ => match NAMES.split(' ').nth(code as usize) {
                Some(name) => bail!(Unsupported, "the type {name} is not supported"),
                None => bail!(Unsupported, "element type {code} is not supported"),
            },
        })
    }

    /// The type of such a value in the graph.
    pub fn compute_dtype(self) -> DType {
        match self {
            Self::F16 | Self::Bf16 => DType::F32,
            Self::Native(dtype) => dtype,
            Self::Code { bits: 16, .. } => DType::I32,
            Self::Code { is_signed: true, .. } => DType::I8,
            Self::Code { .. } => DType::U8,
        }
    }

    /// The type of such a value as a model's input or output.
    pub fn io_dtype(self) -> Result<DType> {
        match self {
            Self::Native(dtype) => Ok(dtype),
            _ => bail!(Unsupported, "the type {self} is not supported"),
        }
    }
}

/// A value of the graph, and the type that the file gives it.
#[derive(Clone, Copy, Debug)]
pub struct TypedValue {
    pub id: ValueId,
    pub declared: OnnxType,
}

/// The value that a name is bound to. A sequence exists only during the import, so its length must be known then.
#[derive(Clone, Debug)]
pub enum Binding {
    Tensor(TypedValue),
    Sequence(Rc<[TypedValue]>),
}

impl Binding {
    pub fn new(id: ValueId, declared: OnnxType) -> Self {
        Self::Tensor(TypedValue { id, declared })
    }

    pub fn tensor(&self) -> Result<TypedValue> {
        match self {
            Self::Tensor(value) => Ok(*value),
            Self::Sequence(_) => bail!(Unsupported, "a sequence is used where only a tensor is supported"),
        }
    }
}
