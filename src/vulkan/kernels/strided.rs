//! Launches the kernels with one thread per few elements: `elementwise`, `gather`, `resample`, `scatter_last_writer`
//! and `random`.

use super::codes::{FunctionCode, result_type};
use super::launch::{Launch, PushConstants};
use super::operands::{is_aligned, required, storages, stride};
use super::shaders::shader;
use super::target::KernelTarget;
use crate::collections::CollectSmall;
use crate::error::{Error, Result, error};
use crate::plan::{ElementwiseOp, Kernel, Step, Storage};
use crate::tensor::DType;
use crate::vulkan::api::PipelineDesc;

pub fn launch(target: &KernelTarget, step: &Step) -> Result<Launch> {
    let rank = step.result.layout.rank();
    // A gather's or a resampling's inputs have one more axis than the result: the one that is indexed.
    let result_axes: Vec<_> = (0..rank).collect();
    let mut views = vec![step.result.clone()];
    for input in step.inputs.iter().flatten() {
        views.push(input.permute(&result_axes));
    }
    let operands: Vec<_> = views.iter().map(Some).collect_small();
    let indexed_axis = |input: usize| required(step, input).map(|view| view.layout.axes().nth(rank).unwrap_or((1, 0)));

    let aligned: Vec<_> = views.iter().map(|view| rank > 0 && is_aligned(view, rank - 1)).collect_small();
    let mut arguments = PushConstants::new(&aligned);
    let constants = vec![target.workgroup_size(), operands.len() as u32, storages(&operands)];
    let pipeline = match step.kernel {
        Kernel::Elementwise(function, dtype) => {
            let code = FunctionCode::of(function);
            match &step.error_word {
                Some(error_word) => arguments.addresses(&[Some(error_word)]),
                None => arguments.words(&code.parameters),
            };
            elementwise(constants, &code, dtype)
        }
        Kernel::Resample => {
            let (taps, _) = indexed_axis(1)?;
            let (_, stride) = indexed_axis(0)?;
            arguments.sizes(&[taps, stride]);
            PipelineDesc { shader: shader!("resample"), constants }
        }
        _ => {
            arguments.addresses(&[step.error_word.as_ref()]);
            PipelineDesc { shader: shader!("gather"), constants }
        }
    };
    arguments.addresses(&operands);
    for from_end in 1..=Kernel::strided_rank(operands.len()) {
        let axis = rank.checked_sub(from_end);
        arguments.sizes(&[axis.map_or(1, |axis| step.result.shape()[axis])]);
        for view in &views {
            arguments.sizes(&[axis.map_or(0, |axis| view.layout.strides[axis])]);
        }
    }
    if step.kernel == Kernel::Gather {
        let (size, stride) = indexed_axis(0)?;
        arguments.sizes(&[size, stride]);
    }

    let len = step.result.layout.len();
    let innermost = step.result.shape().last().copied().unwrap_or(1);
    let threads = len / innermost * innermost.div_ceil(4);
    Ok(Launch::memory_bound(pipeline, arguments, threads.div_ceil(target.workgroup_size() as usize), len))
}

pub fn scatter_last_writer(target: &KernelTarget, step: &Step) -> Result<Launch> {
    let targets = required(step, 0)?;
    let count = targets.layout.len();
    let mut arguments = PushConstants::new(&[]);
    arguments.addresses(&[Some(&step.result), Some(targets)]).sizes(&[count, stride(targets, 0)]);
    let pipeline = PipelineDesc { shader: shader!("scatter_last_writer"), constants: vec![target.workgroup_size()] };
    Ok(Launch::memory_bound(pipeline, arguments, 1, count))
}

pub fn random(target: &KernelTarget, step: &Step) -> Result<Launch> {
    let count = step.result.layout.len();
    let mut arguments = PushConstants::new(&[]);
    arguments.addresses(&[Some(&step.result), Some(required(step, 0)?)]).sizes(&[count]);
    let pipeline = PipelineDesc { shader: shader!("random"), constants: vec![target.workgroup_size()] };
    Ok(Launch::memory_bound(pipeline, arguments, count.div_ceil(4 * target.workgroup_size() as usize), count))
}

/// The copy kernels that one input shape may need and another not. A model with dynamic shapes compiles them all at
/// load.
pub fn copies(target: &KernelTarget) -> Vec<PipelineDesc> {
    use Storage::{F32, I32, I64, U8};
    let model = target.storage;
    let copy = |(to, from): (Storage, Storage)| {
        let constants = vec![target.workgroup_size(), 2, to as u32 | (from as u32) << 4];
        let mut pipeline = elementwise(constants, &FunctionCode::of(ElementwiseOp::Copy), to.computed_as());
        target.set_saturation(&mut pipeline, to);
        pipeline
    };
    [(model, model), (model, F32), (F32, model), (F32, F32), (I32, I32), (I32, U8), (I64, I64), (I64, I32)]
        .map(copy)
        .into()
}

fn elementwise(mut constants: Vec<u32>, code: &FunctionCode, dtype: DType) -> PipelineDesc {
    constants.extend([code.number, result_type(dtype)]);
    PipelineDesc { shader: shader!("elementwise"), constants }
}

/// The error for the nonzero `code` that the kernel of `step` wrote. The codes are the `FAULT_...` constants of
/// `memory.glsl`.
pub fn describe_kernel_error(step: &Step, code: u32) -> Error {
    let size = required(step, 0).ok().and_then(|x| x.shape().last().copied()).unwrap_or(1);
    let error = match code {
        1 => error!(InvalidInput, "an index is out of range for an axis of {size}"),
        2 => error!(InvalidInput, "an integer is divided by zero"),
        _ => error!(InvalidInput, "a length is negative, or more than the sequence's steps"),
    };
    error.context(&step.label)
}
