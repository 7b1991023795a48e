//! Facts: what shape inference knows about a value before a request arrives.

use std::fmt;

use crate::collections::CollectSmall;
use crate::tensor::{DType, Tensor};

/// A size or other integer that is either known or symbolic. A symbol has the same value wherever it appears.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Dim {
    Fixed(i64),
    Symbol(u32),
}

impl Dim {
    pub fn value(self) -> Option<i64> {
        if let Self::Fixed(value) = self { Some(value) } else { None }
    }

    /// The size of an axis, if it is known.
    pub fn size(self) -> Option<usize> {
        match self {
            Self::Fixed(size) => usize::try_from(size).ok(),
            Self::Symbol(_) => None,
        }
    }
}

impl From<usize> for Dim {
    fn from(size: usize) -> Self {
        Self::Fixed(size as i64)
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => size.fmt(f),
            Self::Symbol(_) => f.write_str("?"),
        }
    }
}

/// The type, shape and contents that a value has in every run that succeeds.
#[derive(Clone, Debug, PartialEq)]
pub struct Fact {
    pub dtype: DType,
    /// The shape, or `None` if even the rank depends on data.
    pub shape: Option<Vec<Dim>>,
    pub contents: Contents,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Contents {
    Unknown,
    /// The elements of a short `I64`, `I32` or `Bool` tensor that was computed from shapes.
    Dims(Vec<Dim>),
    Constant(Tensor),
}

impl Fact {
    pub fn of_constant(tensor: Tensor) -> Self {
        Self { contents: Contents::Constant(tensor.clone()), ..Self::of_shape(tensor.dtype(), tensor.shape()) }
    }

    pub fn of_shape(dtype: DType, shape: &[usize]) -> Self {
        Self { dtype, shape: Some(shape.iter().map(|&size| size.into()).collect_small()), contents: Contents::Unknown }
    }

    pub fn rank(&self) -> Option<usize> {
        self.shape.as_ref().map(Vec::len)
    }

    /// The shape, if every size is known.
    pub fn sizes(&self) -> Option<Vec<usize>> {
        self.shape.as_ref()?.iter().map(|dim| dim.size()).collect_small()
    }

    pub fn constant(&self) -> Option<&Tensor> {
        if let Contents::Constant(tensor) = &self.contents { Some(tensor) } else { None }
    }

    /// Returns the value itself, if it is a constant or all its [`Contents::Dims`] are fixed.
    pub fn known(&self) -> Option<Tensor> {
        let Contents::Dims(dims) = &self.contents else { return self.constant().cloned() };
        let values: Vec<i64> = dims.iter().map(|dim| dim.value()).collect_small::<Option<_>>()?;
        let shape = self.sizes()?;
        match self.dtype {
            DType::I64 => Tensor::new(shape, values).ok(),
            DType::I32 => Tensor::new(shape, values.into_iter().map(|value| value as i32).collect_small()).ok(),
            DType::Bool => Tensor::new(shape, values.into_iter().map(|value| value != 0).collect_small()).ok(),
            _ => None,
        }
    }
}
