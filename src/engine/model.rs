//! A model's handle.

use std::fmt;
use std::sync::Arc;

use super::core::EngineCore;
use super::route::Route;
use crate::error::Result;
use crate::registry::ModelInfo;
use crate::signature::TensorInfo;
use crate::stats::ModelStats;

/// A loaded model. Clones are handles to the same model, for use on any thread.
///
/// A handle stays valid when its model is restarted, parked, moved to another device or
/// [swapped](crate::Engine::swap). Once the model has been unloaded, its requests fail with `ModelUnavailable`, even if
/// another model takes the name.
#[derive(Clone)]
pub struct Model {
    pub(super) route: Arc<Route>,
    pub(super) info: Arc<ModelInfo>,
    /// The number of the version that `info` belongs to.
    #[cfg_attr(not(feature = "server"), allow(dead_code))]
    described_version: u64,
    pub(super) core: Arc<EngineCore>,
}

impl Model {
    /// Fails while the model loads.
    pub(super) fn new(core: &Arc<EngineCore>, route: Arc<Route>) -> Result<Self> {
        let version = route.current();
        let info = version.info(route.name())?.clone();
        Ok(Self { info, described_version: version.number, route, core: core.clone() })
    }

    /// The name that the model was loaded under.
    pub fn name(&self) -> &str {
        self.route.name()
    }

    /// The [version](crate::ModelSpec::version) that takes new requests.
    pub fn version(&self) -> u64 {
        if self.core.owner.is_forked() { 0 } else { self.route.current().number }
    }

    /// What a request must give. After a swap, only a new handle describes the new version.
    pub fn inputs(&self) -> &[TensorInfo] {
        &self.info.inputs
    }

    /// What an answer holds, in order. After a swap, only a new handle describes the new version.
    pub fn outputs(&self) -> &[TensorInfo] {
        &self.info.outputs
    }

    /// Where and how the model runs, and what it has done. It never waits for the model.
    pub fn stats(&self) -> ModelStats {
        if self.core.owner.is_forked() { ModelStats::blank(self.name()) } else { self.route.stats() }
    }
}

/// These methods describe the version that was current when the handle was made, as [`Model::inputs`] does.
#[cfg(feature = "server")]
impl Model {
    pub(crate) fn described_version(&self) -> u64 {
        self.described_version
    }

    /// The most rows of a batch, if requests are merged.
    pub(crate) fn max_batch(&self) -> Option<usize> {
        self.info.max_batch()
    }

    pub(crate) fn user_data<T: Send + Sync + 'static>(&self) -> Option<Arc<T>> {
        self.info.user_data.0.clone()?.downcast().ok()
    }

    /// Says whether a swap has since moved the traffic to another version.
    pub(crate) fn is_outdated(&self) -> bool {
        self.route.current().info(self.name()).is_ok_and(|current| !Arc::ptr_eq(current, &self.info))
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Model").field(&self.name()).finish()
    }
}
