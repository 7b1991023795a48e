//! Quantises the weights of a float model, for the option `weights`. Its activations stay floats.

use crate::error::Result;
use crate::graph::{Graph, Node, Op, ValueId};
use crate::tensor::{DType, WeightRole};

/// Smaller weights would save little, and are often the most sensitive ones, such as those of a first layer.
const MIN_ELEMENTS: usize = 1 << 14;
/// A narrower table keeps 8 bits. It is likely to hold positions or angles rather than embeddings.
const MIN_INT4_TABLE_WIDTH: usize = 256;

/// What the nodes do with one value.
#[derive(Clone, Copy, PartialEq)]
enum ValueUse {
    Unread,
    Weights { role: WeightRole, is_table: bool },
    Other,
}

/// Rounds to `bits` each constant that only matmuls, only convolutions, or only table lookups read.
pub fn round_weights(graph: &mut Graph, bits: usize) -> Result<()> {
    let mut uses = vec![ValueUse::Unread; graph.facts().len()];
    note_uses(graph, &mut uses);
    for (index, usage) in uses.into_iter().enumerate() {
        let ValueUse::Weights { role, is_table } = usage else { continue };
        let Some(weights) = graph.constant(ValueId(index)) else { continue };
        if weights.dtype() != DType::F32 || weights.len() < MIN_ELEMENTS || weights.quantized().is_some() {
            continue;
        }
        let is_narrow_table = is_table && weights.len() / weights.shape()[0] < MIN_INT4_TABLE_WIDTH;
        if is_table && weights.shape().len() != 2 {
            continue;
        }
        if let Some(rounded) = weights.rounded_to(if is_narrow_table { 8 } else { bits }, role)? {
            graph.replace_constant(ValueId(index), rounded);
        }
    }
    Ok(())
}

fn note_uses(graph: &Graph, uses: &mut [ValueUse]) {
    let mut note = |value: ValueId, usage: ValueUse| {
        let so_far = &mut uses[value.0];
        if usage != ValueUse::Unread {
            *so_far = if [ValueUse::Unread, usage].contains(so_far) { usage } else { ValueUse::Other };
        }
    };
    for port in graph.outputs() {
        note(port.value, ValueUse::Other);
    }
    for node in graph.nodes() {
        for (index, usage) in uses_of_inputs(node) {
            node.input(index).into_iter().for_each(|value| note(value, usage));
        }
    }
}

/// Lists what `node` does with each of its inputs, by their indices. An input has an entry for each subgraph that takes it.
fn uses_of_inputs(node: &Node) -> Vec<(usize, ValueUse)> {
    if !node.op.has_subgraphs() {
        let is_table = matches!(node.op, Op::Gather { .. });
        let usage =
            |index| node.op.weight_role(index).map_or(ValueUse::Other, |role| ValueUse::Weights { role, is_table });
        return (0..node.inputs.len()).map(|index| (index, usage(index))).collect();
    }
    let mut found: Vec<_> = (0..node.op.first_capture()).map(|index| (index, ValueUse::Other)).collect();
    for subgraph in node.op.subgraphs() {
        let mut uses = vec![ValueUse::Unread; subgraph.facts().len()];
        note_uses(subgraph, &mut uses);
        found.extend(subgraph.captures(node).map(|(index, port)| (index, uses[port.value.0])));
    }
    found
}
