//! The lowering of every operator. Each family's file opens with a table from operator name to function.

mod attention;
mod constant;
mod control;
mod elementwise;
mod fourier;
mod fused;
mod grid;
mod index;
mod linear;
mod loss;
mod movement;
mod noise;
mod norm;
mod quantize;
mod recurrent;
mod reduce;
mod resize;
mod sequence;
mod window;

use std::collections::BTreeMap;
use std::sync::LazyLock;

use super::node::Node;
use super::types::Binding;
use crate::error::Result;
use crate::graph::ValueId;

/// The newest version of the standard domain whose rules are known here.
pub const NEWEST_OPSET: i64 = 29;

#[derive(Clone, Copy)]
pub enum Lowering {
    /// Gives one output. If it is a float, the file's type for it is that of the first float input.
    One(fn(&Node) -> Result<ValueId>),
    /// Gives several such outputs, with `None` for those that it does not compute.
    Many(fn(&Node) -> Result<Vec<Option<ValueId>>>),
    /// Says itself what type its outputs have in the file.
    Typed(fn(&Node) -> Result<Vec<Binding>>),
}

type Table = &'static [(&'static str, Lowering)];

/// Title, domain and operators.
const FAMILIES: &[(&str, &str, Table)] = &[
    ("Constants and types", "", constant::OPERATORS),
    ("Elementwise", "", elementwise::OPERATORS),
    ("Shapes and movement", "", movement::OPERATORS),
    ("Indexing", "", index::OPERATORS),
    ("Reductions", "", reduce::OPERATORS),
    ("Normalisation", "", norm::OPERATORS),
    ("Matrix products", "", linear::OPERATORS),
    ("Convolution and pooling", "", window::OPERATORS),
    ("Resizing", "", resize::OPERATORS),
    ("Sampling", "", grid::OPERATORS),
    ("Language models", "", attention::OPERATORS),
    ("Recurrent", "", recurrent::OPERATORS),
    ("Fourier transforms", "", fourier::OPERATORS),
    ("Noise", "", noise::OPERATORS),
    ("Losses", "", loss::OPERATORS),
    ("Control flow", "", control::OPERATORS),
    ("Sequences", "", sequence::OPERATORS),
    ("Quantised", "", quantize::OPERATORS),
    ("Quantised", "com.microsoft", quantize::MICROSOFT_OPERATORS),
    ("Fused", "com.microsoft", fused::OPERATORS),
];

pub fn find(domain: &str, name: &str) -> Option<Lowering> {
    static INDEX: LazyLock<BTreeMap<[&str; 2], Lowering>> = LazyLock::new(|| {
        let rows = FAMILIES.iter().flat_map(|&(_, domain, table)| table.iter().map(move |row| (domain, row)));
        rows.map(|(domain, &(name, lowering))| ([domain, name], lowering)).collect()
    });
    INDEX.get(&[domain, name]).copied()
}

/// Every operator, as a Markdown table.
#[cfg(feature = "testing")]
pub fn operator_table() -> String {
    let row = |&(title, domain, table): &(&str, &str, Table)| {
        let mut names: Vec<_> = table.iter().map(|&(name, _)| name).collect();
        names.sort_unstable();
        format!("| {title} | `{}` | {} |\n", if domain.is_empty() { "ai.onnx" } else { domain }, names.join(", "))
    };
    format!("| Family | Domain | Operators |\n|---|---|---|\n{}", FAMILIES.iter().map(row).collect::<String>())
}

/// The outputs of a lowering that computes them all.
fn all(outputs: impl IntoIterator<Item = ValueId>) -> Result<Vec<Option<ValueId>>> {
    Ok(outputs.into_iter().map(Some).collect())
}
