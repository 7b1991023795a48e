//! Tracks requests in flight without a thread or a task for each. A request's waker notes the time of the response,
//! and hands the request to the thread that collects completions.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Instant;

use parking_lot::Mutex;

use super::endpoint::ResponseFuture;
use crate::{Result, Tensor};

/// Says which request was sent to which model, and when.
#[derive(Clone, Copy)]
pub struct SentRequest {
    /// An index into the models of the request's traffic.
    pub model: usize,
    pub copy: usize,
    /// An index into the model's request pool.
    pub pool_index: usize,
    /// The time at which the schedule wanted the request sent. Latency counts from here.
    pub due_at: Instant,
    pub sent_at: Instant,
    pub found_parked: bool,
}

pub struct Completion {
    pub request: SentRequest,
    pub completed_at: Instant,
    pub response: Result<Vec<Tensor>>,
}

/// Serves as the waker of its own future, which keeps the request alive.
struct InFlightRequest {
    request: SentRequest,
    /// Becomes `None` when the request completes or is cancelled.
    future: Mutex<Option<ResponseFuture>>,
    woken_at: Mutex<Option<Instant>>,
    woken: flume::Sender<Arc<InFlightRequest>>,
}

/// The requests of one sending thread.
pub struct RequestTracker {
    woken: flume::Sender<Arc<InFlightRequest>>,
    ready: flume::Sender<Completion>,
    /// Every request since the oldest that has not completed.
    recent: VecDeque<Weak<InFlightRequest>>,
    sent_count: u64,
}

/// Collects the responses of all its trackers.
#[derive(Default)]
pub struct CompletionQueue {
    woken: Inbox<Arc<InFlightRequest>>,
    /// The responses that were there at the first poll, such as refusals. A flood of them must not contend for a lock
    /// with the wakers, which run on a model's thread.
    ready: Inbox<Completion>,
    completed_count: u64,
}

/// A channel whose receiver takes all that has arrived under one hold of its lock.
struct Inbox<T> {
    sender: flume::Sender<T>,
    receiver: flume::Receiver<T>,
    taken: VecDeque<T>,
}

impl RequestTracker {
    /// Polls `future` for the first time. The response will arrive in the [`CompletionQueue`].
    pub fn track(&mut self, request: SentRequest, future: ResponseFuture) {
        let in_flight = Arc::new(InFlightRequest {
            request,
            future: Mutex::new(Some(future)),
            woken_at: Mutex::new(None),
            woken: self.woken.clone(),
        });
        while self.recent.pop_front_if(|oldest| oldest.strong_count() == 0).is_some() {}
        self.recent.push_back(Arc::downgrade(&in_flight));
        self.sent_count += 1;
        if let Some(completion) = in_flight.poll() {
            let _ = self.ready.send(completion);
        }
    }

    pub fn sent_count(&self) -> u64 {
        self.sent_count
    }

    /// Cancels the requests that have not completed, and returns them.
    pub fn cancel_pending(mut self) -> Vec<SentRequest> {
        let mut cancelled = Vec::new();
        while let Some(recent) = self.recent.pop_front() {
            if let Some(in_flight) = recent.upgrade()
                && in_flight.future.lock().take().is_some()
            {
                cancelled.push(in_flight.request);
            }
        }
        cancelled
    }
}

impl CompletionQueue {
    pub fn new_tracker(&self) -> RequestTracker {
        let woken = self.woken.sender.clone();
        let ready = self.ready.sender.clone();
        RequestTracker { woken, ready, recent: VecDeque::new(), sent_count: 0 }
    }

    /// Waits for the next completion. After `deadline`, returns only those that have already arrived. No other thread
    /// may track a request meanwhile, since a response that is ready at once would not end the wait.
    pub fn next(&mut self, deadline: Instant) -> Option<Completion> {
        loop {
            if let Some(completion) = self.try_next() {
                return Some(completion);
            }
            self.woken.taken.push_back(self.woken.receiver.recv_deadline(deadline).ok()?);
        }
    }

    /// Returns a completion that has already arrived.
    pub fn try_next(&mut self) -> Option<Completion> {
        let completion = self.next_taken().or_else(|| {
            self.woken.take_arrived();
            self.ready.take_arrived();
            self.next_taken()
        })?;
        self.completed_count += 1;
        Some(completion)
    }

    pub fn completed_count(&self) -> u64 {
        self.completed_count
    }

    fn next_taken(&mut self) -> Option<Completion> {
        let mut woken = std::iter::from_fn(|| self.woken.taken.pop_front());
        woken.find_map(|in_flight| in_flight.poll()).or_else(|| self.ready.taken.pop_front())
    }
}

impl<T> Default for Inbox<T> {
    fn default() -> Self {
        let (sender, receiver) = flume::unbounded();
        Self { sender, receiver, taken: VecDeque::new() }
    }
}

impl<T> Inbox<T> {
    fn take_arrived(&mut self) {
        self.taken.extend(self.receiver.drain());
    }
}

impl InFlightRequest {
    fn poll(self: &Arc<Self>) -> Option<Completion> {
        let mut future = self.future.lock();
        let waker = Waker::from(self.clone());
        let polled = future.as_mut()?.as_mut().poll(&mut Context::from_waker(&waker));
        let Poll::Ready(response) = polled else { return None };
        *future = None;
        let completed_at = self.woken_at.lock().unwrap_or_else(Instant::now);
        Some(Completion { request: self.request, completed_at, response })
    }
}

impl Wake for InFlightRequest {
    fn wake(self: Arc<Self>) {
        *self.woken_at.lock() = Some(Instant::now());
        let _ = self.woken.send(self.clone());
    }
}
