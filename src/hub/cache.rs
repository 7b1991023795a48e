//! One repository in the cache, laid out as the hub's Python client has it:
//!
//! ```text
//! models--OWNER--REPO/blobs/ETAG                content
//!                    /blobs/ETAG.*.incomplete   a draft: the start of the content, from a download that runs or broke off
//!                    /snapshots/COMMIT/FILE     a relative link to a blob
//!                    /refs/REVISION             the COMMIT of a branch or a tag
//!                    /.vkserve/v1/COMMIT        ours alone: the FILE that is meant when none is named
//! .locks/models--OWNER--REPO/ETAG.lock          held while a blob downloads
//! ```
//!
//! Everything appears by a rename, whole or not at all. The lock only spares a second download.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use tempfile::NamedTempFile;

use super::file_error;
use super::names::{Commit, FilePath, Repository, Revision};
use super::remote::Blob;
use crate::error::Result;

const INCOMPLETE: &str = ".incomplete";

/// Who may read a repository's files on this machine.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Readers {
    /// Whoever the user's default permissions allow, as caches are often shared.
    Default,
    /// The user alone. On Windows a file has its folder's permissions instead.
    Owner,
}

pub struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn new(root: &Path, repository: &Repository) -> Self {
        let name = format!("models--{}", repository.as_str().replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    /// Where `file` is, or will be.
    pub fn file(&self, commit: &Commit, file: &FilePath) -> PathBuf {
        self.snapshot(commit).join(file.as_str())
    }

    pub fn snapshot(&self, commit: &Commit) -> PathBuf {
        self.folder.join("snapshots").join(commit.as_str())
    }

    /// The commit that `revision` names, or that it was last seen at.
    pub fn commit(&self, revision: &Revision) -> Option<Commit> {
        revision.commit().or_else(|| Commit::new(fs::read_to_string(self.ref_file(revision)).ok()?.trim()))
    }

    /// The file that was chosen in `commit` when none was named.
    pub fn choice(&self, commit: &Commit) -> Option<FilePath> {
        FilePath::new(&fs::read_to_string(self.choice_note(commit)).ok()?)
    }

    /// Sets what `commit` and `choice` return.
    pub fn record(&self, revision: &Revision, commit: &Commit, choice: Option<&FilePath>) -> Result<()> {
        let write = |path: PathBuf, text: &str| {
            if fs::read_to_string(&path).is_ok_and(|old| old == text) {
                return Ok(());
            }
            replace(&path, |draft| File::create_new(draft)?.write_all(text.as_bytes()))
        };
        choice.map_or(Ok(()), |file| write(self.choice_note(commit), file.as_str()))?;
        if revision.commit().is_none() {
            write(self.ref_file(revision), commit.as_str())?;
        }
        Ok(())
    }

    /// An empty draft of `blob`, which is removed unless it is persisted.
    pub fn create_draft(&self, blob: &Blob, readers: Readers) -> io::Result<NamedTempFile> {
        let mut options = File::options();
        options.write(true).create_new(true);
        if readers == Readers::Owner {
            #[cfg(unix)]
            std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        }
        draft(&self.blob(blob), |draft| options.open(draft))
    }

    /// The draft of `blob` that has come furthest, and its length.
    pub fn longest_draft(&self, blob: &Blob) -> Option<(PathBuf, u64)> {
        let measured =
            self.drafts(blob).filter_map(|draft| fs::metadata(&draft).ok().map(|found| (draft, found.len())));
        measured.filter(|&(_, len)| len <= blob.size).max_by_key(|&(_, len)| len)
    }

    /// Removes the drafts of `blob` other than `kept`. They only take up room, so a failure is ignored.
    pub fn remove_drafts(&self, blob: &Blob, kept: &Path) {
        for draft in self.drafts(blob).filter(|draft| draft.file_name() != kept.file_name()) {
            let _ = fs::remove_file(draft);
        }
    }

    /// Makes a stored `blob` appear as `file`: by a symbolic link, or by a copy where the system allows none.
    pub fn link(&self, commit: &Commit, file: &FilePath, blob: &Blob) -> Result<()> {
        let path = self.file(commit, file);
        #[cfg(unix)]
        {
            let target = format!("{}blobs/{}", "../".repeat(1 + file.as_str().split('/').count()), blob.etag);
            if replace(&path, |draft| std::os::unix::fs::symlink(&target, draft)).is_ok() {
                return Ok(());
            }
        }
        replace(&path, |draft| fs::copy(self.blob(blob), draft).map(drop))
    }

    /// Waits for the lock on `blob` for as long as its holder makes progress. `None` means to go on without it: the
    /// holder is stuck, or the file system has no locks.
    pub fn lock(&self, blob: &Blob, patience: Duration, report: &mut dyn FnMut(u64)) -> Option<File> {
        fs::create_dir_all(&self.locks).ok()?;
        let lock =
            File::options().create(true).append(true).open(self.locks.join(format!("{}.lock", blob.etag))).ok()?;
        let mut seen = 0;
        let mut since = Instant::now();
        loop {
            match lock.try_lock() {
                Ok(()) => return Some(lock),
                Err(TryLockError::WouldBlock) if since.elapsed() < patience => {}
                Err(_) => return None,
            }
            let done = self.longest_draft(blob).map_or(0, |(_, len)| len);
            if done > seen {
                seen = done;
                since = Instant::now();
                report(done);
            }
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    /// The unfinished downloads of `blob`, by any client.
    fn drafts(&self, blob: &Blob) -> impl Iterator<Item = PathBuf> {
        let prefix = format!("{}.", blob.etag);
        let entries = fs::read_dir(self.folder.join("blobs")).into_iter().flatten().flatten();
        let is_draft = move |name: &str| name.starts_with(&prefix) && name.ends_with(INCOMPLETE);
        entries.filter(move |entry| entry.file_name().to_str().is_some_and(&is_draft)).map(|entry| entry.path())
    }

    pub fn blob(&self, blob: &Blob) -> PathBuf {
        self.folder.join("blobs").join(blob.etag.as_str())
    }

    fn ref_file(&self, revision: &Revision) -> PathBuf {
        self.folder.join("refs").join(revision.as_str())
    }

    fn choice_note(&self, commit: &Commit) -> PathBuf {
        self.folder.join(".vkserve/v1").join(commit.as_str())
    }
}

/// Has `create` make a file beside `path`, which is removed unless it is persisted. `create` chooses the permissions.
fn draft<T>(path: &Path, create: impl FnMut(&Path) -> io::Result<T>) -> io::Result<NamedTempFile<T>> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    let prefix = format!("{}.", path.file_name().unwrap_or_default().display());
    tempfile::Builder::new().prefix(&prefix).suffix(INCOMPLETE).make_in(folder, create)
}

fn replace(path: &Path, create: impl FnMut(&Path) -> io::Result<()>) -> Result<()> {
    draft(path, create).and_then(|draft| Ok(draft.persist(path)?)).map_err(|cause| file_error(path, cause))
}
