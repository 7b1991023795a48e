//! The exit hook, and the list of engines that it stops.
//!
//! Exit handlers run newest first, and a driver registers its own as it is loaded, compiles and runs its first kernels.
//! The hook must run before all of them. Under glibc it runs before any handler at all: from a thread-local destructor
//! of the main thread, or from a redirected call of `exit` (see `interception`). For other exits the hook is a handler
//! itself, and is registered again whenever the driver may have added some (see `renewal`).

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Once};
use std::time::{Duration, Instant};

use super::lifecycle::lock;
use super::{EnginePhase, Lifecycle, OwnerProcess, drivers, fork_guard, platform};
use crate::error::{Result, ensure};

/// The process that started the first engine, or 0.
static OWNER: AtomicU32 = AtomicU32::new(0);
/// Every engine that may still have a thread.
static ENGINES: Mutex<Vec<Arc<Lifecycle>>> = Mutex::new(Vec::new());
static HOOK_BEGAN: AtomicBool = AtomicBool::new(false);
static HOOK_ENDED: AtomicBool = AtomicBool::new(false);

/// Adds an engine to those that the hook stops. Fails in a forked child, and once the process is exiting.
pub fn register_engine(lifecycle: &Arc<Lifecycle>) -> Result<()> {
    if let Err(owner) = OWNER.compare_exchange(0, std::process::id(), Ordering::SeqCst, Ordering::SeqCst) {
        OwnerProcess(owner).check()?;
    }
    install_hook();
    let mut engines = lock(&ENGINES);
    ensure_not_exiting()?;
    engines.push(lifecycle.clone());
    Ok(())
}

/// Pins this library and registers the hook, once.
pub(super) fn install_hook() {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        platform::pin_library();
        fork_guard::install();
        platform::at_exit(hook);
    });
    // For a library that another thread has loaded.
    watch_this_thread();
}

/// Runs as this library is loaded. The main thread may never call the library. And an exit may be under way before the
/// first engine starts: the hook then refuses that engine, whose driver would be loaded among libraries' destructors.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub(super) extern "C" fn on_load() {
    watch_this_thread();
    platform::at_exit(hook);
}

/// Joins and forgets the engines that have finished. Not for an engine's own threads.
pub fn forget_finished_engines() {
    let mut engines = lock(&ENGINES);
    engines.retain(|engine| !engine.join_if_finished());
    engines.shrink_to_fit();
}

/// Moves the hook ahead of the handlers that a driver has registered so far.
///
/// A registration cannot be undone, and drivers add their handlers early. So after the first few, ever fewer calls
/// take effect: about a hundred in the life of a process.
pub fn renew_exit_hook() {
    static CALLS: AtomicU64 = AtomicU64::new(1);
    let call = CALLS.fetch_add(1, Ordering::Relaxed);
    if call <= 64 || call.is_power_of_two() {
        register_hook();
    }
}

/// Moves the hook ahead as [`renew_exit_hook`] does, but on every call.
pub(super) fn register_hook() {
    if !exiting() {
        platform::at_exit_before_a_driver();
    }
}

/// If this is the main thread, and the platform allows, has its `exit` run the hook before any handler at all.
fn watch_this_thread() {
    struct Sentinel;
    impl Drop for Sentinel {
        fn drop(&mut self) {
            hook();
        }
    }
    thread_local!(static SENTINEL: Sentinel = const { Sentinel });
    if platform::thread_locals_drop_only_at_exit() {
        let _ = SENTINEL.try_with(|_| ());
    }
}

/// Says whether the process has begun to exit. The application's logger may be gone by then.
pub fn exiting() -> bool {
    HOOK_BEGAN.load(Ordering::SeqCst)
}

pub fn ensure_not_exiting() -> Result<()> {
    ensure!(!exiting(), Stopped, "the process is exiting");
    Ok(())
}

/// Never returns once the hook has given up on this thread: the driver that it would call is being torn down.
pub fn block_if_process_exited() {
    while HOOK_ENDED.load(Ordering::SeqCst) {
        std::thread::park();
    }
}

/// Says whether this process was forked from one that had started an engine.
pub fn forked() -> bool {
    let owner = OWNER.load(Ordering::SeqCst);
    owner != 0 && OwnerProcess(owner).is_forked()
}

pub(super) extern "C" fn hook() {
    // This thread-local has no destructor, so it lasts through the exit.
    thread_local!(static RUNS_THE_HOOK: Cell<bool> = const { Cell::new(false) });
    if forked() || HOOK_ENDED.load(Ordering::SeqCst) || RUNS_THE_HOOK.replace(true) {
        return;
    }
    // A thread that gets `Stopped` may well call `exit` too, and would go on to the driver's handlers while the first
    // still waits here. So it meets the hook again, and stays in it.
    if OWNER.load(Ordering::SeqCst) != 0 {
        platform::at_exit(hook);
    }
    if HOOK_BEGAN.swap(true, Ordering::SeqCst) {
        loop {
            std::thread::sleep(Duration::MAX);
        }
    }
    let start = Instant::now();
    let engines = std::mem::take(&mut *lock(&ENGINES));
    engines.iter().for_each(|engine| engine.advance(EnginePhase::Stopping));
    for engine in engines {
        // A thread that a shutdown has given up on may be slow and not stuck, so it gets another chance here.
        engine.wait_for(EnginePhase::Finished, start);
        engine.join_if_finished();
    }
    drivers::wait_for_calls(start);
    HOOK_ENDED.store(true, Ordering::SeqCst);
}
