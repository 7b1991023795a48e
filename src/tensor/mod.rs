//! Dense host tensors, and strided layouts over any buffer. This module is plain data, and touches no device.

mod dense;
mod dtype;
mod encoded;
mod encoding;
mod f16_convert;
mod layout;
mod shape;

pub use dense::Tensor;
pub(crate) use dtype::with_element;
pub use dtype::{DType, Element};
pub use encoding::Encoding;
pub(crate) use f16_convert::{narrow, widen};
pub use layout::{Layout, broadcast_shapes};
pub(crate) use shape::{Dims, element_count};
