//! What stands behind a model's name: its versions, and the replicas of each.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::actors::{Description, Hosted};
use crate::error::{Result, ensure, error};
use crate::options::ModelOptions;
use crate::stats::{Health, ModelStats};
use crate::telemetry::ModelMetrics;

pub struct Route {
    pub name: String,
    /// They count on across versions.
    pub meters: Arc<ModelMetrics>,
    versions: Mutex<Versions>,
}

struct Versions {
    /// It takes the requests.
    current: Arc<Version>,
    incoming: Option<Arc<Version>>,
    /// They finish the requests that they have.
    retiring: Vec<Arc<Version>>,
    unloaded: bool,
}

pub struct Version {
    pub number: u64,
    /// At least one.
    pub replicas: Vec<Arc<Hosted>>,
    /// Set once every replica has loaded.
    description: OnceLock<Arc<Description>>,
}

impl Route {
    /// With a first version, which is still to load.
    pub fn new(name: String, options: ModelOptions, replicas: usize) -> Arc<Self> {
        let meters = Arc::new(ModelMetrics::new(&name));
        let current = Version::new(&name, &meters, options.version.unwrap_or(1), options, replicas);
        let versions = Versions { current, incoming: None, retiring: Vec::new(), unloaded: false };
        Arc::new(Self { name, meters, versions: Mutex::new(versions) })
    }

    pub fn current(&self) -> Arc<Version> {
        self.versions.lock().current.clone()
    }

    /// Adds the version that a swap is to load.
    pub fn expect(&self, options: ModelOptions, replicas: usize) -> Result<Arc<Version>> {
        let mut versions = self.versions.lock();
        let name = &self.name;
        ensure!(!versions.unloaded, ModelUnavailable, "model \"{name}\" was unloaded");
        versions.current.description(name)?;
        ensure!(versions.incoming.is_none(), AlreadyLoaded, "model \"{name}\" is being swapped already");
        let number = options.version.unwrap_or(versions.current.number.saturating_add(1));
        Ok(versions.incoming.insert(Version::new(name, &self.meters, number, options, replicas)).clone())
    }

    /// Moves the traffic to `version` unless its swap was called off, and returns the one that had it.
    pub fn promote(&self, version: &Arc<Version>) -> Option<Arc<Version>> {
        let mut versions = self.versions.lock();
        let new = versions.incoming.take_if(|incoming| Arc::ptr_eq(incoming, version))?;
        let old = std::mem::replace(&mut versions.current, new);
        versions.retiring.push(old.clone());
        Some(old)
    }

    /// Says whether `version` was still incoming. It is then kept as a retiring one.
    pub fn call_off(&self, version: &Arc<Version>) -> bool {
        let mut versions = self.versions.lock();
        let Some(version) = versions.incoming.take_if(|incoming| Arc::ptr_eq(incoming, version)) else { return false };
        versions.retiring.push(version);
        true
    }

    /// A retiring version has gone.
    pub fn forget(&self, version: &Arc<Version>) {
        self.versions.lock().retiring.retain(|retiring| !Arc::ptr_eq(retiring, version));
    }

    /// Takes no more versions, and returns the replicas of all that it has.
    pub fn close(&self) -> Vec<Arc<Hosted>> {
        let mut versions = self.versions.lock();
        versions.unloaded = true;
        let incoming = versions.incoming.take();
        let all = [&versions.current].into_iter().chain(&incoming).chain(&versions.retiring);
        all.flat_map(|version| version.replicas.iter().cloned()).collect()
    }

    /// Those of the healthiest replica, with the sums of all.
    pub fn stats(&self) -> ModelStats {
        let version = self.current();
        let mut all: Vec<_> = version.replicas.iter().map(|replica| replica.stats()).collect();
        let replicas = all.iter().map(|stats| stats.device.clone()).filter(|device| !device.is_empty()).collect();
        all.sort_by_key(|stats| (sickness(stats.health), stats.residency));
        let mut stats = ModelStats { version: version.number, replicas, ..all.remove(0) };
        for other in all {
            stats.weight_bytes += other.weight_bytes;
            stats.working_bytes += other.working_bytes;
            stats.queued += other.queued;
            stats.restarts += other.restarts;
            stats.last_failure = stats.last_failure.or(other.last_failure);
            let news: Vec<_> = other.fallbacks.into_iter().filter(|reason| !stats.fallbacks.contains(reason)).collect();
            stats.fallbacks.extend(news);
        }
        stats
    }
}

impl Version {
    fn new(name: &str, meters: &Arc<ModelMetrics>, number: u64, options: ModelOptions, replicas: usize) -> Arc<Self> {
        let replicas = Hosted::replicas(name, options, meters, replicas);
        Arc::new(Self { number, replicas, description: OnceLock::new() })
    }

    pub fn description(&self, name: &str) -> Result<&Arc<Description>> {
        self.description.get().ok_or_else(|| error!(ModelUnavailable, "model \"{name}\" is still loading"))
    }

    /// Every replica has loaded.
    pub fn open(&self) -> Result<()> {
        let description = self.replicas[0].description();
        let agree = self.replicas.iter().all(|replica| replica.description() == description);
        let description = description.filter(|_| agree);
        let _ =
            self.description.set(description.ok_or_else(|| error!(InvalidModel, "its file changed as it was read"))?);
        Ok(())
    }

    /// Of the healthiest replicas, the one with the fewest unanswered requests.
    pub fn least_loaded(&self) -> &Arc<Hosted> {
        let load = |replica: &&Arc<Hosted>| {
            let (health, residency, open) = replica.load();
            (sickness(health), open, residency)
        };
        match &self.replicas[..] {
            [only] => only,
            all => all.iter().min_by_key(load).unwrap_or(&all[0]),
        }
    }
}

fn sickness(health: Health) -> usize {
    [Health::Ready, Health::Recovering, Health::Failed].iter().position(|&it| it == health).unwrap_or(usize::MAX)
}
