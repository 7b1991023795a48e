//! `If`, and the two ways to lower a subgraph: inlined into its graph, or as a graph of its own.

use super::lowering::Lowering::Typed;
use super::lowering::OperatorTable;
use crate::collections::{CollectSmall, sort};
use crate::error::{Result, ensure};
use crate::format::builder::Builder;
use crate::format::onnx::node::OnnxNode;
use crate::format::onnx::proto::GraphProto;
use crate::format::onnx::scope::OnnxScope;
use crate::format::onnx::topological_sort::captures;
use crate::format::onnx::types::{Binding, OnnxType, TypedValue};
use crate::graph::{Graph, ValueId};

pub const OPERATORS: OperatorTable = &[("If", Typed(branch))];

/// The values of the outer graph that some subgraphs read, by name.
pub struct Captures<'a>(Vec<(&'a str, Option<TypedValue>)>);

impl<'a> Captures<'a> {
    pub fn of(n: &OnnxNode, graphs: &[&'a GraphProto]) -> Result<Self> {
        let mut names: Vec<_> = graphs.iter().flat_map(|graph| captures(graph)).collect_small();
        sort(&mut names);
        names.dedup();
        let mut captured = Vec::new();
        for name in names {
            let value = n.scope.look_up(name)?.map(|binding| binding.tensor()).transpose()?;
            captured.push((name, value));
        }
        Ok(Self(captured))
    }

    pub fn values(&self) -> Vec<ValueId> {
        self.0.iter().filter_map(|&(_, value)| Some(value?.id)).collect_small()
    }

    /// A scope for a graph of its own, which `builder` builds. The captures become that graph's next inputs.
    pub fn scope(&self, n: &'a OnnxNode, builder: &'a Builder<'a>) -> Result<OnnxScope<'a>> {
        let mut scope = n.scope.isolated(builder)?;
        for &(name, value) in &self.0 {
            let capture = |TypedValue { id, declared }| Ok(Binding::new(builder.capture(n, name, id)?, declared));
            scope.bind(name, value.map(capture).transpose()?)?;
        }
        Ok(scope)
    }
}

/// Lowers `graph` in `scope`, which must have none of the graph's own names.
pub fn lower_subgraph<'a>(
    n: &OnnxNode,
    mut scope: OnnxScope<'a>,
    graph: &'a GraphProto,
    inputs: Vec<Binding>,
) -> Result<Vec<Binding>> {
    let taken = graph.input.len();
    let given = inputs.len();
    ensure!(taken == given, InvalidModel, "a subgraph takes {taken} inputs, not {given}");
    for (info, input) in graph.input.iter().zip(inputs) {
        scope.bind(&info.name, Some(input))?;
    }
    (n.lower_graph)(&mut scope, graph)
}

/// Inlines `graph` into the graph that holds the node.
pub fn inline(n: &OnnxNode, graph: &GraphProto, inputs: Vec<Binding>) -> Result<Vec<Binding>> {
    lower_subgraph(n, n.scope.nested()?, graph, inputs)
}

fn branch(n: &OnnxNode) -> Result<Vec<Binding>> {
    let condition = n.input(0)?;
    let then = n.graph("then_branch")?;
    let otherwise = n.graph("else_branch")?;
    if let Some(known) = n.known_int(condition) {
        return inline(n, if known != 0 { then } else { otherwise }, Vec::new());
    }
    let captures = Captures::of(n, &[then, otherwise])?;
    let (then, types) = lower_branch(n, then, &captures)?;
    let (otherwise, _) = lower_branch(n, otherwise, &captures)?;
    let outputs = n.if_else(condition, then, otherwise, &captures.values())?;
    Ok(outputs.into_iter().zip(types).map(|(id, declared)| Binding::new(id, declared)).collect_small())
}

/// Lowers a branch to a graph of its own. Also returns the declared types of the branch's outputs.
fn lower_branch(n: &OnnxNode, graph: &GraphProto, captures: &Captures) -> Result<(Graph, Vec<OnnxType>)> {
    let builder = n.for_subgraph();
    let outputs = lower_subgraph(n, captures.scope(n, &builder)?.shadowing(), graph, Vec::new())?;
    let mut types = Vec::new();
    for (info, output) in graph.output.iter().zip(outputs) {
        let output = output.tensor()?;
        builder.add_output(&info.name, output.id);
        types.push(output.declared);
    }
    Ok((builder.finish(), types))
}
