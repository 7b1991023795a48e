//! A run that a short-lived thread leads in place of the model's actor, so that the actor is free for an urgent batch.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

use crate::backend::{Diagnostics, LiveObject, ObjectKind, RunControl};

/// Dropping this aborts the run, and waits until it has stopped.
pub struct BackgroundRun<T> {
    thread: Option<JoinHandle<thread::Result<T>>>,
    is_done: Arc<AtomicBool>,
    control: Arc<RunControl>,
    _live: LiveObject,
}

impl<T: Send + 'static> BackgroundRun<T> {
    /// Starts `run`, whose end unparks the calling thread. Returns `None` if the system has no thread to spare.
    pub fn spawn(
        control: Arc<RunControl>,
        diagnostics: &Diagnostics,
        run: impl FnOnce() -> T + Send + 'static,
    ) -> Option<Self> {
        let is_done = Arc::new(AtomicBool::new(false));
        let caller = thread::current();
        let done = is_done.clone();
        let lead = move || {
            let outcome = catch_unwind(AssertUnwindSafe(run));
            done.store(true, Ordering::Release);
            caller.unpark();
            outcome
        };
        let thread = thread::Builder::new().name("vkserve-cpu-run".into()).spawn(lead).ok()?;
        Some(Self { thread: Some(thread), is_done, control, _live: diagnostics.leaks.track(ObjectKind::Thread) })
    }

    pub fn is_done(&self) -> bool {
        self.is_done.load(Ordering::Acquire)
    }

    /// Waits for the run's result. If the run has panicked, so does this call.
    pub fn join(mut self) -> Option<T> {
        Some(self.thread.take()?.join().flatten().unwrap_or_else(|panic| resume_unwind(panic)))
    }
}

impl<T> Drop for BackgroundRun<T> {
    fn drop(&mut self) {
        if let Some(thread) = self.thread.take() {
            self.control.abort();
            let _ = thread.join();
        }
    }
}
