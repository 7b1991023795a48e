//! Follows the repository's files by looking at them. Unlike notifications, that works on network file systems, across
//! mounts, and through the symbolic links that Kubernetes exchanges.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tracing::warn;

use super::Loading;
use super::found::Found;
use super::shelf::{Cause, Shelf};
use crate::options::file_log::FileStamp;

/// One model's files at one look.
#[derive(Clone, PartialEq)]
struct Snapshot {
    /// Of the files that a scan finds.
    stamp: u64,
    /// Those that the latest load read, if they have changed since. They may lie where no scan looks.
    changes: Vec<(PathBuf, Option<FileStamp>)>,
}

impl Snapshot {
    /// Whether this calls for a load, if the latest was begun for `handled`. A load clears the `changes`.
    fn differs_from(&self, handled: &Self) -> bool {
        self.stamp != handled.stamp || (!self.changes.is_empty() && self.changes != handled.changes)
    }
}

pub async fn watch(shelf: Arc<Shelf>, interval: Duration, found: Vec<Found>) {
    let unchanged = |found: Found| (found.name, Snapshot { stamp: found.stamp, changes: Vec::new() });
    let mut handled: BTreeMap<_, _> = found.into_iter().map(unchanged).collect();
    let mut previous = handled.clone();
    let mut was_readable = true;
    loop {
        tokio::time::sleep(interval).await;
        // A folder that cannot be read has not lost its models.
        let scanned = shelf.scan(None);
        if let (Err(error), true) = (&scanned, was_readable) {
            warn!(error = error.to_string(), "cannot watch the repository");
        }
        was_readable = scanned.is_ok();
        let Ok(found) = scanned else { continue };

        let mut current = BTreeMap::new();
        for found in found {
            let name = found.name.clone();
            let changes = shelf.get(&name).map(|entry| entry.changed_files()).unwrap_or_default();
            let snapshot = Snapshot { stamp: found.stamp, changes };
            let is_settled = previous.get(&name) == Some(&snapshot);
            if is_settled && handled.get(&name).is_none_or(|handled| snapshot.differs_from(handled)) {
                tokio::spawn(follow(shelf.clone(), found));
            }
            if is_settled {
                handled.insert(name.clone(), snapshot.clone());
            }
            current.insert(name, snapshot);
        }
        handled.retain(|name, _| current.contains_key(name) || previous.contains_key(name));
        for (name, entry) in shelf.entries() {
            let is_gone = !current.contains_key(&name) && !previous.contains_key(&name);
            if is_gone && entry.state.lock().stamp.take().is_some() {
                let shelf = shelf.clone();
                tokio::spawn(async move { shelf.clone().unload(shelf.claim(&name).await).await });
            }
        }
        previous = current;
    }
}

async fn follow(shelf: Arc<Shelf>, found: Found) {
    let cause = if shelf.policy.loading == Loading::AtStart { Cause::Start } else { Cause::Change };
    // The load logs its own failure.
    let _ = shelf.clone().load(shelf.claim(&found.name).await, found, cause).await;
}
