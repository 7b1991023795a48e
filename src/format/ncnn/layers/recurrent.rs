//! Recurrent layers: RNN, GRU and LSTM. The input is `[steps, features]`, and a state is `[directions, size]`.

use super::lowering::LayerTable;
use super::lowering::Lowering::Many;
use crate::collections::CollectSmall;
use crate::error::{Result, ensure};
use crate::format::ncnn::layer::NcnnLayer;
use crate::graph::{Cell, Direction, Op, Recurrence, ValueId};
use crate::tensor::DType;

pub const LAYERS: LayerTable = &[
    ("GRU", Many(|l| recurrent(l, &GRU))),
    ("LSTM", Many(|l| recurrent(l, &LSTM))),
    ("RNN", Many(|l| recurrent(l, &RNN))),
];

/// The order in which ncnn stores the gates and biases of a cell.
struct GateLayout {
    cell: Cell,
    /// The position in the file of each gate, in the order of the graph's operator.
    gates: &'static [i64],
    /// The position in the file of each input bias and then each state bias. The position `stored_biases` means zero.
    biases: &'static [i64],
    stored_biases: usize,
}

const RNN: GateLayout = GateLayout { cell: Cell::Rnn, gates: &[0], biases: &[0, 1], stored_biases: 1 };
const GRU: GateLayout = GateLayout {
    cell: Cell::Gru { linear_before_reset: true },
    gates: &[1, 0, 2],
    biases: &[1, 0, 2, 4, 4, 3],
    stored_biases: 4,
};
const LSTM: GateLayout =
    GateLayout { cell: Cell::Lstm, gates: &[0, 2, 1, 3], biases: &[0, 2, 1, 3, 4, 4, 4, 4], stored_biases: 4 };

/// The weights of one direction, as the operator takes them.
struct DirectionWeights {
    input: ValueId,
    state: ValueId,
    bias: ValueId,
    /// `[1, outputs, hidden]`, for an LSTM whose output is narrower than its cell.
    projection: Option<ValueId>,
}

fn recurrent(l: &NcnnLayer, layout: &GateLayout) -> Result<Vec<ValueId>> {
    use Direction::{Forward, Reverse};
    // In an int8 layer ncnn quantises the input and the state too. Here they stay floats.
    let is_int8 = l.params.flag(8)?;
    let directions = l.params.choice(2, 0, &[&[Forward][..], &[Reverse], &[Forward, Reverse]])?;
    let count = directions.len();
    let gates = layout.gates.len();
    let outputs = l.params.positive(0)?;
    let is_lstm = layout.cell == Cell::Lstm;
    let hidden = if is_lstm { l.params.at_least(1, 3, outputs)? } else { outputs };
    let states = if is_lstm { 2 } else { 1 };
    let features = l.weights_per(1, &[count, gates, hidden])?;
    let input = l.weights_or_codes(&[count * gates * hidden, features], is_int8)?;
    let bias = l.tagged_weights(&[count, layout.stored_biases, hidden])?;
    let bias = l.pad_axis(bias, 1, [l.literal([0]), l.literal([1])], 0.0)?;
    let state = l.weights_or_codes(&[count * gates * hidden, outputs], is_int8)?;
    let projection = (hidden != outputs).then(|| l.tagged_weights(&[count, outputs, hidden])).transpose()?;
    let by_gate = |stored| {
        let rows = if is_int8 { l.with_next_scales(stored, 0, count * gates * hidden)? } else { stored };
        l.reshape(rows, [count as i64, gates as i64, hidden as i64, -1])
    };
    let input = by_gate(input)?;
    let state = by_gate(state)?;

    let given = l.input_count();
    ensure!(given == 1 || given == 1 + states, InvalidModel, "it takes 1 or {} inputs, not {given}", 1 + states);
    let blobs = l.all_inputs()?.iter().map(|&blob| l.with_dims(blob, 2)).collect_small::<Result<Vec<_>>>()?;
    let blobs =
        l.same_batch(&blobs)?.into_iter().map(|blob| l.transpose(blob, [1, 0, 2])).collect_small::<Result<Vec<_>>>()?;
    let mut results = Vec::new();
    for (index, &direction) in (0..).zip(directions) {
        let own = |both| l.slice(both, 0, [index], [index + 1]);
        let matrix = |both| {
            let reordered = l.gather(own(both)?, 1, layout.gates.to_vec())?;
            l.reshape(reordered, [1, (gates * hidden) as i64, -1])
        };
        let bias = l.reshape(l.gather(own(bias)?, 1, layout.biases.to_vec())?, [1, -1])?;
        let weights = DirectionWeights {
            input: matrix(input)?,
            state: matrix(state)?,
            bias,
            projection: projection.map(own).transpose()?,
        };
        let initial_states = blobs[1..].iter().map(|&both| own(both)).collect_small::<Result<Vec<_>>>()?;
        results.push(run_direction(l, layout, direction, weights, blobs[0], initial_states)?);
    }
    // The directions are concatenated along the features in the output, and along the first axis in a state.
    let top = |index: usize| {
        let parts: Vec<_> = results.iter().map(|result| result[index]).collect_small();
        l.transpose(l.concat(if index == 0 { 2 } else { 0 }, &parts)?, [1, 0, 2])
    };
    let top_count = if l.top_count == 1 { 1 } else { 1 + states };
    (0..top_count).map(top).collect_small()
}

/// Runs one direction over `x [steps, N, features]`. Returns the output `[steps, N, size]` and each state
/// `[1, N, size]`.
fn run_direction(
    l: &NcnnLayer,
    layout: &GateLayout,
    direction: Direction,
    weights: DirectionWeights,
    mut x: ValueId,
    initial_states: Vec<ValueId>,
) -> Result<Vec<ValueId>> {
    let DirectionWeights { mut input, mut state, bias, projection } = weights;
    let mut h = initial_states.first().copied();
    let c = initial_states.get(1).copied();
    if let Some(projection) = projection {
        // The operator carries the state unprojected. An initial state is already projected, so it is fed as extra
        // features of the first step instead.
        if let Some(h) = h.take() {
            let start = if direction == Direction::Forward { l.literal([0]) } else { l.sub(l.dim(x, 0)?, 1)? };
            let is_first_step = l.equal(l.iota_along(x, 0)?, start)?;
            let once = l.mul(l.cast(is_first_step, DType::F32)?, h)?;
            x = l.concat(2, &[x, once])?;
            input = l.concat(2, &[input, state])?;
        }
        state = l.matmul(state, projection)?;
    }
    let op = Op::Recurrent(Recurrence::usual(layout.cell, direction));
    let operands = [Some(x), Some(input), Some(state), Some(bias), None, h, c];
    let mut results = l.add_node(op, &operands[..6 + usize::from(c.is_some())])?;
    results[0] = l.squeeze(results[0], [1])?;
    if let Some(projection) = projection {
        for result in &mut results[..2] {
            *result = l.matmul(*result, l.move_axis(projection, 1, 2)?)?;
        }
    }
    Ok(results)
}
