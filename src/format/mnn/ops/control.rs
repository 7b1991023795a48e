//! Control flow: `If`, and `While` loops, which are unrolled.

use std::collections::HashMap;

use super::lowering::Lowering::WithLayouts;
use super::lowering::OperatorTable;
use super::recurrent_loop;
use crate::collections::CollectSmall;
use crate::error::{Result, bail, ensure, error};
use crate::format::builder::Builder;
use crate::format::mnn::layout::{LayoutValue, MnnLayout};
use crate::format::mnn::net::{MnnGraph, MnnOperator};
use crate::format::mnn::node::MnnNode;
use crate::format::mnn::scope::MnnScope;
use crate::tensor::Tensor;

pub const OPERATORS: OperatorTable = &[("If", WithLayouts(branch)), ("While", WithLayouts(while_loop))];

/// The names of the subgraphs that `operator` runs.
pub fn subgraphs(operator: &MnnOperator) -> Result<Vec<String>> {
    let slots = if matches!(operator.kind, "If" | "While") && !is_region_loop(operator) { 0..2 } else { 0..0 };
    let names = slots.map(|slot| operator.params.string(slot)).collect_small::<Result<Vec<_>>>()?;
    Ok(names.into_iter().filter(|name| !name.is_empty()).collect_small())
}

/// A `While` may instead be a loop over raw memory, which MNN makes when it fixes a model's shapes.
fn is_region_loop(operator: &MnnOperator) -> bool {
    const REGION_LOOP: u8 = 92;
    operator.params_code == REGION_LOOP
}

/// Describes a `While` for an error message, unless it is the supported kind, which comes from ONNX.
pub fn unsupported_loop(operator: &MnnOperator) -> Result<Option<String>> {
    Ok(match is_region_loop(operator) {
        true => Some("over raw memory".into()),
        false => (!operator.params.string(0)?.is_empty()).then(|| "from TensorFlow".into()),
    })
}

fn branch(n: &MnnNode) -> Result<Vec<LayoutValue>> {
    let inputs = n.all_inputs_with_layouts()?;
    if let Some(condition) = n.known_int(inputs[0].id) {
        return lower_branch(n, n.scope.builder, u16::from(condition <= 0), &inputs);
    }
    let to_graph = |slot| -> Result<_> {
        let builder = n.for_subgraph();
        let capture = |&LayoutValue { id, layout }: &LayoutValue| {
            builder.capture(n, "capture", id).map(|id| LayoutValue { id, layout })
        };
        let captured = inputs.iter().map(capture).collect_small::<Result<Vec<_>>>()?;
        let results = lower_branch(n, &builder, slot, &captured)?;
        for result in &results {
            builder.add_output("result", result.id);
        }
        Ok((builder.finish(), results))
    };
    let (then, results) = to_graph(0)?;
    let (otherwise, _) = to_graph(1)?;
    let outputs = n.if_else(n.as_bool(inputs[0].id)?, then, otherwise, &n.all_inputs()?)?;
    Ok(outputs.into_iter().zip(results).map(|(id, result)| LayoutValue { id, ..result }).collect_small())
}

/// Lowers the branch whose name is in `slot`: 0 for "then" and 1 for "else". Inputs and outputs are matched by name.
/// Each input lists its names in the branches, and each output has one name for each branch.
fn lower_branch(n: &MnnNode, builder: &Builder, slot: u16, inputs: &[LayoutValue]) -> Result<Vec<LayoutValue>> {
    let body = n.scope.net.subgraph(&n.params.string(slot)?)?;
    // Hashing long names is work too.
    for &tensor in body.inputs.iter().chain(&body.outputs) {
        n.scope.work.add_nodes(body.tensors[tensor].len() / 256)?;
    }
    let name_lists = |slot| n.params.tables(slot, |names| names.strings(0));
    let input_names = name_lists(2)?;
    let output_names = name_lists(3)?;

    let mut inputs_by_name = HashMap::new();
    for (names, &value) in input_names.iter().zip(inputs) {
        for name in names {
            inputs_by_name.insert(name, value);
        }
    }
    let argument = |&tensor: &usize| {
        let name = &body.tensors[tensor];
        inputs_by_name.get(name).copied().ok_or_else(|| error!(InvalidModel, "a branch is not handed \"{name}\""))
    };
    let arguments = body.inputs.iter().map(argument).collect_small::<Result<Vec<_>>>()?;
    let results = (n.lower_graph)(MnnScope { builder, ..n.scope.nested() }, body, &arguments)?;
    if output_names.is_empty() {
        return Ok(results);
    }

    let mut results_by_name = HashMap::new();
    for (&tensor, value) in body.outputs.iter().zip(results) {
        results_by_name.insert(&body.tensors[tensor], value);
    }
    let result = |names: &Vec<String>| {
        let found = names.get(usize::from(slot)).and_then(|name| results_by_name.get(name));
        found.copied().ok_or_else(|| error!(InvalidModel, "a branch lacks a result"))
    };
    output_names.iter().map(result).collect_small()
}

/// ONNX's `Loop`. The body takes the step, the condition and the loop-carried values. It returns the next condition,
/// the next carried values, and the scan outputs.
fn while_loop(n: &MnnNode) -> Result<Vec<LayoutValue>> {
    let body = n.scope.net.subgraph(&n.params.string(1)?)?;
    let inputs = n.all_inputs_with_layouts()?;
    let fits = inputs.len() >= 2 && body.outputs.len() + 1 >= inputs.len();
    ensure!(fits, InvalidModel, "its body does not give what it carries");
    recurrent_loop::recognise(n, body, &inputs)?.map_or_else(|| unroll(n, body, inputs), Ok)
}

fn unroll(n: &MnnNode, body: &MnnGraph, mut inputs: Vec<LayoutValue>) -> Result<Vec<LayoutValue>> {
    let number = |x: LayoutValue| {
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
        inputs[0] = LayoutValue { id: n.constant(Tensor::scalar(step as i32)), layout: MnnLayout::Nchw };
        let results = (n.lower_graph)(n.scope.nested(), body, &inputs)?;
        inputs[1..].copy_from_slice(&results[..carried]);
        for (stack, &result) in stacks.iter_mut().zip(&results[carried..]) {
            stack.push(result);
        }
    }
    let mut outputs = inputs.split_off(2);
    for stack in stacks {
        let Some(&first) = stack.first() else { bail!(Unsupported, "a loop of no steps cannot stack its results") };
        let ids: Vec<_> = stack.iter().map(|value| value.id).collect_small();
        outputs.push(LayoutValue { id: n.stack(0, &ids)?, ..first });
    }
    Ok(outputs)
}
