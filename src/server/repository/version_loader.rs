//! Brings the versions of one model in the engine into line with its files.
//!
//! New and changed versions are loaded first, beginning with the default, and only then are the others unloaded. A version
//! whose files have not changed is left alone. So no request fails, except one that names a version which is to go.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Instant;

use tracing::{info, warn};

use super::load_plan::{LoadPlan, LoadPlanner, VersionChoice};
use super::managed_model::ManagedModel;
use super::model_files::ModelFiles;
use super::options::RepositoryOptions;
use super::pbtxt::PbtxtMessage;
use super::serving_config::ServingConfig;
use crate::collections::CollectSmall;
use crate::options::FileLog;
use crate::process::log_once;
use crate::{Engine, Error, Health, Model, Result};

pub struct VersionLoader<'a> {
    engine: &'a Engine,
    options: &'a RepositoryOptions,
    entry: &'a ManagedModel,
    files: &'a ModelFiles,
    client_config: Option<&'a PbtxtMessage>,
    /// True once the version that takes the requests which name none has been settled.
    has_default: bool,
    report: LoadReport,
}

#[derive(Default)]
pub struct LoadReport {
    /// Each version that failed, in the order in which they were tried.
    pub failures: Vec<(u64, Error)>,
    /// The files and settings that are ignored.
    pub warnings: Vec<String>,
    /// True if any version has been loaded or replaced.
    pub has_loaded: bool,
}

impl<'a> VersionLoader<'a> {
    pub fn new(
        engine: &'a Engine,
        options: &'a RepositoryOptions,
        entry: &'a ManagedModel,
        files: &'a ModelFiles,
        client_config: Option<&'a PbtxtMessage>,
    ) -> Self {
        Self { engine, options, entry, files, client_config, has_default: false, report: LoadReport::default() }
    }

    /// Fails, and changes nothing, if the configuration cannot be read or leaves no version to serve.
    pub async fn run(mut self) -> Result<LoadReport> {
        let choice = self.planner().choose_versions()?;
        self.note_warnings(&choice.warnings);
        {
            let mut history = self.entry.history.lock();
            history.has_several_versions = choice.allows_several;
            history.loading_versions = choice.wanted.clone();
        }
        // The default must not move by itself to a higher version that is about to load.
        if let Some(current) = self.model().map(|model| model.version()) {
            self.set_default(Some(current));
        }
        for &number in &choice.wanted {
            self.serve(number, &choice).await;
        }
        let stand_ins = self.serve_stand_ins(&choice).await;
        self.unload_others(&choice, &stand_ins).await;
        Ok(self.report)
    }

    async fn serve(&mut self, number: u64, choice: &VersionChoice) {
        // A change of the default takes effect at once, and does not wait for that version to be loaded again.
        self.offer_as_default(number, choice);
        if let Err(error) = self.load_if_changed(number, choice.wanted == [number]).await {
            self.report.failures.push((number, error));
        }
        self.offer_as_default(number, choice);
        if choice.default == Some(number) && self.model().is_none() {
            self.entry.lacks_default.store(true, Release);
        }
    }

    /// Finds a version to serve in place of each that has failed, and returns those found. A version that is serving is
    /// preferred, and is not loaded again: the labels and options on disk may be meant for the version that failed.
    async fn serve_stand_ins(&mut self, choice: &VersionChoice) -> Vec<u64> {
        // Only the previous default may stand in for a version that is named as the default.
        let needs_stand_in = |&&number: &&u64| choice.default != Some(number) && !self.is_serving(number);
        let failed = choice.wanted.iter().filter(needs_stand_in).count();
        let mut stand_ins = Vec::new();
        let current = self.model().map(|model| model.version());
        if let Some(current) = current.filter(|&current| !self.has_default && self.is_serving(current)) {
            self.has_default = true;
            stand_ins.extend(Some(current).filter(|current| !choice.wanted.contains(current)));
        }
        for &number in &choice.older {
            if stand_ins.len() < failed && !stand_ins.contains(&number) && self.is_serving(number) {
                self.offer_as_default(number, choice);
                stand_ins.push(number);
            }
        }
        for &number in &choice.older {
            if stand_ins.len() >= failed || stand_ins.contains(&number) {
                continue;
            }
            self.entry.history.lock().loading_versions.push(number);
            self.serve(number, choice).await;
            if self.is_serving(number) {
                let key = (self.name(), self.files.fingerprint, number);
                let model = self.name();
                log_once!(key: key, warn, model, version = number, "an older version serves, because a newer failed to load");
                stand_ins.push(number);
            }
        }
        stand_ins
    }

