//! The dependencies of ONNX nodes, and their topological sort.

use std::collections::{HashMap, HashSet};

use super::proto::{GraphProto, NodeProto};
use crate::collections::{CollectSmall, sort};
use crate::error::{Result, ensure};

/// The names that `graph` captures from the enclosing graphs, sorted.
pub fn captures(graph: &GraphProto) -> Vec<&str> {
    let mut own = HashSet::new();
    for input in &graph.input {
        own.insert(input.name.as_str());
    }
    for tensor in &graph.initializer {
        own.insert(&tensor.name);
    }
    let mut read: Vec<_> = graph.output.iter().map(|output| output.name.as_str()).collect_small();
    for node in &graph.node {
        for name in &node.output {
            own.insert(name);
        }
        read.append(&mut reads(node));
    }
    // Adding a name to `own` also keeps it from being listed twice.
    read.retain(|name| own.insert(name));
    sort(&mut read);
    read
}

/// The names that `node` reads, including those that its subgraphs capture.
pub fn reads(node: &NodeProto) -> Vec<&str> {
    let mut names: Vec<_> = node.input.iter().map(String::as_str).filter(|name| !name.is_empty()).collect_small();
    for graph in node.subgraphs() {
        names.append(&mut captures(graph));
    }
    names
}

/// Sorts `nodes` topologically by a depth-first search. Independent nodes keep the file's order.
pub fn sorted(nodes: &[NodeProto]) -> Result<Vec<&NodeProto>> {
    #[derive(Clone, Copy, PartialEq)]
    enum Visit {
        Unseen,
        Waiting,
        Placed,
    }
    let mut producers = HashMap::new();
    for (index, node) in nodes.iter().enumerate() {
        for name in node.output.iter().filter(|name| !name.is_empty()) {
            ensure!(producers.insert(name.as_str(), index).is_none(), InvalidModel, "\"{name}\" is computed twice");
        }
    }
    let mut states = vec![Visit::Unseen; nodes.len()];
    let mut order = Vec::with_capacity(nodes.len());
    // Each entry is a node's index, and a flag that is set once the node's dependencies have been placed.
    let mut stack: Vec<_> = (0..nodes.len()).rev().map(|index| (index, false)).collect_small();
    while let Some((index, ready)) = stack.pop() {
        let node = &nodes[index];
        if ready {
            states[index] = Visit::Placed;
            order.push(node);
        } else if states[index] != Visit::Placed {
            let label = node.label();
            ensure!(states[index] == Visit::Unseen, InvalidModel, "the graph has a cycle through node \"{label}\"");
            states[index] = Visit::Waiting;
            stack.push((index, true));
            stack.extend(reads(node).iter().rev().filter_map(|name| Some((*producers.get(name)?, false))));
        }
    }
    Ok(order)
}
