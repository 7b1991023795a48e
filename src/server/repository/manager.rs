//! Loads, hot-swaps and unloads the repository's models, and remembers each model's latest load and its failure.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use parking_lot::{Mutex, RwLock};
use tokio::sync::{OwnedMutexGuard, Semaphore};
use tracing::info;

use super::load_plan::{LoadPlan, LoadPlanner};
use super::model_files::ModelFiles;
use super::options::RepositoryOptions;
use super::pbtxt::PbtxtMessage;
use super::scan::{ScanResult, scan};
use super::serving_config::ServingConfig;
use crate::collections::SortedMap;
use crate::options::FileLog;
use crate::options::file_log::FileStamp;
use crate::process::log_once;
use crate::server::api_error::{ApiError, ApiErrorKind, Result};
use crate::server::counters::RequestCounters;
use crate::server::spin::SpinHint;
use crate::{Engine, Error, ErrorKind, Health, Model, TensorInfo};

/// Each load holds its file in memory, so their number is bounded.
const MAX_CONCURRENT_LOADS: usize = 8;
/// After a failed load, first use does not try the same files again for this long.
const RETRY_AFTER: Duration = Duration::from_secs(10);

pub struct ModelManager {
    pub engine: Engine,
    pub options: RepositoryOptions,
    pub loads_succeeded: AtomicU64,
    pub loads_failed: AtomicU64,
    is_starting: AtomicBool,
    /// Only names that the engine or a scan knows get an entry, so clients cannot make this map grow.
    entries: RwLock<SortedMap<String, Arc<ManagedModel>>>,
    load_permits: Semaphore,
    /// The configuration of the models that the application has loaded itself.
    default_config: Arc<ServingConfig>,
}

/// The server's state for one model name, across its versions.
#[derive(Default)]
pub struct ManagedModel {
    pub counters: RequestCounters,
    pub spin_hint: SpinHint,
    /// Held for the whole of a load or an unload.
    pub(super) load_lock: Arc<tokio::sync::Mutex<()>>,
    pub(super) history: Mutex<LoadHistory>,
}

/// The state and the outcome of a model's latest load.
#[derive(Default)]
pub struct LoadHistory {
    pub is_loading: bool,
    /// True if the server was started to serve this model, so that a failed load makes the server unready.
    pub is_expected: bool,
    /// Set if the latest load failed. An earlier version may still be serving.
    failure: Option<LoadFailure>,
    /// The [`ModelFiles::fingerprint`] that the latest load began with.
    pub fingerprint: Option<u64>,
    /// The files that the latest load read, in one log for each version that it tried.
    file_logs: Vec<FileLog>,
    /// The configuration that a client gave in place of `config.pbtxt`, if the model then loaded.
    client_config: Option<PbtxtMessage>,
}

struct LoadFailure {
    error: ApiError,
    time: Instant,
}

/// One version of a model, with the configuration that belongs to that version.
pub struct ServedModel {
    pub model: Model,
    pub entry: Arc<ManagedModel>,
    pub config: Arc<ServingConfig>,
}

/// The exclusive right to load or unload one model.
pub struct LoadGuard {
    name: String,
    entry: Arc<ManagedModel>,
    _lock: OwnedMutexGuard<()>,
}

pub enum LoadReason {
    /// The server loads every model, as it starts or as the model appears.
    LoadAll,
    FilesChanged,
    FirstUse,
    ClientRequest {
        config: Option<PbtxtMessage>,
    },
}

impl ServedModel {
    /// The outputs that clients see, in the order in which they see them.
    pub fn visible_outputs(&self) -> impl Iterator<Item = &TensorInfo> + Clone {
        self.config.visible_outputs(self.model.outputs())
    }
}

impl ManagedModel {
    pub(super) fn load_error(&self) -> Option<String> {
        self.history.lock().failure.as_ref().map(|failure| failure.error.message.clone())
    }

    /// The files that the latest load read and that have changed since.
    pub(super) fn changed_files(&self) -> Vec<(PathBuf, Option<FileStamp>)> {
        let logs = self.history.lock().file_logs.clone();
        let mut changes = Vec::new();
        for log in &logs {
            changes.append(&mut log.changes());
        }
        changes
    }
}

impl ModelManager {
    pub fn new(engine: Engine, options: RepositoryOptions) -> Self {
        Self {
            engine,
            options,
            loads_succeeded: AtomicU64::new(0),
            loads_failed: AtomicU64::new(0),
            is_starting: AtomicBool::new(false),
            entries: RwLock::default(),
            load_permits: Semaphore::new(MAX_CONCURRENT_LOADS),
            default_config: Arc::default(),
        }
    }

