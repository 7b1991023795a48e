//! The shape rule of `If`. The rule recurses into nested branches, whose depth the importers bound.

use super::infer;
use super::operands::*;
use crate::collections::CollectSmall;
use crate::error::{Result, ensure};
use crate::graph::{Dim, Fact, Graph};

pub fn conditional(operands: &mut Operands, then: &Graph, otherwise: &Graph) -> Result<Vec<Fact>> {
    let condition = operands.single(0, BOOL)?;
    let captures = (1..operands.count()).map(|index| operands.get(index)).collect_small::<Result<Vec<_>>>()?;
    for branch in [then, otherwise] {
        let needed = branch.inputs().len();
        let given = captures.len();
        ensure!(needed == given, InvalidInput, "a branch takes {needed} inputs, not {given}");
        for (index, port) in branch.inputs().iter().enumerate() {
            let Fact { dtype, shape, .. } = branch.fact(port.value);
            operands.typed(index + 1, &[*dtype])?;
            shape.as_ref().map_or(Ok(()), |shape| operands.conform(index + 1, &[*dtype], shape))?;
        }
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

/// Translates a size in `branch`, which has symbols of its own, into the symbols of the graph around it.
fn in_outer_symbols(branch: &Graph, dim: Dim, captures: &[&Fact]) -> Option<Dim> {
    dim.value().map(Dim::Fixed).or_else(|| {
        branch.inputs().iter().zip(captures).find_map(|(port, capture)| {
            let axis = branch.fact(port.value).shape.as_ref()?.iter().position(|&other| other == dim)?;
            capture.shape.as_ref()?.get(axis).copied()
        })
    })
}

/// Infers the outputs of the branch that is taken.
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
