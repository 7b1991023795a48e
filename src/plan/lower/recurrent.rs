//! RNN, GRU and LSTM layers. One matmul computes the input gates of all time steps, and a chain of short kernels then
//! carries the state through time.

use super::matmul::{GemmEpilogue, swap_last_axes};
use super::quantized::LayerWeights;
use crate::collections::CollectSmall;
use crate::error::{Result, ensure};
use crate::graph::{Cell, Direction, Recurrence};
use crate::plan::node_builder::NodeBuilder;
use crate::plan::{Kernel, RecurrentPasses, Region, Storage, View};
use crate::tensor::Layout;

/// The passes that one plan step runs, if a workgroup holds the whole state. Submissions can be cut only between plan
/// steps.
const PASSES_PER_STEP: usize = 64;
/// The most steps that one direction may add to a plan.
const MAX_CHAIN_LENGTH: usize = 1 << 14;
/// The positions of the hidden state, an LSTM's cell state, and the output among the four numbers of a unit.
const STATE: usize = 0;
const CELL_STATE: usize = 1;
const OUTPUT: usize = 3;

/// The inputs of a layer that may be absent.
pub struct OptionalInputs<'a> {
    pub bias: Option<&'a View>,
    pub lengths: Option<&'a View>,
    pub initial_state: Option<&'a View>,
    pub initial_cell_state: Option<&'a View>,
    pub peepholes: Option<&'a View>,
}

impl NodeBuilder<'_> {
    pub(super) fn recurrent(
        &mut self,
        recurrence: &Recurrence,
        x: &View,
        [w, r]: [LayerWeights; 2],
        optional: &OptionalInputs,
    ) -> Result<Vec<View>> {
        let [steps, batch, features] = x.sizes();
        let [directions, gate_width, hidden] = [0, 1, 2].map(|axis| r.shape()[axis]);
        ensure!(
            hidden <= RecurrentPasses::MAX_HIDDEN,
            Unsupported,
            "its state is wider than {}",
            RecurrentPasses::MAX_HIDDEN
        );
        let passes_per_time_step = 1 + usize::from(recurrence.cell == Cell::Gru { linear_before_reset: false });

        let all_gates = [steps, batch, directions * gate_width];
        let input_gates = match w {
            LayerWeights::Floats(w) => {
                let w = self.reshape(w, &[directions * gate_width, features])?;
                self.matmul(x, &swap_last_axes(&w), &GemmEpilogue::none(&all_gates))?
            }
            LayerWeights::Quantized(w) => self.quantized_matmul(x, w, &GemmEpilogue::none(&all_gates))?,
        };
        let input_gates = self.reshape(&input_gates, &[steps * batch, directions * gate_width])?;
        let r = match r {
            LayerWeights::Floats(r) => {
                let r = self.reshape(r, &[directions, gate_width / hidden, hidden, hidden])?;
                // The gates of one unit lie side by side, padded to four, so that the kernel reads them in one load.
                let by_unit =
                    Layout { strides: vec![4 * hidden * hidden, 1, 4, 4 * hidden], ..Layout::dense(r.shape()) };
                self.relayout(&r, by_unit, self.config.storage)?
            }
            LayerWeights::Quantized(r) => r.words.clone(),
        };
        let mut dense = |view: Option<&View>| view.map(|view| self.bias(view, view.shape())).transpose();
        let bias = dense(optional.bias)?;
        let peepholes = dense(optional.peepholes)?;
        let lengths = optional.lengths.map(|lengths| self.in_device_memory(lengths)).transpose()?;

        // For each output (all hidden states, the last one, and an LSTM's last cell state), the part of each direction.
        let mut outputs = vec![Vec::new(); if recurrence.cell == Cell::Lstm { 3 } else { 2 }];
        for (direction, functions) in
            recurrence.activations.chunks(recurrence.activations.len() / directions).enumerate()
        {
            let of_direction = |view: Option<&View>| view.map(|view| view.slice(0, direction, 1));
            let passes = RecurrentPasses {
                cell: recurrence.cell,
                activations: [0, 1, 2].map(|at| functions.get(at).copied()),
                clip: recurrence.clip.unwrap_or(f32::INFINITY),
                backwards: recurrence.direction == Direction::Reverse || direction == 1,
                first: 0,
            };
            let operands = [
                Some(input_gates.slice(1, direction * gate_width, gate_width)),
                of_direction(Some(&r)),
                of_direction(bias.as_ref()),
                lengths.clone(),
                of_direction(peepholes.as_ref()),
            ];
            let history = self.emit_passes(
                passes,
                [steps * passes_per_time_step, batch, hidden],
                [optional.initial_state, optional.initial_cell_state].map(of_direction),
                &operands,
            )?;

            let first = if passes.backwards { 0 } else { passes_per_time_step };
            let last = if passes.backwards { 0 } else { steps * passes_per_time_step };
            let y = history.with(history.layout.slice(0, first, steps, passes_per_time_step)).slice(3, OUTPUT, 1);
            outputs[0].push(y.permute(&[0, 3, 1, 2]));
            for (parts, component) in outputs[1..].iter_mut().zip([STATE, CELL_STATE]) {
                parts.push(history.slice(0, last, 1).slice(3, component, 1).permute(&[0, 1, 2]));
            }
        }
        let join = |parts: &Vec<View>| {
            let mut shape = parts[0].shape().to_vec();
            let axis = parts[0].layout.rank() - 3;
            shape[axis] = directions;
            self.concat(&parts.iter().collect_small::<Vec<_>>(), axis, &shape)
        };
        outputs.iter().map(join).collect_small()
    }

    /// Emits `count` passes. Returns the state before and after each, `[count + 1, batch, hidden, 4]`, in order of
    /// time.
    fn emit_passes(
        &mut self,
        passes: RecurrentPasses,
        [count, batch, hidden]: [usize; 3],
        [state, cell_state]: [Option<View>; 2],
        operands: &[Option<View>],
    ) -> Result<View> {
        let passes_per_step = if hidden <= RecurrentPasses::MAX_WORKGROUP_HIDDEN { PASSES_PER_STEP } else { 1 };
        ensure!(
            count.div_ceil(passes_per_step) <= MAX_CHAIN_LENGTH,
            Unsupported,
            "its sequence is too long for one plan"
        );
        let history = self.reserve(Region::Arena, Storage::F32, Layout::dense(&[count + 1, batch, hidden, 4]))?;
        let entries = |first: usize, len: usize| {
            history.slice(0, if passes.backwards { count + 1 - first - len } else { first }, len)
        };
        let zero = self.zeros(&[])?;
        // The first entry holds the initial states, and zeros in its other components.
        for (given, component, len) in [(state, STATE, 1), (cell_state, CELL_STATE, 1), (None, CELL_STATE + 1, 2)] {
            self.copy(given.as_ref().unwrap_or(&zero), &entries(0, 1).slice(3, component, len).permute(&[3, 0, 1, 2]))?;
        }
        for first in (0..count).step_by(passes_per_step) {
            let kernel = Kernel::Recurrent(RecurrentPasses { first, ..passes });
            let result = entries(first + 1, passes_per_step.min(count - first));
            self.emit(kernel, result, [&[Some(entries(first, 1))], operands].concat())?;
        }
        Ok(history)
    }
}
