//! The device supervisor, which restarts failed models. It owns one device, with the memory arbiter and the gate that the device's models share. It
//! starts a model actor for each replica that is assigned to it. It destroys the device
//! once the last actor has been joined.
//!
//! A supervisor calls the driver only to open and to destroy the device, and has no children at either time. What it cannot
//! mend goes to the engine supervisor: a lost device, a first load that fails, or a model that keeps failing.

use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::{Actor, ActorContext, Addr, AsyncContext, Context, Handler, Recipient};
use tracing::Span;

use super::engine_state::EngineState;
use super::keep_alive::KeepAliveThread;
use super::messages::{ChildEvent, DeviceEvent, DeviceMsg, EngineMsg, LoadMode, ModelEvent, ModelMsg};
use super::model::{DeviceLease, ModelActor, ModelActorContext};
use super::threads::{OnDrop, Thread};
use crate::backend::{Device, DeviceDesc};
use crate::collections::SortedMap;
use crate::cpu;
use crate::error::{Error, ErrorKind, Result, error};
use crate::process::{self, catch_panic, deadline, log_once};
use crate::registry::{ActorHandle, Assignment, DeviceSession, ModelInfo, Placement};
use crate::scheduler::{DeviceGate, Timer};
use crate::telemetry::Trace;

/// The fields drop in this order, also in an unwind.
pub struct DeviceSupervisor {
    /// The model actors that have not been joined, by id.
    children: SortedMap<u64, Child>,
    pending_restarts: Vec<PendingRestart>,
    keep_alive: Option<KeepAliveThread>,
    /// The open device. Each child has a clone.
    lease: Option<DeviceLease>,
    is_closing: bool,
    session: Arc<DeviceSession>,
    engine: Arc<EngineState>,
    parent: Recipient<EngineMsg>,
    _report_closed: OnDrop,
}

struct Child {
    assignment: Arc<Assignment>,
    handle: Arc<ActorHandle>,
    phase: ChildPhase,
    /// `None` if the actor could not be started.
    address: Option<Addr<ModelActor>>,
    /// The actor's thread. Once the actor has exited, this is the thread that joins it.
    thread: Option<Thread>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ChildPhase {
    /// The replica has never served.
    FirstLoad,
    Reloading,
    Serving,
    Stopping,
}

struct PendingRestart {
    assignment: Arc<Assignment>,
    _timer: Timer,
}

impl Actor for DeviceSupervisor {
    type Context = Context<Self>;

    fn started(&mut self, _: &mut Context<Self>) {
        let opened = catch_panic(|| self.open()).flatten();
        self.parent.do_send(EngineMsg::Device { session: self.session.id, event: DeviceEvent::Opened(opened) });
    }
}

impl Handler<DeviceMsg> for DeviceSupervisor {
    type Result = ();

    fn handle(&mut self, message: DeviceMsg, context: &mut Context<Self>) {
        // The application's logger and recorder run on this thread too.
        if let Err(error) = catch_panic(|| self.dispatch(message, &context.address())) {
            let device = &self.session.device.id;
            let _ = catch_panic(
                || log_once!(key: (device, error.to_string()), error, device, "in the device supervisor: {error}"),
            );
        }
        if self.is_closing && self.children.is_empty() {
            self.destroy_device();
            context.stop();
        }
    }
}

/// The device.
impl DeviceSupervisor {
    pub fn new(session: Arc<DeviceSession>, engine: Arc<EngineState>, parent: Recipient<EngineMsg>) -> Self {
        let closed = EngineMsg::Device { session: session.id, event: DeviceEvent::Closed };
        Self {
            children: SortedMap::new(),
            pending_restarts: Vec::new(),
            keep_alive: None,
            lease: None,
            is_closing: false,
            session,
            engine,
            parent: parent.clone(),
            _report_closed: OnDrop::new(move || parent.do_send(closed)),
        }
    }

    fn open(&mut self) -> Result<()> {
        let is_gpu = self.session.device.is_gpu();
        let lease = DeviceLease {
            device: self.open_backend()?,
            arbiter: if is_gpu { Arc::default() } else { self.engine.cpu_arbiter.clone() },
            gate: DeviceGate::new(is_gpu, self.engine.diagnostics.overrides.max_wait),
            activity: Arc::default(),
        };
        if is_gpu && let Some(quiet) = self.engine.options.keep_clocks_up {
            self.keep_alive = Some(self.spawn_keep_alive(&lease, quiet)?);
        }
        self.session.mark_open(lease.device.clone(), lease.gate.clone());
        self.lease = Some(lease);
        Ok(())
    }

