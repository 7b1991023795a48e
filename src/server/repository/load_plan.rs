//! Plans a load: reads a model's configuration, chooses its versions, and builds a `ModelSpec` for each.

use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use super::ignored_files::{MAX_NAMED_FILES, unused_files, versions_without_model};
use super::labels::Labels;
use super::listing::{CandidateFile, FileRole};
use super::model_files::{ModelFiles, VersionFolder};
use super::model_toml::{LabelFiles, ModelToml};
use super::pbtxt::PbtxtMessage;
use super::serving_config::{OutputLabels, SequenceInputs, UncheckedConfig, VersionSources};
use super::text::{read_bytes, read_text};
use super::triton::TritonConfig;
use super::version_policy::VersionPolicy;
use crate::collections::CollectSmall;
use crate::error::{ensure, error};
use crate::options::FileLog;
use crate::options::files::{ignoring_case, resolve_inside};
use crate::{ChainStep, Error, ModelSpec, Result, State};

pub struct LoadPlanner<'a> {
    pub files: &'a ModelFiles,
    /// The configuration that a client gave in place of `config.pbtxt`.
    pub client_config: Option<&'a PbtxtMessage>,
    pub defaults: &'a (dyn Fn(ModelSpec) -> ModelSpec + Sync),
    /// Receives every file that is read, even if the load then fails.
    pub file_log: FileLog,
}

/// The versions that a model's configuration asks for.
pub struct VersionChoice {
    /// At least one. The `default` comes first, and then the highest.
    pub wanted: Vec<u64>,
    /// The version that the configuration names for the requests that name none.
    pub default: Option<u64>,
    /// The versions that may serve in place of wanted ones that fail, the highest first.
    pub older: Vec<u64>,
    pub allows_several: bool,
    pub warnings: Vec<String>,
}

/// The load of one version.
pub struct LoadPlan {
    pub spec: ModelSpec,
    pub sources: VersionSources,
    /// The files and settings that are ignored.
    pub warnings: Vec<String>,
}

