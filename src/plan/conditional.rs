//! Plans an `If` on the device. If shapes decide the condition, only the chosen branch is planned. If data decides it,
//! both branches run and their results are selected.
//!
//! An `Unsupported` error leaves the whole node to the CPU. The steps emitted by then are dropped as unused.

use std::mem::replace;

use super::expression::ElementwiseOp;
use super::node_builder::{NodeBuilder, NodeContext};
use super::scope::{GraphScope, PlannedValue};
use super::walk::GraphWalker;
use crate::collections::CollectSmall;
use crate::error::{ErrorKind, Result, bail, ensure};
use crate::graph::{Fact, Graph, Node, ValueId};

impl<'a> GraphWalker<'a> {
    pub(super) fn lower_if(&mut self, cx: &NodeContext, node: &Node, branches: [&'a Graph; 2]) -> Result<()> {
        let mut captures = Vec::new();
        for &input in node.inputs.iter().flatten() {
            ensure!(self.scope.values[input.0].fact.sizes().is_some(), Unsupported, "its shape depends on data");
            captures.push(self.capture(cx, input)?);
        }
        let condition = captures.remove(0);
        let [then, otherwise] = branches;
        let outputs = match condition.fact.constant() {
            Some(truth) if truth.as_slice::<bool>()? == [true] => self.plan_branch(then, &captures)?,
            Some(_) => self.plan_branch(otherwise, &captures)?,
            None => self.plan_both_branches(cx, &condition, branches, &captures)?,
        };
        for (output, value) in node.outputs.iter().zip(outputs) {
            self.scope.values[output.0] = value;
        }
        Ok(())
    }

    /// Returns `value` as a branch sees it: as a constant, or on the device.
    fn capture(&mut self, cx: &NodeContext, value: ValueId) -> Result<PlannedValue> {
        if self.scope.values[value.0].fact.constant().is_none() {
            self.bring_to_device(cx, value)?;
        }
        Ok(PlannedValue { on_host: None, producer: None, ..self.scope.values[value.0].clone() })
    }

    /// Returns the outputs of `branch`.
    fn plan_branch(&mut self, branch: &'a Graph, captures: &[PlannedValue]) -> Result<Vec<PlannedValue>> {
        let mut inner = GraphScope::new(branch, self.config, true);
        for (port, capture) in branch.inputs().iter().zip(captures) {
            inner.values[port.value.0] = capture.clone();
        }
        let outer = replace(&mut self.scope, inner);
        let visited = self.visit_all();
        let inner = replace(&mut self.scope, outer);
        visited?;
        Ok(branch.outputs().iter().map(|port| inner.values[port.value.0].clone()).collect_small())
    }

    fn plan_both_branches(
        &mut self,
        cx: &NodeContext,
        condition: &PlannedValue,
        branches: [&'a Graph; 2],
        captures: &[PlannedValue],
    ) -> Result<Vec<PlannedValue>> {
        let fallible_before = self.builder.fallible_steps;
        let (then, otherwise) = match branches.map(|branch| self.plan_branch(branch, captures)) {
            [Ok(then), Ok(otherwise)] => (then, otherwise),
            [Err(reason), _] | [_, Err(reason)] if reason.kind() == ErrorKind::Unsupported => return Err(reason),
            [Err(error), Err(_)] => return Err(error),
            _ => bail!(Unsupported, "data chooses its branch, and only one takes these shapes"),
        };
        let can_fail = self.builder.fallible_steps != fallible_before;
        ensure!(!can_fail, Unsupported, "data chooses its branch, and the other one could fail");
        let mut outputs = Vec::new();
        for (then, otherwise) in then.iter().zip(&otherwise) {
            outputs.push(self.select(cx, condition, then, otherwise)?);
        }
        Ok(outputs)
    }

    fn select(
        &mut self,
        cx: &NodeContext,
        condition: &PlannedValue,
        then: &PlannedValue,
        otherwise: &PlannedValue,
    ) -> Result<PlannedValue> {
        let shape = then.fact.sizes().filter(|shape| otherwise.fact.sizes().as_ref() == Some(shape));
        let Some(shape) = shape else { bail!(Unsupported, "its shape depends on data") };
        // Integers on which both branches agree stay constant, because a later shape may depend on them.
        let integers = then.fact.constant().filter(|known| known.is_empty() || !known.dtype().is_float());
        if integers.is_some() && integers == otherwise.fact.constant() {
            return Ok(then.clone());
        }
        let dtype = then.fact.dtype;
        let condition = self.view_of(cx, condition)?;
        let then = self.view_of(cx, then)?;
        let otherwise = self.view_of(cx, otherwise)?;
        let mut builder = NodeBuilder::new(&mut self.builder, cx);
        let condition = builder.reshape(&condition, &[])?;
        let selected = builder.elementwise(ElementwiseOp::Select, dtype, &[&condition, &then, &otherwise])?;
        Ok(PlannedValue::new(Fact::of_shape(dtype, &shape), Some(selected)))
    }
}
