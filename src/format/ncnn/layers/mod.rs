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
use crate::graph::ValueId;

#[derive(Clone, Copy)]
pub enum Lowering {
    /// A function of each element of its one input, whatever the shape.
    Map(fn(&Layer, ValueId) -> Result<ValueId>),
    One(fn(&Layer) -> Result<ValueId>),
    Many(fn(&Layer) -> Result<Vec<ValueId>>),
}

type Table = &'static [(&'static str, Lowering)];

const FAMILIES: &[(&str, Table)] = &[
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
    static INDEX: LazyLock<BTreeMap<&str, Lowering>> =
        LazyLock::new(|| FAMILIES.iter().flat_map(|(_, table)| table.iter().copied()).collect());
    INDEX.get(kind).copied()
}

/// Every layer, as a Markdown table.
#[cfg(feature = "testing")]
pub fn layer_table() -> String {
    let row = |(title, table): &(&str, Table)| {
        format!("| {title} | {} |\n", Vec::from_iter(table.iter().map(|&(kind, _)| kind)).join(", "))
    };
    format!("| Family | Layers |\n|---|---|\n{}", FAMILIES.iter().map(row).collect::<String>())
}
