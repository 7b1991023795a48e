//! Repeats an exit many times, in several processes at once.

use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use crate::child::Backend;
use crate::rig::setting;

/// Calls `exit` with each run's number, `default_runs` times or `VKSERVE_EXIT_RUNS` times, and reports every failure.
pub fn repeat_exits(
    application: &str,
    backend: &Backend,
    default_runs: usize,
    exit: impl Fn(usize) -> Result<String, String> + Sync,
) {
    let runs = setting("VKSERVE_EXIT_RUNS").unwrap_or(default_runs);
    let next = AtomicUsize::new(0);
    let failures = Mutex::new(Vec::new());
    let work = || {
        for run in std::iter::repeat_with(|| next.fetch_add(1, Ordering::SeqCst)).take_while(|&run| run < runs) {
            if let Err(failure) = exit(run) {
                failures.lock().unwrap().push(format!("run {run}, {failure}"));
            }
        }
    };
    let jobs = setting("VKSERVE_EXIT_JOBS").unwrap_or(2);
    thread::scope(|scope| {
        for _ in 0..jobs {
            scope.spawn(work);
        }
    });
    let failures = failures.into_inner().unwrap();
    let summary = format!("{} of {runs} exits of {application} on {} went wrong", failures.len(), backend.title());
    assert!(failures.is_empty(), "{summary}:\n{}", failures.join("\n"));
    println!("{summary}");
}

/// The time for which a busy application works before it exits.
pub fn delay(run: usize, backend: &Backend) -> Duration {
    let longest = if backend.is_vulkan() { 600_000 } else { 10_000 };
    Duration::from_micros(fastrand::Rng::with_seed(run as u64).u64(..longest))
}

/// Turns off the driver's own shader cache, with which only the first child would compile anything.
pub fn disable_shader_cache(child: &mut Command) {
    child.env("MESA_SHADER_CACHE_DISABLE", "true").env("__GL_SHADER_DISK_CACHE", "0");
}
