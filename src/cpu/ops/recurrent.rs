//! RNN, GRU and LSTM layers. One GEMM covers the inputs of all time steps, and the state takes one or two more for each
//! step.

use std::ops::Range;

use super::call::OpCall;
use super::elementwise::cast;
use super::epilogue::Epilogue;
use super::gemm::GemmShape;
use super::gemm::Rhs;
use super::matrix::{Matrix, MatrixBatch};
use super::unary::Float;
use crate::collections::CollectSmall;
use crate::cpu::context::OpContext;
use crate::cpu::memory::{PooledBuffer, try_filled};
use crate::cpu::value::CpuValue;
use crate::error::{Result, ensure};
use crate::graph::{Cell, Direction, Recurrence, Unary};
use crate::tensor::{DType, Layout, WeightRole};

/// The weights `[K, N]` and the bias of some gates.
struct GateWeights<T> {
    weights: Rhs,
    bias: Vec<T>,
}

impl<T: Float> GateWeights<T> {
    /// Takes the `gates` of input 1 (`w`) or 2 (`r`).
    fn new(call: &OpCall, input: usize, direction: usize, gates: Range<usize>) -> Result<Self> {
        let all = call.input(input)?;
        let hidden = call.input(2)?.shape()[2];
        let first = gates.start * hidden;
        let count = gates.len() * hidden;
        let arrange = || Ok(all.slice(0, direction, 1).slice(1, first, count).permute(&[0, 2, 1]));
        let bias = match call.optional(3) {
            Some(bias) => bias.slice(0, direction, 1).slice(1, (input - 1) * all.shape()[1] + first, count).to_vec()?,
            None => try_filled(count, T::default())?,
        };
        let weights = match all.quantized_weights(WeightRole::Gates) {
            Some(matrix) => Rhs::Quantized { matrix: matrix.clone(), first_row: direction * all.shape()[1] + first },
            None => call.weight_cache.weights(call.cx, input, 2 * gates.start + direction, &arrange)?,
        };
        Ok(Self { weights, bias })
    }

    fn apply(&self, cx: OpContext, rows: Matrix<T>) -> Result<PooledBuffer<T>> {
        let gemm = GemmShape::single(rows.shape[0], rows.shape[1], self.bias.len());
        gemm.run(cx, &rows, &self.weights, &Epilogue::new(&self.bias, None, None))
    }
}

/// One direction of a layer.
struct RecurrentLayer<'a, T> {
    recurrence: &'a Recurrence,
    activations: &'a [Unary],
    hidden: usize,
    of_input: GateWeights<T>,
    of_state: GateWeights<T>,
    /// A GRU's candidate gate, if it multiplies the state after the reset.
    of_reset_state: Option<GateWeights<T>>,
    /// An LSTM's input, output and forget peepholes.
    peepholes: Option<Vec<T>>,
}

pub fn pack<T: Float>(call: &OpCall, recurrence: &Recurrence) -> Result<()> {
    (0..call.input(1)?.shape()[0])
        .try_for_each(|direction| RecurrentLayer::<T>::new(call, recurrence, direction).map(drop))
}

pub fn recurrent<T: Float>(call: &OpCall, recurrence: &Recurrence) -> Result<Vec<CpuValue>> {
    let cx = call.cx;
    let x = call.input(0)?;
    let steps = call.shape[0];
    let batch = call.shape[2];
    let hidden = call.shape[3];
    let x = x.reshape(cx, &[steps * batch, x.shape()[2]])?;
    let lengths = match call.optional(4) {
        Some(lengths) => cast(cx, lengths, DType::I64)?.to_vec()?,
        None => try_filled(batch, steps as i64)?,
    };
    for &length in &lengths {
        ensure!((0..=steps as i64).contains(&length), InvalidInput, "a length of {length} does not fit {steps} steps");
    }
    let initial = |index: usize| -> Result<PooledBuffer<T>> {
        let mut state = cx.allocate(&call.shape[1..])?;
        match call.optional(index) {
            Some(given) => state.copy_from_slice(given.dense(cx)?.span()?),
            None => state.fill(T::default()),
        }
        // A sequence with no steps ends in a state of zeros, as in ONNX Runtime.
        let rows = state.chunks_exact_mut(hidden).zip(lengths.iter().cycle());
        rows.filter(|(_, length)| **length == 0).for_each(|(row, _)| row.fill(T::default()));
        Ok(state)
    };
    let mut y = cx.allocate::<T>(call.shape)?;
    let mut h = initial(5)?;
    let mut c = initial(6)?;
    y.fill(T::default());

    let states = h.chunks_exact_mut(batch * hidden).zip(c.chunks_exact_mut(batch * hidden));
    for (direction, (h, c)) in states.enumerate() {
        let layer = RecurrentLayer::<T>::new(call, recurrence, direction)?;
        let mut gates = layer.of_input.apply(cx, MatrixBatch::new(&x)?.get(0))?;
        let backwards = recurrence.direction == Direction::Reverse || direction == 1;
        let width = layer.of_input.bias.len();
        for step in (0..steps).map(|step| if backwards { steps - 1 - step } else { step }) {
            let active: Vec<_> = (0..batch).filter(|&row| (step as i64) < lengths[row]).collect_small();
            layer.step(cx, &mut gates[step * batch * width..][..batch * width], h, c, &active)?;
            let y = &mut y[(step * call.shape[1] + direction) * batch * hidden..];
            for row in active.into_iter().map(|row| row * hidden..(row + 1) * hidden) {
                y[row.clone()].copy_from_slice(&h[row]);
            }
        }
    }
    let state = |state| CpuValue::new(state, Layout::dense(&call.shape[1..]));
    let outputs = [CpuValue::new(y, Layout::dense(call.shape)), state(h), state(c)];
    Ok(outputs.into_iter().take(if recurrence.cell == Cell::Lstm { 3 } else { 2 }).collect_small())
}

