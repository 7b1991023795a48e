//! An importer's operators, where each has just a name and a lowering.

use std::collections::BTreeMap;

/// The title of a family, and its rows.
pub type Family<L> = (&'static str, &'static [(&'static str, L)]);

pub fn index<L: Copy>(families: &[Family<L>]) -> BTreeMap<&'static str, L> {
    families.iter().flat_map(|(_, rows)| rows.iter().copied()).collect()
}

/// The table in the manual, with `heading` over the names.
#[cfg(feature = "testing")]
pub fn markdown<L>(heading: &str, families: &[Family<L>]) -> String {
    let row = |(title, rows): &Family<L>| {
        format!("| {title} | {} |\n", Vec::from_iter(rows.iter().map(|&(name, _)| name)).join(", "))
    };
    format!("| Family | {heading} |\n|---|---|\n{}", String::from_iter(families.iter().map(row)))
}
