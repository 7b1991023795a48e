//! The state of every model at one moment, for readiness, the index, the metrics and the status page.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use super::notes::Notes;
use super::shelf::Shelf;
use crate::protocol::IndexEntry;
use crate::server::observe::Counts;
use crate::{EngineStats, Health, ModelStats};

pub struct Survey {
    /// Its models have moved to `models`.
    pub engine: EngineStats,
    /// Those that are loaded, loading or broken, by name.
    pub models: Vec<Row>,
    /// Whether the loads of the start are under way.
    pub starting: bool,
    /// Those that succeeded, and those that failed.
    pub loads: [u64; 2],
}

pub struct Row {
    pub name: String,
    pub standing: Standing,
    /// Why it cannot serve, or why its latest files do not.
    pub reason: Option<String>,
    /// Whether it bears on the server's readiness.
    pub is_due: bool,
    /// If it is loaded. Requests that the server refused count as invalid.
    pub stats: Option<ModelStats>,
    pub counts: Counts,
    pub warnings: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    Ready,
    Loading,
    Recovering,
    Failed,
}

impl Standing {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ready => "ready",
            Self::Loading => "loading",
            Self::Recovering => "recovering",
            Self::Failed => "failed",
        }
    }
}

impl Survey {
    pub(super) fn of(shelf: &Shelf) -> Self {
        // Before the models, or a start that ends in between would seem to have loaded none.
        let starting = shelf.is_starting();
        let mut engine = shelf.engine.stats();
        let mut entries = shelf.entries();
        let mut loaded: BTreeMap<_, _> = engine.models.drain(..).map(|stats| (stats.name.clone(), stats)).collect();
        loaded.keys().for_each(|name| _ = entries.entry(name.clone()).or_default());

        let rows = entries.into_iter().filter_map(|(name, entry)| {
            let mut stats = loaded.remove(&name);
            let counts = entry.tally.read();
            let mut reason = entry.failure();
            let state = entry.state.lock();
            let standing = match stats.as_ref().map(|stats| stats.health) {
                Some(Health::Ready) => Standing::Ready,
                Some(Health::Recovering) => Standing::Recovering,
                None if state.loading => Standing::Loading,
                None if reason.is_none() => return None,
                _ => Standing::Failed,
            };
            if let Some(stats) = &mut stats {
                stats.requests.invalid += counts.refused;
                reason = stats.last_failure.clone().filter(|_| standing != Standing::Ready).or(reason);
            }
            let is_due = stats.is_some() || (state.is_due && !state.loading);
            drop(state);
            let notes = shelf.engine.model(&name).ok().and_then(|model| model.user_data::<Notes>());
            let warnings = notes.map(|notes| notes.warnings.clone()).unwrap_or_default();
            Some(Row { name, standing, reason, is_due, stats, counts, warnings })
        });
        Self { models: rows.collect(), engine, starting, loads: shelf.loads.each_ref().map(|it| it.load(Relaxed)) }
    }

    /// `on_disk` names the models of the repository, loaded or not.
    pub(super) fn index(self, on_disk: impl Iterator<Item = String>, only_ready: bool) -> Vec<IndexEntry> {
        let unloaded = |name: String| {
            let state = "UNAVAILABLE".into();
            let reason = "unloaded".into();
            (name.clone(), IndexEntry { name, version: String::new(), state, reason })
        };
        let mut index: BTreeMap<_, _> = on_disk.map(unloaded).collect();
        for row in self.models.into_iter().filter(|row| !only_ready || row.standing == Standing::Ready) {
            let state = match row.standing {
                Standing::Ready => "READY",
                Standing::Loading => "LOADING",
                Standing::Recovering | Standing::Failed => "UNAVAILABLE",
            };
            let name = row.name;
            let version = row.stats.map(|stats| stats.version.to_string()).unwrap_or_default();
            let reason = row.reason.unwrap_or_default();
            index.insert(name.clone(), IndexEntry { name, version, state: state.into(), reason });
        }
        index.into_values().collect()
    }
}
