//! Loads a scenario's models, with a pool of requests for each and the answers that some of them get alone.

use std::collections::HashMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use parking_lot::Mutex;

use super::copies::Original;
use super::endpoint::{Endpoint, Request, Terms, wait};
use super::host::{Host, Opened, Place};
use super::plan::{ModelPlan, Plan};
use super::{Inputs, Report, check, pool, spawn};
use crate::error::error;
use crate::{Engine, Model, ModelSpec, Precision, Result, Tensor};

/// A copy's file exists only while it loads, so this bounds the memory that the files take.
const LOADS_AT_ONCE: usize = 12;
/// How many requests of a pool are checked, unless the scenario says otherwise.
const CHECKED: usize = 4;

/// The models that get traffic. Dropping it unloads them.
pub struct Fleet<'a> {
    pub host: &'a dyn Host,
    pub plan: &'a Plan,
    inputs: &'a Inputs,
    pub models: HashMap<&'a str, Hosted>,
    loaded: Mutex<Vec<String>>,
}

pub struct Hosted {
    /// Requests are drawn from here, so that sending one copies nothing.
    pub pool: Vec<Request>,
    pub copies: Vec<Instance>,
    pub tolerance: f64,
}

pub struct Instance {
    pub endpoint: Box<dyn Endpoint>,
    /// Its answers to the first requests of the pool, one at a time and just after its load.
    pub solo: Vec<Vec<Tensor>>,
}

/// What the engine calls a copy of a model.
pub fn copy_name(model: &str, copy: usize) -> String {
    if copy == 0 { model.to_owned() } else { format!("{model}#{copy}") }
}

impl<'a> Fleet<'a> {
    pub fn load(
        host: &'a dyn Host,
        plan: &'a Plan,
        inputs: &'a Inputs,
        report: &mut Report,
        progress: &mut dyn FnMut(&str),
    ) -> Result<Self> {
        let mut fleet = Self { host, plan, inputs, models: HashMap::new(), loaded: Mutex::default() };
        if plan.models.iter().any(|model| model.copies() > 1) || plan.phases.iter().any(|it| !it.churn.is_empty()) {
            fleet.engine()?;
        }
        let start = Instant::now();
        let mut signatures = Vec::new();
        for model in &plan.models {
            if !plan.traffic().any(|traffic| traffic.models.contains(&model.name)) {
                continue;
            }
            progress(&format!("loading {}", model.name));
            let in_model = |error: crate::Error| error.context(format_args!("model \"{}\"", model.name));
            let first = host.open(model).map_err(in_model)?;
            fleet.loaded.lock().push(model.name.clone());
            signatures.extend_from_slice(&first.inputs);
            let hosted = fleet.host(model, first, report, progress).map_err(in_model)?;
            fleet.models.insert(&model.name, hosted);
        }
        pool::check_shared(inputs, &signatures)?;
        report.load_seconds = start.elapsed().as_secs_f64();
        Ok(fleet)
    }

    /// Loads a model that gets no traffic, calls it once, and unloads it.
    pub fn cycle(&self, model: &ModelPlan) -> Result<()> {
        let loaded = self.engine()?.load(&model.name, model.original()).wait()?;
        let request = pool::request(model, self.inputs, loaded.inputs(), 0, self.plan.seed);
        let answer = request.and_then(|request| ask(&loaded, &request));
        self.engine()?.unload(&model.name).wait()?;
        answer.map(drop)
    }

