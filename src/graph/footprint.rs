//! How much host memory a graph's constants take, and how much more a load may spend to make the model faster.

use std::collections::HashMap;

use super::{Fact, Graph, Op};
use crate::collections::CollectSmall;
use crate::tensor::Tensor;

impl Graph {
    /// The constants of this graph and of its branches, each once however many values share its elements.
    pub fn weights(&self) -> Vec<&Tensor> {
        let mut graphs = vec![self];
        let mut weights = HashMap::new();
        while let Some(graph) = graphs.pop() {
            let constants = graph.facts.iter().filter_map(Fact::constant);
            weights.extend(constants.map(|tensor| (tensor.as_bytes().as_ptr_range(), tensor)));
            for node in &graph.nodes {
                if let Op::If { then, otherwise } = &node.op {
                    graphs.extend([&**then, otherwise]);
                }
            }
        }
        weights.into_values().collect_small()
    }

    pub fn weight_bytes(&self) -> usize {
        self.weights().iter().map(|tensor| tensor.as_bytes().len()).sum()
    }

    /// What the constants leave of 2¼ times the weights in the model's files. A load may take 2½ times.
    pub fn load_headroom_bytes(&self) -> usize {
        let held = self.weight_bytes();
        (self.stored_bytes.unwrap_or(held) / 4).saturating_mul(9).saturating_sub(held)
    }
}
