//! The MNN importer: one FlatBuffer that lists the operators with their weights, and perhaps a `.weight` file beside it.
//!
//! `net` reads the structure through `flat` and `store`, and `support` refuses what is missing. A `scope` then hands
//! each `node` to its lowering in `ops`. Every value keeps its `layout`, `wrapping` and `spelling` undo what the converter
//! does for MNN's own kernels, and `batch` decides whether the inputs take more than one row.

mod batch;
mod flat;
mod kinds;
mod layout;
mod net;
mod node;
mod ops;
mod scope;
mod spelling;
mod store;
mod support;
mod weights;
mod wrapping;

use std::cell::Cell;
use std::collections::HashSet;

use flat::Buffer;
use net::Net;
#[cfg(feature = "testing")]
pub use ops::operator_table;
use prost::bytes::Bytes;
use scope::Scope;
use store::Store;
use weights::Weights;

use super::builder::Builder;
use super::{check_outputs, is_flatbuffer};
use crate::error::{Error, Result, ensure};
use crate::format::file::ModelFile;
use crate::graph::{Evaluator, Graph};

/// A larger file is let go and read again piece by piece, so that it is never in memory beside its decoded weights.
const MOST_BYTES_HELD: usize = 128 << 20;

pub(super) fn read(bytes: Bytes, file: Option<ModelFile>, outputs: &[String], evaluate: Evaluator) -> Result<Graph> {
    ensure!(is_flatbuffer(&bytes), InvalidModel, "the file is not an MNN model");
    ensure!(bytes.get(4..8) != Some(b"TFL3"), InvalidModel, "the file is a TensorFlow Lite model; convert it to MNN");
    let store = match file {
        Some(ModelFile { path, .. }) if bytes.len() > MOST_BYTES_HELD => {
            drop(bytes);
            Store::in_file(super::file::open(path)?, path)
        }
        _ => Store::in_memory(bytes),
    };
    let buffer = Buffer::new(store);
    let mut net = Net::parse(&buffer)?;
    if !outputs.is_empty() {
        check_outputs(outputs, net.main.results().into_iter().map(|tensor| net.main.tensors[tensor].as_str()))?;
        net.main.outputs = net.main.find(outputs)?;
    }
    ensure!(!net.main.outputs.is_empty(), InvalidModel, "the model has no outputs");
    support::check(&net)?;

    let weights = Weights::new(&buffer.store, file);
    match lower(&net, &weights, true, evaluate) {
        Ok(graph) if batch::is_followed(&graph) => Ok(graph),
        _ => lower(&net, &weights, false, evaluate).map_err(Error::blame_model),
    }
}

fn lower(net: &Net, weights: &Weights, frees_batch: bool, evaluate: Evaluator) -> Result<Graph> {
    let builder = Builder::new(evaluate);
    let scope = Scope { builder: &builder, net, weights, frees_batch, depth: 0, lowered: &Cell::new(0) };
    for (&tensor, value) in net.main.outputs.iter().zip(scope.lower(&net.main, &[])?) {
        builder.add_output(&net.main.tensors[tensor], value.id);
    }
    let mut graph = builder.finish();
    for (side, ports) in [("inputs", graph.inputs()), ("outputs", graph.outputs())] {
        let names: HashSet<_> = ports.iter().map(|port| port.info.name()).collect();
        ensure!(names.len() == ports.len(), InvalidModel, "two {side} have the same name");
    }
    graph.stored_bytes = Some(usize::try_from(weights.stored_bytes()).unwrap_or(usize::MAX));
    Ok(graph)
}
