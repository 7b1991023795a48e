//! Devices: a supervisor for each opening, and a new one after a loss, with back-off and a limit.

use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::Addr;

use super::{Director, Event};
use crate::actors::generation::{DeviceRecord, Generation, Identity};
use crate::actors::policy::Strikes;
use crate::actors::supervisor::{DeviceSupervisor, Order};
use crate::actors::threads::Thread;
use crate::actors::watchdog::Alarm;
use crate::device::Adapter;
use crate::error::{Error, Result, error};
use crate::process::log;
use crate::stats::Health;
use crate::telemetry::catalogue;

/// One device, through all its generations. While it opens for the first time its health is `Recovering` too.
pub struct Slot {
    pub record: DeviceRecord,
    /// The engine cannot start without it.
    pub required: bool,
    pub has_opened: bool,
    strikes: Strikes,
    pub reopen: Option<Alarm>,
}

impl Slot {
    pub fn new(identity: Identity, required: bool) -> Self {
        let identity = Arc::new(identity);
        let health = Health::Recovering;
        let record = DeviceRecord { identity, health, generation: None, rebuilds: 0, last_failure: None };
        Self { record, required, has_opened: false, strikes: Strikes::default(), reopen: None }
    }
}

/// One supervisor.
pub struct Post {
    generation: Arc<Generation>,
    address: Addr<DeviceSupervisor>,
    /// `None` while an errand joins it.
    thread: Option<Thread>,
    /// For opening the device, or for closing it.
    deadline: Option<Alarm>,
    pub overdue: bool,
}

impl Director {
    /// Starts a new generation of the device in `slot`, which has `time` to open.
    pub(super) fn open(&mut self, slot: usize, time: Duration) {
        let serial = self.next_serial();
        let identity = self.slots[slot].record.identity.clone();
        let generation = Generation::new(serial, identity.clone(), &self.shared);
        self.slots[slot].record.generation = Some(generation.clone());
        let own = generation.clone();
        let shared = self.shared.clone();
        let director = self.address.clone();
        match Thread::actor(&identity.id, &self.shared.diagnostics, || DeviceSupervisor::new(own, shared, director)) {
            Ok((thread, address)) => {
                // Opening the CPU calls no driver, and must succeed also when the GPUs have used up the time.
                let deadline = identity.is_gpu().then(|| self.alarm(time, Event::SupervisorDue(serial)));
                self.posts.insert(serial, Post { generation, address, thread: Some(thread), deadline, overdue: false });
            }
            Err(error) => self.lose(&generation, &error),
        }
    }

    pub(super) fn reopen(&mut self, slot: usize) {
        if self.slots[slot].reopen.take_if(|alarm| alarm.is_due()).is_some() {
            self.open(slot, self.shared.settings.start_timeout);
        }
    }

    pub(super) fn opened(&mut self, serial: u64, result: Result<()>) {
        let Some(generation) = self.generation(serial).filter(|generation| self.is_current(generation)) else { return };
        if let Err(error) = result {
            return self.lose(&generation, &error);
        }
        self.posts.entry(serial).and_modify(|post| post.deadline = None);
        let identity = &generation.identity;
        let slot = &mut self.slots[generation.identity.slot];
        slot.record.health = Health::Ready;
        if std::mem::replace(&mut slot.has_opened, true) {
            slot.record.rebuilds += 1;
            identity.series(catalogue::DEVICE_REBUILDS).increment();
        }
        log!(debug, device = identity.id, "opened {}", identity.name());
        for note in generation.status().notes {
            log!(info, device = identity.id, "{note}");
        }
        self.check_started();
        self.place_waiting();
    }

    /// The loss was found outside any model's work.
    pub(super) fn lost(&mut self, serial: u64, cause: &Error) {
        if let Some(generation) = self.generation(serial) {
            self.lose(&generation, cause);
        }
    }

