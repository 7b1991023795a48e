//! Branches, loops and lists of tensors. The operator set has no loop, so one is written out, which needs its length.

use std::collections::HashSet;

use super::Lowering::{Many, One};
use super::{Table, each};
use crate::error::{Result, bail, ensure, error};
use crate::format::builder::Builder;
use crate::format::paddle::node::Node;
use crate::format::paddle::program::{Block, Var};
use crate::format::paddle::signature::Results;
use crate::graph::ValueId;
use crate::tensor::DType;

pub const OPERATORS: Table = &[
    ("builtin.combine/", "", Many(combine)),
    ("builtin.slice/", "X", One(|n| item(n.tensors(0)?, n.int_or("index", 0)?))),
    ("builtin.split/", "X", Many(|n| each(n.tensors(0)?))),
    ("if/conditional_block", "Cond", Many(branch)),
    ("/select_input", "X Mask", One(select_input)),
    ("while", "Condition", Many(unroll)),
];

fn combine(n: &Node) -> Result<Results> {
    Ok(vec![(0..n.input_count()).map(|index| n.tensors(index)).collect::<Result<Results>>()?.concat()])
}

fn item(list: Vec<ValueId>, index: i64) -> Result<ValueId> {
    let found = usize::try_from(index).ok().and_then(|index| list.get(index).copied());
    found.ok_or_else(|| error!(InvalidModel, "a list of {} has no item {index}", list.len()))
}

fn branch(n: &Node) -> Result<Results> {
    let [then, otherwise] = n.blocks() else { bail!(InvalidModel, "it must have two blocks") };
    let condition = n.number(0, DType::Bool)?;
    if let Some(holds) = n.known_int(condition) {
        return n.scope.lower_block(if holds != 0 { then } else { otherwise }, Vec::new());
    }
    let mut read = [then.reads(), otherwise.reads()].concat();
    let mut seen = HashSet::new();
    n.scope.count(read.len())?;
    read.retain(|&var| seen.insert(var));
    let captured: Vec<_> = read.into_iter().map(|var| (var, n.scope.values(var))).collect();
    let builders = [n.sibling(), n.sibling()];
    let results = [lower_apart(n, &builders[0], then, &captured)?, lower_apart(n, &builders[1], otherwise, &captured)?];
    choose(n, condition, &Vec::from_iter(captured.into_iter().flat_map(|(_, values)| values)), builders, results)
}

fn bring_in(n: &Node, builder: &Builder, values: &[ValueId]) -> Result<Vec<ValueId>> {
    values.iter().map(|&value| builder.capture(n, "", value)).collect()
}

fn lower_apart(n: &Node, builder: &Builder, block: &Block, captured: &[(Var, Vec<ValueId>)]) -> Result<Results> {
    let scope = n.scope.apart(builder);
    captured.iter().try_for_each(|(var, values)| scope.bind(*var, bring_in(n, builder, values)?))?;
    scope.lower_block(block, Vec::new())
}

/// Makes one node of two branches that have brought in `captured`.
fn choose(
    n: &Node,
    condition: ValueId,
    captured: &[ValueId],
    builders: [Builder; 2],
    mut results: [Results; 2],
) -> Result<Results> {
    ensure!(results[0].len() == results[1].len(), InvalidModel, "its branches differ in their number of results");
    for (index, (own, other)) in (0..results[0].len()).flat_map(|index| [(index, (0, 1)), (index, (1, 0))]) {
        // A variable that only the other branch assigns is not read after this one, so anything of its kind will do.
        if let ([], &[model]) = (&results[own][index][..], &results[other][index][..]) {
            let sizes = builders[other].dims(model).unwrap_or_default().into_iter().map(|dim| dim.value().unwrap_or(1));
            let zero = builders[own].cast(builders[own].value(0), builders[other].dtype(model))?;
            results[own][index].push(builders[own].expand(zero, Vec::from_iter(sizes))?);
        }
    }
    let lengths = results.each_ref().map(|results| Vec::from_iter(results.iter().map(Vec::len)));
    ensure!(lengths[0] == lengths[1], Unsupported, "its branches give lists of different lengths");
    for (builder, results) in builders.iter().zip(&results) {
        results.iter().flatten().for_each(|&value| builder.add_output("", value));
    }
    let mut outputs = n.branch(condition, builders.map(Builder::finish), captured.iter().copied())?.into_iter();
    Ok(lengths[0].iter().map(|&length| outputs.by_ref().take(length).collect()).collect())
}

/// Joins the results of two conditional blocks: the second if the mask is 1. A block that never runs has none.
fn select_input(n: &Node) -> Result<ValueId> {
    let choices = n.computed(0);
    let mask = n.number(1, DType::Bool)?;
    match (&choices[..], n.known_int(mask)) {
        (&[only], Some(_)) => Ok(only),
        (&[_, _], Some(index)) => item(choices, index),
        (&[_, _], None) => {
            let builders = [n.sibling(), n.sibling()];
            let then = bring_in(n, &builders[0], &choices)?[1];
            let otherwise = bring_in(n, &builders[1], &choices)?[0];
            Ok(choose(n, mask, &choices, builders, [vec![vec![then]], vec![vec![otherwise]]])?[0][0])
        }
        _ => bail!(Unsupported, "it must choose between two tensors"),
    }
}

/// The body gives the next condition, and then the next values of what the loop carries.
fn unroll(n: &Node) -> Result<Results> {
    let [body] = n.blocks() else { bail!(InvalidModel, "it must have one block") };
    let mut condition = n.tensors(0)?;
    let mut state = Vec::from_iter((1..n.input_count()).map(|index| n.computed(index)));
    loop {
        let [value] = condition[..] else { bail!(InvalidModel, "its condition is not one tensor") };
        match n.known_int(value) {
            Some(0) => return Ok(state),
            Some(_) => state = n.scope.lower_block(body, state)?,
            None => bail!(Unsupported, "the number of a loop's steps must be known when the model loads"),
        }
        ensure!(!state.is_empty(), InvalidModel, "its block gives no condition");
        condition = state.remove(0);
    }
}
