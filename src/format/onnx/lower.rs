//! Walks ONNX graphs: lowers each node in topological order, and inlines calls of model-local functions.

use std::collections::{BTreeSet, HashSet};

use super::context::{LocalFunction, ModelContext, domain};
use super::node::OnnxNode;
use super::ops::{self, Lowering};
use super::proto::{AttributeProto, GraphProto, NodeProto};
use super::scope::{FunctionArguments, OnnxScope};
use super::topological_sort;
use super::types::{Binding, OnnxType, TypedValue};
use crate::collections::CollectSmall;
use crate::error::{Result, ensure, error};
use crate::format::builder::add_node_context;
use crate::format::table::refuse_unsupported;

/// Codes of 4 and 16 bits are held in wider integers, in which arithmetic would not wrap as it should. So only these two
/// kinds of operator take them: those whose results are such codes too, and those that convert them.
const MOVES_CODES: &str = "Concat Expand Flatten Gather Identity Reshape Slice Split Squeeze Transpose Unsqueeze";
const CONVERTS_CODES: &str = "Cast DequantizeLinear GatherBlockQuantized QuantizeLinear Shape";

/// Fails with a list of all the unsupported operators in `nodes`, their subgraphs and the functions that they call.
pub fn check_operators<'a>(model: &ModelContext<'a>, nodes: &'a [NodeProto]) -> Result<()> {
    let mut unknown = BTreeSet::new();
    let mut called = HashSet::new();
    let mut pending = vec![nodes];
    while let Some(nodes) = pending.pop() {
        for node in nodes {
            for graph in node.subgraphs() {
                pending.push(&graph.node);
            }
            let domain = domain(&node.domain);
            let name = &node.op_type;
            if ops::find(domain, name).is_some() {
                continue;
            }
            if let Some(function) = model.function(node) {
                if called.insert(std::ptr::from_ref(function)) {
                    pending.push(&function.proto.node);
                }
            } else {
                unknown.insert(if domain.is_empty() { name.clone() } else { format!("{domain}.{name}") });
            }
        }
    }
    refuse_unsupported(&unknown)
}

/// Lowers `graph`, whose inputs are bound in `scope`, and returns its outputs.
pub fn lower_graph<'a>(scope: &mut OnnxScope<'a>, graph: &'a GraphProto) -> Result<Vec<Binding>> {
    ensure!(graph.sparse_initializer.is_empty(), Unsupported, "sparse weights are not supported");
    scope.model.count_node(graph.input.len() + graph.initializer.len() + graph.output.len())?;
    for proto in &graph.initializer {
        let (tensor, declared) = scope.model.weights.decode(proto)?;
        let weight = Binding::new(scope.builder.constant(tensor), declared);
        scope.bind(&proto.name, Some(weight))?;
    }
    lower_nodes(scope, &graph.node)?;
    let output = |name: &str| scope.look_up(name)?.ok_or_else(|| error!(InvalidModel, "an output is absent"));
    graph.output.iter().map(|info| output(&info.name)).collect_small()
}

fn lower_nodes<'a>(scope: &mut OnnxScope<'a>, nodes: &'a [NodeProto]) -> Result<()> {
    for node in topological_sort::sorted(nodes)? {
        let attribute_cost: usize = scope.attributes(node).iter().map(|(_, value)| attribute_cost(value)).sum();
        scope.model.count_node(node_cost(node) + attribute_cost)?;
        scope.builder.name_nodes(node.label());
        let add_context = |error| add_node_context(error, node.label(), &node.op_type);
        let mut results = lower_node(scope, node).map_err(add_context)?.into_iter();
        for (index, name) in node.output.iter().enumerate() {
            let result = results.next().flatten();
            if result.is_none() && !name.is_empty() {
                return Err(add_context(error!(Unsupported, "output {index} (\"{name}\") is not supported")));
            }
            scope.bind(name, result)?;
        }
    }
    Ok(())
}

