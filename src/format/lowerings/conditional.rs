//! Conditionals (`If`). A branch is a subgraph that captures outer values: known ones as constants, the rest as inputs.

use std::sync::Arc;

use crate::error::Result;
use crate::format::builder::Builder;
use crate::graph::{Graph, Op, ValueId};

impl Builder<'_> {
    /// Makes `value` of the `outer` graph available in this branch.
    pub fn capture(&self, outer: &Builder, name: &str, value: ValueId) -> Result<ValueId> {
        match outer.known(value) {
            Some(tensor) => Ok(self.constant(tensor)),
            None => self.add_input(outer.tensor_info(name, value)),
        }
    }

    /// Runs `then` if `condition` holds, and else `otherwise`. Both must have captured the values `captured`, in order.
    pub fn if_else(
        &self,
        condition: ValueId,
        then: Graph,
        otherwise: Graph,
        captured: &[ValueId],
    ) -> Result<Vec<ValueId>> {
        let mut inputs = vec![Some(condition)];
        for &value in captured {
            if self.known(value).is_none() {
                inputs.push(Some(value));
            }
        }
        self.add_node(Op::If { then: Arc::new(then), otherwise: Arc::new(otherwise) }, &inputs)
    }
}