    /// Finds every model on disk, or `only` the one of that name.
    pub fn scan(&self, only: Option<&str>) -> crate::Result<Vec<ModelFiles>> {
        Ok(self.log_ignored_files(scan(&self.options.paths, only)?))
    }

    /// Logs the scan's new warnings, and returns its models.
    pub fn log_ignored_files(&self, scan: ScanResult) -> Vec<ModelFiles> {
        for warning in &scan.warnings {
            log_once!(key: warning, warn, warning, "a file is passed over");
        }
        scan.models
    }

    /// True while the loads that began with the server are running.
    pub fn is_starting(&self) -> bool {
        self.is_starting.load(Acquire)
    }

    pub fn entry(&self, name: &str) -> Option<Arc<ManagedModel>> {
        self.entries.read().get(name).cloned()
    }

    pub fn entries(&self) -> SortedMap<String, Arc<ManagedModel>> {
        self.entries.read().clone()
    }

    pub fn served(&self, model: Model) -> ServedModel {
        let entry = self.entry_or_insert(model.name());
        let config = model.user_data().unwrap_or_else(|| self.default_config.clone());
        ServedModel { model, entry, config }
    }

    fn entry_or_insert(&self, name: &str) -> Arc<ManagedModel> {
        self.entry(name).unwrap_or_else(|| {
            let mut entries = self.entries.write();
            // The application may unload models without telling the server, so stale entries are dropped here.
            entries.retain(|name, entry| {
                Arc::strong_count(entry) > 1 || entry.load_error().is_some() || self.engine.model(name).is_ok()
            });
            entries.get_or_insert_with(name.into(), Arc::default).clone()
        })
    }

    pub async fn lock_model(&self, name: &str) -> LoadGuard {
        loop {
            let entry = self.entry_or_insert(name);
            let lock = entry.load_lock.clone().lock_owned().await;
            // If an unload got the lock first, it has removed this entry, and the new entry must be locked.
            if self.entry(name).is_some_and(|current| Arc::ptr_eq(&current, &entry)) {
                return LoadGuard { name: name.into(), entry, _lock: lock };
            }
        }
    }

