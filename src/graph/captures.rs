//! Moves weights out of the subgraphs of an `If` or a `Loop`, and back in. A GPU can keep only the outermost graph's
//! weights.

use std::collections::HashMap;
use std::sync::Arc;

use super::fact::{Contents, Fact};
use super::ir::{Graph, Node, Port, ValueId};
use super::op::Op;
use crate::collections::CollectSmall;
use crate::signature::{Axis, TensorInfo};
use crate::tensor::Tensor;

/// A constant of up to this many elements stays in its subgraph, since shapes may depend on it.
const MAX_SUBGRAPH_CONSTANT: usize = 64;

impl Op {
    /// Turns the weights of each subgraph into further captures of all, and returns what to pass for those. A weight that
    /// both branches of an `If` have becomes one capture.
    pub fn lift_weights(&mut self) -> Vec<Tensor> {
        let mut graphs: Vec<_> = self.subgraphs_mut().into_iter().map(Arc::make_mut).collect_small();
        // Each weight, with its value in each subgraph that has it.
        let mut lifted: Vec<(Tensor, Vec<Option<ValueId>>)> = Vec::new();
        let mut by_bytes = HashMap::new();
        for (owner, graph) in graphs.iter().enumerate() {
            for value in (0..graph.facts.len()).map(ValueId) {
                let Some(weight) = graph.constant(value).filter(|tensor| tensor.len() > MAX_SUBGRAPH_CONSTANT) else {
                    continue;
                };
                let mut index = *by_bytes.entry(weight.as_bytes()).or_insert(lifted.len());
                if lifted.get(index).is_none_or(|(other, values)| values[owner].is_some() || other != weight) {
                    index = lifted.len();
                    lifted.push((weight.clone(), vec![None; graphs.len()]));
                }
                lifted[index].1[owner] = Some(value);
            }
        }
        for (index, (weight, values)) in lifted.iter().enumerate() {
            let axes = weight.shape().iter().copied().map(Axis::Fixed).collect_small();
            let info = TensorInfo::new(format!("weight {index}"), weight.dtype(), Some(axes));
            for (graph, value) in graphs.iter_mut().zip(values) {
                match *value {
                    Some(value) => {
                        graph.facts[value.0].contents = Contents::Unknown;
                        graph.inputs.push(Port { info: info.clone(), value });
                    }
                    None => drop(graph.add_input(info.clone())),
                }
            }
        }
        lifted.into_iter().map(|(weight, _)| weight).collect_small()
    }
}

impl Graph {
    /// Pairs each input of this subgraph of `node` that is a capture with the index of the node's input.
    pub fn captures<'a>(&'a self, node: &Node) -> impl Iterator<Item = (usize, &'a Port)> + use<'a> {
        (node.op.first_capture()..node.inputs.len()).rev().zip(self.inputs.iter().rev())
    }

    /// Returns a copy of this subgraph of `node`, in which the captures that are constants of `outer` are constants.
    pub fn with_captures(&self, node: &Node, outer: &Self) -> Self {
        let mut bound = self.clone();
        for (index, port) in self.captures(node) {
            if let Some(constant) = node.input(index).and_then(|value| outer.constant(value)) {
                bound.facts[port.value.0] = Fact::of_constant(constant.clone());
            }
        }
        bound
    }
}
