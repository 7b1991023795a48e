//! Measures the host memory that a graph's constants take, and how much more a load may spend to make the model faster.

use std::collections::HashMap;

use super::fact::Fact;
use super::ir::Graph;
use crate::tensor::Tensor;

impl Graph {
    /// Returns the constants of this graph and of its subgraphs. Constants that share their elements are listed once.
    pub fn weights(&self) -> Vec<&Tensor> {
        let mut graphs = vec![self];
        let mut weights = Vec::new();
        let mut seen = HashMap::new();
        while let Some(graph) = graphs.pop() {
            for tensor in graph.facts.iter().filter_map(Fact::constant) {
                let sharers: &mut usize = seen.entry(tensor.as_bytes().as_ptr_range()).or_default();
                *sharers += 1;
                if *sharers == 1 {
                    weights.push(tensor);
                }
            }
            for node in &graph.nodes {
                graphs.extend(node.op.subgraphs().map(|subgraph| &**subgraph));
            }
        }
        weights
    }

    pub fn weight_bytes(&self) -> usize {
        self.weights().iter().map(|tensor| tensor.as_bytes().len()).sum()
    }

    /// Returns how many more bytes a load may allocate: 2¼ times the weights in the model's files, less the constants.
    /// That keeps the peak of a load under 2½ times those weights.
    pub fn load_headroom_bytes(&self) -> usize {
        let held = self.weight_bytes();
        (self.stored_bytes.unwrap_or(held) / 4).saturating_mul(9).saturating_sub(held)
    }
}
