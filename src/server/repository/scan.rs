//! Scans the repository's folders for models, and for stray files that look as if they belong to a model.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use super::listing::{CandidateFile, FileRole, FolderListing, UNREADABLE_MODEL, io_error, stem};
use super::model_files::ModelFiles;
use super::options::ModelPath;
use crate::Result;
use crate::collections::SortedMap;
use crate::error::ensure;
use crate::options::files::folder_of;

const MISPLACED_OPTIONS: &str = "the options of a model's file NAME.onnx go in NAME.toml, and config.toml and \
                                 config.pbtxt are read only from a model's own folder";

#[derive(Default)]
pub struct ScanResult {
    pub models: Vec<ModelFiles>,
    /// One warning for each ignored file or folder. Files inside a model's folder are reported by its load instead.
    pub warnings: BTreeSet<String>,
}

/// The first scan. Unlike later ones, it fails if a named model's path is missing.
pub fn scan_at_start(paths: &[ModelPath]) -> Result<ScanResult> {
    let mut names = BTreeSet::new();
    for path in paths {
        if let ModelPath::Model { name, path } = path {
            ensure!(!name.is_empty(), InvalidInput, "a model's name must not be empty");
            ensure!(names.insert(name.clone()), InvalidInput, "two models have the name \"{name}\"");
            path.metadata().map_err(|error| io_error(path, &error))?;
        }
    }
    scan(paths, None)
}

/// Finds every model, or `only` the one of that name. Of two models with one name, the first is kept.
pub fn scan(paths: &[ModelPath], only: Option<&str>) -> Result<ScanResult> {
    let is_wanted = |name: &str| only.is_none_or(|only| only == name);
    let mut result = ScanResult::default();
    for path in paths {
        match path {
            ModelPath::Model { name, .. } if !is_wanted(name) => {}
            ModelPath::Model { name, path } if path.is_dir() => result.add_named_folder(name, path),
            ModelPath::Model { name, path } if path.exists() => result.add_named_file(name, path),
            ModelPath::Model { .. } => {}
            ModelPath::Repository(folder) => result.add_repository(&FolderListing::read(folder)?, &is_wanted),
        }
    }
    let mut names = BTreeSet::new();
    for model in std::mem::take(&mut result.models) {
        if names.insert(model.name.clone()) {
            result.models.push(model);
        } else {
            let file = model.versions.values().find_map(|version| version.models.first());
            result.warn(file.unwrap_or(&model.folder), &format!("an earlier model has the name {:?}", model.name));
        }
    }
    Ok(result)
}

impl ScanResult {
    fn add_named_folder(&mut self, name: &str, folder: &Path) {
        let mut model = ModelFiles::in_folder(name, &FolderListing::read_or_empty(folder));
        if !model.has_usual_layout() {
            // KServe passes a whole Triton repository under the name of the one model in it.
            let nested = ModelFiles::in_folder(name, &FolderListing::read_or_empty(&folder.join(name)));
            if nested.is_model() {
                model = nested;
            }
        }
        self.models.push(model);
    }

    fn add_named_file(&mut self, name: &str, path: &Path) {
        let listing = FolderListing::read_or_empty(folder_of(path));
        let model = ModelFiles::loose(name, &listing, vec![path.into()]);
        let prefix = path.file_stem().unwrap_or_default().to_string_lossy().to_lowercase() + ".";
        let used = used_option_files(&listing);
        for name in listing.names.iter().filter(|name| listing.role(name) == Some(FileRole::Options)) {
            let lowercase = name.to_lowercase();
            let is_meant_for_model =
                lowercase.starts_with(&prefix) || matches!(&*lowercase, "config.toml" | "config.pbtxt");
            let options = listing.folder.join(name);
            let is_used = used.contains(&options)
                || model.versions.get(&1).and_then(|version| version.toml.as_ref()) == Some(&options);
            if is_meant_for_model && !is_used {
                self.warn(&options, MISPLACED_OPTIONS);
            }
        }
        self.models.push(model);
    }

    fn add_repository(&mut self, listing: &FolderListing, is_wanted: &dyn Fn(&str) -> bool) {
        let mut loose_models = SortedMap::<_, Vec<_>>::new();
        for name in listing.names.iter().filter(|name| is_wanted(name) || is_wanted(stem(name))) {
            let path = listing.folder.join(name);
            if path.is_dir() {
                if is_wanted(name) {
                    self.add_model_folder(name, &path);
                }
            } else if listing.format_rank(name).is_some() {
                if is_wanted(stem(name)) {
                    loose_models.get_or_insert_with(stem(name), Vec::new).push(name);
                }
            } else if let Err(error) = path.metadata() {
                self.warn(&path, &error.to_string());
            }
        }
        for (model, names) in loose_models {
            self.models.push(ModelFiles::loose(model, listing, listing.in_order_of_preference(&names)));
        }

        let used = used_option_files(listing);
        for CandidateFile { path, role } in listing.candidates() {
            let reason = match role {
                FileRole::Options if !used.contains(&path) => MISPLACED_OPTIONS,
                FileRole::UnreadableModel => UNREADABLE_MODEL,
                _ => continue,
            };
            if !path.is_dir() {
                self.warn(&path, reason);
            }
        }
        for path in &listing.non_utf8_paths {
            self.warn(path, "its name is not UTF-8");
        }
    }

    fn add_model_folder(&mut self, name: &str, path: &Path) {
        let model = match FolderListing::read(path) {
            Ok(listing) => ModelFiles::in_folder(name, &listing),
            Err(error) => {
                self.warnings.insert(error.to_string());
                return;
            }
        };
        if model.is_model() {
            self.models.push(model);
            return;
        }
        for file in model.all_candidates() {
            if file.role == FileRole::Options {
                self.warn(&file.path, "its folder holds no model");
            }
        }
    }

    fn warn(&mut self, path: &Path, reason: &str) {
        self.warnings.insert(format!("{}: {reason}", path.display()));
    }
}

/// The TOML files that belong to the loose models of a folder.
fn used_option_files(listing: &FolderListing) -> HashSet<PathBuf> {
    let mut used = HashSet::new();
    for model in listing.models() {
        used.extend(listing.options_of(&model));
    }
    used
}
