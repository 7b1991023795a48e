//! Control flow: `If`, `Loop` and `Scan`. The graph has no loop operator, so loops are unrolled and need a known trip
//! count.

use super::lowering::Lowering::Typed;
use super::lowering::OperatorTable;
use crate::collections::{CollectSmall, sort};
use crate::error::{Result, bail, ensure, error};
use crate::format::limits;
use crate::format::onnx::node::OnnxNode;
use crate::format::onnx::proto::GraphProto;
use crate::format::onnx::topological_sort::captures;
use crate::format::onnx::types::{Binding, OnnxType, TypedValue};
use crate::graph::Graph;
use crate::tensor::{DType, Tensor};

pub const OPERATORS: OperatorTable =
    &[("If", Typed(branch)), ("Loop", Typed(unroll_loop)), ("Scan", Typed(unroll_scan))];

/// Inlines `graph` into the graph that holds the node.
fn inline(n: &OnnxNode, graph: &GraphProto, inputs: Vec<Binding>) -> Result<Vec<Binding>> {
    let taken = graph.input.len();
    let given = inputs.len();
    ensure!(taken == given, InvalidModel, "a subgraph takes {taken} inputs, not {given}");
    let mut scope = n.scope.nested()?;
    for (info, input) in graph.input.iter().zip(inputs) {
        scope.bind(&info.name, Some(input))?;
    }
    (n.lower_graph)(&mut scope, graph)
}

fn branch(n: &OnnxNode) -> Result<Vec<Binding>> {
    let condition = n.input(0)?;
    let then = n.graph("then_branch")?;
    let otherwise = n.graph("else_branch")?;
    if let Some(known) = n.known_int(condition) {
        return inline(n, if known != 0 { then } else { otherwise }, Vec::new());
    }
    let mut names = captures(then);
    names.append(&mut captures(otherwise));
    sort(&mut names);
    names.dedup();
    let mut captured = Vec::new();
    for name in names {
        let value = n.scope.look_up(name)?.map(|binding| binding.tensor()).transpose()?;
        captured.push((name, value));
    }
    let (then, types) = lower_branch(n, then, &captured)?;
    let (otherwise, _) = lower_branch(n, otherwise, &captured)?;

    let captured: Vec<_> = captured.iter().filter_map(|&(_, value)| Some(value?.id)).collect_small();
    let outputs = n.if_else(condition, then, otherwise, &captured)?;
    Ok(outputs.into_iter().zip(types).map(|(id, declared)| Binding::new(id, declared)).collect_small())
}

/// Lowers a branch to a graph of its own. Also returns the declared types of the branch's outputs.
fn lower_branch(
    n: &OnnxNode,
    graph: &GraphProto,
    captured: &[(&str, Option<TypedValue>)],
) -> Result<(Graph, Vec<OnnxType>)> {
    let builder = n.for_subgraph();
    let mut outer = n.scope.isolated(&builder)?;
    for &(name, value) in captured {
        let capture = |TypedValue { id, declared }| builder.capture(n, name, id).map(|id| Binding::new(id, declared));
        outer.bind(name, value.map(capture).transpose()?)?;
    }
    let outputs = (n.lower_graph)(&mut outer.shadowing(), graph)?;
    let mut types = Vec::new();
    for (info, output) in graph.output.iter().zip(outputs) {
        let output = output.tensor()?;
        builder.add_output(&info.name, output.id);
        types.push(output.declared);
    }
    Ok((builder.finish(), types))
}

/// A loop while it is unrolled: the loop-carried values, and the values of each scan output so far.
struct UnrolledLoop {
    state: Vec<Binding>,
    collected: Vec<Vec<TypedValue>>,
}

impl UnrolledLoop {
    /// The node's inputs in `range` are the initial state. The body has `extra` outputs before its state outputs.
    fn new(n: &OnnxNode, range: std::ops::Range<usize>, extra: usize) -> Result<Self> {
        let state = range.map(|index| n.binding(index).cloned()).collect_small::<Result<Vec<_>>>()?;
        let collected = n.graph("body")?.output.len().checked_sub(extra + state.len());
        let count = collected.ok_or_else(|| error!(InvalidModel, "the body has too few outputs"))?;
        Ok(Self { state, collected: vec![Vec::new(); count] })
    }

