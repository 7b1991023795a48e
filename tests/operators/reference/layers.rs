//! Matmuls, normalisations, attention and recurrent layers.

use vkserve::testing::graph::{Binary, Cell, Direction, Recurrence, Reduction, Unary};

use super::Inputs;
use super::array::{Array, Number, broadcast};
use super::elementwise::{binary, of_float, select, unary};
use super::reduction::reduce;
use super::shaping::transpose;

fn scalar(value: f64) -> Array {
    Array::of_floats(&[], |_| value)
}

/// Integers are summed in f64 too, which is exact for sums below 2^53.
pub fn matmul(a: &Array, b: &Array) -> Array {
    let left = if a.rank() == 1 { a.reshaped(&[1, a.shape[0]]) } else { a.clone() };
    let right = if b.rank() == 1 { b.reshaped(&[b.shape[0], 1]) } else { b.clone() };
    let (left_batch, &[rows, depth]) = left.shape.split_last_chunk().unwrap();
    let (right_batch, &[_, columns]) = right.shape.split_last_chunk().unwrap();
    let mut shape = broadcast(left_batch, right_batch);
    let batch_rank = shape.len();
    let left_values = left.floats();
    let right_values = right.floats();
    let [left_number, right_number] = [left_batch, right_batch].map(|batch| Array::of_floats(batch, |_| 0.0));
    let product = Array::from_fn(a.dtype, &[&shape[..], &[rows, columns]].concat(), |at| {
        let batch = &at[..batch_rank];
        let row = at[batch_rank];
        let column = at[batch_rank + 1];
        let row = &left_values[(left_number.position(batch) * rows + row) * depth..][..depth];
        let matrix = &right_values[right_number.position(batch) * depth * columns..];
        let mut sum = 0.0;
        let mut k = 0;
        while k < depth {
            sum += row[k] * matrix[k * columns + column];
            k += 1;
        }
        Number::Float(sum).cast(a.dtype)
    });
    shape.extend((a.rank() > 1).then_some(rows).into_iter().chain((b.rank() > 1).then_some(columns)));
    product.reshaped(&shape)
}

pub fn softmax(x: &Array, axis: usize, log: bool) -> Array {
    let over_axis = |x: &Array, kind| reduce(x, Some(vec![axis as i64]), kind, true);
    let shifted = binary(Binary::Sub, x, &over_axis(x, Reduction::Max));
    let logs =
        binary(Binary::Sub, &shifted, &unary(Unary::Log, &over_axis(&unary(Unary::Exp, &shifted), Reduction::Sum)));
    if log { logs } else { unary(Unary::Exp, &logs) }
}

pub fn normalize(inputs: &Inputs, axes: &[isize], epsilon: f32, center: bool) -> Array {
    let mean = |x: &Array| reduce(x, Some(axes.iter().map(|&axis| axis as i64).collect()), Reduction::Mean, true);
    let x = if center { binary(Binary::Sub, &inputs[0], &mean(&inputs[0])) } else { inputs[0].clone() };
    let variance = mean(&binary(Binary::Mul, &x, &x));
    Array::of_floats(&x.shape, |at| {
        let term = |index: usize, default: f64| inputs.get(index).map_or(default, |term| term.float(at));
        x.float(at) / (variance.float(at) + f64::from(epsilon)).sqrt() * term(1, 1.0) + term(2, 0.0)
    })
}

pub fn attention(inputs: &Inputs, scale: f32, zero_masked_rows: bool) -> Array {
    let mut order: Vec<_> = (0..inputs[1].rank()).collect();
    order.swap(inputs[1].rank() - 2, inputs[1].rank() - 1);
    let scores = binary(Binary::Mul, &matmul(&inputs[0], &transpose(&inputs[1], &order)), &scalar(scale.into()));
    let scores = binary(Binary::Add, &scores, inputs.get(3).unwrap_or(&scalar(0.0)));
    let mut weights = softmax(&scores, scores.rank() - 1, false);
    if zero_masked_rows {
        let highest = reduce(&scores, Some(vec![-1]), Reduction::Max, true);
        weights = select(&binary(Binary::Equal, &highest, &scalar(f64::NEG_INFINITY)), &scalar(0.0), &weights);
    }
    matmul(&weights, &inputs[2])
}

