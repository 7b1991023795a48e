//! From a model's files to what the engine loads, and to what the server keeps beside it.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use super::config::{Config, LabelFiles};
use super::found::{Candidate, Found, Version, looks_like_version};
use super::labels::Labels;
use super::listing::Role;
use super::notes::Draft;
use super::pbtxt::Message;
use super::scan::UNREADABLE_MODEL;
use super::text::read_text;
use super::triton::TritonConfig;
use crate::error::{bail, ensure};
use crate::options::FileLog;
use crate::options::files::{ignoring_case, resolve_inside};
use crate::{ModelSpec, Result};

/// The most files that an error or a load's warnings name.
const MOST_NAMED: usize = 16;

/// One attempt to load a model.
pub struct Attempt<'a> {
    pub found: &'a Found,
    /// What a client gave in place of `config.pbtxt`.
    pub given: Option<&'a Message>,
    pub defaults: &'a (dyn Fn(ModelSpec) -> ModelSpec + Sync),
    /// The highest version to consider.
    pub newest: u64,
    pub is_swap: bool,
    /// Receives every file that is read, also if the attempt fails.
    pub files: FileLog,
}

pub struct Recipe {
    pub spec: ModelSpec,
    pub version: u64,
    /// The files and settings that are not used.
    pub warnings: Vec<String>,
}

/// The version that is to serve.
struct Choice<'a> {
    number: u64,
    version: &'a Version,
    model: PathBuf,
}

impl<'a> Attempt<'a> {
    /// The TOML file overrides `config.pbtxt`, or what is given in its place, and that overrides the defaults.
    pub fn recipe(&self) -> Result<Recipe> {
        let found = self.found;
        let mut versions = found.versions.range(..=self.newest).rev().map(|(_, version)| version);
        let toml = found.toml.as_ref().or_else(|| versions.find(|version| !version.models.is_empty())?.toml.as_ref());
        let triton = self.read_triton()?;
        let has_triton = triton.is_some();
        let ours = toml.map(|path| self.parse(path, Config::parse)).transpose()?.unwrap_or_default();
        let mut theirs = triton.unwrap_or_default();
        theirs.yield_to(&ours);
        theirs.scheduling.timeout = ours.timeout;

        let file = ours.file.as_ref().or(theirs.file.as_ref());
        let choice = self.choose(file, &theirs.versions)?;
        let mut used: Vec<_> = toml.into_iter().chain(&found.pbtxt).chain([&choice.model]).cloned().collect();
        let mut labels = Vec::new();
        for (output, file) in ours.labels.as_ref().or(theirs.labels.as_ref()).iter().flat_map(|it| it.files()) {
            let path = self.locate_labels(file, &choice)?;
            labels.push((output.cloned(), Arc::new(self.parse(&path, |text| Labels::parse(file, text))?)));
            used.push(path);
        }
        let mut warnings = theirs.warnings;
        warnings.extend(self.passed_over(&choice, &used, file.is_some(), !theirs.versions.is_empty()));

        let spec = (self.defaults)(ModelSpec::file(&choice.model));
        let mut spec = ours.options.apply(theirs.options.apply(spec)).version(choice.number);
        spec.options.file_log = self.files.clone();
        spec.options.import_hook = Some(Arc::new(Draft {
            scheduling: theirs.scheduling,
            batch_delay: spec.options.batching.delay,
            warnings: warnings.clone(),
            files: self.files.clone(),
            is_lazy: spec.options.lazy && !self.is_swap,
            tensors: has_triton.then_some(theirs.tensors),
            max_batch_size: theirs.max_batch_size,
            is_cut: !spec.options.outputs.is_empty(),
            labels,
        }));
        Ok(Recipe { spec, version: choice.number, warnings })
    }

    fn read_triton(&self) -> Result<Option<TritonConfig>> {
        let translate = |message| TritonConfig::translate(message, &self.found.name);
        match (self.given, &self.found.pbtxt) {
            (Some(message), _) => {
                let triton = translate(message.clone()).and_then(|triton| confine(triton, self.found));
                triton.map(Some).map_err(|error| error.context("the given configuration"))
            }
            (None, Some(path)) => self.parse(path, |text| translate(Message::parse(text)?)).map(Some),
            (None, None) => Ok(None),
        }
    }

    fn parse<T>(&self, path: &Path, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
        self.files.record(path);
        parse(&read_text(path)?).map_err(|error| error.context(path.display()))
    }

