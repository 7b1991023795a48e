//! Writes output files atomically, by way of a temporary file and a rename.

use std::fs::{self, File};
use std::io::{self, BufWriter, Cursor, Seek, Write};
use std::path::Path;

use anyhow::{Context, Result};

pub trait SeekableWrite: Write + Seek {}

impl<T: Write + Seek> SeekableWrite for T {}

/// Replaces the file at `path` with what `fill` writes, whole or not at all.
pub fn save(path: &Path, fill: impl FnOnce(&mut dyn SeekableWrite) -> io::Result<()>) -> Result<()> {
    replace(path, fill).with_context(|| format!("cannot write {}", path.display()))
}

fn replace(path: &Path, fill: impl FnOnce(&mut dyn SeekableWrite) -> io::Result<()>) -> io::Result<()> {
    // A rename would put a plain file in the place of a pipe or a device.
    if fs::metadata(path).is_ok_and(|found| !found.is_file()) {
        let mut content = Cursor::new(Vec::new());
        fill(&mut content)?;
        return fs::write(path, content.into_inner());
    }
    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    // tempfile would create the file with mode 0600. Creating it here gives it the user's default permissions.
    let temporary =
        tempfile::Builder::new().make_in(path.parent().unwrap_or(&path), |temporary| File::create_new(temporary))?;
    if let Ok(old) = fs::metadata(&path) {
        temporary.as_file().set_permissions(old.permissions())?;
    }
    let mut writer = BufWriter::new(temporary.as_file());
    fill(&mut writer)?;
    writer.into_inner()?.sync_all()?;
    Ok(temporary.persist(&path).map(drop)?)
}