    fn open_backend(&self) -> Result<Arc<dyn Device>> {
        let engine = &*self.engine;
        let desc = DeviceDesc {
            cache_dir: engine.options.cache_dir.clone(),
            tier: engine.options.tier,
            tunes_kernels: engine.options.tune_kernels
                && (self.session.device.is_hardware_gpu() || engine.diagnostics.overrides.tunes_software),
            stall_limit: self.session.device.stall_limit,
            memory_budget: engine.options.memory_budget,
            spill: engine.parked.spill.clone(),
            diagnostics: engine.diagnostics.clone(),
        };
        let Some(adapter) = &self.session.device.adapter else { return cpu::open(&desc, engine.cpu_pool.clone()) };
        process::block_if_process_exited();
        let device = engine.gpus.open(adapter, &desc, engine.cpu_pool.clone());
        process::renew_exit_hook();
        device
    }

    fn spawn_keep_alive(&self, lease: &DeviceLease, quiet: Duration) -> Result<KeepAliveThread> {
        let parent = self.parent.clone();
        let session = self.session.id;
        let on_lost = move |cause| parent.do_send(EngineMsg::Device { session, event: DeviceEvent::Lost(cause) });
        KeepAliveThread::spawn(lease.device.clone(), &lease.activity, quiet, &self.engine.diagnostics, on_lost)
    }

    fn destroy_device(&mut self) {
        process::block_if_process_exited();
        self.session.mark_closed();
        self.keep_alive = None;
        let _ = catch_panic(|| self.lease = None);
    }
}

/// The children.
impl DeviceSupervisor {
    fn dispatch(&mut self, message: DeviceMsg, own_address: &Addr<Self>) {
        match message {
            DeviceMsg::Assign { assignment, mode, span, has_served } => {
                let phase = if has_served { ChildPhase::Reloading } else { ChildPhase::FirstLoad };
                self.start_child(assignment, phase, mode, span, own_address);
            }
            DeviceMsg::Restart { assignment } => {
                if let Some(assignment) = self.take_pending_restart(assignment) {
                    let span = Trace::new(Span::none());
                    self.start_child(assignment, ChildPhase::Reloading, LoadMode::Full, span, own_address);
                }
            }
            DeviceMsg::Unassign(assignment) => {
                self.take_pending_restart(assignment.id);
                for actor in assignment.actors() {
                    self.stop_child(actor.id);
                }
            }
            DeviceMsg::Child { actor, event } => match event {
                ChildEvent::Loaded { placement, info } => self.on_loaded(actor, placement, info, own_address),
                ChildEvent::Described(info) => self.on_described(actor, info),
                ChildEvent::Failed(cause) => self.on_failed(actor, cause, own_address),
                ChildEvent::Exited => self.on_exited(actor, own_address),
                ChildEvent::Joined => self.on_joined(actor),
            },
            DeviceMsg::Close => self.is_closing = true,
        }
    }

    fn start_child(
        &mut self,
        assignment: Arc<Assignment>,
        phase: ChildPhase,
        mode: LoadMode,
        span: Trace,
        own_address: &Addr<Self>,
    ) {
        // Timeouts go past this supervisor, so that callers are answered whatever state it is in.
        let parent = self.parent.clone();
        let on_timeout = Box::new(move |actor, timeout| parent.do_send(EngineMsg::ActorTimeout { actor, timeout }));
        let deadlines = self.engine.deadlines.clone();
        let handle = ActorHandle::new(assignment.replica.clone(), self.session.clone(), deadlines, on_timeout);
        let Some(source) = assignment.add_actor(&handle) else { return };

        let actor = handle.id;
        let mut child = Child { assignment, handle, phase, address: None, thread: None };
        match self.spawn_actor(&child.handle, own_address) {
            Ok((thread, address)) => {
                address.do_send(ModelMsg::Load { source, mode, span });
                child.address = Some(address);
                child.thread = Some(thread);
            }
            Err(error) => {
                own_address.do_send(DeviceMsg::Child { actor, event: ChildEvent::Failed(error) });
                own_address.do_send(DeviceMsg::Child { actor, event: ChildEvent::Joined });
            }
        }
        self.children.insert(actor, child);
    }

    fn spawn_actor(&self, handle: &Arc<ActorHandle>, own_address: &Addr<Self>) -> Result<(Thread, Addr<ModelActor>)> {
        let context = ModelActorContext {
            handle: handle.clone(),
            lease: self.lease.clone().ok_or_else(|| error!(DeviceUnavailable, "the device is not open"))?,
            engine: self.engine.clone(),
            supervisor: own_address.clone().recipient(),
        };
        Thread::spawn_actor(handle.replica.name(), &self.engine.diagnostics, || ModelActor::new(context))
    }

    fn set_phase(&mut self, actor: u64, phase: ChildPhase) {
        if let Some(child) = self.children.get_mut(&actor) {
            child.phase = phase;
        }
    }

    /// Has a child finish its batch and unload.
    fn stop_child(&mut self, actor: u64) {
        let Some(child) = self.children.get_mut(&actor) else { return };
        child.phase = ChildPhase::Stopping;
        if let Some(address) = &child.address {
            address.do_send(ModelMsg::Unload);
        }
    }

