//! The C functions that open a sequence, build a request, submit it, and wait for its outputs.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;

use super::builder::{CBuilder, SharedBuilder};
use super::handles::{Handle, HandleObject, HandleType, get, insert, remove};
use super::model::{ModelHandle, OutputsHandle};
use super::pointers::OutArg;
use super::status::{CError, Result, Status, ffi_call};
use super::tensor::{ExportedTensor, TensorPointer};
use crate::config::{OptionDef, option};
use crate::{Inference, Outputs, Pending, Priority, Sequence, Tensor};

#[derive(Clone, Default)]
pub struct RequestBuilder {
    inputs: BTreeMap<String, Tensor>,
    timeout: Option<Duration>,
    priority: Priority,
    wait_for_room: bool,
}

impl CBuilder for RequestBuilder {
    const NAME: &'static str = "vks_request";
    const OPTIONS: &'static [OptionDef<Self>] = &[
        option!("timeout", |request: Self, timeout: Duration| Self { timeout: Some(timeout), ..request }),
        option!("priority", |request: Self, priority: Priority| Self { priority, ..request }),
        option!("wait_for_room", |request: Self, wait_for_room: bool| Self { wait_for_room, ..request }),
    ];
}

enum Started {
    Inference(Inference),
    Step(Pending<Outputs>),
}

/// An inference that has started. The thread that waits for it takes it out.
struct PendingCall(Mutex<Option<Started>>);

impl HandleType for PendingCall {
    const NAME: &'static str = "vks_call";
}

impl HandleType for Sequence {
    const NAME: &'static str = "vks_sequence";
}

/// `target` is a model or a sequence.
fn submit(target: Handle, request: Handle) -> Result<Started> {
    let target = HandleObject::find(target).map_err(|error| error.context(ModelHandle::NAME))?;
    let sequence = target.downcast::<Sequence>();
    let model = sequence.map(Sequence::model).or(target.downcast::<ModelHandle>().map(|handle| &handle.model));
    let model = model.ok_or_else(|| target.wrong_type("vks_model or vks_sequence"))?;
    let request = get::<SharedBuilder<RequestBuilder>>(request)?.copy();
    let mut sender = model.request().priority(request.priority).wait_for_room(request.wait_for_room);
    if let Some(timeout) = request.timeout {
        sender = sender.timeout(timeout);
    }
    Ok(match sequence {
        Some(sequence) => Started::Step(sender.step(sequence, request.inputs)),
        None => Started::Inference(sender.infer(request.inputs)),
    })
}

fn wait(started: Started) -> Result<Handle> {
    let outputs = match started {
        Started::Inference(inference) => inference.wait()?,
        Started::Step(step) => step.wait()?,
    };
    Ok(insert(OutputsHandle {
        tensors: outputs.iter().map(ExportedTensor::value).collect(),
        version: outputs.version(),
    }))
}

#[unsafe(no_mangle)]
extern "C" fn vks_sequence_open(model: Handle, sequence: OutArg<Handle>) -> Status {
    sequence.write_with(|| Ok(insert(get::<ModelHandle>(model)?.model.open_sequence()?)))
}

#[unsafe(no_mangle)]
extern "C" fn vks_request_new(request: OutArg<Handle>) -> Status {
    request.write_with(|| Ok(insert(SharedBuilder::new(RequestBuilder::default()))))
}

#[unsafe(no_mangle)]
extern "C" fn vks_request_input(request: Handle, tensor: TensorPointer) -> Status {
    ffi_call(|| {
        let request = get::<SharedBuilder<RequestBuilder>>(request)?;
        let (name, tensor) = tensor.read()?;
        request.change(|mut request| {
            request.inputs.insert(name, tensor);
            Ok(request)
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn vks_infer(model: Handle, request: Handle, outputs: OutArg<Handle>) -> Status {
    outputs.write_with(|| wait(submit(model, request)?))
}

#[unsafe(no_mangle)]
extern "C" fn vks_submit(model: Handle, request: Handle, call: OutArg<Handle>) -> Status {
    call.write_with(|| Ok(insert(PendingCall(Mutex::new(Some(submit(model, request)?))))))
}

#[unsafe(no_mangle)]
extern "C" fn vks_wait(call: Handle, outputs: OutArg<Handle>) -> Status {
    outputs.write_with(|| {
        let pending = get::<PendingCall>(call)?;
        // If two threads wait on one handle, only one of them can remove it.
        remove(call)?;
        let inference = pending.0.lock().take();
        wait(inference.ok_or_else(|| CError::invalid_handle("the call has been waited for".into()))?)
    })
}
