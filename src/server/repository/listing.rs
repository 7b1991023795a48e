//! Lists one folder, and classifies each entry by its name: a model, options, labels, or another engine's model.

use std::collections::BTreeSet;
use std::ops::Bound;
use std::path::{Path, PathBuf};

use crate::collections::CollectSmall;
use crate::letter_case::CaseInsensitiveNames;
use crate::{Error, ErrorKind, Result};

/// The extensions of the models that vkserve reads. If a folder has several models, the earlier extension wins.
const MODEL_EXTENSIONS: [&str; 5] = ["onnx", "param", "mnn", "pdmodel", "json"];
/// The extensions of other engines' models.
const FOREIGN_EXTENSIONS: &str = "ckpt engine gguf graphdef h5 keras mlmodel mlpackage ort plan pt pt2 pte pth safetensors \
                       savedmodel tflite torchscript trt";
/// Other files have these extensions too, so they mark a model only if the stem ends in `model`.
const AMBIGUOUS_EXTENSIONS: [&str; 6] = ["bin", "joblib", "pb", "pkl", "py", "xml"];
/// After a model's own extension, as in `net.onnx.data`, these mark its weights or its metadata.
const SIDECAR_EXTENSIONS: [&str; 6] = ["data", "json", "md5", "sha256", "weight", "weights"];

pub const UNREADABLE_MODEL: &str = "vkserve reads models that end in .onnx, .param, .mnn, .pdmodel or Paddle's .json, and checkpoints in folders of their own";

/// The purpose that a file or a folder appears to have, judged by its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileRole {
    /// A model in a format that vkserve reads.
    Model,
    /// Another engine's model, or a model with a further extension such as `.part`.
    UnreadableModel,
    Options,
    Labels,
    Version,
}

impl FileRole {
    pub fn is_model(self) -> bool {
        matches!(self, Self::Model | Self::UnreadableModel)
    }
}

/// A file or a folder that a user would expect to have an effect. A load warns about the candidates that it ignores.
#[derive(Clone)]
pub struct CandidateFile {
    pub path: PathBuf,
    pub role: FileRole,
}

/// The entries of one folder. Hidden names are left out, because a file is often written under a hidden name and
/// then renamed.
#[derive(Default)]
pub struct FolderListing {
    pub folder: PathBuf,
    pub names: BTreeSet<String>,
    /// The entries whose names are not UTF-8.
    pub non_utf8_paths: Vec<PathBuf>,
    any_case: CaseInsensitiveNames,
}

impl FolderListing {
    pub fn read(folder: &Path) -> Result<Self> {
        let mut listing = Self { folder: folder.into(), ..Self::default() };
        for entry in folder.read_dir().map_err(|error| io_error(folder, &error))? {
            match entry.map_err(|error| io_error(folder, &error))?.file_name().into_string() {
                Ok(name) if name.starts_with('.') => {}
                Ok(name) => {
                    listing.names.insert(name);
                }
                Err(name) => listing.non_utf8_paths.push(folder.join(name)),
            }
        }
        for name in &listing.names {
            listing.any_case.insert(name.into());
        }
        Ok(listing)
    }

    pub fn read_or_empty(folder: &Path) -> Self {
        Self::read(folder).unwrap_or_else(|_| Self { folder: folder.into(), ..Self::default() })
    }

    /// Finds the entry of this name, or else one that differs only in letter case.
    pub fn find(&self, name: &str) -> Option<PathBuf> {
        let found = if self.names.contains(name) { name } else { self.spellings(name).next()? };
        Some(self.folder.join(found))
    }

