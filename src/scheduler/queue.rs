//! Admission control: the bounded queue through which requests reach a model actor, and through which they are answered.
//!
//! The queue belongs to a replica and not to its actor, so requests outlast a restart or a move to another device.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::Thread;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::backlog::{Backlog, RequestRows};
use super::request::{Position, QueuedRequest};
use crate::error::{Error, Result, error};
use crate::options::{ModelOptions, Priority};
use crate::process::catch_panic;
use crate::telemetry::{ModelMetrics, Outcome};
use crate::tensor::Tensor;

/// Sends a message to an actor. A notifier runs on any thread, so it must do nothing else.
pub type Notifier = Arc<dyn Fn() + Send + Sync>;

pub struct Queue {
    /// Callers put requests in this channel, and so wait for the backlog's lock only if the channel is full.
    sender: flume::Sender<Arc<QueuedRequest>>,
    receiver: flume::Receiver<Arc<QueuedRequest>>,
    backlog: Mutex<Backlog>,
    /// Stands for [`Backlog::mark_stale`], so that callers need not wait for the backlog's lock.
    is_backlog_stale: AtomicBool,
    /// Locked before `backlog`.
    admission: Mutex<Admission>,
    max_requests: usize,
    max_bytes: u64,
    /// Once set, the answer to every request.
    close_reason: OnceLock<Error>,
    on_request: Mutex<Option<Notifier>>,
    /// Set from a notification until [`rearm`](Self::rearm). An actor's mailbox thus holds one message for requests,
    /// however long the queue is, and a message to stop never waits behind more.
    is_notified: AtomicBool,
    /// The requests that this replica has answered with outputs. The `metrics` count those of all replicas together.
    successes: AtomicU64,
    metrics: Arc<ModelMetrics>,
}

/// The counts by which requests are admitted.
struct Admission {
    queued_by_priority: [usize; Priority::ALL.len()],
    queued_rows: usize,
    queued_bytes: u64,
    /// The requests that wait for room, in the order in which they get it.
    waiters: BTreeMap<WaiterKey, Arc<QueuedRequest>>,
    /// The requests that have not been answered, wherever they are.
    unanswered: usize,
    last_arrival: Instant,
    /// How long the latest request took, if it was the only one and its answer was worth a spin-wait.
    solo_latency: Option<Duration>,
    /// Set when another version takes the new requests.
    is_retired: bool,
    on_drained: Option<Notifier>,
    /// An actor whose batch may be overtaken, and the priority of that batch.
    overtaken: Option<(Thread, Priority)>,
}

/// Priority, then age. The request's address tells equal ones apart.
type WaiterKey = (Reverse<Priority>, Instant, usize);

fn waiter_key(request: &QueuedRequest) -> WaiterKey {
    (Reverse(request.options.priority), request.created, std::ptr::from_ref(request).addr())
}

/// An answer on its way to a request.
struct Ending<'a> {
    request: &'a QueuedRequest,
    outcome: Outcome,
    answer: Result<Vec<Tensor>>,
    is_due_to_deadline: bool,
}

impl<'a> Ending<'a> {
    fn new(request: &'a QueuedRequest, answer: Result<Vec<Tensor>>) -> Self {
        let outcome = answer.as_ref().map_or_else(|error| Outcome::of_error(error.kind()), |_| Outcome::Succeeded);
        Self { request, outcome, answer, is_due_to_deadline: matches!(outcome, Outcome::Expired) }
    }
}

/// Why a request was not admitted.
#[derive(Clone)]
pub enum Refusal {
    Error(Error),
    /// The caller should try the model's current version.
    Retired,
}

impl Queue {
    pub fn new(options: &ModelOptions, metrics: Arc<ModelMetrics>) -> Arc<Self> {
        // flume adds 1 to the capacity.
        let (sender, receiver) = flume::bounded(options.queue_capacity.min(usize::MAX - 1));
        let admission = Admission {
            queued_by_priority: Default::default(),
            queued_rows: 0,
            queued_bytes: 0,
            waiters: BTreeMap::new(),
            unanswered: 0,
            last_arrival: Instant::now(),
            solo_latency: None,
            is_retired: false,
            on_drained: None,
            overtaken: None,
        };
        Arc::new(Self {
            sender,
            receiver,
            backlog: Mutex::default(),
            is_backlog_stale: AtomicBool::new(false),
            admission: Mutex::new(admission),
            max_requests: options.queue_capacity,
            max_bytes: options.queue_bytes,
            close_reason: OnceLock::new(),
            on_request: Mutex::new(None),
            is_notified: AtomicBool::new(false),
            successes: AtomicU64::new(0),
            metrics,
        })
    }

