//! Plans an `If` or a `Loop` on the device.
//!
//! If an `If`'s condition is known while planning, only the chosen branch is planned. If data decides between two branches
//! without a GEMM, both run and their results are selected, which takes less time than a further stage. A `Loop` is
//! unrolled if each of its conditions is known while planning.
//!
//! An `Unsupported` error leaves the whole node to the next stage or to the CPU. The steps emitted by then are dropped as
//! unused.

use std::mem::replace;

use super::deferral::holds_gemm;
use super::expression::ElementwiseOp;
use super::lower::{NodeInput, lower};
use super::node_builder::{NodeBuilder, NodeContext};
use super::scope::{GraphScope, PlannedValue};
use super::walk::GraphWalker;
use crate::collections::CollectSmall;
use crate::error::{ErrorKind, Result, bail, ensure, error};
use crate::graph::{Fact, Graph, Node, Op};
use crate::tensor::{Element, Tensor};

/// A loop that would unroll to more nodes runs on the CPU.
const MAX_UNROLLED_NODES: usize = 1 << 16;

impl<'a> GraphWalker<'a> {
    pub(super) fn lower_if(&mut self, cx: &NodeContext, node: &Node, branches: [&'a Graph; 2]) -> Result<()> {
        let is_decided =
            node.input(0).is_some_and(|condition| self.scope.values[condition.0].fact.constant().is_some());
        let may_run_both = self.scope.is_subgraph || !holds_gemm(&node.op);
        ensure!(is_decided || may_run_both, Unsupported, "data chooses its branch");
        let mut captures = self.arguments(cx, node)?;
        let condition = captures.remove(0);
        let [then, otherwise] = branches;
        let outputs = match condition.fact.constant() {
            Some(truth) if truth.as_slice::<bool>()? == [true] => self.plan_subgraph(then, &captures)?,
            Some(_) => self.plan_subgraph(otherwise, &captures)?,
            None => self.plan_both_branches(cx, &condition, branches, &captures)?,
        };
        for (output, value) in node.outputs.iter().zip(outputs) {
            self.scope.values[output.0] = value;
        }
        Ok(())
    }

    pub(super) fn unroll_loop(&mut self, cx: &NodeContext, node: &Node, body: &'a Graph, states: usize) -> Result<()> {
        let mut arguments = self.arguments(cx, node)?;
        let count = known_scalar::<i64>(&arguments[0])?;
        let mut collected = vec![Vec::new(); node.outputs.len() - states];
        let mut step = 0;
        while step < count && known_scalar::<bool>(&arguments[1])? {
            let nodes = (step as usize + 1) * body.nodes().len().max(1);
            ensure!(nodes <= MAX_UNROLLED_NODES, Unsupported, "it would unroll to over {MAX_UNROLLED_NODES} nodes");
            arguments[0] = PlannedValue::new(Fact::of_constant(Tensor::scalar(step)), None);
            let mut outputs = self.plan_subgraph(body, &arguments)?.into_iter();
            for (carried, next) in arguments[1..2 + states].iter_mut().zip(&mut outputs) {
                ensure!(next.fact.rank() == carried.fact.rank(), Unsupported, "a state changes its rank");
                *carried = next;
            }
            for (items, item) in collected.iter_mut().zip(outputs) {
                items.push(item);
            }
            step += 1;
        }
        let mut outputs = arguments[2..2 + states].to_vec();
        for items in collected {
            outputs.push(self.stack(cx, &items)?);
        }
        for (output, value) in node.outputs.iter().zip(outputs) {
            self.scope.values[output.0] = value;
        }
        Ok(())
    }

    /// Returns the inputs of `node` as a subgraph sees them: as constants, or on the device.
    fn arguments(&mut self, cx: &NodeContext, node: &Node) -> Result<Vec<PlannedValue>> {
        let mut arguments = Vec::new();
        for &input in node.inputs.iter().flatten() {
            let fact = &self.scope.values[input.0].fact;
            ensure!(fact.sizes().is_some(), Unsupported, "its shape depends on data");
            if fact.constant().is_none() {
                self.bring_to_device(cx, input)?;
            }
            arguments.push(for_another_graph(&self.scope.values[input.0]));
        }
        Ok(arguments)
    }

    /// Returns the outputs of `subgraph`.
    fn plan_subgraph(&mut self, subgraph: &'a Graph, arguments: &[PlannedValue]) -> Result<Vec<PlannedValue>> {
        let mut inner = GraphScope::new(subgraph, self.config, true);
        for (port, argument) in subgraph.inputs().iter().zip(arguments) {
            inner.values[port.value.0] = argument.clone();
        }
        let outer = replace(&mut self.scope, inner);
        let visited = self.visit_all();
        let inner = replace(&mut self.scope, outer);
        visited?;
        Ok(subgraph.outputs().iter().map(|port| for_another_graph(&inner.values[port.value.0])).collect_small())
    }

    /// Joins `items` along a new first axis.
    fn stack(&mut self, cx: &NodeContext, items: &[PlannedValue]) -> Result<PlannedValue> {
        let first = items.first().map(|item| &item.fact).ok_or_else(|| error!(Unsupported, "it takes no step"))?;
        let shape = first.sizes().filter(|shape| !shape.contains(&0));
        let shape = shape.ok_or_else(|| error!(Unsupported, "its steps give empty values"))?;
        let dtype = first.dtype;
        let mut parts = Vec::new();
        for item in items {
            ensure!(item.fact.shape == first.shape, InvalidInput, "its steps give values of different shapes");
            let view = self.view_of(cx, item)?;
            let view = NodeBuilder::new(&mut self.builder, cx).reshape(&view, &[&[1], &shape[..]].concat())?;
            parts.push(Some(NodeInput { dtype, known: None, view: Some(view), quantized: None }));
        }
        let shape = [&[items.len()], &shape[..]].concat();
        let mut builder = NodeBuilder::new(&mut self.builder, cx);
        let stacked = lower(&mut builder, &Op::Concat { axis: 0 }, &parts, dtype, &shape)?.pop();
        Ok(PlannedValue::new(Fact::of_shape(dtype, &shape), stacked))
    }

    fn plan_both_branches(
        &mut self,
        cx: &NodeContext,
        condition: &PlannedValue,
        branches: [&'a Graph; 2],
        captures: &[PlannedValue],
    ) -> Result<Vec<PlannedValue>> {
        let fallible_before = self.builder.fallible_steps;
        let (then, otherwise) = match branches.map(|branch| self.plan_subgraph(branch, captures)) {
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

/// Drops what refers to the nodes and segments of the graph that `value` is in.
fn for_another_graph(value: &PlannedValue) -> PlannedValue {
    PlannedValue { on_host: None, producer: None, ..value.clone() }
}

fn known_scalar<T: Element>(value: &PlannedValue) -> Result<T> {
    let known = value.fact.constant().map(Tensor::as_slice).transpose()?.and_then(|elements| elements.first());
    known.copied().ok_or_else(|| error!(Unsupported, "data decides its number of steps"))
}
