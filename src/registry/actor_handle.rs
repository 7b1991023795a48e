//! One model actor as other threads see it. They can ask it to stop, detect a stall, and answer its requests if it is stuck.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::device::DeviceSession;
use super::id::next_id;
use super::replica::Replica;
use crate::error::Error;
use crate::process::deadline;
use crate::scheduler::{Deadlines, QueuedRequest, RequestRows, Timer};

/// How an actor has run out of time.
#[derive(Clone, Copy)]
pub enum ActorTimeout {
    /// One call into the driver has taken this long.
    Stalled(Duration),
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
    driver_call: Option<DriverCall>,
    /// The requests in the actor's batches, each as often as it has rows in one.
    requests: Vec<Arc<QueuedRequest>>,
    /// Left set between runs, so that a busy model wakes the watchdog once per stall limit and not once per request.
    stall_timer: Option<Timer>,
    stop_timer: Option<Timer>,
}

/// A call into the back end that may reach the driver, and has not returned.
#[derive(Clone, Copy)]
struct DriverCall {
    start: Instant,
    limit: Duration,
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
            state.stop_timer = Some(self.timer(self.session.device.stall_limit, Self::report_not_stopped));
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

    /// Starts timing one call into a GPU's driver. `limit` is at least the device's stall limit.
    pub fn arm_stall_timer(self: &Arc<Self>, limit: Duration) {
        if !self.session.device.is_gpu() {
            return;
        }
        let mut state = self.state.lock();
        state.driver_call = Some(DriverCall { start: Instant::now(), limit });
        if state.stall_timer.is_none() {
            state.stall_timer = Some(self.timer(self.session.device.stall_limit, Self::check_for_stall));
        }
    }

    pub fn disarm_stall_timer(&self) {
        self.state.lock().driver_call = None;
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

    fn timer(self: &Arc<Self>, delay: Duration, action: fn(Arc<Self>)) -> Timer {
        let handle = Arc::downgrade(self);
        let time = deadline(Instant::now(), delay);
        self.deadlines.set(time, Box::new(move || handle.upgrade().into_iter().for_each(action)))
    }

    fn check_for_stall(self: Arc<Self>) {
        let mut state = self.state.lock();
        state.stall_timer = None;
        let Some(DriverCall { start, limit }) = state.driver_call else { return };
        match limit.checked_sub(start.elapsed()) {
            // The next call may have a shorter limit than this one, and finds the timer set.
            Some(left) => {
                state.stall_timer = Some(self.timer(left.min(self.session.device.stall_limit), Self::check_for_stall));
            }
            None => (self.on_timeout)(self.clone(), ActorTimeout::Stalled(limit)),
        }
    }

    fn report_not_stopped(self: Arc<Self>) {
        (self.on_timeout)(self.clone(), ActorTimeout::NotStopped);
    }
}
