//! A choice between two graphs. What is known of the values around them becomes their constants, and the rest their
//! inputs.

use std::sync::Arc;

use crate::error::Result;
use crate::format::builder::Builder;
use crate::graph::{Graph, Op, ValueId};

impl Builder<'_> {
    /// Brings `value` of the graph `around` into this branch.
    pub fn capture(&self, around: &Builder, name: &str, value: ValueId) -> Result<ValueId> {
        match around.known(value) {
            Some(tensor) => Ok(self.constant(tensor)),
            None => self.add_input(around.describe(name, value)),
        }
    }

    /// Runs the first of `branches` if `condition` holds, and else the second. Each has captured `captured`, in order.
    pub fn branch(
        &self,
        condition: ValueId,
        branches: [Graph; 2],
        captured: impl IntoIterator<Item = ValueId>,
    ) -> Result<Vec<ValueId>> {
        let [then, otherwise] = branches.map(Arc::new);
        let passed = captured.into_iter().filter(|&value| self.known(value).is_none());
        self.node(Op::If { then, otherwise }, &Vec::from_iter([condition].into_iter().chain(passed).map(Some)))
    }
}
