//! The state that all actors of one engine share with each other and with its handles.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use actix::Recipient;
use parking_lot::Mutex;

use super::messages::EngineMsg;
use crate::backend::{Diagnostics, HostShare, MemoryAccount};
use crate::cpu::{CpuBudget, CpuPool};
use crate::options::EngineOptions;
use crate::registry::{DeviceRecord, GpuSource, HangCache, Replica};
use crate::residency::{MemoryArbiter, ParkedWeights};
use crate::scheduler::{Deadlines, Promise};
use crate::stats::{PassedOver, ShutdownReport};

/// The longest that a GPU's model waits for memory on the CPU, unless a stall timeout is set.
const MAX_CPU_MEMORY_WAIT: Duration = Duration::from_secs(30);

/// The table in which handles find models by name.
pub trait ModelNames: Send + Sync {
    /// Frees the name of `replica`, unless another model or version has it by now.
    fn release(&self, replica: &Replica);
}

pub struct EngineState {
    pub options: EngineOptions,
    pub diagnostics: Arc<Diagnostics>,
    pub gpus: GpuSource,
    pub cpu_pool: CpuPool,
    #[cfg(any(feature = "pictures", feature = "text"))]
    pub task_workers: Arc<super::task_workers::TaskWorkers>,
    /// The CPU's supervisor shares its arbiter, unlike a GPU's. A GPU's model may need to evict the CPU's models, for the
    /// nodes that it runs on the CPU.
    pub cpu_arbiter: Arc<MemoryArbiter>,
    /// Bounds the outputs of split requests that are still running.
    pub partial_answers: Arc<MemoryAccount>,
    pub names: Arc<dyn ModelNames>,
    pub deadlines: Deadlines,
    pub hang_cache: HangCache,
    pub parked: Arc<ParkedWeights>,
    pub published: Mutex<PublishedState>,
    /// `None` once the engine supervisor has been told to stop, so that no load can arrive after that.
    pub supervisor: Mutex<Option<Recipient<EngineMsg>>>,
    pub shutdown: Mutex<ShutdownState>,
    stops_runs: AtomicBool,
}

/// What the engine supervisor writes for `stats()` to read.
#[derive(Clone, Default)]
pub struct PublishedState {
    pub devices: Vec<DeviceRecord>,
    pub passed_over: Vec<PassedOver>,
    pub stuck_threads: usize,
}

pub enum ShutdownState {
    /// The calls that wait for the report.
    Pending(Vec<Promise<ShutdownReport>>),
    Reported(ShutdownReport),
}

impl EngineState {
    pub fn new(
        options: EngineOptions,
        diagnostics: Arc<Diagnostics>,
        gpus: GpuSource,
        names: Arc<dyn ModelNames>,
    ) -> Arc<Self> {
        let cpu_arbiter = Arc::<MemoryArbiter>::default();
        let cpu_budget = cpu_budget(&options, cpu_arbiter.clone());
        let cpu_pool = CpuPool::new(options.cpu_threads).with_budget(cpu_budget);
        Arc::new(Self {
            #[cfg(any(feature = "pictures", feature = "text"))]
            task_workers: super::task_workers::TaskWorkers::new(cpu_pool.threads()),
            cpu_pool,
            cpu_arbiter,
            partial_answers: MemoryAccount::new(HostShare::PartialAnswers.bytes()),
            deadlines: Deadlines::default(),
            hang_cache: HangCache::new(options.cache_dir.as_deref()),
            parked: ParkedWeights::new(&options, diagnostics.clone()),
            published: Mutex::default(),
            supervisor: Mutex::default(),
            shutdown: Mutex::new(ShutdownState::Pending(Vec::new())),
            stops_runs: AtomicBool::new(false),
            options,
            diagnostics,
            gpus,
            names,
        })
    }

    /// Has every run stop at its next checkpoint or time slice, because it holds up the shutdown.
    pub fn stop_runs(&self) {
        self.stops_runs.store(true, Ordering::Relaxed);
    }

    pub fn stops_runs(&self) -> bool {
        self.stops_runs.load(Ordering::Relaxed)
    }

    /// Updates the CPU's gauges, after a GPU's model or a sequence has changed what it holds there.
    pub fn update_cpu_memory_gauges(&self) {
        let published = self.published.lock();
        let cpu = published.devices.iter().find(|device| !device.info.is_gpu());
        let session = cpu.and_then(|cpu| cpu.session.clone());
        drop(published);
        if let Some(session) = session {
            session.update_memory_gauges();
        }
    }
}

fn cpu_budget(options: &EngineOptions, arbiter: Arc<MemoryArbiter>) -> Arc<CpuBudget> {
    let timeout = options.stall_timeout.map_or(MAX_CPU_MEMORY_WAIT, |limit| limit / 2);
    let bytes = options.memory_budget.or_else(|| HostShare::Cpu.bytes());
    CpuBudget::new(bytes, timeout, move |max_weight_bytes| arbiter.evict_one(max_weight_bytes))
}
