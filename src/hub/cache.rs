//! One repository in the cache, laid out as the hub's Python client has it:
//!
//! ```text
//! models--OWNER--REPO/blobs/ETAG                content
//!                    /snapshots/COMMIT/FILE     a relative link to a blob
//!                    /refs/main                 COMMIT
//!                    /.vkserve/v1/COMMIT        ours alone: the FILE that is meant when none is named
//! .locks/models--OWNER--REPO/ETAG.lock          held while a blob downloads
//! ```
//!
//! Everything appears by a rename, whole or not at all. The lock only spares a second download.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use tempfile::NamedTempFile;

use super::file_error;
use super::names::{Commit, FilePath, Repository};
use super::remote::Blob;
use crate::error::{Result, ensure, error};

const INCOMPLETE: &str = ".incomplete";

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
        self.folder.join("snapshots").join(commit.as_str()).join(file.as_str())
    }

    /// The commit that the main branch was last seen at.
    pub fn current(&self) -> Option<Commit> {
        Commit::new(fs::read_to_string(self.main_branch()).ok()?.trim())
    }

    /// The file that was chosen in `commit` when none was named.
    pub fn choice(&self, commit: &Commit) -> Option<FilePath> {
        FilePath::new(&fs::read_to_string(self.choice_note(commit)).ok()?)
    }

    /// Sets what `current` and `choice` return.
    pub fn make_current(&self, commit: &Commit, choice: Option<&FilePath>) -> Result<()> {
        let write = |path: PathBuf, text: &str| {
            if fs::read_to_string(&path).is_ok_and(|old| old == text) {
                return Ok(());
            }
            replace(&path, |draft| File::create_new(draft)?.write_all(text.as_bytes()))
        };
        choice.map_or(Ok(()), |file| write(self.choice_note(commit), file.as_str()))?;
        write(self.main_branch(), commit.as_str())
    }

    /// Makes sure that the cache has `blob`, from `open` if need be. `report` is told how many bytes are there.
    pub fn store<R: Read>(
        &self,
        blob: &Blob,
        patience: Duration,
        open: impl FnOnce() -> Result<R>,
        report: &mut dyn FnMut(u64),
    ) -> Result<()> {
        let path = self.blob(blob);
        let is_whole = || fs::metadata(&path).is_ok_and(|found| found.len() == blob.size);
        if is_whole() {
            return Ok(());
        }
        report(0);
        let lock = self.lock(blob, patience, report);
        if is_whole() {
            report(blob.size);
            return Ok(());
        }
        if lock.is_some() {
            // What killed processes left behind. It is only in the way, so a failure to remove it is none of ours.
            self.drafts(blob).for_each(|draft| drop(fs::remove_file(draft)));
        }
        let on_disk = |cause| file_error(&path, cause);
        let mut draft = draft(&path, |draft| File::create_new(draft)).map_err(on_disk)?;
        let (mut source, mut buffer, mut done) = (open()?, vec![0; 1 << 18], 0);
        loop {
            let count = match source.read(&mut buffer) {
                Ok(0) => break,
                Ok(count) => count,
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => continue,
                Err(cause) => {
                    return Err(error!(Io, "the download broke off at byte {done} of {}: {cause}", blob.size));
                }
            };
            done += count as u64;
            ensure!(done <= blob.size, Io, "the download is longer than the {} bytes that were announced", blob.size);
            draft.write_all(&buffer[..count]).map_err(on_disk)?;
            report(done);
        }
        ensure!(done == blob.size, Io, "the download broke off at byte {done} of {}", blob.size);
        draft.as_file().sync_all().map_err(on_disk)?;
        match draft.persist(&path) {
            Err(failure) if !is_whole() => Err(on_disk(failure.error)),
            _ => Ok(()),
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
    fn lock(&self, blob: &Blob, patience: Duration, report: &mut dyn FnMut(u64)) -> Option<File> {
        fs::create_dir_all(&self.locks).ok()?;
        let lock =
            File::options().create(true).append(true).open(self.locks.join(format!("{}.lock", blob.etag))).ok()?;
        let (mut seen, mut since) = (0, Instant::now());
        loop {
            match lock.try_lock() {
                Ok(()) => return Some(lock),
                Err(TryLockError::WouldBlock) if since.elapsed() < patience => {}
                Err(_) => return None,
            }
            let done = self.drafts(blob).filter_map(|draft| Some(fs::metadata(draft).ok()?.len())).max().unwrap_or(0);
            if done > seen && done <= blob.size {
                (seen, since) = (done, Instant::now());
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

    fn blob(&self, blob: &Blob) -> PathBuf {
        self.folder.join("blobs").join(blob.etag.as_str())
    }

    fn main_branch(&self) -> PathBuf {
        self.folder.join("refs/main")
    }

    fn choice_note(&self, commit: &Commit) -> PathBuf {
        self.folder.join(".vkserve/v1").join(commit.as_str())
    }
}

/// Has `create` make a file beside `path`, which is removed unless it is persisted. Unlike a usual temporary file it
/// gets the user's default permissions, as caches are often shared.
fn draft<T>(path: &Path, create: impl FnMut(&Path) -> io::Result<T>) -> io::Result<NamedTempFile<T>> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    let prefix = format!("{}.", path.file_name().unwrap_or_default().display());
    tempfile::Builder::new().prefix(&prefix).suffix(INCOMPLETE).make_in(folder, create)
}

fn replace(path: &Path, create: impl FnMut(&Path) -> io::Result<()>) -> Result<()> {
    draft(path, create).and_then(|draft| Ok(draft.persist(path)?)).map_err(|cause| file_error(path, cause))
}
