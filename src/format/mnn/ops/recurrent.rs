//! RNN, GRU and LSTM as single operators, which the converter writes only on request. `recurrent_loop` handles its
//! default.

use super::lowering::Lowering::Many;
use super::lowering::OperatorTable;
use crate::collections::CollectSmall;
use crate::error::{Result, ensure};
use crate::format::builder::END;
use crate::format::mnn::node::MnnNode;
use crate::graph::{Cell, Direction, Op, Recurrence, ValueId};

pub const OPERATORS: OperatorTable = &[
    ("LSTM", Many(|n| summed_biases(n, Cell::Lstm))),
    ("RNN", Many(|n| summed_biases(n, Cell::Rnn))),
    ("RNNSequenceGRU", Many(gru)),
];

fn direction(is_both: bool) -> Direction {
    if is_both { Direction::Both } else { Direction::Forward }
}

/// The operands are those of ONNX, except that the two biases are summed and there are no sequence lengths.
fn summed_biases(n: &MnnNode, cell: Cell) -> Result<Vec<ValueId>> {
    ensure!(n.input_count() > 3, Unsupported, "Caffe's form is not supported");
    let weights = n.input(1)?;
    let bias = n.input(3)?;
    let bias = n.pad_axis(bias, 1, [n.literal([0]), n.dim(bias, 1)?], 0.0)?;
    let mut inputs = vec![Some(n.input(0)?), Some(weights), Some(n.input(2)?), Some(bias), None];
    inputs.extend((4..n.input_count().min(7)).filter_map(|index| n.optional(index)).map(Some));
    n.add_node(Op::Recurrent(Recurrence::usual(cell, direction(n.required_size(weights, 0)? == 2))), &inputs)
}

/// Each direction has five operands: the matrix and bias of the gates, those of the candidate, and the bias of the
/// state. A matrix has the rows for the input first, and then those for the state.
fn gru(n: &MnnNode) -> Result<Vec<ValueId>> {
    let units = n.params.int(0, 0)?;
    let is_both = n.params.flag(1)?;
    let firsts = if is_both { &[1, 6][..] } else { &[1] };
    let joined = |axis, parts: &[usize]| {
        let one =
            |&first| n.concat(axis, &parts.iter().map(|part| n.input(first + part)).collect_small::<Result<Vec<_>>>()?);
        n.stack(0, &firsts.iter().map(one).collect_small::<Result<Vec<_>>>()?)
    };
    let matrices = n.transpose(joined(1, &[0, 2])?, [0, 2, 1])?;
    let weights = n.slice(matrices, 2, [0], [-units])?;
    let recurrent = n.slice(matrices, 2, [-units], [END])?;
    let bias = n.reshape(joined(-1, &[1, 3, 4])?, [0, -1])?;
    let state = n.optional(1 + 5 * firsts.len());
    let op = Op::Recurrent(Recurrence::usual(Cell::Gru { linear_before_reset: n.params.flag(2)? }, direction(is_both)));
    let results = n.add_node(op, &[Some(n.input(0)?), Some(weights), Some(recurrent), Some(bias), None, state])?;
    Ok(results[usize::from(!n.params.flag(3)?)..].to_vec())
}
