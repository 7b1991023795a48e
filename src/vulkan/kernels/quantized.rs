//! Launches `gather_quantized.comp`, `dynamic_range.comp` and `quantize_dynamic.comp`.

use super::launch::{Launch, PushConstants};
use super::operands::{is_aligned, optional, optional_stride, required, stride};
use super::shaders::shader;
use super::target::KernelTarget;
use crate::error::Result;
use crate::plan::{QuantizedRows, Step};
use crate::vulkan::api::PipelineDesc;

/// The id of the first specialisation constant of `quantized_rows.glsl`.
const FORMAT_ID: usize = 23;
/// The quads that a thread of `quantize_dynamic.comp` takes. Each workgroup first joins its request's ranges.
const THREAD_QUADS: usize = 4;

/// Appends the specialisation constants of `quantized_rows.glsl`.
pub fn add_format(constants: &mut Vec<u32>, rows: QuantizedRows) {
    let format = rows.format;
    constants.resize(FORMAT_ID, 0);
    constants.extend_from_slice(&[format.bits as u32, format.block.unwrap_or(0) as u32, format.has_zeros.into()]);
}

pub fn gather(target: &KernelTarget, step: &Step, rows: QuantizedRows) -> Result<Launch> {
    let result = &step.result;
    let indices = required(step, 1)?;
    let [count, width] = result.sizes();
    let mut arguments = PushConstants::new(&[]);
    arguments.addresses(&[Some(result), Some(required(step, 0)?), Some(indices), step.error_word.as_ref()]).sizes(&[
        count,
        width,
        stride(result, 0),
        stride(indices, 0),
        rows.format.rows,
        rows.row_words(),
    ]);
    let mut constants = vec![target.workgroup_size(), result.storage as u32, indices.storage as u32];
    add_format(&mut constants, rows);
    let workgroups = (count * width.div_ceil(4)).div_ceil(target.workgroup_size() as usize);
    let pipeline = PipelineDesc { shader: shader!("gather_quantized"), constants };
    Ok(Launch::memory_bound(pipeline, arguments, workgroups, result.layout.len()))
}

pub fn dynamic_range(target: &KernelTarget, step: &Step) -> Result<Launch> {
    let x = required(step, 0)?;
    let [samples, chunks] = step.result.sizes();
    let mut arguments = PushConstants::new(&[is_aligned(x, 1)]);
    arguments.addresses(&[Some(&step.result), Some(x)]).sizes(&[x.shape()[1], chunks]);
    let constants = vec![target.workgroup_size(), x.storage as u32];
    let pipeline = PipelineDesc { shader: shader!("dynamic_range"), constants };
    Ok(Launch::memory_bound(pipeline, arguments, samples * chunks, x.layout.len()))
}

pub fn quantize_dynamic(target: &KernelTarget, step: &Step) -> Result<Launch> {
    let x = required(step, 0)?;
    let ranges = required(step, 1)?;
    let requests = optional(step, 2);
    let [samples, sample_len] = x.sizes();
    let pieces = sample_len.div_ceil(4 * THREAD_QUADS * target.workgroup_size() as usize);
    let mut arguments = PushConstants::new(&[is_aligned(x, 1) && is_aligned(&step.result, 1)]);
    arguments.addresses(&[Some(&step.result), Some(x), Some(ranges), requests]).sizes(&[
        samples,
        sample_len,
        ranges.shape()[1],
        pieces,
        optional_stride(requests, 0),
    ]);
    let constants = vec![target.workgroup_size(), x.storage as u32, THREAD_QUADS as u32];
    let pipeline = PipelineDesc { shader: shader!("quantize_dynamic"), constants };
    Ok(Launch::memory_bound(pipeline, arguments, samples * pieces, x.layout.len()))
}
