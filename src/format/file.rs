//! Opens a model's files, and recognises the things that get saved under a model's name by mistake.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use prost::bytes::Bytes;

use super::limits;
use crate::charset;
use crate::error::{Error, Result, bail, ensure, error};
use crate::options::FileLog;
use crate::options::files::{folder_of, resolve_inside};

/// A model's main file. Importers open every other file through it.
#[derive(Clone, Copy)]
pub struct ModelFile<'a> {
    pub path: &'a Path,
    pub log: &'a FileLog,
}

impl ModelFile<'_> {
    /// Opens a file of the model's weights and gives its length. The file must lie inside the model's folder.
    pub fn open_companion(self, companion: &Path) -> Result<(File, u64)> {
        self.log.record(companion);
        open(&resolve_inside(companion, folder_of(self.path), self.path)?)
    }
}

/// Opens a regular file and gives its length. Anything else is refused, as a pipe could block for ever.
pub fn open(path: &Path) -> Result<(File, u64)> {
    let metadata = path.metadata().map_err(|error| failure(path, &error))?;
    ensure!(metadata.is_file(), Io, "{}: not a regular file", path.display());
    Ok((File::open(path).map_err(|error| failure(path, &error))?, metadata.len()))
}

pub fn read(path: &Path) -> Result<Bytes> {
    let (file, length) = open(path)?;
    limits::check_file_size(length).map_err(|error| error.context(path.display()))?;
    read_part(&file, length).map_err(|error| failure(path, &error))
}

/// The next `length` bytes, or as many as are left.
pub fn read_part(file: &File, length: u64) -> io::Result<Bytes> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(usize::try_from(length).unwrap_or(usize::MAX))?;
    file.take(length).read_to_end(&mut bytes)?;
    Ok(bytes.into())
}

/// Converts `count` elements of `N` bytes, which `fill` reads a block at a time, so that none is in memory twice. The
/// caller has checked that there are so many.
pub fn read_elements<T, const N: usize>(
    count: usize,
    mut fill: impl FnMut(&mut [u8]) -> Result<()>,
    convert: impl Fn([u8; N]) -> T,
) -> Result<Vec<T>> {
    const BLOCK: usize = 1 << 14;
    let mut values = Vec::new();
    let mut block = vec![[0; N]; count.min(BLOCK)];
    let no_room = |_| error!(OutOfMemory, "there is not enough memory to read {count} elements");
    values.try_reserve_exact(count).map_err(no_room)?;
    while values.len() < count {
        let block = &mut block[..BLOCK.min(count - values.len())];
        fill(block.as_flattened_mut())?;
        values.extend(block.iter().map(|&bytes| convert(bytes)));
    }
    Ok(values)
}

pub fn failure(path: &Path, cause: &io::Error) -> Error {
    let path = path.display();
    match cause.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => error!(NotFound, "{path}: no such file"),
        io::ErrorKind::OutOfMemory => error!(OutOfMemory, "{path}: there is not enough memory to read it"),
        _ => error!(Io, "{path}: {cause}"),
    }
}

/// The start of a file as text, without leading white space. It is enough to recognise a format by.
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