    pub fn starting_with<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = &'a String> {
        let later = self.names.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
        later.take_while(move |name| name.starts_with(prefix))
    }

    /// The model files that vkserve reads, with the preferred one first.
    pub fn models(&self) -> Vec<PathBuf> {
        let names: Vec<_> = self.names.iter().filter(|name| self.format_rank(name).is_some()).collect_small();
        self.in_order_of_preference(&names)
    }

    /// The file that stands for the transformers checkpoint in this folder.
    pub fn checkpoint(&self) -> Option<PathBuf> {
        let name = ["model.safetensors", "model.safetensors.index.json"]
            .into_iter()
            .find(|&name| self.names.contains(name))?;
        self.names.contains("config.json").then(|| self.folder.join(name))
    }

    /// Orders model files: those called `model` come first, and within each group the preferred format does.
    pub fn in_order_of_preference(&self, names: &[&String]) -> Vec<PathBuf> {
        let mut groups = vec![Vec::new(); 2 * MODEL_EXTENSIONS.len()];
        for name in names {
            let offset = if stem(name).eq_ignore_ascii_case("model") { 0 } else { MODEL_EXTENSIONS.len() };
            groups[offset + self.format_rank(name).unwrap_or_default()].push(self.folder.join(name));
        }
        groups.concat()
    }

    /// The position of a file's format in the order of preference, or `None` if vkserve does not read the file as a model.
    pub fn format_rank(&self, name: &str) -> Option<usize> {
        let (stem, extension) = name.rsplit_once('.')?;
        if extension.eq_ignore_ascii_case("json") && self.spellings(&format!("{stem}.pdiparams")).next().is_none() {
            return None;
        }
        MODEL_EXTENSIONS.iter().position(|known| extension.eq_ignore_ascii_case(known))
    }

    /// The TOML file that has the stem of `model`. With both `Net.onnx` and `net.onnx`, `net.toml` is the second's.
    pub fn options_of(&self, model: &Path) -> Option<PathBuf> {
        let own = model.file_stem()?.to_string_lossy();
        let exact = format!("{own}.toml");
        let is_unclaimed = |name: &&str| stem(name) == own || !self.has_model(stem(name));
        let best = self.spellings(&exact).filter(is_unclaimed).min_by_key(|name| (**name != exact, stem(name) != own));
        best.map(|name| self.folder.join(name))
    }

    /// Returns `None` for an entry that no user would expect to have an effect.
    pub fn role(&self, name: &str) -> Option<FileRole> {
        let lowercase = name.to_lowercase();
        let mut parts = lowercase.split('.');
        let first = parts.next()?;
        let extensions: Vec<_> = parts.collect_small();
        let last = extensions.last().copied().unwrap_or_default();
        let has_any = |known: &[&str]| extensions.iter().any(|extension| known.contains(extension));
        let is_orphan = || !self.has_model(stem(name));

        if self.format_rank(name).is_some() {
            Some(FileRole::Model)
        } else if last == "safetensors" && self.names.contains("config.json") {
            None
        } else if has_any(&["toml", "pbtxt"]) || (first == "config" && !["", "json", "py"].contains(&last)) {
            Some(FileRole::Options)
        } else if ["labels", "label", "classes"].contains(&first) && ["txt", "json", "csv"].contains(&last) {
            Some(FileRole::Labels)
        } else {
            let is_renamed = has_any(&MODEL_EXTENSIONS[..4]) && !SIDECAR_EXTENSIONS.contains(&last);
            let is_foreign = FOREIGN_EXTENSIONS.split(' ').any(|foreign| foreign == last);
            let may_be_weights =
                last == "pdiparams" || (AMBIGUOUS_EXTENSIONS.contains(&last) && first.ends_with("model"));
            (is_renamed || is_foreign || (may_be_weights && is_orphan())).then_some(FileRole::UnreadableModel)
        }
    }

    /// Every entry that has a role.
    pub fn candidates(&self) -> Vec<CandidateFile> {
        let mut candidates = Vec::new();
        for name in &self.names {
            if let Some(role) = self.role(name) {
                candidates.push(CandidateFile { path: self.folder.join(name), role });
            }
        }
        for path in &self.non_utf8_paths {
            if let Some(role) = self.role(&path.file_name().unwrap_or_default().to_string_lossy()) {
                candidates.push(CandidateFile { path: path.clone(), role });
            }
        }
        candidates
    }

    fn has_model(&self, exact_stem: &str) -> bool {
        MODEL_EXTENSIONS.iter().any(|extension| {
            let mut names = self.spellings(&format!("{exact_stem}.{extension}"));
            names.any(|name| stem(name) == exact_stem && self.format_rank(name).is_some())
        })
    }

    fn spellings<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a str> + use<'a> {
        self.any_case.matching(name.as_ref()).iter().filter_map(|found| found.to_str())
    }
}

pub fn stem(name: &str) -> &str {
    name.rsplit_once('.').map_or(name, |(stem, _)| stem)
}

pub fn io_error(path: &Path, error: &std::io::Error) -> Error {
    let kind = if error.kind() == std::io::ErrorKind::NotFound { ErrorKind::NotFound } else { ErrorKind::Io };
    Error::new(kind, format!("{}: {error}", path.display()))
}
