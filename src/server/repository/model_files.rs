//! The files of one model, as a scan finds them. Only names, sizes and times are read here, never a file's contents.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use super::listing::{CandidateFile, FileRole, FolderListing};
use crate::collections::CollectSmall;
use crate::collections::SortedMap;
use crate::options::file_log::FileStamp;

/// How many levels of folders below a model's own are searched. This is enough for `version/model.onnx/weights`.
const MAX_DEPTH: usize = 2;

#[derive(Clone)]
pub struct ModelFiles {
    pub name: String,
    /// The folder that the file names in the model's configuration are relative to.
    pub folder: PathBuf,
    /// A loose model shares its folder with other files, and so has no `config.toml` or `config.pbtxt`.
    pub is_loose: bool,
    /// `config.toml`, which holds the options of all versions.
    pub toml: Option<PathBuf>,
    pub pbtxt: Option<PathBuf>,
    /// A model without numbered folders has only version 1.
    pub versions: SortedMap<u64, VersionFolder>,
    /// The candidates that are outside the numbered folders.
    pub candidates: Vec<CandidateFile>,
    /// A hash that changes when any file in the folder does. For a loose model, only files with its stem count.
    pub fingerprint: u64,
}

#[derive(Clone)]
pub struct VersionFolder {
    pub folder: PathBuf,
    /// The model files, with the preferred one first.
    pub models: Vec<PathBuf>,
    /// The options beside the preferred model.
    pub toml: Option<PathBuf>,
    pub candidates: Vec<CandidateFile>,
    /// A hash that changes when any file in the version's numbered folder does. `None` if it has no such folder.
    pub fingerprint: Option<u64>,
}

impl ModelFiles {
    /// A model among other files. `models` share a stem, and the preferred one is first.
    pub fn loose(name: &str, listing: &FolderListing, models: Vec<PathBuf>) -> Self {
        let preferred = &models[0];
        // A model that was named by its path may be a hidden file, which a listing leaves out.
        let unlisted_toml = || Some(preferred.with_extension("toml")).filter(|path| path.exists());
        let toml = listing.options_of(preferred).or_else(unlisted_toml);

        let mut hasher = DefaultHasher::new();
        let prefix = format!("{}.", preferred.file_stem().unwrap_or_default().to_string_lossy());
        for name in listing.starting_with(&prefix) {
            hash_metadata(&listing.folder.join(name), 0, &mut hasher);
        }
        hash_metadata(preferred, 0, &mut hasher);
        if let Some(toml) = &toml {
            hash_metadata(toml, 0, &mut hasher);
        }

        let candidates =
            models.iter().map(|path| CandidateFile { path: path.clone(), role: FileRole::Model }).collect_small();
        let mut versions = SortedMap::new();
        versions
            .insert(1, VersionFolder { folder: listing.folder.clone(), models, toml, candidates, fingerprint: None });
        Self {
            name: name.into(),
            folder: listing.folder.clone(),
            is_loose: true,
            toml: None,
            pbtxt: None,
            versions,
            candidates: Vec::new(),
            fingerprint: hasher.finish(),
        }
    }

    /// A model that has the listed folder to itself.
    pub fn in_folder(name: &str, listing: &FolderListing) -> Self {
        let folder = &listing.folder;
        // The fingerprint is taken before the subfolders are listed, so that a change in between shows in the next scan.
        let mut hasher = DefaultHasher::new();
        let mut fingerprints = SortedMap::new();
        for name in &listing.names {
            let mut own_hasher = DefaultHasher::new();
            hash_metadata(&folder.join(name), MAX_DEPTH, &mut own_hasher);
            (name, own_hasher.finish()).hash(&mut hasher);
            fingerprints.insert(name, own_hasher.finish());
        }

        let mut versions = SortedMap::new();
        let mut candidates = listing.candidates();
        for name in listing.names.iter().filter(|name| listing.role(name).is_none()) {
            let path = folder.join(name);
            let number = name.parse::<u64>().ok().filter(|number| number.to_string() == *name);
            if let Some(number) = number.filter(|_| path.is_dir()) {
                let fingerprint = fingerprints.get(&name).copied();
                versions.insert(number, VersionFolder { fingerprint, ..VersionFolder::numbered(&path) });
            } else if !path.is_file() && !is_module(listing, name) {
                let count_before = candidates.len();
                find_models(&path, MAX_DEPTH, &mut candidates);
                if candidates.len() == count_before && looks_like_version(name) {
                    candidates.push(CandidateFile { path, role: FileRole::Version });
                }
            }
        }

        if versions.values().all(|version| version.models.is_empty()) {
            let mut unnumbered = VersionFolder::new(folder, listing);
            // A checkout of a hub repository keeps its exports in the folder `onnx`.
            let exports = listing.find("onnx").filter(|_| listing.models().is_empty());
            let exports = exports.map(|exports| FolderListing::read_or_empty(&exports));
            if let Some(exports) =
                exports.filter(|exports| unnumbered.models.is_empty() || !exports.models().is_empty())
            {
                let mut beside_exports = exports.candidates();
                beside_exports.retain(|file| matches!(file.role, FileRole::Options | FileRole::Labels));
                candidates.append(&mut beside_exports);
                unnumbered = VersionFolder::new(folder, &exports);
            }
            if (versions.is_empty() || !unnumbered.models.is_empty())
                && let Some(replaced) = versions.insert(1, unnumbered)
            {
                candidates.push(CandidateFile { path: replaced.folder, role: FileRole::Version });
            }
        }
        Self {
            name: name.into(),
            folder: folder.clone(),
            is_loose: false,
            toml: listing.find("config.toml"),
            pbtxt: listing.find("config.pbtxt"),
            versions,
            candidates,
            fingerprint: hasher.finish(),
        }
    }

