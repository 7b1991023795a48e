//! When a device last had real work. Under `keep_clocks_up` this decides when it gets keep-alive work.

use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

/// The time between the starts of two keep-alive submissions. At twice this, an H200's clock falls by a third.
const KEEP_ALIVE_PERIOD: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct DeviceActivity {
    state: Mutex<ActivityState>,
    changed: Condvar,
}

#[derive(Default)]
struct ActivityState {
    /// When the latest real work ended, or is expected to end.
    work_end: Option<Instant>,
    latest_actor: u64,
    /// The keep-alive thread waits for the next real work.
    has_sleeper: bool,
    is_closed: bool,
}

impl DeviceActivity {
    pub fn note_work(&self, actor: u64, expected_end: Instant) {
        let mut state = self.state.lock();
        state.latest_actor = actor;
        state.work_end = state.work_end.max(Some(expected_end));
        if state.has_sleeper {
            self.changed.notify_one();
        }
    }

    /// Says whether `actor` submitted the latest work, less than `quiet` ago.
    pub fn is_latest(&self, actor: u64, quiet: Duration) -> bool {
        let state = self.state.lock();
        state.latest_actor == actor && state.work_end.is_some_and(|end| end.elapsed() < quiet)
    }

    /// Waits until the device is idle, but has had real work less than `quiet` ago. Returns false once closed.
    pub fn wait_until_keep_alive_is_due(&self, quiet: Duration) -> bool {
        let mut state = self.state.lock();
        while !state.is_closed {
            self.changed.wait_for(&mut state, KEEP_ALIVE_PERIOD);
            if state.is_closed {
                break;
            }
            match state.work_end.map(|end| end.elapsed()).filter(|&idle_time| idle_time < quiet) {
                Some(idle_time) if idle_time >= KEEP_ALIVE_PERIOD / 2 => return true,
                Some(_) => {}
                None => {
                    state.has_sleeper = true;
                    self.changed.wait(&mut state);
                    state.has_sleeper = false;
                }
            }
        }
        false
    }

    pub fn close(&self) {
        self.state.lock().is_closed = true;
        self.changed.notify_one();
    }
}
