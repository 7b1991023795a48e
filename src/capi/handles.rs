//! The handle table. No handle is used twice, so a stale handle can never reach a newer object.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, PoisonError, RwLock};

use super::status::{CError, Result, Status, ffi_call};

pub type Handle = u64;

/// A type that C can hold a handle to.
pub trait HandleType: Any + Send + Sync {
    /// The handle's type in the header.
    const NAME: &'static str;
}

/// An entry of the table. A call clones it, so the object stays alive even if another thread releases the handle.
#[derive(Clone)]
pub struct HandleObject {
    type_name: &'static str,
    value: Arc<dyn Any + Send + Sync>,
}

/// No object is made, used or dropped under this lock.
static OBJECTS: RwLock<BTreeMap<Handle, HandleObject>> = RwLock::new(BTreeMap::new());
/// Handles start far from 0, so that a count or an index that is passed by mistake is not a valid handle.
static NEXT_HANDLE: AtomicU64 = AtomicU64::new(1 << 32);

impl HandleObject {
    pub fn find(handle: Handle) -> Result<Self> {
        let object = OBJECTS.read().unwrap_or_else(PoisonError::into_inner).get(&handle).cloned();
        object.ok_or_else(|| missing(handle))
    }

    pub fn downcast<T: HandleType>(&self) -> Option<&T> {
        self.value.downcast_ref()
    }

    pub fn wrong_type(&self, expected: &str) -> CError {
        CError::invalid_handle(format!("the handle is a {}; this needs a {expected}", self.type_name))
    }
}

pub fn insert<T: HandleType>(value: T) -> Handle {
    let handle = NEXT_HANDLE.fetch_add(1, Ordering::Relaxed);
    let object = HandleObject { type_name: T::NAME, value: Arc::new(value) };
    OBJECTS.write().unwrap_or_else(PoisonError::into_inner).insert(handle, object);
    handle
}

pub fn get<T: HandleType>(handle: Handle) -> Result<Arc<T>> {
    let object = HandleObject::find(handle).map_err(|error| error.context(T::NAME))?;
    object.value.clone().downcast().map_err(|_| object.wrong_type(T::NAME))
}

pub fn remove(handle: Handle) -> Result<HandleObject> {
    let mut objects = OBJECTS.write().unwrap_or_else(PoisonError::into_inner);
    let object = objects.remove(&handle);
    if objects.is_empty() {
        // An emptied map keeps its root node, which a leak checker would list.
        objects.clear();
    }
    object.ok_or_else(|| missing(handle))
}

fn missing(handle: Handle) -> CError {
    CError::invalid_handle(match handle {
        0 => "the handle is 0".into(),
        _ => format!("handle {handle} has been released, or never was one"),
    })
}

#[unsafe(no_mangle)]
extern "C" fn vks_release(handle: Handle) -> Status {
    ffi_call(|| remove(handle).map(drop))
}
