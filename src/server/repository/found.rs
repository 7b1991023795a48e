//! One model's files, as a scan finds them. Only names, sizes and times are read here, and no file's contents.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use super::listing::{Listing, Role};
use crate::options::file_log::FileStamp;

/// Deep enough for `version/model.onnx/weights`.
const DEPTH: usize = 3;

/// A file or folder that a user would expect to have an effect. A load reports those that it does not use.
pub type Candidate = (PathBuf, Role);

#[derive(Clone)]
pub struct Found {
    pub name: String,
    /// Where the names in its configuration start.
    pub folder: PathBuf,
    /// Whether it shares its folder with other files, and so has no `config.toml` or `config.pbtxt`.
    pub is_loose: bool,
    /// `config.toml`, which holds the options of all versions.
    pub toml: Option<PathBuf>,
    pub pbtxt: Option<PathBuf>,
    /// A model without numbered folders has version 1.
    pub versions: BTreeMap<u64, Version>,
    /// Those outside its numbered folders.
    pub candidates: Vec<Candidate>,
    /// Changes when a file of its folder does, or for a loose model a file that shares its stem.
    pub stamp: u64,
}

#[derive(Clone)]
pub struct Version {
    pub folder: PathBuf,
    /// The best first.
    pub models: Vec<PathBuf>,
    /// The options beside its best model, which count if there is no `config.toml`.
    pub toml: Option<PathBuf>,
    pub candidates: Vec<Candidate>,
}

impl Found {
    /// A model among other files. `models` share a stem, and the best is first.
    pub fn loose(name: &str, listing: &Listing, models: Vec<PathBuf>) -> Self {
        // A model that was named by its path may be missing from the listing, as a hidden file is.
        let unlisted = || Some(models[0].with_extension("toml")).filter(|path| path.exists());
        let toml = listing.options_of(&models[0]).or_else(unlisted);

        let prefix = format!("{}.", models[0].file_stem().unwrap_or_default().to_string_lossy());
        let own = listing.starting_with(&prefix).map(|name| listing.folder.join(name));
        let mut stamp = DefaultHasher::new();
        own.chain([models[0].clone()]).chain(toml.clone()).for_each(|path| hash(&path, 0, &mut stamp));

        let candidates = models.iter().map(|path| (path.clone(), Role::Model)).collect();
        let version = Version { folder: listing.folder.clone(), models, toml, candidates };
        Self {
            name: name.into(),
            folder: listing.folder.clone(),
            is_loose: true,
            toml: None,
            pbtxt: None,
            versions: [(1, version)].into(),
            candidates: Vec::new(),
            stamp: stamp.finish(),
        }
    }

    /// A model that has the listed folder to itself.
    pub fn in_folder(name: &str, listing: &Listing) -> Self {
        let folder = &listing.folder;
        // Before the contents are looked at, so that a change in between shows in the next scan.
        let mut stamp = DefaultHasher::new();
        listing.names.iter().for_each(|name| hash(&folder.join(name), DEPTH - 1, &mut stamp));

        let mut versions = BTreeMap::new();
        let mut candidates: Vec<_> = listing.roles().collect();
        for name in listing.names.iter().filter(|name| listing.role(name).is_none()) {
            let path = folder.join(name);
            match name.parse::<u64>().ok().filter(|number| number.to_string() == *name) {
                Some(number) if path.is_dir() => _ = versions.insert(number, Version::numbered(&path)),
                _ if path.is_file() => {}
                _ => {
                    let mut nested = models_under(&path, DEPTH - 1);
                    if nested.is_empty() && looks_like_version(name) {
                        nested.push((path, Role::Version));
                    }
                    candidates.extend(nested);
                }
            }
        }

        if versions.values().all(|version| version.models.is_empty()) {
            let mut flat = Version::of(folder, listing);
            // A checkout of a hub repository keeps its exports in this folder.
            if let Some(exports) = listing.find("onnx").filter(|_| flat.models.is_empty()) {
                let exports = Listing::read_or_empty(&exports);
                candidates.extend(exports.roles().filter(|(_, role)| matches!(role, Role::Options | Role::Labels)));
                flat = Version::of(folder, &exports);
            }
            if versions.is_empty() || !flat.models.is_empty() {
                candidates.extend(versions.insert(1, flat).map(|replaced| (replaced.folder, Role::Version)));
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
            stamp: stamp.finish(),
        }
    }

    /// Whether it has a configuration, or a model in a place from which models are loaded.
    pub fn has_usual_layout(&self) -> bool {
        self.toml.is_some() || self.pbtxt.is_some() || self.versions.values().any(|version| !version.models.is_empty())
    }

    /// A folder counts even if its model cannot be loaded, so that the failure is reported.
    pub fn is_model(&self) -> bool {
        let is_model = |(_, role): &Candidate| matches!(role, Role::Model | Role::UnreadableModel);
        self.has_usual_layout() || self.all_candidates().any(is_model)
    }

    pub fn all_candidates(&self) -> impl Iterator<Item = &Candidate> {
        self.versions.values().rev().flat_map(|version| &version.candidates).chain(&self.candidates)
    }

    /// `message` for clients, who need not know where the repository is.
    pub fn shorten(&self, message: String) -> String {
        let above = self.folder.parent().filter(|above| above.is_absolute() && above.parent().is_some());
        above.into_iter().fold(message, |message, above| message.replace(&*above.join("").to_string_lossy(), ""))
    }
}

impl Version {
    fn of(folder: &Path, listing: &Listing) -> Self {
        let models = listing.models();
        let toml = models.first().and_then(|model| listing.options_of(model));
        Self { folder: folder.into(), models, toml, candidates: Vec::new() }
    }

    fn numbered(folder: &Path) -> Self {
        let listing = Listing::read_or_empty(folder);
        let candidates = listing.roles().chain(nested_models(&listing, 1)).collect();
        Self { candidates, ..Self::of(folder, &listing) }
    }
}

/// The models in `folder` and below it, down to `depth` levels of folders.
fn models_under(folder: &Path, depth: usize) -> Vec<Candidate> {
    if depth == 0 {
        return Vec::new();
    }
    let listing = Listing::read_or_empty(folder);
    let own = listing.roles().filter(|(_, role)| matches!(role, Role::Model | Role::UnreadableModel));
    own.chain(nested_models(&listing, depth - 1)).collect()
}

fn nested_models(listing: &Listing, depth: usize) -> impl Iterator<Item = Candidate> {
    let others = listing.names.iter().filter(|name| listing.role(name).is_none());
    others.flat_map(move |name| models_under(&listing.folder.join(name), depth))
}

/// Such as `002`, `2.1`, `v2` or `version_2`.
pub fn looks_like_version(name: &str) -> bool {
    let name = name.to_lowercase();
    let number = name.strip_prefix("version").or(name.strip_prefix('v')).unwrap_or(&name);
    number.trim_start_matches([' ', '_', '-', '+']).starts_with(|first: char| first.is_ascii_digit())
}

fn hash(path: &Path, depth: usize, stamp: &mut DefaultHasher) {
    if !path.is_dir() {
        (path, FileStamp::of(path)).hash(stamp);
    } else if depth > 0 {
        Listing::read_or_empty(path).names.iter().for_each(|name| hash(&path.join(name), depth - 1, stamp));
    }
}
