//! Random access to bytes in memory or in a file. Every read is bounds-checked.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use prost::bytes::Bytes;

use crate::error::{Result, ensure};
use crate::format::file;

pub struct ByteSource {
    storage: ByteStorage,
    length: u64,
    /// The name in error messages.
    name: PathBuf,
}

enum ByteStorage {
    Memory(Bytes),
    File(File),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ByteRange {
    pub start: u64,
    pub bytes: u64,
}

impl ByteSource {
    pub fn in_memory(bytes: Bytes) -> Self {
        Self { length: bytes.len() as u64, storage: ByteStorage::Memory(bytes), name: "the file".into() }
    }

    pub fn in_file((file, length): (File, u64), path: &Path) -> Self {
        Self { storage: ByteStorage::File(file), length, name: path.into() }
    }

    pub fn length(&self) -> u64 {
        self.length
    }

    pub fn check(&self, ByteRange { start, bytes }: ByteRange) -> Result<()> {
        let name = self.name.display();
        let length = self.length;
        let end = start.saturating_add(bytes);
        ensure!(
            end <= length,
            InvalidModel,
            "{name} has {length} bytes, but {end} are needed: it is truncated or corrupt"
        );
        Ok(())
    }

    pub fn read<const N: usize>(&self, start: u64) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(start, &mut bytes)?;
        Ok(bytes)
    }

    /// Reads `span`, which the caller knows to be short.
    pub fn bytes(&self, span: ByteRange) -> Result<Vec<u8>> {
        let mut bytes = vec![0; span.bytes as usize];
        self.fill(span.start, &mut bytes)?;
        Ok(bytes)
    }

    /// The elements of `span`, of `N` bytes each.
    pub fn decode<T, const N: usize>(&self, span: ByteRange, decode: impl Fn([u8; N]) -> T) -> Result<Vec<T>> {
        self.check(span)?;
        let count = usize::try_from(span.bytes / N as u64).unwrap_or(usize::MAX);
        let mut next = span.start;
        let mut fill = |block: &mut [u8]| {
            self.fill(next, block)?;
            next += block.len() as u64;
            Ok(())
        };
        file::read_elements(count, &mut fill, decode)
    }

    fn fill(&self, start: u64, buffer: &mut [u8]) -> Result<()> {
        self.check(ByteRange { start, bytes: buffer.len() as u64 })?;
        match &self.storage {
            ByteStorage::Memory(bytes) => buffer.copy_from_slice(&bytes[start as usize..][..buffer.len()]),
            ByteStorage::File(opened) => {
                let mut opened: &File = opened;
                let outcome = opened.seek(SeekFrom::Start(start)).and_then(|_| opened.read_exact(buffer));
                outcome.map_err(|cause| file::read_error(&self.name, &cause))?;
            }
        }
        Ok(())
    }
}
