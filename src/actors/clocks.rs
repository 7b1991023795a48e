//! Keeps a GPU's clocks up between rare requests, with empty work on a thread of its own.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::threads::Thread;
use crate::backend::{Device, Diagnostics};
use crate::error::{Error, Result};
use crate::process::catch_panic;
use crate::process::{self, Renewal, log};

/// Between the starts of two pulses. At twice this, an H200's clock sinks by a third within seconds.
const PERIOD: Duration = Duration::from_millis(1);

/// When a device's latest real work ended, or is expected to.
#[derive(Default)]
pub struct Activity {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    last: Option<Instant>,
    /// The actor that brought it.
    actor: u64,
    asleep: bool,
    closed: bool,
}

/// The thread, which is joined when this is dropped.
pub struct Clocks {
    thread: Option<Thread>,
    activity: Arc<Activity>,
}

impl Activity {
    pub fn note(&self, actor: u64, end: Instant) {
        let mut state = self.state.lock();
        state.actor = actor;
        state.last = state.last.max(Some(end));
        if state.asleep {
            self.changed.notify_one();
        }
    }

    /// Whether `actor` brought the latest work, less than `quiet` ago.
    pub fn is_latest(&self, actor: u64, quiet: Duration) -> bool {
        let state = self.state.lock();
        state.actor == actor && state.last.is_some_and(|last| last.elapsed() < quiet)
    }

    /// Waits until a pulse is due: while real work is rare, and the last was less than `quiet` ago. False once closed.
    fn await_pulse(&self, quiet: Duration) -> bool {
        let mut state = self.state.lock();
        while !state.closed {
            self.changed.wait_for(&mut state, PERIOD);
            match state.last.map(|last| last.elapsed()).filter(|&since| since < quiet) {
                _ if state.closed => {}
                Some(since) if since >= PERIOD / 2 => return true,
                Some(_) => {}
                None => {
                    state.asleep = true;
                    self.changed.wait(&mut state);
                    state.asleep = false;
                }
            }
        }
        false
    }
}

impl Clocks {
    /// Calls `lost` if a pulse finds the device lost. No request may come to find that: none is sent to a sick model.
    pub fn start(
        device: Arc<dyn Device>,
        activity: Arc<Activity>,
        quiet: Duration,
        diagnostics: &Arc<Diagnostics>,
        lost: impl FnOnce(Error) + Send + 'static,
    ) -> Result<Self> {
        let own = activity.clone();
        let work = move || match catch_panic(|| beat(&*device, &own, quiet)).flatten() {
            Err(error) if device.status().lost => lost(error),
            Err(error) => log!(warn, %error, "a GPU's clocks are no longer kept up"),
            Ok(()) => {}
        };
        let thread = Thread::plain("clocks", diagnostics, work)?;
        Ok(Self { thread: Some(thread), activity })
    }
}

impl Drop for Clocks {
    fn drop(&mut self) {
        self.activity.state.lock().closed = true;
        self.activity.changed.notify_one();
        self.thread.take().into_iter().for_each(Thread::join);
    }
}

fn beat(device: &dyn Device, activity: &Activity, quiet: Duration) -> Result<()> {
    process::halt_if_exited();
    let compiling = Renewal::begin();
    let Some(mut keep_alive) = device.keep_alive()? else { return Ok(()) };
    drop(compiling);
    while activity.await_pulse(quiet) && !process::exiting() {
        keep_alive()?;
    }
    Ok(())
}
