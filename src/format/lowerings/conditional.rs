//! `If` and `Loop`. A branch or a body is a subgraph that captures outer values: known ones as constants, and the rest
//! as inputs.

use std::sync::Arc;

use crate::error::Result;
use crate::format::builder::Builder;
use crate::graph::{Graph, Op, ValueId};

impl Builder<'_> {
    /// Makes `value` of the `outer` graph available in this subgraph.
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
        let op = Op::If { then: Arc::new(then), otherwise: Arc::new(otherwise) };
        self.add_node(op, &self.with_captures(&[condition], captured))
    }

    /// Runs `body` up to `count` times, while `condition` holds. The body must have captured `captured`, in order.
    pub fn repeat(
        &self,
        [count, condition]: [ValueId; 2],
        state: &[ValueId],
        body: Graph,
        captured: &[ValueId],
    ) -> Result<Vec<ValueId>> {
        let leading = [&[self.as_scalar(count)?, self.as_scalar(condition)?], state].concat();
        self.add_node(Op::Loop { body: Arc::new(body), states: state.len() }, &self.with_captures(&leading, captured))
    }

    fn with_captures(&self, leading: &[ValueId], captured: &[ValueId]) -> Vec<Option<ValueId>> {
        let passed = captured.iter().filter(|&&value| self.known(value).is_none());
        leading.iter().chain(passed).copied().map(Some).collect()
    }
}
