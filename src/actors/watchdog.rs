//! The actor that owns every deadline. It never calls a driver, and with no deadline set it never wakes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use actix::{Actor, Addr, AsyncContext, Context, Handler, SpawnHandle};
use parking_lot::Mutex;

use super::threads::Thread;
use crate::backend::Diagnostics;
use crate::error::Result;

/// A time, and a serial number to tell equal times apart.
type Key = (Instant, u64);

/// The table of deadlines. Any thread sets and clears them; the watchdog is woken only for a new earliest one.
#[derive(Clone, Default)]
pub struct Deadlines(Arc<Mutex<Table>>);

#[derive(Default)]
struct Table {
    actions: BTreeMap<Key, Box<dyn FnOnce() + Send>>,
    serial: u64,
    /// When the watchdog looks at the table next.
    next_look: Option<Instant>,
    watchdog: Option<Addr<Watchdog>>,
}

impl Deadlines {
    /// Starts the watchdog on a thread of its own.
    pub fn watch(&self, diagnostics: &Arc<Diagnostics>) -> Result<Thread> {
        let deadlines = self.clone();
        let (thread, address) = Thread::actor("watchdog", diagnostics, || Watchdog { deadlines, timer: None })?;
        self.0.lock().watchdog = Some(address);
        Ok(thread)
    }

    /// Has the watchdog call `action` at `time`, unless the alarm is dropped before. `action` must not block.
    pub fn set(&self, time: Instant, action: impl FnOnce() + Send + 'static) -> Alarm {
        let mut table = self.0.lock();
        table.serial += 1;
        let key = (time, table.serial);
        table.actions.insert(key, Box::new(action));
        if table.next_look.is_none_or(|look| time < look) {
            table.next_look = Some(time);
            table.watchdog.iter().for_each(|watchdog| watchdog.do_send(Look));
        }
        Alarm { deadlines: self.clone(), key }
    }
}

/// A deadline that is set. Dropping it clears the deadline, though its action may have begun already.
pub struct Alarm {
    deadlines: Deadlines,
    key: Key,
}

impl Alarm {
    pub fn is_due(&self) -> bool {
        self.key.0 <= Instant::now()
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        // What the action holds is dropped outside the lock, since it may hold another alarm.
        let _action = self.deadlines.0.lock().actions.remove(&self.key);
    }
}

struct Watchdog {
    deadlines: Deadlines,
    timer: Option<SpawnHandle>,
}

impl Actor for Watchdog {
    type Context = Context<Self>;
}

struct Look;

super::messages!(Look);

impl Handler<Look> for Watchdog {
    type Result = ();

    fn handle(&mut self, _: Look, context: &mut Context<Self>) {
        let mut table = self.deadlines.0.lock();
        let later = table.actions.split_off(&(Instant::now(), u64::MAX));
        let due = std::mem::replace(&mut table.actions, later);
        let next_look = table.actions.first_key_value().map(|(key, _)| key.0);
        table.next_look = next_look;
        drop(table);

        due.into_values().for_each(|action| action());
        if let Some(timer) = self.timer.take() {
            context.cancel_future(timer);
        }
        self.timer = next_look.map(|time| context.notify_later(Look, time.saturating_duration_since(Instant::now())));
    }
}
