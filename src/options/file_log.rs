//! Records the files that a load reads, so that the server can tell when they change.

use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;

#[cfg(feature = "server")]
use crate::collections::CollectSmall;
use crate::collections::SortedMap;

/// Each file that a load opened or tried to open, with its stamp at that time. Clones share one log.
#[derive(Clone, Debug, Default)]
pub struct FileLog(Arc<Mutex<SortedMap<PathBuf, Option<FileStamp>>>>);

/// The metadata that changes with a file's contents.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct FileStamp {
    length: u64,
    modified: Option<SystemTime>,
    /// A copy may keep the length and the modification time of the file that it replaces, but not its `ctime`.
    #[cfg(unix)]
    changed: (i64, i64),
}

// No panic can leave an entry half written, so `ModelSpec` may cross `catch_unwind`.
impl UnwindSafe for FileLog {}
impl RefUnwindSafe for FileLog {}

impl FileLog {
    /// Call this before the file is read, so that a write during the read shows as a change.
    pub fn record(&self, path: &Path) {
        let stamp = FileStamp::of(path);
        self.0.lock().get_or_insert_with(path.into(), || stamp);
    }

    /// The files that differ from when they were first recorded, each with its present stamp.
    #[cfg(feature = "server")]
    pub fn changes(&self) -> Vec<(PathBuf, Option<FileStamp>)> {
        let recorded = self.0.lock().clone();
        let change = |(path, earlier): (PathBuf, _)| {
            let present = FileStamp::of(&path);
            (present != earlier).then_some((path, present))
        };
        recorded.into_iter().filter_map(change).collect_small()
    }
}

impl FileStamp {
    /// Follows symbolic links. Returns `None` for a missing file.
    pub fn of(path: &Path) -> Option<Self> {
        #[cfg(unix)]
        use std::os::unix::fs::MetadataExt;

        let metadata = path.metadata().ok()?;
        Some(Self {
            length: metadata.len(),
            modified: metadata.modified().ok(),
            #[cfg(unix)]
            changed: (metadata.ctime(), metadata.ctime_nsec()),
        })
    }
}
