//! The names of the files that belong to a model.

use std::path::{Path, PathBuf};

/// The file that differs from `path` by its `extension`: in capitals if only that exists, and else as it is given.
pub fn sibling(path: &Path, extension: &str) -> PathBuf {
    let [lower, upper] = [extension, &extension.to_ascii_uppercase()].map(|extension| path.with_extension(extension));
    if !lower.exists() && upper.exists() { upper } else { lower }
}
