//! Launches `recurrent.comp`, for RNN, GRU and LSTM layers.

use super::codes::FunctionCode;
use super::launch::{Launch, PushConstants};
use super::operands::{optional, optional_stride, required, stride};
use super::shaders::shader;
use super::target::KernelTarget;
use crate::error::Result;
use crate::graph::Cell;
use crate::plan::{RecurrentPasses, Step, Storage};
use crate::vulkan::api::PipelineDesc;

/// The units per workgroup in a layer that is too wide for one workgroup.
const WIDE_LAYER_UNITS: usize = 16;

pub fn launch(target: &KernelTarget, step: &Step, passes: RecurrentPasses) -> Result<Launch> {
    let RecurrentPasses { cell, activations, clip, backwards, first } = passes;
    let previous_state = required(step, 0)?;
    let input_gates = required(step, 1)?;
    let weights = required(step, 2)?;
    let bias = optional(step, 3);
    let lengths = optional(step, 4);
    let peepholes = optional(step, 5);
    let [count, batch, hidden] = step.result.sizes();
    let fits_one_workgroup = hidden <= RecurrentPasses::MAX_WORKGROUP_HIDDEN;
    let units = if fits_one_workgroup { hidden.next_power_of_two() } else { WIDE_LAYER_UNITS };
    let max_hidden =
        if fits_one_workgroup { RecurrentPasses::MAX_WORKGROUP_HIDDEN } else { RecurrentPasses::MAX_HIDDEN };
    let codes = activations.map(FunctionCode::of_optional);

    let long_lengths = lengths.is_some_and(|lengths| lengths.storage == Storage::I64);
    let mut arguments =
        PushConstants::new(&[backwards, bias.is_some(), lengths.is_some(), peepholes.is_some(), long_lengths]);
    arguments
        .add_flag_bits((units as u32) << 8)
        .addresses(&[&step.result, previous_state, input_gates, weights].map(Some))
        .addresses(&[bias, lengths, peepholes, step.error_word.as_ref()])
        .words(&[codes[0].parameters, codes[1].parameters, codes[2].parameters].concat())
        .words(&[clip.to_bits()])
        .sizes(&[hidden, batch, input_gates.shape()[0] / batch, first, count])
        .sizes(&[stride(input_gates, 0), optional_stride(lengths, 0)]);

    let kind = match cell {
        Cell::Rnn => 0,
        Cell::Gru { linear_before_reset: true } => 1,
        Cell::Gru { linear_before_reset: false } => 2,
        Cell::Lstm => 3,
    };
    let mut constants = vec![target.workgroup_size(), target.storage as u32, kind, max_hidden as u32];
    constants.extend(codes.map(|code| code.number));
    constants.push((weights.storage == Storage::I32).into());
    // Each weight is loaded for a single multiplication, so the kernel is bound by memory.
    let weights_read = step.result.layout.len().saturating_mul(hidden);
    let pipeline = PipelineDesc { shader: shader!("recurrent"), constants };
    Ok(Launch::memory_bound(pipeline, arguments, batch * hidden.div_ceil(units), weights_read))
}
