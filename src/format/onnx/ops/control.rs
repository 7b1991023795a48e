//! Branches and loops. The operator set has no loop, so one is written out, which needs its length.

use std::collections::BTreeSet;

use super::Lowering::Typed;
use super::Table;
use crate::error::{Result, bail, ensure, error};
use crate::format::limits;
use crate::format::onnx::node::Node;
use crate::format::onnx::order::captures;
use crate::format::onnx::proto::GraphProto;
use crate::format::onnx::types::{Binding, Type, Value};
use crate::graph::Graph;
use crate::tensor::{DType, Tensor};

pub const OPERATORS: Table = &[("If", Typed(branch)), ("Loop", Typed(unroll_loop)), ("Scan", Typed(unroll_scan))];

/// Lowers `graph` into the graph that holds the node.
fn inline(n: &Node, graph: &GraphProto, inputs: Vec<Binding>) -> Result<Vec<Binding>> {
    let taken = graph.input.len();
    let given = inputs.len();
    ensure!(taken == given, InvalidModel, "a subgraph takes {taken} inputs, not {given}");
    let mut scope = n.scope.inner()?;
    for (info, input) in graph.input.iter().zip(inputs) {
        scope.bind(&info.name, Some(input))?;
    }
    scope.lower_graph(graph)
}

fn branch(n: &Node) -> Result<Vec<Binding>> {
    let condition = n.input(0)?;
    let then = n.graph("then_branch")?;
    let otherwise = n.graph("else_branch")?;
    if let Some(holds) = n.known_int(condition) {
        return inline(n, if holds != 0 { then } else { otherwise }, Vec::new());
    }
    let names: BTreeSet<_> = captures(then).into_iter().chain(captures(otherwise)).collect();
    let look_up = |name| Ok((name, n.scope.optional(name)?.map(|binding| binding.tensor()).transpose()?));
    let captured = names.into_iter().map(look_up).collect::<Result<Vec<_>>>()?;
    let (then, types) = lower_branch(n, then, &captured)?;
    let (otherwise, _) = lower_branch(n, otherwise, &captured)?;

    let outputs = n.branch(condition, [then, otherwise], captured.iter().filter_map(|&(_, value)| Some(value?.id)))?;
    Ok(outputs.into_iter().zip(types).map(|(id, declared)| Binding::new(id, declared)).collect())
}

/// Gives the branch and the types of its outputs.
fn lower_branch(n: &Node, graph: &GraphProto, captured: &[(&str, Option<Value>)]) -> Result<(Graph, Vec<Type>)> {
    let builder = n.sibling();
    let mut around = n.scope.apart(&builder)?;
    for &(name, value) in captured {
        let bring_in = |Value { id, declared }| builder.capture(n, name, id).map(|id| Binding::new(id, declared));
        around.bind(name, value.map(bring_in).transpose()?)?;
    }
    let mut types = Vec::new();
    for (info, output) in graph.output.iter().zip(around.shadowing().lower_graph(graph)?) {
        builder.add_output(&info.name, output.tensor()?.id);
        types.push(output.tensor()?.declared);
    }
    Ok((builder.finish(), types))
}

/// What a loop carries from step to step, and what each step has added to its other outputs.
struct Unrolled {
    state: Vec<Binding>,
    collected: Vec<Vec<Value>>,
}

impl Unrolled {
    /// The node's inputs `range` are the first state. The body has `extra` outputs before the state.
    fn new(n: &Node, range: std::ops::Range<usize>, extra: usize) -> Result<Self> {
        let state = range.map(|index| n.binding(index).cloned()).collect::<Result<Vec<_>>>()?;
        let collected = n.graph("body")?.output.len().checked_sub(extra + state.len());
        let count = collected.ok_or_else(|| error!(InvalidModel, "the body has too few outputs"))?;
        Ok(Self { state, collected: vec![Vec::new(); count] })
    }

    fn step(&mut self, outputs: &[Binding]) -> Result<()> {
        let (state, items) = outputs.split_at(self.state.len());
        self.state = state.to_vec();
        self.collected.iter_mut().zip(items).try_for_each(|(list, item)| item.tensor().map(|item| list.push(item)))
    }

    /// Stacks each collected output along its entry of `axes`, by default the first axis.
    fn finish(mut self, n: &Node, axes: &[i64]) -> Result<Vec<Binding>> {
        for (index, items) in self.collected.iter().enumerate() {
            let Some(first) = items.first() else { bail!(Unsupported, "a loop of no steps cannot collect outputs") };
            let ids: Vec<_> = items.iter().map(|item| item.id).collect();
            self.state.push(Binding::new(n.stack(axes.get(index).copied().unwrap_or(0), &ids)?, first.declared));
        }
        Ok(self.state)
    }
}

fn unroll_loop(n: &Node) -> Result<Vec<Binding>> {
    let unknown = || error!(Unsupported, "the number of a loop's steps must be known when the model loads");
    let known = |value| n.known_int(value).ok_or_else(unknown);
    let steps = n.optional(0)?.map_or(Ok(i64::MAX), known)?;
    let mut going = n.optional(1)?.unwrap_or(n.constant(Tensor::scalar(true)));
    let mut unrolled = Unrolled::new(n, 2..n.input_count(), 1)?;
    for step in 0..steps {
        if known(going)? == 0 {
            break;
        }
        let own = [(n.value(step), DType::I64), (going, DType::Bool)]
            .map(|(id, dtype)| Binding::new(id, Type::Native(dtype)));
        let outputs = inline(n, n.graph("body")?, [&own, unrolled.state.as_slice()].concat())?;
        going = outputs[0].tensor()?.id;
        unrolled.step(&outputs[1..])?;
    }
    unrolled.finish(n, &[])
}

fn unroll_scan(n: &Node) -> Result<Vec<Binding>> {
    ensure!(n.opset >= 9, Unsupported, "the batched form of opset 8 is not supported");
    let states = n.input_count().checked_sub(n.positive("num_scan_inputs", None)? as usize);
    let states = states.ok_or_else(|| error!(InvalidModel, "num_scan_inputs is more than the number of inputs"))?;
    let list = |name| n.ints(name).map(Option::unwrap_or_default);
    let entry = |list: &[i64], index: usize| list.get(index).copied().unwrap_or(0);
    let axes = list("scan_input_axes")?;
    let backwards = list("scan_input_directions")?;
    let scanned = (states..n.input_count()).map(|index| n.typed(index)).collect::<Result<Vec<_>>>()?;
    let steps = n.fixed_size(scanned[0].id, entry(&axes, 0))?;
    limits::check_nodes(steps)?;
    for (index, input) in scanned.iter().enumerate() {
        ensure!(n.fixed_size(input.id, entry(&axes, index))? == steps, InvalidModel, "the inputs differ in length");
    }

    let mut unrolled = Unrolled::new(n, 0..states, 0)?;
    for step in 0..steps as i64 {
        let mut inputs = unrolled.state.clone();
        for (index, input) in scanned.iter().enumerate() {
            let place = if entry(&backwards, index) == 0 { step } else { -1 - step };
            inputs.push(Binding::new(n.gather(input.id, entry(&axes, index), place)?, input.declared));
        }
        unrolled.step(&inline(n, n.graph("body")?, inputs)?)?;
    }
    let directions = list("scan_output_directions")?;
    unrolled.collected.iter_mut().zip(directions).filter(|(_, back)| *back != 0).for_each(|(items, _)| items.reverse());
    unrolled.finish(n, &list("scan_output_axes")?)
}
