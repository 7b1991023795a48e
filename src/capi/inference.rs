//! Requests, the calls that they become, and their answers.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;

use super::handles::{Handle, Kind, get, insert, remove};
use super::model::Described;
use super::options::{Draft, Options};
use super::pointers::Out;
use super::status::{Failure, Result, Status, guard};
use super::tensor::{Held, Pointer};
use crate::config::{OptionDef, option};
use crate::{Inference, Priority, Tensor};

#[derive(Clone, Default)]
pub struct Request {
    inputs: BTreeMap<String, Tensor>,
    timeout: Option<Duration>,
    priority: Priority,
    wait_for_room: bool,
}

impl Options for Request {
    const NAME: &'static str = "vks_request";
    const OPTIONS: &'static [OptionDef<Self>] = &[
        option!("timeout", |request: Self, timeout: Duration| Self { timeout: Some(timeout), ..request }),
        option!("priority", |request: Self, priority: Priority| Self { priority, ..request }),
        option!("wait_for_room", |request: Self, wait_for_room: bool| Self { wait_for_room, ..request }),
    ];
}

/// Empty once a thread waits for it.
struct Call(Mutex<Option<Inference>>);

impl Kind for Call {
    const NAME: &'static str = "vks_call";
}

pub struct Answer {
    pub tensors: Vec<Held>,
    pub version: u64,
}

impl Kind for Answer {
    const NAME: &'static str = "vks_outputs";
}

fn submit(model: Handle, request: Handle) -> Result<Inference> {
    let described = get::<Described>(model)?;
    let request = get::<Draft<Request>>(request)?.copy();
    let terms = described.model.request().priority(request.priority).wait_for_room(request.wait_for_room);
    Ok(request.timeout.into_iter().fold(terms, crate::Request::timeout).infer(request.inputs))
}

fn wait(inference: Inference) -> Result<Handle> {
    let outputs = inference.wait()?;
    Ok(insert(Answer { tensors: outputs.iter().map(Held::value).collect(), version: outputs.version() }))
}

#[unsafe(no_mangle)]
extern "C" fn vks_request_new(request: Out<Handle>) -> Status {
    request.give(|| Ok(insert(Draft::new(Request::default()))))
}

#[unsafe(no_mangle)]
extern "C" fn vks_request_input(request: Handle, tensor: Pointer) -> Status {
    guard(|| {
        let request = get::<Draft<Request>>(request)?;
        let (name, tensor) = tensor.read()?;
        request.change(|mut request| {
            request.inputs.insert(name, tensor);
            Ok(request)
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn vks_infer(model: Handle, request: Handle, outputs: Out<Handle>) -> Status {
    outputs.give(|| wait(submit(model, request)?))
}

#[unsafe(no_mangle)]
extern "C" fn vks_submit(model: Handle, request: Handle, call: Out<Handle>) -> Status {
    call.give(|| Ok(insert(Call(Mutex::new(Some(submit(model, request)?))))))
}

#[unsafe(no_mangle)]
extern "C" fn vks_wait(call: Handle, outputs: Out<Handle>) -> Status {
    outputs.give(|| {
        let own = get::<Call>(call)?;
        // Of two threads with the same handle, one gets past this.
        remove(call)?;
        let inference = own.0.lock().take();
        wait(inference.ok_or_else(|| Failure::handle("the call has been waited for".into()))?)
    })
}
