//! The file that holds packed weights for which the host has no room. It has no name, so it goes with the process.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use crate::error::{Result, error};

/// The most that is written under the file's lock, for which a model that wakes may be waiting.
const PIECE: usize = 1 << 19;

#[derive(Debug)]
pub struct SpillFile {
    folder: PathBuf,
    /// Made at the first write.
    file: Mutex<Option<File>>,
    /// The parts in use, in order.
    extents: Mutex<Vec<Range<u64>>>,
    bytes: AtomicU64,
}

/// A part of the file, which is free for others once this is dropped.
pub struct Extent {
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

    pub fn write(self: &Arc<Self>, bytes: &[u8]) -> Result<Extent> {
        let extent = self.reserve(bytes.len());
        extent.write(0, bytes).map(|()| extent)
    }

    /// Takes `len` bytes, at least one, of the first gap that is long enough.
    pub fn reserve(self: &Arc<Self>, len: usize) -> Extent {
        let mut extents = self.extents.lock();
        let len = len as u64;
        let start = |at: usize| at.checked_sub(1).map_or(0, |before| extents[before].end);
        let at = (0..extents.len()).find(|&at| extents[at].start - start(at) >= len).unwrap_or(extents.len());
        let range = start(at)..start(at) + len;
        extents.insert(at, range.clone());
        drop(extents);
        self.bytes.fetch_add(len, Ordering::Relaxed);
        Extent { spill: self.clone(), range }
    }

    fn at(&self, position: u64, transfer: impl FnOnce(&mut File) -> io::Result<()>) -> Result<()> {
        let run = || {
            let mut slot = self.file.lock();
            let file = match &mut *slot {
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

impl Extent {
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let mut pieces = bytes.chunks(PIECE).zip((self.range.start + offset as u64..).step_by(PIECE));
        pieces.try_for_each(|(piece, position)| self.spill.at(position, |file| file.write_all(piece)))
    }

    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        self.spill.at(self.range.start + offset as u64, |file| file.read_exact(into))
    }
}

impl Drop for Extent {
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