    pub fn push(&self, request: &Arc<QueuedRequest>, model_name: &str) -> Result<(), Refusal> {
        let mut admission = self.admission.lock();
        if admission.is_retired {
            return Err(Refusal::Retired);
        }
        if let Some(reason) = self.close_reason() {
            return Err(Refusal::Error(reason.clone()));
        }
        // A caller that has fallen behind can catch up only if its dead requests wake no thread.
        if request.options.deadline.is_some_and(|deadline| deadline <= request.created) {
            drop(admission);
            let late = error!(DeadlineExceeded, "the request came to model \"{model_name}\" after its deadline");
            return Err(Refusal::Error(late));
        }
        if admission.waiters.is_empty() && self.has_room(&admission, request) {
            self.admit(&mut admission, request.clone());
        } else if request.options.wait_for_room {
            request.set_position(Position::WaitingForRoom);
            admission.waiters.insert(waiter_key(request), request.clone());
            // The request may outrank the other waiters, and fit where they do not.
            self.admit_waiters(&mut admission);
        } else {
            let requests = admission.queued();
            let bytes = admission.queued_bytes;
            drop(admission);
            return Err(Refusal::Error(error!(
                Overloaded,
                "the queue of model \"{model_name}\" is full: it holds {requests} requests of {bytes} bytes"
            )));
        }
        admission.unanswered += 1;
        admission.last_arrival = request.created;
        drop(admission);
        self.notify();
        Ok(())
    }

