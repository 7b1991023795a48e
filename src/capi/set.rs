//! `vks_set`, which sets an option on any kind of builder.

use super::builder::{CBuilder, SharedBuilder};
use super::handles::{Handle, HandleObject};
use super::inference::RequestBuilder;
use super::pointers::StrArg;
use super::status::{Result, Status, ffi_call};
use crate::{EngineBuilder, ModelSpec, Picture};

/// Returns `None` if `object` is not a builder of the type `T`.
fn set_on<T: CBuilder>(object: &HandleObject, key: &str, value: &str) -> Option<Result<()>> {
    object.downcast::<SharedBuilder<T>>().map(|builder| builder.set(key, value))
}

#[unsafe(no_mangle)]
extern "C" fn vks_set(handle: Handle, key: StrArg, value: StrArg) -> Status {
    ffi_call(|| {
        let object = HandleObject::find(handle)?;
        let key = key.read("the key")?;
        let value = value.read("the value")?;
        let setters = [set_on::<EngineBuilder>, set_on::<ModelSpec>, set_on::<Picture>, set_on::<RequestBuilder>];
        let outcome = setters.iter().find_map(|set| set(&object, key, value));
        outcome.ok_or_else(|| object.wrong_type("vks_options, vks_spec, vks_picture or vks_request"))?
    })
}
