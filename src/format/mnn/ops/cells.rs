//! The converter spells an LSTM or a GRU out as one product for all steps and a `While` over them. This finds the layer
//! again, so that it takes sequences of any length.

use std::collections::HashMap;

use super::convolution::Layer;
use super::source;
use crate::error::Result;
use crate::format::mnn::layout::{Layout, Value};
use crate::format::mnn::net::{Body, Operator};
use crate::format::mnn::node::Node;
use crate::graph::{Cell, Direction, Op, Recurrence, ValueId};

/// A body with more operators, or a longer formula, is no such layer.
const MOST_OPERATORS: usize = 64;
const LONGEST: usize = 4096;
const UNKNOWN: &str = "?";

/// Gives the loop's results, if it is such a layer. `inputs` are the number of steps, the condition, the sequence's
/// shape, the product, and the states.
pub fn recognise(n: &Node, body: &Body, inputs: &[Value]) -> Result<Option<Vec<Value>>> {
    let [_, _, shape, gates, states @ ..] = inputs else { return Ok(None) };
    let is_small =
        body.operators.len() <= MOST_OPERATORS && body.inputs.len() == inputs.len() && body.outputs.len() <= 6;
    let Some([x, weights, bias]) = sequence(n, inputs).filter(|_| is_small) else { return Ok(None) };
    let mut products = body.operators.iter().filter(|operator| operator.kind == "Convolution");
    let (Some(step), None) = (products.next(), products.next()) else { return Ok(None) };
    let layer = Layer::read(step.kind, &step.params)?;
    if !layer.is_plain_product() || layer.activation.is_some() {
        return Ok(None);
    }
    n.scope.count(body.operators.len())?;
    let units = layer.weights.count() / layer.outputs;
    let Some((cell, direction)) = identify(&spell(n, body)?, units) else { return Ok(None) };

    let recurrent = n.weight(layer.weights, &[1, layer.outputs, units])?;
    let bias = n.unsqueeze(n.concat(0, &[bias, n.weight(layer.bias, &[layer.outputs])?])?, [0])?;
    let weights = n.unsqueeze(n.transpose(weights, [1, 0])?, [0])?;
    let mut operands = vec![Some(x), Some(weights), Some(recurrent), Some(bias), None];
    let rows = n.concat(0, &[n.value([1]), n.dim(x, 1)?, n.value([1])])?;
    for state in states {
        operands.push(Some(n.expand(n.reshape(state.id, [1, -1, units as i64])?, rows)?));
    }
    let mut results = n.node(Op::Recurrent(Recurrence::usual(cell, direction)), &operands)?;
    // The loop stacks its steps in the order in which it takes them.
    if direction == Direction::Reverse {
        results[0] = n.flip(results[0], vec![0])?;
    }
    // A GRU's state stays a batch of pixels.
    if cell != Cell::Lstm {
        let steps = n.unsqueeze(n.squeeze(results[0], [1])?, [3, 4])?;
        results = vec![steps, n.reshape(results[1], [-1, units as i64, 1, 1])?];
    }
    results.rotate_left(1);
    let placed = results.into_iter().map(|id| Value { id, layout: Layout::Nchw });
    Ok(Some([*shape, *gates].into_iter().chain(placed).collect()))
}

/// The operands of the product, if the loop is given the sizes of that sequence and takes all its steps.
fn sequence(n: &Node, inputs: &[Value]) -> Option<[ValueId; 3]> {
    let [steps, condition, shape, gates] = [0, 1, 2, 3].map(|index| inputs[index].id);
    let product = n.producer(n.before_pixels(gates)?).filter(|node| matches!(node.op, Op::MatMul { .. }))?;
    let x = product.input(0)?;
    let [length, batch, _] = n.dims(x)?[..] else { return None };
    let given = |axis: i64| n.tracked_scalar(n.gather(shape, 0, axis).ok()?);
    let fits = [n.tracked_scalar(steps)?, given(0)?, given(1)?] == [length, length, batch];
    (fits && n.known_int(condition)? == 1).then_some([x, product.input(1)?, product.input(2)?])
}

/// Compares the formulas of a body's results with those of each layer.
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

        let terms = |part| (format!("part{part}({})", given(3)), format!("part{part}(Convolution($4))"));
        let [update, reset] = [0, 1].map(terms).map(|(new, old)| format!("sigmoid(add({new},{old}))"));
        let candidate = format!("tanh(add({},mul({reset},{})))", terms(2).0, terms(2).1);
        let h = format!("sub({candidate},mul({update},sub({candidate},$4)))");
        let gru = ["1", "$2", "$3", &h, &h];
        let cells = [(Cell::Lstm, &lstm[..]), (Cell::Gru { linear_before_reset: true }, &gru)];
        cells.into_iter().find(|(_, known)| formulas == *known).map(|(cell, _)| (cell, direction))
    })
}

/// Each result of `body` as a formula in its inputs, without the operators that only change a shape.
fn spell(n: &Node, body: &Body) -> Result<Vec<String>> {
    let mut formulas = HashMap::from_iter(body.inputs.iter().zip(0..).map(|(&tensor, at)| (tensor, format!("${at}"))));
    let formula = |formulas: &HashMap<_, String>, tensor| formulas.get(&tensor).cloned().unwrap_or(UNKNOWN.into());
    let is_short = |operator: &&Operator| operator.inputs.len().max(operator.outputs.len()) <= 4;
    for operator in body.operators.iter().filter(|operator| operator.kind != "Input").filter(is_short) {
        let operands: Vec<_> = operator.inputs.iter().flatten().map(|&tensor| formula(&formulas, tensor)).collect();
        for (part, &tensor) in operator.outputs.iter().enumerate() {
            let text = match (operator.kind, &operands[..]) {
                ("ConvertTensor" | "Identity" | "Reshape" | "Unsqueeze", [x]) => x.clone(),
                ("Const", _) => number(n, operator)?,
                _ => format!("{}({})", function(operator, part)?, operands.join(",")),
            };
            formulas.insert(tensor, if text.len() > LONGEST { UNKNOWN.into() } else { text });
        }
    }
    Ok(body.outputs.iter().map(|&tensor| formula(&formulas, tensor)).collect())
}

fn number(n: &Node, constant: &Operator) -> Result<String> {
    let tensor = source::blob(n, &constant.params)?;
    Ok(match (tensor.as_slice::<i32>(), tensor.as_slice::<f32>()) {
        (Ok([integer]), _) => integer.to_string(),
        (_, Ok([float])) => float.to_string(),
        _ => UNKNOWN.into(),
    })
}

fn function(Operator { kind, params, outputs, .. }: &Operator, part: usize) -> Result<String> {
    let name = match (*kind, params.int(0, 0)?) {
        ("BinaryOp", code @ 0..3) if params.int(2, 0)? == 0 => ["add", "sub", "mul"][code as usize],
        ("UnaryOp", 29) => "sigmoid",
        ("UnaryOp", 30) => "tanh",
        ("Slice", 1) if params.ints(1)? == [outputs.len() as i64] => return Ok(format!("part{part}")),
        _ => kind,
    };
    Ok(name.into())
}