/// A built-in operator takes precedence over a model-local function of the same name.
fn lower_node(scope: &OnnxScope, node: &NodeProto) -> Result<Vec<Option<Binding>>> {
    if let Some(lowering) = ops::find(domain(&node.domain), &node.op_type) {
        return lower_operator(scope, node, lowering);
    }
    let function = scope.model.function(node).ok_or_else(|| error!(Unsupported, "the operator is not supported"))?;
    inline_function(scope, node, function)
}

fn lower_operator(scope: &OnnxScope, proto: &NodeProto, lowering: Lowering) -> Result<Vec<Option<Binding>>> {
    let opset = scope.model.opset(proto, scope.opsets)?;
    let node = OnnxNode::new(scope, proto, opset, lower_graph)?;
    let is_among = |names: &str| names.split(' ').any(|name| name == proto.op_type);
    let moved_codes = node.code_type().filter(|_| !is_among(CONVERTS_CODES));
    if let Some(codes) = moved_codes {
        ensure!(is_among(MOVES_CODES), Unsupported, "the type {codes} is supported only for quantisation");
    }
    let to_binding = |id| {
        let value = moved_codes.map_or_else(|| node.typed_result(id), |declared| TypedValue { id, declared });
        if value.declared == OnnxType::F16 && scope.builder.depends_on_input(id) {
            scope.model.computes_in_f16.set(true);
            scope.builder.declare_f16();
        }
        Binding::Tensor(value)
    };
    let results = match lowering {
        Lowering::One(lower) => vec![Some(to_binding(lower(&node)?))],
        Lowering::Many(lower) => lower(&node)?.into_iter().map(|id| id.map(to_binding)).collect_small(),
        Lowering::Typed(lower) => lower(&node)?.into_iter().map(Some).collect_small(),
    };
    node.check_all_read()?;
    Ok(results)
}

fn inline_function(scope: &OnnxScope, call: &NodeProto, function: &LocalFunction) -> Result<Vec<Option<Binding>>> {
    let LocalFunction { proto, opsets } = function;
    let operands = proto.input.len() + proto.output.len() + proto.attribute.len() + proto.attribute_proto.len();
    scope.model.count_node(operands)?;

    let mut declared: HashSet<_> = proto.attribute.iter().map(String::as_str).collect_small();
    let mut arguments = FunctionArguments::new();
    for default in &proto.attribute_proto {
        declared.insert(&default.name);
        arguments.insert(&default.name, default);
    }
    for (name, value) in scope.attributes(call) {
        ensure!(declared.contains(name), InvalidModel, "the function has no attribute \"{name}\"");
        arguments.insert(name, value);
    }
    let given = call.input.len();
    let taken = proto.input.len();
    ensure!(given <= taken, InvalidModel, "the function takes {taken} inputs, not {given}");

    let mut body = scope.function_body(opsets, &arguments)?;
    for (index, name) in proto.input.iter().enumerate() {
        let argument = call.input.get(index).map_or("", String::as_str);
        body.bind(name, scope.look_up(argument)?)?;
    }
    lower_nodes(&mut body, &proto.node)?;
    proto.output.iter().map(|name| body.look_up(name)).collect_small()
}

/// The work of reading `node` without its attributes' values, in operands. A long name counts as several.
fn node_cost(node: &NodeProto) -> usize {
    let mut cost = 1 + node.attribute.len();
    for name in node.input.iter().chain(&node.output) {
        cost += 1 + name.len() / 256;
    }
    cost
}

/// The work of reading an attribute's value, in operands.
fn attribute_cost(value: &AttributeProto) -> usize {
    let mut cost = (value.ints.len() + value.floats.len() + value.strings.len() + value.s.len()) / 8;
    if let Some(graph) = &value.g {
        cost += graph.input.len() + graph.initializer.len() + graph.output.len();
        for node in &graph.node {
            cost += node_cost(node) + node.attribute.iter().map(attribute_cost).sum::<usize>();
        }
    }
    cost
}
