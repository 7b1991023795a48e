//! One version of a model: its replicas, the choice of a replica for each request, and its statistics.

use std::sync::{Arc, OnceLock};

use crate::collections::CollectSmall;
use crate::collections::sort_by_key;
use crate::error::{Result, error};
use crate::options::ModelOptions;
use crate::registry::{ModelIdentity, ModelInfo, Replica};
use crate::stats::{Health, ModelStats};

pub struct Version {
    pub number: u64,
    /// At least one.
    pub replicas: Vec<Arc<Replica>>,
    /// Set once every replica has loaded.
    info: OnceLock<Arc<ModelInfo>>,
}

impl Version {
    pub fn new(identity: &ModelIdentity, number: u64, options: &ModelOptions, replicas: usize) -> Arc<Self> {
        let replicas = Replica::for_version(identity, options, replicas);
        Arc::new(Self { number, replicas, info: OnceLock::new() })
    }

    pub fn identity(&self) -> &ModelIdentity {
        &self.replicas[0].model
    }

    pub fn info(&self) -> Result<&Arc<ModelInfo>> {
        self.info.get().ok_or_else(|| error!(ModelUnavailable, "model \"{}\" is still loading", self.identity().name))
    }

    /// Checks that all replicas have loaded the same model, and lets the version take requests.
    pub fn mark_loaded(&self) -> Result<()> {
        let info = self.replicas[0].info();
        let agree = self.replicas.iter().all(|replica| replica.info() == info);
        let info = info.filter(|_| agree);
        let _ = self.info.set(info.ok_or_else(|| error!(InvalidModel, "its file changed as it was read"))?);
        Ok(())
    }

    /// False once every replica has been given up or unloaded. This takes no lock.
    pub fn takes_requests(&self) -> bool {
        self.replicas.iter().any(|replica| replica.queue.close_reason().is_none())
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

    /// Of the healthiest replicas, the one with the fewest open sequences.
    pub fn with_fewest_sequences(&self) -> &Arc<Replica> {
        let rank = |replica: &&Arc<Replica>| (health_rank(replica.current_load().health), replica.sequences.len());
        self.replicas.iter().min_by_key(rank).unwrap_or(&self.replicas[0])
    }

    /// The statistics of the healthiest replica, with the sums over all replicas.
    pub fn stats(&self) -> ModelStats {
        let mut all: Vec<_> = self.replicas.iter().map(|replica| replica.stats()).collect_small();
        let replicas = all.iter().map(|stats| stats.device.clone()).filter(|device| !device.is_empty()).collect_small();
        sort_by_key(&mut all, |stats| (health_rank(stats.health), stats.residency));
        let mut stats = ModelStats { version: self.number, versions: vec![self.number], replicas, ..all.remove(0) };
        for other in all {
            add_stats(&mut stats, other);
        }
        stats
    }
}

/// Adds the memory, the queue and the troubles of an `other` replica or version to `stats`.
pub fn add_stats(stats: &mut ModelStats, other: ModelStats) {
    stats.weight_bytes += other.weight_bytes;
    stats.working_bytes += other.working_bytes;
    stats.queued += other.queued;
    stats.sequences += other.sequences;
    stats.state_bytes += other.state_bytes;
    stats.restarts += other.restarts;
    stats.last_failure = stats.last_failure.take().or(other.last_failure);
    for reason in other.fallbacks {
        if !stats.fallbacks.contains(&reason) {
            stats.fallbacks.push(reason);
        }
    }
}

/// The healthiest comes first.
fn health_rank(health: Health) -> usize {
    [Health::Ready, Health::Recovering, Health::Failed].iter().position(|&it| it == health).unwrap_or(usize::MAX)
}
