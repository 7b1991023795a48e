//! What the exit hook knows of drivers apart from any engine: whether one is loaded, and which calls are in one.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use super::exit::{ensure_not_exiting, install_hook};
use super::{ExitHookRenewal, interception};
use crate::error::Result;

/// How long the exit waits for a application's thread to come back from a driver.
const CALL_TIMEOUT: Duration = Duration::from_secs(10);

static IS_LOADED: AtomicBool = AtomicBool::new(false);
/// How many [`DriverCall`]s are under way.
static CALLS: AtomicUsize = AtomicUsize::new(0);
/// The process that made the latest of those calls. A forked child has none of the threads that `CALLS` counts.
static CALLING_PROCESS: AtomicU32 = AtomicU32::new(0);

/// Calls `load`, which loads the process's drivers and fails if there are none.
pub fn load_drivers<T>(load: impl FnOnce() -> Result<T>) -> Result<T> {
    install_hook();
    IS_LOADED.store(true, Ordering::SeqCst);
    let loaded = interception::around_loading(load);
    IS_LOADED.store(loaded.is_ok(), Ordering::SeqCst);
    loaded
}

/// Whether a driver has been loaded, or is being loaded.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub(super) fn is_loaded() -> bool {
    IS_LOADED.load(Ordering::SeqCst)
}

/// Makes the exit wait while a thread that belongs to no engine is in a driver.
#[must_use]
pub struct DriverCall {
    _renewal: ExitHookRenewal,
}

impl DriverCall {
    /// Fails once the process is exiting.
    pub fn begin() -> Result<Self> {
        install_hook();
        let call = Self { _renewal: ExitHookRenewal::begin() };
        CALLING_PROCESS.store(std::process::id(), Ordering::SeqCst);
        CALLS.fetch_add(1, Ordering::SeqCst);
        ensure_not_exiting()?;
        Ok(call)
    }
}

impl Drop for DriverCall {
    fn drop(&mut self) {
        CALLS.fetch_sub(1, Ordering::SeqCst);
    }
}

/// Waits for every [`DriverCall`], in an exit that began at `start`.
pub(super) fn wait_for_calls(start: Instant) {
    let has_calls = || CALLS.load(Ordering::SeqCst) > 0 && CALLING_PROCESS.load(Ordering::SeqCst) == std::process::id();
    while has_calls() && start.elapsed() < CALL_TIMEOUT {
        std::thread::sleep(Duration::from_millis(1));
    }
}
