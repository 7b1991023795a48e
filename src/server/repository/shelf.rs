//! What the server knows of each model beside what the engine does, and the loads and unloads that change it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use parking_lot::{Mutex, RwLock};
use tokio::sync::{OwnedMutexGuard, Semaphore};
use tracing::{error, info, warn};

use super::Policy;
use super::found::Found;
use super::notes::Notes;
use super::pbtxt::Message;
use super::recipe::{Attempt, Recipe};
use super::scan::{Scan, scan};
use crate::options::FileLog;
use crate::options::file_log::FileStamp;
use crate::server::awake::Tempo;
use crate::server::failure::{Failure, Fault, Result};
use crate::server::observe::Tally;
use crate::{Engine, ErrorKind, Health, Model};

/// A load holds its file in memory.
const LOADS_AT_ONCE: usize = 8;
/// For so long, using a model whose load failed does not load the same files again.
const RETRY_AFTER: Duration = Duration::from_secs(10);

pub struct Shelf {
    pub engine: Engine,
    pub policy: Policy,
    /// Those that succeeded, and those that failed.
    pub loads: [AtomicU64; 2],
    starting: AtomicBool,
    /// Only a name of the engine or of the repository gets one.
    entries: RwLock<BTreeMap<String, Arc<Entry>>>,
    slots: Semaphore,
    /// What the log has said to be passed over, so that it says so once.
    reported: Mutex<BTreeSet<String>>,
    /// For the models that the host has loaded itself.
    no_notes: Arc<Notes>,
}

#[derive(Default)]
pub struct Entry {
    pub tally: Tally,
    pub tempo: Tempo,
    /// Held for the whole of a load or an unload.
    pub(super) turn: Arc<tokio::sync::Mutex<()>>,
    pub(super) state: Mutex<State>,
}

#[derive(Default)]
pub struct State {
    pub loading: bool,
    /// Whether the server was started to serve it, so that its failure bears on readiness.
    pub is_due: bool,
    /// Of the latest load. An earlier version may still serve.
    pub failure: Option<(Failure, Instant)>,
    /// Of the scan that the latest load began with.
    pub stamp: Option<u64>,
    /// The files that the latest load read, for each version that it tried.
    files: Vec<FileLog>,
    /// What a client gave in place of `config.pbtxt`, if the model then loaded.
    config: Option<Message>,
}

/// One version of a model, with the notes that belong to it.
pub struct Served {
    pub model: Model,
    pub entry: Arc<Entry>,
    pub notes: Arc<Notes>,
}

/// The sole right to load or unload a name.
pub struct Claim {
    name: String,
    entry: Arc<Entry>,
    _turn: OwnedMutexGuard<()>,
}

pub enum Cause {
    /// The server loads all models as it starts, or as they appear.
    Start,
    /// Its files have changed.
    Change,
    Use,
    Request(Option<Message>),
}

impl Entry {
    pub(super) fn failure(&self) -> Option<String> {
        self.state.lock().failure.as_ref().map(|(failure, _)| failure.message.clone())
    }

    /// The files that the latest load read and that have changed since.
    pub(super) fn changed_files(&self) -> Vec<(PathBuf, Option<FileStamp>)> {
        let logs = self.state.lock().files.clone();
        logs.iter().flat_map(FileLog::changes).collect()
    }
}

impl Shelf {
    pub fn new(engine: Engine, policy: Policy) -> Self {
        Self {
            engine,
            policy,
            loads: Default::default(),
            starting: AtomicBool::new(false),
            entries: RwLock::default(),
            slots: Semaphore::new(LOADS_AT_ONCE),
            reported: Mutex::default(),
            no_notes: Arc::default(),
        }
    }

    /// Every model on disk, or `only` the one of that name.
    pub fn scan(&self, only: Option<&str>) -> crate::Result<Vec<Found>> {
        Ok(self.report(scan(&self.policy.sources, only)?, only.is_none()))
    }

    /// Logs what a scan has newly passed over, and returns what it has found.
    pub fn report(&self, scan: Scan, is_complete: bool) -> Vec<Found> {
        let mut reported = self.reported.lock();
        scan.passed_over.difference(&reported).for_each(|warning| warn!(warning, "a file is passed over"));
        if is_complete {
            reported.clear();
        }
        reported.extend(scan.passed_over);
        scan.found
    }

    pub fn is_starting(&self) -> bool {
        self.starting.load(Acquire)
    }

    pub fn get(&self, name: &str) -> Option<Arc<Entry>> {
        self.entries.read().get(name).cloned()
    }

    pub fn entries(&self) -> BTreeMap<String, Arc<Entry>> {
        self.entries.read().clone()
    }

    pub fn served(&self, model: Model) -> Served {
        let entry = self.entry(model.name());
        let notes = model.user_data().unwrap_or_else(|| self.no_notes.clone());
        Served { model, entry, notes }
    }

    fn entry(&self, name: &str) -> Arc<Entry> {
        self.get(name).unwrap_or_else(|| {
            let mut entries = self.entries.write();
            // The host may unload models behind the server's back.
            entries.retain(|name, entry| {
                Arc::strong_count(entry) > 1 || entry.failure().is_some() || self.engine.model(name).is_ok()
            });
            entries.entry(name.into()).or_default().clone()
        })
    }

    pub async fn claim(&self, name: &str) -> Claim {
        loop {
            let entry = self.entry(name);
            let turn = entry.turn.clone().lock_owned().await;
            // An unload that came first has removed the entry.
            if self.get(name).is_some_and(|current| Arc::ptr_eq(&current, &entry)) {
                return Claim { name: name.into(), entry, _turn: turn };
            }
        }
    }