impl<'a, T: Float> RecurrentLayer<'a, T> {
    fn new(call: &OpCall, recurrence: &'a Recurrence, direction: usize) -> Result<Self> {
        let (gates, gates_of_state, activations) = match recurrence.cell {
            Cell::Rnn => (1, 1, 1),
            Cell::Gru { linear_before_reset } => (3, if linear_before_reset { 3 } else { 2 }, 2),
            Cell::Lstm => (4, 4, 3),
        };
        Ok(Self {
            recurrence,
            activations: &recurrence.activations[direction * activations..],
            hidden: call.input(2)?.shape()[2],
            of_input: GateWeights::new(call, 1, direction, 0..gates)?,
            of_state: GateWeights::new(call, 2, direction, 0..gates_of_state)?,
            of_reset_state: (gates_of_state < gates).then(|| GateWeights::new(call, 2, direction, 2..3)).transpose()?,
            peepholes: call.optional(7).map(|all| all.slice(0, direction, 1).to_vec()).transpose()?,
        })
    }

    fn activate(&self, which: usize, values: &mut [T]) {
        if let Some(clip) = self.recurrence.clip {
            values.iter_mut().for_each(|value| *value = value.clamped(T::from_float(-clip), T::from_float(clip)));
        }
        T::apply(self.activations[which], values);
    }

    /// Advances the `active` rows of `h` and `c`. `gates` holds what the input adds to each gate.
    fn step(&self, cx: OpContext, gates: &mut [T], h: &mut [T], c: &mut [T], active: &[usize]) -> Result<()> {
        let hidden = self.hidden;
        let width = self.of_input.bias.len();
        let state_width = self.of_state.bias.len();
        let shape = [h.len() / hidden, hidden];
        let of_state = self.of_state.apply(cx, Matrix::dense(h, shape))?;
        for &row in active {
            let gates = &mut gates[row * width..][..width];
            let of_state = &of_state[row * state_width..][..state_width];
            let h = &mut h[row * hidden..][..hidden];
            let c = &mut c[row * hidden..][..hidden];
            match self.recurrence.cell {
                Cell::Rnn => {
                    add(gates, of_state);
                    self.activate(0, gates);
                    h.copy_from_slice(gates);
                }
                Cell::Lstm => {
                    add(gates, of_state);
                    self.lstm(gates, h, c);
                }
                Cell::Gru { linear_before_reset } => {
                    let (control_gates, candidate) = gates.split_at_mut(2 * hidden);
                    add(control_gates, of_state);
                    self.activate(0, control_gates);
                    if linear_before_reset {
                        add_products(candidate, &control_gates[hidden..], &of_state[2 * hidden..]);
                    } else {
                        // A GRU has no cell state, so `c` holds the state after the reset.
                        c.fill(T::default());
                        add_products(c, &control_gates[hidden..], h);
                    }
                }
            }
        }
        if let Cell::Gru { .. } = self.recurrence.cell {
            let of_reset = self.of_reset_state.as_ref().map(|dense| dense.apply(cx, Matrix::dense(c, shape)));
            let of_reset = of_reset.transpose()?;
            for &row in active {
                let (control_gates, candidate) = gates[row * width..][..width].split_at_mut(2 * hidden);
                add(candidate, of_reset.as_ref().map_or(&[], |of_reset| &of_reset[row * hidden..]));
                self.activate(1, candidate);
                for ((h, candidate), update) in h[row * hidden..].iter_mut().zip(candidate).zip(control_gates) {
                    *h = (T::from_float(1.0) - *update) * *candidate + *update * *h;
                }
            }
        }
        Ok(())
    }

    fn lstm(&self, gates: &mut [T], h: &mut [T], c: &mut [T]) {
        let (control_gates, rest) = gates.split_at_mut(2 * self.hidden);
        let (input, output) = control_gates.split_at_mut(self.hidden);
        let (forget, cell) = rest.split_at_mut(self.hidden);
        let activate_gate = |gate: &mut [T], peephole: usize, c: &[T]| {
            add_products(gate, self.peepholes.as_ref().map_or(&[], |all| &all[peephole * self.hidden..]), c);
            self.activate(0, gate);
        };
        activate_gate(input, 0, c);
        activate_gate(forget, 2, c);
        self.activate(1, cell);
        c.iter_mut().zip(forget).for_each(|(c, forget)| *c = *c * *forget);
        add_products(c, input, cell);
        activate_gate(output, 1, c);
        // The cell state is not clipped on its way out, as in ONNX Runtime.
        h.copy_from_slice(c);
        T::apply(self.activations[2], h);
        h.iter_mut().zip(output).for_each(|(h, output)| *h = *h * *output);
    }
}

fn add<T: Float>(sums: &mut [T], terms: &[T]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum = *sum + *term);
}

fn add_products<T: Float>(sums: &mut [T], a: &[T], b: &[T]) {
    sums.iter_mut().zip(a).zip(b).for_each(|((sum, a), b)| *sum = *sum + *a * *b);
}