    fn engine(&self) -> Result<&'a Engine> {
        self.host.engine().ok_or_else(|| error!(Unsupported, "copies and churn need an engine, and not a server"))
    }

    fn load_one(&self, name: String, spec: ModelSpec) -> Result<Model> {
        let model = self.engine()?.load(&name, spec).wait()?;
        self.loaded.lock().push(name);
        Ok(model)
    }

    fn host(
        &self,
        plan: &ModelPlan,
        first: Opened,
        report: &mut Report,
        progress: &mut dyn FnMut(&str),
    ) -> Result<Hosted> {
        let name = &plan.name;
        let Opened { endpoint: first, inputs, place } = first;
        let pool = pool::fill(plan, self.inputs, &inputs, self.plan.seed)?;
        report.warnings.extend(pool::guessed_axis(plan, self.inputs, &inputs, &pool[0]));
        // A server does not tell its precision.
        let precision = if let Place::Engine(stats) = &place { Some(stats.precision) } else { plan.precision() };
        let tolerance = plan.tolerance.unwrap_or_else(|| check::tolerance(precision.unwrap_or(Precision::F16)));

        // Every shape is tried, so that one that the model refuses is an error now.
        let tried = pool.iter().take(plan.shapes.len().max(1)).map(|request| ask(&*first, request));
        let tried = tried.collect::<Result<Vec<_>>>().map_err(|error| {
            error.context("a made-up request failed, so give the shapes or the values of its inputs")
        })?;
        let mut checked = &pool[..plan.checked.unwrap_or(CHECKED).min(pool.len())];
        if !checked.is_empty() && check::deviation(&ask(&*first, &pool[0])?, &tried[0]) > tolerance {
            report.warnings.push(format!("{name} answers the same request in different ways, so it is not checked"));
            checked = &[];
        }
        report.describe(plan, place, &pool[0]);

        let mut copies = vec![Instance::new(first, checked)?];
        if plan.copies() > 1 {
            copies.extend(self.load_copies(plan, checked, progress)?);
        }
        let alike = |pair: &[Instance]| {
            pair[0].solo.iter().zip(&pair[1].solo).any(|(one, other)| check::deviation(one, other) <= tolerance)
        };
        if copies.windows(2).any(alike) {
            report
                .warnings
                .push(format!("some copies of {name} answer alike, so the check could miss a mix-up of them"));
        }
        Ok(Hosted { pool, copies, tolerance })
    }

    /// All but the first, in order.
    fn load_copies(
        &self,
        plan: &ModelPlan,
        checked: &[Request],
        progress: &mut dyn FnMut(&str),
    ) -> Result<Vec<Instance>> {
        let original = Original::read(&plan.path)?;
        let count = plan.copies();
        let next = AtomicUsize::new(1);
        let load = |copy: usize| {
            let spec = plan.options.apply(ModelSpec::bytes(original.copy(self.plan.seed.wrapping_add(copy as u64))));
            let instance =
                self.load_one(copy_name(&plan.name, copy), spec).and_then(|it| Instance::new(Box::new(it), checked));
            Ok((copy, instance.map_err(|error| error.context(format_args!("copy {copy}")))?))
        };
        let mut copies = std::thread::scope(|scope| {
            // After a failure the receiver is gone, which stops the other threads.
            let (sender, receiver) = flume::unbounded();
            for _ in 0..LOADS_AT_ONCE.min(count - 1) {
                let sender = sender.clone();
                let next = &next;
                let load = &load;
                let copies =
                    std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(move |&copy| copy < count);
                spawn(scope, move || copies.map(load).all(|loaded| sender.send(loaded).is_ok()))?;
            }
            drop(sender);
            let mut show = |done: usize| progress(&format!("loading {}: {done} of {count} copies", plan.name));
            receiver.into_iter().zip(2..).map(|(loaded, done)| (loaded, show(done)).0).collect::<Result<Vec<_>>>()
        })?;
        copies.sort_by_key(|(copy, _)| *copy);
        Ok(copies.into_iter().map(|(_, instance)| instance).collect())
    }
}

impl Drop for Fleet<'_> {
    fn drop(&mut self) {
        let Some(engine) = self.host.engine() else { return };
        for names in self.loaded.get_mut().chunks(LOADS_AT_ONCE) {
            let unloads: Vec<_> = names.iter().map(|name| engine.unload(name)).collect();
            unloads.into_iter().for_each(|unload| drop(unload.wait()));
        }
    }
}

impl Instance {
    fn new(endpoint: Box<dyn Endpoint>, checked: &[Request]) -> Result<Self> {
        let solo = checked.iter().map(|request| ask(&*endpoint, request)).collect::<Result<_>>()?;
        Ok(Self { endpoint, solo })
    }
}

fn ask(model: &dyn Endpoint, request: &Request) -> Result<Vec<Tensor>> {
    wait(model.send(request, Terms::default()))
}
