//! The lowering of every operator. Each family's file opens with a table from the operator's name to a function, which
//! reads its parameters by slot.

mod arithmetic;
mod blocks;
mod cells;
mod control;
mod convolution;
mod cutting;
mod functions;
mod groups;
mod indexing;
mod linear;
mod movement;
mod norm;
mod pooling;
mod recurrent;
mod reduction;
mod resampling;
mod source;
mod strided;

use std::collections::BTreeMap;
use std::sync::LazyLock;

pub use arithmetic::lacking_binary;
pub use control::{lacking_loop, subgraphs};
pub use convolution::{has_integer_weights, is_convolution};
pub use functions::lacking_unary;
pub use reduction::lacking_reduction;

use super::layout::Value;
use super::node::Node;
use crate::error::Result;
use crate::format::table::{self, Family};
use crate::graph::ValueId;

#[derive(Clone, Copy)]
pub enum Lowering {
    /// A function of each element of its first input, whatever the shape.
    Map(fn(&Node, ValueId) -> Result<ValueId>),
    /// A function of its first input as `[N,C,...]`, whatever the layout.
    Image(fn(&Node, ValueId) -> Result<ValueId>),
    One(fn(&Node) -> Result<ValueId>),
    Many(fn(&Node) -> Result<Vec<ValueId>>),
    /// Each result has a layout of its own.
    Placed(fn(&Node) -> Result<Vec<Value>>),
}

type Rows = &'static [(&'static str, Lowering)];

const FAMILIES: &[Family<Lowering>] = &[
    ("Inputs, constants and shapes", source::OPERATORS),
    ("Functions of one element", functions::OPERATORS),
    ("Arithmetic", arithmetic::OPERATORS),
    ("Movement", movement::OPERATORS),
    ("Blocks", blocks::OPERATORS),
    ("Cutting and padding", cutting::OPERATORS),
    ("Indexing", indexing::OPERATORS),
    ("Reduction and ranking", reduction::OPERATORS),
    ("Normalisation", norm::OPERATORS),
    ("Products", linear::OPERATORS),
    ("Convolution", convolution::OPERATORS),
    ("Pooling", pooling::OPERATORS),
    ("Resampling", resampling::OPERATORS),
    ("Recurrent", recurrent::OPERATORS),
    ("Control flow", control::OPERATORS),
];

pub fn find(kind: &str) -> Option<Lowering> {
    static INDEX: LazyLock<BTreeMap<&str, Lowering>> = LazyLock::new(|| table::index(FAMILIES));
    INDEX.get(kind).copied()
}

/// Every operator, as a Markdown table.
#[cfg(feature = "testing")]
pub fn operator_table() -> String {
    table::markdown("Operators", FAMILIES)
}
