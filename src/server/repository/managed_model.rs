//! The server's record of one model name: its lock, and the state and the outcome of its latest load.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use parking_lot::Mutex;

use super::pbtxt::PbtxtMessage;
use crate::collections::SortedMap;
use crate::options::FileLog;
use crate::options::file_log::FileStamp;
use crate::server::api_error::ApiError;
use crate::server::spin::SpinHint;

#[derive(Default)]
pub struct ManagedModel {
    pub spin_hint: SpinHint,
    /// True while other versions serve, but the `default_version` has never loaded. A request that names no version is
    /// then refused, because a canary's answer, or an embedding of another model, would be wrong for it.
    pub(super) lacks_default: AtomicBool,
    /// Held for the whole of a load or an unload.
    pub(super) load_lock: Arc<tokio::sync::Mutex<()>>,
    pub(super) history: Mutex<LoadHistory>,
}

#[derive(Default)]
pub struct LoadHistory {
    pub is_loading: bool,
    /// For a chain, the step's model that its load is waiting for, or that made it fail.
    pub missing_step: Option<String>,
    /// The versions that the running load is to serve.
    pub loading_versions: Vec<u64>,
    /// True if the server was started to serve this model, so that a failed load makes the server unready.
    pub is_expected: bool,
    /// True if the configuration lets several versions serve. Each version is then reported on its own.
    pub has_several_versions: bool,
    /// The first failure of the latest load. Other versions, or earlier files of the same version, may be serving.
    pub failure: Option<LoadFailure>,
    /// The error of each version that failed to load, if the model has several.
    pub version_failures: SortedMap<u64, String>,
    /// The files and settings that the latest load ignored.
    pub warnings: Vec<String>,
    /// The `ModelFiles::fingerprint` that the latest load began with.
    pub fingerprint: Option<u64>,
    /// The files that the latest load depends on: one log for the choice of versions, and one for each version.
    pub file_logs: Vec<FileLog>,
    /// The configuration that a client gave in place of `config.pbtxt`, if a version then loaded.
    pub client_config: Option<PbtxtMessage>,
}

pub struct LoadFailure {
    pub error: ApiError,
    pub time: Instant,
    /// True if the error is one of the `version_failures`, and so says nothing about the other versions.
    pub is_of_one_version: bool,
}

impl ManagedModel {
    pub(super) fn load_error(&self) -> Option<String> {
        self.history.lock().failure.as_ref().map(|failure| failure.error.message.clone())
    }

    /// The files that the latest load read and that have changed since.
    pub(super) fn changed_files(&self) -> Vec<(PathBuf, Option<FileStamp>)> {
        let logs = self.history.lock().file_logs.clone();
        let mut changes = Vec::new();
        for log in &logs {
            changes.append(&mut log.changes());
        }
        changes
    }

    /// Says whether a running load may bring the `version` that a request names. An empty one is the default.
    pub(super) fn is_loading(&self, version: &str) -> bool {
        let history = self.history.lock();
        match version.parse() {
            Ok(number) => history.loading_versions.contains(&number),
            Err(_) => version.is_empty() && history.is_loading,
        }
    }
}
