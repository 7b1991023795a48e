//! A hook by which a front end attaches its own data, such as class labels, to one version of a model.

use std::any::Any;
use std::fmt;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use crate::error::Result;
use crate::signature::TensorInfo;

/// Called once a version's file has been imported, and before that version takes a request.
pub trait ImportHook: Send + Sync + RefUnwindSafe {
    /// An error fails the load, so a hot swap leaves the earlier version serving.
    fn after_import(&self, inputs: &[TensorInfo], outputs: &[TensorInfo]) -> Result<UserData>;
}

impl fmt::Debug for dyn ImportHook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ImportHook")
    }
}

/// The result of an [`ImportHook`]. The engine stores it with the version and never looks inside.
#[derive(Clone, Debug, Default)]
#[cfg_attr(not(feature = "server"), allow(dead_code))]
pub struct UserData(pub Option<Arc<dyn Any + Send + Sync>>);

// The engine never changes the value, so `Outputs` may cross `catch_unwind`.
impl RefUnwindSafe for UserData {}

/// User data is ignored when the engine checks that two imports gave the same network.
impl PartialEq for UserData {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}
