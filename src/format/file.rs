//! Opens and reads a model's files, and sniffs their first bytes for wrong downloads such as HTML or Git LFS pointers.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use prost::bytes::Bytes;

use super::limits;
use crate::charset;
use crate::error::{Error, Result, bail, ensure, error};
use crate::options::FileLog;
use crate::options::files::{folder_of, resolve_inside};

/// A model's main file. Importers open all other files through it, so that those are confined and recorded.
#[derive(Clone, Copy)]
pub struct ModelFile<'a> {
    pub path: &'a Path,
    pub log: &'a FileLog,
}

impl ModelFile<'_> {
    /// Opens a file of weights and returns it with its length. The file must lie inside the model's folder.
    pub fn open_companion(self, companion: &Path) -> Result<(File, u64)> {
        self.log.record(companion);
        open(&resolve_inside(companion, folder_of(self.path), self.path)?)
    }
}

/// Opens a regular file and returns it with its length. Anything else is refused, because a pipe could block for ever.
pub fn open(path: &Path) -> Result<(File, u64)> {
    let metadata = path.metadata().map_err(|error| read_error(path, &error))?;
    ensure!(metadata.is_file(), Io, "{}: not a regular file", path.display());
    Ok((File::open(path).map_err(|error| read_error(path, &error))?, metadata.len()))
}

pub fn read(path: &Path) -> Result<Bytes> {
    let (file, length) = open(path)?;
    limits::check_file_size(length).map_err(|error| error.context(path.display()))?;
    read_part(&file, length).map_err(|error| read_error(path, &error))
}

/// Reads the next `length` bytes, or as many as are left.
pub fn read_part(file: &File, length: u64) -> io::Result<Bytes> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(usize::try_from(length).unwrap_or(usize::MAX))?;
    file.take(length).read_to_end(&mut bytes)?;
    Ok(bytes.into())
}

/// Reads and converts `count` elements of `N` bytes. `fill` reads one block at a time, so that the raw bytes are never
/// all in memory. The caller has checked that the source holds `count` elements.
pub fn read_elements<T, const N: usize>(
    count: usize,
    fill: &mut dyn FnMut(&mut [u8]) -> Result<()>,
    convert: impl Fn([u8; N]) -> T,
) -> Result<Vec<T>> {
    const BLOCK: usize = 1 << 14;
    let mut values = Vec::new();
    let mut block = vec![[0; N]; count.min(BLOCK)];
    if values.try_reserve_exact(count).is_err() {
        return Err(out_of_memory(count));
    }
    while values.len() < count {
        let block = &mut block[..BLOCK.min(count - values.len())];
        fill(block.as_flattened_mut())?;
        values.extend(block.iter().map(|&bytes| convert(bytes)));
    }
    Ok(values)
}

fn out_of_memory(count: usize) -> Error {
    error!(OutOfMemory, "there is not enough memory to read {count} elements")
}

pub fn read_error(path: &Path, cause: &io::Error) -> Error {
    let path = path.display();
    match cause.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => error!(NotFound, "{path}: no such file"),
        io::ErrorKind::OutOfMemory => error!(OutOfMemory, "{path}: there is not enough memory to read it"),
        _ => error!(Io, "{path}: {cause}"),
    }
}

/// A FlatBuffer, such as an MNN model, has no magic number. It starts with a small, aligned offset to its root table.
pub fn is_flatbuffer(bytes: &[u8]) -> bool {
    matches!(bytes, [root @ (8..), 0, 0, 0, ..] if root % 4 == 0)
}

/// The start of a file as text, without leading white space.
pub fn leading_text(bytes: &[u8]) -> String {
    const SNIFFED_BYTES: usize = 4096;
    charset::decode_lossy(&bytes[..bytes.len().min(SNIFFED_BYTES)]).trim_start().into()
}

/// Refuses a file whose first bytes show that it is not a model, and says what it is instead.
pub fn refuse_non_model(bytes: &[u8]) -> Result<()> {
    const HTML: &str = "an HTML page, not a model; download the raw file";
    const PREFIXES: &[(&str, &str)] = &[
        ("version https://git-lfs", "a Git LFS pointer, not the file that it stands for; run `git lfs pull`"),
        ("<!doctype", HTML),
        ("<html", HTML),
        ("<head", HTML),
        ("<?xml", "an XML document, not a model; perhaps a download failed"),
        ("pk\x03\x04", "a zip archive or a PyTorch checkpoint; unpack it, or export it to ONNX"),
    ];
    ensure!(!bytes.is_empty(), InvalidModel, "the file is empty");
    ensure!(!bytes.starts_with(b"\x1f\x8b"), InvalidModel, "the file is compressed with gzip; unpack it");
    let text = leading_text(bytes).to_ascii_lowercase();
    match PREFIXES.iter().find(|(prefix, _)| text.starts_with(prefix)) {
        Some((_, description)) => bail!(InvalidModel, "the file is {description}"),
        None => Ok(()),
    }
}
