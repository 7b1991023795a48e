//! Routing behind a model's name: the versions that serve, the default among them, and those that come and go.

use std::sync::Arc;

use parking_lot::Mutex;

use super::version::{Version, add_stats};
use crate::collections::CollectSmall;
use crate::error::{Error, Result, ensure, error};
use crate::options::ModelOptions;
use crate::registry::{ModelIdentity, Replica, next_id};
use crate::stats::ModelStats;
use crate::telemetry::StatsScope;

pub struct Route {
    name: String,
    versions: Mutex<Versions>,
}

struct Versions {
    /// The versions that take requests, from the lowest number up. There is at least one.
    serving: Vec<Arc<Version>>,
    /// The serving version that takes the requests which name none. `None` means the highest that has not failed.
    default: Option<u64>,
    incoming: Vec<IncomingVersion>,
    /// The versions that are draining or unloading.
    retiring: Vec<Arc<Version>>,
    is_unloaded: bool,
}

/// A version that is loading.
struct IncomingVersion {
    version: Arc<Version>,
    /// For a swap, the version that was the default when the swap began.
    swaps_out: Option<u64>,
}

/// What a further version does once it has loaded. Either way it replaces a version that has the same number.
#[derive(Clone, Copy, PartialEq)]
pub enum VersionRole {
    /// It replaces the default version, and becomes the default.
    Swap,
    /// It serves beside the others.
    Beside,
}

