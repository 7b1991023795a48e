//! The director: the root of the supervision tree. It decides which devices open, where each model goes, and what
//! follows a failure, a missed deadline or a shutdown.
//!
//! It is a state machine that never calls a driver and never waits for a thread that does. `start` and `stop` hold
//! the two ends of an engine's life, `devices` the supervisors, `models` the placing of models, and `actors` the
//! coming and going of their actors.

mod actors;
mod devices;
mod models;
mod start;
mod stop;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::{Actor, ActorContext, Addr, AsyncContext, Context, Handler};

use self::devices::{Post, Slot};
use self::models::Tenant;
use self::start::Starting;
use self::stop::Stopping;
use super::blueprint::Description;
use super::hosted::{Hosted, Seat};
use super::instance::Instance;
use super::model::Load;
use super::queue::Bell;
use super::reply::Promise;
use super::shared::Shared;
use super::threads::Thread;
use super::watchdog::Alarm;
use crate::device::Adapter;
use crate::error::{Error, Result};
use crate::process::catch_panic;
use crate::process::{deadline, log};
use crate::stats::ShutdownReport;
use crate::telemetry::{Series, catalogue};

/// Whatever the director learns. An alarm may have been cleared while its event was on the way, so each handler
/// checks what is really due.
pub enum Event {
    Start(Promise<()>),
    Listed(Result<Vec<Adapter>>),
    StartDue,
    Load(Arc<Hosted>, Load, Promise<()>),
    Unload(u64, Promise<()>),
    Model(Arc<Instance>, News),
    ModelDue(u64),
    /// A model that was only registered has a request.
    Wanted(u64),
    /// These five name a generation of a device.
    Opened(u64, Result<()>),
    Lost(u64, Error),
    SupervisorDue(u64),
    Closed(u64),
    SupervisorJoined(u64),
    /// The back-off of the device in this slot is over.
    Reopen(usize),
    ErrandDone(u64),
    Stop,
    StopDue,
}

/// What is reported of a model actor.
pub enum News {
    /// With what tells it of requests.
    Loaded(Seat, Bell),
    /// It has checked a model that loads on first use.
    Described(Arc<Description>),
    /// Its load failed, it panicked, or its device is lost. It serves no more.
    Failed(Error),
    /// It has been in the back end for longer than the stall limit.
    Stalled,
    /// It was dismissed, and has not gone in time.
    Overdue,
    Joined,
}

super::messages!(Event);

pub struct Director {
    shared: Arc<Shared>,
    address: Addr<Self>,
    /// The last serial number given to a generation, an instance or an errand.
    serial: u64,
    starting: Option<Starting>,
    stopping: Option<Stopping>,
    /// The GPUs, then the CPU.
    slots: Vec<Slot>,
    /// Every supervisor that has not been joined, by its generation.
    posts: HashMap<u64, Post>,
    /// By the model's serial number.
    tenants: BTreeMap<u64, Tenant>,
    /// The model actors that have been given up on, each with its generation.
    stuck: HashMap<u64, u64>,
    errands: HashMap<u64, Errand>,
    stuck_threads: usize,
    report: flume::Sender<ShutdownReport>,
    /// Dropped with the director, which ends its thread.
    _running: flume::Sender<()>,
}

/// A short-lived thread for one call that may block.
struct Errand {
    thread: Thread,
    overdue: bool,
}

impl Director {
    pub fn new(
        shared: Arc<Shared>,
        context: &Context<Self>,
        report: flume::Sender<ShutdownReport>,
        running: flume::Sender<()>,
    ) -> Self {
        Self {
            shared,
            address: context.address(),
            serial: 0,
            starting: None,
            stopping: None,
            slots: Vec::new(),
            posts: HashMap::new(),
            tenants: BTreeMap::new(),
            stuck: HashMap::new(),
            errands: HashMap::new(),
            stuck_threads: 0,
            report,
            _running: running,
        }
    }

    fn dispatch(&mut self, event: Event) {
        match event {
            Event::Start(started) => self.start(started),
            Event::Listed(listing) => self.listed(listing),
            Event::StartDue => self.start_due(),
            Event::Load(model, load, loaded) => self.load(model, load, loaded),
            Event::Unload(model, unloaded) => self.unload(model, unloaded),
            Event::Model(instance, news) => self.hear(&instance, news),
            Event::ModelDue(model) => self.model_due(model),
            Event::Wanted(model) => self.wanted(model),
            Event::Opened(generation, result) => self.opened(generation, result),
            Event::Lost(generation, cause) => self.lost(generation, &cause),
            Event::SupervisorDue(generation) => self.supervisor_due(generation),
            Event::Closed(generation) => self.closed(generation),
            Event::SupervisorJoined(generation) => self.supervisor_joined(generation),
            Event::Reopen(slot) => self.reopen(slot),
            Event::ErrandDone(errand) => self.errands.remove(&errand).into_iter().for_each(|done| done.thread.join()),
            Event::Stop => self.stop(),
            Event::StopDue => self.stop_due(),
        }
    }

    fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    /// Has the watchdog send `event` after `time`.
    fn alarm(&self, time: Duration, event: Event) -> Alarm {
        let address = self.address.clone();
        self.shared.deadlines.set(deadline(Instant::now(), time), move || address.do_send(event))
    }

    /// Runs `work` on a thread of its own, which then sends the event that it returns.
    fn errand(&mut self, work: impl FnOnce() -> Event + Send + 'static) -> Result<u64> {
        let serial = self.next_serial();
        let address = self.address.clone();
        let thread = Thread::plain("errand", &self.shared.diagnostics, move || {
            let event = work();
            address.do_send(Event::ErrandDone(serial));
            address.do_send(event);
        })?;
        self.errands.insert(serial, Errand { thread, overdue: false });
        Ok(serial)
    }

    /// Whether a stuck child keeps the supervisor of `generation` from closing.
    fn is_held_up(&self, generation: u64) -> bool {
        self.stuck.values().any(|&stuck| stuck == generation)
    }

    /// Updates what `stats()` shows. It comes before any answer, so that a caller never sees an older state.
    fn publish(&mut self) {
        let supervisors = self.posts.iter().filter(|&(&serial, post)| post.overdue && !self.is_held_up(serial));
        let errands = self.errands.values().filter(|errand| errand.overdue);
        let stuck_threads = self.stuck.len() + supervisors.count() + errands.count();
        if std::mem::replace(&mut self.stuck_threads, stuck_threads) != stuck_threads {
            Series::new(catalogue::STUCK_THREADS, &[]).set(stuck_threads as u64);
        }
        let devices = self.slots.iter().filter(|slot| slot.has_opened).map(|slot| slot.record.clone()).collect();
        let mut board = self.shared.board.lock();
        board.devices = devices;
        board.stuck_threads = stuck_threads;
    }
}

impl Actor for Director {
    type Context = Context<Self>;
}

impl Handler<Event> for Director {
    type Result = ();

    fn handle(&mut self, event: Event, context: &mut Context<Self>) {
        // The host's logger and recorder run on this thread too.
        if let Err(error) = catch_panic(|| self.dispatch(event)) {
            let _ = catch_panic(|| log!(error, "in the director: {error}"));
        }
        self.publish();
        if self.advance_stop() {
            context.stop();
        }
    }
}