    /// Sends the replica's requests to the child that has loaded it.
    fn on_loaded(&mut self, actor: u64, placement: Placement, info: Arc<ModelInfo>, own_address: &Addr<Self>) {
        let Some(child) = self.children.get(&actor).filter(|child| child.phase != ChildPhase::Stopping) else { return };
        let Some(address) = child.address.clone() else { return };
        let assignment = &child.assignment;
        let serve = || {
            let bytes = placement.status.bytes();
            assignment.replica.mark_loaded(placement, info);
            self.report(assignment, ModelEvent::Ready { bytes });
            assignment.replica.queue.set_notifier(Some(Arc::new(move || address.do_send(ModelMsg::RunBatch))));
        };
        match catch_panic(|| assignment.if_active(serve)) {
            Ok(()) => self.set_phase(actor, ChildPhase::Serving),
            Err(cause) => self.on_failed(actor, cause, own_address),
        }
    }

    fn on_described(&self, actor: u64, info: Arc<ModelInfo>) {
        if let Some(child) = self.children.get(&actor) {
            self.report(&child.assignment, ModelEvent::Described(info));
        }
    }

    /// Stops a child that has failed, and decides what follows: a restart here, or a report to the engine supervisor.
    fn on_failed(&mut self, actor: u64, cause: Error, own_address: &Addr<Self>) {
        let Some(child) = self.children.get(&actor) else { return };
        let assignment = child.assignment.clone();
        let phase = child.phase;
        let is_models_fault = !child.handle.has_reached_device()
            || matches!(cause.kind(), ErrorKind::InvalidModel | ErrorKind::InvalidInput);
        child.handle.request_stop(&cause);
        // A child that was stopping already may have a successor by now.
        let mut was_current = false;
        if phase != ChildPhase::Stopping {
            assignment.if_active(|| {
                was_current = true;
                assignment.replica.queue.set_notifier(None);
            });
        }
        self.stop_child(actor);

        if cause.kind() == ErrorKind::DeviceLost {
            return self.report(&assignment, ModelEvent::DeviceLost(cause));
        }
        if !was_current {
            return;
        }
        if phase == ChildPhase::FirstLoad {
            let event = if is_models_fault { ModelEvent::Failed(cause) } else { ModelEvent::CannotLoadHere(cause) };
            return self.report(&assignment, event);
        }
        let options = &self.engine.options;
        match assignment.replica.next_restart_delay(options.restart_limit, options.restart_delay) {
            Some(delay) => self.restart_later(assignment, delay, &cause, own_address.clone()),
            None if phase == ChildPhase::Serving => self.report(&assignment, ModelEvent::Failed(cause)),
            None => self.report(&assignment, ModelEvent::CannotLoadHere(cause)),
        }
    }

    fn restart_later(&mut self, assignment: Arc<Assignment>, delay: Duration, cause: &Error, own_address: Addr<Self>) {
        let restart = DeviceMsg::Restart { assignment: assignment.id };
        let time = deadline(Instant::now(), delay);
        let timer = self.engine.deadlines.set(time, Box::new(move || own_address.do_send(restart)));
        self.pending_restarts.push(PendingRestart { assignment: assignment.clone(), _timer: timer });
        self.report(&assignment, ModelEvent::Restarting { delay });
        let key = (assignment.replica.id, cause.to_string());
        log_once!(key: key, warn, model = assignment.replica.name(), "the model will be restarted in {delay:?}: {cause}");
    }

    fn take_pending_restart(&mut self, assignment: u64) -> Option<Arc<Assignment>> {
        let index = self.pending_restarts.iter().position(|restart| restart.assignment.id == assignment)?;
        Some(self.pending_restarts.swap_remove(index).assignment)
    }

    /// The child's thread has been in a driver, and may block as it ends. So another thread joins it.
    fn on_exited(&mut self, actor: u64, own_address: &Addr<Self>) {
        let Some(child) = self.children.get_mut(&actor) else { return };
        let Some(thread) = child.thread.take() else { return };
        let address = own_address.clone();
        let on_joined = move || address.do_send(DeviceMsg::Child { actor, event: ChildEvent::Joined });
        child.thread = thread.join_in_background(&self.engine.diagnostics, Box::new(on_joined));
        if child.phase != ChildPhase::Stopping {
            self.on_failed(actor, ended_unexpectedly(), own_address);
        }
    }

    fn on_joined(&mut self, actor: u64) {
        let Some(Child { assignment, handle, thread, .. }) = self.children.remove(&actor) else { return };
        if let Some(joiner) = thread {
            joiner.join();
        }
        handle.mark_joined();
        handle.fail_requests(&ended_unexpectedly());
        assignment.remove_actor(&handle);
        self.parent.do_send(EngineMsg::ActorJoined(handle));
    }

    fn report(&self, assignment: &Arc<Assignment>, event: ModelEvent) {
        self.parent.do_send(EngineMsg::Model { assignment: assignment.clone(), event });
    }
}

fn ended_unexpectedly() -> Error {
    error!(Internal, "the model's actor ended unexpectedly")
}
