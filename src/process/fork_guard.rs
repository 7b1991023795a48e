//! Keeps a `fork` from happening while one of our threads registers an exit handler.
//!
//! The C library locks its list of exit handlers, and glibc does not reset that lock in a forked child. A child that was
//! forked in the middle of a registration would therefore hang in `exit`.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering};

/// Held during a registration, and during a fork. The lock is a plain flag, since a fork's handlers cannot pass a guard on.
static IS_LOCKED: AtomicBool = AtomicBool::new(false);

/// Has every later `fork` wait for [`without_forking`]. Call this once.
pub fn install() {
    #[cfg(unix)]
    // SAFETY: the handlers do not unwind and touch only an atomic, and the library is pinned.
    unsafe {
        libc::pthread_atfork(Some(lock), Some(unlock), Some(unlock));
    }
}

/// Calls `register`, which must be brief and must not unwind.
pub fn without_forking<T>(register: impl FnOnce() -> T) -> T {
    lock();
    let outcome = register();
    unlock();
    outcome
}

extern "C" fn lock() {
    while IS_LOCKED.swap(true, Ordering::Acquire) {
        std::thread::yield_now();
    }
}

extern "C" fn unlock() {
    IS_LOCKED.store(false, Ordering::Release);
}

#[cfg(all(test, target_os = "linux", target_env = "gnu"))]
mod tests {
    use super::*;
    use crate::process::{exit, platform};

    extern "C" fn nothing() {}

    /// Forks a child that takes the lock on the exit handlers, as `exit` does. Returns the child's wait status.
    fn fork_and_register() -> i32 {
        let mut status = -1;
        // SAFETY: the child calls only what glibc makes safe after a fork, with a timer that ends it if it hangs.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::alarm(30);
                libc::atexit(nothing);
                libc::_exit(0);
            }
            libc::waitpid(child, &mut status, 0);
        }
        status
    }

    #[test]
    fn a_child_that_is_forked_during_registrations_finds_the_exit_handlers_unlocked() {
        exit::install_hook();
        let is_done = AtomicBool::new(false);
        let failure = std::thread::scope(|scope| {
            scope.spawn(|| {
                for _ in (0..2_000_000).take_while(|_| !is_done.load(Ordering::Relaxed)) {
                    platform::at_exit(nothing);
                }
            });
            let failure = (0..50).map(|_| fork_and_register()).find(|&status| status != 0);
            is_done.store(true, Ordering::Relaxed);
            failure
        });
        assert_eq!(failure, None);
    }
}
