//! A model's handle, and the lists of tensors that it and its answers have.

use super::handles::{Handle, Kind, Object, get};
use super::inference::Answer;
use super::pointers::Out;
use super::status::{Failure, Result, Status, guard};
use super::tensor::{Held, Pointer};
use crate::Model;

/// A model, with the descriptions that C may keep pointers into.
pub struct Described {
    pub model: Model,
    inputs: Vec<Held>,
    outputs: Vec<Held>,
}

impl Kind for Described {
    const NAME: &'static str = "vks_model";
}

impl Described {
    pub fn new(model: Model) -> Self {
        let [inputs, outputs] = [model.inputs(), model.outputs()].map(|it| it.iter().map(Held::description).collect());
        Self { model, inputs, outputs }
    }
}

fn outputs(object: &Object) -> Result<&[Held]> {
    let described = object.as_a::<Described>().map(|model| &model.outputs[..]);
    let answered = object.as_a::<Answer>().map(|answer| &answer.tensors[..]);
    described.or(answered).ok_or_else(|| object.is_not("vks_model or vks_outputs"))
}

fn item<'a>(list: &'a [Held], index: usize, what: &str) -> Result<&'a Held> {
    list.get(index).ok_or_else(|| Failure::input(format!("there is no {what} {index}; the count is {}", list.len())))
}

#[unsafe(no_mangle)]
extern "C" fn vks_input_count(model: Handle, count: Out<usize>) -> Status {
    count.give(|| Ok(get::<Described>(model)?.inputs.len()))
}

#[unsafe(no_mangle)]
extern "C" fn vks_input(model: Handle, index: usize, tensor: Pointer) -> Status {
    guard(|| tensor.write(item(&get::<Described>(model)?.inputs, index, "input")?))
}

#[unsafe(no_mangle)]
extern "C" fn vks_output_count(handle: Handle, count: Out<usize>) -> Status {
    count.give(|| Ok(outputs(&Object::find(handle)?)?.len()))
}

#[unsafe(no_mangle)]
extern "C" fn vks_output(handle: Handle, index: usize, tensor: Pointer) -> Status {
    guard(|| tensor.write(item(outputs(&Object::find(handle)?)?, index, "output")?))
}
