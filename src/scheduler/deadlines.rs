//! The table of an engine's deadlines. Any thread sets and cancels timers here, and the watchdog actor fires them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use super::queue::Notifier;

/// A time, and a serial number that tells equal times apart.
type TimerKey = (Instant, u64);

#[derive(Clone, Default)]
pub struct Deadlines(Arc<Mutex<TimerTable>>);

#[derive(Default)]
struct TimerTable {
    actions: BTreeMap<TimerKey, Box<dyn FnOnce() + Send>>,
    last_serial: u64,
    /// When the watchdog will next call [`Deadlines::fire_due`]. It is woken only for a deadline before that.
    next_check: Option<Instant>,
    wake_watchdog: Option<Notifier>,
}

impl Deadlines {
    /// Has the watchdog call `action` at `time`, unless the timer is dropped before. `action` must not block.
    pub fn set(&self, time: Instant, action: Box<dyn FnOnce() + Send>) -> Timer {
        let mut table = self.0.lock();
        table.last_serial += 1;
        let key = (time, table.last_serial);
        table.actions.insert(key, action);
        if table.next_check.is_none_or(|next_check| time < next_check) {
            table.next_check = Some(time);
            if let Some(wake_watchdog) = &table.wake_watchdog {
                wake_watchdog();
            }
        }
        Timer { deadlines: self.clone(), key }
    }

    pub fn set_watchdog(&self, wake_watchdog: Notifier) {
        self.0.lock().wake_watchdog = Some(wake_watchdog);
    }

    /// Runs the actions that are due, and returns when the next one is.
    pub fn fire_due(&self) -> Option<Instant> {
        let mut table = self.0.lock();
        let later = table.actions.split_off(&(Instant::now(), u64::MAX));
        let due = std::mem::replace(&mut table.actions, later);
        let next_check = table.actions.first_key_value().map(|(&(time, _), _)| time);
        table.next_check = next_check;
        drop(table);
        due.into_values().for_each(|action| action());
        next_check
    }
}

/// A deadline that is set. Dropping the timer cancels it, though its action may have begun already.
pub struct Timer {
    deadlines: Deadlines,
    key: TimerKey,
}

impl Timer {
    pub fn is_due(&self) -> bool {
        let (time, _) = self.key;
        time <= Instant::now()
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        // The action is dropped outside the lock, since it may hold another timer.
        let _action = self.deadlines.0.lock().actions.remove(&self.key);
    }
}
