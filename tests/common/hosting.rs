//! Loads a model, runs it once or checks its refusal, and unloads it.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use vkserve::{DeviceChoice, Engine, Error, ErrorKind, Model, ModelSpec, Result, Tensor};

/// An engine on the CPU that all tests of a binary share.
pub fn cpu() -> &'static Engine {
    static ENGINE: LazyLock<Engine> =
        LazyLock::new(|| Engine::builder().device(DeviceChoice::Cpu).no_cache().start().unwrap());
    &ENGINE
}

/// Loads a model, hands it to `visit`, and unloads it.
pub fn with_model<T>(engine: &Engine, spec: ModelSpec, visit: impl FnOnce(&Model) -> Result<T>) -> Result<T> {
    static LOADS: AtomicUsize = AtomicUsize::new(0);
    let name = format!("model{}", LOADS.fetch_add(1, Ordering::Relaxed));
    let result = visit(&engine.load(&name, spec).wait()?);
    engine.unload(&name).wait()?;
    result
}

/// Runs one request. Inputs and outputs are in the model's order.
pub fn infer(model: &Model, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let outputs = model.infer(model.inputs().iter().map(|info| info.name()).zip(inputs.iter().cloned())).wait()?;
    Ok(model.outputs().iter().map(|info| outputs[info.name()].clone()).collect())
}

/// Checks that loading fails with `kind` and a message that holds `words`.
#[track_caller]
pub fn assert_refused(spec: ModelSpec, kind: ErrorKind, words: &str) -> Error {
    let error = with_model(cpu(), spec, |_| Ok(())).expect_err(words);
    assert!(error.kind() == kind && error.to_string().contains(words), "expected {kind:?} \"{words}\", got {error:?}");
    error
}
