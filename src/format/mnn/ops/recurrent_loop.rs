//! Recognises an LSTM or a GRU in a `While` loop.
//!
//! MNN's converter decomposes such a layer into one matmul for all steps, and a loop over the steps. Restoring the
//! layer lets it take sequences of any length. The loop's body is printed as formulas, and compared with the known
//! ones.

use std::collections::HashMap;

use super::convolution::MnnConv;
use super::input;
use crate::collections::CollectSmall;
use crate::error::Result;
use crate::format::mnn::layout::{LayoutValue, MnnLayout};
use crate::format::mnn::net::{MnnGraph, MnnOperator};
use crate::format::mnn::node::MnnNode;
use crate::graph::{Cell, Direction, Op, Recurrence, ValueId};

/// A body with more operators, or with a longer formula, is not a recurrent layer.
const MAX_OPERATORS: usize = 64;
const MAX_FORMULA_BYTES: usize = 4096;
const UNKNOWN: &str = "?";

/// Returns the loop's results, if the loop is a recurrent layer. `inputs` are the number of steps, the condition, the
/// sequence's shape, the input projection, and the states.
pub fn recognise(n: &MnnNode, body: &MnnGraph, inputs: &[LayoutValue]) -> Result<Option<Vec<LayoutValue>>> {
    let [_, _, shape, gates, states @ ..] = inputs else { return Ok(None) };
    let is_small =
        body.operators.len() <= MAX_OPERATORS && body.inputs.len() == inputs.len() && body.outputs.len() <= 6;
    let Some([x, weights, bias]) = input_projection(n, inputs).filter(|_| is_small) else { return Ok(None) };
    let mut convolutions = body.operators.iter().filter(|operator| operator.kind == "Convolution");
    let (Some(step), None) = (convolutions.next(), convolutions.next()) else { return Ok(None) };
    let layer = MnnConv::read(step.kind, &step.params)?;
    if !layer.is_matmul() || layer.activation.is_some() {
        return Ok(None);
    }
    n.scope.work.add_nodes(body.operators.len())?;
    let matrix = layer.matrix(n)?;
    let units = n.required_size(matrix, 0)?;
    let Some((cell, direction)) = identify(&result_formulas(n, body)?, units) else { return Ok(None) };

    let recurrent = n.unsqueeze(n.transpose(matrix, [1, 0])?, [0])?;
    let bias = n.unsqueeze(n.concat(0, &[bias, n.weight(layer.bias, &[layer.outputs])?])?, [0])?;
    let weights = n.unsqueeze(n.transpose(weights, [1, 0])?, [0])?;
    let mut operands = vec![Some(x), Some(weights), Some(recurrent), Some(bias), None];
    let rows = n.concat(0, &[n.literal([1]), n.dim(x, 1)?, n.literal([1])])?;
    for state in states {
        operands.push(Some(n.expand(n.reshape(state.id, [1, -1, units as i64])?, rows)?));
    }
    let mut results = n.add_node(Op::Recurrent(Recurrence::usual(cell, direction)), &operands)?;
    // The loop stacks its outputs in the order in which it runs the steps.
    if direction == Direction::Reverse {
        results[0] = n.flip(results[0], vec![0])?;
    }
    // The loop keeps a GRU's state as `[N,units,1,1]`.
    if cell != Cell::Lstm {
        let steps = n.unsqueeze(n.squeeze(results[0], [1])?, [3, 4])?;
        results = vec![steps, n.reshape(results[1], [-1, units as i64, 1, 1])?];
    }
    results.rotate_left(1);
    let mut outputs = vec![*shape, *gates];
    for id in results {
        outputs.push(LayoutValue { id, layout: MnnLayout::Nchw });
    }
    Ok(Some(outputs))
}

/// The sequence, weights and bias of the matmul before the loop, if the loop runs over all the steps of that sequence.
fn input_projection(n: &MnnNode, inputs: &[LayoutValue]) -> Option<[ValueId; 3]> {
    let [steps, condition, shape, gates, ..] = inputs else { return None };
    let matmul = n.producer(n.source_of_1x1_images(gates.id)?).filter(|node| matches!(node.op, Op::MatMul { .. }))?;
    let x = matmul.input(0)?;
    let [length, batch, _] = n.dims(x)?[..] else { return None };
    let given = |axis: i64| n.symbolic_scalar(n.gather(shape.id, 0, axis).ok()?);
    let fits = n.symbolic_scalar(steps.id)? == length && given(0)? == length && given(1)? == batch;
    (fits && n.known_int(condition.id)? == 1).then_some([x, matmul.input(1)?, matmul.input(2)?])
}

