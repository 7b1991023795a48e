//! Dense host tensors, and strided layouts over any buffer. This module is plain data, and touches no device.

mod dense;
mod dtype;
mod encoded;
mod encoding;
mod f16_convert;
mod layout;
mod quantize;
mod quantized;
mod quantized_constant;
mod shape;

pub use dense::Tensor;
pub(crate) use dtype::with_element;
pub use dtype::{DType, Element};
pub use encoding::Encoding;
pub(crate) use f16_convert::{narrow, widen};
pub use layout::{Layout, broadcast_shapes};
pub use quantize::{CodeLayout, StoredCodes};
pub use quantized::{PANEL_ROWS, PanelLine, QuantizedFormat, QuantizedMatrix, QuantizedPanel, QuantizedRow};
pub use quantized_constant::{QuantizedElements, WeightRole};
pub(crate) use shape::{Dims, element_count};
