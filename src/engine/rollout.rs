//! The coming and going of versions. Each step is taken by the thread that ends the one before, mostly the director's,
//! so none waits for a caller to poll.

use std::sync::Arc;

use super::route::{Route, Version};
use super::routes::RouteTable;
use crate::actors::{Crew, Hosted, Promise};
use crate::error::{Error, Result, error};
use crate::options::SpecSource;

/// It holds no handle, so it keeps no engine alive.
#[derive(Clone)]
pub struct Rollout {
    pub crew: Arc<Crew>,
    pub routes: Arc<RouteTable>,
    pub route: Arc<Route>,
}

impl Rollout {
    /// Loads the first version. If any replica fails, the name and the others' memory are free before the answer.
    pub fn load(self, source: SpecSource, loaded: Promise<()>) {
        let crew = self.crew.clone();
        let version = self.route.current();
        crew.load(&version.replicas.clone(), source, move |outcome| match outcome.and_then(|()| version.open()) {
            Ok(()) => loaded.keep(Ok(())),
            Err(cause) => self.unload(move |_| loaded.keep(Err(cause))),
        });
    }

    /// Loads `version`, moves the traffic to it, and answers when the old one has drained and gone.
    pub fn swap(self, version: Arc<Version>, source: SpecSource, swapped: Promise<()>) {
        let crew = self.crew.clone();
        crew.load(&version.replicas.clone(), source, move |outcome| {
            let promoted = outcome.and_then(|()| version.open());
            match promoted.and_then(|()| self.route.promote(&version).ok_or_else(|| self.unloaded())) {
                Ok(old) => self.drain(old, swapped),
                Err(cause) => {
                    self.route.call_off(&version);
                    self.remove(version, move || swapped.keep(Err(cause)));
                }
            }
        });
    }

    /// Ends a swap, unless the traffic has moved.
    pub fn call_off(self, version: Arc<Version>) {
        if self.route.call_off(&version) {
            self.remove(version, || ());
        }
    }

    /// Frees the name, and unloads every version.
    pub fn unload(&self, then: impl FnOnce(Result<()>) + Send + 'static) {
        self.routes.free(&self.route);
        self.withdraw(&self.route.close(), then);
    }

    fn drain(self, old: Arc<Version>, swapped: Promise<()>) {
        let replicas = old.replicas.clone();
        let drained = Promise::all(replicas.len(), move |_| self.remove(old, || swapped.keep(Ok(()))));
        replicas.iter().zip(drained).for_each(|(replica, drained)| replica.retire(|| drained.keep(Ok(()))));
    }

    fn remove(self, version: Arc<Version>, then: impl FnOnce() + Send + 'static) {
        let route = self.route.clone();
        let replicas = version.replicas.clone();
        self.withdraw(&replicas, move |_| {
            route.forget(&version);
            then();
        });
    }

    fn withdraw(&self, replicas: &[Arc<Hosted>], then: impl FnOnce(Result<()>) + Send + 'static) {
        replicas.iter().for_each(|replica| _ = replica.close(self.unloaded()));
        self.crew.unload(replicas, then);
    }

    fn unloaded(&self) -> Error {
        error!(ModelUnavailable, "model \"{}\" was unloaded", self.route.name)
    }
}
