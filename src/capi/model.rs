//! The handles of a model and of its outputs, and the C functions that list their tensors.

use super::handles::{Handle, HandleObject, HandleType, get};
use super::pointers::OutArg;
use super::status::{CError, Result, Status, ffi_call};
use super::tensor::{ExportedTensor, TensorPointer};
use crate::{Model, TensorInfo};

/// A model, with the descriptions of its tensors. C may keep pointers into those until it releases the handle.
pub struct ModelHandle {
    pub model: Model,
    inputs: Vec<ExportedTensor>,
    outputs: Vec<ExportedTensor>,
}

impl HandleType for ModelHandle {
    const NAME: &'static str = "vks_model";
}

impl ModelHandle {
    pub fn new(model: Model) -> Self {
        let describe = |infos: &[TensorInfo]| infos.iter().map(ExportedTensor::description).collect();
        Self { inputs: describe(model.inputs()), outputs: describe(model.outputs()), model }
    }
}

pub struct OutputsHandle {
    pub tensors: Vec<ExportedTensor>,
    /// The version of the model that gave the outputs.
    pub version: u64,
}

impl HandleType for OutputsHandle {
    const NAME: &'static str = "vks_outputs";
}

fn outputs(object: &HandleObject) -> Result<&[ExportedTensor]> {
    let of_model = object.downcast::<ModelHandle>().map(|model| &model.outputs[..]);
    let of_outputs = object.downcast::<OutputsHandle>().map(|outputs| &outputs.tensors[..]);
    of_model.or(of_outputs).ok_or_else(|| object.wrong_type("vks_model or vks_outputs"))
}

fn item<'a>(list: &'a [ExportedTensor], index: usize, what: &str) -> Result<&'a ExportedTensor> {
    list.get(index)
        .ok_or_else(|| CError::invalid_input(format!("there is no {what} {index}; the count is {}", list.len())))
}

#[unsafe(no_mangle)]
extern "C" fn vks_input_count(model: Handle, count: OutArg<usize>) -> Status {
    count.write_with(|| Ok(get::<ModelHandle>(model)?.inputs.len()))
}

#[unsafe(no_mangle)]
extern "C" fn vks_input(model: Handle, index: usize, tensor: TensorPointer) -> Status {
    ffi_call(|| tensor.write(item(&get::<ModelHandle>(model)?.inputs, index, "input")?))
}

#[unsafe(no_mangle)]
extern "C" fn vks_output_count(handle: Handle, count: OutArg<usize>) -> Status {
    count.write_with(|| Ok(outputs(&HandleObject::find(handle)?)?.len()))
}

#[unsafe(no_mangle)]
extern "C" fn vks_output(handle: Handle, index: usize, tensor: TensorPointer) -> Status {
    ffi_call(|| tensor.write(item(outputs(&HandleObject::find(handle)?)?, index, "output")?))
}
