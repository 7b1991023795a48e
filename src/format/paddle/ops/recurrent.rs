//! Recurrent layers.

use super::Lowering::Many;
use super::Table;
use crate::error::{Result, ensure};
use crate::format::paddle::node::Node;
use crate::format::paddle::signature::Results;
use crate::graph::{Cell, Direction, Op, Recurrence, Unary, ValueId};
use crate::tensor::DType;

pub const OPERATORS: Table =
    &[("rnn", "Input PreState WeightList SequenceLength DropoutState > Out DropoutState State", Many(rnn))];

/// A cell, its activation if that is not the usual one, and which of Paddle's gates is each of ours.
type Mode = (Cell, Option<Unary>, &'static [i64]);

const MODES: [(&str, Mode); 4] = [
    ("RNN_TANH", (Cell::Rnn, None, &[0])),
    ("RNN_RELU", (Cell::Rnn, Some(Unary::Relu), &[0])),
    ("GRU", (Cell::Gru { linear_before_reset: true }, None, &[1, 0, 2])),
    ("LSTM", (Cell::Lstm, None, &[0, 3, 1, 2])),
];

/// A stack of layers over `[T,N,I]`. The weights are those of the input and of the state, for each layer and direction,
/// and then the biases in the same order.
fn rnn(n: &Node) -> Result<Results> {
    // The weights give the sizes, and dropout serves training.
    n.accept("input_size|hidden_size|dropout_prob");
    n.computed(4);
    let (cell, activation, gates) = n.choice("mode", &MODES)?;
    let layers = n.positive("num_layers", 1)?;
    let (direction, ways) = if n.flag("is_bidirec", false)? { (Direction::Both, 2) } else { (Direction::Forward, 1) };
    let initial = n.some_tensors(1)?;
    let weights = n.tensors(2)?;
    let needed = 4 * ways * layers;
    let given = weights.len();
    ensure!(needed == given as i64, InvalidModel, "it has {given} weights and biases, not {needed}");
    let lengths = n.optional(3)?.map(|lengths| n.cast(lengths, DType::I32)).transpose()?;

    let reorder = |weight| {
        let by_gate = n.reshape(weight, [gates.len() as i64, -1])?;
        n.reshape_to(n.gather(by_gate, 0, gates.to_vec())?, &[n.shape(weight)?])
    };
    let stacked = |first: i64| {
        n.stack(0, &(0..ways).map(|way| reorder(weights[(first + 2 * way) as usize])).collect::<Result<Vec<_>>>()?)
    };
    let mut x = n.input(0)?;
    let mut finals = vec![Vec::new(); initial.len()];
    for layer in 0..layers {
        let first = 2 * ways * layer;
        let biases = 2 * ways * (layers + layer);
        let bias = n.concat(1, &[stacked(biases)?, stacked(biases + 1)?])?;
        let mut inputs = vec![Some(x), Some(stacked(first)?), Some(stacked(first + 1)?), Some(bias), lengths];
        for &state in initial.iter().take(2) {
            inputs.push(Some(n.slice(state, 0, [ways * layer], [ways * (layer + 1)])?));
        }
        let mut recurrence = Recurrence::usual(cell, direction);
        activation.inspect(|&function| recurrence.activations.fill(function));
        let outputs = n.node(Op::Recurrent(recurrence), &inputs)?;
        finals.iter_mut().zip(&outputs[1..]).for_each(|(states, &state)| states.push(state));
        x = n.reshape(n.move_axis(outputs[0], 1, 2)?, [0, 0, -1])?;
    }
    let states: Result<Vec<ValueId>> = finals.iter().map(|states| n.concat(0, states)).collect();
    Ok(vec![vec![x], Vec::new(), states?])
}
