//! The ONNX importer.
//!
//! `prescan` checks the file against the limits, and `proto` decodes it. `lower` then walks each graph in topological
//! order and hands every `node` to its lowering in `ops`. This file adds the model's inputs and outputs.

mod context;
mod lower;
mod node;
mod ops;
mod prescan;
pub mod proto;
mod scope;
mod select_outputs;
mod topological_sort;
mod types;
mod weights;

use std::collections::HashSet;

use context::ModelContext;
#[cfg(feature = "testing")]
pub use context::NEWEST_OPSET;
#[cfg(feature = "testing")]
pub use ops::operator_table;
use prost::Message;
use prost::bytes::Bytes;
use proto::{Dimension, ModelProto, TensorType, ValueInfoProto};
use scope::OnnxScope;
use types::{Binding, OnnxType};
use weights::WeightDecoder;

use super::builder::Builder;
use crate::collections::CollectSmall;
use crate::error::{Error, Result, bail, ensure, error};
use crate::format::file::ModelFile;
use crate::graph::{Evaluator, Graph};
use crate::signature::{Axis, TensorInfo};

pub(super) fn read(bytes: Bytes, file: Option<ModelFile>, outputs: &[String], evaluate: Evaluator) -> Result<Graph> {
    prescan::check(&bytes)?;
    let weights = WeightDecoder::new(file, bytes.len());
    let mut proto =
        ModelProto::decode(bytes).map_err(|cause| error!(InvalidModel, "not a valid ONNX model: {cause}"))?;
    if let (Some(main), [_, ..]) = (&mut proto.graph, outputs) {
        select_outputs::select_outputs(main, outputs)?;
    }
    import(proto, &weights, evaluate).map_err(Error::blame_model)
}

fn import(mut proto: ModelProto, weights: &WeightDecoder, evaluate: Evaluator) -> Result<Graph> {
    // The initializers are moved out, so that each is freed as soon as it has been decoded.
    let initializers = proto.graph.as_mut().map(|main| std::mem::take(&mut main.initializer)).unwrap_or_default();
    let weight_names: Vec<_> = initializers.iter().map(|tensor| tensor.name.clone()).collect_small();
    let Some(main) = &proto.graph else {
        bail!(InvalidModel, "the file holds no graph: it is truncated, or not an ONNX model");
    };
    ensure!(!proto.opset_import.is_empty(), InvalidModel, "the file names no opset: it is truncated");
    ensure!(!main.output.is_empty(), InvalidModel, "the model has no outputs");
    let model = ModelContext::new(&proto, weights)?;
    lower::check_operators(&model, &main.node)?;

    let builder = Builder::new(evaluate);
    let mut scope = OnnxScope::new(&model, &builder);
    // Older exporters list every weight as an input too.
    let stored: HashSet<_> = weight_names.iter().map(String::as_str).collect_small();
    for info in main.input.iter().filter(|info| !stored.contains(info.name.as_str())) {
        let input =
            add_input(&builder, info).map_err(|error| error.context(format_args!("input \"{}\"", info.name)))?;
        scope.bind(&info.name, Some(input))?;
    }
    for (name, tensor) in weight_names.iter().zip(initializers) {
        let (tensor, declared) = weights.decode(&tensor)?;
        scope.bind(name, Some(Binding::new(builder.constant(tensor), declared)))?;
    }
    let mut named = HashSet::new();
    for (info, output) in main.output.iter().zip(lower::lower_graph(&mut scope, main)?) {
        if named.insert(info.name.as_str()) {
            let added = add_output(&builder, info, &output);
            added.map_err(|error| error.context(format_args!("output \"{}\"", info.name)))?;
        }
    }
    let mut graph = builder.finish();
    graph.stored_bytes = Some(weights.stored_bytes());
    Ok(graph)
}

fn add_input(builder: &Builder, info: &ValueInfoProto) -> Result<Binding> {
    let Some(TensorType { elem_type, shape }) = tensor_type(info)? else { bail!(InvalidModel, "it has no type") };
    let declared = OnnxType::from_code((*elem_type).into())?;
    let axes = shape.as_ref().map(|shape| shape.dim.iter().map(axis).collect_small());
    let value = builder.add_input(TensorInfo::new(&info.name, declared.io_dtype()?, axes))?;
    builder.name_nodes(&info.name);
    Ok(Binding::new(builder.cast(value, declared.compute_dtype())?, declared))
}

/// Checks only the declared type. Declared output shapes are often stale, so shape inference replaces them.
fn add_output(builder: &Builder, info: &ValueInfoProto, output: &Binding) -> Result<()> {
    let code = tensor_type(info)?.map(|tensor| tensor.elem_type).filter(|&code| code != 0);
    let value = output.tensor()?;
    let declared = code.map_or(Ok(value.declared), |code| OnnxType::from_code(code.into()))?;
    let dtype = declared.io_dtype()?;
    let computed = builder.dtype(value.id);
    ensure!(declared.compute_dtype() == computed, InvalidModel, "it is declared as {dtype} but computed as {computed}");
    builder.name_nodes(&info.name);
    builder.add_output(&info.name, builder.cast(value.id, dtype)?);
    Ok(())
}

fn tensor_type(info: &ValueInfoProto) -> Result<Option<&TensorType>> {
    let not_a_tensor = || error!(Unsupported, "sequences, maps and optionals are not supported, only tensors");
    info.r#type.as_ref().map(|declared| declared.tensor_type.as_ref().ok_or_else(not_a_tensor)).transpose()
}

/// Exporters write a dynamic size as a name, as nothing, as -1 or as 0.
fn axis(dimension: &Dimension) -> Axis {
    match usize::try_from(dimension.dim_value) {
        Ok(size @ 1..) => Axis::Fixed(size),
        _ => Axis::Dynamic(Some(dimension.dim_param.clone()).filter(|name| !matches!(name.as_str(), "" | "?"))),
    }
}
