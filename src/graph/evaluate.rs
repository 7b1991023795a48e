//! Runs a small graph on the host, one node at a time. Tasks do that before and after a model.

use super::ir::{Evaluator, Graph, ValueId};
use crate::collections::CollectSmall;
use crate::error::{Result, error};
use crate::tensor::Tensor;

impl Graph {
    /// Returns the first output for `inputs`, which are in the graph's order.
    pub fn evaluate(&self, inputs: Vec<Tensor>, evaluate: Evaluator) -> Result<Tensor> {
        let mut values: Vec<_> = self.facts.iter().map(|fact| fact.constant().cloned()).collect_small();
        for (port, tensor) in self.inputs.iter().zip(inputs) {
            values[port.value.0] = Some(tensor);
        }
        for node in &self.nodes {
            let operand = |input: &Option<ValueId>| values[(*input)?.0].clone();
            let operands: Vec<_> = node.inputs.iter().map(operand).collect_small();
            for (output, tensor) in node.outputs.iter().zip(evaluate(&node.op, &operands)?) {
                values[output.0] = Some(tensor);
            }
        }
        let output = self.outputs.first().and_then(|port| values[port.value.0].take());
        output.ok_or_else(|| error!(Internal, "the graph gave no output"))
    }
}
