//! The Paddle importer: a program, and a `.pdiparams` that holds its weights in the order of their names.
//!
//! `pdmodel` parses the protobuf of Paddle 1 and 2, and `json` parses the text of Paddle 3 (PIR). Both produce a
//! `program` in SSA form. `lower` then walks its blocks, and hands every `node` to its lowering in `ops`.

mod ignored_attributes;
mod json;
mod layout;
mod lower;
mod node;
mod ops;
mod pdmodel;
mod program;
pub mod proto;
mod scope;
mod signature;
mod types;
mod weights;

use std::collections::{BTreeSet, HashMap, HashSet};

#[cfg(feature = "testing")]
pub use ops::{operator_names, operator_table};
use program::{NamedVar, Operation, PaddleProgram, Var};
use prost::bytes::Bytes;
use scope::PaddleScope;
use weights::ParamsReader;

use super::builder::Builder;
use super::file::{self, ModelFile};
use super::limits::{self, WorkCounter};
use super::outputs::check_outputs;
use super::table::refuse_unsupported;
use crate::collections::CollectSmall;
use crate::error::{Error, Result, bail, ensure, error};
use crate::graph::{Evaluator, Graph, ValueId};
use crate::signature::{Axis, TensorInfo};

pub(super) fn matches_header(bytes: &[u8]) -> bool {
    json::matches_header(bytes) || pdmodel::matches_header(bytes)
}

pub(super) fn read(bytes: Bytes, file: Option<ModelFile>, outputs: &[String], evaluate: Evaluator) -> Result<Graph> {
    import(parse(bytes)?, &|| ParamsReader::beside(file), outputs, evaluate)
}

pub(super) fn read_bytes(bytes: Bytes, params: &[u8], outputs: &[String], evaluate: Evaluator) -> Result<Graph> {
    limits::check_file_size(bytes.len() as u64)?;
    file::refuse_non_model(&bytes)?;
    import(parse(bytes)?, &|| Ok(ParamsReader::in_memory(params)), outputs, evaluate)
}

fn parse(bytes: Bytes) -> Result<PaddleProgram> {
    if json::matches_header(&bytes) { json::parse(&bytes) } else { pdmodel::parse(&bytes) }
}

fn import<'a>(
    mut program: PaddleProgram,
    open_weights: &dyn Fn() -> Result<ParamsReader<'a>>,
    outputs: &[String],
    evaluate: Evaluator,
) -> Result<Graph> {
    if !outputs.is_empty() {
        program.outputs = named_values(&program, outputs)?;
    }
    ensure!(!program.outputs.is_empty(), InvalidModel, "the program fetches nothing: it is no inference model");
    let mut needed: HashSet<_> = program.outputs.iter().map(|port| port.var).collect_small();
    program::prune(&mut program.operations, &mut needed);
    check_operators(&program.operations)?;
    program.inputs.retain(|port| outputs.is_empty() || needed.contains(&port.var));

    let weights = match open_weights() {
        Err(_) if program.weights.is_empty() => ParamsReader::in_memory(&[]),
        opened => opened?,
    };
    let stored_bytes = weights.stored_bytes();
    let mut graph = build_graph(&program, weights, &needed, evaluate).map_err(Error::blame_model)?;
    graph.stored_bytes = Some(stored_bytes);
    Ok(graph)
}

/// Finds the values called `names`. The file's own outputs take precedence, and a name that is assigned twice means its
/// last value.
fn named_values(program: &PaddleProgram, names: &[String]) -> Result<Vec<NamedVar>> {
    let mut values = Vec::new();
    for port in program.outputs.iter().chain(&program.inputs) {
        values.push((port.name.as_str(), port.var));
    }
    let results = program.operations.iter().rev().flat_map(|operation| operation.outputs.iter().flatten());
    for &var in results.chain(&program.weights) {
        values.push((program.name(var), var));
    }
    values.retain(|(name, _)| !name.is_empty());
    check_outputs(names, &values.iter().map(|&(name, _)| name).collect_small::<Vec<_>>())?;
    let mut by_name = HashMap::new();
    for (name, var) in values {
        by_name.entry(name).or_insert(var);
    }
    Ok(names.iter().map(|name| NamedVar { name: name.clone(), var: by_name[name.as_str()] }).collect_small())
}

/// Fails with a list of all the unsupported and quantised operators.
fn check_operators(operations: &[Operation]) -> Result<()> {
    let mut unknown = BTreeSet::new();
    let mut pending = vec![operations];
    while let Some(operations) = pending.pop() {
        for operation in operations {
            pending.extend(operation.blocks.iter().map(|block| block.operations.as_slice()));
            if operation.is_quantised() {
                unknown.insert(format!("{} (quantised)", operation.kind));
            } else if operation.operator.is_none() {
                unknown.insert(operation.kind.clone());
            }
        }
    }
    refuse_unsupported(&unknown)
}

fn build_graph(
    program: &PaddleProgram,
    mut weights: ParamsReader,
    needed: &HashSet<Var>,
    evaluate: Evaluator,
) -> Result<Graph> {
    let builder = Builder::new(evaluate);
    let work = WorkCounter::default();
    let scope = PaddleScope::new(program, &builder, &work);
    let mut named = HashSet::new();
    for NamedVar { name, var } in &program.inputs {
        ensure!(named.insert(name.as_str()), InvalidModel, "two inputs are called \"{name}\"");
        let input = add_input(&builder, program, name, *var);
        scope.bind(*var, vec![input.map_err(|error| error.context(format_args!("input \"{name}\"")))?])?;
    }
    for &var in &program.weights {
        let tensor = weights.next(program.name(var), program.declared(var))?;
        if needed.contains(&var) {
            scope.bind(var, vec![builder.constant(tensor)])?;
        }
    }
    weights.check_all_read()?;
    lower::lower_operations(&scope, &program.operations)?;

    named.clear();
    for NamedVar { name, var } in program.outputs.iter().filter(|port| named.insert(&port.name)) {
        let added = add_output(&scope, name, *var);
        added.map_err(|error| error.context(format_args!("output \"{name}\"")))?;
    }
    Ok(builder.finish())
}

fn add_input(builder: &Builder, program: &PaddleProgram, name: &str, var: Var) -> Result<ValueId> {
    let declared = program.declared(var).ok_or_else(|| error!(InvalidModel, "it is not declared as a tensor"))?;
    let axis = |&size: &i64| usize::try_from(size).map_or(Axis::Dynamic(None), Axis::Fixed);
    let axes: Vec<_> = declared.sizes.iter().map(axis).collect_small();
    let info = TensorInfo::new(name, declared.element.io_dtype()?, Some(axes));
    builder.name_nodes(name);
    builder.cast(builder.add_input(info)?, declared.element.compute_dtype()?)
}

/// The declared type decides only between f16 and f32. Other types and all shapes come from shape inference.
fn add_output(scope: &PaddleScope, name: &str, var: Var) -> Result<()> {
    let [mut value] = scope.values(var)[..] else { bail!(Unsupported, "it is not one tensor that is computed here") };
    scope.builder.name_nodes(name);
    if let Some(declared) = scope.program.declared(var)
        && declared.element.compute_dtype() == Ok(scope.builder.dtype(value))
    {
        value = scope.builder.cast(value, declared.element.io_dtype()?)?;
    }
    scope.builder.add_output(name, value);
    Ok(())
}
