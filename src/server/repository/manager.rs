//! Loads, hot-swaps and unloads the repository's models, and remembers each model's latest load and its failure.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use parking_lot::RwLock;
use tokio::sync::{OwnedMutexGuard, Semaphore};
use tracing::info;

use super::managed_model::{LoadFailure, ManagedModel};
use super::model_files::ModelFiles;
use super::options::RepositoryOptions;
use super::pbtxt::PbtxtMessage;
use super::scan::{ScanResult, scan};
use super::serving_config::ServingConfig;
use super::version_loader::{LoadReport, VersionLoader};
use crate::collections::SortedMap;
use crate::process::Awaiting;
use crate::process::log_once;
use crate::server::api_error::{ApiError, ApiErrorKind, Result};
use crate::{Engine, Error, ErrorKind, Health, Model, Request, TensorInfo};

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
    /// The options for a request that `arrived` with Triton's priority `level`, its own `timeout`, and its gRPC deadline.
    pub fn request(&self, level: u64, timeout: Option<Duration>, grpc: Option<Duration>, arrived: Instant) -> Request {
        let scheduling = &self.config.scheduling;
        let mut request = self.model.request().priority(scheduling.priority(level));
        let timeouts = scheduling.timeouts(level, timeout);
        if let Some(timeout) = timeouts.total.into_iter().chain(grpc).min() {
            // Subtract the time already spent. Ignore less than 1 ms, so that the error quotes the client's own timeout.
            let spent = Some(arrived.elapsed()).filter(|spent| spent.as_millis() > 0).unwrap_or_default();
            request = request.timeout(timeout.saturating_sub(spent));
        }
        timeouts.queue.into_iter().fold(request, Request::queue_timeout)
    }

    /// Waits for one of the model's answers. A mounted server runs on the application's threads, which must not spin-wait.
    pub async fn wait<T>(&self, is_mounted: bool, answer: impl Future<Output = T>) -> T {
        if is_mounted {
            return answer.await;
        }
        let awaiting = if self.model.answered_alone() { Awaiting::LoneAnswer } else { Awaiting::QuickAnswer };
        self.entry.spin_hint.wait(awaiting, answer).await
    }

    pub fn visible_inputs(&self) -> impl Iterator<Item = &TensorInfo> {
        self.model.inputs().iter().filter(|input| self.config.shows_input(input.name()))
    }

    /// The outputs that clients see, in the order in which they see them.
    pub fn visible_outputs(&self) -> impl Iterator<Item = &TensorInfo> + Clone {
        self.config.visible_outputs(self.model.outputs())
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

    /// Loads, hot-swaps and unloads a model's versions, unless these same files are serving already.
    pub async fn load(self: Arc<Self>, guard: LoadGuard, files: ModelFiles, reason: LoadReason) -> Result<()> {
        let name = guard.name.as_str();
        let versions = self.engine.model(name).map(|model| model.each_version()).unwrap_or_default();
        let was_loaded = !versions.is_empty();
        let has_failed = versions.iter().any(|version| version.stats().health == Health::Failed);
        let files_changed = !guard.entry.changed_files().is_empty();
        let client_config = {
            let mut history = guard.entry.history.lock();
            let has_same_files = history.fingerprint == Some(files.fingerprint) && !files_changed;
            let is_healthy = history.failure.is_none() && was_loaded && !has_failed;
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

        if let Err(error) = self.load_step_models(&guard.entry, &files, client_config.as_ref()).await {
            return self.record_load(&guard.entry, &files, Err(error), client_config);
        }
        let permit = self.load_permits.acquire().await;
        let loader = VersionLoader::new(&self.engine, &self.options, &guard.entry, &files, client_config.as_ref());
        let report = loader.run().await;
        drop(permit);
        self.record_load(&guard.entry, &files, report, client_config)
    }

    /// Logs and remembers how a load has ended, and returns its first failure.
    fn record_load(
        &self,
        entry: &ManagedModel,
        files: &ModelFiles,
        report: crate::Result<LoadReport>,
        client_config: Option<PbtxtMessage>,
    ) -> Result<()> {
        let serving = self.engine.model(&files.name).is_ok();
        let mut history = entry.history.lock();
        let is_of_one_version = report.is_ok() && history.has_several_versions;
        let mut errors = Vec::new();
        match report {
            Err(error) => errors.push(load_error(&error, files)),
            Ok(LoadReport { failures, warnings, has_loaded }) => {
                if has_loaded || failures.is_empty() {
                    history.client_config = client_config;
                }
                history.warnings = warnings;
                history.version_failures = SortedMap::new();
                for (number, mut error) in failures {
                    if is_of_one_version {
                        error = error.context(format_args!("version {number}"));
                        history.version_failures.insert(number, load_error(&error, files).message);
                    }
                    errors.push(load_error(&error, files));
                }
            }
        }
        let first = errors.first().cloned();
        history.failure = first.clone().map(|error| LoadFailure { error, time: Instant::now(), is_of_one_version });
        history.is_loading = false;
        history.loading_versions.clear();
        drop(history);

        for error in &errors {
            let key = (&files.name, files.fingerprint, &error.message);
            log_once!(key: key, error, model = files.name, error = error.message, serving, "failed to load");
        }
        let counter = if errors.is_empty() { &self.loads_succeeded } else { &self.loads_failed };
        counter.fetch_add(1, Relaxed);
        first.map_or(Ok(()), Err)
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
