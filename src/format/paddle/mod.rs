//! The Paddle importer: a program, and a `.pdiparams` that holds its weights in the order of their names.
//!
//! `pdmodel` reads the protobuf of Paddle 1 and 2, and `json` the text of Paddle 3. Both give one `program`, so they
//! share all that follows: a `scope` walks its blocks, and hands every `node` to its lowering in `ops`.

mod json;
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
use program::{Operation, Port, Program, Var};
use prost::bytes::Bytes;
use scope::{Progress, Scope};
use weights::Weights;

use super::builder::Builder;
use super::{check_outputs, file, limits};
use crate::error::{Error, Result, bail, ensure, error};
use crate::format::file::ModelFile;
use crate::graph::{Evaluator, Graph, ValueId};
use crate::signature::{Axis, TensorInfo};

pub(super) fn claims(bytes: &[u8]) -> bool {
    json::claims(bytes) || pdmodel::claims(bytes)
}

pub(super) fn read(bytes: Bytes, file: Option<ModelFile>, outputs: &[String], evaluate: Evaluator) -> Result<Graph> {
    import(parse(bytes)?, || Weights::beside(file), outputs, evaluate)
}

pub(super) fn read_bytes(bytes: Bytes, params: &[u8], outputs: &[String], evaluate: Evaluator) -> Result<Graph> {
    limits::check_file_size(bytes.len() as u64)?;
    file::refuse_non_model(&bytes)?;
    import(parse(bytes)?, || Ok(Weights::in_memory(params)), outputs, evaluate)
}

fn parse(bytes: Bytes) -> Result<Program> {
    if json::claims(&bytes) { json::parse(&bytes) } else { pdmodel::parse(&bytes) }
}

fn import<'a>(
    mut program: Program,
    open: impl FnOnce() -> Result<Weights<'a>>,
    outputs: &[String],
    evaluate: Evaluator,
) -> Result<Graph> {
    if !outputs.is_empty() {
        program.outputs = named_values(&program, outputs)?;
    }
    ensure!(!program.outputs.is_empty(), InvalidModel, "the program fetches nothing: it is no inference model");
    let mut needed: HashSet<_> = program.outputs.iter().map(|port| port.var).collect();
    program::prune(&mut program.operations, &mut needed);
    refuse_unknown(&program.operations)?;
    program.inputs.retain(|port| outputs.is_empty() || needed.contains(&port.var));

    let weights = open().or_else(|error| program.weights.is_empty().then(|| Weights::in_memory(&[])).ok_or(error))?;
    let stored_bytes = weights.stored_bytes();
    let mut graph = lower(&program, weights, &needed, evaluate).map_err(Error::blame_model)?;
    graph.stored_bytes = Some(stored_bytes);
    Ok(graph)
}

/// The file's own outputs go before its other values, and a name that is assigned twice means its last value.
fn named_values(program: &Program, names: &[String]) -> Result<Vec<Port>> {
    let results = program.operations.iter().rev().flat_map(|operation| operation.outputs.iter().flatten());
    let values = results.chain(&program.weights).map(|&var| (program.name(var), var));
    let ports = program.outputs.iter().chain(&program.inputs).map(|port| (port.name.as_str(), port.var));
    let values = ports.chain(values).filter(|(name, _)| !name.is_empty());
    check_outputs(names, values.clone().map(|(name, _)| name))?;
    let by_name: HashMap<_, _> = Vec::from_iter(values).into_iter().rev().collect();
    Ok(names.iter().map(|name| Port { name: name.clone(), var: by_name[name.as_str()] }).collect())
}

fn refuse_unknown(operations: &[Operation]) -> Result<()> {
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
    ensure!(unknown.is_empty(), Unsupported, "unsupported operators: {}", Vec::from_iter(unknown).join(", "));
    Ok(())
}

fn lower(program: &Program, mut weights: Weights, needed: &HashSet<Var>, evaluate: Evaluator) -> Result<Graph> {
    let builder = Builder::new(evaluate);
    let progress = Progress::default();
    let scope = Scope::new(program, &builder, &progress);
    let mut named = HashSet::new();
    for Port { name, var } in &program.inputs {
        ensure!(named.insert(name), InvalidModel, "two inputs are called \"{name}\"");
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
    scope.lower(&program.operations)?;

    named.clear();
    for Port { name, var } in program.outputs.iter().filter(|port| named.insert(&port.name)) {
        let added = add_output(&scope, name, *var);
        added.map_err(|error| error.context(format_args!("output \"{name}\"")))?;
    }
    Ok(builder.finish())
}

fn add_input(builder: &Builder, program: &Program, name: &str, var: Var) -> Result<ValueId> {
    let declared = program.declared(var).ok_or_else(|| error!(InvalidModel, "it is not declared as a tensor"))?;
    let axis = |&size: &i64| usize::try_from(size).map_or(Axis::Dynamic(None), Axis::Fixed);
    let info = TensorInfo::new(name, declared.element.exactly()?, Some(declared.sizes.iter().map(axis).collect()));
    builder.name_nodes(name);
    builder.cast(builder.add_input(info)?, declared.element.inside()?)
}

/// Only a declared type of floats counts. The rest comes from the shape rules.
fn add_output(scope: &Scope, name: &str, var: Var) -> Result<()> {
    let [mut value] = scope.values(var)[..] else { bail!(Unsupported, "it is not one tensor that is computed here") };
    scope.builder.name_nodes(name);
    if let Some(declared) = scope.program.declared(var)
        && declared.element.inside() == Ok(scope.builder.dtype(value))
    {
        value = scope.builder.cast(value, declared.element.exactly()?)?;
    }
    scope.builder.add_output(name, value);
    Ok(())
}
