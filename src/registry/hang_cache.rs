//! Remembers between processes which GPUs have hung with their current driver.
//!
//! Each adapter has a small file of its own, which is replaced atomically, so processes need no lock. A file counts only
//! if it reads exactly as this code would write it now. A new driver, another version of the format or a damaged file
//! thus gives the GPU another chance.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use crate::device::Adapter;
use crate::error::{Result, error};

/// The reason that is shown for passing over such a GPU.
pub const KNOWN_TO_HANG: &str = "it hung before with this driver (Engine::forget_hangs clears that record)";

/// How long a call waits for another that is using the disk.
const DISK_TIMEOUT: Duration = Duration::from_secs(30);

pub struct HangCache {
    folder: Option<PathBuf>,
    /// The UUIDs of the adapters that have hung, so that a lookup touches no file.
    uuids: Mutex<Vec<String>>,
    /// Held while files are written or removed, so that a record that has been cleared is not written afterwards.
    files: Mutex<()>,
}

impl HangCache {
    pub fn new(cache_dir: Option<&Path>) -> Self {
        Self { folder: cache_dir.map(|folder| folder.join("hangs")), uuids: Mutex::default(), files: Mutex::default() }
    }

    /// Reads what earlier processes have recorded about `adapters`.
    pub fn load(&self, adapters: &[Adapter]) {
        let Some(folder) = &self.folder else { return };
        for adapter in adapters {
            let stored = std::fs::read(folder.join(&adapter.uuid));
            if stored.is_ok_and(|stored| stored == file_contents(adapter).as_bytes()) {
                self.remember(adapter);
            }
        }
    }

    pub fn contains(&self, adapter: &Adapter) -> bool {
        self.uuids.lock().contains(&adapter.uuid)
    }

    /// Writes the record of `adapter` for later processes, if it still holds.
    pub fn store(&self, adapter: &Adapter) -> Result<()> {
        let Some(folder) = &self.folder else { return Ok(()) };
        let _files = self.lock_files(folder)?;
        if !self.contains(adapter) {
            return Ok(());
        }
        write_record(folder, adapter).map_err(|cause| error!(Io, "cannot write to {}: {cause}", folder.display()))
    }

    pub fn clear(&self) -> Result<()> {
        self.uuids.lock().clear();
        let Some(folder) = &self.folder else { return Ok(()) };
        let _files = self.lock_files(folder)?;
        match std::fs::remove_dir_all(folder) {
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                Err(error!(Io, "cannot remove {}: {cause}", folder.display()))
            }
            _ => Ok(()),
        }
    }

    pub fn remember(&self, adapter: &Adapter) {
        let mut uuids = self.uuids.lock();
        if !uuids.contains(&adapter.uuid) {
            uuids.push(adapter.uuid.clone());
        }
    }

    fn lock_files(&self, folder: &Path) -> Result<MutexGuard<'_, ()>> {
        let is_stuck = || error!(Io, "a write to {} has not finished within {DISK_TIMEOUT:?}", folder.display());
        self.files.try_lock_for(DISK_TIMEOUT).ok_or_else(is_stuck)
    }
}

fn write_record(folder: &Path, adapter: &Adapter) -> io::Result<()> {
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(file_contents(adapter).as_bytes())?;
    file.persist(folder.join(&adapter.uuid))?;
    Ok(())
}

/// Version 1 of the stored format.
fn file_contents(Adapter { name, driver, api_version, .. }: &Adapter) -> String {
    format!("vkserve hang verdict 1\ndevice: {name}\ndriver: {driver}\nvulkan: {api_version}\n")
}
