//! A tensor on the device: a buffer, the storage type of its elements, and a strided layout.

use crate::error::{Result, bail};
use crate::tensor::{DType, Encoding, Layout, Tensor};

/// The type of the elements in device memory. Kernels read `BF16` and `U8`, but write neither, except for
/// whole words of quantised codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Storage {
    F32,
    F16,
    BF16,
    I32,
    U8,
    I64,
}

impl Storage {
    /// The storage that holds `dtype` as a kernel's input, with no rounding.
    pub fn of(dtype: DType) -> Result<Self> {
        Ok(match dtype {
            DType::F32 => Self::F32,
            DType::F16 => Self::F16,
            DType::I64 => Self::I64,
            DType::I32 | DType::I8 => Self::I32,
            DType::U8 | DType::Bool => Self::U8,
            DType::F64 => bail!(Unsupported, "there is no GPU kernel for f64"),
        })
    }

    /// The storage that holds `constant` as it is.
    pub fn of_constant(constant: &Tensor) -> Result<Self> {
        constant.encoding().map_or_else(|| Self::of(constant.dtype()), |encoding| Ok(encoding.into()))
    }

    /// The narrowest storage that kernels can write and that holds every value of this one.
    pub fn writable(self) -> Self {
        match self {
            Self::U8 => Self::I32,
            Self::BF16 => Self::F32,
            other => other,
        }
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16)
    }

    pub fn size(self) -> usize {
        match self {
            Self::I64 => 8,
            Self::F32 | Self::I32 => 4,
            Self::F16 | Self::BF16 => 2,
            Self::U8 => 1,
        }
    }
}

impl From<Encoding> for Storage {
    fn from(encoding: Encoding) -> Self {
        match encoding {
            Encoding::F16 => Self::F16,
            Encoding::BF16 => Self::BF16,
        }
    }
}

/// A tensor on the device.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct View {
    /// An index into the plan's buffers.
    pub buffer: usize,
    pub storage: Storage,
    pub layout: Layout,
}

impl View {
    pub fn shape(&self) -> &[usize] {
        &self.layout.shape
    }

    /// The sizes of the first `N` axes.
    pub fn sizes<const N: usize>(&self) -> [usize; N] {
        std::array::from_fn(|axis| self.layout.shape[axis])
    }

    /// Returns a view of this buffer through another `layout`.
    pub fn with(&self, layout: Layout) -> Self {
        Self { layout, ..*self }
    }

    pub fn permute(&self, order: &[usize]) -> Self {
        self.with(self.layout.permute(order))
    }

    pub fn slice(&self, axis: usize, start: usize, count: usize) -> Self {
        self.with(self.layout.slice(axis, start, count, 1))
    }
}
