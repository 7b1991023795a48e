//! The steps of a load, a swap and an unload of a model's versions.
//!
//! Each step is taken by the thread that ends the one before, which is mostly the engine supervisor's. So no step waits for
//! a caller to poll.

use std::sync::Arc;

use super::route::{Route, Version};
use super::route_table::RouteTable;
use crate::actors::ControlHandle;
use crate::error::{Error, Result, error};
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
        let version = self.route.current();
        let replicas = version.replicas.clone();
        let on_loaded = move |outcome: Result<()>| match outcome.and_then(|()| version.mark_loaded()) {
            Ok(()) => loaded.fulfil(Ok(())),
            Err(cause) => self.unload(Promise::with_callback(move |_| loaded.fulfil(Err(cause)))),
        };
        control.load(&replicas, source, Promise::with_callback(on_loaded));
    }

    /// Loads `version` and moves the traffic to it. Answers when the old version has drained and gone.
    pub fn swap(self, version: Arc<Version>, source: SpecSource, swapped: Promise<()>) {
        let control = self.control.clone();
        let replicas = version.replicas.clone();
        let on_loaded = move |outcome: Result<()>| match outcome.and_then(|()| self.promote(&version)) {
            Ok(old) => self.control.unload_when_drained(&old.replicas, self.forget_then_answer(&old, swapped, Ok(()))),
            Err(cause) => {
                self.route.cancel_swap(&version);
                self.unload_replicas(&version.replicas, self.forget_then_answer(&version, swapped, Err(cause)));
            }
        };
        control.load(&replicas, source, Promise::with_callback(on_loaded));
    }

    /// Ends a swap, unless the traffic has moved.
    pub fn cancel_swap(self, version: Arc<Version>) {
        if self.route.cancel_swap(&version) {
            let no_caller = Promise::with_callback(drop);
            self.unload_replicas(&version.replicas, self.forget_then_answer(&version, no_caller, Ok(())));
        }
    }

    /// Frees the name, and unloads every version.
    pub fn unload(&self, unloaded: Promise<()>) {
        self.routes.free(&self.route);
        self.unload_replicas(&self.route.close(), unloaded);
    }

    /// Moves the traffic to a version that has loaded, and returns the version that had it.
    fn promote(&self, version: &Arc<Version>) -> Result<Arc<Version>> {
        version.mark_loaded()?;
        self.route.promote(version).ok_or_else(|| self.unloaded_error())
    }

    /// The promise for the unload of a retiring `version`. The `caller` gets `answer` however that unload ends.
    fn forget_then_answer(&self, version: &Arc<Version>, caller: Promise<()>, answer: Result<()>) -> Promise<()> {
        let route = self.route.clone();
        let version = version.clone();
        Promise::with_callback(move |_| {
            route.forget(&version);
            caller.fulfil(answer);
        })
    }

    fn unload_replicas(&self, replicas: &[Arc<Replica>], unloaded: Promise<()>) {
        for replica in replicas {
            replica.close(self.unloaded_error());
        }
        self.control.unload(replicas, unloaded);
    }

    fn unloaded_error(&self) -> Error {
        error!(ModelUnavailable, "model \"{}\" was unloaded", self.route.name())
    }
}
