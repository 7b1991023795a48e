//! Downloads one blob into the cache, with resume, retries and a hash check.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, Write};
use std::path::Path;
use std::time::Duration;

use tempfile::NamedTempFile;

use super::blob::{Blob, CachePermissions};
use super::cache::{RepositoryCache, file_error};
use super::checksum::Checksum;
use super::client::ContentStream;
use super::retry::{Attempt, AttemptError, RetryBackoff};
use crate::error::{Error, Result, error};

const CHUNK_BYTES: usize = 1 << 18;

pub struct Download<'a> {
    pub cache: &'a RepositoryCache,
    pub blob: &'a Blob,
    pub permissions: CachePermissions,
    /// Requests the content from an offset on.
    pub open: &'a dyn Fn(u64) -> Attempt<ContentStream>,
    /// Receives progress: first 0, and then strictly increasing counts of the bytes on disk.
    pub report: &'a mut dyn FnMut(u64),
}

impl Download<'_> {
    /// Makes sure that the cache has the blob. Another process that downloads it may stall for `timeout`.
    pub fn run(self, timeout: Duration, backoff: RetryBackoff) -> Result<()> {
        let Self { cache, blob, permissions, open, report } = self;
        let path = cache.blob(blob);
        if is_intact(&path, blob) {
            return Ok(());
        }
        report(0);
        let mut reported = 0;
        let mut report = |done| {
            if done > reported {
                reported = done;
                report(done);
            }
        };
        let lock = cache.lock(blob, timeout, &mut report);
        if is_intact(&path, blob) {
            report(blob.size);
            return Ok(());
        }

        let on_disk = |cause| file_error(&path, cause);
        let file = cache.create_partial(blob, permissions).map_err(on_disk)?;
        let mut partial = PartialDownload { file, blob, len: 0, checksum: Checksum::new(blob) };
        if partial.checksum.has_hash() {
            partial.resume(cache).map_err(on_disk)?;
        } else {
            tracing::warn!("the ETag {} is no hash, so only the size of the download is checked", blob.etag);
        }
        if lock.is_some() {
            cache.remove_partials(blob, partial.file.path());
        }
        report(partial.len);
        partial.complete(open, backoff, &mut report)?;

        partial.file.as_file().sync_all().map_err(on_disk)?;
        match partial.file.persist(&path) {
            Err(failure) if !is_intact(&path, blob) => return Err(on_disk(failure.error)),
            _ => cache.remove_partials(blob, &path),
        }
        Ok(())
    }
}

/// Checks that the file at `path` holds `blob`. A client that checks no hashes may have written the file.
fn is_intact(path: &Path, blob: &Blob) -> bool {
    let mut checksum = Checksum::new(blob);
    let hash = |file| io::copy(&mut BufReader::with_capacity(CHUNK_BYTES, file), &mut checksum);
    File::open(path).and_then(hash).is_ok_and(|len| len == blob.size) && checksum.mismatch().is_none()
}

/// The first `len` bytes of a blob, in a file that no other process writes to.
struct PartialDownload<'a> {
    file: NamedTempFile,
    blob: &'a Blob,
    len: u64,
    checksum: Checksum<'a>,
}

impl PartialDownload<'_> {
    /// Starts from the longest interrupted download. That file is copied, because its writer may only be stalled.
    fn resume(&mut self, cache: &RepositoryCache) -> io::Result<()> {
        let Some((path, len)) = cache.longest_partial(self.blob) else { return Ok(()) };
        let Ok(earlier) = File::open(path) else { return Ok(()) };
        io::copy(&mut BufReader::with_capacity(CHUNK_BYTES, earlier.take(len)), self).map(drop)
    }

    /// Receives the rest of the blob. If the hub or the network keeps failing, the file is kept for a later resume.
    fn complete(
        &mut self,
        open: &dyn Fn(u64) -> Attempt<ContentStream>,
        mut backoff: RetryBackoff,
        report: &mut dyn FnMut(u64),
    ) -> Result<()> {
        let mut longest = self.len;
        let mut was_damaged = false;
        loop {
            let failure = match self.receive(open, report).map(|()| self.checksum.mismatch()) {
                Ok(None) => return Ok(()),
                Ok(Some(found)) => {
                    let error =
                        error!(Io, "the download is damaged: its hash is {found}, and the hub's is {}", self.blob.etag);
                    // A second mismatch means that the hub's copy is damaged, and a model is too large to keep
                    // retrying.
                    if was_damaged {
                        return Err(error);
                    }
                    was_damaged = true;
                    longest = 0;
                    self.clear()?;
                    AttemptError::transient(error)
                }
                Err(failure) => failure,
            };
            if self.len > longest {
                longest = self.len;
                backoff.reset();
            }
            let is_resumable = self.len > 0 && matches!(failure, AttemptError::Transient { .. });
            backoff.wait(failure).inspect_err(|_| self.file.disable_cleanup(is_resumable))?;
        }
    }

    /// Makes one request for the bytes that are missing.
    fn receive(&mut self, open: &dyn Fn(u64) -> Attempt<ContentStream>, report: &mut dyn FnMut(u64)) -> Attempt<()> {
        let size = self.blob.size;
        if self.len == size {
            return Ok(());
        }
        let mut content = open(self.len)?;
        if content.offset != self.len {
            self.clear()?;
        }
        let mut buffer = vec![0; CHUNK_BYTES];
        loop {
            let broke_off = |cause: &dyn std::fmt::Display| {
                AttemptError::transient(error!(Io, "the download broke off at byte {} of {size}: {cause}", self.len))
            };
            let count = match content.reader.read(&mut buffer) {
                Ok(0) if self.len == size => return Ok(()),
                Ok(0) => return Err(broke_off(&"the answer ended")),
                Ok(count) => count,
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => continue,
                Err(cause) => return Err(broke_off(&cause)),
            };
            if count as u64 > size - self.len {
                return Err(error!(Io, "the download is longer than the {size} bytes that were announced").into());
            }
            self.write_all(&buffer[..count]).map_err(|cause| self.disk_error(cause))?;
            report(self.len);
        }
    }

    fn clear(&mut self) -> Result<()> {
        self.len = 0;
        self.checksum = Checksum::new(self.blob);
        self.file.as_file().set_len(0).and_then(|()| self.file.rewind()).map_err(|cause| self.disk_error(cause))
    }

    fn disk_error(&self, cause: io::Error) -> Error {
        file_error(self.file.path(), cause)
    }
}

impl Write for PartialDownload<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.file.as_file().write(bytes)?;
        self.checksum.write_all(&bytes[..count])?;
        self.len += count as u64;
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
