//! Checks that the tables and figures in docs/onnx.md match the code.

use vkserve::testing::format::limits::*;
use vkserve::testing::format::onnx::{NEWEST_OPSET, operator_table};

use crate::common::tables::assert_page_ends_with;

const MANUAL: &str = include_str!("../../docs/onnx.md");

#[test]
fn the_operator_table_is_current() {
    assert_page_ends_with("docs/onnx.md", &operator_table());
}

#[test]
fn the_stated_figures_are_current() {
    let passing = 1765 - include_str!("unsupported.txt").lines().filter(|line| line.starts_with("test_")).count();
    let thousands = |count: usize| format!("{},{:03}", count / 1000, count % 1000);
    for figure in [
        format!("opsets 6 to {NEWEST_OPSET}"),
        format!("{} of the 1,765", thousands(passing)),
        format!("| {} GiB |", MAX_FILE_BYTES >> 30),
        format!("| {} |", thousands(MAX_NODES)),
        format!("| {},000 |", thousands(MAX_VALUES / 1000)),
        format!("| {} MiB |", MAX_STRUCTURE_BYTES >> 20),
        format!("| {MAX_NESTING} |"),
        format!("| {MAX_RANK} |"),
        format!("| {} GiB |", MAX_TENSOR_BYTES >> 30),
        format!("| {} GiB |", MAX_GENERATED_BYTES >> 30),
    ] {
        assert!(MANUAL.contains(&figure), "docs/onnx.md should say \"{figure}\"");
    }
}