    async fn unload_others(&self, choice: &VersionChoice, stand_ins: &[u64]) {
        let Some(model) = self.model() else { return };
        let mut others = model.versions();
        others.retain(|number| !choice.wanted.contains(number) && !stand_ins.contains(number));
        others.retain(|&number| number != model.version());
        // All of them stop taking requests here, however long each then takes to drain.
        let unload = |number| (number, self.engine.unload_version(self.name(), number));
        let unloads: Vec<_> = others.into_iter().map(unload).collect_small();
        if choice.allows_several && choice.default.is_none() {
            self.set_default(None);
        }
        for (version, unload) in unloads {
            match unload.await {
                Ok(()) => info!(model = self.name(), version, "unloaded"),
                Err(error) => warn!(model = self.name(), version, error = error.to_string(), "failed to unload"),
            }
        }
    }

    /// Makes a serving version the default, unless that has been settled or the configuration names another.
    fn offer_as_default(&mut self, number: u64, choice: &VersionChoice) {
        let is_allowed = choice.default.is_none_or(|named| named == number);
        // The engine needs some default even while the server refuses the requests that name no version.
        let is_needed = self.entry.lacks_default.load(Acquire);
        if self.has_default || !(is_allowed || is_needed) || !self.is_serving(number) {
            return;
        }
        self.set_default(Some(number));
        self.has_default = true;
        if is_allowed {
            self.entry.lacks_default.store(false, Release);
        }
    }

    /// The only version of a model is swapped in, so that the old one and the new one need not fit in memory together.
    async fn load_if_changed(&mut self, number: u64, is_only_version: bool) -> Result<()> {
        let started = Instant::now();
        let is_loaded = self.model().is_some();
        let loaded_version = self.version(number);
        let is_swap = is_loaded && is_only_version;
        let LoadPlan { spec, sources, warnings } = self.planner().plan(number, is_swap || loaded_version.is_some())?;
        self.note_warnings(&warnings);

        let config = loaded_version.and_then(|version| version.user_data::<ServingConfig>());
        let unchanged = config.filter(|config| config.sources == sources && config.files.changes().is_empty());
        if let Some(config) = unchanged.filter(|_| self.is_serving(number)) {
            self.entry.history.lock().file_logs.push(config.files.clone());
            return Ok(());
        }

        let pending = match (is_loaded, is_swap) {
            (false, _) => self.engine.load(self.name(), spec),
            (true, true) => self.engine.swap(self.name(), spec),
            (true, false) => self.engine.load_version(self.name(), spec),
        };
        let device = pending.await?.stats().device;
        info!(model = self.name(), version = number, device, ms = started.elapsed().as_millis() as u64, "loaded");
        self.report.has_loaded = true;
        Ok(())
    }

    /// A planner with a file log of its own, which the watcher follows even if the load fails.
    fn planner(&self) -> LoadPlanner<'a> {
        let file_log = FileLog::default();
        self.entry.history.lock().file_logs.push(file_log.clone());
        let defaults = &*self.options.defaults;
        LoadPlanner { files: self.files, client_config: self.client_config, defaults, file_log }
    }

    fn note_warnings(&mut self, warnings: &[String]) {
        for warning in warnings {
            let key = (self.name(), self.files.fingerprint, warning);
            log_once!(key: key, warn, model = self.name(), warning, "a file or a setting is not used");
            if !self.report.warnings.contains(warning) {
                self.report.warnings.push(warning.clone());
            }
        }
    }

    /// This does nothing if the version has just failed, or if the application has unloaded it.
    fn set_default(&self, number: Option<u64>) {
        let _ = self.engine.set_default_version(self.name(), number);
    }

    fn is_serving(&self, number: u64) -> bool {
        self.version(number).is_some_and(|version| version.stats().health != Health::Failed)
    }

    fn version(&self, number: u64) -> Option<Model> {
        self.model()?.at_version(number).ok()
    }

    fn model(&self) -> Option<Model> {
        self.engine.model(self.name()).ok()
    }

    fn name(&self) -> &'a str {
        &self.files.name
    }
}
