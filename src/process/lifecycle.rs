//! How any thread, in any state, asks an engine to stop and waits for it.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// How far an engine's life has come. The phase only moves forward.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum EnginePhase {
    Running,
    Stopping,
    /// The shutdown is over, but some thread is stuck.
    Reported,
    /// Every thread has been joined but the root thread, which has nothing left to do.
    Finished,
}

/// Shared by an engine's handles, the exit hook and the root thread. The root thread sleeps on this, and does the
/// stopping for the others.
#[derive(Debug)]
pub struct Lifecycle {
    phase: Mutex<EnginePhase>,
    advanced: Condvar,
    root_thread: Mutex<Option<JoinHandle<()>>>,
    /// How long a shutdown waits for threads.
    shutdown_timeout: Duration,
}

impl Lifecycle {
    pub fn new(shutdown_timeout: Duration) -> Self {
        Self {
            phase: Mutex::new(EnginePhase::Running),
            advanced: Condvar::new(),
            root_thread: Mutex::new(None),
            shutdown_timeout,
        }
    }

    pub fn set_root_thread(&self, root_thread: JoinHandle<()>) {
        *lock(&self.root_thread) = Some(root_thread);
    }

    pub fn phase(&self) -> EnginePhase {
        *lock(&self.phase)
    }

    pub fn advance(&self, to: EnginePhase) {
        let mut phase = lock(&self.phase);
        *phase = to.max(*phase);
        self.advanced.notify_all();
    }

    /// Sleeps until the engine is asked to stop.
    pub fn wait_for_stop(&self) {
        drop(self.advanced.wait_while(lock(&self.phase), |phase| *phase == EnginePhase::Running));
    }

    /// Waits for `goal` for as long as a shutdown that began at `start` may take.
    pub fn wait_for(&self, goal: EnginePhase, start: Instant) {
        // A shutdown that times out needs a moment more to say so.
        let end = super::deadline(start, self.shutdown_timeout) + Duration::from_secs(1);
        let time = end.saturating_duration_since(Instant::now());
        drop(self.advanced.wait_timeout_while(lock(&self.phase), time, |phase| *phase < goal));
    }

    /// Joins the root thread if the engine has finished, and says whether it has.
    pub(super) fn join_if_finished(&self) -> bool {
        let finished = self.phase() == EnginePhase::Finished;
        if let Some(root_thread) = lock(&self.root_thread).take_if(|_| finished) {
            let _ = root_thread.join();
        }
        finished
    }
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
