//! Plans one load: reads a model's configuration and labels, chooses its version and its file, and builds the `ModelSpec`.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use super::labels::Labels;
use super::listing::{CandidateFile, FileRole, UNREADABLE_MODEL};
use super::model_files::{ModelFiles, VersionFolder, looks_like_version};
use super::model_toml::{LabelFiles, ModelToml};
use super::pbtxt::PbtxtMessage;
use super::serving_config::{OutputLabels, UncheckedConfig};
use super::text::read_text;
use super::triton::TritonConfig;
use crate::error::{bail, ensure};
use crate::options::FileLog;
use crate::options::files::{ignoring_case, resolve_inside};
use crate::{ModelSpec, Result};

/// The most files that one error, or the warnings of one load, will name.
const MAX_NAMED_FILES: usize = 16;

pub struct LoadPlanner<'a> {
    pub files: &'a ModelFiles,
    /// The configuration that a client gave in place of `config.pbtxt`.
    pub client_config: Option<&'a PbtxtMessage>,
    pub defaults: &'a (dyn Fn(ModelSpec) -> ModelSpec + Sync),
    /// Higher versions are not considered.
    pub max_version: u64,
    pub is_swap: bool,
    /// Receives every file that is read, even if the load then fails.
    pub file_log: FileLog,
}

pub struct LoadPlan {
    pub spec: ModelSpec,
    pub version: u64,
    /// The files and settings that are ignored.
    pub warnings: Vec<String>,
}

struct ChosenVersion<'a> {
    number: u64,
    contents: &'a VersionFolder,
    model_file: PathBuf,
}

impl<'a> LoadPlanner<'a> {
    /// The TOML file overrides Triton's configuration, which overrides the server's defaults.
    pub fn plan(&self) -> Result<LoadPlan> {
        let triton = self.read_triton_config()?;
        let has_triton_config = triton.is_some();
        let mut triton = triton.unwrap_or_default();
        let toml_path = self.toml_path();
        let toml = match toml_path {
            Some(path) => ModelToml::parse(&self.read(path)?).map_err(|error| error.context(path.display()))?,
            None => ModelToml::default(),
        };
        triton.drop_overridden(&toml);
        triton.scheduling.timeout = toml.timeout;

        let named_file = toml.file.as_ref().or(triton.file.as_ref());
        let chosen = self.choose_version(named_file, &triton.versions)?;
        let mut used = vec![chosen.model_file.clone()];
        used.extend(toml_path.cloned());
        used.extend(self.files.pbtxt.clone());
        let mut labels = Vec::new();
        let label_files = toml.labels.as_ref().or(triton.labels.as_ref());
        for (output, file) in label_files.map(LabelFiles::files).unwrap_or_default() {
            let path = self.locate_labels(file, &chosen)?;
            let parsed = Labels::parse(file, &self.read(&path)?).map_err(|error| error.context(path.display()))?;
            labels.push(OutputLabels { output: output.cloned(), labels: Arc::new(parsed) });
            used.push(path);
        }
        let mut warnings = triton.warnings;
        warnings.append(&mut self.ignored_files(&chosen, &used, named_file.is_some(), !triton.versions.is_empty()));

        let spec = (self.defaults)(ModelSpec::file(&chosen.model_file));
        let spec = triton.options.apply(spec);
        let mut spec = toml.options.apply(spec).version(chosen.number);
        spec.options.file_log = self.file_log.clone();
        spec.options.import_hook = Some(Arc::new(UncheckedConfig {
            scheduling: triton.scheduling,
            batch_delay: spec.options.batching.delay,
            warnings: warnings.clone(),
            files: self.file_log.clone(),
            is_lazy: spec.options.lazy && !self.is_swap,
            declared_tensors: has_triton_config.then_some(triton.tensors),
            max_batch_size: triton.max_batch_size,
            has_chosen_outputs: !spec.options.outputs.is_empty(),
            labels,
        }));
        Ok(LoadPlan { spec, version: chosen.number, warnings })
    }

