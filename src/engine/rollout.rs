//! The steps of a load, a swap and an unload of a model's versions.
//!
//! Each step is taken by the thread that ends the one before, which is mostly the engine supervisor's. So no step waits for
//! a caller to poll.

use std::sync::Arc;

use super::route::Route;
use super::route_table::RouteTable;
use super::version::Version;
use crate::actors::ControlHandle;
use crate::error::Result;
use crate::options::SpecSource;
use crate::registry::Replica;
use crate::scheduler::Promise;

/// A rollout holds no handle, so it keeps no engine alive.
#[derive(Clone)]
pub struct Rollout {
    pub control: Arc<ControlHandle>,
    pub routes: Arc<RouteTable>,
    pub route: Arc<Route>,
}

impl Rollout {
    /// Loads the first version. If any replica fails, the name and the others' memory are free before the answer.
    pub fn load(self, source: SpecSource, loaded: Promise<()>) {
        let control = self.control.clone();
        let version = self.route.default_version();
        let replicas = version.replicas.clone();
        let on_loaded = move |outcome: Result<()>| match outcome.and_then(|()| version.mark_loaded()) {
            Ok(()) => loaded.fulfil(Ok(())),
            Err(cause) => self.unload(Promise::with_callback(move |_| loaded.fulfil(Err(cause)))),
        };
        control.load(&replicas, source, Promise::with_callback(on_loaded));
    }

    /// Loads a further `version` and lets it take requests. Answers when the versions that it replaces have gone.
    pub fn load_version(self, version: Arc<Version>, source: SpecSource, loaded: Promise<()>) {
        let control = self.control.clone();
        let replicas = version.replicas.clone();
        let on_loaded = move |outcome: Result<()>| match outcome.and_then(|()| self.promote(&version)) {
            // The new version serves, however the unloads end.
            Ok(replaced) => self.drain(&replaced, Promise::with_callback(move |_| loaded.fulfil(Ok(())))),
            Err(cause) => {
                self.route.cancel_load(&version);
                self.discard(&version, Promise::with_callback(move |_| loaded.fulfil(Err(cause))));
            }
        };
        control.load(&replicas, source, Promise::with_callback(on_loaded));
    }

    /// Ends the load of a further `version`, unless that takes requests already.
    pub fn cancel_load(self, version: Arc<Version>) {
        if self.route.cancel_load(&version) {
            self.discard(&version, Promise::with_callback(drop));
        }
    }

    /// Unloads each of the `retiring` versions once it has answered the requests that it has.
    pub fn drain(&self, retiring: &[Arc<Version>], unloaded: Promise<()>) {
        if retiring.is_empty() {
            return unloaded.fulfil(Ok(()));
        }
        for (version, unloaded) in retiring.iter().zip(unloaded.split(retiring.len())) {
            self.control.unload_when_drained(&version.replicas, self.forget_then_answer(version, unloaded));
        }
    }

    /// Frees the name, and unloads every version.
    pub fn unload(&self, unloaded: Promise<()>) {
        self.routes.free(&self.route);
        self.unload_replicas(&self.route.close(), unloaded);
    }

    /// Lets a version that has loaded take requests, and returns the versions that it replaces.
    fn promote(&self, version: &Arc<Version>) -> Result<Vec<Arc<Version>>> {
        version.mark_loaded()?;
        self.route.promote(version).ok_or_else(|| self.route.unloaded_error())
    }

    /// Unloads a retiring `version` that never took a request.
    fn discard(&self, version: &Arc<Version>, unloaded: Promise<()>) {
        self.unload_replicas(&version.replicas, self.forget_then_answer(version, unloaded));
    }

    /// The promise for the unload of a retiring `version`, whose outcome goes on to the `caller`.
    fn forget_then_answer(&self, version: &Arc<Version>, caller: Promise<()>) -> Promise<()> {
        let route = self.route.clone();
        let version = version.clone();
        Promise::with_callback(move |outcome| {
            route.forget(&version);
            caller.fulfil(outcome);
        })
    }

    fn unload_replicas(&self, replicas: &[Arc<Replica>], unloaded: Promise<()>) {
        for replica in replicas {
            replica.close(self.route.unloaded_error());
        }
        self.control.unload(replicas, unloaded);
    }
}
