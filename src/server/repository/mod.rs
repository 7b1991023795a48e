//! The models that can be served: finding their files, reading their options, and loading and unloading them.
//!
//! A name from a client is only ever compared with the names that a scan has found, and never becomes part of a path.
//! Scans and loads run on one thread of the repository's own, so a load outlives the call that began it.

mod config;
mod faces;
mod found;
mod labels;
mod listing;
mod notes;
mod pbtxt;
mod recipe;
mod scan;
mod scheduling;
mod shelf;
mod survey;
mod text;
mod triton;
mod watch;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

pub use faces::Side;
pub use labels::Fit;
pub use scan::Source;
pub use shelf::Served;
pub use survey::{Row, Standing, Survey};
use tokio::sync::Mutex;
use tokio::task::JoinHandle;

use self::found::Found;
use self::pbtxt::Message;
use self::shelf::{Cause, Shelf};
use super::failure::{Result, failure, require};
use crate::protocol::{IndexEntry, TaskThread};
use crate::{Engine, ErrorKind, Health, ModelSpec};

/// When the models of a repository are loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Loading {
    /// All of them, as the server starts.
    AtStart,
    /// When a client asks for the load.
    OnRequest,
    /// Also when a client first uses one, or asks about it.
    OnFirstUse,
}

pub struct Policy {
    pub sources: Vec<Source>,
    pub loading: Loading,
    pub watch: Option<Duration>,
    pub defaults: Box<dyn Fn(ModelSpec) -> ModelSpec + Send + Sync>,
}

pub struct Repository {
    shelf: Arc<Shelf>,
    thread: TaskThread,
    watcher: Option<JoinHandle<()>>,
    /// Callers wait here and not on the thread, so those that leave pile up no work.
    scanning: Arc<Mutex<()>>,
}

impl Repository {
    pub fn open(engine: Engine, policy: Policy) -> crate::Result<Self> {
        let scan = scan::first(&policy.sources)?;
        let shelf = Arc::new(Shelf::new(engine, policy));
        let thread = TaskThread::start("vks-repository")?;
        let found = shelf.report(scan, true);
        if shelf.policy.loading == Loading::AtStart {
            thread.handle.spawn(shelf.start(found.clone()));
        }
        let watcher = shelf.policy.watch.map(|every| thread.handle.spawn(watch::watch(shelf.clone(), every, found)));
        Ok(Self { shelf, thread, watcher, scanning: Arc::default() })
    }

    pub fn stop_watching(&self) {
        self.watcher.iter().for_each(JoinHandle::abort);
    }

    pub fn loaded(&self, name: &str) -> Option<Served> {
        self.shelf.engine.model(name).ok().map(|model| self.shelf.served(model))
    }

    pub fn all(&self) -> Vec<Served> {
        self.shelf.engine.models().into_iter().map(|model| self.shelf.served(model)).collect()
    }

    pub fn survey(&self) -> Survey {
        Survey::of(&self.shelf)
    }

    /// The model, after its load if that is under way or happens on first use. An empty `version` stands for any.
    pub async fn serve(&self, name: &str, version: &str, deadline: Option<Instant>) -> Result<Served> {
        let served = match self.loaded(name) {
            Some(served) => served,
            None => Box::pin(self.wait_for(name, deadline)).await?,
        };
        if !version.is_empty() {
            check_version(name, version, served.model.described_version())?;
        }
        Ok(served)
    }

    /// As [`Self::serve`], for an inference. A lazy model reads its weights at its first one, so if its files have
    /// changed by then it is loaded anew, with the labels and options that go with them.
    pub async fn serve_inference(&self, name: &str, version: &str, deadline: Option<Instant>) -> Result<Served> {
        let served = self.serve(name, version, deadline).await?;
        if !served.notes.awaits_first_use.load(Relaxed) {
            return Ok(served);
        }
        let files = served.notes.files.clone();
        let refresh = async {
            if !self.detach(async move { files.changes() }).await?.is_empty() {
                self.bring(self.find(name).await?, Cause::Change).await?;
            }
            Ok(())
        };
        // The load logs its own failure, and the request then fails with the model's.
        let _: Result<()> = Box::pin(within(deadline, name, refresh)).await?;
        served.notes.awaits_first_use.store(false, Relaxed);
        self.serve(name, version, deadline).await
    }

