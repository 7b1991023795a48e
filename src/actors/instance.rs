//! One model actor as the other threads see it: what it is doing, and the means to answer for it when it is stuck.

use std::sync::Arc;
use std::time::Instant;

use actix::Addr;
use parking_lot::Mutex;

use super::backlog::Part;
use super::director::{Director, Event, News};
use super::generation::Generation;
use super::hosted::Hosted;
use super::ticket::Ticket;
use super::watchdog::{Alarm, Deadlines};
use crate::backend::Device;
use crate::error::{Error, ErrorKind};
use crate::process::deadline;

pub struct Instance {
    pub serial: u64,
    pub model: Arc<Hosted>,
    pub generation: Arc<Generation>,
    director: Addr<Director>,
    deadlines: Deadlines,
    duty: Mutex<Duty>,
}

#[derive(Default)]
struct Duty {
    /// It takes no more requests.
    dismissed: bool,
    failed: bool,
    /// Its load has got as far as the device, which is to blame for what goes wrong from there on.
    reached_device: bool,
    /// When it entered the back end, if it is there.
    since: Option<Instant>,
    /// Once for each part of a request that it has in hand.
    serving: Vec<Arc<Ticket>>,
    /// Left set between runs, so that a busy model wakes the watchdog once in a stall limit and not once a request.
    stall_check: Option<Alarm>,
}

impl Instance {
    pub fn new(
        serial: u64,
        model: Arc<Hosted>,
        generation: Arc<Generation>,
        director: Addr<Director>,
        deadlines: Deadlines,
    ) -> Arc<Self> {
        Arc::new(Self { serial, model, generation, director, deadlines, duty: Mutex::default() })
    }

    /// Tells the director.
    pub fn report(self: &Arc<Self>, news: News) {
        self.director.do_send(Event::Model(self.clone(), news));
    }

    pub fn dismiss(&self) {
        self.duty.lock().dismissed = true;
    }

    pub fn is_dismissed(&self) -> bool {
        self.duty.lock().dismissed
    }

    /// Says whether the load is still wanted.
    pub fn approach_device(&self) -> bool {
        let mut duty = self.duty.lock();
        duty.reached_device = !duty.dismissed;
        duty.reached_device
    }

    pub fn reached_device(&self) -> bool {
        self.duty.lock().reached_device
    }

    /// A failure that leaves the device lost is a `DeviceLost`, whatever the back end called it.
    pub fn diagnose(&self, error: Error, device: &dyn Device) -> Error {
        if error.kind() != ErrorKind::DeviceLost && !device.status().lost {
            return error;
        }
        self.generation.mark_lost();
        Error::new(ErrorKind::DeviceLost, error.to_string())
    }

    /// The actor can serve no more. This comes before any answer, so that health never lags behind an error.
    pub fn fail(self: &Arc<Self>, cause: &Error) {
        let mut duty = self.duty.lock();
        duty.dismissed = true;
        if !std::mem::replace(&mut duty.failed, true) {
            drop(duty);
            self.model.unseat(self.serial, cause);
            self.report(News::Failed(cause.clone()));
        }
    }

    /// The actor enters the back end. A GPU has stalled if it stays for too long; the CPU may take its time.
    pub fn work(self: &Arc<Self>) {
        let mut duty = self.duty.lock();
        let now = Instant::now();
        duty.since = Some(now);
        if duty.stall_check.is_none() && self.generation.identity.is_gpu() {
            duty.stall_check = Some(self.check_later(now));
        }
    }

    pub fn rest(&self) {
        self.duty.lock().since = None;
    }

    /// The actor owes these an answer.
    pub fn take_on(&self, parts: &[Part]) {
        self.duty.lock().serving.extend(parts.iter().map(|part| part.ticket.clone()));
    }

    /// It has done its part for these, or gives them back to the queue.
    pub fn let_go(&self, parts: &[Part]) {
        let serving = &mut self.duty.lock().serving;
        for part in parts {
            if let Some(at) = serving.iter().position(|ticket| Arc::ptr_eq(ticket, &part.ticket)) {
                serving.remove(at);
            }
        }
    }

    /// Answers the requests that the actor has in hand.
    pub fn abandon(&self, reason: Error) {
        let tickets = std::mem::take(&mut self.duty.lock().serving);
        tickets.iter().for_each(|ticket| _ = ticket.answer(Err(reason.clone())));
    }

    fn check_later(self: &Arc<Self>, since: Instant) -> Alarm {
        let instance = Arc::downgrade(self);
        let time = deadline(since, self.generation.identity.stall_limit);
        self.deadlines.set(time, move || instance.upgrade().iter().for_each(Self::check))
    }

    fn check(self: &Arc<Self>) {
        let mut duty = self.duty.lock();
        let stalled = duty.since.is_some_and(|since| since.elapsed() >= self.generation.identity.stall_limit);
        duty.stall_check = duty.since.filter(|_| !stalled).map(|since| self.check_later(since));
        if stalled {
            self.report(News::Stalled);
        }
    }
}
