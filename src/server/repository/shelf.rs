//! What the server knows of each model beside what the engine does, and the loads and unloads that change it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use parking_lot::{Mutex, RwLock};
use tokio::sync::{OwnedMutexGuard, Semaphore};
use tracing::{error, info, warn};

use super::Policy;
use super::pbtxt::Message;
use super::recipe::{Notes, Recipe};
use super::scan::Found;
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
    pub notes: Arc<Notes>,
    /// Of the version that a swap brings, which takes requests before the swap has ended.
    incoming: Option<Arc<Notes>>,
    pub loading: bool,
    /// Whether the server was started to serve it, so that its failure bears on readiness.
    pub is_due: bool,
    /// Of the latest load. An earlier version may still serve.
    pub failure: Option<(Failure, Instant)>,
    /// Of the files of the latest load.
    pub stamp: Option<u64>,
    /// What a client gave in place of `config.pbtxt`, if the model then loaded.
    config: Option<Message>,
}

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
}

impl State {
    fn notes_of(&self, version: u64) -> Arc<Notes> {
        let incoming = self.incoming.as_ref().filter(|it| it.version == version && self.notes.version != version);
        incoming.unwrap_or(&self.notes).clone()
    }
}

impl Served {
    /// Takes the notes of `version`, to which a swap may have passed the request.
    pub fn follow(&mut self, version: u64) {
        if self.notes.version != version {
            self.notes = self.entry.state.lock().notes_of(version);
        }
    }
}

impl Shelf {
    pub fn new(engine: Engine, policy: Policy) -> Self {
        let (loads, starting, entries) = Default::default();
        Self { engine, policy, loads, starting, entries, slots: Semaphore::new(LOADS_AT_ONCE) }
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
        let (entry, version) = (self.entry(model.name()), model.version());
        let notes = entry.state.lock().notes_of(version);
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
        let (loads, shelf) = (Vec::from_iter(found.into_iter().filter_map(load)), self.clone());
        async move {
            let outcomes = join_all(loads).await;
            let failed = outcomes.iter().filter(|outcome| outcome.is_err()).count();
            shelf.starting.store(false, Release);
            info!(loaded = outcomes.len() - failed, failed, "started");
        }
    }

    /// Loads or swaps a model, unless these files are serving already.
    pub async fn load(self: Arc<Self>, claim: Claim, found: Found, cause: Cause) -> Result<()> {
        let (name, state, began) = (claim.name.as_str(), &claim.entry.state, Instant::now());
        let health = self.engine.model(name).ok().map(|model| model.stats().health);
        let config = {
            let mut state = state.lock();
            let is_same = state.stamp == Some(found.stamp);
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
            (state.loading, state.stamp) = (true, Some(found.stamp));
            config
        };

        let loaded = self.host(&claim, &found, config.clone(), health.is_some()).await.map_err(|error| {
            use ErrorKind::{InvalidInput, InvalidModel, Io, NotFound, OutOfMemory, Unsupported};
            let is_lasting =
                matches!(error.kind(), NotFound | Io | InvalidModel | Unsupported | InvalidInput | OutOfMemory);
            Failure::new(if is_lasting { Fault::Invalid } else { Fault::Unavailable }, found.shorten(error.to_string()))
        });
        self.loads[usize::from(loaded.is_err())].fetch_add(1, Relaxed);
        match &loaded {
            Ok(model) => {
                let (stats, ms) = (model.stats(), began.elapsed().as_millis() as u64);
                info!(model = name, version = stats.version, device = stats.device, ms, "loaded");
            }
            Err(failure) => error!(model = name, error = failure.message, serving = health.is_some(), "failed to load"),
        }
        let mut state = state.lock();
        (state.loading, state.failure) = (false, loaded.as_ref().err().map(|it| (it.clone(), Instant::now())));
        loaded.map(|_| state.config = config)
    }

    async fn host(&self, claim: &Claim, found: &Found, config: Option<Message>, swap: bool) -> crate::Result<Model> {
        let (name, _slot) = (claim.name.as_str(), self.slots.acquire().await);
        let Recipe { spec, notes } = Recipe::read(found, config, &self.policy.defaults)?;
        notes.warnings.iter().for_each(|warning| warn!(model = name, warning, "a setting is not followed"));
        let (state, notes) = (&claim.entry.state, Arc::new(notes));
        if !swap {
            state.lock().notes = notes;
            return self.engine.load(name, spec).await;
        }
        state.lock().incoming = Some(notes.clone());
        let swapped = self.engine.swap(name, spec).await;
        let mut state = state.lock();
        state.incoming = None;
        swapped.inspect(|_| state.notes = notes)
    }

    pub async fn unload(self: Arc<Self>, claim: Claim) -> Result<()> {
        let name = claim.name.as_str();
        let unloaded = if self.engine.model(name).is_ok() { self.engine.unload(name).await } else { Ok(()) };
        self.entries.write().remove(name);
        info!(model = name, "unloaded");
        Ok(unloaded?)
    }
}
