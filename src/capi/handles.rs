//! The table behind the numbers that C holds. No number is used twice, so a stale one can never reach a newer object.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, PoisonError, RwLock};

use super::status::{Failure, Result, Status, guard};

pub type Handle = u64;

/// What a handle can stand for.
pub trait Kind: Any + Send + Sync {
    /// Its type in the header.
    const NAME: &'static str;
}

/// A call keeps its object alive, also if another thread releases the handle meanwhile.
#[derive(Clone)]
pub struct Object {
    kind: &'static str,
    value: Arc<dyn Any + Send + Sync>,
}

/// No object is made, used or dropped under this lock.
static OBJECTS: RwLock<BTreeMap<Handle, Object>> = RwLock::new(BTreeMap::new());
/// Far from 0, so that a count or an index passed by mistake is no handle.
static NEXT: AtomicU64 = AtomicU64::new(1 << 32);

impl Object {
    pub fn find(handle: Handle) -> Result<Self> {
        let object = OBJECTS.read().unwrap_or_else(PoisonError::into_inner).get(&handle).cloned();
        object.ok_or_else(|| missing(handle))
    }

    pub fn as_a<T: Kind>(&self) -> Option<&T> {
        self.value.downcast_ref()
    }

    pub fn is_not(&self, expected: &str) -> Failure {
        Failure::handle(format!("the handle is a {}; this needs a {expected}", self.kind))
    }
}

pub fn insert<T: Kind>(value: T) -> Handle {
    let handle = NEXT.fetch_add(1, Ordering::Relaxed);
    let object = Object { kind: T::NAME, value: Arc::new(value) };
    OBJECTS.write().unwrap_or_else(PoisonError::into_inner).insert(handle, object);
    handle
}

pub fn get<T: Kind>(handle: Handle) -> Result<Arc<T>> {
    let object = Object::find(handle).map_err(|failure| failure.at(T::NAME))?;
    object.value.clone().downcast().map_err(|_| object.is_not(T::NAME))
}

pub fn remove(handle: Handle) -> Result<Object> {
    let mut objects = OBJECTS.write().unwrap_or_else(PoisonError::into_inner);
    let object = objects.remove(&handle);
    if objects.is_empty() {
        // An emptied map keeps its root, which a leak checker would list.
        objects.clear();
    }
    object.ok_or_else(|| missing(handle))
}

fn missing(handle: Handle) -> Failure {
    Failure::handle(match handle {
        0 => "the handle is 0".into(),
        _ => format!("handle {handle} has been released, or never was one"),
    })
}

#[unsafe(no_mangle)]
extern "C" fn vks_release(handle: Handle) -> Status {
    guard(|| remove(handle).map(drop))
}
