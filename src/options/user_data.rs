//! Data that a front end keeps with one version of a model, such as its labels.

use std::any::Any;
use std::fmt;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use crate::error::Result;
use crate::signature::TensorInfo;

/// Makes a version's [`UserData`] once its file has been imported, and before it takes a request.
pub trait ImportHook: Send + Sync + RefUnwindSafe {
    /// An error fails the load, so a swap leaves the earlier version serving.
    fn after_import(&self, inputs: &[TensorInfo], outputs: &[TensorInfo]) -> Result<UserData>;
}

impl fmt::Debug for dyn ImportHook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ImportHook")
    }
}

/// The engine only carries this value.
#[derive(Clone, Debug, Default)]
#[cfg_attr(not(feature = "server"), allow(dead_code))]
pub struct UserData(pub Option<Arc<dyn Any + Send + Sync>>);

// It is never changed, so `Outputs` may cross `catch_unwind`.
impl RefUnwindSafe for UserData {}

/// Attachments have no bearing on whether two imports gave the same network.
impl PartialEq for UserData {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}
