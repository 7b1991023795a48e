//! Warnings about the files and folders of a model that look as if they should have an effect, and have none.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::listing::{CandidateFile, FileRole, UNREADABLE_MODEL};
use super::model_files::{ModelFiles, VersionFolder, looks_like_version};
use super::version_policy::VersionPolicy;
use crate::collections::CollectSmall;

/// The most files that one error, or one list of warnings, will name.
pub const MAX_NAMED_FILES: usize = 16;

/// Warns of each file that is not `used` by the version that serves `model_file`. Other models get no warning if the
/// configuration `names_file`.
pub fn unused_files(
    files: &ModelFiles,
    version: &VersionFolder,
    model_file: &Path,
    used: &[PathBuf],
    names_file: bool,
) -> Vec<String> {
    let mut warnings = BTreeSet::new();
    let other_model = format!("{} serves; `file` can name another model", model_file.display());
    for CandidateFile { path, role } in version.candidates.iter().chain(&files.candidates) {
        if used.contains(path) || (names_file && *role == FileRole::Model) {
            continue;
        }
        let top_folder = path.strip_prefix(&files.folder).ok().and_then(|path| path.iter().next());
        let is_in_misnamed_version = top_folder.is_some_and(|folder| {
            files.folder.join(folder) != version.folder && looks_like_version(&folder.to_string_lossy())
        });
        let role = if is_in_misnamed_version && !files.is_loose { FileRole::Version } else { *role };
        let reason = match role {
            FileRole::Model => &other_model,
            FileRole::UnreadableModel => UNREADABLE_MODEL,
            FileRole::Options => "options go in config.toml or config.pbtxt, at the top of the model's folder",
            FileRole::Labels => "the options do not name it as `labels`, or name another file first",
            FileRole::Version => "a version is a folder with a model, named by a whole number without leading zeros",
        };
        warnings.insert(passed_over(path, reason));
    }
    shorten(files, &warnings)
}

/// Warns of each version that the `policy` would serve if it had a model. `available` lists those that have one, the
/// highest first.
pub fn versions_without_model(files: &ModelFiles, policy: &VersionPolicy, available: &[u64]) -> Vec<String> {
    let mut warnings = BTreeSet::new();
    let highest = policy.select(available).first().copied();
    for (&number, version) in &files.versions {
        if available.contains(&number) || !policy.selects(number, available) {
            continue;
        }
        let path = version.candidates.first().map_or(&version.folder, |candidate| &candidate.path);
        let instead = highest.filter(|&highest| highest < number).map(|lower| format!(", so version {lower} serves"));
        warnings
            .insert(passed_over(path, &format!("that version has no model to load{}", instead.unwrap_or_default())));
    }
    if let VersionPolicy::Specific(numbers) = policy {
        for number in numbers.iter().filter(|number| !files.versions.contains_key(number)) {
            warnings.insert(format!("`version_policy` names version {number}, which has no folder"));
        }
    }
    shorten(files, &warnings)
}

fn passed_over(path: &Path, reason: &str) -> String {
    format!("{} is passed over: {reason}", path.display())
}

fn shorten(files: &ModelFiles, warnings: &BTreeSet<String>) -> Vec<String> {
    let first = warnings.iter().take(MAX_NAMED_FILES);
    let mut shown: Vec<_> = first.map(|warning| files.hide_repository_path(warning.clone())).collect_small();
    if warnings.len() > MAX_NAMED_FILES {
        shown.push(format!("{} more files are passed over", warnings.len() - MAX_NAMED_FILES));
    }
    shown
}
