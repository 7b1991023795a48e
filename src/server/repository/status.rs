//! The state of every model at one moment. Readiness, the repository index, the metrics and the status page read this.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::managed_model::{LoadHistory, ManagedModel};
use super::manager::ModelManager;
use super::model_files::ModelFiles;
use crate::collections::CollectSmall;
use crate::collections::SortedMap;
use crate::protocol::IndexEntry;
use crate::{EngineStats, Health, Model, ModelStats};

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
    /// The state of its default version.
    pub state: ModelState,
    /// Why the model cannot serve, or why its latest files failed to load.
    pub reason: Option<String>,
    pub affects_readiness: bool,
    /// `None` unless the model is loaded. The requests that the server rejected are counted as invalid.
    pub stats: Option<ModelStats>,
    /// The files and settings that its load ignored.
    pub warnings: Vec<String>,
    /// The loaded versions, from the lowest up. With several, also those that are loading or have failed to load.
    pub versions: Vec<VersionStatus>,
    /// True if several versions are loaded, or if its configuration allows that.
    pub has_several_versions: bool,
}

/// The fields mean what those of [`ModelStatus`] do.
pub struct VersionStatus {
    pub number: u64,
    pub state: ModelState,
    pub reason: Option<String>,
    pub stats: Option<ModelStats>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ModelState {
    Ready,
    Loading,
    Recovering,
    Failed,
}

impl ModelState {
    fn of(health: Health) -> Self {
        match health {
            Health::Ready => Self::Ready,
            Health::Recovering => Self::Recovering,
            _ => Self::Failed,
        }
    }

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

    /// The repository index, with an entry for each version. The models that are only `on_disk` show as unloaded.
    pub(super) fn into_index(self, on_disk: &[ModelFiles], only_ready: bool) -> Vec<IndexEntry> {
        let mut index = SortedMap::new();
        for ModelFiles { name, .. } in on_disk {
            let state = "UNAVAILABLE".into();
            let reason = "unloaded".into();
            index.insert(name.clone(), vec![IndexEntry { name: name.clone(), version: String::new(), state, reason }]);
        }
        for model in self.models {
            let mut entries = Vec::new();
            let mut add = |version: String, state: ModelState, reason: Option<String>| {
                if !only_ready || state == ModelState::Ready {
                    let state = state.index_name().into();
                    let reason = reason.unwrap_or_default();
                    entries.push(IndexEntry { name: model.name.clone(), version, state, reason });
                }
            };
            if model.versions.is_empty() {
                add(String::new(), model.state, model.reason);
            }
            for version in model.versions {
                add(version.number.to_string(), version.state, version.reason);
            }
            index.insert(model.name, entries);
        }
        index.into_values().flatten().collect_small()
    }
}

impl ModelStatus {
    /// Returns `None` for a model that is not loaded, is not loading, and has not failed to load.
    fn of(manager: &ModelManager, name: String, entry: &ManagedModel, stats: Option<ModelStats>) -> Option<Self> {
        let loaded_versions = manager.engine.model(&name).map(|model| model.each_version()).unwrap_or_default();
        let history = entry.history.lock();
        let default = stats.as_ref().filter(|_| !entry.lacks_default.load(Acquire));
        let state = match default {
            Some(stats) => ModelState::of(stats.health),
            None if history.is_loading => ModelState::Loading,
            None if history.failure.is_none() => return None,
            None => ModelState::Failed,
        };
        let load_error = || history.failure.as_ref().map(|failure| failure.error.message.clone());
        let versions = VersionStatus::all(&loaded_versions, &history);
        Some(Self {
            name,
            state,
            reason: default.and_then(failure_in_service).or_else(load_error),
            affects_readiness: stats.is_some() || (history.is_expected && !history.is_loading),
            stats: stats.map(count_rejections),
            warnings: history.warnings.clone(),
            has_several_versions: history.has_several_versions || versions.len() > 1,
            versions,
        })
    }

    /// True if its default version can serve, and no other version has failed or is recovering.
    pub fn is_wholly_ready(&self) -> bool {
        let is_fine = |version: &VersionStatus| matches!(version.state, ModelState::Ready | ModelState::Loading);
        self.state == ModelState::Ready && self.versions.iter().all(is_fine)
    }
}

impl VersionStatus {
    fn all(loaded: &[Model], history: &LoadHistory) -> Vec<Self> {
        let mut versions = SortedMap::new();
        for (&number, reason) in &history.version_failures {
            versions
                .insert(number, Self { number, state: ModelState::Failed, reason: Some(reason.clone()), stats: None });
        }
        for &number in history.loading_versions.iter().filter(|_| history.has_several_versions) {
            versions.get_or_insert_with(number, || Self {
                number,
                state: ModelState::Loading,
                reason: None,
                stats: None,
            });
        }
        let shared_failure = history.failure.as_ref().filter(|failure| !failure.is_of_one_version);
        // A version that has been unloaded meanwhile is stopped.
        for stats in loaded.iter().map(Model::stats).filter(|stats| stats.health != Health::Stopped) {
            let number = stats.version;
            let load_error = history.version_failures.get(&number).or(shared_failure.map(|it| &it.error.message));
            let reason = failure_in_service(&stats).or_else(|| load_error.cloned());
            let state = ModelState::of(stats.health);
            versions.insert(number, Self { number, state, reason, stats: Some(count_rejections(stats)) });
        }
        versions.into_values().collect_small()
    }
}

/// Why a loaded model or version cannot serve, if it cannot.
fn failure_in_service(stats: &ModelStats) -> Option<String> {
    stats.last_failure.clone().filter(|_| stats.health != Health::Ready)
}

fn count_rejections(mut stats: ModelStats) -> ModelStats {
    stats.requests.invalid += stats.responses.rejected;
    stats
}
