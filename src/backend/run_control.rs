//! What a back end knows of the requests behind one run: how urgent they are, and whether anyone still waits for them.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::error::{Error, Result, error};
use crate::options::Priority;

/// Fails once a run is no longer wanted. It is called from any thread, every few microseconds.
type StopCheck = Box<dyn Fn() -> Result<()> + Send + Sync>;

/// The default is a run of normal priority that nothing stops.
pub struct RunControl {
    pub priority: Priority,
    /// Asks the CPU to run in the background, so that the actor can meanwhile run a more urgent batch of the same model.
    pub may_be_overtaken: bool,
    /// Set if the run's kernels are to be timed afterwards. Those of an earlier stage must be timed as that ends.
    pub is_profiled: bool,
    stop_check: StopCheck,
    stop_reason: OnceLock<Error>,
    was_preempted: AtomicBool,
}

impl RunControl {
    pub fn new(priority: Priority, stop_check: impl Fn() -> Result<()> + Send + Sync + 'static) -> Self {
        Self {
            priority,
            may_be_overtaken: false,
            is_profiled: false,
            stop_check: Box::new(stop_check),
            stop_reason: OnceLock::new(),
            was_preempted: AtomicBool::new(false),
        }
    }

    /// Fails if the run should stop. After one failure, every call fails.
    pub fn ensure_wanted(&self) -> Result<()> {
        if let Some(reason) = self.stop_reason.get() {
            return Err(reason.clone());
        }
        (self.stop_check)().map_err(|reason| self.stop_reason.get_or_init(|| reason).clone())
    }

    pub fn abort(&self) {
        self.stop_reason.get_or_init(|| error!(Stopped, "the run was aborted"));
    }

    /// Says whether the run has been told to stop.
    pub fn was_stopped(&self) -> bool {
        self.stop_reason.get().is_some()
    }

    /// Notes that the run has waited for more urgent work, so that its time says nothing of the model's speed.
    pub fn mark_preempted(&self) {
        self.was_preempted.store(true, Ordering::Relaxed);
    }

    pub fn was_preempted(&self) -> bool {
        self.was_preempted.load(Ordering::Relaxed)
    }
}

impl Default for RunControl {
    fn default() -> Self {
        Self::new(Priority::Normal, || Ok(()))
    }
}
