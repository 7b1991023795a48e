//! The ONNX importer.
//!
//! `scan` checks a file's framing and `proto` decodes it. A `scope` then walks each graph in `order`, and hands every
//! `node` to its lowering in `ops`. This file deals with the two ends: the model's inputs and outputs.

mod cut;
mod model;
mod node;
mod ops;
mod order;
pub mod proto;
mod scan;
mod scope;
mod types;
mod weights;

use std::collections::HashSet;

use model::Model;
#[cfg(feature = "testing")]
pub use ops::{NEWEST_OPSET, operator_table};
use prost::Message;
use prost::bytes::Bytes;
use proto::{Dimension, ModelProto, TensorType, ValueInfoProto};
use scope::Scope;
use types::{Binding, Type};
use weights::Weights;

use super::builder::Builder;
use crate::error::{Error, Result, bail, ensure, error};
use crate::format::file::ModelFile;
use crate::graph::{Evaluator, Graph};
use crate::signature::{Axis, TensorInfo};

pub(super) fn read(bytes: Bytes, file: Option<ModelFile>, outputs: &[String], evaluate: Evaluator) -> Result<Graph> {
    scan::check(&bytes)?;
    let weights = Weights::new(file, bytes.len());
    let mut proto =
        ModelProto::decode(bytes).map_err(|cause| error!(InvalidModel, "not a valid ONNX model: {cause}"))?;
    if let (Some(main), [_, ..]) = (&mut proto.graph, outputs) {
        cut::keep(main, outputs)?;
    }
    lower(proto, &weights, evaluate).map_err(Error::blame_model)
}

fn lower(mut proto: ModelProto, weights: &Weights, evaluate: Evaluator) -> Result<Graph> {
    // Taken out, so that each is freed as soon as it has been converted.
    let initializers = proto.graph.as_mut().map(|main| std::mem::take(&mut main.initializer)).unwrap_or_default();
    let weight_names: Vec<_> = initializers.iter().map(|tensor| tensor.name.clone()).collect();
    let Some(main) = &proto.graph else {
        bail!(InvalidModel, "the file holds no graph: it is truncated, or not an ONNX model");
    };
    ensure!(!proto.opset_import.is_empty(), InvalidModel, "the file names no opset: it is truncated");
    ensure!(!main.output.is_empty(), InvalidModel, "the model has no outputs");
    let model = Model::new(&proto, weights)?;
    model.check_operators(&main.node)?;

    let builder = Builder::new(evaluate);
    let mut scope = Scope::new(&model, &builder);
    // Older exporters list every weight as an input too.
    let stored: HashSet<_> = weight_names.iter().collect();
    for info in main.input.iter().filter(|info| !stored.contains(&info.name)) {
        let input =
            add_input(&builder, info).map_err(|error| error.context(format_args!("input \"{}\"", info.name)))?;
        scope.bind(&info.name, Some(input))?;
    }
    for (name, tensor) in weight_names.iter().zip(initializers) {
        let (tensor, declared) = weights.decode(&tensor)?;
        scope.bind(name, Some(Binding::new(builder.constant(tensor), declared)))?;
    }
    let mut named = HashSet::new();
    for (info, output) in main.output.iter().zip(scope.lower_graph(main)?) {
        if named.insert(&info.name) {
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
    let declared = Type::from_code((*elem_type).into())?;
    let axes = shape.as_ref().map(|shape| shape.dim.iter().map(axis).collect());
    let value = builder.add_input(TensorInfo::new(&info.name, declared.exactly()?, axes))?;
    builder.name_nodes(&info.name);
    Ok(Binding::new(builder.cast(value, declared.inside())?, declared))
}

/// Only the declared type counts. Declared shapes are often stale, so they come from the shape rules.
fn add_output(builder: &Builder, info: &ValueInfoProto, output: &Binding) -> Result<()> {
    let code = tensor_type(info)?.map(|tensor| tensor.elem_type).filter(|&code| code != 0);
    let value = output.tensor()?;
    let declared = code.map_or(Ok(value.declared), |code| Type::from_code(code.into()))?;
    let dtype = declared.exactly()?;
    let computed = builder.dtype(value.id);
    ensure!(declared.inside() == computed, InvalidModel, "it is declared as {dtype} but computed as {computed}");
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
