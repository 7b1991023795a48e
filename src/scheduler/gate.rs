//! The device gate, where the models of one device take turns to submit.
//!
//! Submitted work cannot be preempted. So the gate bounds how much is in flight, and has a long run cut into time
//! slices while other models are active. An actor passes a free gate without a message, and one that leaves wakes the next.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::priority::{GateLimits, Turn, Urgency, Work, next_turn};
use crate::options::Priority;

const GPU_LIMITS: GateLimits =
    GateLimits { max_in_flight: Duration::from_millis(6), min_submissions: 2, max_wait: Duration::from_millis(20) };
/// Runs on the CPU share its workers in short jobs and pause for each other, so its gate only orders their starts.
const CPU_LIMITS: GateLimits =
    GateLimits { max_in_flight: Duration::MAX, min_submissions: 1, max_wait: Duration::from_millis(200) };
/// A more urgent run shares a GPU with all that is in flight when it comes. So there is little of that while a higher
/// priority is active, but enough for the models to fill the gaps between each other's slices.
const IN_FLIGHT_BESIDE_HIGHER_PRIORITY: Duration = Duration::from_millis(1);
const SUBMISSIONS_BESIDE_HIGHER_PRIORITY: u32 = 3;
const SLICE_BESIDE_HIGHER_PRIORITY: Duration = Duration::from_millis(1);
/// Shorter slices cost little only if other models have work for the gaps between them.
const OVERLAPPED_SLICE_BESIDE_HIGHER_PRIORITY: Duration = Duration::from_micros(500);
const SLICE_BESIDE_EQUAL_PRIORITY: Duration = Duration::from_millis(8);
const MAX_SLICES: f64 = 64.0;
/// How long a model counts as active after it came to the gate.
const ACTIVE_TIME: Duration = Duration::from_secs(1);

pub struct DeviceGate {
    limits: GateLimits,
    state: Mutex<GateState>,
}

/// Each actor has at most one entry in `in_flight` and `waiting` together.
#[derive(Default)]
struct GateState {
    in_flight: Vec<AdmittedWork>,
    waiting: Vec<GateWaiter>,
    last_aged_turn: Option<Instant>,
    /// For each priority, the latest arrivals of two different actors. So each actor finds another's, if there is one.
    arrivals: [[Option<Arrival>; 2]; Priority::ALL.len()],
}

struct AdmittedWork {
    actor: u64,
    work: Work,
}

struct GateWaiter {
    actor: u64,
    work: Work,
    admitted: Arc<Condvar>,
}

#[derive(Clone, Copy)]
struct Arrival {
    actor: u64,
    time: Instant,
}

/// An actor's right to have work on the device, until the permit is dropped.
pub struct GatePermit {
    gate: Arc<DeviceGate>,
    actor: u64,
}

impl DeviceGate {
    pub fn new(is_gpu: bool, max_wait: Option<Duration>) -> Arc<Self> {
        let mut limits = if is_gpu { GPU_LIMITS } else { CPU_LIMITS };
        limits.max_wait = max_wait.unwrap_or(limits.max_wait);
        Arc::new(Self { limits, state: Mutex::default() })
    }

    /// Waits for the actor's turn. Aging bounds the wait. Age counts from this call, whatever `urgency.since` says.
    pub fn acquire(self: &Arc<Self>, actor: u64, urgency: Urgency, expected_time: Duration) -> GatePermit {
        let mut state = self.state.lock();
        if let Err(work) = state.try_admit(actor, urgency, expected_time, self.limits) {
            let admitted = Arc::new(Condvar::new());
            state.waiting.push(GateWaiter { actor, work, admitted: admitted.clone() });
            state.admit_waiters(self.limits);
            while state.waiting.iter().any(|waiter| waiter.actor == actor) {
                if admitted.wait_for(&mut state, self.limits.max_wait / 4).timed_out() {
                    state.admit_waiters(self.limits);
                }
            }
        }
        GatePermit { gate: self.clone(), actor }
    }

    /// Gives a permit only if that takes no wait.
    pub fn try_acquire(self: &Arc<Self>, actor: u64, urgency: Urgency, expected_time: Duration) -> Option<GatePermit> {
        let is_admitted = self.state.lock().try_admit(actor, urgency, expected_time, self.limits).is_ok();
        is_admitted.then(|| GatePermit { gate: self.clone(), actor })
    }