    pub(super) fn supervisor_due(&mut self, serial: u64) {
        let Some(post) = self.posts.get_mut(&serial) else { return };
        if post.deadline.take_if(|alarm| alarm.is_due()).is_none() {
            return;
        }
        post.overdue = true;
        let generation = post.generation.clone();
        if self.is_current(&generation) {
            if self.shared.settings.remember_hangs {
                generation.identity.adapter.iter().for_each(|adapter| self.record_hang(adapter));
            }
            let limit = self.shared.settings.start_timeout;
            self.lose(&generation, &error!(DeviceUnavailable, "it did not open within {limit:?}"));
        } else {
            log!(warn, device = generation.identity.id, "the device has not closed in time; what it holds is leaked");
        }
    }

    /// The supervisor has ended. Its thread has been in a driver, so an errand waits for it.
    pub(super) fn closed(&mut self, serial: u64) {
        let Some(post) = self.posts.get_mut(&serial) else { return };
        let generation = post.generation.clone();
        let thread = post.thread.take();
        self.lose(&generation, &error!(Internal, "its supervisor ended"));
        let join = move || {
            thread.into_iter().for_each(Thread::join);
            Event::SupervisorJoined(serial)
        };
        if self.errand(join).is_err() {
            self.supervisor_joined(serial);
        }
    }

    pub(super) fn supervisor_joined(&mut self, serial: u64) {
        let post = self.posts.remove(&serial);
        if let (Some(post), Some(stopping)) = (post, &mut self.stopping) {
            stopping.report.devices += usize::from(self.slots[post.generation.identity.slot].has_opened);
        }
    }

    /// Gives up `generation` unless that has been done, takes its models off it, and plans the next one.
    pub(super) fn lose(&mut self, generation: &Generation, cause: &Error) {
        if !self.is_current(generation) {
            return;
        }
        let identity = &generation.identity;
        let settings = &self.shared.settings;
        let slot = &mut self.slots[identity.slot];
        generation.mark_lost();
        slot.record.generation = None;
        slot.record.last_failure = Some(cause.to_string());
        let has_opened = slot.has_opened;
        match slot.strikes.add(Instant::now(), settings.restart_limit, settings.restart_delay) {
            _ if !has_opened => {}
            Some(delay) => {
                slot.record.health = Health::Recovering;
                self.slots[identity.slot].reopen = Some(self.alarm(delay, Event::Reopen(identity.slot)));
                log!(warn, device = identity.id, "the device will be rebuilt in {delay:?}: {cause}");
            }
            None => {
                slot.record.health = Health::Failed;
                log!(error, device = identity.id, "the device keeps failing, and is given up: {cause}");
            }
        }
        self.evacuate(generation, cause);
        self.close(generation);
        if has_opened { self.place_waiting() } else { self.never_opened(identity.slot, cause) }
    }

    pub(super) fn close(&mut self, generation: &Generation) {
        let deadline = self.alarm(generation.identity.stall_limit, Event::SupervisorDue(generation.serial));
        self.posts.entry(generation.serial).and_modify(|post| post.deadline = Some(deadline));
        self.tell(generation, Order::Close);
    }

    pub(super) fn tell(&self, generation: &Generation, order: Order) {
        if let Some(post) = self.posts.get(&generation.serial) {
            post.address.do_send(order);
        }
    }

    pub(super) fn record_hang(&self, adapter: &Adapter) {
        if let Err(cause) = self.shared.verdicts.record(adapter) {
            log!(warn, "cannot store that {} hangs: {cause}", adapter.name);
        }
    }

    fn generation(&self, serial: u64) -> Option<Arc<Generation>> {
        self.posts.get(&serial).map(|post| post.generation.clone())
    }

    fn is_current(&self, generation: &Generation) -> bool {
        let current = &self.slots[generation.identity.slot].record.generation;
        current.as_ref().is_some_and(|current| current.serial == generation.serial)
    }
}
