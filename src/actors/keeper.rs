//! An engine's first and last thread, and the handles' way in to its actors.
//!
//! The keeper starts the actors and sleeps on the engine's lifeline. So asking an engine to stop takes no more than a
//! condition variable, which is safe inside `exit` and in a thread-local destructor, where waking an executor is not.

use std::sync::Arc;

use actix::{Actor, Addr};
use actix_rt::System;
use parking_lot::Mutex;

use super::attic::Attic;
use super::blueprint::Blueprint;
use super::director::{Director, Event};
use super::generation::DeviceRecord;
use super::gpus::Gpus;
use super::hosted::Hosted;
use super::model::Load;
use super::policy::suits;
use super::reply::{Promise, Reply};
use super::threads::{self, Thread};
use super::trace::Trace;
use super::verdicts::Verdicts;
use super::watchdog::Deadlines;
use crate::backend::{Object, Seams};
use crate::cpu::Host;
use crate::error::Result;
use crate::options::{ModelOptions, Settings, Source};
use crate::process::{self, Lifeline, Stage};
use crate::stats::{EngineStats, PassedOver, ShutdownReport};

/// The table in which handles find models by name.
pub trait Routes: Send + Sync {
    /// Frees the name of `model`, unless another model or version has it by now.
    fn remove(&self, model: &Hosted);
}

/// What all the threads of one engine share.
pub struct Shared {
    pub settings: Settings,
    pub seams: Arc<Seams>,
    pub gpus: Gpus,
    pub host: Host,
    pub routes: Arc<dyn Routes>,
    pub deadlines: Deadlines,
    pub verdicts: Verdicts,
    pub attic: Arc<Attic>,
    /// Written by the director, and read by `stats()`.
    pub board: Mutex<Board>,
    /// `None` once the director has been told to stop, so that no order can arrive after that one.
    director: Mutex<Option<Addr<Director>>>,
    ending: Mutex<Ending>,
}

#[derive(Clone, Default)]
pub struct Board {
    pub devices: Vec<DeviceRecord>,
    pub passed_over: Vec<PassedOver>,
    pub stuck_threads: usize,
}

#[derive(Default)]
struct Ending {
    report: Option<ShutdownReport>,
    waiters: Vec<Promise<ShutdownReport>>,
}

/// The threads of one engine. No method blocks.
pub struct Crew {
    shared: Arc<Shared>,
    pub lifeline: Arc<Lifeline>,
}

impl Crew {
    /// The reply comes once every device has opened, failed or run out of time.
    pub(crate) fn start(
        settings: Settings,
        seams: Arc<Seams>,
        gpus: Gpus,
        routes: Arc<dyn Routes>,
    ) -> Result<(Self, Arc<Reply<()>>)> {
        let lifeline = Arc::new(Lifeline::new(settings.shutdown_timeout));
        process::enrol(&lifeline)?;
        let shared = Arc::new(Shared {
            host: Host::new(settings.cpu_threads),
            verdicts: Verdicts::new(settings.cache_dir.as_deref()),
            attic: Attic::new(&settings),
            deadlines: Deadlines::default(),
            board: Mutex::default(),
            director: Mutex::default(),
            ending: Mutex::default(),
            settings,
            seams,
            gpus,
            routes,
        });
        let (started, reply) = Promise::new();
        let own = (shared.clone(), lifeline.clone());
        let keeper = threads::spawn("keeper", move || keep(own.0, &own.1, started));
        lifeline.set_keeper(keeper.inspect_err(|_| lifeline.advance(Stage::Finished))?);
        Ok((Self { shared, lifeline }, reply))
    }

    pub fn deadlines(&self) -> &Deadlines {
        &self.shared.deadlines
    }

    /// How many replicas a model gets: one for each GPU that suits it at most.
    pub(crate) fn replicas(&self, options: &ModelOptions) -> usize {
        let board = self.shared.board.lock();
        let adapters = board.devices.iter().filter_map(|device| device.identity.adapter.as_ref());
        options.replicas.min(adapters.filter(|adapter| suits(&options.device, adapter)).count()).max(1)
    }

    /// Calls `then` once each of `replicas` has loaded or failed.
    pub(crate) fn load(
        &self,
        replicas: &[Arc<Hosted>],
        source: Source,
        then: impl FnOnce(Result<()>) + Send + 'static,
    ) {
        let (blueprint, count) = (Blueprint::new(source), replicas.len());
        for (model, loaded) in replicas.iter().zip(Promise::all(count, then)) {
            if count < model.options.replicas {
                model.detour(format!("it has {count} of {} replicas, for want of GPUs", model.options.replicas));
            }
            let span = Trace::new(tracing::info_span!("load", model = model.name));
            let load = Load { blueprint: blueprint.clone(), span, lazily: model.options.lazy };
            self.order(Event::Load(model.clone(), load, loaded));
        }
    }

