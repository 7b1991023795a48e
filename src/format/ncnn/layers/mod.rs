//! The lowering of every layer. Each family's file opens with a table from layer type to function.

mod attention;
mod convolution;
mod cutting;
mod elementwise;
mod linear;
mod movement;
mod norm;
mod pooling;
mod recurrent;
mod resampling;
mod source;
mod window;

use std::collections::BTreeMap;
use std::sync::LazyLock;

pub use elementwise::log_add_exp;
pub use linear::equation;

use super::layer::Layer;
use crate::error::Result;
use crate::format::table::{self, Family};
use crate::graph::ValueId;

#[derive(Clone, Copy)]
pub enum Lowering {
    /// A function of each element of its one input, whatever the shape.
    Map(fn(&Layer, ValueId) -> Result<ValueId>),
    One(fn(&Layer) -> Result<ValueId>),
    Many(fn(&Layer) -> Result<Vec<ValueId>>),
}

type Table = &'static [(&'static str, Lowering)];

const FAMILIES: &[Family<Lowering>] = &[
    ("Inputs and constants", source::LAYERS),
    ("Elementwise", elementwise::LAYERS),
    ("Shapes and movement", movement::LAYERS),
    ("Cutting and padding", cutting::LAYERS),
    ("Normalisation", norm::LAYERS),
    ("Products", linear::LAYERS),
    ("Convolution", convolution::LAYERS),
    ("Pooling and reduction", pooling::LAYERS),
    ("Resampling", resampling::LAYERS),
    ("Attention", attention::LAYERS),
    ("Recurrent", recurrent::LAYERS),
];

pub fn find(kind: &str) -> Option<Lowering> {
    static INDEX: LazyLock<BTreeMap<&str, Lowering>> = LazyLock::new(|| table::index(FAMILIES));
    INDEX.get(kind).copied()
}

/// Every layer, as a Markdown table.
#[cfg(feature = "testing")]
pub fn layer_table() -> String {
    table::markdown("Layers", FAMILIES)
}
