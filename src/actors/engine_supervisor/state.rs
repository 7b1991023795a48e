//! The engine supervisor's state, and the helpers that all its handlers use.

use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::Recipient;

use crate::actors::engine_state::EngineState;
use crate::actors::messages::{DeviceMsg, EngineMsg};
use crate::actors::threads::Thread;
use crate::collections::CollectSmall;
use crate::collections::SortedMap;
use crate::error::{Error, Result};
use crate::process::{ExitHookRenewal, deadline};
use crate::registry::{ActorHandle, Assignment, Backoff, DeviceRecord, DeviceSession, ModelSource, Replica, next_id};
use crate::scheduler::{Promise, Timer};
use crate::stats::ShutdownReport;
use crate::telemetry::{Series, Trace, catalogue};

pub struct EngineSupervisor {
    pub(super) engine: Arc<EngineState>,
    pub(super) own_address: Recipient<EngineMsg>,
    pub(super) start: Option<PendingStart>,
    pub(super) shutdown: Option<PendingShutdown>,
    /// The GPUs, and last the CPU.
    pub(super) devices: Vec<DeviceEntry>,
    /// The device supervisors that have not been joined. A device that was lost may have several.
    pub(super) supervisors: Vec<SupervisorEntry>,
    /// By id, and so in the order of their loads.
    pub(super) replicas: SortedMap<u64, Box<ReplicaEntry>>,
    /// The model actors that have missed a deadline, and have not been joined.
    pub(super) stuck_actors: Vec<Arc<ActorHandle>>,
    pub(super) tasks: Vec<BlockingTask>,
    /// As last published.
    pub(super) stuck_threads: usize,
    pub(super) report: flume::Sender<ShutdownReport>,
    /// Dropped with the supervisor, which ends its thread.
    _running: flume::Sender<()>,
}

pub struct PendingStart {
    pub started: Promise<()>,
    pub began: Instant,
    /// The id of the task that lists the adapters, and its deadline.
    pub listing: Option<(u64, Timer)>,
    pub _renewal: Option<ExitHookRenewal>,
}

pub struct PendingShutdown {
    pub report: ShutdownReport,
    /// The replicas that were loaded when the shutdown began.
    pub replicas: Vec<Arc<Replica>>,
    /// `None` once the report has been sent.
    pub timer: Option<Timer>,
    /// Stops the runs that are still going.
    pub _run_timer: Timer,
}

/// One device, through all its sessions. While it opens for the first time, its health is `Recovering` too.
pub struct DeviceEntry {
    pub record: DeviceRecord,
    /// The engine cannot start without this device.
    pub is_required: bool,
    pub has_opened: bool,
    pub rebuild_backoff: Backoff,
    pub rebuild_timer: Option<Timer>,
}

/// One device supervisor.
pub struct SupervisorEntry {
    pub session: Arc<DeviceSession>,
    pub address: Recipient<DeviceMsg>,
    /// `None` while a task joins the thread.
    pub thread: Option<Thread>,
    /// The deadline for opening the device, or for closing it.
    pub timer: Option<Timer>,
    pub is_overdue: bool,
}

/// One replica, from its load until its last actor has gone.
pub struct ReplicaEntry {
    pub replica: Arc<Replica>,
    pub phase: ReplicaPhase,
    /// `None` once the replica has failed or is unloading, so that it holds no weights.
    pub source: Option<Arc<ModelSource>>,
    /// The call of `load` or `swap`, until the first success.
    pub caller: Option<LoadCaller>,
    /// The time that a load on the current device may take.
    pub load_timeout: Duration,
    pub load_timer: Option<Timer>,
    /// The device on which the replica last served.
    pub last_device: Option<usize>,
    /// The memory that the replica took when it was last loaded.
    pub loaded_bytes: Option<u64>,
    /// The devices that the replica does not try again, each with the reason.
    pub excluded_devices: Vec<(usize, Error)>,
    /// The actors of cancelled assignments, until each is joined or counts as stuck.
    pub stopping_actors: Vec<Arc<ActorHandle>>,
    /// The call that waits for the replica to drain and unload.
    pub draining: Option<Promise<()>>,
}

pub struct LoadCaller {
    pub loaded: Promise<()>,
    pub span: Trace,
}

