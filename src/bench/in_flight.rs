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

enum InFlightEvent {
    Woken(Arc<InFlightRequest>),
    /// The response was ready at the first poll.
    Completed(Completion),
}

/// Serves as the waker of its own future, which keeps the request alive.
struct InFlightRequest {
    request: SentRequest,
    /// Becomes `None` when the request completes or is cancelled.
    future: Mutex<Option<ResponseFuture>>,
    woken_at: Mutex<Option<Instant>>,
    events: flume::Sender<InFlightEvent>,
}

/// The sending thread's end of a [`channel`].
pub struct RequestTracker {
    events: flume::Sender<InFlightEvent>,
    /// Every request since the oldest that has not completed.
    recent: VecDeque<Weak<InFlightRequest>>,
    sent_count: u64,
}

/// The collecting thread's end of a [`channel`]. One thread may hold both ends.
pub struct CompletionQueue {
    events: flume::Receiver<InFlightEvent>,
    completed_count: u64,
}

pub fn channel() -> (RequestTracker, CompletionQueue) {
    let (sender, receiver) = flume::unbounded();
    let tracker = RequestTracker { events: sender, recent: VecDeque::new(), sent_count: 0 };
    (tracker, CompletionQueue { events: receiver, completed_count: 0 })
}

impl RequestTracker {
    /// Polls `future` for the first time. The response will arrive in the [`CompletionQueue`].
    pub fn track(&mut self, request: SentRequest, future: ResponseFuture) {
        let in_flight = Arc::new(InFlightRequest {
            request,
            future: Mutex::new(Some(future)),
            woken_at: Mutex::new(None),
            events: self.events.clone(),
        });
        while self.recent.pop_front_if(|oldest| oldest.strong_count() == 0).is_some() {}
        self.recent.push_back(Arc::downgrade(&in_flight));
        self.sent_count += 1;
        if let Some(completion) = in_flight.poll() {
            let _ = self.events.send(InFlightEvent::Completed(completion));
        }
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
    /// Waits for the next completion. After `deadline`, returns only those that have already arrived.
    pub fn next(&mut self, deadline: Instant) -> Option<Completion> {
        loop {
            let completion = match self.events.recv_deadline(deadline).ok()? {
                InFlightEvent::Woken(in_flight) => in_flight.poll(),
                InFlightEvent::Completed(completion) => Some(completion),
            };
            if completion.is_some() {
                self.completed_count += 1;
                return completion;
            }
        }
    }

    /// Returns true once every request that `tracker` has seen has been collected.
    pub fn is_drained(&self, tracker: &RequestTracker) -> bool {
        self.completed_count == tracker.sent_count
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
        let _ = self.events.send(InFlightEvent::Woken(self.clone()));
    }
}
