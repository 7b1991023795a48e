//! Finds models on disk. It reads folders and the sizes and times of files, and no file's contents.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Bound;
use std::path::{Path, PathBuf};

use tracing::warn;

use crate::error::ensure;
use crate::options::sibling;
use crate::{Error, ErrorKind, Result};

/// Of several models in one place, the first of these is taken.
const EXTENSIONS: [&str; 5] = ["onnx", "param", "mnn", "pdmodel", "json"];
/// Deep enough for `version/model.onnx/weights`.
const DEPTH: usize = 3;

#[derive(Debug)]
pub enum Source {
    Repository(PathBuf),
    Model(String, PathBuf),
}

#[derive(Clone)]
pub struct Found {
    pub name: String,
    /// Where the names in its configuration start.
    pub folder: PathBuf,
    /// It need not exist.
    pub toml: PathBuf,
    /// Where it would be. A loose model has no place for one.
    pub pbtxt: Option<PathBuf>,
    /// A model without numbered folders has version 1.
    pub versions: BTreeMap<u64, Version>,
    /// It changes when any of its files does.
    pub stamp: u64,
}

#[derive(Clone)]
pub struct Version {
    pub folder: PathBuf,
    /// The best first.
    pub models: Vec<PathBuf>,
}

/// The scan at the start, for which a path that is missing is an error.
pub fn first(sources: &[Source]) -> Result<Vec<Found>> {
    let mut names = BTreeSet::new();
    for source in sources {
        if let Source::Model(name, path) = source {
            ensure!(!name.is_empty(), InvalidInput, "a model's name must not be empty");
            ensure!(names.insert(name.clone()), InvalidInput, "two models have the name \"{name}\"");
            path.metadata().map_err(|failure| unreadable(path, &failure))?;
        }
    }
    let (found, hidden) = scan_all(sources, None)?;
    hidden.iter().for_each(|it| warn!(model = it.name, folder = ?it.folder, "an earlier model has this name"));
    Ok(found)
}

/// Every model, or `only` the one of that name.
pub fn scan(sources: &[Source], only: Option<&str>) -> Result<Vec<Found>> {
    Ok(scan_all(sources, only)?.0)
}

/// The first model of each name, and the others.
fn scan_all(sources: &[Source], only: Option<&str>) -> Result<(Vec<Found>, Vec<Found>)> {
    let (mut found, is_wanted) = (Vec::new(), |name: &str| only.is_none_or(|only| only == name));
    for source in sources {
        match source {
            Source::Model(name, _) if !is_wanted(name) => {}
            Source::Model(name, path) if path.is_dir() => {
                // KServe hands over a whole Triton repository under the name of its one model.
                let inner = || Some(in_folder(name, &path.join(name))).filter(Found::is_model);
                let own = in_folder(name, path);
                found.push(if own.is_model() { own } else { inner().unwrap_or(own) });
            }
            Source::Model(name, path) => {
                let folder = path.parent().filter(|it| *it != "").unwrap_or(Path::new("."));
                let names = list(folder).unwrap_or_default();
                found.extend(path.exists().then(|| loose(name, folder, vec![path.clone()], &names)));
            }
            Source::Repository(folder) => {
                let (names, mut files) = (list(folder)?, BTreeMap::<_, Vec<_>>::new());
                for name in names.iter().filter(|name| is_wanted(name) || is_wanted(stem(name))) {
                    let path = folder.join(name);
                    if path.is_dir() {
                        found.extend(is_wanted(name).then(|| in_folder(name, &path)).filter(Found::is_model));
                    } else if rank(&path).is_some() && is_wanted(stem(name)) {
                        files.entry(stem(name)).or_default().push(path);
                    }
                }
                found.extend(files.into_iter().map(|(name, models)| loose(name, folder, models, &names)));
            }
        }
    }
    let mut names = BTreeSet::new();
    Ok(found.into_iter().partition(|found| names.insert(found.name.clone())))
}

impl Found {
    /// `message` for clients, who need not know where the repository is.
    pub fn shorten(&self, message: String) -> String {
        let above = self.folder.parent().filter(|above| above.is_absolute() && above.parent().is_some());
        above.into_iter().fold(message, |message, above| message.replace(&*above.join("").to_string_lossy(), ""))
    }

    /// A folder with a configuration counts even if it holds nothing that can be loaded, so that this is reported.
    fn is_model(&self) -> bool {
        self.versions.values().any(|it| !it.models.is_empty())
            || self.pbtxt.iter().chain([&self.toml]).any(|it| it.exists())
    }
}

