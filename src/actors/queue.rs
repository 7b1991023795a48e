//! Admission: the bounded queue through which requests reach a model's actor.
//!
//! The queue belongs to the model and not to an actor, so requests outlast a restart or a move to another device.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::backlog::{Backlog, Part};
use super::ticket::Ticket;
use crate::error::{Error, error};
use crate::options::{ModelOptions, Priority};

/// Where a ticket is counted. It begins nowhere.
const IN_LOBBY: u8 = 1;
const QUEUED: u8 = 2;
const TAKEN: u8 = 3;

pub type Bell = Arc<dyn Fn() + Send + Sync>;

pub struct Queue {
    /// Callers put requests here, and so never wait while the actor sorts its backlog.
    intake: (flume::Sender<Arc<Ticket>>, flume::Receiver<Arc<Ticket>>),
    backlog: Mutex<Backlog>,
    room: Mutex<Room>,
    /// The most requests, and the most bytes.
    capacity: (usize, u64),
    /// The answer to every request from here on.
    closed: OnceLock<Error>,
    bell: Mutex<Option<Bell>>,
    /// Whether the bell has rung and not been answered yet. So a mailbox holds one message, however long the queue is,
    /// and `Unload` never waits behind more.
    rung: AtomicBool,
}

/// The books. They are locked before the backlog.
struct Room {
    /// Requests that wait, by priority, and their rows and bytes.
    queued: [usize; Priority::ALL.len()],
    rows: usize,
    bytes: u64,
    /// Those that wait for room, in the order in which they get it.
    lobby: BTreeMap<(Reverse<Priority>, Instant, usize), Arc<Ticket>>,
    /// Requests that have not been answered, wherever they are.
    open: usize,
    last_used: Instant,
    /// How long the latest request took, if it was alone and worth polling for.
    lone_time: Option<Duration>,
    /// Another version takes the new requests.
    retired: bool,
    when_drained: Option<Box<dyn FnOnce() + Send>>,
}

pub enum Refusal {
    Error(Error),
    Retired,
}

fn lobby_key(ticket: &Ticket) -> (Reverse<Priority>, Instant, usize) {
    (Reverse(ticket.terms.priority), ticket.made, std::ptr::from_ref(ticket).addr())
}

impl Ticket {
    /// Whether the request still waits for its first batch.
    pub fn is_waiting(&self) -> bool {
        matches!(self.place.load(Ordering::Relaxed), IN_LOBBY | QUEUED)
    }
}

impl Queue {
    pub(super) fn new(options: &ModelOptions) -> Arc<Self> {
        let (queued, rows, bytes, lobby, open, retired, when_drained) = Default::default();
        Arc::new(Self {
            // flume adds 1 to the capacity.
            intake: flume::bounded(options.queue_capacity.min(usize::MAX - 1)),
            backlog: Mutex::default(),
            room: Mutex::new(Room {
                queued,
                rows,
                bytes,
                lobby,
                open,
                last_used: Instant::now(),
                lone_time: None,
                retired,
                when_drained,
            }),
            capacity: (options.queue_capacity, options.queue_bytes),
            closed: OnceLock::new(),
            bell: Mutex::new(None),
            rung: AtomicBool::new(false),
        })
    }

    /// Requests that wait for their turn or for room.
    pub fn len(&self) -> usize {
        let room = self.room.lock();
        room.queued.iter().sum::<usize>() + room.lobby.len()
    }

    /// The rows that wait, and the highest priority among them.
    pub fn demand(&self) -> (usize, Option<Priority>) {
        let room = self.room.lock();
        (room.rows, Priority::ALL.into_iter().rfind(|&priority| room.queued[priority as usize] > 0))
    }

    /// How many requests have not been answered, and when the latest came.
    pub fn activity(&self) -> (usize, Instant) {
        let room = self.room.lock();
        (room.open, room.last_used)
    }

    /// How long a request is likely to take, if it is the only one and so was the last.
    pub fn lone_time(&self) -> Option<Duration> {
        let room = self.room.lock();
        room.lone_time.filter(|_| room.open == 1)
    }

    /// The actor is about to answer a request that took `time`, unless it is not worth polling for.
    pub fn note_time(&self, time: Option<Duration>) {
        let mut room = self.room.lock();
        room.lone_time = time.filter(|_| room.open == 1);
    }

    pub fn closed(&self) -> Option<&Error> {
        self.closed.get()
    }

    /// Whether another request could come now.
    pub fn can_grow(&self) -> bool {
        let room = self.room.lock();
        let has_room = room.lobby.is_empty() && room.queued.iter().sum::<usize>() < self.capacity.0;
        has_room && !room.retired && self.closed().is_none()
    }

