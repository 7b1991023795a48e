//! The form that every rewrite rule has.

use super::editor::GraphEditor;
use crate::graph::{Node, ValueId};

/// Returns the value that replaces the node's output, if the rule applies.
pub type Rule = fn(&mut GraphEditor, &Node) -> Option<ValueId>;

pub fn first_of(rules: &[Rule], editor: &mut GraphEditor, node: &Node) -> Option<ValueId> {
    rules.iter().find_map(|rule| rule(editor, node))
}
