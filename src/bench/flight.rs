//! Requests in flight. None has a thread or a task: its waker notes the time, and tells whoever collects answers.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Instant;

use parking_lot::Mutex;

use super::endpoint::Call;
use crate::{Result, Tensor};

/// What was sent, where, and when.
#[derive(Clone, Copy)]
pub struct Sent {
    /// The model's place in its traffic.
    pub model: usize,
    pub copy: usize,
    /// The request's place in the model's pool.
    pub request: usize,
    pub due: Instant,
    pub sent: Instant,
    pub found_parked: bool,
}

pub struct Landing {
    pub sent: Sent,
    pub at: Instant,
    pub answer: Result<Vec<Tensor>>,
}

enum Event {
    Woken(Arc<Flight>),
    Landed(Landing),
}

struct Flight {
    sent: Sent,
    /// `None` once it has landed.
    call: Mutex<Option<Call>>,
    woken: Mutex<Option<Instant>>,
    events: flume::Sender<Event>,
}

/// The sending end.
pub struct Departures {
    events: flume::Sender<Event>,
    /// The latest flights, back to the oldest that has not landed. A flight is kept alive by its waker.
    recent: VecDeque<Weak<Flight>>,
    count: u64,
}

/// The collecting end, for the same thread or another.
pub struct Arrivals {
    events: flume::Receiver<Event>,
    count: u64,
}

pub fn channel() -> (Departures, Arrivals) {
    let (sender, receiver) = flume::unbounded();
    (Departures { events: sender, recent: VecDeque::new(), count: 0 }, Arrivals { events: receiver, count: 0 })
}

impl Departures {
    pub fn launch(&mut self, sent: Sent, call: Call) {
        let call = Mutex::new(Some(call));
        let events = self.events.clone();
        let flight = Arc::new(Flight { sent, call, woken: Mutex::new(None), events });
        while self.recent.pop_front_if(|oldest| oldest.strong_count() == 0).is_some() {}
        self.recent.push_back(Arc::downgrade(&flight));
        self.count += 1;
        if let Some(landing) = flight.poll() {
            let _ = self.events.send(Event::Landed(landing));
        }
    }

    /// Cancels the flights that have not landed.
    pub fn abandon(self) -> impl Iterator<Item = Sent> {
        let flights = self.recent.into_iter().filter_map(|flight| flight.upgrade());
        flights.filter_map(|flight| flight.call.lock().take().map(|_| flight.sent))
    }
}

impl Arrivals {
    /// The next answer. Once `deadline` has passed, only those that are there already.
    pub fn next(&mut self, deadline: Instant) -> Option<Landing> {
        loop {
            let landing = match self.events.recv_deadline(deadline).ok()? {
                Event::Woken(flight) => flight.poll(),
                Event::Landed(landing) => Some(landing),
            };
            if landing.is_some() {
                self.count += 1;
                return landing;
            }
        }
    }

    pub fn has_all(&self, departures: &Departures) -> bool {
        self.count == departures.count
    }
}

impl Flight {
    fn poll(self: &Arc<Self>) -> Option<Landing> {
        let mut call = self.call.lock();
        let waker = Waker::from(self.clone());
        let polled = call.as_mut()?.as_mut().poll(&mut Context::from_waker(&waker));
        let Poll::Ready(answer) = polled else { return None };
        *call = None;
        Some(Landing { sent: self.sent, at: self.woken.lock().unwrap_or_else(Instant::now), answer })
    }
}

impl Wake for Flight {
    fn wake(self: Arc<Self>) {
        *self.woken.lock() = Some(Instant::now());
        let _ = self.events.send(Event::Woken(self.clone()));
    }
}
