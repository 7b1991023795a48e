//! Loads a scenario's models and their copies, fills a request pool for each, and records reference outputs.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::definition::{ModelDefinition, ScenarioDefinition};
use super::endpoint::{Endpoint, NamedInputs};
use super::inputs::Inputs;
use super::perturb::PerturbableModel;
use super::report::Report;
use super::system::{ModelLocation, OpenedModel, SystemUnderTest};
use super::{check, request_pool, threads};
use crate::collections::CollectSmall;
use crate::error::{ensure, error};
use crate::{Engine, Error, Precision, Result, Tensor};

/// A copy's file is in memory only while the copy loads, so this bounds the memory that such files take.
const MAX_PARALLEL_LOADS: usize = 12;
/// The number of a pool's requests whose outputs are checked, unless the scenario gives another.
const DEFAULT_CHECKED: usize = 4;
/// The time between two looks at how many copies have loaded.
const LOAD_POLL_INTERVAL: Duration = Duration::from_millis(5);

/// The models that get traffic. Dropping the set unloads them.
pub struct ModelSet<'a> {
    pub system: &'a dyn SystemUnderTest,
    pub scenario: &'a ScenarioDefinition,
    shared_inputs: &'a Inputs,
    models: Vec<ModelUnderTest>,
    /// The engine's names of all the models and copies that have been loaded.
    loaded_names: Mutex<Vec<String>>,
}

pub struct ModelUnderTest {
    pub name: String,
    /// Requests are made ahead and sent repeatedly, so that sending one copies no tensor.
    pub request_pool: Vec<NamedInputs>,
    /// The original model comes first.
    pub copies: Vec<ModelCopy>,
    /// The largest relative error of a correct output.
    pub tolerance: f64,
}

pub struct ModelCopy {
    pub endpoint: Box<dyn Endpoint>,
    /// The outputs for the first requests of the pool, sent one at a time just after the load.
    pub reference_outputs: Vec<Vec<Tensor>>,
}

impl<'a> ModelSet<'a> {
    pub fn load(
        system: &'a dyn SystemUnderTest,
        scenario: &'a ScenarioDefinition,
        shared_inputs: &'a Inputs,
        report: &mut Report,
        progress: &mut dyn FnMut(&str),
    ) -> Result<Self> {
        let mut set = Self { system, scenario, shared_inputs, models: Vec::new(), loaded_names: Mutex::default() };
        let has_copies = scenario.models.iter().any(|model| model.copy_count() > 1);
        let has_churn = scenario.phases.iter().any(|phase| !phase.churn.is_empty());
        let is_extra = |model: &ModelDefinition| model.copy_count() > 1 || !scenario.has_traffic(&model.name);
        let has_extra_text = scenario.models.iter().any(|model| model.text.is_some() && is_extra(model));
        ensure!(!has_extra_text, InvalidInput, "a model that is sent text needs traffic, and cannot have copies");
        if has_copies || has_churn {
            set.engine()?;
        }
        let start = Instant::now();
        let mut all_inputs = Vec::new();
        for model in &scenario.models {
            if !scenario.has_traffic(&model.name) {
                continue;
            }
            progress(&format!("loading {}", model.name));
            let in_model = |error: Error| error.context(format_args!("model \"{}\"", model.name));
            let original = system.open(model).map_err(in_model)?;
            set.loaded_names.lock().push(model.name.clone());
            all_inputs.extend_from_slice(&original.inputs);
            let prepared = set.prepare(model, original, report, progress).map_err(in_model)?;
            set.models.push(prepared);
        }
        request_pool::check_shared_inputs(shared_inputs, &all_inputs)?;
        report.load_seconds = start.elapsed().as_secs_f64();
        Ok(set)
    }

    /// Returns a model that some traffic names.
    pub fn get(&self, name: &str) -> &ModelUnderTest {
        self.models.iter().find(|model| model.name == name).expect("every model with traffic has been loaded")
    }

    /// Loads a model that gets no traffic, sends it one request, and unloads it.
    pub fn churn_once(&self, model: &ModelDefinition) -> Result<()> {
        let engine = self.engine()?;
        let loaded = engine.load(&model.name, model.original_spec()).wait()?;
        let request = request_pool::request_at(model, self.shared_inputs, loaded.inputs(), 0, self.scenario.seed);
        let response = request.and_then(|request| loaded.infer_blocking(&request));
        engine.unload(&model.name).wait()?;
        response.map(drop)
    }