pub enum ReplicaPhase {
    /// A lazy model, which is placed at its first request, or a chain, which never is.
    Registered,
    /// The replica needs a device. It stays in this phase only while the best one is being rebuilt.
    Unplaced,
    /// A device supervisor loads, serves or restarts the replica.
    Assigned(Arc<Assignment>),
    /// The replica is given up. It keeps its name until it is unloaded.
    Failed,
    /// These answers are given once no actor is stopping, so that the memory is free by then.
    Unloading(Vec<(Promise<()>, Result<()>)>),
}

impl ReplicaEntry {
    pub fn assignment(&self) -> Option<&Arc<Assignment>> {
        if let ReplicaPhase::Assigned(assignment) = &self.phase { Some(assignment) } else { None }
    }
}

/// A short-lived thread for one call that may block.
pub struct BlockingTask {
    pub id: u64,
    thread: Thread,
    pub is_overdue: bool,
}

impl EngineSupervisor {
    pub fn new(
        engine: Arc<EngineState>,
        own_address: Recipient<EngineMsg>,
        report: flume::Sender<ShutdownReport>,
        running: flume::Sender<()>,
    ) -> Self {
        Self {
            engine,
            own_address,
            start: None,
            shutdown: None,
            devices: Vec::new(),
            supervisors: Vec::new(),
            replicas: SortedMap::new(),
            stuck_actors: Vec::new(),
            tasks: Vec::new(),
            stuck_threads: 0,
            report,
            _running: running,
        }
    }

    pub(super) fn cpu_index(&self) -> usize {
        self.devices.len() - 1
    }

    /// Has the watchdog send `message` to this supervisor after `delay`.
    pub(super) fn timer(&self, delay: Duration, message: EngineMsg) -> Timer {
        let address = self.own_address.clone();
        self.engine.deadlines.set(deadline(Instant::now(), delay), Box::new(move || address.do_send(message)))
    }

    /// Runs `work` on a thread of its own, which then sends the message that `work` returns. Returns the task's id.
    pub(super) fn spawn_task(&mut self, work: Box<dyn FnOnce() -> EngineMsg + Send>) -> Result<u64> {
        let id = next_id();
        let address = self.own_address.clone();
        let run = move || {
            let message = work();
            address.do_send(EngineMsg::TaskDone { task: id });
            address.do_send(message);
        };
        let thread = Thread::spawn("task", &self.engine.diagnostics, Box::new(run))?;
        self.tasks.push(BlockingTask { id, thread, is_overdue: false });
        Ok(id)
    }

    pub(super) fn join_task(&mut self, id: u64) {
        if let Some(index) = self.tasks.iter().position(|task| task.id == id) {
            self.tasks.swap_remove(index).thread.join();
        }
    }

    pub(super) fn send_to_supervisor(&self, session: &DeviceSession, message: DeviceMsg) {
        if let Some(supervisor) = self.supervisors.iter().find(|supervisor| supervisor.session.id == session.id) {
            supervisor.address.do_send(message);
        }
    }

    /// Says whether a stuck model actor keeps `supervisor` from closing its device.
    pub(super) fn has_stuck_child(&self, supervisor: &SupervisorEntry) -> bool {
        self.stuck_actors.iter().any(|actor| actor.session.id == supervisor.session.id)
    }

    /// Updates what `stats()` shows. This comes before any answer, so that a caller never sees an older state.
    pub(super) fn publish(&mut self) {
        let supervisors = self.supervisors.iter().filter(|entry| entry.is_overdue && !self.has_stuck_child(entry));
        let tasks = self.tasks.iter().filter(|task| task.is_overdue);
        let stuck_threads = self.stuck_actors.len() + supervisors.count() + tasks.count();
        if self.stuck_threads != stuck_threads {
            self.stuck_threads = stuck_threads;
            Series::new(catalogue::STUCK_THREADS, &[]).set(stuck_threads as u64);
        }
        let opened = self.devices.iter().filter(|device| device.has_opened);
        let devices = opened.map(|device| device.record.clone()).collect_small();
        let mut published = self.engine.published.lock();
        published.devices = devices;
        published.stuck_threads = stuck_threads;
    }
}
