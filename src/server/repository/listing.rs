//! The names in one folder, and what each file looks like by its name.

use std::collections::BTreeSet;
use std::ops::Bound;
use std::path::{Path, PathBuf};

use crate::letter_case::CaseInsensitiveNames;
use crate::{Error, ErrorKind, Result};

/// The extensions of the models that vkserve reads. Of several models in one place, the first of these is taken.
const READABLE: [&str; 5] = ["onnx", "param", "mnn", "pdmodel", "json"];
/// The extensions of other engines' models.
const FOREIGN: &str = "ckpt engine gguf graphdef h5 keras mlmodel mlpackage ort plan pt pt2 pte pth safetensors \
                       savedmodel tflite torchscript trt";
/// Other files have these extensions too, so they mark a model only if the stem ends in `model`.
const AMBIGUOUS: [&str; 6] = ["bin", "joblib", "pb", "pkl", "py", "xml"];
/// After a model's own extension, these mark its weights or a description of it.
const ACCESSORY: [&str; 6] = ["data", "json", "md5", "sha256", "weight", "weights"];

/// What a user may have meant a file or a folder to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A model in a format that vkserve reads.
    Model,
    /// Another engine's model, or a model with a further extension such as `.part`.
    UnreadableModel,
    Options,
    Labels,
    Version,
}

/// Hidden names are left out, because files are often written under one and then renamed.
#[derive(Default)]
pub struct Listing {
    pub folder: PathBuf,
    pub names: BTreeSet<String>,
    /// The entries whose names are not UTF-8.
    pub undecodable: Vec<PathBuf>,
    any_case: CaseInsensitiveNames,
}

impl Listing {
    pub fn read(folder: &Path) -> Result<Self> {
        let mut listing = Self { folder: folder.into(), ..Self::default() };
        for entry in folder.read_dir().map_err(|failure| unreadable(folder, &failure))? {
            match entry.map_err(|failure| unreadable(folder, &failure))?.file_name().into_string() {
                Ok(name) if name.starts_with('.') => {}
                Ok(name) => _ = listing.names.insert(name),
                Err(name) => listing.undecodable.push(folder.join(name)),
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

    /// The entry of this name, in another letter case if need be.
    pub fn find(&self, name: &str) -> Option<PathBuf> {
        let found = if self.names.contains(name) { name } else { self.spellings(name).next()? };
        Some(self.folder.join(found))
    }

    pub fn starting_with<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = &'a String> {
        let later = self.names.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
        later.take_while(move |name| name.starts_with(prefix))
    }

    /// The models that vkserve reads, the best first.
    pub fn models(&self) -> Vec<PathBuf> {
        let mut models: Vec<_> = self.names.iter().filter(|name| self.rank(name).is_some()).collect();
        models.sort_by_key(|name| (!stem(name).eq_ignore_ascii_case("model"), self.rank(name)));
        models.into_iter().map(|name| self.folder.join(name)).collect()
    }

    /// The position of a file's format in the order of preference, if it is a model that vkserve reads.
    pub fn rank(&self, name: &str) -> Option<usize> {
        let (stem, extension) = name.rsplit_once('.')?;
        if extension.eq_ignore_ascii_case("json") && self.spellings(&format!("{stem}.pdiparams")).next().is_none() {
            return None;
        }
        READABLE.iter().position(|known| extension.eq_ignore_ascii_case(known))
    }

    /// The TOML file that has the stem of `model`. With both `Net.onnx` and `net.onnx`, `net.toml` is the second's.
    pub fn options_of(&self, model: &Path) -> Option<PathBuf> {
        let own = model.file_stem()?.to_string_lossy();
        let exact = format!("{own}.toml");
        let is_free = |name: &&str| stem(name) == own || !self.has_model(stem(name));
        let best = self.spellings(&exact).filter(is_free).min_by_key(|name| (**name != exact, stem(name) != own));
        best.map(|name| self.folder.join(name))
    }

    /// What the entry of this name looks like, if it is something that a user would expect to have an effect.
    pub fn role(&self, name: &str) -> Option<Role> {
        let lowercase = name.to_lowercase();
        let mut parts = lowercase.split('.');
        let first = parts.next()?;
        let extensions: Vec<_> = parts.collect();
        let last = extensions.last().copied().unwrap_or_default();
        let has_any = |known: &[&str]| extensions.iter().any(|extension| known.contains(extension));
        let is_orphan = || !self.has_model(stem(name));

        if self.rank(name).is_some() {
            Some(Role::Model)
        } else if has_any(&["toml", "pbtxt"]) || (first == "config" && !["", "json", "py"].contains(&last)) {
            Some(Role::Options)
        } else if ["labels", "label", "classes"].contains(&first) && ["txt", "json", "csv"].contains(&last) {
            Some(Role::Labels)
        } else {
            let is_renamed = has_any(&READABLE[..4]) && !ACCESSORY.contains(&last);
            let is_foreign = FOREIGN.split(' ').any(|foreign| foreign == last);
            let may_be_weights = last == "pdiparams" || (AMBIGUOUS.contains(&last) && first.ends_with("model"));
            (is_renamed || is_foreign || (may_be_weights && is_orphan())).then_some(Role::UnreadableModel)
        }
    }

    /// Each entry that has a role.
    pub fn roles(&self) -> impl Iterator<Item = (PathBuf, Role)> {
        let decodable = self.names.iter().filter_map(|name| Some((self.folder.join(name), self.role(name)?)));
        let role_of = |path: &PathBuf| Some((path.clone(), self.role(&path.file_name()?.to_string_lossy())?));
        decodable.chain(self.undecodable.iter().filter_map(role_of))
    }

    fn has_model(&self, exact_stem: &str) -> bool {
        let mut names = READABLE.iter().flat_map(|extension| self.spellings(&format!("{exact_stem}.{extension}")));
        names.any(|name| stem(name) == exact_stem && self.rank(name).is_some())
    }

    fn spellings<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a str> + use<'a> {
        self.any_case.matching(name.as_ref()).iter().filter_map(|found| found.to_str())
    }
}

pub fn stem(name: &str) -> &str {
    name.rsplit_once('.').map_or(name, |(stem, _)| stem)
}

pub fn unreadable(path: &Path, failure: &std::io::Error) -> Error {
    let kind = if failure.kind() == std::io::ErrorKind::NotFound { ErrorKind::NotFound } else { ErrorKind::Io };
    Error::new(kind, format!("{}: {failure}", path.display()))
}
