//! From a model's files to what the engine loads, and to what the server keeps beside it.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use super::config::{Config, Labels};
use super::faces::Faces;
use super::pbtxt::Message;
use super::scan::{Found, unreadable};
use super::triton;
use crate::error::{bail, ensure, error};
use crate::{ErrorKind, ModelSpec, Result};

/// For a configuration, and for labels.
const LONGEST_TEXT: u64 = 16 << 20;

pub struct Recipe {
    pub spec: ModelSpec,
    pub notes: Notes,
}

pub struct Notes {
    /// The one that they describe.
    pub version: u64,
    /// For requests that have none.
    pub timeout: Option<Duration>,
    /// The level that counts as normal.
    pub default_priority: u64,
    /// What a `config.pbtxt` has promised to clients.
    pub max_batch_size: Option<usize>,
    pub batch_delay: Duration,
    pub faces: Faces,
    /// The settings that are not followed.
    pub warnings: Vec<String>,
    /// By output, and under `None` for any other.
    labels: BTreeMap<Option<String>, Vec<String>>,
}

impl Default for Notes {
    fn default() -> Self {
        let (timeout, max_batch_size, batch_delay, faces, warnings, labels) = Default::default();
        Self { version: 0, timeout, default_priority: 2, max_batch_size, batch_delay, faces, warnings, labels }
    }
}

impl Notes {
    pub fn labels(&self, output: &str) -> &[String] {
        let mut fitting = self.labels.iter().filter(|(name, _)| name.as_ref().is_none_or(|name| name == output));
        fitting.next_back().map_or(&[], |(_, labels)| labels)
    }
}

impl Recipe {
    /// The TOML file overrides `config.pbtxt`, or what is `given` in its place, and that overrides `defaults`.
    pub fn read(found: &Found, given: Option<Message>, defaults: &dyn Fn(ModelSpec) -> ModelSpec) -> Result<Self> {
        let mut notes = Notes::default();
        let mut translate = |message| triton::translate(message, &found.name, &mut notes);
        let theirs = match (given, &found.pbtxt) {
            (Some(message), _) => {
                let config = translate(message).and_then(|config| confine(config, found));
                config.map_err(|error| error.context("the given configuration"))?
            }
            (None, Some(path)) => optional(path, |text| translate(Message::parse(text)?))?,
            (None, None) => Config::default(),
        };
        let ours = optional(&found.toml, Config::parse)?;

        let (file, version) =
            (ours.file.as_ref().or(theirs.file.as_ref()), ours.model_version.or(theirs.model_version));
        let (version, path) = choose(found, file, version, &mut notes.warnings)?;
        notes.version = version;
        notes.timeout = ours.timeout.or(theirs.timeout);
        notes.batch_delay = ours.batch_delay.or(theirs.batch_delay).unwrap_or_default();
        notes.max_batch_size = notes.max_batch_size.map(|size| ours.max_batch.filter(|_| size > 0).unwrap_or(size));
        let files = match ours.labels.as_ref().or(theirs.labels.as_ref()) {
            Some(Labels::ForAll(file)) => vec![(None, file)],
            Some(Labels::ByOutput(files)) => files.iter().map(|(output, file)| (Some(output.clone()), file)).collect(),
            None => Vec::new(),
        };
        for (output, file) in files {
            let text = text_of(&inside(&found.folder, file)?)?;
            notes.labels.insert(output, text.lines().map(|line| line.trim_end().to_owned()).collect());
        }
        Ok(Self { spec: ours.apply(theirs.apply(defaults(ModelSpec::file(path)))).version(version), notes })
    }
}

/// The highest version that has a model, unless one is `wanted`.
fn choose(
    found: &Found,
    file: Option<&String>,
    wanted: Option<u64>,
    warnings: &mut Vec<String>,
) -> Result<(u64, PathBuf)> {
    for (&number, version) in found.versions.iter().rev().filter(|(number, _)| wanted.is_none_or(|it| it == **number)) {
        let named = file.map(|file| inside(&version.folder, file)).transpose()?;
        let Some(path) = named.or(version.models.first().cloned()).filter(|path| path.exists()) else { continue };
        if file.is_none() && version.models.len() > 1 {
            warnings.push(format!("{} is one of several models; `file` names another", path.display()));
        }
        return Ok((number, path));
    }
    let what = file.map_or("a model in a format that vkserve reads".into(), |file| format!("\"{file}\""));
    let version = wanted.map(|number| format!(" as version {number}")).unwrap_or_default();
    bail!(NotFound, "{} does not hold {what}{version}", found.folder.display())
}

/// A loose model may lie in any folder, even a user's home, whose other files a client must not get to read.
fn confine(given: Config, found: &Found) -> Result<Config> {
    let has_labels = matches!(&given.labels, Some(Labels::ByOutput(files)) if !files.is_empty());
    let may_name_files = found.pbtxt.is_some() || (given.file.is_none() && !has_labels);
    ensure!(may_name_files, InvalidInput, "it may name files only for a model that has a folder of its own");
    Ok(given)
}

/// A client can give a configuration, so its names must not lead out of the model's folder.
fn inside(folder: &Path, name: &str) -> Result<PathBuf> {
    let is_inside = Path::new(name).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    ensure!(is_inside, InvalidInput, "\"{name}\" is outside the model's folder");
    Ok(folder.join(name))
}

fn optional(path: &Path, parse: impl FnOnce(&str) -> Result<Config>) -> Result<Config> {
    match text_of(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Config::default()),
        text => parse(&text?).map_err(|error| error.context(path.display())),
    }
}

fn text_of(path: &Path) -> Result<String> {
    // Reading a pipe could wait for ever, and every other load with it.
    let metadata = path.metadata().map_err(|failure| unreadable(path, &failure))?;
    ensure!(metadata.is_file(), InvalidInput, "{} is not a plain file", path.display());
    ensure!(metadata.len() <= LONGEST_TEXT, InvalidInput, "{} has over {LONGEST_TEXT} bytes", path.display());
    let bytes = std::fs::read(path).map_err(|failure| unreadable(path, &failure))?;
    let text = str::from_utf8(&bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or_else(|| error!(InvalidInput, "{} is not UTF-8 text; save it as UTF-8", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}
