//! Finds the values that need never be stored, because one elementwise kernel is all that reads them.
//!
//! This looks at the graph alone. A request's sizes therefore never change which kernels a model needs.

use super::config::PlanConfig;
use super::view::Storage;
use crate::graph::{Graph, Node, Op};

/// What reads a value, directly or through views.
#[derive(Clone, Copy, PartialEq)]
pub enum ValueUse {
    Unread,
    /// Only the chain of elementwise nodes that ends in the node with this index.
    Chain(usize),
    /// Only f16 matmuls and convolutions, as their first operand.
    F16Gemm,
    Other,
}

/// Returns the use of each value of `graph`, by its index.
pub fn find_uses(graph: &Graph, config: PlanConfig) -> Vec<ValueUse> {
    let mut uses = vec![ValueUse::Unread; graph.facts().len()];
    for port in graph.outputs() {
        uses[port.value.0] = ValueUse::Other;
    }
    for (index, node) in graph.nodes().iter().enumerate().rev() {
        let output_use = node.outputs.first().map_or(ValueUse::Unread, |output| uses[output.0]);
        for (at, input) in node.inputs.iter().enumerate() {
            let Some(input) = input else { continue };
            let by_this_node = match node.op {
                Op::Shape => continue,
                _ if node.op.is_elementwise() && matches!(output_use, ValueUse::Chain(_)) => output_use,
                _ if node.op.is_elementwise() => ValueUse::Chain(index),
                _ if at == 0 && is_view(graph, node) => output_use,
                Op::MatMul { .. } | Op::Conv { .. } | Op::ConvTranspose { .. }
                    if at == 0 && config.for_node(node.precision).storage == Storage::F16 =>
                {
                    ValueUse::F16Gemm
                }
                _ => ValueUse::Other,
            };
            let so_far = &mut uses[input.0];
            if *so_far == ValueUse::Unread {
                *so_far = by_this_node;
            } else if by_this_node != *so_far && by_this_node != ValueUse::Unread {
                *so_far = ValueUse::Other;
            }
        }
    }
    uses
}

/// Returns whether `node` only changes strides, or at worst makes a plain copy.
fn is_view(graph: &Graph, node: &Node) -> bool {
    let runs_forwards = |steps| {
        let steps = graph.constant(steps).and_then(|steps| steps.to_i64s().ok());
        steps.is_some_and(|steps| steps.iter().all(|&step| step > 0))
    };
    match node.op {
        Op::Slice => node.input(4).is_none_or(runs_forwards),
        Op::Reshape { .. } | Op::Squeeze | Op::Unsqueeze | Op::Transpose { .. } | Op::Expand => true,
        _ => false,
    }
}