    fn step(&mut self, outputs: &[Binding]) -> Result<()> {
        let (state, items) = outputs.split_at(self.state.len());
        self.state = state.to_vec();
        for (list, item) in self.collected.iter_mut().zip(items) {
            list.push(item.tensor()?);
        }
        Ok(())
    }

    /// Stacks each collected output along its entry of `axes`, by default the first axis.
    fn finish(mut self, n: &OnnxNode, axes: &[i64]) -> Result<Vec<Binding>> {
        for (index, items) in self.collected.iter().enumerate() {
            let Some(first) = items.first() else { bail!(Unsupported, "a loop of no steps cannot collect outputs") };
            let ids: Vec<_> = items.iter().map(|item| item.id).collect_small();
            let axis = axes.get(index).copied().unwrap_or(0);
            self.state.push(Binding::new(n.stack(axis, &ids)?, first.declared));
        }
        Ok(self.state)
    }
}

fn unroll_loop(n: &OnnxNode) -> Result<Vec<Binding>> {
    let unknown = || error!(Unsupported, "the number of a loop's steps must be known when the model loads");
    let known = |value| n.known_int(value).ok_or_else(unknown);
    let steps = n.optional(0)?.map_or(Ok(i64::MAX), known)?;
    let mut condition = n.optional(1)?.unwrap_or(n.constant(Tensor::scalar(true)));
    let mut unrolled = UnrolledLoop::new(n, 2..n.input_count(), 1)?;
    for step in 0..steps {
        if known(condition)? == 0 {
            break;
        }
        let mut inputs = vec![
            Binding::new(n.literal(step), OnnxType::Native(DType::I64)),
            Binding::new(condition, OnnxType::Native(DType::Bool)),
        ];
        inputs.extend_from_slice(&unrolled.state);
        let outputs = inline(n, n.graph("body")?, inputs)?;
        condition = outputs[0].tensor()?.id;
        unrolled.step(&outputs[1..])?;
    }
    unrolled.finish(n, &[])
}

fn unroll_scan(n: &OnnxNode) -> Result<Vec<Binding>> {
    ensure!(n.opset >= 9, Unsupported, "the batched form of opset 8 is not supported");
    let states = n.input_count().checked_sub(n.positive("num_scan_inputs", None)? as usize);
    let states = states.ok_or_else(|| error!(InvalidModel, "num_scan_inputs is more than the number of inputs"))?;
    let list = |name| n.ints(name).map(Option::unwrap_or_default);
    let entry = |list: &[i64], index: usize| list.get(index).copied().unwrap_or(0);
    let axes = list("scan_input_axes")?;
    let backwards = list("scan_input_directions")?;
    let scanned = (states..n.input_count()).map(|index| n.typed_input(index)).collect_small::<Result<Vec<_>>>()?;
    let steps = n.required_size(scanned[0].id, entry(&axes, 0))?;
    limits::check_nodes(steps)?;
    for (index, input) in scanned.iter().enumerate() {
        ensure!(n.required_size(input.id, entry(&axes, index))? == steps, InvalidModel, "the inputs differ in length");
    }

    let mut unrolled = UnrolledLoop::new(n, 0..states, 0)?;
    for step in 0..steps as i64 {
        let mut inputs = unrolled.state.clone();
        for (index, input) in scanned.iter().enumerate() {
            let position = if entry(&backwards, index) == 0 { step } else { -1 - step };
            inputs.push(Binding::new(n.gather(input.id, entry(&axes, index), position)?, input.declared));
        }
        unrolled.step(&inline(n, n.graph("body")?, inputs)?)?;
    }
    let directions = list("scan_output_directions")?;
    for (items, direction) in unrolled.collected.iter_mut().zip(directions) {
        if direction != 0 {
            items.reverse();
        }
    }
    unrolled.finish(n, &list("scan_output_axes")?)
}
