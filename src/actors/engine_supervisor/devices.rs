//! Devices: a supervisor for each session, and after a loss a rebuild, with back-off and a limit.

use std::time::{Duration, Instant};

use super::state::{EngineSupervisor, SupervisorEntry};
use crate::actors::device_supervisor::DeviceSupervisor;
use crate::actors::messages::{DeviceEvent, DeviceMsg, EngineMsg};
use crate::actors::threads::Thread;
use crate::backend::FaultSite;
use crate::error::{Error, Result, error};
use crate::process::log;
use crate::registry::{DeviceInfo, DeviceSession};
use crate::stats::Health;
use crate::telemetry::catalogue;

impl EngineSupervisor {
    /// Starts a new session of a device, with a supervisor that has `timeout` to open it.
    pub(super) fn open_device(&mut self, index: usize, timeout: Duration) {
        let record = &mut self.devices[index].record;
        let session = DeviceSession::new(record.info.clone());
        record.session = Some(session.clone());
        let make_supervisor = {
            let session = session.clone();
            let engine = self.engine.clone();
            let parent = self.own_address.clone();
            || DeviceSupervisor::new(session, engine, parent)
        };
        let (thread, address) = match Thread::spawn_actor(&session.device.id, &self.engine.diagnostics, make_supervisor)
        {
            Ok(spawned) => spawned,
            Err(error) => return self.on_device_lost(&session, &error),
        };
        // Opening the CPU calls no driver, and must succeed also when the GPUs have used up the time.
        let timer =
            session.device.is_gpu().then(|| self.timer(timeout, EngineMsg::SupervisorTimeout { session: session.id }));
        let address = address.recipient();
        self.supervisors.push(SupervisorEntry { session, address, thread: Some(thread), timer, is_overdue: false });
    }

    pub(super) fn rebuild_device(&mut self, index: usize) {
        if self.devices[index].rebuild_timer.take_if(|timer| timer.is_due()).is_some() {
            self.open_device(index, self.engine.options.start_timeout);
        }
    }

    pub(super) fn on_device_event(&mut self, session: u64, event: DeviceEvent) {
        let Some(session) = self.supervisor(session).map(|supervisor| supervisor.session.clone()) else { return };
        match event {
            DeviceEvent::Opened(Ok(())) => self.on_opened(&session),
            DeviceEvent::Opened(Err(cause)) | DeviceEvent::Lost(cause) => self.on_device_lost(&session, &cause),
            DeviceEvent::Closed => self.on_closed(&session),
        }
    }

    pub(super) fn on_supervisor_timeout(&mut self, session: u64) {
        let Some(supervisor) = self.supervisor(session) else { return };
        if supervisor.timer.take_if(|timer| timer.is_due()).is_none() {
            return;
        }
        supervisor.is_overdue = true;
        let session = supervisor.session.clone();
        if !self.is_current(&session) {
            log!(warn, device = session.device.id, "the device has not closed in time; what it holds is leaked");
            return;
        }
        if self.engine.options.remember_hangs {
            self.record_hang(&session.device);
        }
        let limit = self.engine.options.start_timeout;
        self.on_device_lost(&session, &error!(DeviceUnavailable, "it did not open within {limit:?}"));
    }

    pub(super) fn on_supervisor_joined(&mut self, session: u64) {
        let Some(index) = self.supervisors.iter().position(|supervisor| supervisor.session.id == session) else {
            return;
        };
        let supervisor = self.supervisors.swap_remove(index);
        if let Some(shutdown) = &mut self.shutdown {
            shutdown.report.devices += usize::from(self.devices[supervisor.session.device.index].has_opened);
        }
    }

