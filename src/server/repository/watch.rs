//! Follows the repository's files by looking at them. Unlike notifications, that works on network file systems, across
//! mounts, and through the symbolic links that Kubernetes exchanges.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tracing::warn;

use super::Loading;
use super::scan::{Found, scan};
use super::shelf::{Cause, Shelf};

/// The stamp of each model's files.
type Stamps = BTreeMap<String, u64>;

pub async fn watch(shelf: Arc<Shelf>, interval: Duration, found: Vec<Found>) {
    let stamps = |found: &[Found]| found.iter().map(|it| (it.name.clone(), it.stamp)).collect::<Stamps>();
    let (mut handled, mut previous, mut was_readable) = (stamps(&found), stamps(&found), true);
    loop {
        tokio::time::sleep(interval).await;
        // A folder that cannot be read has not lost its models.
        let scanned = scan(&shelf.policy.sources, None);
        if let (Err(error), true) = (&scanned, was_readable) {
            warn!(error = error.to_string(), "cannot watch the repository");
        }
        was_readable = scanned.is_ok();
        let Ok(found) = scanned else { continue };

        let current = stamps(&found);
        let is_new = |found: &Found| {
            let stamp = Some(&found.stamp);
            previous.get(&found.name) == stamp && handled.get(&found.name) != stamp
        };
        for found in Vec::from_iter(found.into_iter().filter(is_new)) {
            handled.insert(found.name.clone(), found.stamp);
            tokio::spawn(follow(shelf.clone(), found));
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
