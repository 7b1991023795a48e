//! A hook by which a front end attaches its own data, such as class labels, to one version of a model.

use std::any::Any;
use std::fmt;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use crate::error::Result;
use crate::signature::TensorInfo;
use crate::tensor::Tensor;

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

/// A front end's data. The front end may show a model's tensors in other shapes, and a chain then sees those too.
pub trait VersionData: Any + Send + Sync {
    fn shown_input(&self, input: &TensorInfo) -> TensorInfo;

    fn shown_output(&self, output: &TensorInfo) -> TensorInfo;

    fn inputs_for_model(&self, shown: &[(String, Tensor)]) -> Result<Vec<(String, Tensor)>>;

    fn output_as_shown(&self, name: &str, output: &Tensor) -> Result<Tensor>;
}

impl fmt::Debug for dyn VersionData {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("VersionData")
    }
}

/// The result of an [`ImportHook`], which the engine stores with the version.
#[derive(Clone, Debug, Default)]
pub struct UserData(pub Option<Arc<dyn VersionData>>);

// The engine never changes the value, so `Outputs` may cross `catch_unwind`.
impl RefUnwindSafe for UserData {}

/// User data is ignored when the engine checks that two imports gave the same network.
impl PartialEq for UserData {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}