    /// Claims every name before it returns, so that the first requests wait for their models.
    pub fn start(self: &Arc<Self>, found: Vec<Found>) -> impl Future<Output = ()> + use<> {
        self.starting.store(true, Release);
        let load = |found: Found| {
            let entry = self.entry(&found.name);
            let claim = Claim { name: found.name.clone(), _turn: entry.turn.clone().try_lock_owned().ok()?, entry };
            Some(self.clone().load(claim, found, Cause::Start))
        };
        let loads = Vec::from_iter(found.into_iter().filter_map(load));
        let shelf = self.clone();
        async move {
            let outcomes = join_all(loads).await;
            let failed = outcomes.iter().filter(|outcome| outcome.is_err()).count();
            shelf.starting.store(false, Release);
            info!(loaded = outcomes.len() - failed, failed, "started");
        }
    }

    /// Loads or swaps a model, unless these files are serving already.
    pub async fn load(self: Arc<Self>, claim: Claim, found: Found, cause: Cause) -> Result<()> {
        let name = claim.name.as_str();
        let state = &claim.entry.state;
        let began = Instant::now();
        let health = self.engine.model(name).ok().map(|model| model.stats().health);
        let files_changed = !claim.entry.changed_files().is_empty();
        let config = {
            let mut state = state.lock();
            let is_same = state.stamp == Some(found.stamp) && !files_changed;
            let is_current = is_same && state.failure.is_none() && health.is_some_and(|it| it != Health::Failed);
            let recent = state.failure.as_ref().filter(|(_, when)| is_same && when.elapsed() < RETRY_AFTER);
            let config = match (&cause, recent) {
                (Cause::Use, _) if health.is_some() => return Ok(()),
                (Cause::Use, Some((failure, _))) => return Err(failure.clone()),
                // It was unloaded while the change waited for its turn, or it is the host's own.
                (Cause::Change, _) if state.stamp.is_none() => return Ok(()),
                (Cause::Request(config), _) if *config != state.config => config.clone(),
                _ if is_current => return Ok(()),
                _ => state.config.clone(),
            };
            state.is_due |= matches!(cause, Cause::Start);
            state.loading = true;
            state.stamp = Some(found.stamp);
            state.files.clear();
            config
        };

        let loaded = self.host(&claim, &found, config.as_ref(), health.is_some()).await.map_err(|error| {
            use ErrorKind::{InvalidInput, InvalidModel, Io, NotFound, OutOfMemory, Unsupported};
            let is_lasting =
                matches!(error.kind(), NotFound | Io | InvalidModel | Unsupported | InvalidInput | OutOfMemory);
            Failure::new(if is_lasting { Fault::Invalid } else { Fault::Unavailable }, found.shorten(error.to_string()))
        });
        self.loads[usize::from(loaded.is_err())].fetch_add(1, Relaxed);
        let serving = self.engine.model(name).is_ok();
        match &loaded {
            Ok(model) => {
                let stats = model.stats();
                let ms = began.elapsed().as_millis() as u64;
                info!(model = name, version = stats.version, device = stats.device, ms, "loaded");
            }
            Err(failure) => error!(model = name, error = failure.message, serving, "failed to load"),
        }
        let mut state = state.lock();
        state.loading = false;
        state.failure = loaded.as_ref().err().map(|it| (it.clone(), Instant::now()));
        // After a failure too, if an older version has been loaded with this configuration.
        if loaded.is_ok() || (serving && health.is_none()) {
            state.config = config;
        }
        loaded.map(drop)
    }

    /// Loads the newest version. If that fails and none serves, the newest that does load takes its place, as it would
    /// have if the server had been running. The failure is returned all the same.
    async fn host(&self, claim: &Claim, found: &Found, given: Option<&Message>, is_swap: bool) -> crate::Result<Model> {
        let _slot = self.slots.acquire().await;
        let attempt = |newest| {
            let files = FileLog::default();
            claim.entry.state.lock().files.push(files.clone());
            Attempt { found, given, defaults: &*self.policy.defaults, newest, is_swap, files }
        };
        let (mut tried, outcome) = self.try_version(attempt(u64::MAX)).await;
        if is_swap || outcome.is_ok() {
            return outcome;
        }
        while let Some((&older, _)) = found.versions.range(..tried).next_back() {
            let fallback;
            (tried, fallback) = self.try_version(attempt(older)).await;
            if fallback.is_ok() {
                warn!(
                    model = found.name,
                    version = tried,
                    "an older version serves, because the newest failed to load"
                );
                break;
            }
        }
        outcome
    }

    /// Also returns the version that was tried.
    async fn try_version(&self, attempt: Attempt<'_>) -> (u64, crate::Result<Model>) {
        let name = attempt.found.name.as_str();
        let Recipe { spec, version, warnings } = match attempt.recipe() {
            Ok(recipe) => recipe,
            Err(error) => {
                let newest = attempt.found.versions.range(..=attempt.newest).next_back();
                return (newest.map_or(0, |(&number, _)| number), Err(error));
            }
        };
        warnings.iter().for_each(|warning| warn!(model = name, warning, "a file or a setting is not used"));
        let pending = if attempt.is_swap { self.engine.swap(name, spec) } else { self.engine.load(name, spec) };
        (version, pending.await)
    }

    pub async fn unload(self: Arc<Self>, claim: Claim) -> Result<()> {
        let name = claim.name.as_str();
        let unloaded = if self.engine.model(name).is_ok() { self.engine.unload(name).await } else { Ok(()) };
        self.entries.write().remove(name);
        info!(model = name, "unloaded");
        Ok(unloaded?)
    }
}
