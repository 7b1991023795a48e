//! The model actor. A model is imported, loaded, run and freed here, on a thread that does nothing else.

use std::sync::Arc;
use std::time::Instant;

use actix::{Actor, ActorContext, AsyncContext, Context, Handler};
use parking_lot::Mutex;
use tracing::debug_span;

use super::director::News;
use super::hosted::{Description, Seat};
use super::instance::Instance;
use super::keeper::Shared;
use super::queue::Request;
use super::threads::{LastWord, contain};
use super::trace::Trace;
use crate::backend::{Device, Runner, RunnerStatus, Site};
use crate::cpu::Host;
use crate::device::Precision;
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::graph::{Graph, Op};
use crate::optimize::optimize;
use crate::options::{ModelOptions, Source};
use crate::process::Renewal;
use crate::tensor::Tensor;
use crate::{format, process};

/// What a model is made from. The first actor to import it leaves the graph here, so that a fallback or a restart
/// serves the same model even if its file has changed or gone.
pub struct Blueprint(Mutex<Form>);

#[derive(Clone)]
enum Form {
    Source(Source),
    Graph(Arc<Graph>),
}

impl Blueprint {
    pub fn new(source: Source) -> Arc<Self> {
        Arc::new(Self(Mutex::new(Form::Source(source))))
    }

    fn graph(&self, host: &Host, options: &ModelOptions) -> Result<Arc<Graph>> {
        let evaluate = |op: &Op, inputs: &[Option<Tensor>]| host.evaluate(op, inputs);
        let form = self.0.lock().clone();
        let imported = match form {
            Form::Graph(graph) => return Ok(graph),
            Form::Source(source) => format::read(source, &options.outputs, &evaluate)?,
        };
        let adapted = format::adapt(imported, &options.pictures, &options.poolings, &evaluate)?;
        let graph = Arc::new(optimize(adapted, &evaluate)?);
        let mut form = self.0.lock();
        if let Form::Graph(earlier) = &*form {
            return Ok(earlier.clone());
        }
        *form = Form::Graph(graph.clone());
        Ok(graph)
    }
}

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
    runner: Option<Box<dyn Runner>>,
    /// The lease. The supervisor keeps a reference of its own until this thread has been joined.
    device: Arc<dyn Device>,
    instance: Arc<Instance>,
    shared: Arc<Shared>,
    /// The runner's status as last published.
    status: Option<RunnerStatus>,
    /// The device's pipelines after this actor's latest run.
    pipelines: usize,
    runs: u8,
    _last_word: LastWord,
}

impl ModelActor {
    pub fn new(device: Arc<dyn Device>, instance: Arc<Instance>, shared: Arc<Shared>, last_word: LastWord) -> Self {
        Self { runner: None, device, instance, shared, status: None, pipelines: 0, runs: 0, _last_word: last_word }
    }

    fn load(&mut self, blueprint: &Blueprint) -> Result<Seat> {
        let graph = blueprint.graph(&self.shared.host, &self.instance.model.options)?;
        let description = Arc::new(Description::of(&graph));
        let preferred = if graph.prefers_f16 { Precision::F16 } else { Precision::F32 };
        let precision = self.instance.model.options.precision.unwrap_or(preferred);

        ensure!(self.instance.approach_device(), ModelUnavailable, "the load was called off");
        self.shared.seams.pass(Site::Load)?;
        process::halt_if_exited();
        let _renewal = self.instance.generation.identity.is_gpu().then(Renewal::begin);
        let status = self.runner.insert(self.device.clone().load(graph, precision)?).status();
        self.status = Some(status.clone());
        Ok(Seat { instance: self.instance.serial, generation: self.instance.generation.clone(), description, status })
    }

