//! Many exits, several at a time.

use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use crate::child::Backend;
use crate::rig::setting;

/// Goes through `usual` runs, or as many as the environment asks for, and fails with all that went wrong.
pub fn run_series(host: &str, backend: &Backend, usual: usize, exit: impl Fn(usize) -> Result<String, String> + Sync) {
    let runs = setting("VKSERVE_EXIT_RUNS").unwrap_or(usual);
    let next = AtomicUsize::new(0);
    let faults = Mutex::new(Vec::new());
    let work = || {
        for run in std::iter::repeat_with(|| next.fetch_add(1, Ordering::SeqCst)).take_while(|&run| run < runs) {
            if let Err(fault) = exit(run) {
                faults.lock().unwrap().push(format!("run {run}, {fault}"));
            }
        }
    };
    thread::scope(|scope| (0..setting("VKSERVE_EXIT_JOBS").unwrap_or(2)).for_each(|_| drop(scope.spawn(work))));
    let faults = faults.into_inner().unwrap();
    let summary = format!("{} of {runs} exits of {host} on {} went wrong", faults.len(), backend.title());
    assert!(faults.is_empty(), "{summary}:\n{}", faults.join("\n"));
    println!("{summary}");
}

/// How long a busy host works before it exits.
pub fn delay(run: usize, backend: &Backend) -> Duration {
    let longest = if backend.is_vulkan() { 600_000 } else { 10_000 };
    Duration::from_micros(fastrand::Rng::with_seed(run as u64).u64(..longest))
}

/// Without this the driver would compile in the first child alone.
pub fn forget_shaders(child: &mut Command) {
    child.env("MESA_SHADER_CACHE_DISABLE", "true").env("__GL_SHADER_DISK_CACHE", "0");
}