impl LoadPlanner<'_> {
    pub fn choose_versions(&self) -> Result<VersionChoice> {
        let triton = self.read_triton_config()?.unwrap_or_default();
        let shared = self.read_shared_toml()?;
        let policy = self.policy(&shared, &triton);
        let is_chain = chain_steps(&shared, &triton).is_some();
        let mut available = Vec::new();
        for (&number, version) in self.files.versions.iter().rev() {
            let toml = self.version_toml(&shared, version);
            let model_file = toml.and_then(|toml| self.model_file(version, named_file(&toml, &triton)));
            // A version whose options are wrong counts too, so that its load reports the error.
            if is_chain || !matches!(model_file, Ok(None)) {
                available.push(number);
            }
        }

        let default = shared.default_version;
        let selected = policy.select(&available).into_iter().filter(|&number| Some(number) != default);
        let wanted: Vec<_> = default.into_iter().chain(selected).collect_small();
        if wanted.is_empty() {
            let number = if let VersionPolicy::Specific(numbers) = &policy { numbers.last().copied() } else { None };
            return Err(self.no_model_error(named_file(&shared, &triton), number));
        }
        let warnings = versions_without_model(self.files, &policy, &available);
        let mut older = if matches!(policy, VersionPolicy::Latest(_)) { available } else { Vec::new() };
        older.retain(|number| !wanted.contains(number));
        Ok(VersionChoice {
            wanted,
            default,
            older,
            allows_several: policy.allows_several() || default.is_some(),
            warnings,
        })
    }

    /// The TOML files override Triton's configuration, which overrides the server's defaults.
    pub fn plan(&self, number: u64, is_replacement: bool) -> Result<LoadPlan> {
        let files = self.files;
        let triton = self.read_triton_config()?;
        let has_triton_config = triton.is_some();
        let mut triton = triton.unwrap_or_default();
        let shared = self.read_shared_toml()?;
        let version_policy = self.policy(&shared, &triton);
        let no_model =
            |toml: &ModelToml, triton: &TritonConfig| self.no_model_error(named_file(toml, triton), Some(number));
        let version = files.versions.get(&number).ok_or_else(|| no_model(&shared, &triton))?;
        let toml = self.version_toml(&shared, version)?;
        triton.drop_overridden(&toml);
        triton.scheduling.timeout = toml.timeout;

        let named_file = named_file(&toml, &triton);
        let steps = chain_steps(&toml, &triton).cloned();
        let model_file = match steps {
            Some(_) => files.toml.as_ref().or(files.pbtxt.as_ref()).unwrap_or(&files.folder).clone(),
            None => self.model_file(version, named_file)?.ok_or_else(|| no_model(&toml, &triton))?,
        };
        let configurations = [files.toml.as_ref(), self.own_toml_path(version), files.pbtxt.as_ref()];
        let mut used = vec![model_file.clone()];
        used.extend(configurations.into_iter().flatten().cloned());
        let mut labels = Vec::new();
        let label_files = toml.labels.as_ref().or(triton.labels.as_ref());
        for (output, file) in label_files.map(LabelFiles::files).unwrap_or_default() {
            let path = self.locate_labels(file, version, &model_file)?;
            let parsed = Labels::parse(file, &self.read(&path)?).map_err(|error| error.context(path.display()))?;
            labels.push(OutputLabels { output: output.cloned(), labels: Arc::new(parsed) });
            used.push(path);
        }
        let states = self.states(&triton, &model_file, &mut used)?;
        let mut unused = unused_files(files, version, &model_file, &used, named_file.is_some());
        let mut warnings = std::mem::take(&mut triton.warnings);
        warnings.append(&mut unused);
        let fingerprint = version.fingerprint.unwrap_or(files.fingerprint);
        let sources = VersionSources { fingerprint, paths: used, client_config: self.client_config.cloned() };

        let spec = (self.defaults)(steps.map_or_else(|| ModelSpec::file(&model_file), ModelSpec::chain));
        let spec = states.into_iter().fold(triton.options.apply(spec), ModelSpec::state);
        let mut spec = toml.options.apply(spec).version(number);
        let has_chosen_outputs = !spec.options.outputs.is_empty();
        let is_ensemble = triton.steps.is_some() && toml.steps.is_none();
        if is_ensemble && !has_chosen_outputs {
            spec = spec.outputs(triton.output_names());
        }
        let states = spec.options.sequences.states.clone();
        spec.options.file_log = self.file_log.clone();
        spec.options.import_hook = Some(Arc::new(UncheckedConfig {
            scheduling: triton.scheduling,
            batch_delay: spec.options.batching.delay,
            version_policy,
            sources: sources.clone(),
            files: self.file_log.clone(),
            is_lazy: spec.options.lazy && !is_replacement,
            declared_tensors: has_triton_config.then_some(triton.tensors),
            max_batch_size: triton.max_batch_size,
            has_chosen_outputs,
            is_ensemble,
            sequences: triton.sequence_batching.map(|read| SequenceInputs { states, controls: read.controls }),
            labels,
        }));
        Ok(LoadPlan { spec, sources, warnings })
    }

    /// The models that the configuration's chain runs. An error is left for the load to report.
    pub fn step_models(&self) -> Vec<String> {
        let triton = self.read_triton_config().ok().flatten().unwrap_or_default();
        let toml = self.read_shared_toml().unwrap_or_default();
        chain_steps(&toml, &triton).into_iter().flatten().map(|step| step.model.clone()).collect_small()
    }

    /// The states of Triton's `sequence_batching`. The files of initial states are added to `used`.
    fn states(&self, triton: &TritonConfig, model_file: &Path, used: &mut Vec<PathBuf>) -> Result<Vec<State>> {
        let listed_outputs = triton.output_names();
        let mut states = Vec::new();
        for declared in triton.sequence_batching.iter().flat_map(|sequences| &sequences.states) {
            let mut data = None;
            if let Some(file) = &declared.data_file {
                let path = path_inside(&self.files.folder, &format!("initial_state/{file}"))?;
                self.file_log.record(&path);
                resolve_inside(&path, &self.files.folder, model_file)?;
                data = Some(read_bytes(&path)?);
                used.push(path);
            }
            let state = declared.to_state(triton.max_batch_size > Some(0), data.as_deref())?;
            states.push(state.returned(listed_outputs.contains(&declared.output)));
        }
        Ok(states)
    }

    /// Without a `config.toml`, the file beside the newest model may have the `model_version`.
    fn policy(&self, shared: &ModelToml, triton: &TritonConfig) -> VersionPolicy {
        let of_newest_version = || {
            let newest = self.files.versions.values().rfind(|version| !version.models.is_empty())?;
            let path = newest.toml.as_ref().filter(|_| self.files.toml.is_none())?;
            // That file is not logged, because a change to it must not make the other versions load again.
            let number = ModelToml::parse(&read_text(path).ok()?).ok()?.model_version?;
            Some(VersionPolicy::specific(vec![number]))
        };
        shared.policy().or_else(of_newest_version).unwrap_or_else(|| triton.version_policy.clone())
    }

    fn read_shared_toml(&self) -> Result<ModelToml> {
        self.files.toml.as_ref().map_or_else(|| Ok(ModelToml::default()), |path| self.read_toml(path))
    }

    /// The options of one version: those that all versions share, and then its own.
    fn version_toml(&self, shared: &ModelToml, version: &VersionFolder) -> Result<ModelToml> {
        let mut toml = shared.clone();
        if let Some(path) = self.own_toml_path(version) {
            toml.override_with(self.read_toml(path)?).map_err(|error| error.context(path.display()))?;
        }
        Ok(toml)
    }

    /// A model without numbered folders has one TOML file, and `config.toml` is preferred.
    fn own_toml_path<'v>(&self, version: &'v VersionFolder) -> Option<&'v PathBuf> {
        version.toml.as_ref().filter(|_| version.folder != self.files.folder || self.files.toml.is_none())
    }

    fn read_toml(&self, path: &Path) -> Result<ModelToml> {
        ModelToml::parse(&self.read(path)?).map_err(|error| error.context(path.display()))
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

    /// Returns `None` if the version has no model to load.
    fn model_file(&self, version: &VersionFolder, named_file: Option<&String>) -> Result<Option<PathBuf>> {
        let named = named_file.map(|file| path_inside(&version.folder, file)).transpose()?;
        if let Some(missing) = named.as_ref().filter(|path| !path.exists()) {
            // The watcher must notice if the file appears, and a scan may not look at its name.
            self.file_log.record(missing);
        }
        Ok(named.or(version.models.first().cloned()).filter(|path| path.exists()))
    }

    fn no_model_error(&self, named_file: Option<&String>, number: Option<u64>) -> Error {
        let files = self.files;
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
        let version = number.map(|number| format!(" as version {number}")).unwrap_or_default();
        let contents = if names.is_empty() { String::new() } else { format!("; it has {}", names.join(", ")) };
        error!(NotFound, "{} does not hold {wanted}{version}{contents}", files.folder.display())
    }

    /// Looks in the model's folder first, and then in the version's.
    fn locate_labels(&self, file: &str, version: &VersionFolder, model_file: &Path) -> Result<PathBuf> {
        let for_all_versions = path_inside(&self.files.folder, file)?;
        self.file_log.record(&for_all_versions);
        let for_version = path_inside(&version.folder, file)?;
        let path = if !for_all_versions.exists() && for_version.exists() { for_version } else { for_all_versions };
        resolve_inside(&path, &self.files.folder, model_file)?;
        Ok(path)
    }
}

fn chain_steps<'a>(toml: &'a ModelToml, triton: &'a TritonConfig) -> Option<&'a Vec<ChainStep>> {
    toml.steps.as_ref().or(triton.steps.as_ref())
}

fn named_file<'a>(toml: &'a ModelToml, triton: &'a TritonConfig) -> Option<&'a String> {
    toml.file.as_ref().or(triton.file.as_ref())
}

/// A loose model may be in any folder, even a user's home, so a client must not be able to name the files beside it.
fn check_client_config(config: TritonConfig, files: &ModelFiles) -> Result<TritonConfig> {
    let names_labels = matches!(&config.labels, Some(LabelFiles::ByOutput(labels)) if !labels.is_empty());
    let mut states = config.sequence_batching.iter().flat_map(|sequences| &sequences.states);
    let names_files = config.file.is_some() || names_labels || states.any(|state| state.data_file.is_some());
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
