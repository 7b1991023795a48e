//! Reads the table of operators that an importer generates for the manual, and lists the folders of their cases.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

/// The entries of a folder, in order.
pub fn entries(folder: &Path) -> Vec<PathBuf> {
    BTreeSet::from_iter(folder.read_dir().unwrap().map(|entry| entry.unwrap().path())).into_iter().collect()
}

/// The comma-separated names in the second column of a Markdown table.
pub fn names(table: &str) -> BTreeSet<&str> {
    table.lines().skip(2).flat_map(|row| row.split('|').nth(2).unwrap().split(',').map(str::trim)).collect()
}

#[track_caller]
pub fn assert_page_ends_with(page: &str, table: &str) {
    let text = std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(page)).unwrap();
    assert!(text.ends_with(&format!("\n\n{table}")), "end {page} with this table:\n\n{table}");
}
