//! Finds the models of repositories, and what looks as if it should belong to one but does not.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::found::Found;
use super::listing::{Listing, Role, stem, unreadable};
use crate::Result;
use crate::error::ensure;
use crate::options::files::folder_of;

#[derive(Debug)]
pub enum Source {
    Repository(PathBuf),
    Model(String, PathBuf),
}

#[derive(Default)]
pub struct Scan {
    pub found: Vec<Found>,
    /// A sentence for each file or folder that is passed over. Those inside a model's folder are left to its load.
    pub passed_over: BTreeSet<String>,
}

/// The scan at the start, for which a path that is missing is an error.
pub fn first(sources: &[Source]) -> Result<Scan> {
    let mut names = BTreeSet::new();
    for source in sources {
        if let Source::Model(name, path) = source {
            ensure!(!name.is_empty(), InvalidInput, "a model's name must not be empty");
            ensure!(names.insert(name.clone()), InvalidInput, "two models have the name \"{name}\"");
            path.metadata().map_err(|failure| unreadable(path, &failure))?;
        }
    }
    scan(sources, None)
}

/// Every model, or `only` the one of that name.
pub fn scan(sources: &[Source], only: Option<&str>) -> Result<Scan> {
    let is_wanted = |name: &str| only.is_none_or(|only| only == name);
    let mut scan = Scan::default();
    for source in sources {
        match source {
            Source::Model(name, _) if !is_wanted(name) => {}
            Source::Model(name, path) if path.is_dir() => scan.named_folder(name, path),
            Source::Model(name, path) if path.exists() => scan.named_file(name, path),
            Source::Model(..) => {}
            Source::Repository(folder) => scan.repository(&Listing::read(folder)?, is_wanted),
        }
    }
    let mut names = BTreeSet::new();
    let hidden: Vec<_> = scan.found.extract_if(.., |found| !names.insert(found.name.clone())).collect();
    for found in hidden {
        let file = found.versions.values().find_map(|version| version.models.first());
        let reason = format!("an earlier model has the name {:?}", found.name);
        scan.pass_over(file.unwrap_or(&found.folder), &reason);
    }
    Ok(scan)
}

impl Scan {
    fn named_folder(&mut self, name: &str, folder: &Path) {
        let own = Found::in_folder(name, &Listing::read_or_empty(folder));
        // KServe hands over a whole Triton repository under the name of its one model.
        let inner =
            || Some(Found::in_folder(name, &Listing::read_or_empty(&folder.join(name)))).filter(Found::is_model);
        self.found.push(if own.has_usual_layout() { own } else { inner().unwrap_or(own) });
    }

    fn named_file(&mut self, name: &str, path: &Path) {
        let listing = Listing::read_or_empty(folder_of(path));
        let found = Found::loose(name, &listing, vec![path.into()]);
        let own = path.file_stem().unwrap_or_default().to_string_lossy().to_lowercase() + ".";
        let used = used_options(&listing);
        for name in listing.names.iter().filter(|name| listing.role(name) == Some(Role::Options)) {
            let lowercase = name.to_lowercase();
            let is_meant = lowercase.starts_with(&own) || ["config.toml", "config.pbtxt"].contains(&lowercase.as_str());
            let options = listing.folder.join(name);
            if is_meant && !used.contains(&options) && found.versions[&1].toml.as_ref() != Some(&options) {
                self.pass_over(&options, LOOSE_OPTIONS);
            }
        }
        self.found.push(found);
    }

    fn repository(&mut self, listing: &Listing, is_wanted: impl Fn(&str) -> bool) {
        let mut loose = BTreeMap::<_, Vec<_>>::new();
        for name in listing.names.iter().filter(|name| is_wanted(name) || is_wanted(stem(name))) {
            let path = listing.folder.join(name);
            if path.is_dir() {
                if is_wanted(name) {
                    self.folder(name, &path);
                }
            } else if listing.rank(name).is_some() {
                if is_wanted(stem(name)) {
                    loose.entry(stem(name)).or_default().push(name);
                }
            } else if let Err(failure) = path.metadata() {
                self.pass_over(&path, &failure.to_string());
            }
        }
        for (model, mut names) in loose {
            names.sort_by_key(|name| listing.rank(name));
            let models = names.into_iter().map(|name| listing.folder.join(name)).collect();
            self.found.push(Found::loose(model, listing, models));
        }

        let used = used_options(listing);
        for (path, role) in listing.roles() {
            let reason = match role {
                Role::Options if !used.contains(&path) => LOOSE_OPTIONS,
                Role::UnreadableModel => UNREADABLE_MODEL,
                _ => continue,
            };
            if !path.is_dir() {
                self.pass_over(&path, reason);
            }
        }
        listing.undecodable.iter().for_each(|path| self.pass_over(path, "its name is not UTF-8"));
    }

    fn folder(&mut self, name: &str, path: &Path) {
        let found = match Listing::read(path) {
            Ok(listing) => Found::in_folder(name, &listing),
            Err(error) => {
                self.passed_over.insert(error.to_string());
                return;
            }
        };
        if found.is_model() {
            return self.found.push(found);
        }
        for (path, _) in found.all_candidates().filter(|(_, role)| *role == Role::Options) {
            self.pass_over(path, "its folder holds no model");
        }
    }

    fn pass_over(&mut self, path: &Path, reason: &str) {
        self.passed_over.insert(format!("{}: {reason}", path.display()));
    }
}

const LOOSE_OPTIONS: &str = "the options of a model's file NAME.onnx go in NAME.toml, and config.toml and \
                             config.pbtxt are read only from a model's own folder";
pub const UNREADABLE_MODEL: &str = "vkserve reads models that end in .onnx, .param, .mnn, .pdmodel or Paddle's .json";

/// The TOML files that belong to the loose models of a folder.
fn used_options(listing: &Listing) -> BTreeSet<PathBuf> {
    listing.models().iter().filter_map(|model| listing.options_of(model)).collect()
}