    /// Calls `then` once the memory of all `replicas` is free.
    pub fn unload(&self, replicas: &[Arc<Hosted>], then: impl FnOnce(Result<()>) + Send + 'static) {
        for (model, unloaded) in replicas.iter().zip(Promise::all(replicas.len(), then)) {
            self.order(Event::Unload(model.serial, unloaded));
        }
    }

    pub fn shutdown(&self) -> Arc<Reply<ShutdownReport>> {
        let (ended, reply) = Promise::new();
        match &mut *self.shared.ending.lock() {
            Ending { report: Some(report), .. } => ended.keep(Ok(report.clone())),
            Ending { waiters, .. } => waiters.push(ended),
        }
        self.lifeline.advance(Stage::Stopping);
        reply
    }

    /// All but the models and the health.
    pub fn stats(&self) -> EngineStats {
        let Board { devices, passed_over, stuck_threads } = self.shared.board.lock().clone();
        let devices = devices.iter().map(DeviceRecord::stats).collect();
        let (parked_bytes, spilled_bytes) = self.shared.attic.bytes();
        EngineStats { devices, passed_over, parked_bytes, spilled_bytes, stuck_threads, ..EngineStats::default() }
    }

    pub fn forget_hangs(&self) -> Result<()> {
        self.shared.verdicts.clear()
    }

    /// After the director has been told to stop an order is dropped, outside the lock, and its promise answers `Stopped`.
    fn order(&self, event: Event) {
        if let Some(director) = &*self.shared.director.lock() {
            director.do_send(event);
        }
    }
}

fn keep(shared: Arc<Shared>, lifeline: &Lifeline, started: Promise<()>) {
    let live = shared.seams.track(Object::Thread);
    let ((address_sender, address), (report_sender, report)) = (flume::bounded(1), flume::bounded(1));
    let own = shared.clone();
    let director = Thread::plain("director", &shared.seams, move || direct(&own, &address_sender, report_sender));
    let director = match director.and_then(|thread| Ok((thread, address.recv().map_err(|_| super::stopped())??))) {
        Ok((thread, address)) => {
            *shared.director.lock() = Some(address.clone());
            address.do_send(Event::Start(started));
            Some(thread)
        }
        Err(error) => {
            started.keep(Err(error));
            None
        }
    };

    lifeline.wait_for_stop();
    shared.director.lock().take().iter().for_each(|director| director.do_send(Event::Stop));
    let report = report.recv().unwrap_or_default();
    // The director stays until the stuck threads are back, to join them. They may be using the CPU's workers too.
    let stuck = report.stuck_threads > 0;
    if stuck {
        publish(&shared, report.clone());
        lifeline.advance(Stage::Reported);
    }
    director.into_iter().for_each(Thread::join);
    shared.host.stop();
    drop(live);
    if !stuck {
        publish(&shared, report);
    }
    drop(shared);
    lifeline.advance(Stage::Finished);
}

/// The director's thread. The actix system lives here, since one cannot be started inside a host's own runtime.
fn direct(
    shared: &Arc<Shared>,
    address: &flume::Sender<Result<Addr<Director>>>,
    report: flume::Sender<ShutdownReport>,
) {
    let run = || {
        let runtime = threads::runtime().map_err(threads::refused)?;
        System::with_tokio_rt(|| runtime).block_on(async {
            let watchdog = shared.deadlines.watch(&shared.seams)?;
            let (running, ended) = flume::bounded::<()>(1);
            let _ =
                address.send(Ok(Director::create(|context| Director::new(shared.clone(), context, report, running))));
            let _ = ended.recv_async().await;
            watchdog.join();
            Ok(())
        })
    };
    if let Err(error) = run() {
        let _ = address.send(Err(error));
    }
}

fn publish(shared: &Shared, mut report: ShutdownReport) {
    report.live = shared.seams.live().into_iter().map(|(object, count)| (format!("{object:?}"), count)).collect();
    let ending = Ending { report: Some(report.clone()), waiters: Vec::new() };
    let waiters = std::mem::replace(&mut *shared.ending.lock(), ending).waiters;
    waiters.into_iter().for_each(|waiter| waiter.keep(Ok(report.clone())));
}
