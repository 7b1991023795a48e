//! Branches, and loops, which are written out.

use std::collections::HashMap;

use super::Lowering::Placed;
use super::{Rows, cells};
use crate::error::{Result, bail, ensure, error};
use crate::format::builder::Builder;
use crate::format::mnn::layout::{Layout, Value};
use crate::format::mnn::net::{Body, Operator};
use crate::format::mnn::node::Node;
use crate::format::mnn::scope::Scope;
use crate::tensor::Tensor;

pub const OPERATORS: Rows = &[("If", Placed(branch)), ("While", Placed(repeat))];

/// The names of those that `operator` runs.
pub fn subgraphs(operator: &Operator) -> Result<Vec<String>> {
    let slots = if matches!(operator.kind, "If" | "While") && !is_fused(operator) { 0..2 } else { 0..0 };
    let names = slots.map(|slot| operator.params.string(slot)).collect::<Result<Vec<_>>>()?;
    Ok(names.into_iter().filter(|name| !name.is_empty()).collect())
}

/// A `While` may instead be a loop over raw memory, which MNN makes when it fixes a model's shapes.
fn is_fused(operator: &Operator) -> bool {
    const REGION_LOOP: u8 = 92;
    operator.params_code == REGION_LOOP
}

/// What to call a `While`, unless it is ONNX's loop.
pub fn lacking_loop(operator: &Operator) -> Result<Option<String>> {
    Ok(match is_fused(operator) {
        true => Some("over raw memory".into()),
        false => (!operator.params.string(0)?.is_empty()).then(|| "from TensorFlow".into()),
    })
}

fn branch(n: &Node) -> Result<Vec<Value>> {
    let inputs = n.all_placed()?;
    if let Some(condition) = n.known_int(inputs[0].id) {
        return side(n, n.scope.builder, u16::from(condition <= 0), &inputs);
    }
    let apart = |slot| {
        let builder = n.sibling();
        let bring_in = |&Value { id, layout }: &Value| builder.capture(n, "capture", id).map(|id| Value { id, layout });
        let results = side(n, &builder, slot, &inputs.iter().map(bring_in).collect::<Result<Vec<_>>>()?)?;
        results.iter().for_each(|result| builder.add_output("result", result.id));
        Result::Ok((builder.finish(), results))
    };
    let (then, results) = apart(0)?;
    let (otherwise, _) = apart(1)?;
    let outputs = n.branch(n.truth(inputs[0].id)?, [then, otherwise], inputs.iter().map(|value| value.id))?;
    Ok(outputs.into_iter().zip(results).map(|(id, like)| Value { id, ..like }).collect())
}

/// Lowers the branch that `slot` names. Each input has a list of its names in the branches, and each output a name in each.
fn side(n: &Node, builder: &Builder, slot: u16, inputs: &[Value]) -> Result<Vec<Value>> {
    let body = n.scope.net.subgraph(&n.params.string(slot)?)?;
    let ports = body.inputs.iter().chain(&body.outputs);
    n.scope.count(ports.fold(0, |work: usize, &tensor| work.saturating_add(body.tensors[tensor].len() / 256)))?;
    let [input_names, output_names] = [2, 3].map(|slot| n.params.tables(slot, |names| names.strings(0)));
    let input_names = input_names?;
    let output_names = output_names?;
    let by_name: HashMap<_, _> = input_names
        .iter()
        .zip(inputs)
        .flat_map(|(names, &value)| names.iter().map(move |name| (name, value)))
        .collect();
    let handed = |&tensor: &usize| {
        let name = &body.tensors[tensor];
        by_name.get(name).copied().ok_or_else(|| error!(InvalidModel, "a branch is not handed \"{name}\""))
    };
    let results = Scope { builder, ..n.scope.inner() }
        .lower(body, &body.inputs.iter().map(handed).collect::<Result<Vec<_>>>()?)?;
    if output_names.is_empty() {
        return Ok(results);
    }
    let by_name: HashMap<_, _> = body.outputs.iter().map(|&tensor| &body.tensors[tensor]).zip(results).collect();
    let result = |names: &Vec<String>| by_name.get(names.get(usize::from(slot))?).copied();
    output_names
        .iter()
        .map(result)
        .collect::<Option<_>>()
        .ok_or_else(|| error!(InvalidModel, "a branch lacks a result"))
}

/// ONNX's loop: the body takes the step, the condition and what it carries, and gives the last two and what is stacked.
fn repeat(n: &Node) -> Result<Vec<Value>> {
    let body = n.scope.net.subgraph(&n.params.string(1)?)?;
    let inputs = n.all_placed()?;
    let fits = inputs.len() >= 2 && body.outputs.len() + 1 >= inputs.len();
    ensure!(fits, InvalidModel, "its body does not give what it carries");
    cells::recognise(n, body, &inputs)?.map_or_else(|| unroll(n, body, inputs), Ok)
}

fn unroll(n: &Node, body: &Body, mut inputs: Vec<Value>) -> Result<Vec<Value>> {
    let number = |x: Value| {
        let found = n.known_int(x.id).or(n.known_float(x.id).map(|number| number as i64));
        found.ok_or_else(|| error!(Unsupported, "the number of a loop's steps must be known when the model loads"))
    };
    let steps = number(inputs[0])?;
    let carried = inputs.len() - 1;
    let mut stacks = vec![Vec::new(); body.outputs.len() - carried];
    for step in 0..steps {
        if number(inputs[1])? <= 0 {
            break;
        }
        inputs[0] = Value { id: n.constant(Tensor::scalar(step as i32)), layout: Layout::Nchw };
        let results = n.scope.inner().lower(body, &inputs)?;
        inputs[1..].copy_from_slice(&results[..carried]);
        stacks.iter_mut().zip(&results[carried..]).for_each(|(stack, &result)| stack.push(result));
    }
    let stacked = |stack: Vec<Value>| {
        let Some(&first) = stack.first() else { bail!(Unsupported, "a loop of no steps cannot stack its results") };
        Ok(Value { id: n.stack(0, &Vec::from_iter(stack.iter().map(|value| value.id)))?, ..first })
    };
    inputs.drain(2..).map(Ok).chain(stacks.into_iter().map(stacked)).collect()
}
