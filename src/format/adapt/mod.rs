//! Adds image preprocessing (`picture`) before a graph's inputs, and embedding `pooling` after its outputs.
//!
//! Both add ordinary operators, so the optimiser and every back end treat them as part of the model.

mod picture;
mod pooling;

#[cfg(feature = "pictures")]
pub use picture::add_input as add_picture_input;
#[cfg(feature = "text")]
pub use pooling::l2_normalize;

use super::builder::Builder;
use crate::collections::{CollectSmall, SortedMap};
use crate::device::Precision;
use crate::error::{Error, ErrorKind, Result, error};
use crate::graph::{Evaluator, Graph, Port, ValueId};
use crate::options::{Picture, Pooling};
use crate::signature::TensorInfo;

/// Returns `graph` with `pictures` applied to the inputs that they name, and `poolings` to the outputs.
pub(crate) fn adapt(
    graph: Graph,
    pictures: &SortedMap<String, Picture>,
    poolings: &SortedMap<String, Pooling>,
    evaluate: Evaluator,
) -> Result<Graph> {
    if pictures.is_empty() && poolings.is_empty() {
        return Ok(graph);
    }
    let input_infos = infos(graph.inputs());
    for name in pictures.keys() {
        TensorInfo::index_of(&input_infos, "input", name)?;
    }
    let output_infos = infos(graph.outputs());
    for name in poolings.keys() {
        TensorInfo::index_of(&output_infos, "output", name)?;
    }

    let b = Builder::new(evaluate);
    let add_input = |Port { info, .. }: &Port| match pictures.get(info.name()) {
        Some(picture) => picture::add_input(&b, info, picture)
            .map_err(|error| option_error(error, &format!("input {info} cannot take pictures"))),
        None => b.add_input(info.clone()),
    };
    let inputs = graph.inputs().iter().map(add_input).collect_small::<Result<Vec<_>>>()?;
    let outputs = copy(&b, &graph, &inputs)
        .map_err(|error| option_error(error, "the model cannot take pictures of this size"))?;
    let input = |name: &str| TensorInfo::index_of(&input_infos, "input", name).map(|index| inputs[index]);
    for (Port { info, .. }, mut value) in graph.outputs().iter().zip(outputs) {
        if let Some(pooling) = poolings.get(info.name()) {
            b.name_nodes(&format!("pooling of {}", info.name()));
            value = pooling::pool(&b, value, pooling, input)
                .map_err(|error| option_error(error, &format!("output {info} cannot be pooled")))?;
        }
        b.add_output(info.name(), value);
    }
    let mut adapted = b.finish();
    adapted.stored_bytes = graph.stored_bytes;
    Ok(adapted)
}

fn infos(ports: &[Port]) -> Vec<TensorInfo> {
    ports.iter().map(|port| port.info.clone()).collect_small()
}

/// Copies the nodes of `graph` into `b`, with `arguments` as its inputs, and returns its outputs. Shape inference runs
/// again, so a size that an option fixes is propagated and checked throughout.
fn copy(b: &Builder, graph: &Graph, arguments: &[ValueId]) -> Result<Vec<ValueId>> {
    let mut ids: Vec<_> = graph.facts().iter().map(|fact| Some(b.constant(fact.constant()?.clone()))).collect_small();
    for (port, &argument) in graph.inputs().iter().zip(arguments) {
        ids[port.value.0] = Some(argument);
    }
    for node in graph.nodes() {
        b.name_nodes(&node.name);
        let inputs: Vec<_> = node.inputs.iter().map(|input| ids[(*input)?.0]).collect_small();
        for (old, new) in node.outputs.iter().zip(b.add_node(node.op.clone(), &inputs)?) {
            ids[old.0] = Some(new);
        }
        if node.precision == Precision::F16 {
            b.declare_f16();
        }
    }
    let output = |port: &Port| ids[port.value.0].ok_or_else(|| error!(Internal, "{} is not computed", port.info));
    graph.outputs().iter().map(output).collect_small()
}

/// The imported graph passed shape inference, so a failure now is caused by the option and not by the model.
fn option_error(error: Error, place: &str) -> Error {
    let kind = if error.kind() == ErrorKind::InvalidModel { ErrorKind::InvalidInput } else { error.kind() };
    Error::new(kind, error.to_string()).context(place)
}
