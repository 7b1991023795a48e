//! Keeping the exit hook ahead of a driver that is adding exit handlers right now.
//!
//! A driver adds most of its handlers deep inside calls that take long: while it is loaded, while it compiles, and
//! when it first runs a kernel. `interception` does not see them all, so a timer registers the hook again while such a
//! call lasts.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use super::exit::{exiting, register_hook, renew_exit_hook};
use super::lifecycle::lock;

/// A registration takes 32 bytes and cannot be undone, so a process gets 30 seconds of them: this many at each of
/// [`PERIODS`]. The shortest is for the loading of the drivers, where only this timer can renew the hook.
const TICKS_PER_PERIOD: u32 = 2048;
const PERIODS: [Duration; 5] = [
    Duration::from_micros(20),
    Duration::from_millis(1),
    Duration::from_millis(2),
    Duration::from_millis(4),
    Duration::from_millis(8),
];

static TICKS: AtomicU32 = AtomicU32::new(0);
static THREAD: Mutex<Weak<RenewalThread>> = Mutex::new(Weak::new());

/// A guard for a call in which a driver may add exit handlers. All guards share one thread, which the last one joins as
/// it is dropped.
#[must_use]
pub struct ExitHookRenewal {
    _thread: Option<Arc<RenewalThread>>,
}

impl ExitHookRenewal {
    pub fn begin() -> Self {
        let mut shared = lock(&THREAD);
        let thread = shared.upgrade().or_else(|| RenewalThread::start().map(Arc::new));
        *shared = thread.as_ref().map_or_else(Weak::new, Arc::downgrade);
        Self { _thread: thread }
    }

    /// Gives a guard for each of a model's first `runs`. Some drivers finish compiling a kernel only when it is first used.
    pub fn for_early_run(runs: &mut u8) -> Option<Self> {
        const EARLY_RUNS: u8 = 4;
        *runs = runs.saturating_add(1);
        (*runs <= EARLY_RUNS).then(Self::begin)
    }
}

impl Drop for ExitHookRenewal {
    fn drop(&mut self) {
        if period().is_some() { tick() } else { renew_exit_hook() }
    }
}

/// The thread, and the sender whose drop stops it.
struct RenewalThread(Option<(Sender<()>, JoinHandle<()>)>);

impl RenewalThread {
    fn start() -> Option<Self> {
        period()?;
        let (running, stopped) = mpsc::channel();
        let thread = std::thread::Builder::new().name("vks-renewal".into()).spawn(move || run(&stopped)).ok()?;
        Some(Self(Some((running, thread))))
    }
}

impl Drop for RenewalThread {
    fn drop(&mut self) {
        if let Some((running, thread)) = self.0.take() {
            drop(running);
            let _ = thread.join();
        }
        // A leak checker would list the allocation that the weak reference keeps.
        let mut shared = lock(&THREAD);
        if shared.strong_count() == 0 {
            *shared = Weak::new();
        }
    }
}

fn run(stopped: &Receiver<()>) {
    while period().is_some_and(|period| stopped.recv_timeout(period) == Err(RecvTimeoutError::Timeout)) {
        tick();
    }
}

fn tick() {
    TICKS.fetch_add(1, Ordering::Relaxed);
    register_hook();
}

/// The time to the next registration, if there is to be one.
fn period() -> Option<Duration> {
    PERIODS.get((TICKS.load(Ordering::Relaxed) / TICKS_PER_PERIOD) as usize).copied().filter(|_| !exiting())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_models_first_four_runs_renew_the_hook_however_many_follow() {
        let mut runs = 0;
        let renewing: Vec<_> = (1..=1000).filter(|_| ExitHookRenewal::for_early_run(&mut runs).is_some()).collect();
        assert_eq!(renewing, [1, 2, 3, 4]);
    }
}
