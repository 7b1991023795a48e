//! Recurrent layers. One product covers the inputs of every step, and a chain of short kernels then carries the state.

use super::product::{Epilogue, swap_last_axes};
use crate::error::{Result, ensure};
use crate::graph::{Cell, Direction, Recurrence};
use crate::plan::builder::Builder;
use crate::plan::{Kernel, Passes, Region, Storage, View};
use crate::tensor::Layout;

/// The passes of a narrow layer in one step of the plan. Submissions can be cut only between steps.
const RUN: usize = 64;
/// The most steps that one direction may add to a plan.
const LONGEST_CHAIN: usize = 1 << 14;
/// Which of a unit's four numbers are its state, an LSTM's cell state, and its output.
const STATE: usize = 0;
const CELL_STATE: usize = 1;
const OUTPUT: usize = 3;

/// The inputs of a layer that may be absent.
pub struct Extras<'a> {
    pub bias: Option<&'a View>,
    pub lengths: Option<&'a View>,
    pub states: [Option<&'a View>; 2],
    pub peepholes: Option<&'a View>,
}

impl Builder {
    pub(super) fn recurrent(
        &mut self,
        recurrence: &Recurrence,
        [x, w, r]: [&View; 3],
        extras: &Extras,
    ) -> Result<Vec<View>> {
        let [steps, batch, features] = [0, 1, 2].map(|axis| x.shape()[axis]);
        let [directions, width, hidden] = [0, 1, 2].map(|axis| r.shape()[axis]);
        ensure!(hidden <= Passes::WIDEST, Unsupported, "its state is wider than {}", Passes::WIDEST);
        let per_step = 1 + usize::from(recurrence.cell == Cell::Gru { linear_before_reset: false });

        let w = self.reshape(w, &[directions * width, features])?;
        let of_input = self.matmul(x, &swap_last_axes(&w), &Epilogue::none(&[steps, batch, directions * width]))?;
        let of_input = self.reshape(&of_input, &[steps * batch, directions * width])?;
        let r = self.reshape(r, &[directions, width / hidden, hidden, hidden])?;
        let by_unit = Layout { strides: vec![4 * hidden * hidden, 1, 4, 4 * hidden], ..Layout::dense(r.shape()) };
        let r = self.arrange(&r, by_unit, self.capabilities.storage)?;
        let mut dense = |view: Option<&View>| view.map(|view| self.bias(view, view.shape())).transpose();
        let bias = dense(extras.bias)?;
        let peepholes = dense(extras.peepholes)?;
        let lengths = extras.lengths.map(|lengths| self.resident(lengths)).transpose()?;

        let mut outputs = vec![Vec::new(); if recurrence.cell == Cell::Lstm { 3 } else { 2 }];
        for (direction, functions) in
            recurrence.activations.chunks(recurrence.activations.len() / directions).enumerate()
        {
            let own = |view: Option<&View>| view.map(|view| view.slice(0, direction, 1));
            let passes = Passes {
                cell: recurrence.cell,
                activations: [0, 1, 2].map(|at| functions.get(at).copied()),
                clip: recurrence.clip.unwrap_or(f32::INFINITY),
                backwards: recurrence.direction == Direction::Reverse || direction == 1,
                first: 0,
            };
            let operands = [
                Some(of_input.slice(1, direction * width, width)),
                own(Some(&r)),
                own(bias.as_ref()),
                lengths.clone(),
                own(peepholes.as_ref()),
            ];
            let trace = self.trace(passes, [steps * per_step, batch, hidden], extras.states.map(own), &operands)?;

            let (first, last) = if passes.backwards { (0, 0) } else { (per_step, steps * per_step) };
            let y = trace.with(trace.layout.slice(0, first, steps, per_step)).slice(3, OUTPUT, 1);
            outputs[0].push(y.permute(&[0, 3, 1, 2]));
            for (parts, number) in outputs[1..].iter_mut().zip([STATE, CELL_STATE]) {
                parts.push(trace.slice(0, last, 1).slice(3, number, 1).permute(&[0, 1, 2]));
            }
        }
        let join = |parts: &Vec<View>| {
            let mut shape = parts[0].shape().to_vec();
            let axis = parts[0].layout.rank() - 3;
            shape[axis] = directions;
            self.concat(&parts.iter().collect::<Vec<_>>(), axis, &shape)
        };
        outputs.iter().map(join).collect()
    }

    /// Every unit's numbers before and after each of `count` passes, `[count + 1, batch, hidden, 4]`, in order of time.
    fn trace(
        &mut self,
        passes: Passes,
        [count, batch, hidden]: [usize; 3],
        [state, cell_state]: [Option<View>; 2],
        operands: &[Option<View>],
    ) -> Result<View> {
        let run = if hidden <= Passes::NARROW { RUN } else { 1 };
        ensure!(count.div_ceil(run) <= LONGEST_CHAIN, Unsupported, "its sequence is too long for one plan");
        let trace = self.reserve(Region::Arena, Storage::F32, Layout::dense(&[count + 1, batch, hidden, 4]))?;
        let entries = |first: usize, len: usize| {
            trace.slice(0, if passes.backwards { count + 1 - first - len } else { first }, len)
        };
        let zero = self.zeros(&[])?;
        for (given, number, len) in [(state, STATE, 1), (cell_state, CELL_STATE, 1), (None, CELL_STATE + 1, 2)] {
            self.copy(given.as_ref().unwrap_or(&zero), &entries(0, 1).slice(3, number, len).permute(&[3, 0, 1, 2]))?;
        }
        for first in (0..count).step_by(run) {
            let kernel = Kernel::Recurrent(Passes { first, ..passes });
            let result = entries(first + 1, run.min(count - first));
            self.emit(kernel, result, [&[Some(entries(first, 1))], operands].concat())?;
        }
        Ok(trace)
    }
}
