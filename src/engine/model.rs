//! A model's handle.

use std::fmt;
use std::sync::Arc;

use super::core::EngineCore;
use super::route::Route;
use super::version::Version;
#[cfg(feature = "server")]
use crate::collections::CollectSmall;
use crate::error::Result;
use crate::registry::ModelInfo;
use crate::signature::TensorInfo;
use crate::stats::ModelStats;
use crate::telemetry::{ModelMetrics, StatsScope};

/// A loaded model. Clones are handles to the same model, for use on any thread.
///
/// A handle sends its requests to the model's default version, unless it was made [for one version](Self::at_version).
/// It stays valid when its model is restarted, parked, moved to another device or [swapped](crate::Engine::swap). Once
/// the model has been unloaded, its requests fail with `ModelUnavailable`, even if another model takes the name.
#[derive(Clone)]
pub struct Model {
    pub(super) route: Arc<Route>,
    /// `None` sends each request to the version that is the default at that time.
    pub(super) named_version: Option<u64>,
    pub(super) info: Arc<ModelInfo>,
    /// The metrics of the version that `info` belongs to.
    pub(super) metrics: Arc<ModelMetrics>,
    pub(super) core: Arc<EngineCore>,
}

impl Model {
    /// Fails while the model loads.
    pub(super) fn new(core: &Arc<EngineCore>, route: Arc<Route>, named_version: Option<u64>) -> Result<Self> {
        let version = route.find(named_version)?;
        Ok(Self {
            route,
            named_version,
            info: version.info()?.clone(),
            metrics: version.identity().metrics.clone(),
            core: core.clone(),
        })
    }

    /// The name that the model was loaded under.
    pub fn name(&self) -> &str {
        self.route.name()
    }

    /// The [version](crate::ModelSpec::version) that this handle's requests go to.
    pub fn version(&self) -> u64 {
        let default = || if self.core.owner.is_forked() { 0 } else { self.route.default_version().number };
        self.named_version.unwrap_or_else(default)
    }

    /// The numbers of all the model's loaded versions, from the lowest up.
    pub fn versions(&self) -> Vec<u64> {
        if self.core.owner.is_forked() { Vec::new() } else { self.route.numbers() }
    }

    /// A handle whose requests go only to this version, and whose inputs, outputs and statistics are that version's.
    ///
    /// This call, and later the handle's requests, fail with `ModelUnavailable` if no version of that number is loaded.
    pub fn at_version(&self, version: u64) -> Result<Self> {
        self.core.owner.check()?;
        Self::new(&self.core, self.route.clone(), Some(version))
    }

    /// What a request must give. This describes the version that the handle reached when it was made.
    pub fn inputs(&self) -> &[TensorInfo] {
        &self.info.inputs
    }

    /// What an answer holds, in order. This describes the version that the handle reached when it was made.
    pub fn outputs(&self) -> &[TensorInfo] {
        &self.info.outputs
    }

    /// Where and how the model runs, and what it has done. It never waits for the model.
    pub fn stats(&self) -> ModelStats {
        if self.core.owner.is_forked() {
            return ModelStats::blank(self.name());
        }
        let Some(number) = self.named_version else { return self.route.stats() };
        match self.route.find(Some(number)) {
            Ok(version) => version.stats(),
            Err(_) => {
                let unloaded = ModelStats { version: number, ..ModelStats::blank(self.name()) };
                self.metrics.fill(StatsScope::Version, unloaded)
            }
        }
    }

    /// A handle whose requests go where this one's do, and which describes `version`.
    pub(super) fn describing(&self, version: &Version) -> Result<Self> {
        Ok(Self { info: version.info()?.clone(), metrics: version.identity().metrics.clone(), ..self.clone() })
    }

    pub(super) fn describes(&self, version: &Version) -> bool {
        version.info().is_ok_and(|info| Arc::ptr_eq(info, &self.info))
    }
}

#[cfg(any(feature = "pictures", feature = "text"))]
impl Model {
    #[cfg(feature = "text")]
    pub(crate) fn info(&self) -> &ModelInfo {
        &self.info
    }

    /// Says whether this handle's requests no longer go to the version that it describes.
    pub(super) fn is_outdated(&self) -> bool {
        !self.route.find(self.named_version).is_ok_and(|version| self.describes(&version))
    }
}

/// These methods describe the version that the handle reached when it was made, as [`Model::inputs`] does.
#[cfg(feature = "server")]
impl Model {
    /// The most rows of a batch, if requests are merged.
    pub(crate) fn max_batch(&self) -> Option<usize> {
        self.info.max_batch()
    }

    pub(crate) fn user_data<T: Send + Sync + 'static>(&self) -> Option<Arc<T>> {
        (self.info.user_data.0.clone()? as Arc<dyn std::any::Any + Send + Sync>).downcast().ok()
    }

    /// Says whether the last request was alone in its queue, and was worth a spin-wait.
    pub(crate) fn answered_alone(&self) -> bool {
        self.route.find(self.named_version).is_ok_and(|version| version.least_loaded().queue.answered_alone())
    }

    pub(crate) fn metrics(&self) -> &ModelMetrics {
        &self.metrics
    }

    /// A handle for each version that this handle stands for: the one that it names, or else all.
    pub(crate) fn each_version(&self) -> Vec<Self> {
        let numbers = self.named_version.map_or_else(|| self.versions(), |number| vec![number]);
        numbers.into_iter().filter_map(|number| self.at_version(number).ok()).collect_small()
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Model").field(&self.name()).finish()
    }
}
