//! Models by name. No guard of the map leaves this file: one that is held across a wait or an insert deadlocks.

use std::sync::Arc;

use dashmap::{DashMap, Entry};

use super::route::Route;
use super::version::Version;
use crate::actors::ModelNames;
use crate::collections::CollectSmall;
use crate::collections::sort_by;
use crate::error::{Error, Result, bail, error};
use crate::registry::Replica;

/// A model is here from the call of `load`, so that of two loads under one name exactly one goes ahead.
#[derive(Default)]
pub struct RouteTable(DashMap<String, Arc<Route>>);

impl RouteTable {
    pub fn reserve(&self, route: &Arc<Route>) -> Result<()> {
        let Entry::Vacant(entry) = self.0.entry(route.name().into()) else {
            bail!(AlreadyLoaded, "there is a model \"{}\" already; unload it first, or swap it", route.name());
        };
        entry.insert(route.clone());
        Ok(())
    }

    pub fn find(&self, name: &str) -> Result<Arc<Route>> {
        self.0.get(name).map(|route| route.clone()).ok_or_else(|| unknown(name))
    }

    pub fn take(&self, name: &str) -> Result<Arc<Route>> {
        self.0.remove(name).map(|(_, route)| route).ok_or_else(|| unknown(name))
    }

    /// Frees the name of `route`, unless another has it by now.
    pub fn free(&self, route: &Route) {
        self.0.remove_if(route.name(), |_, found| std::ptr::eq(&**found, route));
    }

    /// Sorted by name.
    pub fn all(&self) -> Vec<Arc<Route>> {
        let mut routes: Vec<_> = self.0.iter().map(|route| route.clone()).collect_small();
        sort_by(&mut routes, |a, b| a.name().cmp(b.name()));
        routes
    }
}

impl ModelNames for RouteTable {
    fn release(&self, replica: &Replica) {
        let has_replica = |version: &Arc<Version>| version.replicas.iter().any(|other| other.id == replica.id);
        self.0.remove_if(replica.name(), |_, route| route.serving().iter().any(has_replica));
    }
}

fn unknown(name: &str) -> Error {
    error!(ModelUnavailable, "no model \"{name}\" is loaded")
}
