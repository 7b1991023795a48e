//! Walks an MNN graph, and lowers the operators that its outputs need.

use std::collections::HashMap;

use super::int8::ROUND_DOWN_OFFSET;
use super::layout::LayoutValue;
use super::net::{MnnGraph, MnnOperator};
use super::node::MnnNode;
use super::ops::{self, Lowering};
use super::scope::MnnScope;
use crate::collections::CollectSmall;
use crate::error::{Result, bail, ensure, error};
use crate::format::limits;
use crate::tensor::DType;

/// Lowers `body` with the arguments `inputs`, and returns its outputs.
pub fn lower_graph(scope: MnnScope, body: &MnnGraph, inputs: &[LayoutValue]) -> Result<Vec<LayoutValue>> {
    limits::check_nesting(scope.depth)?;
    // Every operator counts, because finding the needed ones visits them all.
    let cost = |operator: &MnnOperator| 1 + (operator.inputs.len() + operator.outputs.len()) / 8;
    let operators_cost: usize = body.operators.iter().map(cost).sum();
    scope.work.add_nodes(1 + operators_cost + (body.inputs.len() + body.outputs.len()) / 8)?;
    let taken = body.inputs.len();
    let given = inputs.len();
    ensure!(taken == given, InvalidModel, "a subgraph takes {taken} inputs, not {given}");

    let mut values = HashMap::new();
    for (&tensor, &value) in body.inputs.iter().zip(inputs) {
        values.insert(tensor, value);
    }
    for operator in body.needed() {
        let is_argument = operator.kind == "Input" && operator.outputs.iter().all(|tensor| values.contains_key(tensor));
        if !is_argument {
            let results =
                lower_operator(scope, body, operator, &values).map_err(|error| operator.add_context(error))?;
            for (&tensor, value) in operator.outputs.iter().zip(results) {
                values.insert(tensor, value);
            }
        }
    }
    body.outputs.iter().map(|&tensor| look_up(body, &values, tensor)).collect_small()
}

/// Returns a value for each output of `operator`.
fn lower_operator(
    scope: MnnScope,
    body: &MnnGraph,
    operator: &MnnOperator,
    values: &HashMap<usize, LayoutValue>,
) -> Result<Vec<LayoutValue>> {
    let input = |tensor: &Option<usize>| tensor.map(|tensor| look_up(body, values, tensor)).transpose();
    let mut inputs = operator.inputs.iter().map(input).collect_small::<Result<Vec<_>>>()?;
    scope.builder.name_nodes(&operator.name);
    let node_with = |inputs| MnnNode::new(scope, operator, inputs, &body.tensors[operator.outputs[0]], lower_graph);
    let int8 = scope.quantizations.of_operator(operator)?.filter(|_| scope.depth == 0);
    let quantize = |value: &mut LayoutValue, quantization| -> Result<()> {
        if scope.builder.dtype(value.id) == DType::F32 {
            value.id =
                node_with(Vec::new()).apply_before_views(value.id, &|x| scope.builder.quantize(quantization, x))?;
        }
        Ok(())
    };
    for (input, &quantization) in inputs.iter_mut().flatten().zip(int8.iter().flat_map(|int8| &int8.inputs)) {
        quantize(input, quantization)?;
    }
    let n = &node_with(inputs);

    let Some(lowering) = ops::find(operator.kind) else { bail!(Unsupported, "it is not supported") };
    let with_layout = |id| LayoutValue { id, layout: n.layout() };
    let mut results = match lowering {
        Lowering::Map(function) => {
            let id = n.apply_before_views(n.input(0)?, &|x| n.recompose(function(n, x)?))?;
            vec![with_layout(id)]
        }
        Lowering::Image(layer) => vec![with_layout(n.in_nchw(layer)?)],
        Lowering::One(lower) => vec![with_layout(lower(n)?)],
        Lowering::Many(lower) => lower(n)?.into_iter().map(with_layout).collect_small(),
        Lowering::WithLayouts(lower) => lower(n)?,
    };
    n.check_all_read()?;
    let outputs = operator.outputs.len();
    ensure!(results.len() >= outputs, Unsupported, "its form with {outputs} outputs is not supported");
    if let Some(int8) = int8 {
        if int8.rounds_down {
            results[0].id = n.sub(results[0].id, ROUND_DOWN_OFFSET * int8.output.scale)?;
        }
        quantize(&mut results[0], int8.output)?;
    }
    Ok(results)
}

fn look_up(body: &MnnGraph, values: &HashMap<usize, LayoutValue>, tensor: usize) -> Result<LayoutValue> {
    let missing = || error!(InvalidModel, "\"{}\" is read before anything gives it", body.tensors[tensor]);
    values.get(&tensor).copied().ok_or_else(missing)
}
