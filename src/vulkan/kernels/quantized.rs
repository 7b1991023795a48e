//! Launches `gather_quantized.comp`, `dynamic_range.comp` and `quantize.comp`.

use super::launch::{Launch, PushConstants};
use super::operands::{is_aligned, optional, optional_stride, required, stride};
use super::shaders::shader;
use super::target::KernelTarget;
use crate::error::Result;
use crate::graph::Quantization;
use crate::plan::{CODE_VECTOR_WIDTH, CodeOrder, QuantizedRows, Step, Storage};
use crate::vulkan::api::PipelineDesc;

/// The id of the first specialisation constant of `quantized_rows.glsl`.
const FORMAT_ID: usize = 23;
/// The quads that a thread of `quantize.comp` takes. Each workgroup first joins its request's ranges.
const THREAD_QUADS: usize = 4;

/// Appends the specialisation constants of `quantized_rows.glsl`.
pub fn add_format(constants: &mut Vec<u32>, rows: QuantizedRows) {
    let format = rows.format;
    let unpacked_bits = if rows.order == CodeOrder::WithScales { format.bits } else { 0 };
    constants.resize(FORMAT_ID, 0);
    constants.extend_from_slice(&[unpacked_bits as u32, format.block.unwrap_or(0) as u32, format.has_zeros.into()]);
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
    let mut arguments = PushConstants::new(&[is_aligned(x, 2)]);
    arguments.addresses(&[Some(&step.result), Some(x)]).sizes(&[x.shape()[2], chunks]);
    Ok(Launch::memory_bound(range_pipeline(target, x.storage), arguments, samples * chunks, x.layout.len()))
}

pub fn range_pipeline(target: &KernelTarget, storage: Storage) -> PipelineDesc {
    PipelineDesc { shader: shader!("dynamic_range"), constants: vec![target.workgroup_size(), storage as u32] }
}

/// The scale is dynamic unless a `fixed` one is given.
pub fn quantize(target: &KernelTarget, step: &Step, fixed: Option<Quantization>) -> Result<Launch> {
    let x = required(step, 0)?;
    let ranges = optional(step, 1);
    let requests = optional(step, 2);
    let [samples, rows, length] = x.sizes();
    let stores_codes = step.result.storage == Storage::U8;
    let result_row_stride = if stores_codes { length.next_multiple_of(CODE_VECTOR_WIDTH) } else { length };
    let pieces = (rows * length.div_ceil(4)).div_ceil(THREAD_QUADS * target.workgroup_size() as usize);
    let Quantization { scale, min, max } = fixed.unwrap_or(Quantization { scale: 0.0, min: 0, max: 0 });
    let are_rows_aligned = is_aligned(x, 2) && (stores_codes || is_aligned(&step.result, 2));
    let chunks = ranges.filter(|ranges| !ranges.storage.is_float()).map_or(0, |ranges| ranges.shape()[1]);
    let mut arguments = PushConstants::new(&[are_rows_aligned, ranges.is_some_and(|ranges| is_aligned(ranges, 2))]);
    arguments
        .addresses(&[Some(&step.result), Some(x), ranges, requests])
        .sizes(&[samples, rows, length, stride(x, 0), stride(x, 1), result_row_stride, pieces])
        .sizes(&[chunks, optional_stride(requests, 0)])
        .words(&[scale, min.into(), max.into()].map(f32::to_bits));
    let constants = vec![
        target.workgroup_size(),
        x.storage as u32,
        THREAD_QUADS as u32,
        fixed.is_none().into(),
        stores_codes.into(),
    ];
    let pipeline = PipelineDesc { shader: shader!("quantize"), constants };
    Ok(Launch::memory_bound(pipeline, arguments, samples * pieces, x.layout.len()))
}
