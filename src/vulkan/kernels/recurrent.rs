//! Launches `recurrent`.

use super::codes::Code;
use super::{Arguments, KernelTarget, Launch, optional, required, shader, stride};
use crate::error::Result;
use crate::graph::Cell;
use crate::plan::{Function, Passes, Step, Storage};
use crate::vulkan::api::PipelineDesc;

/// The units that a workgroup takes of a layer that is too wide for one.
const SHARE: usize = 16;

pub fn launch(target: &KernelTarget, step: &Step, passes: Passes) -> Result<Launch> {
    let Passes { cell, activations, clip, backwards, first } = passes;
    let before = required(step, 0)?;
    let of_input = required(step, 1)?;
    let weights = required(step, 2)?;
    let bias = optional(step, 3);
    let lengths = optional(step, 4);
    let peepholes = optional(step, 5);
    let [count, batch, hidden] = [0, 1, 2].map(|axis| step.result.shape()[axis]);
    let (units, widest) =
        if hidden <= Passes::NARROW { (hidden.next_power_of_two(), Passes::NARROW) } else { (SHARE, Passes::WIDEST) };
    let codes = activations.map(|function| Code::of(function.map_or(Function::Copy, Function::Unary)));

    let long_lengths = lengths.is_some_and(|lengths| lengths.storage == Storage::I64);
    let mut arguments =
        Arguments::new([backwards, bias.is_some(), lengths.is_some(), peepholes.is_some(), long_lengths]);
    arguments
        .more_flags((units as u32) << 8)
        .addresses([&step.result, before, of_input, weights].map(Some))
        .addresses([bias, lengths, peepholes, step.faults.as_ref()])
        .words(codes.iter().flat_map(|code| code.parameters))
        .words([clip.to_bits()])
        .sizes([hidden, batch, of_input.shape()[0] / batch, first, count])
        .sizes([stride(Some(of_input), 0), stride(lengths, 0)]);

    let kind = match cell {
        Cell::Rnn => 0,
        Cell::Gru { linear_before_reset: true } => 1,
        Cell::Gru { linear_before_reset: false } => 2,
        Cell::Lstm => 3,
    };
    let mut constants = vec![target.threads(), target.storage as u32, kind, widest as u32];
    constants.extend(codes.map(|code| code.number));
    // Each weight is read for one multiplication, so reading is the work.
    let weights_read = step.result.layout.len().saturating_mul(hidden);
    let pipeline = PipelineDesc { shader: shader!("recurrent"), constants };
    Ok(Launch::simple(pipeline, arguments, batch * hidden.div_ceil(units), weights_read))
}
