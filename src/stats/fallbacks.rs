//! Shortens a model's fallbacks for people to read: all the nodes that run on the CPU become one line with a count.

use std::fmt::Display;

use crate::collections::sort_by_key;

/// The most operators that the line names.
const MAX_GROUPS: usize = 4;
const ON_CPU: &str = " runs on the CPU: ";

/// The fallback of one node. Its `label` has the form `node "NAME" (OPERATOR)`.
pub fn node_fallback(label: &str, reason: impl Display) -> String {
    format!("{label}{ON_CPU}{reason}")
}

/// Nodes of one operator that run on the CPU for one reason.
struct NodeGroup<'a> {
    operator: &'a str,
    reason: &'a str,
    count: usize,
}

/// Returns `fallbacks` with one last line in place of those of nodes, if there are several nodes. That line reads, for
/// example, `601 nodes run on the CPU: 600 TopK (it has no GPU kernel), 1 Add (its shape depends on data)`.
pub fn summarize_fallbacks(fallbacks: &[String]) -> Vec<String> {
    let mut lines = Vec::new();
    let mut groups: Vec<NodeGroup> = Vec::new();
    for fallback in fallbacks {
        let Some((operator, reason)) = parse_node_fallback(fallback) else {
            lines.push(fallback.clone());
            continue;
        };
        match groups.iter_mut().find(|group| group.operator == operator && group.reason == reason) {
            Some(group) => group.count += 1,
            None => groups.push(NodeGroup { operator, reason, count: 1 }),
        }
    }
    let node_count = fallbacks.len() - lines.len();
    if node_count < 2 {
        return fallbacks.to_vec();
    }
    lines.push(format!("{node_count} nodes run on the CPU: {}", describe_largest(groups)));
    lines
}

/// Returns the operator and the reason. A node's name may hold any text, so the search starts from the end.
fn parse_node_fallback(fallback: &str) -> Option<(&str, &str)> {
    let (label, reason) = fallback.strip_prefix("node \"")?.rsplit_once(ON_CPU)?;
    let (_, operator) = label.strip_suffix(')')?.rsplit_once("\" (")?;
    Some((operator, reason))
}

fn describe_largest(mut groups: Vec<NodeGroup>) -> String {
    sort_by_key(&mut groups, |group| std::cmp::Reverse(group.count));
    let mut parts = Vec::new();
    for NodeGroup { operator, reason, count } in groups.iter().take(MAX_GROUPS) {
        parts.push(format!("{count} {operator} ({reason})"));
    }
    let unnamed: usize = groups.iter().skip(MAX_GROUPS).map(|group| group.count).sum();
    if unnamed > 0 {
        parts.push(format!("and {unnamed} more"));
    }
    parts.join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(name: impl Display, operator: &str, reason: &str) -> String {
        node_fallback(&format!("node \"{name}\" ({operator})"), reason)
    }

    #[test]
    fn one_node_keeps_its_name() {
        let fallbacks = [node("top", "TopK", "no kernel"), "it has 2 of 3 replicas".into()];
        assert_eq!(summarize_fallbacks(&fallbacks), fallbacks);
    }

    #[test]
    fn many_nodes_are_one_line_that_names_the_most_common() {
        let mut fallbacks = Vec::from(["A", "B", "C", "D"].map(|operator| node("a\" (b)", operator, "too wide")));
        fallbacks.extend((0..600).map(|index| node(index, "D", "no kernel")));
        fallbacks.push("it has 2 of 3 replicas".into());
        let nodes =
            "604 nodes run on the CPU: 600 D (no kernel), 1 A (too wide), 1 B (too wide), 1 C (too wide), and 1 more";
        assert_eq!(summarize_fallbacks(&fallbacks), ["it has 2 of 3 replicas", nodes]);
    }
}
