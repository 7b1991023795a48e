//! The model actor. A model is imported, loaded, run and freed here, on a thread that does nothing else.

use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::{Actor, ActorContext, Addr, AsyncContext, Context, Handler};

use super::blueprint::Blueprint;
use super::director::News;
use super::hosted::Seat;
use super::instance::Instance;
use super::lodging::Lodging;
use super::serving::Serving;
use super::shared::Shared;
use super::threads::LastWord;
use super::warming::warm_up_inputs;
use super::watchdog::Alarm;
use crate::backend::{Device, FaultSite, HostMemory, IoSlot, RunnerStatus};
use crate::error::{Result, ensure};
use crate::process::catch_panic;
use crate::process::{self, Renewal};
use crate::telemetry::Trace;

/// A model that has not run for this long gives its working memory on the host back to the system.
const IDLE_TIME: Duration = Duration::from_secs(3);

/// The actor is not `Send`, because its runner is not. Fields drop in this order, also in an unwind.
///
/// A device can go to another thread:
///
/// ```
/// fn send(it: Box<dyn vkserve::testing::backend::Device>) {
///     std::thread::spawn(move || drop(it));
/// }
/// ```
///
/// but a runner cannot:
///
/// ```compile_fail,E0277
/// fn send(it: Box<dyn vkserve::testing::backend::Runner>) {
///     std::thread::spawn(move || drop(it));
/// }
/// ```
pub struct ModelActor {
    serving: Option<Serving>,
    /// The lease. The supervisor keeps a reference of its own until this thread has been joined.
    device: Arc<dyn Device>,
    instance: Arc<Instance>,
    shared: Arc<Shared>,
    /// The device's pipelines after this actor's latest run.
    pipelines: usize,
    runs: u8,
    /// Set while the model holds working memory on the host. It is left set between runs, so a run costs no timer.
    idle_check: Option<Alarm>,
    last_run: Instant,
    _last_word: LastWord,
}

impl ModelActor {
    pub fn new(device: Arc<dyn Device>, instance: Arc<Instance>, shared: Arc<Shared>, last_word: LastWord) -> Self {
        Self {
            serving: None,
            device,
            instance,
            shared,
            pipelines: 0,
            runs: 0,
            idle_check: None,
            last_run: Instant::now(),
            _last_word: last_word,
        }
    }

    fn load(&mut self, blueprint: &Arc<Blueprint>, address: Addr<Self>) -> Result<Seat> {
        let instance = self.instance.clone();
        let shared = self.shared.clone();
        let model = &instance.model;
        let generation = instance.generation.clone();
        let (graph, description) = blueprint.graph(&shared.cpu_pool, &model.options)?;
        let is_as_known = model.description().is_none_or(|known| known == description);
        ensure!(is_as_known, InvalidModel, "its file holds another network than when the model was registered");
        let warm_ups = warm_up_inputs(&graph, description.stacking.as_ref().ok(), &model.options.warm_ups)?;

        ensure!(instance.approach_device(), ModelUnavailable, "the load was called off");
        shared.diagnostics.faults.check(FaultSite::Load)?;
        process::halt_if_exited();
        let _renewal = generation.identity.is_gpu().then(Renewal::begin);
        let runner = self.device.clone().load_for(
            &|packed_model| blueprint.keep(packed_model),
            graph,
            model.options.precision,
        )?;
        let lease = generation.residents.lease(instance.serial, model.clone(), move || address.do_send(MakeRoom));
        let lodging =
            Lodging::new(runner, lease, blueprint.clone(), self.device.clone(), instance.clone(), shared.clone());
        let lodging =
            &mut self.serving.insert(Serving::new(lodging, description.clone(), instance.clone(), shared)).lodging;
        lodging.settle(IoSlot::default(), None)?;
        for inputs in warm_ups {
            lodging.warm_up(inputs).map_err(|error| error.context("warming up"))?;
        }
        lodging.publish();
        lodging.serving = true;
        Ok(Seat { instance: instance.serial, generation, description, status: lodging.status.clone() })
    }

    /// Answers one batch. With `more` it may be a new one, and another may be left under way. Says whether the
    /// model may have run.
    fn step(&mut self, more: bool) -> bool {
        let Some(serving) = &mut self.serving else { return false };
        if !self.instance.generation.identity.is_gpu() {
            serving.step(more);
            return true;
        }
        // While the clocks are kept up, most steps only look for a request, and those are no runs.
        if !serving.has_next() && (!more || self.instance.model.queue.backlog().is_empty()) {
            return false;
        }
        let _renewal = Renewal::if_early(&mut self.runs);
        serving.step(more);
        let pipelines = self.device.status().pipelines;
        if std::mem::replace(&mut self.pipelines, pipelines) != pipelines {
            process::renew_hook();
        }
        true
    }

