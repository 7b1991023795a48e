//! Launches the kernels with one thread per few elements: `elementwise`, `gather`, `resample`, `scatter_last_writer`
//! and `random`.

use super::codes::{FunctionCode, result_type};
use super::launch::{Launch, PushConstants};
use super::operands::{is_aligned, required, storages, stride};
use super::shaders::shader;
use super::target::KernelTarget;
use crate::collections::CollectSmall;
use crate::error::{Error, Result, error};
use crate::plan::{AxisTable, Expression, Kernel, STRIDED_WORDS, Step, Storage, View};
use crate::vulkan::api::PipelineDesc;

pub fn launch(target: &KernelTarget, step: &Step) -> Result<Launch> {
    let views: Vec<_> = [&step.result].into_iter().chain(step.inputs.iter().flatten()).collect_small();
    let operands: Vec<_> = views.iter().copied().map(Some).collect_small();
    let rank = step.result.layout.rank();
    // A gather's or a resampling's inputs have one more axis than the result: the one that is indexed.
    let result_axes: Vec<_> = (0..rank).collect();
    let indexed_axis = |input: usize| required(step, input).map(|view| view.layout.axes().nth(rank).unwrap_or((1, 0)));

    let aligned: Vec<_> =
        views.iter().map(|view| rank > 0 && is_aligned(&view.permute(&result_axes), rank - 1)).collect_small();
    let mut arguments = PushConstants::new(&aligned);
    let mut constants = vec![target.workgroup_size(), operands.len() as u32, storages(&operands)];
    let mut parameters = Vec::new();
    let shader = match &step.kernel {
        Kernel::Elementwise(expression) => {
            arguments.addresses(&[step.error_word.as_ref()]);
            encode(expression, &views[1..], &mut constants, &mut parameters);
            shader!("elementwise")
        }
        Kernel::Resample => {
            let (taps, _) = indexed_axis(1)?;
            let (_, stride) = indexed_axis(0)?;
            arguments.sizes(&[taps, stride]);
            shader!("resample")
        }
        _ => {
            let (size, stride) = indexed_axis(0)?;
            arguments.addresses(&[step.error_word.as_ref()]);
            parameters = vec![size as u32, stride as u32];
            shader!("gather")
        }
    };
    arguments.addresses(&operands);
    add_axes(&mut arguments, &AxisTable::new(&views), &parameters);

    let len = step.result.layout.len();
    let innermost = step.result.shape().last().copied().unwrap_or(1);
    let threads = len / innermost * innermost.div_ceil(4);
    let workgroups = threads.div_ceil(target.workgroup_size() as usize);
    Ok(Launch::memory_bound(PipelineDesc { shader, constants }, arguments, workgroups, len))
}

/// Fills the words of `strided.glsl` that follow the addresses: the axes from the innermost, and at the very end the
/// kernel's `parameters`.
fn add_axes(arguments: &mut PushConstants, table: &AxisTable, parameters: &[u32]) {
    let mut words = Vec::new();
    for axis in (0..table.shape.len()).rev() {
        words.push(table.shape[axis] as u32);
        for column in &table.columns {
            words.push(column[axis] as u32);
        }
    }
    if words.is_empty() {
        words.push(1);
    }
    words.resize(STRIDED_WORDS - 2 * table.column_numbers.len() - parameters.len(), 0);
    arguments.words(&words).words(parameters);
    for (operand, &number) in table.column_numbers.iter().enumerate() {
        arguments.add_flag_bits((number as u32) << (8 + 3 * operand));
    }
    arguments.add_flag_bits((table.columns.len() << 24 | table.shape.len() << 28) as u32);
}

/// Appends the instructions of `expression` to `constants`, packed as `elementwise.comp` describes, and their numbers
/// to `parameters`.
fn encode(expression: &Expression, inputs: &[&View], constants: &mut Vec<u32>, parameters: &mut Vec<u32>) {
    let holds_floats = |register: usize| match register.checked_sub(Expression::MAX_INPUTS) {
        Some(index) => expression.instructions[index].dtype.is_float(),
        None => inputs[register].storage.is_float(),
    };
    let first_parameter = STRIDED_WORDS - expression.parameter_words();
    for instruction in &expression.instructions {
        let code = FunctionCode::of(instruction.function);
        let parameter_words = instruction.parameter_words();
        let parameter = if parameter_words > 0 { first_parameter + parameters.len() } else { 0 };
        let [a, b, c] = instruction.operands;
        let fields = a << 12 | b << 16 | c << 20 | parameter << 24;
        constants
            .push(code.number | result_type(instruction.dtype) << 8 | u32::from(holds_floats(a)) << 11 | fields as u32);
        parameters.extend_from_slice(&code.parameters[..parameter_words]);
    }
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

/// The kernels that copy between the common storages.
pub fn copies(target: &KernelTarget) -> Vec<PipelineDesc> {
    use Storage::{F32, I32, I64, U8};
    let model = target.storage;
    let copy = |(to, from): (Storage, Storage)| {
        let constants = vec![target.workgroup_size(), 2, to as u32 | (from as u32) << 4];
        let mut pipeline = PipelineDesc { shader: shader!("elementwise"), constants };
        target.set_saturation(&mut pipeline, to);
        pipeline
    };
    [(model, model), (model, F32), (F32, model), (F32, F32), (I32, I32), (I32, U8), (I64, I64), (I64, I32)]
        .map(copy)
        .into()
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
