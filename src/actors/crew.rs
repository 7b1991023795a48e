//! The handles' way in to an engine's actors: its start, its loads and unloads, and its shutdown.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::attic::Attic;
use super::blueprint::Blueprint;
use super::director::Event;
use super::generation::DeviceRecord;
use super::gpus::Gpus;
use super::hosted::Hosted;
use super::keeper::keep;
use super::model::Load;
use super::policy::suits;
use super::reply::{Promise, Reply};
use super::residents::Residents;
use super::shared::{Board, Ending, Routes, Shared};
use super::threads;
use super::verdicts::Verdicts;
use super::watchdog::Deadlines;
use crate::backend::{Account, Diagnostics, HostShare};
use crate::cpu::{CpuBudget, CpuPool};
use crate::error::Result;
use crate::options::{EngineOptions, ModelOptions, SpecSource};
use crate::process::{self, Lifeline, Stage};
use crate::stats::{EngineStats, ShutdownReport};
use crate::telemetry::Trace;

/// The longest that a GPU's model waits for memory on the CPU. The wait must end before the GPU counts as stalled.
const LONGEST_HOST_WAIT: Duration = Duration::from_secs(30);

/// The threads of one engine. No method blocks.
pub struct Crew {
    shared: Arc<Shared>,
    pub lifeline: Arc<Lifeline>,
}

impl Crew {
    /// The reply comes once every device has opened, failed or run out of time.
    pub(crate) fn start(
        settings: EngineOptions,
        diagnostics: Arc<Diagnostics>,
        gpus: Gpus,
        routes: Arc<dyn Routes>,
    ) -> Result<(Self, Arc<Reply<()>>)> {
        let lifeline = Arc::new(Lifeline::new(settings.shutdown_timeout));
        process::enrol(&lifeline)?;
        let cpu_residents = Arc::<Residents>::default();
        let shared = Arc::new(Shared {
            cpu_pool: CpuPool::new(settings.cpu_threads).with_budget(cpu_budget(&settings, cpu_residents.clone())),
            cpu_residents,
            partial_answers: Account::new(HostShare::PartialAnswers.bytes()),
            verdicts: Verdicts::new(settings.cache_dir.as_deref()),
            attic: Attic::new(&settings),
            deadlines: Deadlines::default(),
            board: Mutex::default(),
            director: Mutex::default(),
            ending: Mutex::default(),
            settings,
            diagnostics,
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
        source: SpecSource,
        then: impl FnOnce(Result<()>) + Send + 'static,
    ) {
        let blueprint = Blueprint::new(source);
        let count = replicas.len();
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

fn cpu_budget(settings: &EngineOptions, residents: Arc<Residents>) -> Arc<CpuBudget> {
    let timeout = settings.stall_timeout.map_or(LONGEST_HOST_WAIT, |limit| limit / 2);
    let bytes = settings.memory_budget.or_else(|| HostShare::Cpu.bytes());
    CpuBudget::new(bytes, timeout, move |most_weights| residents.evict_one(most_weights))
}
