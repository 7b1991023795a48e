//! Convolutions on channels-last images: im2col with GEMM, Winograd, depthwise, transposed, and fused blocks.

mod depthwise;
mod depthwise_line;
mod dispatch;
mod fused;
mod im2col;
mod layer;
mod line_buffer;
mod transposed;
mod winograd;
mod winograd_transforms;

pub use dispatch::{compute, pack, packing_bytes};
pub use fused::{compute_fused, is_fusable};
pub use layer::ConvLayer;
pub use transposed::{conv_transpose, transposed_weights};
