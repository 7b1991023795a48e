//! The life of the process: stopping every engine before a driver is torn down, noticing a fork, and sharing the
//! machine with the application.
//!
//! The exit hook runs inside `exit`, in thread-local destructors and in forked children. There it uses only atomics and the
//! standard library's locks, which need no thread-local destructor, and it never logs, panics or calls the application.

mod drivers;
mod exit;
mod fork_guard;
mod lifecycle;
mod memory;
#[cfg(feature = "cli")]
mod open_files;
mod panics;
mod platform;
mod renewal;
mod repeats;
mod spin;

cfg_select! {
    all(
        target_os = "linux",
        target_env = "gnu",
        target_pointer_width = "64",
        any(target_arch = "x86_64", target_arch = "aarch64"),
    ) => {
        mod imports;
        mod interception;
    }
    _ => {
        /// Calls are redirected only under glibc. Elsewhere `renewal` alone keeps the hook ahead of a driver.
        mod interception {
            pub fn around_loading<T>(load: impl FnOnce() -> T) -> T {
                load()
            }
        }
    }
}

use std::time::{Duration, Instant};

pub use drivers::{DriverCall, load_drivers};
#[cfg(feature = "capi")]
pub use exit::forked;
pub use exit::{
    block_if_process_exited, ensure_not_exiting, exiting, forget_finished_engines, register_engine, renew_exit_hook,
};
pub use lifecycle::{EnginePhase, Lifecycle};
pub use memory::{discard, memory_limit};
#[cfg(feature = "cli")]
pub use open_files::raise_open_file_limit;
pub use panics::catch_panic;
pub use platform::return_freed_memory;
pub use renewal::ExitHookRenewal;
pub use repeats::is_repeat;
pub use spin::{Awaiting, Spin};

use crate::error::{Result, ensure};

/// A `tracing` event from one of an engine's threads, unless the process is exiting: the application's logger may be gone.
macro_rules! log {
    ($level:ident, $($event:tt)+) => {
        if !$crate::process::exiting() {
            tracing::$level!($($event)+);
        }
    };
}

/// As [`log!`], unless the event is [a repeat](is_repeat). `key` holds the values that make two events different.
macro_rules! log_once {
    (key: $key:expr, $level:ident, $($event:tt)+) => {
        if !$crate::process::exiting() && !$crate::process::is_repeat($key) {
            tracing::$level!($($event)+);
        }
    };
}

pub(crate) use {log, log_once};

/// The process that made a handle. A forked child has a copy of the handle, but none of the threads behind it, and
/// any lock may have been held at the fork: so this is checked before every lock.
#[derive(Clone, Copy, Debug)]
pub struct OwnerProcess(u32);

impl OwnerProcess {
    pub fn current() -> Self {
        Self(std::process::id())
    }

    pub fn is_forked(self) -> bool {
        self.0 != std::process::id()
    }

    pub fn check(self) -> Result<()> {
        ensure!(
            !self.is_forked(),
            Stopped,
            "this process was forked from one that had started an engine; start engines only after the fork"
        );
        Ok(())
    }
}

/// `start + time`, for any `time`: `Duration::MAX` is a common way to say "no limit".
pub fn deadline(start: Instant, time: Duration) -> Instant {
    const YEAR: Duration = Duration::from_secs(365 * 24 * 60 * 60);
    start + time.min(YEAR)
}
