//! `vks_set`, which sets an option on any kind of builder.

use super::handles::{Handle, Object};
use super::inference::Request;
use super::options::{Draft, Options};
use super::pointers::Text;
use super::status::{Result, Status, guard};
use crate::{EngineBuilder, ModelSpec, Picture};

/// Returns `None` if `object` is not a builder of the type `T`.
fn set_on<T: Options>(object: &Object, key: &str, value: &str) -> Option<Result<()>> {
    object.as_a::<Draft<T>>().map(|builder| builder.set(key, value))
}

#[unsafe(no_mangle)]
extern "C" fn vks_set(handle: Handle, key: Text, value: Text) -> Status {
    guard(|| {
        let object = Object::find(handle)?;
        let key = key.read("the key")?;
        let value = value.read("the value")?;
        let setters = [set_on::<EngineBuilder>, set_on::<ModelSpec>, set_on::<Picture>, set_on::<Request>];
        let outcome = setters.iter().find_map(|set| set(&object, key, value));
        outcome.ok_or_else(|| object.is_not("vks_options, vks_spec, vks_picture or vks_request"))?
    })
}
