//! The lowerings of ncnn layers. Each family's file opens with a table from layer type to function.

mod attention;
mod convolution;
mod elementwise;
mod input;
mod lowering;
mod matmul;
mod movement;
mod norm;
mod pooling;
mod recurrent;
mod resize;
mod slice_pad;
mod window;

use std::sync::LazyLock;

pub use lowering::Lowering;
pub use matmul::equation;

use crate::format::table::{OperatorFamily, OperatorIndex};

const FAMILIES: &[OperatorFamily<(&str, Lowering)>] = &[
    OperatorFamily::new("Inputs and constants", input::LAYERS),
    OperatorFamily::new("Elementwise", elementwise::LAYERS),
    OperatorFamily::new("Shapes and movement", movement::LAYERS),
    OperatorFamily::new("Slicing and padding", slice_pad::LAYERS),
    OperatorFamily::new("Normalisation", norm::LAYERS),
    OperatorFamily::new("Matrix multiplication", matmul::LAYERS),
    OperatorFamily::new("Convolution", convolution::LAYERS),
    OperatorFamily::new("Pooling and reduction", pooling::LAYERS),
    OperatorFamily::new("Resampling", resize::LAYERS),
    OperatorFamily::new("Attention", attention::LAYERS),
    OperatorFamily::new("Recurrent", recurrent::LAYERS),
];

pub fn find(kind: &str) -> Option<Lowering> {
    static INDEX: LazyLock<OperatorIndex<Lowering>> = LazyLock::new(|| OperatorIndex::new(FAMILIES));
    INDEX.find(kind)
}

/// Every layer, as a Markdown table.
#[cfg(feature = "testing")]
pub fn layer_table() -> String {
    crate::format::table::markdown("Layers", FAMILIES)
}
