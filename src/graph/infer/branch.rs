//! The shape rules of `If` and `Loop`. They recurse into nested subgraphs, whose depth the importers bound.

use std::ops::Range;

use super::infer;
use super::operands::*;
use crate::collections::CollectSmall;
use crate::error::{Result, ensure};
use crate::graph::{Contents, Dim, Fact, Graph, Port};

pub fn conditional(operands: &mut Operands, then: &Graph, otherwise: &Graph) -> Result<Vec<Fact>> {
    let condition = operands.single(0, BOOL)?;
    let captures = (1..operands.count()).map(|index| operands.get(index)).collect_small::<Result<Vec<_>>>()?;
    for branch in [then, otherwise] {
        check_arguments(operands, 1, branch)?;
    }
    let types = |branch: &Graph| branch.outputs().iter().map(|port| port.info.dtype()).collect_small::<Vec<_>>();
    let a = types(then);
    let b = types(otherwise);
    ensure!(a == b, InvalidInput, "one branch gives {a:?} and the other {b:?}");

    if let Some(&[Dim::Fixed(truth)]) = elements(condition).as_deref() {
        return infer_branch(operands, if truth != 0 { then } else { otherwise }, &captures);
    }
    // Either branch may be one that cannot run on these captures, so only what each declares is used.
    let either = then.outputs().iter().zip(otherwise.outputs()).map(|(a, b)| {
        let shapes = then.fact(a.value).shape.as_ref().zip(otherwise.fact(b.value).shape.as_ref());
        let shape = shapes.filter(|(a, b)| a.len() == b.len()).map(|(a, b)| {
            let dims = a.iter().zip(b).map(|(&a, &b)| {
                let common = in_outer_symbols(then, a, &captures)
                    .filter(|&a| Some(a) == in_outer_symbols(otherwise, b, &captures));
                common.unwrap_or_else(|| operands.symbols.fresh())
            });
            dims.collect_small()
        });
        output(a.info.dtype(), shape)
    });
    Ok(either.collect_small())
}

pub fn repetition(operands: &mut Operands, body: &Graph, states: usize) -> Result<Vec<Fact>> {
    check_arguments(operands, 0, body)?;
    let types =
        |ports: &[Port], range| Some(ports.get::<Range<_>>(range)?.iter().map(|port| port.info.dtype()).collect());
    let carried: Option<Vec<_>> = types(body.inputs(), 1..2 + states);
    let is_carried = carried.is_some() && carried == types(body.outputs(), 0..1 + states);
    ensure!(is_carried, InvalidInput, "the body does not give a condition and states of the types that it takes");

    let mut arguments =
        (0..operands.count()).map(|index| operands.get(index).cloned()).collect_small::<Result<Vec<_>>>()?;
    for varying in &mut arguments[..2 + states] {
        varying.contents = Contents::Unknown;
    }
    // If one step leaves the shapes of all states as they were, then every step has the same shapes.
    let first_step = infer_branch(operands, body, &arguments.iter().collect_small::<Vec<_>>()).ok();
    let keeps_shape = |(after, before): (&Fact, &Fact)| after.shape == before.shape;
    let every_step = first_step.filter(|outputs| outputs[1..].iter().zip(&arguments[2..2 + states]).all(keeps_shape));

    let steps = operands.symbols.fresh();
    let mut outputs = Vec::new();
    for (index, port) in body.outputs().iter().enumerate().skip(1) {
        let is_state = index <= states;
        let any_step = body.fact(if is_state { body.inputs()[index + 1].value } else { port.value });
        let mut shape = match &every_step {
            Some(outputs) => outputs[index].shape.clone(),
            None => any_step.rank().map(|rank| operands.fresh(rank)),
        };
        if let Some(shape) = shape.as_mut().filter(|_| !is_state) {
            shape.insert(0, steps);
        }
        outputs.push(output(port.info.dtype(), shape));
    }
    Ok(outputs)
}

/// Checks the operands from `first` on against the inputs of `subgraph`.
fn check_arguments(operands: &Operands, first: usize, subgraph: &Graph) -> Result<()> {
    let needed = subgraph.inputs().len();
    let given = operands.count() - first;
    ensure!(needed == given, InvalidInput, "a subgraph takes {needed} inputs, not {given}");
    for (index, port) in (first..).zip(subgraph.inputs()) {
        let Fact { dtype, shape, .. } = subgraph.fact(port.value);
        operands.typed(index, &[*dtype])?;
        shape.as_ref().map_or(Ok(()), |shape| operands.conform(index, &[*dtype], shape))?;
    }
    Ok(())
}

/// Translates a size in `branch`, which has symbols of its own, into the symbols of the graph around it.
fn in_outer_symbols(branch: &Graph, dim: Dim, captures: &[&Fact]) -> Option<Dim> {
    dim.value().map(Dim::Fixed).or_else(|| {
        branch.inputs().iter().zip(captures).find_map(|(port, capture)| {
            let axis = branch.fact(port.value).shape.as_ref()?.iter().position(|&other| other == dim)?;
            capture.shape.as_ref()?.get(axis).copied()
        })
    })
}

/// Infers the outputs of a subgraph that runs.
fn infer_branch(operands: &mut Operands, branch: &Graph, captures: &[&Fact]) -> Result<Vec<Fact>> {
    let mut facts = branch.facts().to_vec();
    for (port, &capture) in branch.inputs().iter().zip(captures) {
        facts[port.value.0] = capture.clone();
    }
    for node in branch.nodes() {
        let inputs: Vec<_> = node.inputs.iter().map(|input| input.map(|value| &facts[value.0])).collect_small();
        let outputs = infer(&node.op, &inputs, operands.symbols).map_err(|error| node.add_context(error))?;
        for (value, fact) in node.outputs.iter().zip(outputs) {
            facts[value.0] = fact;
        }
    }
    let outputs = branch.outputs().iter().map(|port| &facts[port.value.0]);
    Ok(outputs.map(|fact| tracked(fact.dtype, fact.shape.clone(), elements(fact))).collect_small())
}
