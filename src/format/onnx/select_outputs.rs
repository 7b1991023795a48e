//! Selects a graph's outputs and prunes it before lowering, so that unsupported operators in the pruned part do no
//! harm.

use std::collections::HashSet;

use super::proto::{GraphProto, ValueInfoProto};
use super::topological_sort;
use crate::collections::CollectSmall;
use crate::error::Result;
use crate::format::outputs::check_outputs;

/// The names of the values that could be outputs. The file's own outputs come first.
fn value_names(graph: &GraphProto) -> Vec<&str> {
    let mut names = Vec::new();
    for info in graph.output.iter().chain(&graph.input) {
        names.push(info.name.as_str());
    }
    for node in graph.node.iter().rev() {
        for name in &node.output {
            names.push(name);
        }
    }
    for tensor in &graph.initializer {
        names.push(&tensor.name);
    }
    names.retain(|name| !name.is_empty());
    names
}

/// Makes `names` the outputs, and drops the nodes, weights and inputs that they do not need.
pub fn select_outputs(graph: &mut GraphProto, names: &[String]) -> Result<()> {
    check_outputs(names, &value_names(graph))?;
    let mut needed: HashSet<String> = names.iter().cloned().collect_small();
    for node in topological_sort::sorted(&graph.node)?.into_iter().rev() {
        if node.output.iter().any(|name| needed.contains(name)) {
            for name in topological_sort::reads(node) {
                needed.insert(name.to_owned());
            }
        }
    }
    graph.node.retain(|node| node.output.iter().any(|name| needed.contains(name)));
    graph.initializer.retain(|tensor| needed.contains(&tensor.name));
    graph.input.retain(|info| needed.contains(&info.name));
    let output = |name: &String| {
        let declared = graph.output.iter().find(|info| info.name == *name).cloned();
        declared.unwrap_or_else(|| ValueInfoProto { name: name.clone(), r#type: None })
    };
    graph.output = names.iter().map(output).collect_small();
    Ok(())
}