    /// The highest version that has a model. If any versions are `wanted`, it is one of those.
    fn choose(&self, file: Option<&String>, wanted: &[u64]) -> Result<Choice<'a>> {
        let found = self.found;
        for (&number, version) in found.versions.range(..=self.newest).rev() {
            if !wanted.is_empty() && !wanted.contains(&number) {
                continue;
            }
            let named = file.map(|file| inside(&version.folder, file)).transpose()?;
            // It may yet appear, under a name that no scan looks at.
            named.iter().filter(|path| !path.exists()).for_each(|path| self.files.record(path));
            if let Some(model) = named.or(version.models.first().cloned()).filter(|path| path.exists()) {
                return Ok(Choice { number, version, model });
            }
        }
        let what = file.map_or("a model in a place and format that vkserve reads".into(), |file| format!("\"{file}\""));
        let version = wanted.iter().max().map(|number| format!(" as version {number}")).unwrap_or_default();
        let models = found.all_candidates().filter(|(_, role)| !matches!(role, Role::Options | Role::Labels));
        let names = models.take(MOST_NAMED).map(|(path, _)| path.strip_prefix(&found.folder).unwrap_or(path));
        let names: Vec<_> = names.map(Path::to_string_lossy).collect();
        let contents = if names.is_empty() { String::new() } else { format!("; it has {}", names.join(", ")) };
        bail!(NotFound, "{} does not hold {what}{version}{contents}", found.folder.display())
    }

    /// Looks in the model's folder, and then in that of the version.
    fn locate_labels(&self, file: &str, choice: &Choice) -> Result<PathBuf> {
        let shared = inside(&self.found.folder, file)?;
        self.files.record(&shared);
        let own = inside(&choice.version.folder, file)?;
        let path = if !shared.exists() && own.exists() { own } else { shared };
        resolve_inside(&path, &self.found.folder, &choice.model)?;
        Ok(path)
    }

    /// A warning for each file or folder that looks as if it should have an effect, and is not among those `used`.
    /// What the configuration has decided against, by naming a file or a version, needs none.
    fn passed_over(&self, choice: &Choice, used: &[PathBuf], names_file: bool, names_version: bool) -> Vec<String> {
        let found = self.found;
        let is_settled = |(path, role): &Candidate| used.contains(path) || (names_file && *role == Role::Model);
        let candidates = choice.version.candidates.iter().chain(&found.candidates).filter(|it| !is_settled(it));
        let reason = |role| match role {
            Role::Model => format!("{} serves; `file` can name another model", choice.model.display()),
            Role::UnreadableModel => UNREADABLE_MODEL.into(),
            Role::Options => "options go in config.toml or config.pbtxt, at the top of the model's folder".into(),
            Role::Labels => "the options do not name it as `labels`, or name another file first".into(),
            Role::Version => VERSION_FOLDERS.into(),
        };
        let mut reasons = BTreeSet::new();
        for (path, role) in candidates {
            let folder = path.strip_prefix(&found.folder).ok().and_then(|path| path.iter().next());
            let is_misnamed = folder.is_some_and(|folder| {
                found.folder.join(folder) != choice.version.folder && looks_like_version(&folder.to_string_lossy())
            });
            reasons.insert((path, reason(if is_misnamed && !found.is_loose { Role::Version } else { *role })));
        }
        let newer = found.versions.range(choice.number..=self.newest).skip(1).filter(|_| !names_version);
        for (_, version) in newer {
            let path = version.candidates.first().map_or(&version.folder, |(path, _)| path);
            reasons.insert((path, format!("that version has no model to load, so version {} serves", choice.number)));
        }

        let warning = |(path, reason): &(&PathBuf, _)| format!("{} is passed over: {reason}", path.display());
        let mut warnings: Vec<_> = reasons.iter().take(MOST_NAMED).map(|it| found.shorten(warning(it))).collect();
        if reasons.len() > MOST_NAMED {
            warnings.push(format!("{} more files are passed over", reasons.len() - MOST_NAMED));
        }
        warnings
    }
}

const VERSION_FOLDERS: &str = "a version is a folder with a model, named by a whole number without leading zeros";

/// A loose model may lie in any folder, even a user's home, whose other files a client must not get to read.
fn confine(given: TritonConfig, found: &Found) -> Result<TritonConfig> {
    let has_labels = matches!(&given.labels, Some(LabelFiles::ByOutput(files)) if !files.is_empty());
    let may_name_files = !found.is_loose || (given.file.is_none() && !has_labels);
    ensure!(may_name_files, InvalidInput, "it may name files only for a model that has a folder of its own");
    Ok(given)
}

/// The file that a configuration means by `name`. A client can give one, so the name must not lead out of the folder.
fn inside(folder: &Path, name: &str) -> Result<PathBuf> {
    let is_inside = Path::new(name).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    ensure!(is_inside, InvalidInput, "\"{name}\" is outside the model's folder");
    Ok(Path::new(name).iter().fold(folder.into(), |path: PathBuf, part| ignoring_case(&path.join(part))))
}
