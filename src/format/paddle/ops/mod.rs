//! The lowering of every operator. Each family's file opens with a table of [`Operator`]s.

mod activation;
mod constant;
mod control;
mod convolution;
mod cutting;
mod detection;
mod elementwise;
mod index;
mod linear;
mod movement;
mod norm;
mod pooling;
mod recurrent;
mod reduce;
mod resize;

use std::collections::BTreeMap;
use std::sync::LazyLock;

use super::signature::{Generation, Lowering, Operator, Results, names};
use crate::error::Result;
use crate::graph::ValueId;

type Table = &'static [Operator];

const FAMILIES: &[(&str, Table)] = &[
    ("Constants and types", constant::OPERATORS),
    ("Elementwise", elementwise::OPERATORS),
    ("Activations", activation::OPERATORS),
    ("Shapes and movement", movement::OPERATORS),
    ("Cutting and padding", cutting::OPERATORS),
    ("Indexing", index::OPERATORS),
    ("Reductions", reduce::OPERATORS),
    ("Normalisation", norm::OPERATORS),
    ("Matrix products", linear::OPERATORS),
    ("Convolution", convolution::OPERATORS),
    ("Pooling", pooling::OPERATORS),
    ("Resampling", resize::OPERATORS),
    ("Recurrent", recurrent::OPERATORS),
    ("Detection", detection::OPERATORS),
    ("Control flow and lists", control::OPERATORS),
];

const GENERATIONS: [Generation; 2] = [Generation::Json, Generation::Pdmodel];

pub fn find(generation: Generation, name: &str) -> Option<&'static Operator> {
    type Index = BTreeMap<&'static str, &'static Operator>;
    static INDEXES: LazyLock<[Index; 2]> = LazyLock::new(|| {
        GENERATIONS.map(|generation| {
            let operators = FAMILIES.iter().flat_map(|&(_, table)| table);
            operators.flat_map(|operator| names(operator, generation).map(move |name| (name, operator))).collect()
        })
    });
    INDEXES[generation as usize].get(name).copied()
}

/// For each lowering, its names in a `.json` and in a `.pdmodel`.
#[cfg(feature = "testing")]
pub fn operator_names() -> impl Iterator<Item = [Vec<&'static str>; 2]> {
    let operators = FAMILIES.iter().flat_map(|&(_, table)| table);
    operators.map(|operator| GENERATIONS.map(|generation| names(operator, generation).collect()))
}

/// Every operator, as a Markdown table.
#[cfg(feature = "testing")]
pub fn operator_table() -> String {
    let row = |&(title, table): &(&str, Table)| {
        let [new, old] = GENERATIONS.map(|generation| {
            std::collections::BTreeSet::from_iter(table.iter().flat_map(|operator| names(operator, generation)))
        });
        let cells = [&new & &old, &new - &old, &old - &new].map(|names| Vec::from_iter(names).join(", "));
        format!("| {title} | {} |\n", cells.join(" | "))
    };
    let rows: String = FAMILIES.iter().map(row).collect();
    format!("| Family | In both | In `.json` | In `.pdmodel` |\n|---|---|---|---|\n{rows}")
}

/// Results of one tensor each.
fn each(results: impl IntoIterator<Item = ValueId>) -> Result<Results> {
    Ok(results.into_iter().map(|value| vec![value]).collect())
}
