//! An idle engine wakes none of its threads.

use std::collections::HashSet;
use std::time::Duration;

use crate::child::Backend;
use crate::rig::*;

/// Counts the context switches of the engine's threads. A driver's threads inherit the name of the thread that started
/// them, so only the oldest thread of each name counts. Linux lists threads from the oldest on.
fn context_switches() -> u64 {
    let mut names = HashSet::new();
    let mut total = 0;
    for thread in std::fs::read_dir("/proc/self/task").unwrap().flatten() {
        let status = std::fs::read_to_string(thread.path().join("status")).unwrap_or_default();
        let name = status.lines().next().unwrap_or_default();
        if name.starts_with("Name:\tvks") && names.insert(name.to_owned()) {
            let counts = status.lines().filter_map(|line| line.split_once("ctxt_switches:"));
            total += counts.map(|(_, count)| count.trim().parse::<u64>().unwrap()).sum::<u64>();
        }
    }
    total
}

pub fn child(backend: &Backend) {
    let engine = backend.rig().start();
    let model = engine.load("convolver", convolver(16)).wait().unwrap();
    convolve(&model, 16, 64).unwrap();
    assert!(context_switches() > 0);
    eventually("a whole second passes without a wake-up", || {
        let before = context_switches();
        std::thread::sleep(Duration::from_secs(1));
        context_switches() == before
    });
}
