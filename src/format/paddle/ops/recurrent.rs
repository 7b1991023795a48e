//! Recurrent layers: RNN, GRU and LSTM.

use super::lowering::Lowering::Many;
use super::lowering::OperatorTable;
use crate::collections::CollectSmall;
use crate::error::{Result, ensure};
use crate::format::paddle::node::PaddleNode;
use crate::format::paddle::scope::TensorLists;
use crate::graph::{Cell, Direction, Op, Recurrence, Unary};
use crate::tensor::DType;

pub const OPERATORS: OperatorTable =
    &[("rnn", "Input PreState WeightList SequenceLength DropoutState > Out DropoutState State", Many(rnn))];

#[derive(Clone, Copy)]
struct RnnMode {
    cell: Cell,
    /// The activation, if it is not the cell's default.
    activation: Option<Unary>,
    /// The position in Paddle's weights of each gate, in the order of the graph's operator.
    gates: &'static [i64],
}

const MODES: [(&str, RnnMode); 4] = [
    ("RNN_TANH", RnnMode { cell: Cell::Rnn, activation: None, gates: &[0] }),
    ("RNN_RELU", RnnMode { cell: Cell::Rnn, activation: Some(Unary::Relu), gates: &[0] }),
    ("GRU", RnnMode { cell: Cell::Gru { linear_before_reset: true }, activation: None, gates: &[1, 0, 2] }),
    ("LSTM", RnnMode { cell: Cell::Lstm, activation: None, gates: &[0, 3, 1, 2] }),
];

/// A stack of layers over `[T,N,I]`. The weights are those of the input and of the state, for each layer and direction,
/// and then the biases in the same order.
fn rnn(n: &PaddleNode) -> Result<TensorLists> {
    // The weights give the sizes, and dropout serves training.
    n.ignore_attributes("input_size|hidden_size|dropout_prob");
    n.computed(4);
    let RnnMode { cell, activation, gates } = n.choice("mode", &MODES)?;
    let layers = n.positive("num_layers", 1)?;
    let direction = if n.flag("is_bidirec", false)? { Direction::Both } else { Direction::Forward };
    let ways = if direction == Direction::Both { 2 } else { 1 };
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
        n.stack(
            0,
            &(0..ways).map(|way| reorder(weights[(first + 2 * way) as usize])).collect_small::<Result<Vec<_>>>()?,
        )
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
        if let Some(function) = activation {
            recurrence.activations.fill(function);
        }
        let outputs = n.add_node(Op::Recurrent(recurrence), &inputs)?;
        for (states, &state) in finals.iter_mut().zip(&outputs[1..]) {
            states.push(state);
        }
        x = n.reshape(n.move_axis(outputs[0], 1, 2)?, [0, 0, -1])?;
    }
    let states = finals.iter().map(|states| n.concat(0, states)).collect_small::<Result<Vec<_>>>()?;
    Ok(vec![vec![x], Vec::new(), states])
}