    /// Locks every model before it returns, so that the first requests wait for their models. The future runs the loads.
    pub fn load_all(self: &Arc<Self>, models: Vec<ModelFiles>) -> BoxFuture<'static, ()> {
        self.is_starting.store(true, Release);
        let mut loads = FuturesUnordered::new();
        for files in models {
            let entry = self.entry_or_insert(&files.name);
            if let Ok(lock) = entry.load_lock.clone().try_lock_owned() {
                let guard = LoadGuard { name: files.name.clone(), entry, _lock: lock };
                loads.push(self.clone().load(guard, files, LoadReason::LoadAll));
            }
        }
        let manager = self.clone();
        Box::pin(async move {
            let total = loads.len();
            let mut failed = 0;
            while let Some(outcome) = loads.next().await {
                failed += usize::from(outcome.is_err());
            }
            manager.is_starting.store(false, Release);
            info!(loaded = total - failed, failed, "started");
        })
    }

    /// Loads or hot-swaps a model, unless these same files are serving already.
    pub async fn load(self: Arc<Self>, guard: LoadGuard, files: ModelFiles, reason: LoadReason) -> Result<()> {
        let name = guard.name.as_str();
        let started = Instant::now();
        let health = self.engine.model(name).ok().map(|model| model.stats().health);
        let was_loaded = health.is_some();
        let files_changed = !guard.entry.changed_files().is_empty();
        let client_config = {
            let mut history = guard.entry.history.lock();
            let has_same_files = history.fingerprint == Some(files.fingerprint) && !files_changed;
            let is_healthy = history.failure.is_none() && health.is_some_and(|health| health != Health::Failed);
            let recent_failure =
                history.failure.as_ref().filter(|failure| has_same_files && failure.time.elapsed() < RETRY_AFTER);
            let client_config = match (&reason, recent_failure) {
                (LoadReason::FirstUse, _) if was_loaded => return Ok(()),
                (LoadReason::FirstUse, Some(failure)) => return Err(failure.error.clone()),
                // The model was unloaded while this load waited for the lock, or the application loaded it itself.
                (LoadReason::FilesChanged, _) if history.fingerprint.is_none() => return Ok(()),
                (LoadReason::ClientRequest { config }, _) if *config != history.client_config => config.clone(),
                _ if has_same_files && is_healthy => return Ok(()),
                _ => history.client_config.clone(),
            };
            history.is_expected |= matches!(reason, LoadReason::LoadAll);
            history.is_loading = true;
            history.fingerprint = Some(files.fingerprint);
            history.file_logs.clear();
            client_config
        };

        let outcome = self.load_newest_version(&guard, &files, client_config.as_ref(), was_loaded).await;
        let outcome = outcome.map_err(|error| load_error(&error, &files));
        let serving = self.engine.model(name).is_ok();
        match &outcome {
            Ok(model) => {
                self.loads_succeeded.fetch_add(1, Relaxed);
                let stats = model.stats();
                let ms = started.elapsed().as_millis() as u64;
                info!(model = name, version = stats.version, device = stats.device, ms, "loaded");
            }
            Err(error) => {
                self.loads_failed.fetch_add(1, Relaxed);
                let key = (&files.name, files.fingerprint, &error.message);
                log_once!(key: key, error, model = name, error = error.message, serving, "failed to load");
            }
        }
        let mut history = guard.entry.history.lock();
        history.is_loading = false;
        history.failure =
            outcome.as_ref().err().map(|error| LoadFailure { error: error.clone(), time: Instant::now() });
        let loaded_older_version = serving && !was_loaded;
        if outcome.is_ok() || loaded_older_version {
            history.client_config = client_config;
        }
        outcome.map(drop)
    }

    /// If the newest version fails and no version is serving, the newest one that does load is served instead, as it would
    /// be if the server had kept running. The first failure is returned either way.
    async fn load_newest_version(
        &self,
        guard: &LoadGuard,
        files: &ModelFiles,
        client_config: Option<&PbtxtMessage>,
        is_swap: bool,
    ) -> crate::Result<Model> {
        let _permit = self.load_permits.acquire().await;
        let planner = |max_version| {
            let file_log = FileLog::default();
            guard.entry.history.lock().file_logs.push(file_log.clone());
            LoadPlanner { files, client_config, defaults: &*self.options.defaults, max_version, is_swap, file_log }
        };
        let (mut version, outcome) = self.load_version(planner(u64::MAX)).await;
        if is_swap || outcome.is_ok() {
            return outcome;
        }
        while let Some((&older, _)) = files.versions.range(..version).next_back() {
            let fallback;
            (version, fallback) = self.load_version(planner(older)).await;
            if fallback.is_ok() {
                let key = (&files.name, files.fingerprint);
                log_once!(key: key, warn, model = files.name, version, "an older version serves, because the newest failed to load");
                break;
            }
        }
        outcome
    }

    /// Returns the number of the version that was tried, and the outcome.
    async fn load_version(&self, planner: LoadPlanner<'_>) -> (u64, crate::Result<Model>) {
        let name = planner.files.name.as_str();
        let LoadPlan { spec, version, warnings } = match planner.plan() {
            Ok(plan) => plan,
            Err(error) => {
                let newest = planner.files.versions.range(..=planner.max_version).next_back();
                return (newest.map_or(0, |(&number, _)| number), Err(error));
            }
        };
        for warning in &warnings {
            let key = (name, planner.files.fingerprint, warning);
            log_once!(key: key, warn, model = name, warning, "a file or a setting is not used");
        }
        let pending = if planner.is_swap { self.engine.swap(name, spec) } else { self.engine.load(name, spec) };
        (version, pending.await)
    }

    pub async fn unload(self: Arc<Self>, guard: LoadGuard) -> Result<()> {
        let name = guard.name.as_str();
        let outcome = if self.engine.model(name).is_ok() { self.engine.unload(name).await } else { Ok(()) };
        self.entries.write().remove(name);
        info!(model = name, "unloaded");
        Ok(outcome?)
    }
}

/// A load that would fail again with the same files is an invalid request. Any other failure may be temporary.
fn load_error(error: &Error, files: &ModelFiles) -> ApiError {
    use ErrorKind::{InvalidInput, InvalidModel, Io, NotFound, OutOfMemory, Unsupported};
    let is_permanent = matches!(error.kind(), NotFound | Io | InvalidModel | Unsupported | InvalidInput | OutOfMemory);
    let kind = if is_permanent { ApiErrorKind::Invalid } else { ApiErrorKind::Unavailable };
    ApiError::new(kind, files.hide_repository_path(error.to_string()))
}
