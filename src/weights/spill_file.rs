//! The file to which packed weights are spilled when the host has no memory for them. The file has no name, so the
//! operating system removes it when the process ends.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use crate::error::{Result, error};

/// The most bytes written per hold of the file's lock. A parked model that is being woken may be waiting for that lock.
const MAX_WRITE_BYTES: usize = 1 << 19;
/// How long a transfer waits for the others. Past that, the disk is taken to hang.
const LOCK_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub struct SpillFile {
    folder: PathBuf,
    /// The file is created at the first write.
    file: Mutex<Option<File>>,
    /// The byte ranges in use, in ascending order.
    extents: Mutex<Vec<Range<u64>>>,
    bytes: AtomicU64,
}

/// A range of the file, which becomes free again when this is dropped.
pub struct SpillExtent {
    spill: Arc<SpillFile>,
    range: Range<u64>,
}

impl SpillFile {
    pub fn new(folder: PathBuf) -> Arc<Self> {
        Arc::new(Self { folder, file: Mutex::default(), extents: Mutex::default(), bytes: AtomicU64::new(0) })
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Ordering::Relaxed)
    }

    pub fn write(self: &Arc<Self>, bytes: &[u8]) -> Result<SpillExtent> {
        let extent = self.reserve(bytes.len());
        extent.write(0, bytes).map(|()| extent)
    }

    /// Reserves `len` bytes, which must be at least one, in the first gap that is long enough.
    pub fn reserve(self: &Arc<Self>, len: usize) -> SpillExtent {
        let mut extents = self.extents.lock();
        let len = len as u64;
        let start = |at: usize| at.checked_sub(1).map_or(0, |before| extents[before].end);
        let at = (0..extents.len()).find(|&at| extents[at].start - start(at) >= len).unwrap_or(extents.len());
        let range = start(at)..start(at) + len;
        extents.insert(at, range.clone());
        drop(extents);
        self.bytes.fetch_add(len, Ordering::Relaxed);
        SpillExtent { spill: self.clone(), range }
    }

    fn seek_and(&self, position: u64, transfer: &mut dyn FnMut(&mut File) -> io::Result<()>) -> Result<()> {
        let mut run = || {
            let mut guard = self.file.try_lock_for(LOCK_TIMEOUT).ok_or(io::ErrorKind::TimedOut)?;
            let file = match &mut *guard {
                Some(file) => file,
                none => {
                    std::fs::create_dir_all(&self.folder)?;
                    none.insert(tempfile::tempfile_in(&self.folder)?)
                }
            };
            file.seek(SeekFrom::Start(position))?;
            transfer(file)
        };
        run().map_err(|cause| error!(Io, "cannot keep weights in {}: {cause}", self.folder.display()))
    }
}

impl SpillExtent {
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let mut pieces =
            bytes.chunks(MAX_WRITE_BYTES).zip((self.range.start + offset as u64..).step_by(MAX_WRITE_BYTES));
        pieces.try_for_each(|(piece, position)| self.spill.seek_and(position, &mut |file| file.write_all(piece)))
    }

    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        self.spill.seek_and(self.range.start + offset as u64, &mut |file| file.read_exact(into))
    }
}

impl Drop for SpillExtent {
    fn drop(&mut self) {
        self.spill.extents.lock().retain(|range| *range != self.range);
        self.spill.bytes.fetch_sub(self.range.end - self.range.start, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gap_is_used_again_and_its_neighbours_stay_whole() {
        let folder = tempfile::tempdir().unwrap();
        let spill = SpillFile::new(folder.path().join("new"));
        let [first, second, third] = [1, 2, 3].map(|byte| spill.write(&[byte; 10]).unwrap());
        drop(second);
        let long = spill.write(&[4; 11]).unwrap();
        let short = spill.write(&[5; 10]).unwrap();
        assert_eq!((long.range.clone(), short.range.clone(), spill.bytes()), (30..41, 10..20, 41));
        for (extent, byte) in [(first, 1), (third, 3), (long, 4), (short, 5)] {
            let mut bytes = [0; 7];
            extent.read(3, &mut bytes).unwrap();
            assert_eq!(bytes, [byte; 7]);
        }
        assert_eq!(spill.bytes(), 0);
    }
}
