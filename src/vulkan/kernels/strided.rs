//! Launches the kernels that walk strided operands: `elementwise`, `gather`, `resample`, `claim` and `random`.

use super::codes::{Code, result_type};
use super::{Arguments, KernelTarget, Launch, is_aligned, required, shader, storages, stride};
use crate::error::{Error, Result, error};
use crate::plan::{Function, Kernel, Step, Storage, View};
use crate::tensor::DType;
use crate::vulkan::api::PipelineDesc;

pub fn launch(target: &KernelTarget, step: &Step) -> Result<Launch> {
    let rank = step.result.layout.rank();
    // Without the axis that a gather or a resampling indexes.
    let walked = |view: &View| view.permute(&(0..rank).collect::<Vec<_>>());
    let operands: Vec<_> = [&step.result].into_iter().chain(step.inputs.iter().flatten()).map(walked).collect();
    let indexed = |at: usize| required(step, at).map(|view| view.layout.axes().nth(rank).unwrap_or((1, 0)));

    let mut arguments = Arguments::new(operands.iter().map(|view| is_aligned(view, rank.wrapping_sub(1))));
    let constants = vec![target.threads(), operands.len() as u32, storages(operands.iter().map(Some))];
    let pipeline = match step.kernel {
        Kernel::Pointwise(function, dtype) => {
            let code = Code::of(function);
            match &step.faults {
                Some(faults) => arguments.addresses([Some(faults)]),
                None => arguments.words(code.parameters),
            };
            elementwise(constants, &code, dtype)
        }
        Kernel::Resample => {
            arguments.sizes([indexed(1)?.0, indexed(0)?.1]);
            PipelineDesc { shader: shader!("resample"), constants }
        }
        _ => {
            arguments.addresses([step.faults.as_ref()]);
            PipelineDesc { shader: shader!("gather"), constants }
        }
    };
    arguments.addresses(operands.iter().map(Some));
    for from_end in 1..=Kernel::strided_rank(operands.len()) {
        let axis = rank.checked_sub(from_end);
        arguments.sizes([axis.map_or(1, |axis| step.result.shape()[axis])]);
        arguments.sizes(operands.iter().map(|view| axis.map_or(0, |axis| view.layout.strides[axis])));
    }
    if step.kernel == Kernel::Gather {
        arguments.sizes(<[usize; 2]>::from(indexed(0)?));
    }

    let len = step.result.layout.len();
    let innermost = step.result.shape().last().copied().unwrap_or(1);
    let threads = len / innermost * innermost.div_ceil(4);
    Ok(Launch::simple(pipeline, arguments, threads.div_ceil(target.threads() as usize), len))
}

pub fn claim(target: &KernelTarget, step: &Step) -> Result<Launch> {
    let places = required(step, 0)?;
    let count = places.layout.len();
    let mut arguments = Arguments::new([]);
    arguments.addresses([Some(&step.result), Some(places)]).sizes([count, stride(Some(places), 0)]);
    let pipeline = PipelineDesc { shader: shader!("scatter_last_writer"), constants: vec![target.threads()] };
    Ok(Launch::simple(pipeline, arguments, 1, count))
}

pub fn random(target: &KernelTarget, step: &Step) -> Result<Launch> {
    let count = step.result.layout.len();
    let mut arguments = Arguments::new([]);
    arguments.addresses([Some(&step.result), Some(required(step, 0)?)]).sizes([count]);
    let pipeline = PipelineDesc { shader: shader!("random"), constants: vec![target.threads()] };
    Ok(Launch::simple(pipeline, arguments, count.div_ceil(4 * target.threads() as usize), count))
}

/// The copies that one shape may need and another not.
pub fn copies(target: &KernelTarget) -> Vec<PipelineDesc> {
    use Storage::{F32, I32, I64, U8};
    let own = target.storage;
    let copy = |(to, from): (Storage, Storage)| {
        let constants = vec![target.threads(), 2, to as u32 | (from as u32) << 4];
        let mut pipeline = elementwise(constants, &Code::of(Function::Copy), to.computed_as());
        target.set_saturation(&mut pipeline, to);
        pipeline
    };
    [(own, own), (own, F32), (F32, own), (F32, F32), (I32, I32), (I32, U8), (I64, I64), (I64, I32)].map(copy).into()
}

fn elementwise(mut constants: Vec<u32>, code: &Code, dtype: DType) -> PipelineDesc {
    constants.extend([code.number, result_type(dtype)]);
    PipelineDesc { shader: shader!("elementwise"), constants }
}

/// What a kernel meant by writing `fault`, which is not 0.
pub fn describe_fault(step: &Step, fault: u32) -> Error {
    let size = required(step, 0).ok().and_then(|x| x.shape().last().copied()).unwrap_or(1);
    let error = match fault {
        1 => error!(InvalidInput, "an index is out of range for an axis of {size}"),
        2 => error!(InvalidInput, "an integer is divided by zero"),
        _ => error!(InvalidInput, "a length is negative, or more than the sequence's steps"),
    };
    error.context(&step.label)
}
