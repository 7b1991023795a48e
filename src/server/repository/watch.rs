//! Hot reload: polls the repository's files, and loads, swaps or unloads a model once its files have stopped changing.
//!
//! Unlike inotify, polling works on network file systems, across mounts, and through the symbolic links that Kubernetes
//! replaces when it updates a volume.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;

use super::manager::{LoadReason, ModelManager};
use super::model_files::ModelFiles;
use super::options::Loading;
use crate::collections::SortedMap;
use crate::options::file_log::FileStamp;
use crate::process::log_once;

/// One model's files at one poll.
#[derive(Clone, PartialEq)]
struct FileSnapshot {
    /// Covers the files that a scan finds.
    fingerprint: u64,
    /// The files that the latest load read and that have changed since. They may be in places that no scan visits.
    changed_files: Vec<(PathBuf, Option<FileStamp>)>,
}

impl FileSnapshot {
    /// Tells whether a load is needed, given the snapshot that was last `handled`. A load empties `changed_files`, and
    /// that difference alone does not count.
    fn needs_load(&self, handled: &Self) -> bool {
        let has_new_changes = !self.changed_files.is_empty() && self.changed_files != handled.changed_files;
        self.fingerprint != handled.fingerprint || has_new_changes
    }
}

pub async fn watch(manager: Arc<ModelManager>, interval: Duration, models_at_start: Vec<ModelFiles>) {
    let mut handled = SortedMap::new();
    for files in models_at_start {
        handled.insert(files.name, FileSnapshot { fingerprint: files.fingerprint, changed_files: Vec::new() });
    }
    let mut previous = handled.clone();
    loop {
        tokio::time::sleep(interval).await;
        let scan = manager.scan(None);
        if let Err(error) = &scan {
            let error = error.to_string();
            log_once!(key: &error, warn, error, "cannot watch the repository");
        }
        // A folder that cannot be read has not lost its models, so nothing is unloaded.
        let Ok(models) = scan else { continue };

        let mut current = SortedMap::new();
        for files in models {
            let name = files.name.clone();
            let changed_files = manager.entry(&name).map(|entry| entry.changed_files()).unwrap_or_default();
            let snapshot = FileSnapshot { fingerprint: files.fingerprint, changed_files };
            let is_stable = previous.get(&name) == Some(&snapshot);
            if is_stable {
                if handled.get(&name).is_none_or(|handled| snapshot.needs_load(handled))
                    || has_its_step_now(&manager, &name)
                {
                    tokio::spawn(reload(manager.clone(), files));
                }
                handled.insert(name.clone(), snapshot.clone());
            }
            current.insert(name, snapshot);
        }

        // A model counts as deleted once two polls in a row have missed it.
        let was_seen = |name: &String| current.contains_key(name) || previous.contains_key(name);
        handled.retain(|name, _| was_seen(name));
        for (name, entry) in manager.entries() {
            if !was_seen(&name) && entry.history.lock().fingerprint.take().is_some() {
                tokio::spawn(unload(manager.clone(), name));
            }
        }
        previous = current;
    }
}

/// Says, once, that a chain has failed for want of a model which has been loaded since.
fn has_its_step_now(manager: &ModelManager, chain: &str) -> bool {
    manager.entry(chain).is_some_and(|entry| {
        let mut history = entry.history.lock();
        !history.is_loading && history.missing_step.take_if(|step| manager.engine.model(step).is_ok()).is_some()
    })
}

fn reload(manager: Arc<ModelManager>, files: ModelFiles) -> BoxFuture<'static, ()> {
    let loads_all = manager.options.loading == Loading::AtStart;
    let reason = if loads_all { LoadReason::LoadAll } else { LoadReason::FilesChanged };
    Box::pin(async move {
        let guard = manager.lock_model(&files.name).await;
        // The manager logs a failure.
        let _ = manager.load(guard, files, reason).await;
    })
}

fn unload(manager: Arc<ModelManager>, name: String) -> BoxFuture<'static, ()> {
    Box::pin(async move {
        let guard = manager.lock_model(&name).await;
        let _ = manager.unload(guard).await;
    })
}
