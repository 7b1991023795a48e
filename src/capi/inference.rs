//! The C functions that build a request, submit it, and wait for its outputs.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;

use super::builder::{CBuilder, SharedBuilder};
use super::handles::{Handle, HandleType, get, insert, remove};
use super::model::{ModelHandle, OutputsHandle};
use super::pointers::OutArg;
use super::status::{CError, Result, Status, ffi_call};
use super::tensor::{ExportedTensor, TensorPointer};
use crate::config::{OptionDef, option};
use crate::{Inference, Priority, Tensor};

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

/// An inference that has started. The thread that waits for it takes it out.
struct PendingCall(Mutex<Option<Inference>>);

impl HandleType for PendingCall {
    const NAME: &'static str = "vks_call";
}

fn submit(model: Handle, request: Handle) -> Result<Inference> {
    let handle = get::<ModelHandle>(model)?;
    let request = get::<SharedBuilder<RequestBuilder>>(request)?.copy();
    let mut sender = handle.model.request().priority(request.priority).wait_for_room(request.wait_for_room);
    if let Some(timeout) = request.timeout {
        sender = sender.timeout(timeout);
    }
    Ok(sender.infer(request.inputs))
}

fn wait(inference: Inference) -> Result<Handle> {
    let outputs = inference.wait()?;
    Ok(insert(OutputsHandle {
        tensors: outputs.iter().map(ExportedTensor::value).collect(),
        version: outputs.version(),
    }))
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
