//! The ncnn importer: a text `.param` that lists the layers, and a `.bin` that holds their weights in the same order.
//!
//! `param_file` parses the list, and `input_inference` infers what the `Input` layers do not state. Each `layer` then
//! goes to its lowering in `layers`, which reads from `weights`. A blob is ncnn's word for a tensor, and a layer's
//! inputs and outputs are its bottoms and tops. Every blob gains a leading batch axis, which is 1 for constants.

mod expression;
mod input_inference;
mod int8;
mod layer;
mod layers;
mod param_file;
mod params;
mod tokens;
mod weights;

use std::cell::RefCell;
use std::collections::BTreeSet;

use layer::NcnnLayer;
use layers::Lowering;
#[cfg(feature = "testing")]
pub use layers::layer_table;
use param_file::ParamFile;
pub(super) use param_file::is_param;
use prost::bytes::Bytes;
use weights::BinReader;

use super::builder::Builder;
use super::file::{self, ModelFile};
use super::outputs::check_outputs;
use super::table::comma_separated;
use crate::collections::CollectSmall;
use crate::error::{Error, Result, bail, ensure};
use crate::graph::{Evaluator, Graph, ValueId};

pub(super) fn read(param: Bytes, file: Option<ModelFile>, outputs: &[String], evaluate: Evaluator) -> Result<Graph> {
    import(&param, BinReader::beside(file)?, outputs, evaluate)
}

pub(super) fn read_bytes(param: &[u8], bin: Bytes, outputs: &[String], evaluate: Evaluator) -> Result<Graph> {
    file::refuse_non_model(param)?;
    import(param, BinReader::in_memory(bin), outputs, evaluate)
}

fn import(param: &[u8], weights: BinReader, outputs: &[String], evaluate: Evaluator) -> Result<Graph> {
    let text = param_file::decode(param)?;
    let net = ParamFile::parse(&text)?;
    check_outputs(outputs, &net.blobs.iter().rev().copied().collect_small::<Vec<_>>())?;
    let outputs = match outputs {
        [] => net.unconsumed(),
        names => names.iter().map(|name| net.blob_by_name[name.as_str()]).collect_small(),
    };
    let needed = net.needed_for(&outputs);
    check_layers(&net, &needed)?;

    let builder = Builder::new(evaluate);
    let stored_bytes = weights.stored_bytes();
    let values = lower(&net, &needed, &builder, weights).map_err(Error::blame_model)?;
    let first_input = net.lines.iter().zip(&needed).find(|(line, needed)| line.kind == "Input" && **needed);
    for blob in outputs {
        let Some(mut value) = values[blob] else { bail!(Internal, "blob \"{}\" was not computed", net.blobs[blob]) };
        if let Some(input) = first_input.and_then(|(line, _)| values[line.tops[0]]) {
            builder.name_nodes(net.blobs[blob]);
            value = builder.batched_like(value, input)?;
        }
        builder.add_output(net.blobs[blob], value);
    }
    let mut graph = builder.finish();
    graph.stored_bytes = Some(stored_bytes);
    Ok(graph)
}

/// Fails with a list of all the unsupported layers among those that are `needed`.
fn check_layers(net: &ParamFile, needed: &[bool]) -> Result<()> {
    let mut unknown = BTreeSet::new();
    for (line, &is_needed) in net.lines.iter().zip(needed) {
        if is_needed && layers::find(line.kind).is_none() {
            let is_int8 = matches!(line.kind, "Quantize" | "Dequantize" | "Requantize");
            unknown.insert(if is_int8 { format!("{} (int8)", line.kind) } else { line.kind.to_owned() });
        }
    }
    let list = comma_separated(&unknown);
    ensure!(unknown.is_empty(), Unsupported, "unsupported layers: {list}; name outputs before them to leave them out");
    Ok(())
}

/// Returns the value of each blob. Layers that no output needs are lowered too, because that skips over their weights.
fn lower(net: &ParamFile, needed: &[bool], builder: &Builder, weights: BinReader) -> Result<Vec<Option<ValueId>>> {
    let specs = input_inference::infer_inputs(net);
    let weights = RefCell::new(weights);
    let last_needed = needed.iter().rposition(|&needed| needed).unwrap_or(0);
    let mut values = vec![None; net.blobs.len()];
    let mut first_skipped = None;
    for (index, line) in net.lines.iter().enumerate() {
        let bottoms = line.bottoms.iter().map(|&blob| values[blob]).collect_small::<Option<Vec<_>>>();
        let (Some(lowering), Some(bottoms)) = (layers::find(line.kind), bottoms) else {
            if index > last_needed && first_skipped.is_none() {
                return Ok(values);
            }
            // The layer is assumed to have no weights. If it has some, bytes are left over in the `.bin`.
            first_skipped = first_skipped.or(Some(line));
            continue;
        };
        builder.name_nodes(line.name);
        let first_top = line.tops[0];
        let layer = NcnnLayer::new(builder, line, bottoms, &weights, net.blobs[first_top], &specs[first_top]);
        let tops = lower_layer(&layer, lowering).map_err(|error| weights.borrow().explain(line.add_context(error)))?;
        for (&blob, value) in line.tops.iter().zip(tops) {
            values[blob] = Some(value);
        }
    }
    let weights = weights.into_inner();
    weights.check_all_read().map_err(|error| match first_skipped {
        Some(line) => line.add_context(error.context("weights may belong to this layer, which cannot be read")),
        None => weights.explain(error),
    })?;
    Ok(values)
}

/// Returns the value of each top.
fn lower_layer(layer: &NcnnLayer, lowering: Lowering) -> Result<Vec<ValueId>> {
    let tops = match lowering {
        Lowering::Map(lower) => vec![lower(layer, layer.input(0)?)?],
        Lowering::One(lower) => vec![lower(layer)?],
        Lowering::Many(lower) => lower(layer)?,
    };
    layer.check_all_read()?;
    ensure!(tops.len() == layer.top_count, InvalidModel, "it gives {} output(s), not {}", tops.len(), layer.top_count);
    Ok(tops)
}