    /// Has the actor look later whether the model is idle, if it holds working memory on the host.
    fn note_run(&mut self, context: &Context<Self>) {
        if self.serving.as_ref().is_some_and(|serving| serving.lodging.status.host_memory.bytes > 0) {
            self.last_run = Instant::now();
            if self.idle_check.is_none() {
                self.check_idle_later(context);
            }
        }
    }

    fn check_idle_later(&mut self, context: &Context<Self>) {
        let address = context.address();
        self.idle_check = Some(self.shared.deadlines.set(self.idle_from(), move || address.do_send(CheckIdle)));
    }

    fn idle_from(&self) -> Instant {
        process::deadline(self.last_run, self.shared.diagnostics.overrides.idle_time.unwrap_or(IDLE_TIME))
    }

    fn has_next(&self) -> bool {
        self.serving.as_ref().is_some_and(Serving::has_next)
    }
}

impl Actor for ModelActor {
    type Context = Context<Self>;
}

/// Imports and loads the model, and reports how that went.
pub struct Load {
    pub blueprint: Arc<Blueprint>,
    pub span: Trace,
    /// Only describe it: it is loaded at its first request.
    pub lazily: bool,
}

/// Answers one batch from the queue.
struct Infer;

/// Another model waits for this one's memory.
struct MakeRoom;

/// The model may have been idle for long enough to give its working memory back.
struct CheckIdle;

/// Frees the model and ends the actor.
pub struct Unload;

super::messages!(Load, Infer, MakeRoom, CheckIdle, Unload);

impl Handler<Load> for ModelActor {
    type Result = ();

    fn handle(&mut self, Load { blueprint, span, lazily }: Load, context: &mut Context<Self>) {
        let identity = self.instance.generation.identity.clone();
        let address = context.address();
        let attempt = || tracing::info_span!("attempt", device = identity.id);
        let mut load = || {
            if lazily {
                return blueprint.describe(&self.shared.cpu_pool, &self.instance.model.options).map(News::Described);
            }
            let seat = self.load(&blueprint, address.clone())?;
            let address = address.clone();
            Ok(News::Loaded(seat, Arc::new(move || address.do_send(Infer))))
        };
        let loaded = catch_panic(|| span.child(attempt).in_scope(&mut load)).flatten();
        drop((span, blueprint));
        self.note_run(context);
        self.instance.generation.mirror_memory();
        self.instance.report(match loaded {
            Ok(news) => news,
            Err(error) if self.instance.reached_device() => News::Failed(self.instance.diagnose(error, &*self.device)),
            Err(error) => News::Failed(error),
        });
    }
}

impl Handler<Infer> for ModelActor {
    type Result = ();

    fn handle(&mut self, _: Infer, context: &mut Context<Self>) {
        if self.step(true) {
            self.note_run(context);
        }
        let lingers = || !self.instance.is_dismissed() && self.serving.as_ref().is_some_and(Serving::linger);
        if self.has_next() || lingers() {
            context.address().do_send(Infer);
        } else if !self.instance.is_dismissed() {
            // A dismissed actor would ring for itself until its `Unload` came. Its successor listens anew.
            self.instance.model.queue.listen();
        }
    }
}

impl Handler<MakeRoom> for ModelActor {
    type Result = ();

    fn handle(&mut self, _: MakeRoom, context: &mut Context<Self>) {
        if self.step(false) {
            self.note_run(context);
        }
        // A dismissed model gives its memory back with the `Unload` that follows.
        if let Some(serving) = self.serving.as_mut().filter(|_| !self.instance.is_dismissed()) {
            serving.lodging.oblige();
            serving.lodging.broken.iter().for_each(|cause| self.instance.fail(cause));
        }
    }
}

impl Handler<CheckIdle> for ModelActor {
    type Result = ();

    fn handle(&mut self, _: CheckIdle, context: &mut Context<Self>) {
        if Instant::now() < self.idle_from() {
            return self.check_idle_later(context);
        }
        self.idle_check = None;
        if let Some(serving) = &mut self.serving {
            serving.lodging.trim();
        }
    }
}

impl Handler<Unload> for ModelActor {
    type Result = ();

    fn handle(&mut self, _: Unload, context: &mut Context<Self>) {
        self.step(false);
        process::halt_if_exited();
        self.idle_check = None;
        self.serving.iter_mut().for_each(|serving| serving.lodging.trim());
        let status = self.serving.as_ref().map(|serving| serving.lodging.status.clone());
        self.instance.work();
        let _ = catch_panic(|| self.serving = None);
        self.instance.rest();
        if let Some(status) = status {
            let host_memory = HostMemory::default();
            let freed = RunnerStatus { weight_bytes: 0, working_bytes: 0, host_memory, plans: 0, ..status };
            self.instance.model.update(self.instance.serial, freed);
        }
        self.instance.generation.mirror_memory();
        context.stop();
    }
}
