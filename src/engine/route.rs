//! Routing behind a model's name: its versions, and the choice of a replica for each request.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::collections::CollectSmall;
use crate::collections::sort_by_key;
use crate::error::{Result, ensure, error};
use crate::options::ModelOptions;
use crate::registry::{ModelIdentity, ModelInfo, Replica};
use crate::stats::{Health, ModelStats};

pub struct Route {
    pub model: ModelIdentity,
    versions: Mutex<Versions>,
}

struct Versions {
    /// The version that takes the requests.
    current: Arc<Version>,
    /// The version that a swap is loading.
    incoming: Option<Arc<Version>>,
    /// The versions that are draining or unloading.
    retiring: Vec<Arc<Version>>,
    is_unloaded: bool,
}

pub struct Version {
    pub number: u64,
    /// At least one.
    pub replicas: Vec<Arc<Replica>>,
    /// Set once every replica has loaded.
    info: OnceLock<Arc<ModelInfo>>,
}

impl Route {
    /// A route with a first version, which is still to load.
    pub fn new(name: String, options: ModelOptions, replicas: usize) -> Arc<Self> {
        let model = ModelIdentity::new(name);
        let current = Version::new(&model, options.version.unwrap_or(1), &options, replicas);
        let versions = Versions { current, incoming: None, retiring: Vec::new(), is_unloaded: false };
        Arc::new(Self { model, versions: Mutex::new(versions) })
    }

    pub fn name(&self) -> &str {
        &self.model.name
    }

    pub fn current(&self) -> Arc<Version> {
        self.versions.lock().current.clone()
    }

    /// Adds the version that a swap is to load.
    pub fn begin_swap(&self, options: ModelOptions, replicas: usize) -> Result<Arc<Version>> {
        let mut versions = self.versions.lock();
        let name = self.name();
        ensure!(!versions.is_unloaded, ModelUnavailable, "model \"{name}\" was unloaded");
        versions.current.info(name)?;
        ensure!(versions.incoming.is_none(), AlreadyLoaded, "model \"{name}\" is being swapped already");
        let number = options.version.unwrap_or(versions.current.number.saturating_add(1));
        Ok(versions.incoming.insert(Version::new(&self.model, number, &options, replicas)).clone())
    }

    /// Moves the traffic to `version` unless its swap was cancelled, and returns the one that had it.
    pub fn promote(&self, version: &Arc<Version>) -> Option<Arc<Version>> {
        let mut versions = self.versions.lock();
        let new = versions.incoming.take_if(|incoming| Arc::ptr_eq(incoming, version))?;
        let old = std::mem::replace(&mut versions.current, new);
        versions.retiring.push(old.clone());
        Some(old)
    }

    /// Says whether `version` was still incoming. It is then kept as a retiring one.
    pub fn cancel_swap(&self, version: &Arc<Version>) -> bool {
        let mut versions = self.versions.lock();
        let Some(version) = versions.incoming.take_if(|incoming| Arc::ptr_eq(incoming, version)) else { return false };
        versions.retiring.push(version);
        true
    }

    /// Drops a retiring version that has been unloaded.
    pub fn forget(&self, version: &Arc<Version>) {
        self.versions.lock().retiring.retain(|retiring| !Arc::ptr_eq(retiring, version));
    }

    /// Takes no more versions, and returns the replicas of all that it has.
    pub fn close(&self) -> Vec<Arc<Replica>> {
        let mut versions = self.versions.lock();
        versions.is_unloaded = true;
        let incoming = versions.incoming.take();
        let all = [&versions.current].into_iter().chain(&incoming).chain(&versions.retiring);
        all.flat_map(|version| version.replicas.iter().cloned()).collect_small()
    }

    /// The statistics of the healthiest replica, with the sums over all replicas.
    pub fn stats(&self) -> ModelStats {
        let version = self.current();
        let mut all: Vec<_> = version.replicas.iter().map(|replica| replica.stats()).collect_small();
        let replicas = all.iter().map(|stats| stats.device.clone()).filter(|device| !device.is_empty()).collect_small();
        sort_by_key(&mut all, |stats| (health_rank(stats.health), stats.residency));
        let mut stats = ModelStats { version: version.number, replicas, ..all.remove(0) };
        for other in all {
            stats.weight_bytes += other.weight_bytes;
            stats.working_bytes += other.working_bytes;
            stats.queued += other.queued;
            stats.restarts += other.restarts;
            stats.last_failure = stats.last_failure.or(other.last_failure);
            let unseen: Vec<_> =
                other.fallbacks.into_iter().filter(|reason| !stats.fallbacks.contains(reason)).collect_small();
            stats.fallbacks.extend(unseen);
        }
        stats
    }
}

impl Version {
    fn new(model: &ModelIdentity, number: u64, options: &ModelOptions, replicas: usize) -> Arc<Self> {
        let replicas = Replica::for_version(model, options, replicas);
        Arc::new(Self { number, replicas, info: OnceLock::new() })
    }

    pub fn info(&self, name: &str) -> Result<&Arc<ModelInfo>> {
        self.info.get().ok_or_else(|| error!(ModelUnavailable, "model \"{name}\" is still loading"))
    }

    /// Checks that all replicas have loaded the same model, and lets the version take requests.
    pub fn mark_loaded(&self) -> Result<()> {
        let info = self.replicas[0].info();
        let agree = self.replicas.iter().all(|replica| replica.info() == info);
        let info = info.filter(|_| agree);
        let _ = self.info.set(info.ok_or_else(|| error!(InvalidModel, "its file changed as it was read"))?);
        Ok(())
    }

    /// Of the healthiest replicas, the one with the fewest unanswered requests.
    pub fn least_loaded(&self) -> &Arc<Replica> {
        let rank = |replica: &&Arc<Replica>| {
            let load = replica.current_load();
            (health_rank(load.health), load.unanswered, load.residency)
        };
        match &self.replicas[..] {
            [only] => only,
            all => all.iter().min_by_key(rank).unwrap_or(&all[0]),
        }
    }
}

/// The healthiest comes first.
fn health_rank(health: Health) -> usize {
    [Health::Ready, Health::Recovering, Health::Failed].iter().position(|&it| it == health).unwrap_or(usize::MAX)
}
