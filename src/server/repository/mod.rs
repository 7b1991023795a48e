//! The model repository: finds models on disk, reads their configurations, and loads, hot-swaps and unloads them.
//!
//! A name from a client is only compared with the names that a scan has found, and never becomes part of a path. Scans and
//! loads run on the repository's own thread, so a load continues if the client that asked for it disconnects.
//!
//! A load goes through these files in order: `scan` finds the `model_files`, `manager` decides whether they need a load,
//! `load_plan` reads `model_toml` and `triton` and builds a `ModelSpec` for each version, `version_loader` gives those to
//! the engine, and `serving_config` is what stays with a loaded version.

mod ignored_files;
mod labels;
mod listing;
mod load_plan;
mod managed_model;
mod manager;
mod model_files;
mod model_toml;
mod options;
mod pbtxt;
mod scan;
mod scheduling;
mod sequence_batching;
mod serving_config;
mod shapes;
mod status;
mod step_models;
mod text;
mod triton;
mod version_loader;
mod version_policy;
mod watch;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Instant;

use futures_util::future::BoxFuture;
pub use labels::LabelFit;
pub use manager::ServedModel;
pub use options::{Loading, ModelPath, RepositoryOptions};
pub use shapes::TensorSide;
pub use status::{ModelState, ModelStatus, RepositoryStatus, VersionStatus};
use tokio::sync::Mutex;
use tokio::task::JoinHandle;
pub use version_policy::VersionPolicy;

use self::manager::{LoadReason, ModelManager};
use self::model_files::ModelFiles;
use self::pbtxt::PbtxtMessage;
use super::api_error::{ApiError, Result, api_error, require};
use super::offload::run_detached;
use crate::collections::CollectSmall;
use crate::protocol::{IndexEntry, TaskThread};
use crate::{Engine, ErrorKind, Health, Model};

pub struct Repository {
    manager: Arc<ModelManager>,
    thread: TaskThread,
    watcher: Option<JoinHandle<()>>,
    /// Callers queue for a scan here and not on the thread, so that a client that disconnects leaves no work behind.
    scan_lock: Arc<Mutex<()>>,
}

impl Repository {
    pub fn open(engine: Engine, options: RepositoryOptions) -> crate::Result<Self> {
        let scan = scan::scan_at_start(&options.paths)?;
        let manager = Arc::new(ModelManager::new(engine, options));
        let thread = TaskThread::start("vks-repository")?;
        let models = manager.log_ignored_files(scan);
        if manager.options.loading == Loading::AtStart {
            thread.handle.spawn(manager.load_all(models.clone()));
        }
        let watcher = manager.options.watch_interval.map(|interval| {
            let task: BoxFuture<()> = Box::pin(watch::watch(manager.clone(), interval, models));
            thread.handle.spawn(task)
        });
        Ok(Self { manager, thread, watcher, scan_lock: Arc::default() })
    }

    /// Runs a background task of the server on the repository's thread, until the repository is dropped.
    pub fn spawn(&self, task: BoxFuture<'static, ()>) {
        self.thread.handle.spawn(task);
    }

    pub fn stop_watching(&self) {
        if let Some(watcher) = &self.watcher {
            watcher.abort();
        }
    }

    pub fn is_loaded(&self, name: &str) -> bool {
        self.manager.engine.model(name).is_ok()
    }

    /// Says whether the model is loaded, or was given to the server under this name.
    pub fn is_named(&self, name: &str) -> bool {
        let has_name = |path: &ModelPath| matches!(path, ModelPath::Model { name: own, .. } if own == name);
        self.manager.options.paths.iter().any(has_name) || self.is_loaded(name)
    }

    pub fn is_starting(&self) -> bool {
        self.manager.is_starting()
    }

    /// Returns a version of a model if it is loaded right now. An empty `version` is the default.
    pub fn loaded(&self, name: &str, version: &str) -> Option<ServedModel> {
        let model = self.manager.engine.model(name).ok()?;
        if version.is_empty() {
            return Some(self.manager.served(model)).filter(|served| !served.entry.lacks_default.load(Acquire));
        }
        Some(self.manager.served(model.at_version(version.parse().ok()?).ok()?))
    }

    /// The version that `model` describes, with its configuration.
    pub fn served(&self, model: Model) -> ServedModel {
        self.manager.served(model)
    }

    pub fn all(&self) -> Vec<ServedModel> {
        self.manager.engine.models().into_iter().map(|model| self.manager.served(model)).collect_small()
    }

    pub fn status(&self) -> RepositoryStatus {
        RepositoryStatus::of(&self.manager)
    }

    /// As [`Self::loaded`], but waits for the load if that is running or happens on first use.
    pub async fn model(&self, name: &str, version: &str, deadline: Option<Instant>) -> Result<ServedModel> {
        match self.loaded(name, version) {
            Some(served) => Ok(served),
            None => Box::pin(self.wait_for_load(name, version, deadline)).await,
        }
    }

    /// As [`Self::model`], for an inference. A lazy model reads its weights at its first inference. If its files have
    /// changed by then, it is reloaded first, so that its labels and options match those weights.
    pub async fn model_for_inference(
        &self,
        name: &str,
        version: &str,
        deadline: Option<Instant>,
    ) -> Result<ServedModel> {
        let served = self.model(name, version, deadline).await?;
        if !served.config.awaits_first_use.load(Relaxed) {
            return Ok(served);
        }
        let files = served.config.files.clone();
        let reload_if_changed = async {
            if !run_detached(&self.thread.handle, async move { files.changes() }).await?.is_empty() {
                self.load_files(self.find(name).await?, LoadReason::FilesChanged).await?;
            }
            Ok(())
        };
        // A failed load is logged by the manager, and the request then fails with the model's own error.
        let _: Result<()> = Box::pin(with_deadline(deadline, name, reload_if_changed)).await?;
        served.config.awaits_first_use.store(false, Relaxed);
        self.model(name, version, deadline).await
    }

