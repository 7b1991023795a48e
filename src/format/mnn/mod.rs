//! The MNN importer. A model is one FlatBuffer of operators and weights, and optionally a `.weight` file beside it.
//!
//! `net` parses the structure with `flatbuffer`, and `unsupported` lists what cannot be imported. `lower` then hands
//! each `node` to its lowering in `ops`. `view_patterns` and `activation_patterns` undo rewrites that MNN's converter
//! makes for MNN's own kernels. `dynamic_batch` decides whether the inputs take any batch size.

mod activation_patterns;
mod byte_source;
mod dynamic_batch;
mod flatbuffer;
mod int8;
mod layout;
mod lower;
mod net;
mod node;
mod op_types;
mod ops;
mod quantized_weights;
mod scope;
mod unsupported;
mod view_patterns;
mod weights;

use std::collections::HashSet;

use byte_source::ByteSource;
use flatbuffer::FlatBuffer;
use int8::TensorQuantizations;
use net::MnnNet;
#[cfg(feature = "testing")]
pub use ops::operator_table;
use prost::bytes::Bytes;
use scope::MnnScope;
use weights::MnnWeights;

use super::builder::Builder;
use super::file::{self, ModelFile, is_flatbuffer};
use super::limits::WorkCounter;
use super::outputs::check_outputs;
use crate::collections::CollectSmall;
use crate::error::{Error, Result, ensure};
use crate::graph::{Evaluator, Graph};

/// A larger file is dropped and then read from disk in pieces, so that it is never in memory beside its decoded
/// weights.
const MAX_BYTES_IN_MEMORY: usize = 128 << 20;

pub(super) fn read(bytes: Bytes, file: Option<ModelFile>, outputs: &[String], evaluate: Evaluator) -> Result<Graph> {
    ensure!(is_flatbuffer(&bytes), InvalidModel, "the file is not an MNN model");
    ensure!(bytes.get(4..8) != Some(b"TFL3"), InvalidModel, "the file is a TensorFlow Lite model; convert it to MNN");
    let source = match file {
        Some(ModelFile { path, .. }) if bytes.len() > MAX_BYTES_IN_MEMORY => {
            drop(bytes);
            ByteSource::in_file(file::open(path)?, path)
        }
        _ => ByteSource::in_memory(bytes),
    };
    let buffer = FlatBuffer::new(source);
    let mut net = MnnNet::parse(&buffer)?;
    if !outputs.is_empty() {
        let names = net.main.results().into_iter().map(|tensor| net.main.tensors[tensor].as_str());
        check_outputs(outputs, &names.collect_small::<Vec<_>>())?;
        net.main.outputs = net.main.find(outputs)?;
    }
    ensure!(!net.main.outputs.is_empty(), InvalidModel, "the model has no outputs");
    unsupported::check(&net)?;

    let weights = MnnWeights::new(&buffer.source, file);
    let quantizations = TensorQuantizations::read(&buffer.root()?)?;
    // The model is imported with a dynamic batch axis first, and again as declared if that does not work.
    match import(&net, &weights, &quantizations, true, evaluate) {
        Ok(graph) if dynamic_batch::keeps_dynamic_batch(&graph) => Ok(graph),
        _ => import(&net, &weights, &quantizations, false, evaluate).map_err(Error::blame_model),
    }
}

fn import(
    net: &MnnNet,
    weights: &MnnWeights,
    quantizations: &TensorQuantizations,
    dynamic_batch: bool,
    evaluate: Evaluator,
) -> Result<Graph> {
    let builder = Builder::new(evaluate);
    let scope = MnnScope {
        builder: &builder,
        net,
        weights,
        quantizations,
        dynamic_batch,
        depth: 0,
        work: &WorkCounter::default(),
    };
    for (&tensor, value) in net.main.outputs.iter().zip(lower::lower_graph(scope, &net.main, &[])?) {
        builder.add_output(&net.main.tensors[tensor], value.id);
    }
    let mut graph = builder.finish();
    for (side, ports) in [("inputs", graph.inputs()), ("outputs", graph.outputs())] {
        let names: HashSet<_> = ports.iter().map(|port| port.info.name()).collect_small();
        ensure!(names.len() == ports.len(), InvalidModel, "two {side} have the same name");
    }
    graph.stored_bytes = Some(usize::try_from(weights.stored_bytes()).unwrap_or(usize::MAX));
    Ok(graph)
}
