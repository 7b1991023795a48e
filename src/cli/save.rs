//! The files that commands write.

use std::fs::{self, File};
use std::io::{self, BufWriter, Cursor, Seek, Write};
use std::path::Path;

use anyhow::{Context, Result};

pub trait Sink: Write + Seek {}

impl<T: Write + Seek> Sink for T {}

/// Replaces the file at `path` with what `fill` writes, whole or not at all.
pub fn save(path: &Path, fill: impl FnOnce(&mut dyn Sink) -> io::Result<()>) -> Result<()> {
    replace(path, fill).with_context(|| format!("cannot write {}", path.display()))
}

fn replace(path: &Path, fill: impl FnOnce(&mut dyn Sink) -> io::Result<()>) -> io::Result<()> {
    // A rename would put a plain file in the place of a pipe or a device.
    if fs::metadata(path).is_ok_and(|found| !found.is_file()) {
        let mut content = Cursor::new(Vec::new());
        fill(&mut content)?;
        return fs::write(path, content.into_inner());
    }
    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    // Made by hand, so that it gets the user's default permissions.
    let draft = tempfile::Builder::new().make_in(path.parent().unwrap_or(&path), |draft| File::create_new(draft))?;
    if let Ok(old) = fs::metadata(&path) {
        draft.as_file().set_permissions(old.permissions())?;
    }
    let mut writer = BufWriter::new(draft.as_file());
    fill(&mut writer)?;
    writer.into_inner()?.sync_all()?;
    Ok(draft.persist(&path).map(drop)?)
}