    /// Drains the channel into the backlog, for the actor to choose from. No request may be answered under this lock.
    pub fn lock_backlog(&self) -> MutexGuard<'_, Backlog> {
        let mut backlog = self.backlog.lock();
        if self.is_backlog_stale.swap(false, Ordering::SeqCst) {
            backlog.mark_stale();
        }
        self.receiver.drain().for_each(|request| backlog.push(request));
        backlog
    }

    /// Changes the deadline of a request that has been pushed.
    pub fn set_deadline(&self, request: &QueuedRequest, deadline: Instant) {
        if request.set_deadline(deadline) {
            self.is_backlog_stale.store(true, Ordering::SeqCst);
        }
    }

    /// Gives the room of requests to others, once their last rows have left the backlog for `batch`.
    pub fn mark_batched(&self, batch: &[RequestRows]) {
        let mut admission = self.admission.lock();
        for RequestRows { request, rows, .. } in batch {
            request.set_begun(true);
            if rows.end == request.shape.rows && request.position() == Position::HoldsRoom {
                request.set_position(Position::RoomReleased);
                admission.release_room(request);
            }
        }
        self.admit_waiters(&mut admission);
    }

    /// Takes back the rows of a batch that has failed, or whose actor is stopping. Their requests count as queued again,
    /// even beyond the capacity, unless their time in the queue has run out meanwhile.
    pub fn requeue(&self, batch: Vec<RequestRows>) {
        let mut admission = self.admission.lock();
        let mut timed_out = Vec::new();
        for RequestRows { request, rows, .. } in &batch {
            if rows.start == 0 {
                request.set_begun(false);
                timed_out.extend(request.queue_timeout.get().map(|error| (request.clone(), error.clone())));
            }
            if request.position() == Position::RoomReleased {
                admission.take_room(request);
            }
        }
        self.backlog.lock().requeue(batch);
        drop(admission);
        for (request, error) in timed_out {
            self.time_out(&request, error);
        }
        match self.close_reason() {
            // The queue has been closed meanwhile, so what was just put back must be answered.
            Some(reason) => drop(self.close(reason.clone())),
            None => self.notify(),
        }
    }

    /// Answers `request`, unless it has an answer already. Returns whether this answer was the first.
    pub fn answer(&self, request: &QueuedRequest, answer: Result<Vec<Tensor>>) -> bool {
        self.finish(vec![Ending::new(request, answer)]) == 1
    }

    /// Does as [`Self::answer`] for each request, but contends with new requests for the lock only once.
    pub fn answer_all<'a>(&self, answers: impl IntoIterator<Item = (&'a QueuedRequest, Result<Vec<Tensor>>)>) {
        self.finish(answers.into_iter().map(|(request, answer)| Ending::new(request, answer)).collect());
    }

    /// Answers `request` with `error`: now if its run has not begun, and otherwise if it is requeued.
    pub fn time_out(&self, request: &QueuedRequest, error: Error) {
        // Under this lock, either `requeue` finds the error, or the request is found to be back in the queue.
        let admission = self.admission.lock();
        let error = request.queue_timeout.get_or_init(|| error);
        let has_begun = request.has_begun();
        drop(admission);
        if !has_begun {
            self.finish(vec![Ending { is_due_to_deadline: false, ..Ending::new(request, Err(error.clone())) }]);
        }
    }

    /// Ends a request whose caller has gone. If the request has not begun to run, it never will.
    pub fn cancel(&self, request: &QueuedRequest) {
        if !request.is_answered() {
            self.finish(vec![Ending { outcome: Outcome::Cancelled, ..Ending::new(request, Ok(Vec::new())) }]);
        }
    }

    /// Turns new requests away, and calls `on_drained` once all the others have their answers.
    pub fn retire(&self, on_drained: Notifier) {
        let mut admission = self.admission.lock();
        admission.is_retired = true;
        if admission.unanswered > 0 {
            admission.on_drained = Some(on_drained);
        } else {
            drop(admission);
            on_drained();
        }
    }

    /// Refuses new requests, answers the waiting ones, and returns their number. The first reason given stands.
    pub fn close(&self, reason: Error) -> usize {
        let mut admission = self.admission.lock();
        let reason = self.close_reason.get_or_init(|| reason);
        let mut waiting = self.lock_backlog().clear();
        waiting.extend(std::mem::take(&mut admission.waiters).into_values());
        drop(admission);
        waiting.iter().filter(|request| self.answer(request, Err(reason.clone()))).count()
    }

    pub fn close_reason(&self) -> Option<&Error> {
        self.close_reason.get()
    }

    /// Sets who is told of requests, and tells them of any that wait.
    pub fn set_notifier(&self, on_request: Option<Notifier>) {
        *self.on_request.lock() = on_request;
        self.rearm();
    }

    /// Allows the next notification, and sends it at once if a request waits.
    pub fn rearm(&self) {
        self.is_notified.store(false, Ordering::SeqCst);
        if !self.lock_backlog().is_empty() {
            self.notify();
        }
    }

    /// Takes all queued requests, and allows the next notification. They keep their room until they are answered.
    pub fn take_all(&self) -> Vec<Arc<QueuedRequest>> {
        self.is_notified.store(false, Ordering::SeqCst);
        let requests = self.lock_backlog().clear();
        requests.iter().for_each(|request| request.set_begun(true));
        requests
    }

    /// The number of requests that are queued or wait for room.
    pub fn len(&self) -> usize {
        let admission = self.admission.lock();
        admission.queued() + admission.waiters.len()
    }

    pub fn queued_rows(&self) -> usize {
        self.admission.lock().queued_rows
    }

    /// The highest priority of a queued request, if there is one.
    pub fn highest_priority(&self) -> Option<Priority> {
        let admission = self.admission.lock();
        Priority::ALL.into_iter().rfind(|&priority| admission.queued_by_priority[priority as usize] > 0)
    }

    /// Parks this thread until a request above `priority` is queued, and then returns true. Returns false once
    /// `keeps_waiting` does. Whatever changes that answer must unpark the thread.
    pub fn wait_for_priority_above(&self, priority: Priority, keeps_waiting: &mut dyn FnMut() -> bool) -> bool {
        self.admission.lock().overtaken = Some((std::thread::current(), priority));
        let has_request = loop {
            if !keeps_waiting() {
                break false;
            }
            if self.highest_priority() > Some(priority) {
                break true;
            }
            std::thread::park();
        };
        self.admission.lock().overtaken = None;
        has_request
    }

    pub fn unanswered(&self) -> usize {
        self.admission.lock().unanswered
    }

    pub fn successes(&self) -> u64 {
        self.successes.load(Ordering::Relaxed)
    }

    pub fn last_arrival(&self) -> Instant {
        self.admission.lock().last_arrival
    }

    /// Says whether another request could be queued now.
    pub fn can_grow(&self) -> bool {
        let admission = self.admission.lock();
        let has_room = admission.waiters.is_empty() && admission.queued() < self.max_requests;
        has_room && !admission.is_retired && self.close_reason().is_none()
    }

    /// When `request` is likely to be answered. That is known only if it is alone, as the request before it was.
    pub fn expected_answer(&self, request: &QueuedRequest) -> Option<Instant> {
        let admission = self.admission.lock();
        admission.solo_latency.filter(|_| admission.unanswered == 1).map(|latency| request.created + latency)
    }

    #[cfg(feature = "server")]
    pub fn answered_alone(&self) -> bool {
        self.admission.lock().solo_latency.is_some()
    }

    /// Notes the latency of a request that is about to be answered. `None` means that it was not worth a spin-wait.
    pub fn note_latency(&self, latency: Option<Duration>) {
        let mut admission = self.admission.lock();
        admission.solo_latency = latency.filter(|_| admission.unanswered == 1);
    }

    /// The way of every answer. No lock is held from one step to the next, and a caller is woken last, so it finds its
    /// request's room free and its outcome counted. Returns the number of answers that were the first.
    fn finish(&self, mut endings: Vec<Ending>) -> usize {
        endings.retain(|ending| ending.request.claim_answer());
        let count = endings.len();
        if count > 0 {
            self.remove(&endings);
        }
        for Ending { request, outcome, answer, .. } in endings {
            if matches!(outcome, Outcome::Succeeded) {
                self.successes.fetch_add(1, Ordering::Relaxed);
            }
            // Spans and metrics run the application's code, whose panic must not cost the request its answer.
            let _ = catch_panic(|| {
                request.drop_payload();
                self.metrics.count(outcome);
            });
            request.reply.send(answer);
        }
        count
    }

    /// Stops counting answered requests, and gives their room to the waiters.
    fn remove(&self, endings: &[Ending]) {
        let mut admission = self.admission.lock();
        for &Ending { request, is_due_to_deadline, .. } in endings {
            match request.position() {
                Position::Outside => continue,
                Position::WaitingForRoom => drop(admission.waiters.remove(&waiter_key(request))),
                Position::HoldsRoom => {
                    admission.release_room(request);
                    // The backlog sheds a late request by itself.
                    self.is_backlog_stale.fetch_or(!is_due_to_deadline, Ordering::SeqCst);
                }
                Position::RoomReleased => {}
            }
            request.set_position(Position::Outside);
            admission.unanswered -= 1;
        }
        let has_admitted = self.admit_waiters(&mut admission);
        let on_drained = if admission.unanswered == 0 { admission.on_drained.take() } else { None };
        drop(admission);
        if has_admitted {
            self.notify();
        }
        if let Some(on_drained) = on_drained {
            on_drained();
        }
    }

    fn notify(&self) {
        if self.is_notified.swap(true, Ordering::SeqCst) {
            return;
        }
        let on_request = self.on_request.lock().clone();
        if let Some(on_request) = on_request {
            on_request();
        }
    }

    /// An empty queue has room even for a request that is over the limit on bytes.
    fn has_room(&self, admission: &Admission, request: &QueuedRequest) -> bool {
        let requests = admission.queued();
        let bytes = admission.queued_bytes + request.input_bytes;
        requests == 0 || (requests < self.max_requests && bytes <= self.max_bytes)
    }

    fn admit(&self, admission: &mut Admission, request: Arc<QueuedRequest>) {
        admission.take_room(&request);
        let priority = request.options.priority;
        // The channel is full only of requests that were answered while the actor was busy.
        if let Err(full) = self.sender.try_send(request) {
            let mut backlog = self.lock_backlog();
            backlog.push(full.into_inner());
            backlog.remove_answered();
        }
        if let Some((actor, _)) = admission.overtaken.as_ref().filter(|(_, running)| priority > *running) {
            actor.unpark();
        }
    }

    /// Returns whether any waiter got room.
    fn admit_waiters(&self, admission: &mut Admission) -> bool {
        let before = admission.waiters.len();
        while admission.waiters.values().next().is_some_and(|request| self.has_room(admission, request))
            && let Some((_, request)) = admission.waiters.pop_first()
        {
            self.admit(admission, request);
        }
        admission.waiters.len() < before
    }
}

impl Admission {
    fn queued(&self) -> usize {
        self.queued_by_priority.iter().sum()
    }

    fn take_room(&mut self, request: &QueuedRequest) {
        request.set_position(Position::HoldsRoom);
        self.queued_by_priority[request.options.priority as usize] += 1;
        self.queued_rows += request.shape.rows;
        self.queued_bytes += request.input_bytes;
    }

    fn release_room(&mut self, request: &QueuedRequest) {
        self.queued_by_priority[request.options.priority as usize] -= 1;
        self.queued_rows -= request.shape.rows;
        self.queued_bytes -= request.input_bytes;
    }
}
