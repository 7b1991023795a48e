//! Recurrent layers. The input is `[steps, features]`, and a state `[directions, size]`.

use super::Lowering::Many;
use super::Table;
use crate::error::{Result, ensure};
use crate::format::ncnn::layer::Layer;
use crate::graph::{Cell, Direction, Op, Recurrence, ValueId};
use crate::tensor::DType;

pub const LAYERS: Table = &[
    ("GRU", Many(|l| recurrent(l, &GRU))),
    ("LSTM", Many(|l| recurrent(l, &LSTM))),
    ("RNN", Many(|l| recurrent(l, &RNN))),
];

struct Kind {
    cell: Cell,
    /// For each of the operator's gates, its place in the file.
    gates: &'static [i64],
    /// The same for the operator's biases: those of the input, then those of the state. One past the last is zero.
    biases: &'static [i64],
    stored_biases: usize,
}

const RNN: Kind = Kind { cell: Cell::Rnn, gates: &[0], biases: &[0, 1], stored_biases: 1 };
const GRU: Kind = Kind {
    cell: Cell::Gru { linear_before_reset: true },
    gates: &[1, 0, 2],
    biases: &[1, 0, 2, 4, 4, 3],
    stored_biases: 4,
};
const LSTM: Kind = Kind { cell: Cell::Lstm, gates: &[0, 2, 1, 3], biases: &[0, 2, 1, 3, 4, 4, 4, 4], stored_biases: 4 };

/// The weights of one direction, as the operator takes them.
struct Weights {
    input: ValueId,
    state: ValueId,
    bias: ValueId,
    /// `[1, outputs, hidden]`, for an LSTM whose output is narrower than its cell.
    projection: Option<ValueId>,
}

fn recurrent(l: &Layer, kind: &Kind) -> Result<Vec<ValueId>> {
    use Direction::{Forward, Reverse};
    l.refuse_int8(8)?;
    let directions = l.params.choice(2, 0, &[&[Forward][..], &[Reverse], &[Forward, Reverse]])?;
    let count = directions.len();
    let gates = kind.gates.len();
    let outputs = l.params.positive(0)?;
    let (hidden, states) = if kind.cell == Cell::Lstm { (l.params.at_least(1, 3, outputs)?, 2) } else { (outputs, 1) };
    let input = l.tagged(&[count, gates, hidden, l.weights_per(1, &[count, gates, hidden])?])?;
    let bias = l.pad_axis(l.tagged(&[count, kind.stored_biases, hidden])?, 1, [l.value([0]), l.value([1])], 0.0)?;
    let state = l.tagged(&[count, gates, hidden, outputs])?;
    let projection = (hidden != outputs).then(|| l.tagged(&[count, outputs, hidden])).transpose()?;

    let given = l.input_count();
    ensure!(given == 1 || given == 1 + states, InvalidModel, "it takes 1 or {} inputs, not {given}", 1 + states);
    let blobs = l.all_inputs()?.iter().map(|&blob| l.with_dims(blob, 2)).collect::<Result<Vec<_>>>()?;
    let blobs =
        l.same_batch(&blobs)?.into_iter().map(|blob| l.transpose(blob, [1, 0, 2])).collect::<Result<Vec<_>>>()?;
    let run = |(index, &direction): (i64, &Direction)| {
        let own = |both| l.slice(both, 0, [index], [index + 1]);
        let matrix = |both| l.reshape(l.gather(own(both)?, 1, kind.gates.to_vec())?, [1, (gates * hidden) as i64, -1]);
        let bias = l.reshape(l.gather(own(bias)?, 1, kind.biases.to_vec())?, [1, -1])?;
        let weights = Weights {
            input: matrix(input)?,
            state: matrix(state)?,
            bias,
            projection: projection.map(own).transpose()?,
        };
        run(l, kind, direction, weights, blobs[0], blobs[1..].iter().map(|&both| own(both)).collect::<Result<_>>()?)
    };
    let results = (0..).zip(directions).map(run).collect::<Result<Vec<_>>>()?;
    // The directions lie side by side in the output, and one above the other in a state.
    let top = |index: usize| {
        let parts: Vec<_> = results.iter().map(|result| result[index]).collect();
        l.transpose(l.concat(if index == 0 { 2 } else { 0 }, &parts)?, [1, 0, 2])
    };
    (0..if l.top_count == 1 { 1 } else { 1 + states }).map(top).collect()
}

/// Runs one direction over `x [steps, N, features]`. Gives the output `[steps, N, size]` and each state `[1, N, size]`.
fn run(
    l: &Layer,
    kind: &Kind,
    direction: Direction,
    weights: Weights,
    mut x: ValueId,
    first: Vec<ValueId>,
) -> Result<Vec<ValueId>> {
    let Weights { mut input, mut state, bias, projection } = weights;
    let mut h = first.first().copied();
    let c = first.get(1).copied();
    if let Some(projection) = projection {
        // The operator carries the state unprojected. A given one has no such form, so it joins the first step's input.
        if let Some(h) = h.take() {
            let start = if direction == Direction::Forward { l.value([0]) } else { l.sub(l.dim(x, 0)?, 1)? };
            let once = l.mul(l.cast(l.equal(l.positions(x, 0)?, start)?, DType::F32)?, h)?;
            x = l.concat(2, &[x, once])?;
            input = l.concat(2, &[input, state])?;
        }
        state = l.matmul(state, projection)?;
    }
    let op = Op::Recurrent(Recurrence::usual(kind.cell, direction));
    let operands = [Some(x), Some(input), Some(state), Some(bias), None, h, c];
    let mut results = l.node(op, &operands[..6 + usize::from(c.is_some())])?;
    results[0] = l.squeeze(results[0], [1])?;
    if let Some(projection) = projection {
        for result in &mut results[..2] {
            *result = l.matmul(*result, l.move_axis(projection, 1, 2)?)?;
        }
    }
    Ok(results)
}
