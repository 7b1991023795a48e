//! One model actor as other threads see it. They can ask it to stop, detect a stall, and answer its requests if it is stuck.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use super::device::DeviceSession;
use super::id::next_id;
use super::replica::Replica;
use crate::error::Error;
use crate::process::deadline;
use crate::scheduler::{Deadlines, QueuedRequest, RequestRows, Timer};

/// How an actor has exceeded its device's stall limit.
#[derive(Clone, Copy)]
pub enum ActorTimeout {
    /// The actor has stayed in the back end.
    Stalled,
    /// The actor was asked to stop, and has not been joined.
    NotStopped,
}

/// Runs on the watchdog's thread, and must not block.
type OnTimeout = Box<dyn Fn(Arc<ActorHandle>, ActorTimeout) + Send + Sync>;

pub struct ActorHandle {
    pub id: u64,
    pub replica: Arc<Replica>,
    pub session: Arc<DeviceSession>,
    deadlines: Deadlines,
    on_timeout: OnTimeout,
    state: Mutex<ActorState>,
}

#[derive(Default)]
struct ActorState {
    /// The actor takes no more requests.
    is_stopping: bool,
    is_joined: bool,
    /// The actor's load has got as far as the device, which takes the blame for any failure from there on.
    has_reached_device: bool,
    /// When the actor entered the back end, if it is there.
    busy_since: Option<Instant>,
    /// The requests in the actor's batches, each as often as it has rows in one.
    requests: Vec<Arc<QueuedRequest>>,
    /// Left set between runs, so that a busy model wakes the watchdog once per stall limit and not once per request.
    stall_timer: Option<Timer>,
    stop_timer: Option<Timer>,
}

impl ActorHandle {
    pub fn new(
        replica: Arc<Replica>,
        session: Arc<DeviceSession>,
        deadlines: Deadlines,
        on_timeout: OnTimeout,
    ) -> Arc<Self> {
        Arc::new(Self { id: next_id(), replica, session, deadlines, on_timeout, state: Mutex::default() })
    }

    /// Has the actor take no more requests, and marks its replica as recovering. The actor must then be joined within
    /// the stall limit.
    pub fn request_stop(self: &Arc<Self>, cause: &Error) {
        let mut state = self.state.lock();
        if !state.is_stopping {
            state.is_stopping = true;
            state.stop_timer = Some(self.after_stall_limit(Instant::now(), Self::report_not_stopped));
        }
        drop(state);
        self.replica.mark_recovering(self.id, cause);
    }

    pub fn is_stopping(&self) -> bool {
        self.state.lock().is_stopping
    }

    /// An actor whose device is known to be lost leaves requests in the queue for its successor, even before it is asked
    /// to stop.
    pub fn takes_requests(&self) -> bool {
        !self.session.is_marked_lost() && !self.is_stopping()
    }

    pub fn mark_joined(&self) {
        let mut state = self.state.lock();
        state.is_joined = true;
        state.stop_timer = None;
        state.stall_timer = None;
    }

    pub fn is_joined(&self) -> bool {
        self.state.lock().is_joined
    }

    /// Records that the load goes on to the device. Returns false if the actor is stopping, and then it must not.
    pub fn try_reach_device(&self) -> bool {
        let mut state = self.state.lock();
        state.has_reached_device = !state.is_stopping;
        state.has_reached_device
    }

    pub fn has_reached_device(&self) -> bool {
        self.state.lock().has_reached_device
    }

    /// Starts timing a stay in the back end. Only a GPU can stall: the CPU may take as long as it needs.
    pub fn arm_stall_timer(self: &Arc<Self>) {
        let mut state = self.state.lock();
        let now = Instant::now();
        state.busy_since = Some(now);
        if state.stall_timer.is_none() && self.session.device.is_gpu() {
            state.stall_timer = Some(self.after_stall_limit(now, Self::check_for_stall));
        }
    }

    pub fn disarm_stall_timer(&self) {
        self.state.lock().busy_since = None;
    }

    /// Records that the actor owes these requests an answer.
    pub fn add_requests(&self, batch: &[RequestRows]) {
        self.state.lock().requests.extend(batch.iter().map(|part| part.request.clone()));
    }

    /// Records that the actor has run these rows, or is returning them to the queue.
    pub fn remove_requests(&self, batch: &[RequestRows]) {
        let requests = &mut self.state.lock().requests;
        for part in batch {
            if let Some(index) = requests.iter().position(|request| Arc::ptr_eq(request, &part.request)) {
                requests.remove(index);
            }
        }
    }

    /// Answers the requests of an actor that is stuck or has gone.
    pub fn fail_requests(&self, reason: &Error) {
        let requests = std::mem::take(&mut self.state.lock().requests);
        for request in requests {
            self.replica.queue.answer(&request, Err(reason.clone()));
        }
    }

    fn after_stall_limit(self: &Arc<Self>, start: Instant, action: fn(Arc<Self>)) -> Timer {
        let handle = Arc::downgrade(self);
        let time = deadline(start, self.session.device.stall_limit);
        self.deadlines.set(time, Box::new(move || handle.upgrade().into_iter().for_each(action)))
    }

    fn check_for_stall(self: Arc<Self>) {
        let mut state = self.state.lock();
        state.stall_timer = None;
        match state.busy_since {
            Some(since) if since.elapsed() >= self.session.device.stall_limit => {
                (self.on_timeout)(self.clone(), ActorTimeout::Stalled);
            }
            Some(since) => state.stall_timer = Some(self.after_stall_limit(since, Self::check_for_stall)),
            None => {}
        }
    }

    fn report_not_stopped(self: Arc<Self>) {
        (self.on_timeout)(self.clone(), ActorTimeout::NotStopped);
    }
}