pub fn varlen_attention(inputs: &Inputs, scale: f32) -> Array {
    let [queries, heads, depth] = inputs[0].shape[..] else { unreachable!() };
    let [_, kv_heads, width] = inputs[2].shape[..] else { unreachable!() };
    let ranges = inputs[3].integers();
    let mut results = Vec::new();
    for (query, head) in (0..queries).flat_map(|query| (0..heads).map(move |head| (query, head))) {
        let kv_head = head / (heads / kv_heads);
        let keys = ranges[2 * query] as usize..ranges[2 * query + 1] as usize;
        let weight = |key: usize| {
            let term = |at| inputs[0].float(&[query, head, at]) * inputs[1].float(&[key, kv_head, at]);
            let bias = inputs.get(4).map_or(0.0, |bias| {
                bias.float(&[head, (key + bias.shape[1] / 2).saturating_sub(query).min(bias.shape[1] - 1)])
            });
            (f64::from(scale) * (0..depth).map(term).sum::<f64>() + bias).exp()
        };
        let weights: Vec<_> = keys.clone().map(weight).collect();
        let total: f64 = weights.iter().sum();
        let term = |at, (key, weight): (usize, &f64)| weight / total * inputs[2].float(&[key, kv_head, at]);
        results.extend((0..width).map(|at| keys.clone().zip(&weights).map(|pair| term(at, pair)).sum::<f64>()));
    }
    Array::of_floats(&[queries, heads, width], |at| results[(at[0] * heads + at[1]) * width + at[2]])
}

pub fn recurrent(inputs: &Inputs, recurrence: &Recurrence) -> Vec<Array> {
    let steps = inputs[0].shape[0];
    let batch = inputs[0].shape[1];
    let directions = inputs[2].shape[0];
    let hidden = inputs[2].shape[2];
    let zeros = Array::of_floats(&[directions, batch, hidden], |_| 0.0);
    let mut outputs = vec![Array::of_floats(&[steps, directions, batch, hidden], |_| 0.0), zeros.clone(), zeros];
    for (direction, row) in (0..directions).flat_map(|direction| (0..batch).map(move |row| (direction, row))) {
        let initial = |index, unit| inputs.get(index).map_or(0.0, |state| state.float(&[direction, row, unit]));
        let [mut h, mut c] = [5, 6].map(|index| (0..hidden).map(|unit| initial(index, unit)).collect::<Vec<_>>());
        let mut times: Vec<_> = (0..inputs.integers(4).map_or(steps, |lengths| lengths[row] as usize)).collect();
        if recurrence.direction == Direction::Reverse || direction == 1 {
            times.reverse();
        }
        for time in times {
            let x: Vec<_> = inputs[0].line(&[time, row, 0], 2).into_iter().map(Number::float).collect();
            (h, c) = step(inputs, recurrence, direction, [&x, &h, &c]);
            for (output, state) in outputs.iter_mut().zip([&h, &h, &c]) {
                let start = output.position(&[time, direction, row, 0]);
                output.values.splice(start..start + hidden, state.iter().copied().map(Number::Float));
            }
        }
    }
    outputs
}

/// The next `h` and `c` of one sequence.
fn step(inputs: &Inputs, recurrence: &Recurrence, direction: usize, [x, h, c]: [&[f64]; 3]) -> (Vec<f64>, Vec<f64>) {
    let hidden = h.len();
    let rows = inputs[1].shape[1];
    let functions = recurrence.activations.chunks(recurrence.activations.len() / inputs[1].shape[0]).nth(direction);
    let functions = functions.unwrap();
    let clip = recurrence.clip.map_or(f64::INFINITY, f64::from);
    let activate = |which: usize, value: f64| of_float(functions[which], value.clamp(-clip, clip));
    let entry = |index: usize, at: usize| inputs.get(index).map_or(0.0, |vector| vector.float(&[direction, at]));
    // Input 1 or 2 times `vector`, plus its half of the bias.
    let affine = |input: usize, gate: usize, unit: usize, vector: &[f64]| {
        let row = gate * hidden + unit;
        let terms = vector.iter().enumerate().map(|(k, value)| value * inputs[input].float(&[direction, row, k]));
        terms.sum::<f64>() + entry(3, (input - 1) * rows + row)
    };
    let gate = |gate: usize, unit: usize| affine(1, gate, unit, x) + affine(2, gate, unit, h);
    let next = |unit: usize| match recurrence.cell {
        Cell::Rnn => (activate(0, gate(0, unit)), 0.0),
        Cell::Gru { linear_before_reset } => {
            let update = activate(0, gate(0, unit));
            let reset = |unit| activate(0, gate(1, unit));
            let of_state = if linear_before_reset {
                reset(unit) * affine(2, 2, unit, h)
            } else {
                affine(2, 2, unit, &(0..hidden).map(|unit| reset(unit) * h[unit]).collect::<Vec<_>>())
            };
            ((1.0 - update) * activate(1, affine(1, 2, unit, x) + of_state) + update * h[unit], 0.0)
        }
        Cell::Lstm => {
            let peeping = |which: usize, c: f64| activate(0, gate(which, unit) + entry(7, which * hidden + unit) * c);
            let cell = peeping(2, c[unit]) * c[unit] + peeping(0, c[unit]) * activate(1, gate(3, unit));
            (peeping(1, cell) * of_float(functions[2], cell), cell)
        }
    };
    (0..hidden).map(next).unzip()
}
