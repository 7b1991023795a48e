//! Launches `layer_norm_warp`, for the norms that transformers have.

use super::lane_tiles::LANES;
use super::{Arguments, KernelTarget, Launch, lanes_shader, optional, shader, stride};
use crate::plan::{Kernel, Step, Storage, View};
use crate::vulkan::api::PipelineDesc;

/// A lane holds three floats for each of its elements.
const LONGEST: usize = 1536;
const TEAMS: u32 = 2;

/// `None` unless the rows are whole chunks of halves, and a weight for each element fixes their length.
pub fn launch(target: &KernelTarget, step: &Step) -> Option<Launch> {
    let (Kernel::Normalize { epsilon, center, whole_scale: true, .. }, Some(_)) = (&step.kernel, target.lanes) else {
        return None;
    };
    let result = &step.result;
    let x = optional(step, 0)?;
    let scale = optional(step, 1)?;
    let bias = optional(step, 2);
    let (&[1, 1, rows, length], chunk) = (x.shape(), target.chunk()) else { return None };
    let is = |view: &View, storage| {
        let starts = [view.layout.offset, stride(Some(view), 2), length];
        view.storage == storage && view.layout.strides[3] == 1 && starts.iter().all(|it| it.is_multiple_of(chunk))
    };
    let is_vector = |view| is(view, Storage::F32) && stride(Some(view), 2) == 0;
    if length > LONGEST
        || !(is(result, Storage::F16) && is(x, Storage::F16) && is_vector(scale) && bias.is_none_or(is_vector))
    {
        return None;
    }

    let mut arguments = Arguments::new([bias.is_some()]);
    arguments
        .addresses([Some(result), Some(x), Some(scale), bias])
        .sizes([rows, stride(Some(result), 2) / chunk, stride(Some(x), 2) / chunk])
        .words([epsilon.to_bits()]);
    let constants = target.tiled(vec![TEAMS * LANES, (length / chunk) as u32, (*center).into()]);
    let pipeline = PipelineDesc { shader: lanes_shader!("layer_norm_warp", target), constants };
    Some(Launch::simple(pipeline, arguments, rows.div_ceil(TEAMS as usize), x.layout.len()))
}
