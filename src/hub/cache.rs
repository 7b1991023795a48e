//! One repository in the Hugging Face cache, with the layout of the hub's Python client:
//!
//! ```text
//! models--OWNER--REPO/blobs/ETAG                content
//!                    /blobs/ETAG.*.incomplete   a partial download, which is running or was interrupted
//!                    /snapshots/COMMIT/FILE     a relative link to a blob
//!                    /refs/REVISION             the COMMIT of a branch or a tag
//!                    /.no_exist/COMMIT/FILE    an empty file, which says that the commit has no FILE
//!                    /.vkserve/v1/COMMIT        vkserve's own: the FILE that is meant when none is named
//! .locks/models--OWNER--REPO/ETAG.lock          held while a blob downloads
//! ```
//!
//! Every file appears atomically, by a rename. The lock only avoids a duplicate download.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use tempfile::NamedTempFile;

use super::blob::{Blob, CachePermissions};
use super::names::{Commit, FilePath, Repository, Revision};
use crate::error::{Error, Result, error};

const INCOMPLETE: &str = ".incomplete";

pub struct RepositoryCache {
    folder: PathBuf,
    locks: PathBuf,
}

impl RepositoryCache {
    pub fn new(root: &Path, repository: &Repository) -> Self {
        let name = format!("models--{}", repository.as_str().replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    /// The path of `file` in the cache, whether or not it exists yet.
    pub fn file(&self, commit: &Commit, file: &FilePath) -> PathBuf {
        self.snapshot(commit).join(file.as_str())
    }

    pub fn snapshot(&self, commit: &Commit) -> PathBuf {
        self.folder.join("snapshots").join(commit.as_str())
    }

    /// The commit that `revision` is, or that it last pointed to.
    pub fn commit(&self, revision: &Revision) -> Option<Commit> {
        revision.commit().or_else(|| Commit::new(fs::read_to_string(self.ref_file(revision)).ok()?.trim()))
    }

    /// The file that was chosen in `commit` when none was named.
    pub fn choice(&self, commit: &Commit) -> Option<FilePath> {
        FilePath::new(&fs::read_to_string(self.choice_file(commit)).ok()?)
    }

    /// Records the commit of `revision` and the chosen file, for [`Self::commit`] and [`Self::choice`].
    pub fn record(&self, revision: &Revision, commit: &Commit, choice: Option<&FilePath>) -> Result<()> {
        let write = |path: PathBuf, text: &str| {
            if fs::read_to_string(&path).is_ok_and(|old| old == text) {
                return Ok(());
            }
            replace(&path, &mut |temporary| File::create_new(temporary)?.write_all(text.as_bytes()))
        };
        choice.map_or(Ok(()), |file| write(self.choice_file(commit), file.as_str()))?;
        if revision.commit().is_none() {
            write(self.ref_file(revision), commit.as_str())?;
        }
        Ok(())
    }

    /// Says whether it is known that the repository has no such file.
    pub fn is_absent(&self, commit: &Commit, file: &FilePath) -> bool {
        self.absence_file(commit, file).exists()
    }

    pub fn record_absence(&self, commit: &Commit, file: &FilePath) -> Result<()> {
        if self.is_absent(commit, file) {
            return Ok(());
        }
        replace(&self.absence_file(commit, file), &mut |temporary| File::create_new(temporary).map(drop))
    }

    fn absence_file(&self, commit: &Commit, file: &FilePath) -> PathBuf {
        self.folder.join(".no_exist").join(commit.as_str()).join(file.as_str())
    }

    /// Creates an empty partial download of `blob`, which is removed unless it is persisted.
    pub fn create_partial(&self, blob: &Blob, permissions: CachePermissions) -> io::Result<NamedTempFile> {
        let mut options = File::options();
        options.write(true).create_new(true);
        if permissions == CachePermissions::Owner {
            #[cfg(unix)]
            std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        }
        create_temporary(&self.blob(blob), &mut |path| options.open(path))
    }

    /// The longest partial download of `blob`, and its length.
    pub fn longest_partial(&self, blob: &Blob) -> Option<(PathBuf, u64)> {
        let mut longest = None;
        for partial in self.partials(blob) {
            let Ok(len) = fs::metadata(&partial).map(|found| found.len()) else { continue };
            if len <= blob.size && longest.as_ref().is_none_or(|&(_, most)| len >= most) {
                longest = Some((partial, len));
            }
        }
        longest
    }

    /// Removes the partial downloads of `blob` other than `kept`. They only waste space, so a failure is ignored.
    pub fn remove_partials(&self, blob: &Blob, kept: &Path) {
        for partial in self.partials(blob).iter().filter(|partial| partial.file_name() != kept.file_name()) {
            let _ = fs::remove_file(partial);
        }
    }

    /// Makes a stored `blob` appear as `file`: by a symbolic link, or by a copy where the system allows none.
    pub fn link(&self, commit: &Commit, file: &FilePath, blob: &Blob) -> Result<()> {
        let path = self.file(commit, file);
        #[cfg(unix)]
        {
            let target = format!("{}blobs/{}", "../".repeat(1 + file.as_str().split('/').count()), blob.etag);
            if replace(&path, &mut |temporary| std::os::unix::fs::symlink(&target, temporary)).is_ok() {
                return Ok(());
            }
        }
        replace(&path, &mut |temporary| fs::copy(self.blob(blob), temporary).map(drop))
    }

    /// Waits for the lock on `blob` for as long as its holder makes progress. `None` means to go on without it: the
    /// holder is stuck, or the file system has no locks.
    pub fn lock(&self, blob: &Blob, stall_timeout: Duration, report: &mut dyn FnMut(u64)) -> Option<File> {
        fs::create_dir_all(&self.locks).ok()?;
        let lock =
            File::options().create(true).append(true).open(self.locks.join(format!("{}.lock", blob.etag))).ok()?;
        let mut seen = 0;
        let mut since = Instant::now();
        loop {
            match lock.try_lock() {
                Ok(()) => return Some(lock),
                Err(TryLockError::WouldBlock) if since.elapsed() < stall_timeout => {}
                Err(_) => return None,
            }
            let done = self.longest_partial(blob).map_or(0, |(_, len)| len);
            if done > seen {
                seen = done;
                since = Instant::now();
                report(done);
            }
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    /// The unfinished downloads of `blob`, by any client.
    fn partials(&self, blob: &Blob) -> Vec<PathBuf> {
        let prefix = format!("{}.", blob.etag);
        let Ok(entries) = fs::read_dir(self.folder.join("blobs")) else { return Vec::new() };
        let mut partials = Vec::new();
        for entry in entries {
            if let Ok(entry) = entry
                && entry
                    .file_name()
                    .to_str()
                    .is_some_and(|name| name.starts_with(&prefix) && name.ends_with(INCOMPLETE))
            {
                partials.push(entry.path());
            }
        }
        partials
    }

    pub fn blob(&self, blob: &Blob) -> PathBuf {
        self.folder.join("blobs").join(blob.etag.as_str())
    }

    fn ref_file(&self, revision: &Revision) -> PathBuf {
        self.folder.join("refs").join(revision.as_str())
    }

    fn choice_file(&self, commit: &Commit) -> PathBuf {
        self.folder.join(".vkserve/v1").join(commit.as_str())
    }
}

/// Calls `create` to make a temporary file beside `path`, which is removed unless it is persisted. `create` chooses the
/// permissions.
fn create_temporary<T>(path: &Path, create: &mut dyn FnMut(&Path) -> io::Result<T>) -> io::Result<NamedTempFile<T>> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    let prefix = format!("{}.", path.file_name().unwrap_or_default().display());
    tempfile::Builder::new().prefix(&prefix).suffix(INCOMPLETE).make_in(folder, create)
}

/// Replaces `path` atomically by the file that `create` makes.
fn replace(path: &Path, create: &mut dyn FnMut(&Path) -> io::Result<()>) -> Result<()> {
    let temporary = create_temporary(path, create).map_err(|cause| file_error(path, cause))?;
    temporary.persist(path).map_err(|failure| file_error(path, failure.error))
}

pub fn file_error(path: &Path, cause: io::Error) -> Error {
    error!(Io, "{}: {cause}", path.display())
}
