//! docs/paddle.md says what the code does.

use vkserve::testing::format::paddle::operator_table;

#[test]
fn the_operator_table_is_current() {
    let table = operator_table();
    let manual = include_str!("../../docs/paddle.md");
    assert!(manual.ends_with(&format!("\n\n{table}")), "end docs/paddle.md with this table:\n\n{table}");
}