/// Compares the formulas of a body's results with those of an LSTM and a GRU. `$0`, `$1`, ... are the body's inputs.
fn identify(formulas: &[String], units: usize) -> Option<(Cell, Direction)> {
    let rows = "SliceTf($2,1,1)";
    let steps = [(Direction::Forward, "$0"), (Direction::Reverse, "sub(sub(SliceTf($2,0,1),1),$0)")];
    steps.into_iter().find_map(|(direction, step)| {
        let given =
            |gates| format!("SliceTf($3,Concat(mul({rows},{step}),0,0,0),Concat({rows},mul({units},{gates}),1,1))");
        let gate = |part| format!("part{part}(add({},Convolution($4)))", given(4));
        let c = format!("add(mul(sigmoid({}),tanh({})),mul(sigmoid({}),$5))", gate(0), gate(3), gate(2));
        let h = format!("mul(tanh({c}),sigmoid({}))", gate(1));
        let lstm = ["1", "$2", "$3", &h, &c, &h];

        let from_input = |part| format!("part{part}({})", given(3));
        let from_state = |part| format!("part{part}(Convolution($4))");
        let sigmoid_gate = |part| format!("sigmoid(add({},{}))", from_input(part), from_state(part));
        let update = sigmoid_gate(0);
        let reset = sigmoid_gate(1);
        let candidate = format!("tanh(add({},mul({reset},{})))", from_input(2), from_state(2));
        let h = format!("sub({candidate},mul({update},sub({candidate},$4)))");
        let gru = ["1", "$2", "$3", &h, &h];
        let cells = [(Cell::Lstm, &lstm[..]), (Cell::Gru { linear_before_reset: true }, &gru)];
        cells.into_iter().find(|(_, known)| formulas == *known).map(|(cell, _)| (cell, direction))
    })
}

/// Prints each result of `body` as a formula of its inputs. Operators that only change a shape are left out.
fn result_formulas(n: &MnnNode, body: &MnnGraph) -> Result<Vec<String>> {
    let mut formulas = HashMap::new();
    for (index, &tensor) in body.inputs.iter().enumerate() {
        formulas.insert(tensor, format!("${index}"));
    }
    let formula = |formulas: &HashMap<_, String>, tensor| formulas.get(&tensor).cloned().unwrap_or(UNKNOWN.into());
    let is_short = |operator: &&MnnOperator| operator.inputs.len().max(operator.outputs.len()) <= 4;
    for operator in body.operators.iter().filter(|operator| operator.kind != "Input").filter(is_short) {
        let operands: Vec<_> =
            operator.inputs.iter().flatten().map(|&tensor| formula(&formulas, tensor)).collect_small();
        for (part, &tensor) in operator.outputs.iter().enumerate() {
            let text = match (operator.kind, &operands[..]) {
                ("ConvertTensor" | "Identity" | "Reshape" | "Unsqueeze", [x]) => x.clone(),
                ("Const", _) => number(n, operator)?,
                _ => format!("{}({})", function(operator, part)?, operands.join(",")),
            };
            formulas.insert(tensor, if text.len() > MAX_FORMULA_BYTES { UNKNOWN.into() } else { text });
        }
    }
    Ok(body.outputs.iter().map(|&tensor| formula(&formulas, tensor)).collect_small())
}

fn number(n: &MnnNode, constant: &MnnOperator) -> Result<String> {
    let tensor = input::blob(n, &constant.params)?;
    Ok(match (tensor.as_slice::<i32>(), tensor.as_slice::<f32>()) {
        (Ok([integer]), _) => integer.to_string(),
        (_, Ok([float])) => float.to_string(),
        _ => UNKNOWN.into(),
    })
}

fn function(MnnOperator { kind, params, outputs, .. }: &MnnOperator, part: usize) -> Result<String> {
    let name = match (*kind, params.int(0, 0)?) {
        ("BinaryOp", code @ 0..3) if params.int(2, 0)? == 0 => ["add", "sub", "mul"][code as usize],
        ("UnaryOp", 29) => "sigmoid",
        ("UnaryOp", 30) => "tanh",
        ("Slice", 1) if params.ints(1)? == [outputs.len() as i64] => return Ok(format!("part{part}")),
        _ => kind,
    };
    Ok(name.into())
}
