//! Case-insensitive lookup of file names, for models that come from Windows or macOS.
//!
//! The library and the command both compile this file, so it imports nothing from either.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::path::Path;

/// A set of file names, indexed by their lowercase forms.
#[derive(Default)]
pub struct CaseInsensitiveNames(HashMap<String, Vec<OsString>>);

impl CaseInsensitiveNames {
    /// The names in `folder`. A folder that cannot be read has none.
    pub fn in_folder(folder: &Path) -> Self {
        let mut names = Self::default();
        for entry in folder.read_dir().into_iter().flatten().flatten() {
            names.insert(entry.file_name());
        }
        names
    }

    pub fn insert(&mut self, name: OsString) {
        self.0.entry(lowercase(&name)).or_default().push(name);
    }

    /// The names that equal `name` in any letter case, in the order in which they were inserted.
    pub fn matching(&self, name: &OsStr) -> &[OsString] {
        self.0.get(&lowercase(name)).map_or(&[], Vec::as_slice)
    }
}

fn lowercase(name: &OsStr) -> String {
    name.to_string_lossy().to_lowercase()
}