impl Route {
    /// A route with a first version, which is still to load.
    pub fn new(name: String, options: ModelOptions, replicas: usize) -> Arc<Self> {
        let number = options.version.unwrap_or(1);
        let versions = Versions {
            serving: vec![Version::new(&ModelIdentity::new(name.clone()), number, &options, replicas)],
            default: Some(number),
            incoming: Vec::new(),
            retiring: Vec::new(),
            is_unloaded: false,
        };
        Arc::new(Self { name, versions: Mutex::new(versions) })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn default_version(&self) -> Arc<Version> {
        self.versions.lock().default_version().clone()
    }

    /// The serving version of this number, or without a number the default one.
    pub fn find(&self, number: Option<u64>) -> Result<Arc<Version>> {
        let versions = self.versions.lock();
        let Some(number) = number else { return Ok(versions.default_version().clone()) };
        versions.get(number).cloned().ok_or_else(|| self.unknown_version(&versions, number))
    }

    pub fn serving(&self) -> Vec<Arc<Version>> {
        self.versions.lock().serving.clone()
    }

    pub fn numbers(&self) -> Vec<u64> {
        self.versions.lock().numbers()
    }

    pub fn set_default(&self, number: Option<u64>) -> Result<()> {
        let mut versions = self.versions.lock();
        self.check_loaded(&versions)?;
        if let Some(number) = number {
            let version = versions.get(number).ok_or_else(|| self.unknown_version(&versions, number))?;
            ensure!(version.takes_requests(), ModelUnavailable, "version {number} of \"{}\" has failed", self.name);
        }
        versions.default = number;
        Ok(())
    }

    /// Adds a version that is to load.
    pub fn begin_load(&self, role: VersionRole, mut options: ModelOptions, replicas: usize) -> Result<Arc<Version>> {
        let mut versions = self.versions.lock();
        self.check_loaded(&versions)?;
        let name = self.name();
        let number = options.version.unwrap_or(versions.highest_number().saturating_add(1));
        let default = versions.default_version();
        let swaps_out = (role == VersionRole::Swap).then_some(default.number);
        for other in &versions.incoming {
            let are_both_swaps = swaps_out.is_some() && other.swaps_out.is_some();
            ensure!(!are_both_swaps, AlreadyLoaded, "model \"{name}\" is being swapped already");
            ensure!(other.version.number != number, AlreadyLoaded, "version {number} of \"{name}\" is loading already");
        }

        let replaced = versions.get(swaps_out.unwrap_or(number));
        options.lazy &= replaced.is_none();
        let metrics = match versions.get(number) {
            Some(same_number) => same_number.identity().metrics.clone(),
            None => Arc::new(default.identity().metrics.for_new_version()),
        };
        let id = replaced.map_or_else(next_id, |replaced| replaced.identity().id);
        let version = Version::new(&ModelIdentity { id, name: name.into(), metrics }, number, &options, replicas);
        versions.incoming.push(IncomingVersion { version: version.clone(), swaps_out });
        Ok(version)
    }

    /// Lets `version` take requests unless its load was cancelled, and returns the versions that it replaces.
    pub fn promote(&self, version: &Arc<Version>) -> Option<Vec<Arc<Version>>> {
        let mut versions = self.versions.lock();
        let IncomingVersion { version, swaps_out } = versions.take_incoming(version)?;
        let replaced = [Some(version.number), swaps_out].into_iter().flatten();
        let replaced = replaced.filter_map(|number| versions.retire(number)).collect_small();
        if swaps_out.is_some() {
            versions.default = Some(version.number);
        }
        let position = versions.serving.partition_point(|lower| lower.number < version.number);
        versions.serving.insert(position, version);
        Some(replaced)
    }

    /// Says whether `version` was still incoming. It is then kept as a retiring one.
    pub fn cancel_load(&self, version: &Arc<Version>) -> bool {
        let mut versions = self.versions.lock();
        let Some(incoming) = versions.take_incoming(version) else { return false };
        versions.retiring.push(incoming.version);
        true
    }

    /// Stops sending requests to a version. Some other version must remain for the requests that name none.
    pub fn retire(&self, number: u64) -> Result<Arc<Version>> {
        let mut versions = self.versions.lock();
        self.check_loaded(&versions)?;
        let is_only_version = versions.numbers() == [number];
        ensure!(
            versions.default != Some(number) && !is_only_version,
            InvalidInput,
            "version {number} is the default of \"{}\"; make another the default first, or unload the model",
            self.name
        );
        versions.retire(number).ok_or_else(|| self.unknown_version(&versions, number))
    }

    /// Drops a retiring version that has been unloaded.
    pub fn forget(&self, version: &Arc<Version>) {
        self.versions.lock().retiring.retain(|retiring| !Arc::ptr_eq(retiring, version));
    }

    /// Takes no more versions, and returns the replicas of all that it has.
    pub fn close(&self) -> Vec<Arc<Replica>> {
        let mut versions = self.versions.lock();
        versions.is_unloaded = true;
        let incoming = std::mem::take(&mut versions.incoming);
        let incoming = incoming.iter().map(|incoming| &incoming.version);
        let all = versions.serving.iter().chain(incoming).chain(&versions.retiring);
        all.flat_map(|version| version.replicas.iter().cloned()).collect_small()
    }

    /// The state of the default version, with the sums and the counts of all versions.
    pub fn stats(&self) -> ModelStats {
        let versions = self.versions.lock();
        let default = versions.default_version().clone();
        let serving = versions.serving.clone();
        drop(versions);
        let mut stats = default.identity().metrics.fill(StatsScope::Model, default.stats());
        stats.versions = serving.iter().map(|version| version.number).collect_small();
        for other in serving.iter().filter(|version| version.number != default.number) {
            add_stats(&mut stats, other.stats());
        }
        stats
    }

    pub fn unloaded_error(&self) -> Error {
        error!(ModelUnavailable, "model \"{}\" was unloaded", self.name)
    }

    /// Fails before the first version has loaded, and after the model's unload.
    fn check_loaded(&self, versions: &Versions) -> Result<()> {
        if versions.is_unloaded { Err(self.unloaded_error()) } else { versions.default_version().info().map(drop) }
    }

    fn unknown_version(&self, versions: &Versions, number: u64) -> Error {
        error!(ModelUnavailable, "model \"{}\" has no version {number}; it has {:?}", self.name, versions.numbers())
    }
}

impl Versions {
    fn get(&self, number: u64) -> Option<&Arc<Version>> {
        self.serving.iter().find(|version| version.number == number)
    }

    fn default_version(&self) -> &Arc<Version> {
        let chosen = match self.default {
            Some(number) => self.get(number),
            None => self.serving.iter().rfind(|version| version.takes_requests()),
        };
        chosen.unwrap_or(&self.serving[self.serving.len() - 1])
    }

    fn numbers(&self) -> Vec<u64> {
        self.serving.iter().map(|version| version.number).collect_small()
    }

    /// Versions that are loading count too.
    fn highest_number(&self) -> u64 {
        let incoming = self.incoming.iter().map(|incoming| &incoming.version);
        self.serving.iter().chain(incoming).map(|version| version.number).max().unwrap_or_default()
    }

    fn take_incoming(&mut self, version: &Arc<Version>) -> Option<IncomingVersion> {
        let position = self.incoming.iter().position(|incoming| Arc::ptr_eq(&incoming.version, version))?;
        Some(self.incoming.remove(position))
    }

    fn retire(&mut self, number: u64) -> Option<Arc<Version>> {
        let position = self.serving.iter().position(|version| version.number == number)?;
        let version = self.serving.remove(position);
        self.retiring.push(version.clone());
        Some(version)
    }
}