    /// Fails as a request to the model would.
    pub async fn check_ready(&self, name: &str, version: &str) -> Result<()> {
        // It waits for no load but one that it has begun.
        let patience = (self.shelf.policy.loading != Loading::OnFirstUse).then(Instant::now);
        let health = self.serve(name, version, patience).await?.model.stats().health;
        require!(health == Health::Ready, Unavailable, "model {name:?} is {health}");
        Ok(())
    }

    async fn wait_for(&self, name: &str, deadline: Option<Instant>) -> Result<Served> {
        if let Some(error) = self.shelf.engine.model(name).err().filter(|error| error.kind() == ErrorKind::Stopped) {
            return Err(error.into());
        } else if self.shelf.policy.loading == Loading::OnFirstUse {
            let found = within(deadline, name, self.find(name)).await??;
            // Its failure is told below, as the model's and not the request's.
            let _ = within(deadline, name, self.bring(found, Cause::Use)).await?;
        } else if let Some(entry) = self.shelf.get(name) {
            drop(within(deadline, name, entry.turn.lock()).await?);
        }
        self.loaded(name).ok_or_else(|| match self.shelf.get(name).and_then(|entry| entry.failure()) {
            Some(reason) => failure!(Unavailable, "model {name:?} failed to load: {reason}"),
            None => failure!(Unknown, "no model {name:?} is loaded"),
        })
    }

    /// Loads a model, or swaps it if its files have changed. Of Triton's `parameters` only `config` is known: JSON that
    /// takes the place of `config.pbtxt`.
    pub async fn load(&self, name: &str, parameters: impl Iterator<Item = (&str, Option<&str>)>) -> Result<()> {
        let mut config = None;
        for (key, text) in parameters {
            require!(key == "config", Invalid, "a load takes no parameter {key:?}; files must be in the repository");
            let json = serde_json::from_str(text.unwrap_or_default());
            config =
                Some(Message::from_json(json.map_err(|it| failure!(Invalid, "\"config\" is no JSON object: {it}"))?));
        }
        self.bring(self.find(name).await?, Cause::Request(config)).await
    }

    /// A model of the repository that is not loaded is no error.
    pub async fn unload(&self, name: &str) -> Result<()> {
        if self.shelf.get(name).is_none() && self.loaded(name).is_none() {
            return self.find(name).await.map(drop);
        }
        let claim = self.shelf.claim(name).await;
        self.detach(self.shelf.clone().unload(claim)).await?
    }

    pub async fn index(&self, only_ready: bool) -> Result<Vec<IndexEntry>> {
        let found = if only_ready { Vec::new() } else { self.scan(None).await? };
        Ok(self.survey().index(found.into_iter().map(|found| found.name), only_ready))
    }

    async fn bring(&self, found: Found, cause: Cause) -> Result<()> {
        let claim = self.shelf.claim(&found.name).await;
        self.detach(self.shelf.clone().load(claim, found, cause)).await?
    }

    async fn find(&self, name: &str) -> Result<Found> {
        self.scan(Some(name.into())).await?.pop().ok_or_else(|| failure!(Unknown, "there is no model {name:?}"))
    }

    async fn scan(&self, only: Option<String>) -> Result<Vec<Found>> {
        let shelf = self.shelf.clone();
        let turn = self.scanning.clone().lock_owned().await;
        Ok(self.detach(async move { (shelf.scan(only.as_deref()), turn).0 }).await??)
    }

    async fn detach<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) -> Result<T> {
        self.thread.handle.spawn(work).await.map_err(|failure| failure!(Internal, "the repository failed: {failure}"))
    }
}

fn check_version(name: &str, asked: &str, serving: u64) -> Result<()> {
    let fits = asked.is_empty() || asked.parse() == Ok(serving);
    require!(fits, Unknown, "model {name:?} serves version {serving}, and not {asked:?}");
    Ok(())
}

async fn within<T>(deadline: Option<Instant>, name: &str, work: impl Future<Output = T>) -> Result<T> {
    let Some(deadline) = deadline else { return Ok(work.await) };
    tokio::time::timeout_at(deadline.into(), work).await.map_err(|_| failure!(Late, "model {name:?} is still loading"))
}
