//! Convolutions on channels-last images: im2col with GEMM, Winograd, depthwise, transposed, and fused blocks.

mod depthwise;
mod depthwise_line;
mod dispatch;
mod fused;
mod im2col;
mod layer;
mod lazy_input;
mod line_buffer;
mod transposed;
mod winograd;
mod winograd_transforms;

pub use dispatch::{compute, pack, packing_bytes};
pub use fused::{compute_fused, is_fusable};
pub use layer::ConvLayer;
pub use lazy_input::{can_compute_input, conv_of_chain, conv_of_concat};
pub use transposed::{conv_transpose, transposed_weights};