    /// Gives up `session` unless that has been done, schedules the rebuild, and places the session's replicas again.
    pub(super) fn on_device_lost(&mut self, session: &DeviceSession, cause: &Error) {
        if !self.is_current(session) {
            return;
        }
        session.mark_lost();
        let index = session.device.index;
        let device = &mut self.devices[index];
        device.record.session = None;
        device.record.last_failure = Some(cause.to_string());
        if !device.has_opened {
            self.close_session(session);
            return self.on_never_opened(index, cause);
        }
        self.schedule_rebuild(&session.device, cause);
        self.unassign_all(session, cause);
        self.close_session(session);
        self.place_all_unplaced();
    }

    pub(super) fn close_session(&mut self, session: &DeviceSession) {
        let timer = self.timer(session.device.stall_limit, EngineMsg::SupervisorTimeout { session: session.id });
        if let Some(supervisor) = self.supervisor(session.id) {
            supervisor.timer = Some(timer);
            supervisor.address.do_send(DeviceMsg::Close);
        }
    }

    /// The record holds for this engine at once. A task writes it, because a disk can hang too.
    pub(super) fn record_hang(&mut self, device: &DeviceInfo) {
        let Some(adapter) = device.adapter.clone() else { return };
        self.engine.hang_cache.remember(&adapter);
        let engine = self.engine.clone();
        let store = move || {
            engine.diagnostics.faults.check(FaultSite::Disk)?;
            engine.hang_cache.store(&adapter)
        };
        let task = self.spawn_task(Box::new(move || EngineMsg::HangStored(store())));
        warn_unless_stored(task.map(drop));
    }

    fn on_opened(&mut self, session: &DeviceSession) {
        if !self.is_current(session) {
            return;
        }
        if let Some(supervisor) = self.supervisor(session.id) {
            supervisor.timer = None;
        }
        let info = &session.device;
        let device = &mut self.devices[info.index];
        device.record.health = Health::Ready;
        let is_rebuild = std::mem::replace(&mut device.has_opened, true);
        if is_rebuild {
            device.record.rebuilds += 1;
            info.series(catalogue::DEVICE_REBUILDS).increment();
        }
        log!(debug, device = info.id, "opened {}", info.name());
        for note in session.status().notes {
            log!(info, device = info.id, "{note}");
        }
        self.finish_start_if_done();
        self.place_all_unplaced();
    }

    /// The supervisor's thread has been in a driver, and may block as it ends. So a task joins it.
    fn on_closed(&mut self, session: &DeviceSession) {
        let id = session.id;
        let thread = self.supervisor(id).and_then(|supervisor| supervisor.thread.take());
        self.on_device_lost(session, &error!(Internal, "its supervisor ended"));
        let join = move || {
            thread.into_iter().for_each(Thread::join);
            EngineMsg::SupervisorJoined { session: id }
        };
        if self.spawn_task(Box::new(join)).is_err() {
            self.on_supervisor_joined(id);
        }
    }

    fn schedule_rebuild(&mut self, info: &DeviceInfo, cause: &Error) {
        let options = &self.engine.options;
        let device = &mut self.devices[info.index];
        let Some(delay) =
            device.rebuild_backoff.next_delay(Instant::now(), options.restart_limit, options.restart_delay)
        else {
            device.record.health = Health::Failed;
            log!(error, device = info.id, "the device keeps failing, and is given up: {cause}");
            return;
        };
        device.record.health = Health::Recovering;
        self.devices[info.index].rebuild_timer = Some(self.timer(delay, EngineMsg::Rebuild { device: info.index }));
        log!(warn, device = info.id, "the device will be rebuilt in {delay:?}: {cause}");
    }

    fn supervisor(&mut self, session: u64) -> Option<&mut SupervisorEntry> {
        self.supervisors.iter_mut().find(|supervisor| supervisor.session.id == session)
    }

    fn is_current(&self, session: &DeviceSession) -> bool {
        let current = self.devices[session.device.index].record.session.as_ref();
        current.is_some_and(|current| current.id == session.id)
    }
}

pub(super) fn warn_unless_stored(outcome: Result<()>) {
    if let Err(error) = outcome {
        log!(warn, "the next process will not know that the GPU hangs: {error}");
    }
}