    fn serve(&mut self, Request { inputs, ticket, span, waiting }: Request) {
        drop(waiting);
        let start = Instant::now();
        let ran = contain(|| span.child(|| debug_span!("run")).in_scope(|| self.run(inputs)));
        self.instance.rest();
        self.instance.model.meters.time(start - ticket.made, start.elapsed());
        drop(span);

        let panicked = ran.is_err();
        let answer = ran.flatten().map_err(|error| self.diagnose(error));
        if let Err(error) = &answer
            && (panicked || error.kind() == ErrorKind::DeviceLost)
        {
            self.instance.dismiss();
            self.instance.model.unseat(self.instance.serial, error);
            self.instance.report(News::Failed(error.clone()));
        }
        ticket.answer(answer);
        self.instance.forget_request();
    }

    fn run(&mut self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        self.shared.seams.pass(Site::Run)?;
        process::halt_if_exited();
        let _renewal = self.instance.generation.identity.is_gpu().then(|| Renewal::if_early(&mut self.runs));
        let runner = self.runner.as_mut().ok_or_else(|| error!(Internal, "the model has no runner"))?;
        let outputs = runner.run(inputs);

        let status = runner.status();
        if self.status.as_ref() != Some(&status) {
            self.status = Some(status.clone());
            self.instance.model.update(self.instance.serial, status);
            self.instance.generation.mirror_memory();
        }
        if self.instance.generation.identity.is_gpu() {
            let pipelines = self.device.status().pipelines;
            if std::mem::replace(&mut self.pipelines, pipelines) != pipelines {
                process::renew_hook();
            }
        }
        outputs
    }

    /// A failure that leaves the device lost is a `DeviceLost`, whatever the back end called it.
    fn diagnose(&self, error: Error) -> Error {
        if error.kind() != ErrorKind::DeviceLost && !self.device.status().lost {
            return error;
        }
        self.instance.generation.mark_lost();
        Error::new(ErrorKind::DeviceLost, error.to_string())
    }
}

impl Actor for ModelActor {
    type Context = Context<Self>;
}

/// Imports and loads the model, and reports how that went.
pub struct Load {
    pub blueprint: Arc<Blueprint>,
    pub span: Trace,
}

/// Serves one request from the queue.
pub struct Infer;

/// Frees the model and ends the actor.
pub struct Unload;

super::messages!(Load, Infer, Unload);

impl Handler<Load> for ModelActor {
    type Result = ();

    fn handle(&mut self, Load { blueprint, span }: Load, context: &mut Context<Self>) {
        let identity = self.instance.generation.identity.clone();
        let attempt = || tracing::info_span!("attempt", device = identity.id);
        let loaded = contain(|| span.child(attempt).in_scope(|| self.load(&blueprint))).flatten();
        drop((span, blueprint));
        self.instance.generation.mirror_memory();
        self.instance.report(match loaded {
            Ok(seat) => News::Loaded(seat, context.address()),
            Err(error) if self.instance.reached_device() => News::Failed(self.diagnose(error)),
            Err(error) => News::Failed(error),
        });
    }
}

impl Handler<Infer> for ModelActor {
    type Result = ();

    fn handle(&mut self, _: Infer, _: &mut Context<Self>) {
        if let Some(request) = self.instance.take_request() {
            self.serve(request);
        }
        // Otherwise a dismissed actor would ring for itself until its `Unload` came. Its successor listens anew.
        if !self.instance.is_dismissed() {
            self.instance.model.queue.listen();
        }
    }
}

impl Handler<Unload> for ModelActor {
    type Result = ();

    fn handle(&mut self, _: Unload, context: &mut Context<Self>) {
        process::halt_if_exited();
        self.instance.work(None);
        let _ = contain(|| self.runner = None);
        self.instance.rest();
        if let Some(status) = self.status.take() {
            let freed = RunnerStatus { weight_bytes: 0, working_bytes: 0, plans: 0, ..status };
            self.instance.model.update(self.instance.serial, freed);
        }
        self.instance.generation.mirror_memory();
        context.stop();
    }
}