    /// The number of time slices into which a run should be cut.
    ///
    /// The number is a power of two, so that the run's command buffers seldom need recording again. It is the nearest
    /// power and not the next, because slices lengthen the time that is expected of the next run.
    pub fn slice_count(&self, actor: u64, priority: Priority, expected_time: Duration) -> usize {
        if expected_time <= OVERLAPPED_SLICE_BESIDE_HIGHER_PRIORITY || !self.limits.bounds_work_in_flight() {
            return 1;
        }
        let state = self.state.lock();
        let now = Instant::now();
        let is_other_active = |arrivals: &[Option<Arrival>]| {
            arrivals.iter().flatten().any(|arrival| arrival.actor != actor && arrival.is_recent(now))
        };
        let slice = if is_other_active(state.arrivals[priority as usize + 1..].as_flattened()) {
            let has_equal_waiter = state.waiting.iter().any(|waiter| waiter.work.urgency.priority == priority);
            if has_equal_waiter { OVERLAPPED_SLICE_BESIDE_HIGHER_PRIORITY } else { SLICE_BESIDE_HIGHER_PRIORITY }
        } else if is_other_active(&state.arrivals[priority as usize]) {
            SLICE_BESIDE_EQUAL_PRIORITY
        } else {
            return 1;
        };
        let count = expected_time.div_duration_f64(slice).clamp(1.0, MAX_SLICES);
        count.log2().round().exp2() as usize
    }

    /// Says whether the device has no work, and no actor has come to the gate in the last `quiet`.
    pub fn is_idle(&self, quiet: Duration) -> bool {
        let state = self.state.lock();
        let is_quiet = state.arrivals.iter().flatten().flatten().all(|arrival| arrival.time.elapsed() >= quiet);
        is_quiet && state.in_flight.is_empty() && state.waiting.is_empty()
    }

    /// Says whether any work below `priority` waits or is in flight.
    pub fn has_work_below(&self, priority: Priority) -> bool {
        let state = self.state.lock();
        let waiting = state.waiting.iter().map(|waiter| waiter.work);
        let in_flight = state.in_flight.iter().map(|entry| entry.work);
        waiting.chain(in_flight).any(|work| work.urgency.priority < priority)
    }

    /// The number of actors that wait.
    pub fn waiting(&self) -> usize {
        self.state.lock().waiting.len()
    }
}

impl GateState {
    /// Admits the actor if it is next in order. Otherwise returns its work, to wait with.
    fn try_admit(
        &mut self,
        actor: u64,
        urgency: Urgency,
        expected_time: Duration,
        limits: GateLimits,
    ) -> Result<(), Work> {
        let now = Instant::now();
        let [latest, earlier] = &mut self.arrivals[urgency.priority as usize];
        *earlier = latest.filter(|latest| latest.actor != actor).or(*earlier);
        *latest = Some(Arrival { actor, time: now });

        let work = Work { urgency: Urgency { since: now, ..urgency }, expected_time };
        if self.next_turn(Some(work), limits, now) != Some(Turn::InOrder(self.waiting.len())) {
            return Err(work);
        }
        self.in_flight.push(AdmittedWork { actor, work });
        Ok(())
    }

    fn admit_waiters(&mut self, limits: GateLimits) {
        while !self.waiting.is_empty() {
            let now = Instant::now();
            let index = match self.next_turn(None, limits, now) {
                None => return,
                Some(Turn::InOrder(index)) => index,
                Some(Turn::Aged(index)) => {
                    self.last_aged_turn = Some(now);
                    index
                }
            };
            let GateWaiter { actor, mut work, admitted } = self.waiting.swap_remove(index);
            work.urgency.since = now;
            self.in_flight.push(AdmittedWork { actor, work });
            admitted.notify_one();
        }
    }

