//! Recurrent layers: RNN, GRU and LSTM.

use super::lowering::Lowering::Many;
use super::lowering::{OperatorTable, all_outputs};
use crate::collections::CollectSmall;
use crate::error::{Result, bail, ensure, error};
use crate::format::onnx::node::OnnxNode;
use crate::graph::Unary::{self, Sigmoid, Tanh};
use crate::graph::{Cell, Direction, Op, Recurrence, ValueId};
use crate::tensor::Dims;

pub const OPERATORS: OperatorTable =
    &[("GRU", Many(gru)), ("LSTM", Many(lstm)), ("RNN", Many(|n| recurrent(n, Cell::Rnn, n.optionals(6)?)))];

pub const MICROSOFT_OPERATORS: OperatorTable = &[("DynamicQuantizeLSTM", Many(quantized_lstm))];

fn gru(n: &OnnxNode) -> Result<Vec<Option<ValueId>>> {
    recurrent(n, Cell::Gru { linear_before_reset: n.flag("linear_before_reset", false)? }, n.optionals(6)?)
}

fn lstm(n: &OnnxNode) -> Result<Vec<Option<ValueId>>> {
    n.forbid("input_forget")?;
    recurrent(n, Cell::Lstm, n.optionals(8)?)
}

/// The weights are stored transposed, with a scale for each direction or for each of its columns. ONNX Runtime quantises
/// the state too, at every step. Here it stays in f32.
fn quantized_lstm(n: &OnnxNode) -> Result<Vec<Option<ValueId>>> {
    n.forbid("input_forget")?;
    let mut inputs = n.optionals(8)?;
    inputs[0] = Some(n.apply(Op::QuantizeDynamic { axis: 0 }, &[n.input(0)?])?);
    for (index, scale) in [(1, 8), (2, 10)] {
        let fixed_sizes =
            |index| n.known_sizes(n.input(index)?).ok_or_else(|| error!(Unsupported, "its weights need a fixed shape"));
        let (&[directions, depth, gate_rows], scale_sizes) = (&fixed_sizes(index)?[..], fixed_sizes(scale)?) else {
            bail!(InvalidModel, "its weights must have three axes");
        };
        let has_scales = scale_sizes == [directions] || scale_sizes == [directions, gate_rows];
        ensure!(has_scales, InvalidModel, "its scales {} do not fit its weights", Dims(&scale_sizes));
        let codes = n.reshape(n.transpose(n.input(index)?, [0, 2, 1])?, [-1, depth as i64])?;
        let list = |index| n.reshape(n.input(index)?, [-1]);
        let rows =
            n.dequantize_channels(codes, list(scale)?, Some(list(scale + 1)?), 0, scale_sizes.iter().product())?;
        inputs[index] = Some(n.reshape(rows, [directions, gate_rows, depth].map(|size| size as i64))?);
    }
    recurrent(n, Cell::Lstm, inputs)
}

fn recurrent(n: &OnnxNode, cell: Cell, mut inputs: Vec<Option<ValueId>>) -> Result<Vec<Option<ValueId>>> {
    use Direction::*;
    // Before opset 7, `output_sequence` said whether the first output may be left out.
    n.ignore_attributes(&["output_sequence"]);
    if let (Some(stated), Some(actual)) =
        (n.int("hidden_size")?, inputs[2].and_then(|weights| n.known_size(weights, -1)))
    {
        ensure!(stated == actual as i64, InvalidModel, "hidden_size is {stated} where the weights have {actual}");
    }
    let direction = n.choice("direction", &[("forward", Forward), ("reverse", Reverse), ("bidirectional", Both)])?;
    let defaults = Recurrence::usual(cell, direction).activations;
    let mut activations = activations(n)?.unwrap_or(defaults.clone());
    // ONNX's default for `RNN` lists two activations even for one direction, and some files write that default out.
    if cell == Cell::Rnn {
        activations.truncate(defaults.len());
    }
    let op = Op::Recurrent(Recurrence { cell, direction, activations, clip: n.float("clip")? });
    if !n.flag("layout", false)? {
        return all_outputs(&n.add_node(op, &inputs)?);
    }
    // With `layout`, the batch comes first in the sequence (input 0), the states (inputs 5 and 6) and the outputs.
    for (index, input) in inputs.iter_mut().enumerate() {
        if let (0 | 5 | 6, Some(x)) = (index, input) {
            *x = n.move_axis(*x, 0, 1)?;
        }
    }
    n.add_node(op, &inputs)?.into_iter().map(|output| n.move_axis(output, -2, 0).map(Some)).collect_small()
}

/// Reads `activations`. Each function that has an alpha or a beta takes the next one from the respective list.
fn activations(n: &OnnxNode) -> Result<Option<Vec<Unary>>> {
    let mut alphas = n.floats("activation_alpha")?.unwrap_or_default().into_iter();
    let mut betas = n.floats("activation_beta")?.unwrap_or_default().into_iter();
    let function = |name: String| activation(&name, &mut alphas, &mut betas);
    n.strings("activations")?.map(|names| names.into_iter().map(function).collect_small()).transpose()
}

/// The activation function called `name`.
pub fn activation(
    name: &str,
    alphas: &mut dyn Iterator<Item = f32>,
    betas: &mut dyn Iterator<Item = f32>,
) -> Result<Unary> {
    Ok(match name.to_ascii_lowercase().as_str() {
        "relu" => Unary::Relu,
        "sigmoid" => Sigmoid,
        "softplus" => Unary::Softplus,
        "tanh" => Tanh,
        "elu" => Unary::Elu { alpha: alphas.next().unwrap_or(1.0) },
        "leakyrelu" => Unary::LeakyRelu { alpha: alphas.next().unwrap_or(0.01) },
        "hardsigmoid" => Unary::HardSigmoid { alpha: alphas.next().unwrap_or(0.2), beta: betas.next().unwrap_or(0.5) },
        "clip" => Unary::Clip { min: alphas.next().unwrap_or(f32::MIN), max: betas.next().unwrap_or(f32::MAX) },
        _ => bail!(Unsupported, "the activation \"{name}\" is not supported"),
    })
}
