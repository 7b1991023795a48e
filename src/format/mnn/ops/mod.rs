//! The lowerings of MNN operators. Each family's file opens with a table from operator name to function. A function
//! reads its parameters by their slots in MNN's FlatBuffers schema.

mod binary;
mod control;
mod convolution;
mod grouped_conv;
mod index;
mod input;
mod lowering;
mod matmul;
mod movement;
mod norm;
mod pooling;
mod recurrent;
mod recurrent_loop;
mod reduce;
mod resize;
mod slice_pad;
mod space_depth;
mod strided_slice;
mod unary;

use std::sync::LazyLock;

pub use binary::unsupported_binary;
pub use control::{subgraphs, unsupported_loop};
pub use convolution::is_convolution;
pub use lowering::Lowering;
pub use reduce::unsupported_reduction;
pub use unary::unsupported_unary;

use crate::format::table::{OperatorFamily, OperatorIndex};

const FAMILIES: &[OperatorFamily<(&str, Lowering)>] = &[
    OperatorFamily::new("Inputs, constants and shapes", input::OPERATORS),
    OperatorFamily::new("Activations, unary functions and casts", unary::OPERATORS),
    OperatorFamily::new("Arithmetic", binary::OPERATORS),
    OperatorFamily::new("Shapes and movement", movement::OPERATORS),
    OperatorFamily::new("Space to depth or batch", space_depth::OPERATORS),
    OperatorFamily::new("Slicing and padding", slice_pad::OPERATORS),
    OperatorFamily::new("Indexing", index::OPERATORS),
    OperatorFamily::new("Reduction and ranking", reduce::OPERATORS),
    OperatorFamily::new("Normalisation", norm::OPERATORS),
    OperatorFamily::new("Matrix multiplication", matmul::OPERATORS),
    OperatorFamily::new("Convolution", convolution::OPERATORS),
    OperatorFamily::new("Pooling", pooling::OPERATORS),
    OperatorFamily::new("Resampling", resize::OPERATORS),
    OperatorFamily::new("Recurrent", recurrent::OPERATORS),
    OperatorFamily::new("Control flow", control::OPERATORS),
];

pub fn find(kind: &str) -> Option<Lowering> {
    static INDEX: LazyLock<OperatorIndex<Lowering>> = LazyLock::new(|| OperatorIndex::new(FAMILIES));
    INDEX.find(kind)
}

/// Every operator, as a Markdown table.
#[cfg(feature = "testing")]
pub fn operator_table() -> String {
    crate::format::table::markdown("Operators", FAMILIES)
}
