//! The files that keep a driver's pipeline cache, and the tiles measured on its device, between processes.
//!
//! Drivers have crashed on damaged caches, so the payload follows a header: a magic number, the format's version, and the
//! payload's CRC-32, the last two as little-endian `u32`. A file that fails any of these checks is ignored, and the next
//! save replaces it. The file's name identifies the driver, so a new driver starts a new file.

use std::io::{self, Write};
use std::path::Path;

const VERSION: u32 = 1;
/// A larger file cannot be a cache, and is not read.
const MAX_BYTES: u64 = 1 << 30;

pub(super) const PIPELINES: CacheFile = CacheFile { magic: *b"vkspipes" };

/// One kind of cache file.
pub struct CacheFile {
    pub magic: [u8; 8],
}

impl CacheFile {
    /// Returns the payload, or `None` if the file is missing or damaged.
    pub fn read(&self, path: &Path) -> Option<Vec<u8>> {
        path.metadata().ok().filter(|file| file.is_file() && file.len() <= MAX_BYTES)?;
        let bytes = std::fs::read(path).ok()?;
        let (found, payload) = bytes.split_at_checked(self.magic.len() + 8)?;
        (found == self.header(payload)).then(|| payload.to_vec())
    }

    /// Replaces the file atomically, so that no reader or other writer sees half of it.
    pub fn write(&self, path: &Path, payload: &[u8]) -> io::Result<()> {
        let folder = path.parent().unwrap_or(path);
        std::fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(&self.header(payload))?;
        file.write_all(payload)?;
        file.persist(path)?;
        Ok(())
    }

    fn header(&self, payload: &[u8]) -> Vec<u8> {
        [&self.magic[..], &VERSION.to_le_bytes(), &crc32fast::hash(payload).to_le_bytes()].concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_stays_readable() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("cache");
        std::fs::write(&path, b"vkspipes\x01\x00\x00\x00\x26\x39\xf4\xcb123456789").unwrap();
        assert_eq!(PIPELINES.read(&path).unwrap(), b"123456789");
    }

    #[test]
    fn a_file_cut_short_or_changed_anywhere_is_ignored() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/cache");
        PIPELINES.write(&path, b"payload").unwrap();
        assert_eq!(PIPELINES.read(&path).unwrap(), b"payload");
        let whole = std::fs::read(&path).unwrap();
        for at in 0..whole.len() {
            let mut changed = whole.clone();
            changed[at] ^= 1;
            for bytes in [&whole[..at], &changed] {
                std::fs::write(&path, bytes).unwrap();
                assert_eq!(PIPELINES.read(&path), None, "byte {at}");
            }
        }
    }

    #[test]
    fn racing_writers_never_show_a_reader_a_mixture() {
        let folder = tempfile::tempdir().unwrap();
        let path = &folder.path().join("cache");
        PIPELINES.write(path, &[0; 100_000]).unwrap();
        std::thread::scope(|scope| {
            for writer in 1..4 {
                scope.spawn(move || (0..20).for_each(|_| PIPELINES.write(path, &vec![writer; 100_000]).unwrap()));
            }
            assert!((0..100).all(|_| PIPELINES.read(path).is_some()));
        });
        assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}