/// A file among others. Those that begin as it does belong to it, such as `a.bin` and `a.toml` to `a.param`.
fn loose(name: &str, folder: &Path, mut models: Vec<PathBuf>, names: &BTreeSet<String>) -> Found {
    models.sort_by_key(|path| rank(path));
    let prefix = format!("{}.", models[0].file_stem().unwrap_or_default().to_string_lossy());
    let mut stamp = DefaultHasher::new();
    let later = names.range::<str, _>((Bound::Included(prefix.as_str()), Bound::Unbounded));
    let own = later.take_while(|name| name.starts_with(&prefix)).map(|name| folder.join(name));
    own.chain([models[0].clone()]).for_each(|path| hash(&path, 0, &mut stamp));
    let toml = sibling(&folder.join(prefix + "toml"), "toml");
    let versions = [(1, Version { folder: folder.into(), models })].into();
    Found { name: name.into(), folder: folder.into(), toml, pbtxt: None, versions, stamp: stamp.finish() }
}

fn in_folder(name: &str, folder: &Path) -> Found {
    let version = |folder: PathBuf| {
        let paths = list(&folder).unwrap_or_default().into_iter().map(|name| folder.join(name));
        let mut models: Vec<_> = paths.filter(|path| rank(path).is_some()).collect();
        models.sort_by_key(|path| (path.file_stem().is_none_or(|stem| stem != "model"), rank(path)));
        Version { folder, models }
    };
    let numbered = |name: String| {
        let number = name.parse::<u64>().ok().filter(|number| number.to_string() == name)?;
        Some(folder.join(name)).filter(|path| path.is_dir()).map(|path| (number, version(path)))
    };
    let mut versions: BTreeMap<_, _> = list(folder).unwrap_or_default().into_iter().filter_map(numbered).collect();
    if versions.values().all(|version| version.models.is_empty()) {
        let flat = Some(version(folder.into())).filter(|flat| versions.is_empty() || !flat.models.is_empty());
        versions.extend(flat.map(|flat| (1, flat)));
    }
    let mut stamp = DefaultHasher::new();
    hash(folder, DEPTH, &mut stamp);
    // Failing `config.toml`, the options lie beside the model's file as they do for a loose one.
    let [usual, pbtxt] = ["toml", "pbtxt"].map(|extension| sibling(&folder.join("config"), extension));
    let beside = versions.values().rev().find_map(|version| version.models.first()).filter(|_| !usual.exists());
    let toml = beside.map_or(usual, |model| sibling(model, "toml"));
    Found { name: name.into(), folder: folder.into(), toml, pbtxt: Some(pbtxt), versions, stamp: stamp.finish() }
}

/// Its place among the `EXTENSIONS`, if it is a model's file.
fn rank(path: &Path) -> Option<usize> {
    let extension = path.extension()?;
    let is_other_json = extension.eq_ignore_ascii_case("json") && !sibling(path, "pdiparams").exists();
    EXTENSIONS.iter().position(|known| extension.eq_ignore_ascii_case(known)).filter(|_| !is_other_json)
}

fn stem(name: &str) -> &str {
    name.rsplit_once('.').map_or(name, |(stem, _)| stem)
}

/// Without hidden names, under which files are often written before they are renamed.
fn list(folder: &Path) -> Result<BTreeSet<String>> {
    let entries = folder.read_dir().and_then(Iterator::collect::<std::io::Result<Vec<_>>>);
    let entries = entries.map_err(|failure| unreadable(folder, &failure))?.into_iter();
    Ok(entries.filter_map(|entry| entry.file_name().into_string().ok()).filter(|it| !it.starts_with('.')).collect())
}

fn hash(path: &Path, depth: usize, stamp: &mut DefaultHasher) {
    let Ok(metadata) = path.metadata() else { return };
    if !metadata.is_dir() {
        (path, metadata.len(), metadata.modified().ok()).hash(stamp);
        // A copy may keep the size and the time of the file that it replaces.
        #[cfg(unix)]
        {
            use std::os::unix::fs::MetadataExt;
            (metadata.ctime(), metadata.ctime_nsec()).hash(stamp);
        }
    } else if depth > 0 {
        list(path).unwrap_or_default().iter().for_each(|name| hash(&path.join(name), depth - 1, stamp));
    }
}

pub fn unreadable(path: &Path, failure: &std::io::Error) -> Error {
    let kind = if failure.kind() == std::io::ErrorKind::NotFound { ErrorKind::NotFound } else { ErrorKind::Io };
    Error::new(kind, format!("{}: {failure}", path.display()))
}