    /// Fails with the error that a request to the model would get.
    pub async fn check_ready(&self, name: &str, version: &str) -> Result<()> {
        // A readiness check waits for a load only where the check itself starts one.
        let deadline = (self.manager.options.loading != Loading::OnFirstUse).then(Instant::now);
        let health = self.model(name, version, deadline).await?.model.stats().health;
        require!(health == Health::Ready, Unavailable, "model {name:?} is {health}");
        Ok(())
    }

    async fn wait_for_load(&self, name: &str, version: &str, deadline: Option<Instant>) -> Result<ServedModel> {
        let is_loaded = match self.manager.engine.model(name) {
            Err(error) if error.kind() == ErrorKind::Stopped => return Err(error.into()),
            model => model.is_ok(),
        };
        if !is_loaded && self.manager.options.loading == Loading::OnFirstUse {
            let files = with_deadline(deadline, name, self.find(name)).await??;
            // A failed load is reported below as an unavailable model, and not as an invalid request.
            let _ = with_deadline(deadline, name, self.load_files(files, LoadReason::FirstUse)).await?;
        } else if let Some(entry) = self.manager.entry(name).filter(|entry| !is_loaded || entry.is_loading(version)) {
            drop(with_deadline(deadline, name, entry.load_lock.lock()).await?);
        }
        self.loaded(name, version).ok_or_else(|| self.not_loaded_error(name, version))
    }

    fn not_loaded_error(&self, name: &str, version: &str) -> ApiError {
        let entry = self.manager.entry(name).unwrap_or_default();
        let own_failure =
            version.parse().ok().and_then(|number: u64| entry.history.lock().version_failures.get(&number).cloned());
        let model = self.manager.engine.model(name).ok();
        if let Some(model) = model.filter(|_| !version.is_empty() && own_failure.is_none()) {
            let serving: Vec<_> = model.versions().iter().map(u64::to_string).collect_small();
            let noun = if serving.len() > 1 { "versions" } else { "version" };
            return api_error!(NotFound, "model {name:?} serves {noun} {}, and not {version:?}", serving.join(", "));
        }
        match own_failure.or_else(|| entry.load_error()) {
            Some(reason) => api_error!(Unavailable, "model {name:?} failed to load: {reason}"),
            None => api_error!(NotFound, "no model {name:?} is loaded"),
        }
    }

    /// Loads a model, or hot-swaps it if its files have changed. Each parameter is a key, with its value if that is a
    /// string. The only one supported is Triton's `config`, which is JSON that replaces `config.pbtxt`.
    pub async fn load(&self, name: &str, parameters: &[(&str, Option<&str>)]) -> Result<()> {
        let mut config = None;
        for &(key, text) in parameters {
            require!(key == "config", Invalid, "a load takes no parameter {key:?}; files must be in the repository");
            let json = serde_json::from_str(text.unwrap_or_default());
            let json = json.map_err(|error| api_error!(Invalid, "\"config\" is no JSON object: {error}"))?;
            config = Some(PbtxtMessage::from_json(json));
        }
        self.load_files(self.find(name).await?, LoadReason::ClientRequest { config }).await
    }

    /// Unloading a model that is in the repository but is not loaded succeeds.
    pub async fn unload(&self, name: &str) -> Result<()> {
        if self.manager.entry(name).is_none() && !self.is_loaded(name) {
            return self.find(name).await.map(drop);
        }
        let guard = self.manager.lock_model(name).await;
        run_detached(&self.thread.handle, self.manager.clone().unload(guard)).await?
    }

    pub async fn index(&self, only_ready: bool) -> Result<Vec<IndexEntry>> {
        let on_disk = if only_ready { Vec::new() } else { self.scan(None).await? };
        Ok(self.status().into_index(&on_disk, only_ready))
    }

    async fn load_files(&self, files: ModelFiles, reason: LoadReason) -> Result<()> {
        let guard = self.manager.lock_model(&files.name).await;
        run_detached(&self.thread.handle, self.manager.clone().load(guard, files, reason)).await?
    }

    async fn find(&self, name: &str) -> Result<ModelFiles> {
        self.scan(Some(name.into())).await?.pop().ok_or_else(|| api_error!(NotFound, "there is no model {name:?}"))
    }

    /// Finds every model on disk, or `only` the one of that name.
    async fn scan(&self, only: Option<String>) -> Result<Vec<ModelFiles>> {
        let manager = self.manager.clone();
        let guard = self.scan_lock.clone().lock_owned().await;
        let scan = async move {
            let _guard = guard;
            manager.scan(only.as_deref())
        };
        Ok(run_detached(&self.thread.handle, scan).await??)
    }
}

async fn with_deadline<T>(deadline: Option<Instant>, name: &str, work: impl Future<Output = T>) -> Result<T> {
    let Some(deadline) = deadline else { return Ok(work.await) };
    let outcome = tokio::time::timeout_at(deadline.into(), work).await;
    outcome.map_err(|_| api_error!(DeadlineExceeded, "model {name:?} is still loading"))
}