    fn engine(&self) -> Result<&'a Engine> {
        self.system.engine().ok_or_else(|| error!(Unsupported, "copies and churn need an engine, and not a server"))
    }

    fn prepare(
        &self,
        model: &ModelDefinition,
        original: OpenedModel,
        report: &mut Report,
        progress: &mut dyn FnMut(&str),
    ) -> Result<ModelUnderTest> {
        let name = &model.name;
        let OpenedModel { endpoint, inputs, location } = original;
        let pool = request_pool::fill(model, self.shared_inputs, &inputs, self.scenario.seed)?;
        if let Some(warning) = request_pool::missing_shape_warning(model, self.shared_inputs, &inputs, &pool[0]) {
            report.warnings.push(warning);
        }
        let precision = match &location {
            ModelLocation::Engine(stats) => stats.precision,
            // A server does not report its precision.
            ModelLocation::Server { .. } => model.precision().unwrap_or(Precision::F16),
        };
        let tolerance = model.tolerance.unwrap_or_else(|| check::tolerance(precision));

        // Trying every shape now turns one that the model refuses into an error before any load is applied.
        let trial_outputs = infer_each(&*endpoint, &pool[..model.shapes.len().max(1)]).map_err(|error| {
            error.context("a made-up request failed, so give the shapes or the values of its inputs")
        })?;
        let mut checked = &pool[..model.checked.unwrap_or(DEFAULT_CHECKED).min(pool.len())];
        if !checked.is_empty() && check::deviation(&endpoint.infer_blocking(&pool[0])?, &trial_outputs[0]) > tolerance {
            report.warnings.push(format!("{name} answers the same request in different ways, so it is not checked"));
            checked = &[];
        }
        report.add_hosted_model(model, location, &pool[0]);

        let mut copies = vec![ModelCopy::new(endpoint, checked)?];
        if model.copy_count() > 1 {
            self.load_copies(model, checked, &mut copies, progress)?;
        }
        if (1..copies.len()).any(|index| copies[index - 1].answers_like(&copies[index], tolerance)) {
            let warning = format!("some copies of {name} answer alike, so the check could miss a mix-up of them");
            report.warnings.push(warning);
        }
        Ok(ModelUnderTest { name: name.clone(), request_pool: pool, copies, tolerance })
    }

    /// Loads all copies after the original on several threads, and appends them to `copies` in order.
    fn load_copies(
        &self,
        model: &ModelDefinition,
        checked: &[NamedInputs],
        copies: &mut Vec<ModelCopy>,
        progress: &mut dyn FnMut(&str),
    ) -> Result<()> {
        let file = PerturbableModel::read(&model.path)?;
        let count = model.copy_count();
        let loaded: Mutex<Vec<Option<ModelCopy>>> = Mutex::new((0..count).map(|_| None).collect_small());
        let next_index = AtomicUsize::new(1);
        let loaded_count = AtomicUsize::new(1);
        let load_remaining = || loop {
            let index = next_index.fetch_add(1, Relaxed);
            if index >= count {
                return Ok(());
            }
            let copy = self.load_copy(model, &file, index, checked).map_err(|error| {
                // Leave nothing for the other threads to start.
                next_index.store(count, Relaxed);
                error.context(format_args!("copy {index}"))
            })?;
            loaded.lock()[index] = Some(copy);
            loaded_count.fetch_add(1, Relaxed);
        };
        std::thread::scope(|scope| {
            let mut loaders = Vec::new();
            for _ in 0..MAX_PARALLEL_LOADS.min(count - 1) {
                loaders.push(threads::spawn(scope, Box::new(load_remaining))?);
            }
            let mut shown = 1;
            while !loaders.iter().all(|loader| loader.is_finished()) {
                std::thread::sleep(LOAD_POLL_INTERVAL);
                let done = loaded_count.load(Relaxed);
                if done > shown {
                    progress(&format!("loading {}: {done} of {count} copies", model.name));
                    shown = done;
                }
            }
            threads::join_all(loaders)
        })?;
        for copy in loaded.lock().iter_mut().filter_map(Option::take) {
            copies.push(copy);
        }
        Ok(())
    }

    fn load_copy(
        &self,
        model: &ModelDefinition,
        file: &PerturbableModel,
        index: usize,
        checked: &[NamedInputs],
    ) -> Result<ModelCopy> {
        let name = model.copy_name(index);
        let bytes = file.perturbed(self.scenario.seed.wrapping_add(index as u64));
        let loaded = self.engine()?.load(&name, model.spec_from_bytes(bytes)).wait()?;
        self.loaded_names.lock().push(name);
        ModelCopy::new(Box::new(loaded), checked)
    }
}

impl Drop for ModelSet<'_> {
    fn drop(&mut self) {
        let Some(engine) = self.system.engine() else { return };
        for names in self.loaded_names.get_mut().chunks(MAX_PARALLEL_LOADS) {
            let unloads: Vec<_> = names.iter().map(|name| engine.unload(name)).collect_small();
            for unload in unloads {
                let _ = unload.wait();
            }
        }
    }
}

impl ModelCopy {
    fn new(endpoint: Box<dyn Endpoint>, checked: &[NamedInputs]) -> Result<Self> {
        let reference_outputs = infer_each(&*endpoint, checked)?;
        Ok(Self { endpoint, reference_outputs })
    }

    /// Returns true if the check could not tell the two copies apart on some request.
    fn answers_like(&self, other: &Self, tolerance: f64) -> bool {
        let mut pairs = self.reference_outputs.iter().zip(&other.reference_outputs);
        pairs.any(|(ours, theirs)| check::deviation(ours, theirs) <= tolerance)
    }
}

/// Sends the requests one at a time, and returns the outputs of each.
fn infer_each(endpoint: &dyn Endpoint, requests: &[NamedInputs]) -> Result<Vec<Vec<Tensor>>> {
    requests.iter().map(|request| endpoint.infer_blocking(request)).collect_small()
}
