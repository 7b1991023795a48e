//! Counts the reads of each value that are still to come in a run, so that a value is freed after its last read.

use std::collections::HashMap;

use crate::graph::{Graph, ValueId};

pub struct ReadCounts(HashMap<ValueId, usize>);

impl ReadCounts {
    /// Counts the reads by `nodes`, and one more for each of the `outputs` that the run returns.
    pub fn new(graph: &Graph, nodes: &[usize], outputs: &[ValueId]) -> Self {
        let mut counts = HashMap::new();
        let operands = nodes.iter().flat_map(|&index| graph.nodes()[index].inputs.iter().flatten());
        for &id in operands.chain(outputs) {
            *counts.entry(id).or_default() += 1;
        }
        Self(counts)
    }

    pub fn remaining(&self, id: ValueId) -> usize {
        self.0.get(&id).copied().unwrap_or(0)
    }

    /// Records one read of `id`, and returns true if that was the last.
    pub fn record_read(&mut self, id: ValueId) -> bool {
        let remaining = self.0.entry(id).or_insert(1);
        *remaining -= 1;
        *remaining == 0
    }
}
