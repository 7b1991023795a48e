//! Cuts a graph down to some of its outputs.

use std::collections::HashMap;

use super::fact::Contents;
use super::ir::Graph;
use crate::collections::CollectSmall;
use crate::error::{Result, error};

impl Graph {
    /// Keeps the outputs `names`, in that order, and only the nodes, constants and inputs that they need.
    pub fn keep_outputs(&mut self, names: &[String]) -> Result<()> {
        let mut indices = HashMap::new();
        for (index, port) in self.outputs.iter().enumerate().rev() {
            indices.insert(port.info.name(), index);
        }
        let port = |name: &String| match indices.get(name.as_str()) {
            Some(&index) => Ok(self.outputs[index].clone()),
            None => Err(error!(InvalidInput, "the model has no output \"{name}\"")),
        };
        self.outputs = names.iter().map(port).collect_small::<Result<_>>()?;

        let mut needed = vec![false; self.facts.len()];
        for port in &self.outputs {
            needed[port.value.0] = true;
        }
        for node in self.nodes.iter().rev() {
            if node.outputs.iter().any(|output| needed[output.0]) {
                for input in node.inputs.iter().flatten() {
                    needed[input.0] = true;
                }
            }
        }
        self.nodes.retain(|node| node.outputs.iter().any(|output| needed[output.0]));
        self.inputs.retain(|port| needed[port.value.0]);
        for (fact, _) in self.facts.iter_mut().zip(needed).filter(|(_, needed)| !needed) {
            fact.contents = Contents::Unknown;
        }
        Ok(())
    }
}