    /// A `newcomer` counts as the last of the waiters.
    fn next_turn(&self, newcomer: Option<Work>, mut limits: GateLimits, now: Instant) -> Option<Turn> {
        let waiting = self.waiting.iter().map(|waiter| waiter.work).chain(newcomer);
        let in_flight = self.in_flight.iter().map(|entry| entry.work);
        let priority = waiting.clone().map(|work| work.urgency.priority).max()?;
        let mut higher_arrivals = self.arrivals[priority as usize + 1..].iter().flatten().flatten();
        if limits.bounds_work_in_flight() && higher_arrivals.any(|arrival| arrival.is_recent(now)) {
            limits.max_in_flight = IN_FLIGHT_BESIDE_HIGHER_PRIORITY;
            limits.min_submissions = SUBMISSIONS_BESIDE_HIGHER_PRIORITY;
        }
        next_turn(waiting, in_flight, limits, self.last_aged_turn, now)
    }
}

impl Arrival {
    fn is_recent(self, now: Instant) -> bool {
        now - self.time < ACTIVE_TIME
    }
}

impl GatePermit {
    /// Keeps the permit for the actor's next submission, if that is next in order. Unlike a drop and a new acquire, this
    /// lets no less urgent work in between.
    pub fn try_renew(self, urgency: Urgency, expected_time: Duration) -> Option<Self> {
        let mut state = self.gate.state.lock();
        state.in_flight.retain(|entry| entry.actor != self.actor);
        let is_admitted = state.try_admit(self.actor, urgency, expected_time, self.gate.limits).is_ok();
        state.admit_waiters(self.gate.limits);
        drop(state);
        is_admitted.then_some(self)
    }

    /// Corrects the expected time, once the batch is known.
    pub fn set_expected_time(&self, time: Duration) {
        let mut state = self.gate.state.lock();
        if let Some(entry) = state.in_flight.iter_mut().find(|entry| entry.actor == self.actor) {
            entry.work.expected_time = time;
        }
    }
}

impl Drop for GatePermit {
    fn drop(&mut self) {
        let mut state = self.gate.state.lock();
        state.in_flight.retain(|entry| entry.actor != self.actor);
        state.admit_waiters(self.gate.limits);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Makes `actor` active. A time to come is still recent however slowly a test runs.
    fn activate(gate: &DeviceGate, actor: u64, priority: Priority) {
        let time = Instant::now() + 100 * ACTIVE_TIME;
        gate.state.lock().arrivals[priority as usize][actor as usize] = Some(Arrival { actor, time });
    }

    #[test]
    fn little_work_is_in_flight_on_a_gpu_while_a_higher_priority_is_active() {
        let admitted = |is_gpu, active, micros| {
            let gate = DeviceGate::new(is_gpu, Some(1000 * ACTIVE_TIME));
            activate(&gate, 0, active);
            let urgency = Urgency { priority: Priority::Normal, deadline: None, since: Instant::now() };
            let permits = (1..=20).filter_map(|actor| gate.try_acquire(actor, urgency, Duration::from_micros(micros)));
            Vec::from_iter(permits).len()
        };
        assert_eq!([Priority::Low, Priority::High].map(|active| admitted(true, active, 500)), [12, 3]);
        assert_eq!(admitted(true, Priority::High, 100), 10);
        assert_eq!(admitted(false, Priority::High, 500), 20);
    }

    #[test]
    fn a_long_run_is_sliced_only_beside_other_models_and_finely_only_beside_a_higher_priority() {
        let gate = DeviceGate::new(true, None);
        let long = Duration::from_millis(13);
        let slices_after = |actor, priority| {
            activate(&gate, actor, priority);
            gate.slice_count(0, Priority::Normal, long)
        };
        let arrivals = [(0, Priority::Normal), (1, Priority::Low), (1, Priority::Normal), (1, Priority::High)];
        assert_eq!(arrivals.map(|(actor, priority)| slices_after(actor, priority)), [1, 1, 2, 16]);
        let times = [1400, 1500, 2100, 2800, 2900, 9_000_000].map(Duration::from_micros);
        assert_eq!(times.map(|time| gate.slice_count(0, Priority::Normal, time)), [1, 2, 2, 2, 4, 64]);

        let urgency = Urgency { priority: Priority::Normal, deadline: None, since: Instant::now() };
        let work = Work { urgency, expected_time: long };
        gate.state.lock().waiting.push(GateWaiter { actor: 1, work, admitted: Arc::default() });
        assert_eq!(gate.slice_count(0, Priority::Normal, long), 32);
    }
}
