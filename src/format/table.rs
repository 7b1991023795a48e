//! Operator tables: lookup by name, the error for unsupported operators, and the Markdown tables in the docs.

use std::collections::{BTreeSet, HashMap};

use crate::collections::CollectSmall;
use crate::error::{Result, ensure};

/// A group of related operators.
pub struct OperatorFamily<Row: 'static> {
    /// The family's title in the docs.
    #[cfg_attr(not(feature = "testing"), expect(dead_code))]
    title: &'static str,
    pub rows: &'static [Row],
}

impl<Row> OperatorFamily<Row> {
    pub const fn new(title: &'static str, rows: &'static [Row]) -> Self {
        Self { title, rows }
    }

    #[cfg(feature = "testing")]
    pub fn title(&self) -> &'static str {
        self.title
    }
}

/// Maps operator names to lowerings. The hash map holds positions, so that all importers share one instance of its
/// code.
pub struct OperatorIndex<L> {
    positions: HashMap<&'static str, usize>,
    lowerings: Vec<L>,
}

impl<L: Copy> OperatorIndex<L> {
    pub fn new(families: &[OperatorFamily<(&'static str, L)>]) -> Self {
        let mut index = Self { positions: HashMap::new(), lowerings: Vec::new() };
        for family in families {
            for &(name, lowering) in family.rows {
                index.positions.insert(name, index.lowerings.len());
                index.lowerings.push(lowering);
            }
        }
        index
    }

    pub fn find(&self, name: &str) -> Option<L> {
        self.positions.get(name).map(|&position| self.lowerings[position])
    }
}

/// Fails with one error that lists `operators`, if there are any.
pub fn refuse_unsupported(operators: &BTreeSet<String>) -> Result<()> {
    ensure!(operators.is_empty(), Unsupported, "unsupported operators: {}", comma_separated(operators));
    Ok(())
}

pub fn comma_separated(names: &BTreeSet<String>) -> String {
    names.iter().map(String::as_str).collect_small::<Vec<_>>().join(", ")
}

/// The operator table for the docs, with `heading` over the column of names.
#[cfg(feature = "testing")]
pub fn markdown<L>(heading: &str, families: &[OperatorFamily<(&str, L)>]) -> String {
    let mut table = format!("| Family | {heading} |\n|---|---|\n");
    for family in families {
        let names: Vec<_> = family.rows.iter().map(|&(name, _)| name).collect_small();
        table += &format!("| {} | {} |\n", family.title, names.join(", "));
    }
    table
}
