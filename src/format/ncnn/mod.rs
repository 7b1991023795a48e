//! The ncnn importer: a text `.param` that lists the layers, and a `.bin` that holds their weights in the same order.
//!
//! `text` parses the list, `inputs` works out what the `Input` layers leave unsaid, and each `layer` then goes to its
//! lowering in `layers`, which takes what it needs from `weights`. Every blob gains a leading batch axis, which is 1
//! for a blob that holds constants.

mod expression;
mod inputs;
mod layer;
mod layers;
mod params;
mod text;
mod weights;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::Path;

use layer::Layer;
#[cfg(feature = "testing")]
pub use layers::layer_table;
use prost::bytes::Bytes;
pub(super) use text::is_param;
use text::{Line, Net};
use weights::Weights;

use super::builder::Builder;
use super::{check_outputs, file};
use crate::error::{Error, Result, bail, ensure};
use crate::format::file::ModelFile;
use crate::graph::{Evaluator, Graph, ValueId};
use crate::options::sibling;

pub(super) fn read(param: Bytes, file: Option<ModelFile>, outputs: &[String], evaluate: Evaluator) -> Result<Graph> {
    import(&param, Weights::beside(file)?, outputs, evaluate)
}

pub(super) fn read_bytes(param: &[u8], bin: Bytes, outputs: &[String], evaluate: Evaluator) -> Result<Graph> {
    file::refuse_non_model(param)?;
    import(param, Weights::in_memory(bin), outputs, evaluate)
}

/// Refuses the `.bin` of a model, given in place of its `.param`.
pub(super) fn refuse_weights(path: &Path) -> Result<()> {
    let param = sibling(path, "param");
    let is_weights = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("bin")) && param.exists();
    ensure!(!is_weights, InvalidInput, "these are the weights of an ncnn model; give {}", param.display());
    Ok(())
}

fn import(param: &[u8], weights: Weights, outputs: &[String], evaluate: Evaluator) -> Result<Graph> {
    let text = text::decode(param)?;
    let net = Net::parse(&text)?;
    check_outputs(outputs, net.blobs.iter().rev().copied())?;
    let outputs = match outputs {
        [] => net.unconsumed(),
        names => names.iter().map(|name| net.blob_by_name[name.as_str()]).collect(),
    };
    let needed = net.needed_for(&outputs);
    refuse_unknown(net.lines.iter().zip(&needed).filter_map(|(line, &needed)| needed.then_some(line)))?;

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

fn refuse_unknown<'a>(lines: impl Iterator<Item = &'a Line<'a>>) -> Result<()> {
    let unknown: BTreeSet<_> = lines.map(|line| line.kind).filter(|kind| layers::find(kind).is_none()).collect();
    let describe = |kind: &&str| match *kind {
        "Quantize" | "Dequantize" | "Requantize" => format!("{kind} (int8)"),
        _ => kind.to_string(),
    };
    let list = Vec::from_iter(unknown.iter().map(describe)).join(", ");
    ensure!(unknown.is_empty(), Unsupported, "unsupported layers: {list}; name outputs before them to leave them out");
    Ok(())
}

/// The value of each blob. Layers that no output needs are lowered too, as that is what steps over their weights.
fn lower(net: &Net, needed: &[bool], builder: &Builder, weights: Weights) -> Result<Vec<Option<ValueId>>> {
    let forms = inputs::forms(net);
    let weights = RefCell::new(weights);
    let last_needed = needed.iter().rposition(|&needed| needed).unwrap_or(0);
    let mut values = vec![None; net.blobs.len()];
    let mut passed_over = None;
    for (index, line) in net.lines.iter().enumerate() {
        let bottoms: Option<Vec<_>> = line.bottoms.iter().map(|&blob| values[blob]).collect();
        let (Some(lowering), Some(bottoms)) = (layers::find(line.kind), bottoms) else {
            if index > last_needed && passed_over.is_none() {
                return Ok(values);
            }
            // Taken to have no weights. If it has, the file's length shows it.
            passed_over = passed_over.or(Some(line));
            continue;
        };
        builder.name_nodes(line.name);
        let layer = Layer::new(builder, line, bottoms, &weights, net.blobs[line.tops[0]], &forms[line.tops[0]]);
        let tops = layer.lower(lowering).map_err(|error| weights.borrow().explain(line.blame(error)))?;
        line.tops.iter().zip(tops).for_each(|(&blob, value)| values[blob] = Some(value));
    }
    let weights = weights.into_inner();
    weights.check_all_read().map_err(|error| match passed_over {
        Some(line) => line.blame(error.context("weights may belong to this layer, which cannot be read")),
        None => weights.explain(error),
    })?;
    Ok(values)
}
