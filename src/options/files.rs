//! Finds the files that belong to a model, and keeps them from leading outside the model's folder.

use std::path::{Path, PathBuf};

use crate::collections::CollectSmall;
use crate::error::{Result, ensure};
use crate::letter_case::CaseInsensitiveNames;

/// Marks the `blobs` folder that all repositories of a Hugging Face cache share.
const SHARED_BLOBS_MARKER: &str = ".huggingface-shared-blobs";

/// The file that differs from `path` by its `extension`, in any letter case. If there is none, this returns the
/// name in the given case.
pub fn sibling(path: &Path, extension: &str) -> PathBuf {
    let exact = path.with_extension(extension);
    let found = ignoring_case(&exact);
    // With both `Net.param` and `net.param`, `net.bin` belongs to the second alone.
    let owner = found.with_extension(path.extension().unwrap_or_default());
    if owner != path && owner.exists() { exact } else { found }
}

/// Returns `path` if it exists, and otherwise the only entry of its folder that has the same name in another letter case.
pub fn ignoring_case(path: &Path) -> PathBuf {
    let Some(name) = path.file_name().filter(|_| path.symlink_metadata().is_err()) else { return path.into() };
    match CaseInsensitiveNames::in_folder(folder_of(path)).matching(name) {
        [only] => path.with_file_name(only),
        _ => path.into(),
    }
}

/// The folder that holds `path`, which is `.` for a bare name.
pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| *folder != "").unwrap_or(Path::new("."))
}

/// Follows the links of `path`, a file of weights or labels, and refuses it if it then lies outside the model's `folder`.
///
/// Two other places count as inside. One is the folder of the `model`'s target, if the model is itself a link. The other is
/// a `blobs` folder of a Hugging Face cache, since every file in such a cache is a link into one.
pub fn resolve_inside(path: &Path, folder: &Path, model: &Path) -> Result<PathBuf> {
    // The caller reports a missing file when it opens the path.
    let Ok(resolved) = path.canonicalize() else { return Ok(path.into()) };
    let target_folder = model.canonicalize().map(|target| folder_of(&target).to_owned());
    let roots: Vec<_> = [folder.canonicalize(), target_folder].into_iter().flatten().collect_small();
    let is_hub_blob = |ancestor: &Path| {
        let blobs = ancestor.join("blobs");
        let is_repository = ancestor.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"models--"));
        resolved.starts_with(&blobs) && (is_repository || blobs.join(SHARED_BLOBS_MARKER).exists())
    };
    let is_inside = roots.iter().any(|root| resolved.starts_with(root) || root.ancestors().any(is_hub_blob));
    ensure!(
        is_inside,
        InvalidModel,
        "{} is a link that leads outside the model's folder; put the file itself there",
        path.display()
    );
    Ok(resolved)
}
