//! Fits an imported graph, of any format, to its caller: `picture` goes before an input, and `pooling` after an output.
//!
//! Both add ordinary operators, so the optimiser and every back end treat them as part of the model.

mod picture;
mod pooling;

use std::collections::BTreeMap;

use super::builder::Builder;
use crate::device::Precision;
use crate::error::{Error, ErrorKind, Result, error};
use crate::graph::{Evaluator, Graph, Port, ValueId};
use crate::options::{Picture, Pooling};
use crate::signature::TensorInfo;

/// `graph` with `pictures` for some of its inputs and `poolings` on some of its outputs, each by name.
pub(crate) fn adapt(
    graph: Graph,
    pictures: &BTreeMap<String, Picture>,
    poolings: &BTreeMap<String, Pooling>,
    evaluate: Evaluator,
) -> Result<Graph> {
    if pictures.is_empty() && poolings.is_empty() {
        return Ok(graph);
    }
    pictures.keys().try_for_each(|name| position(graph.inputs(), "input", name).map(drop))?;
    poolings.keys().try_for_each(|name| position(graph.outputs(), "output", name).map(drop))?;

    let b = Builder::new(evaluate);
    let add_input = |Port { info, .. }: &Port| match pictures.get(info.name()) {
        Some(picture) => picture::add_input(&b, info, picture)
            .map_err(|error| blame_option(error, &format!("input {info} cannot take pictures"))),
        None => b.add_input(info.clone()),
    };
    let inputs = graph.inputs().iter().map(add_input).collect::<Result<Vec<_>>>()?;
    let outputs = copy(&b, &graph, &inputs)
        .map_err(|error| blame_option(error, "the model cannot take pictures of this size"))?;
    let input = |name: &str| position(graph.inputs(), "input", name).map(|at| inputs[at]);
    for (Port { info, .. }, mut value) in graph.outputs().iter().zip(outputs) {
        if let Some(pooling) = poolings.get(info.name()) {
            b.name_nodes(&format!("pooling of {}", info.name()));
            value = pooling::pool(&b, value, pooling, input)
                .map_err(|error| blame_option(error, &format!("output {info} cannot be pooled")))?;
        }
        b.add_output(info.name(), value);
    }
    let mut adapted = b.finish();
    adapted.stored_bytes = graph.stored_bytes;
    Ok(adapted)
}

fn position(ports: &[Port], role: &str, name: &str) -> Result<usize> {
    let infos: Vec<_> = ports.iter().map(|port| port.info.clone()).collect();
    TensorInfo::index_of(&infos, role, name)
}

/// Adds the nodes of `graph` with `arguments` for its inputs, and returns its outputs. The shape rules run again, so a
/// size that an option fixes is known, and checked, throughout.
fn copy(b: &Builder, graph: &Graph, arguments: &[ValueId]) -> Result<Vec<ValueId>> {
    let mut ids: Vec<_> = graph.facts().iter().map(|fact| Some(b.constant(fact.constant()?.clone()))).collect();
    for (port, &argument) in graph.inputs().iter().zip(arguments) {
        ids[port.value.0] = Some(argument);
    }
    for node in graph.nodes() {
        b.name_nodes(&node.name);
        let inputs: Vec<_> = node.inputs.iter().map(|input| ids[(*input)?.0]).collect();
        for (old, new) in node.outputs.iter().zip(b.node(node.op.clone(), &inputs)?) {
            ids[old.0] = Some(new);
        }
        if node.precision == Precision::F16 {
            b.declare_f16();
        }
    }
    let output = |port: &Port| ids[port.value.0].ok_or_else(|| error!(Internal, "{} is not computed", port.info));
    graph.outputs().iter().map(output).collect()
}

/// The graph passed the shape rules as it was imported, so what fails them here is the option's fault.
fn blame_option(error: Error, place: &str) -> Error {
    let kind = if error.kind() == ErrorKind::InvalidModel { ErrorKind::InvalidInput } else { error.kind() };
    Error::new(kind, error.to_string()).context(place)
}