    pub fn push(&self, ticket: &Arc<Ticket>, model: &str) -> Result<(), Refusal> {
        let mut room = self.room.lock();
        if room.retired {
            return Err(Refusal::Retired);
        } else if let Some(reason) = self.closed() {
            return Err(Refusal::Error(reason.clone()));
        } else if room.lobby.is_empty() && self.fits(&room, ticket) {
            self.admit(&mut room, ticket.clone());
        } else if ticket.terms.patient {
            ticket.place.store(IN_LOBBY, Ordering::Relaxed);
            room.lobby.insert(lobby_key(ticket), ticket.clone());
        } else {
            let requests = room.queued.iter().sum::<usize>();
            let bytes = room.bytes;
            let full = error!(
                Overloaded,
                "the queue of model \"{model}\" is full: it holds {requests} requests of {bytes} bytes"
            );
            return Err(Refusal::Error(full));
        }
        room.open += 1;
        room.last_used = ticket.made;
        drop(room);
        self.ring();
        Ok(())
    }

    /// Every request that waits, for the actor to choose from. It must not answer one while it holds them.
    pub fn backlog(&self) -> MutexGuard<'_, Backlog> {
        let mut backlog = self.backlog.lock();
        backlog.extend(self.intake.1.try_iter());
        backlog
    }

    /// These have left the backlog for a batch, and their room goes to others.
    pub fn take<'a>(&self, tickets: impl Iterator<Item = &'a Arc<Ticket>>) {
        let mut room = self.room.lock();
        for ticket in tickets.filter(|ticket| ticket.place.load(Ordering::Relaxed) == QUEUED) {
            ticket.place.store(TAKEN, Ordering::Relaxed);
            room.dequeue(ticket);
        }
        self.empty_lobby(&mut room);
    }

    /// Takes back what was in a batch and has not been answered.
    pub fn put_back(&self, parts: Vec<Part>) {
        self.backlog.lock().put_back(parts);
        match self.closed() {
            Some(reason) => drop(self.close(reason.clone())),
            None => self.ring(),
        }
    }

    /// A request has its answer.
    pub(super) fn settle(&self, ticket: &Ticket) {
        let mut room = self.room.lock();
        match ticket.place.swap(0, Ordering::Relaxed) {
            IN_LOBBY => drop(room.lobby.remove(&lobby_key(ticket))),
            QUEUED => room.dequeue(ticket),
            TAKEN => {}
            _ => return,
        }
        room.open -= 1;
        let admitted = self.empty_lobby(&mut room);
        let drained = if room.open == 0 { room.when_drained.take() } else { None };
        drop(room);
        if admitted {
            self.ring();
        }
        drained.into_iter().for_each(|action| action());
    }

    /// Turns new requests away, and calls `when_drained` once all the others have their answers.
    pub fn retire(&self, when_drained: impl FnOnce() + Send + 'static) {
        let mut room = self.room.lock();
        room.retired = true;
        if room.open > 0 {
            room.when_drained = Some(Box::new(when_drained));
        } else {
            drop(room);
            when_drained();
        }
    }

    /// Refuses new requests, then answers the waiting ones and counts them. The first reason given stands.
    pub fn close(&self, reason: Error) -> usize {
        let mut room = self.room.lock();
        let reason = self.closed.get_or_init(|| reason);
        let mut waiting = self.backlog().clear();
        waiting.extend(std::mem::take(&mut room.lobby).into_values());
        drop(room);
        // The answer of one may be what led here, and then its slot is locked.
        waiting.into_iter().filter(|ticket| ticket.is_open() && ticket.answer(Err(reason.clone()))).count()
    }

    /// Sets what tells of requests. It must not block.
    pub fn attach(&self, bell: Option<Bell>) {
        *self.bell.lock() = bell;
        self.listen();
    }

    /// The bell may ring again.
    pub fn listen(&self) {
        self.rung.store(false, Ordering::SeqCst);
        if !self.backlog().is_empty() {
            self.ring();
        }
    }

    fn ring(&self) {
        if !self.rung.swap(true, Ordering::SeqCst) {
            let bell = self.bell.lock().clone();
            bell.iter().for_each(|bell| bell());
        }
    }

    /// A request that is over the bytes by itself fits an empty queue.
    fn fits(&self, room: &Room, ticket: &Ticket) -> bool {
        let requests: usize = room.queued.iter().sum();
        requests == 0 || (requests < self.capacity.0 && room.bytes + ticket.bytes <= self.capacity.1)
    }

    fn admit(&self, room: &mut Room, ticket: Arc<Ticket>) {
        ticket.place.store(QUEUED, Ordering::Relaxed);
        room.queued[ticket.terms.priority as usize] += 1;
        room.rows += ticket.form.rows;
        room.bytes += ticket.bytes;
        // The intake is full only of requests that were answered while the actor was busy.
        if let Err(full) = self.intake.0.try_send(ticket) {
            let mut backlog = self.backlog();
            backlog.extend([full.into_inner()].into_iter());
            backlog.sweep();
        }
    }

    /// Says whether any request got room.
    fn empty_lobby(&self, room: &mut Room) -> bool {
        let before = room.lobby.len();
        while room.lobby.values().next().is_some_and(|ticket| self.fits(room, ticket))
            && let Some((_, ticket)) = room.lobby.pop_first()
        {
            self.admit(room, ticket);
        }
        room.lobby.len() < before
    }
}

impl Room {
    fn dequeue(&mut self, ticket: &Ticket) {
        self.queued[ticket.terms.priority as usize] -= 1;
        self.rows -= ticket.form.rows;
        self.bytes -= ticket.bytes;
    }
}