    /// `config.toml`, or else the TOML file beside the newest version's model.
    fn toml_path(&self) -> Option<&'a PathBuf> {
        self.files.toml.as_ref().or_else(|| {
            let mut newest_first = self.files.versions.range(..=self.max_version).rev();
            let (_, version) = newest_first.find(|(_, version)| !version.models.is_empty())?;
            version.toml.as_ref()
        })
    }

    fn read_triton_config(&self) -> Result<Option<TritonConfig>> {
        let translate = |message| TritonConfig::translate(message, &self.files.name);
        if let Some(message) = self.client_config {
            let config = translate(message.clone()).and_then(|config| check_client_config(config, self.files));
            return config.map(Some).map_err(|error| error.context("the given configuration"));
        }
        let Some(path) = &self.files.pbtxt else { return Ok(None) };
        let config = PbtxtMessage::parse(&self.read(path)?).and_then(translate);
        config.map(Some).map_err(|error| error.context(path.display()))
    }

    fn read(&self, path: &Path) -> Result<String> {
        self.file_log.record(path);
        read_text(path)
    }

    /// Chooses the highest version that has a model. If the configuration lists `allowed` versions, only those count.
    fn choose_version(&self, named_file: Option<&String>, allowed: &[u64]) -> Result<ChosenVersion<'a>> {
        let files = self.files;
        for (&number, contents) in files.versions.range(..=self.max_version).rev() {
            if !allowed.is_empty() && !allowed.contains(&number) {
                continue;
            }
            let named = named_file.map(|file| path_inside(&contents.folder, file)).transpose()?;
            if let Some(missing) = named.as_ref().filter(|path| !path.exists()) {
                // The watcher must notice if the file appears, and a scan may not look at its name.
                self.file_log.record(missing);
            }
            if let Some(model_file) = named.or(contents.models.first().cloned()).filter(|path| path.exists()) {
                return Ok(ChosenVersion { number, contents, model_file });
            }
        }

        let mut names = Vec::new();
        for CandidateFile { path, role } in files.all_candidates() {
            if names.len() < MAX_NAMED_FILES && !matches!(role, FileRole::Options | FileRole::Labels) {
                names.push(path.strip_prefix(&files.folder).unwrap_or(path).to_string_lossy().into_owned());
            }
        }
        let wanted = match named_file {
            Some(file) => format!("\"{file}\""),
            None => "a model in a place and format that vkserve reads".into(),
        };
        let version = allowed.iter().max().map(|number| format!(" as version {number}")).unwrap_or_default();
        let contents = if names.is_empty() { String::new() } else { format!("; it has {}", names.join(", ")) };
        bail!(NotFound, "{} does not hold {wanted}{version}{contents}", files.folder.display())
    }

    /// Looks in the model's folder first, and then in the version's.
    fn locate_labels(&self, file: &str, chosen: &ChosenVersion) -> Result<PathBuf> {
        let for_all_versions = path_inside(&self.files.folder, file)?;
        self.file_log.record(&for_all_versions);
        let for_version = path_inside(&chosen.contents.folder, file)?;
        let path = if !for_all_versions.exists() && for_version.exists() { for_version } else { for_all_versions };
        resolve_inside(&path, &self.files.folder, &chosen.model_file)?;
        Ok(path)
    }

    /// Returns a warning for each file or folder that looks as if it should have an effect, but is not `used`. Models and
    /// versions that the configuration ruled out, by naming another file or version, get no warning.
    fn ignored_files(
        &self,
        chosen: &ChosenVersion,
        used: &[PathBuf],
        names_file: bool,
        names_version: bool,
    ) -> Vec<String> {
        let files = self.files;
        let mut sorted = BTreeSet::new();
        let mut warn =
            |path: &Path, reason: &str| sorted.insert(format!("{} is passed over: {reason}", path.display()));
        for CandidateFile { path, role } in chosen.contents.candidates.iter().chain(&files.candidates) {
            if used.contains(path) || (names_file && *role == FileRole::Model) {
                continue;
            }
            let top_folder = path.strip_prefix(&files.folder).ok().and_then(|path| path.iter().next());
            let is_in_misnamed_version = top_folder.is_some_and(|folder| {
                files.folder.join(folder) != chosen.contents.folder && looks_like_version(&folder.to_string_lossy())
            });
            let role = if is_in_misnamed_version && !files.is_loose { FileRole::Version } else { *role };
            let other_model = format!("{} serves; `file` can name another model", chosen.model_file.display());
            let reason = match role {
                FileRole::Model => &other_model,
                FileRole::UnreadableModel => UNREADABLE_MODEL,
                FileRole::Options => "options go in config.toml or config.pbtxt, at the top of the model's folder",
                FileRole::Labels => "the options do not name it as `labels`, or name another file first",
                FileRole::Version => {
                    "a version is a folder with a model, named by a whole number without leading zeros"
                }
            };
            warn(path, reason);
        }
        if !names_version {
            for (_, newer) in files.versions.range(chosen.number..=self.max_version).skip(1) {
                let path = newer.candidates.first().map_or(&newer.folder, |candidate| &candidate.path);
                warn(path, &format!("that version has no model to load, so version {} serves", chosen.number));
            }
        }

        let mut warnings = Vec::new();
        for warning in sorted.iter().take(MAX_NAMED_FILES) {
            warnings.push(files.hide_repository_path(warning.clone()));
        }
        if sorted.len() > MAX_NAMED_FILES {
            warnings.push(format!("{} more files are passed over", sorted.len() - MAX_NAMED_FILES));
        }
        warnings
    }
}

/// A loose model may be in any folder, even a user's home, so a client must not be able to name the files beside it.
fn check_client_config(config: TritonConfig, files: &ModelFiles) -> Result<TritonConfig> {
    let names_labels = matches!(&config.labels, Some(LabelFiles::ByOutput(labels)) if !labels.is_empty());
    let names_files = config.file.is_some() || names_labels;
    ensure!(
        !(files.is_loose && names_files),
        InvalidInput,
        "it may name files only for a model that has a folder of its own"
    );
    Ok(config)
}

/// Resolves a file `name` from a configuration, in any letter case. A client can supply the name, so path traversal out
/// of the `folder` is refused.
fn path_inside(folder: &Path, name: &str) -> Result<PathBuf> {
    let mut path = folder.to_owned();
    for component in Path::new(name).components() {
        let is_inside = matches!(component, Component::Normal(_) | Component::CurDir);
        ensure!(is_inside, InvalidInput, "\"{name}\" is outside the model's folder");
        path = ignoring_case(&path.join(component));
    }
    Ok(path)
}