    /// True if there is a configuration, or a model file in a place that models are loaded from.
    pub fn has_usual_layout(&self) -> bool {
        self.toml.is_some() || self.pbtxt.is_some() || self.versions.values().any(|version| !version.models.is_empty())
    }

    /// A folder counts as a model even if its file cannot be loaded, so that the failure is reported.
    pub fn is_model(&self) -> bool {
        self.has_usual_layout() || self.all_candidates().iter().any(|file| file.role.is_model())
    }

    /// The candidates of each version, the newest first, and then those outside the numbered folders.
    pub fn all_candidates(&self) -> Vec<&CandidateFile> {
        let mut all = Vec::new();
        for version in self.versions.values().rev() {
            all.extend(&version.candidates);
        }
        all.extend(&self.candidates);
        all
    }

    /// Shortens the paths in a `message` for clients, who need not know where the repository is.
    pub fn hide_repository_path(&self, message: String) -> String {
        match self.folder.parent().filter(|parent| parent.is_absolute() && parent.parent().is_some()) {
            Some(parent) => message.replace(&*parent.join("").to_string_lossy(), ""),
            None => message,
        }
    }
}

impl VersionFolder {
    fn new(folder: &Path, listing: &FolderListing) -> Self {
        let mut models = listing.models();
        if models.is_empty() {
            models.extend(listing.checkpoint());
        }
        let toml = models.first().and_then(|model| listing.options_of(model));
        Self { folder: folder.into(), models, toml, candidates: Vec::new(), fingerprint: None }
    }

    fn numbered(folder: &Path) -> Self {
        let listing = FolderListing::read_or_empty(folder);
        let mut candidates = listing.candidates();
        find_models_in_subfolders(&listing, 1, &mut candidates);
        Self { candidates, ..Self::new(folder, &listing) }
    }
}

/// Appends the model files in `folder` and below it, reading at most `depth` levels of folders.
fn find_models(folder: &Path, depth: usize, found: &mut Vec<CandidateFile>) {
    if depth > 0 {
        let listing = FolderListing::read_or_empty(folder);
        let mut models = listing.candidates();
        models.retain(|file| file.role.is_model());
        found.append(&mut models);
        find_models_in_subfolders(&listing, depth - 1, found);
    }
}

fn find_models_in_subfolders(listing: &FolderListing, depth: usize, found: &mut Vec<CandidateFile>) {
    for name in listing.names.iter().filter(|name| listing.role(name).is_none()) {
        find_models(&listing.folder.join(name), depth, found);
    }
}

/// sentence-transformers keeps its modules in folders such as `1_Pooling`, which are no versions.
fn is_module(listing: &FolderListing, name: &str) -> bool {
    listing.names.contains("modules.json")
        && name.split_once('_').is_some_and(|(number, _)| number.parse::<u8>().is_ok())
}

/// True for names such as `002`, `2.1`, `v2` and `version_2`.
pub fn looks_like_version(name: &str) -> bool {
    let name = name.to_lowercase();
    let number = name.strip_prefix("version").or(name.strip_prefix('v')).unwrap_or(&name);
    number.trim_start_matches([' ', '_', '-', '+']).starts_with(|first: char| first.is_ascii_digit())
}

/// Hashes the path, the size and the times of a file, or those of a folder's files down to `depth` levels.
fn hash_metadata(path: &Path, depth: usize, hasher: &mut DefaultHasher) {
    if !path.is_dir() {
        (path, FileStamp::of(path)).hash(hasher);
    } else if depth > 0 {
        for name in &FolderListing::read_or_empty(path).names {
            hash_metadata(&path.join(name), depth - 1, hasher);
        }
    }
}
