//! The model actor. A model is imported, loaded, run and freed here, on a thread that does nothing else.

use std::sync::Arc;

use actix::{Actor, ActorContext, Addr, AsyncContext, Context, Handler};

use super::blueprint::Blueprint;
use super::director::News;
use super::hosted::Seat;
use super::instance::Instance;
use super::lodging::Lodging;
use super::serving::Serving;
use super::shared::Shared;
use super::threads::{LastWord, contain};
use super::trace::Trace;
use super::warming::warm_up_inputs;
use crate::backend::{Device, Lane, RunnerStatus, Site};
use crate::device::Precision;
use crate::error::{Result, ensure};
use crate::process::{self, Renewal};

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
    _last_word: LastWord,
}

impl ModelActor {
    pub fn new(device: Arc<dyn Device>, instance: Arc<Instance>, shared: Arc<Shared>, last_word: LastWord) -> Self {
        Self { serving: None, device, instance, shared, pipelines: 0, runs: 0, _last_word: last_word }
    }

    fn load(&mut self, blueprint: &Arc<Blueprint>, address: Addr<Self>) -> Result<Seat> {
        let (instance, shared) = (self.instance.clone(), self.shared.clone());
        let (model, generation) = (&instance.model, instance.generation.clone());
        let (graph, description) = blueprint.graph(&shared.host, &model.options)?;
        let is_as_known = model.description().is_none_or(|known| known == description);
        ensure!(is_as_known, InvalidModel, "its file holds another network than when the model was registered");
        let preferred = if graph.prefers_f16 { Precision::F16 } else { Precision::F32 };
        let precision = model.options.precision.unwrap_or(preferred);
        let warm_ups = warm_up_inputs(&graph, description.stacking.as_ref().ok(), &model.options.warm_ups)?;

        ensure!(instance.approach_device(), ModelUnavailable, "the load was called off");
        shared.seams.pass(Site::Load)?;
        process::halt_if_exited();
        let _renewal = generation.identity.is_gpu().then(Renewal::begin);
        let runner = self.device.clone().load_for(&|stash| blueprint.keep(stash), graph, precision)?;
        let lease = generation.residents.lease(instance.serial, model.clone(), move || address.do_send(MakeRoom));
        let lodging =
            Lodging::new(runner, lease, blueprint.clone(), self.device.clone(), instance.clone(), shared.clone());
        let lodging =
            &mut self.serving.insert(Serving::new(lodging, description.clone(), instance.clone(), shared)).lodging;
        lodging.settle(Lane::default(), None)?;
        for inputs in warm_ups {
            let shapes: Vec<_> = inputs.iter().map(|input| input.shape().to_vec()).collect();
            let settled = lodging.settle(Lane::default(), Some(&shapes));
            settled
                .and_then(|()| lodging.call(|runner| runner.run(inputs)))
                .map_err(|error| error.context("warming up"))?;
        }
        lodging.publish();
        lodging.serving = true;
        Ok(Seat { instance: instance.serial, generation, description, status: lodging.status.clone() })
    }

    /// Answers one batch. With `more` it may be a new one, and another may be left under way.
    fn step(&mut self, more: bool) {
        let Some(serving) = &mut self.serving else { return };
        if !self.instance.generation.identity.is_gpu() {
            return serving.step(more);
        }
        // While the clocks are kept up, most steps only look for a request, and those are no runs.
        if !serving.has_next() && (!more || self.instance.model.queue.backlog().is_empty()) {
            return;
        }
        let _renewal = Renewal::if_early(&mut self.runs);
        serving.step(more);
        let pipelines = self.device.status().pipelines;
        if std::mem::replace(&mut self.pipelines, pipelines) != pipelines {
            process::renew_hook();
        }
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

/// Frees the model and ends the actor.
pub struct Unload;

super::messages!(Load, Infer, MakeRoom, Unload);

impl Handler<Load> for ModelActor {
    type Result = ();

    fn handle(&mut self, Load { blueprint, span, lazily }: Load, context: &mut Context<Self>) {
        let (identity, address) = (self.instance.generation.identity.clone(), context.address());
        let attempt = || tracing::info_span!("attempt", device = identity.id);
        let mut load = || {
            if lazily {
                return blueprint.describe(&self.shared.host, &self.instance.model.options).map(News::Described);
            }
            let (seat, address) = (self.load(&blueprint, address.clone())?, address.clone());
            Ok(News::Loaded(seat, Arc::new(move || address.do_send(Infer))))
        };
        let loaded = contain(|| span.child(attempt).in_scope(&mut load)).flatten();
        drop((span, blueprint));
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
        self.step(true);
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

    fn handle(&mut self, _: MakeRoom, _: &mut Context<Self>) {
        self.step(false);
        // A dismissed model gives its memory back with the `Unload` that follows.
        if let Some(serving) = self.serving.as_mut().filter(|_| !self.instance.is_dismissed()) {
            serving.lodging.oblige();
            serving.lodging.broken.iter().for_each(|cause| self.instance.fail(cause));
        }
    }
}

impl Handler<Unload> for ModelActor {
    type Result = ();

    fn handle(&mut self, _: Unload, context: &mut Context<Self>) {
        self.step(false);
        process::halt_if_exited();
        let status = self.serving.as_ref().map(|serving| serving.lodging.status.clone());
        self.instance.work();
        let _ = contain(|| self.serving = None);
        self.instance.rest();
        if let Some(status) = status {
            let freed = RunnerStatus { weight_bytes: 0, working_bytes: 0, plans: 0, ..status };
            self.instance.model.update(self.instance.serial, freed);
        }
        self.instance.generation.mirror_memory();
        context.stop();
    }
}
