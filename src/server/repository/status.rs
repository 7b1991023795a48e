//! The state of every model at one moment. Readiness, the repository index, the metrics and the status page read this.

use std::sync::atomic::Ordering::Relaxed;

use super::manager::{ManagedModel, ModelManager};
use super::model_files::ModelFiles;
use super::serving_config::ServingConfig;
use crate::collections::CollectSmall;
use crate::collections::SortedMap;
use crate::protocol::IndexEntry;
use crate::server::counters::RequestTotals;
use crate::{EngineStats, Health, ModelStats};

pub struct RepositoryStatus {
    /// The engine's statistics. Its `models` have been moved into the field below.
    pub engine: EngineStats,
    /// The models that are loaded, are loading or have failed to load, sorted by name.
    pub models: Vec<ModelStatus>,
    /// True while the loads that began with the server are running.
    pub is_starting: bool,
    pub loads_succeeded: u64,
    pub loads_failed: u64,
}

pub struct ModelStatus {
    pub name: String,
    pub state: ModelState,
    /// Why the model cannot serve, or why its latest files failed to load.
    pub reason: Option<String>,
    pub affects_readiness: bool,
    /// `None` unless the model is loaded. The requests that the server rejected are counted as invalid.
    pub stats: Option<ModelStats>,
    pub totals: RequestTotals,
    /// The files and settings that its load ignored.
    pub warnings: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ModelState {
    Ready,
    Loading,
    Recovering,
    Failed,
}

impl ModelState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ready => "ready",
            Self::Loading => "loading",
            Self::Recovering => "recovering",
            Self::Failed => "failed",
        }
    }

    /// The state as Triton's repository index spells it.
    fn index_name(self) -> &'static str {
        match self {
            Self::Ready => "READY",
            Self::Loading => "LOADING",
            Self::Recovering | Self::Failed => "UNAVAILABLE",
        }
    }
}

impl RepositoryStatus {
    pub(super) fn of(manager: &ModelManager) -> Self {
        // This is read first. Otherwise a start that ends in between would seem to have loaded no models.
        let is_starting = manager.is_starting();
        let mut engine = manager.engine.stats();
        let mut entries = manager.entries();
        for stats in &engine.models {
            entries.get_or_insert_with(stats.name.clone(), Default::default);
        }
        // The engine lists its models by name too, so the two lists can be merged.
        let mut loaded = std::mem::take(&mut engine.models).into_iter().peekable();
        let mut models = Vec::new();
        for (name, entry) in entries {
            let stats = loaded.next_if(|stats| stats.name == name);
            if let Some(model) = ModelStatus::of(manager, name, &entry, stats) {
                models.push(model);
            }
        }
        let loads_succeeded = manager.loads_succeeded.load(Relaxed);
        let loads_failed = manager.loads_failed.load(Relaxed);
        Self { engine, models, is_starting, loads_succeeded, loads_failed }
    }

    /// The repository index, in which the models that are only `on_disk` show as unloaded.
    pub(super) fn into_index(self, on_disk: &[ModelFiles], only_ready: bool) -> Vec<IndexEntry> {
        let mut index = SortedMap::new();
        for ModelFiles { name, .. } in on_disk {
            let state = "UNAVAILABLE".into();
            let reason = "unloaded".into();
            index.insert(name.clone(), IndexEntry { name: name.clone(), version: String::new(), state, reason });
        }
        for model in self.models {
            if only_ready && model.state != ModelState::Ready {
                continue;
            }
            let entry = IndexEntry {
                name: model.name.clone(),
                version: model.stats.map(|stats| stats.version.to_string()).unwrap_or_default(),
                state: model.state.index_name().into(),
                reason: model.reason.unwrap_or_default(),
            };
            index.insert(model.name, entry);
        }
        index.into_values().collect_small()
    }
}

impl ModelStatus {
    /// Returns `None` for a model that is not loaded, is not loading, and has not failed to load.
    fn of(manager: &ModelManager, name: String, entry: &ManagedModel, mut stats: Option<ModelStats>) -> Option<Self> {
        let totals = entry.counters.totals();
        let mut reason = entry.load_error();
        let history = entry.history.lock();
        let state = match stats.as_ref().map(|stats| stats.health) {
            Some(Health::Ready) => ModelState::Ready,
            Some(Health::Recovering) => ModelState::Recovering,
            None if history.is_loading => ModelState::Loading,
            None if reason.is_none() => return None,
            _ => ModelState::Failed,
        };
        let affects_readiness = stats.is_some() || (history.is_expected && !history.is_loading);
        drop(history);
        if let Some(stats) = &mut stats {
            stats.requests.invalid += totals.rejected;
            reason = stats.last_failure.clone().filter(|_| state != ModelState::Ready).or(reason);
        }
        let config = manager.engine.model(&name).ok().and_then(|model| model.user_data::<ServingConfig>());
        let warnings = config.map(|config| config.warnings.clone()).unwrap_or_default();
        Some(Self { name, state, reason, affects_readiness, stats, totals, warnings })
    }
}
