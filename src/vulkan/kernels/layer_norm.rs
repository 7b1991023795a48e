//! Launches `layer_norm_warp.comp`, the fast path for the LayerNorm and RMSNorm of transformers.

use super::launch::{Launch, PushConstants};
use super::operands::{optional, stride};
use super::shaders::{mma_shader, shader};
use super::target::{KernelTarget, WARP_SIZE};
use crate::plan::{Kernel, Step, Storage, View};
use crate::vulkan::api::PipelineDesc;

/// A lane keeps three floats in registers for each of its elements, which limits the length of a row.
const MAX_ROW_LENGTH: usize = 1536;
/// Each warp of a workgroup takes one row.
const WARPS: u32 = 2;

/// Returns `None` unless the target has the MMA kernels, the rows are whole vectors of f16, and the scale is a weight.
/// The row length is a specialisation constant, so a weight must fix it.
pub fn launch(target: &KernelTarget, step: &Step) -> Option<Launch> {
    target.mma?;
    let Kernel::Normalize { epsilon, center, scale_is_weight: true, .. } = step.kernel else { return None };
    let result = &step.result;
    let x = optional(step, 0)?;
    let scale = optional(step, 1)?;
    let bias = optional(step, 2);
    let &[1, 1, rows, length] = x.shape() else { return None };
    let vector_width = target.vector_width();
    let has_aligned_rows = |view: &View, storage| {
        view.storage == storage
            && view.layout.strides[3] == 1
            && view.layout.offset.is_multiple_of(vector_width)
            && stride(view, 2).is_multiple_of(vector_width)
    };
    let is_one_f32_row = |view| has_aligned_rows(view, Storage::F32) && stride(view, 2) == 0;
    let fits = length <= MAX_ROW_LENGTH
        && length.is_multiple_of(vector_width)
        && has_aligned_rows(result, Storage::F16)
        && has_aligned_rows(x, Storage::F16)
        && is_one_f32_row(scale)
        && bias.is_none_or(is_one_f32_row);
    if !fits {
        return None;
    }

    let mut arguments = PushConstants::new(&[bias.is_some()]);
    arguments
        .addresses(&[Some(result), Some(x), Some(scale), bias])
        .sizes(&[rows, stride(result, 2) / vector_width, stride(x, 2) / vector_width])
        .words(&[epsilon.to_bits()]);
    let constants = target.with_device_constants(&[WARPS * WARP_SIZE, (length / vector_width) as u32, center.into()]);
    let pipeline = PipelineDesc { shader: mma_shader!("layer_norm_warp", target), constants };
    Some(Launch::memory_bound(pipeline, arguments, rows.div_ceil(WARPS as usize), x.layout.len()))
}
