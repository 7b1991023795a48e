//! Keeps the workers awake between one layer and the next, and before a copy. Waking one can take as long as either.
//!
//! Only a worker may call what is here. Every poll gives way to other threads, and ends by itself.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use rayon::Yield;

use crate::error::Result;
use crate::process::give_way;

const PATIENCE: Duration = Duration::from_micros(300);

thread_local! {
    /// A worker that polls may come upon the next order to poll, and must not pile one on another.
    static POLLING: Cell<bool> = const { Cell::new(false) };
}

/// Counts one run on the workers. While it is the only one, the others look for jobs, unless they find none for a while.
pub struct Awake(Arc<AtomicUsize>);

impl Awake {
    pub fn new(runs: &Arc<AtomicUsize>) -> Self {
        let watched = runs.clone();
        let own = rayon::current_thread_index();
        if runs.fetch_add(1, Ordering::Relaxed) == 0 && rayon::current_num_threads() > 1 {
            rayon::spawn_broadcast(move |worker| {
                if Some(worker.index()) != own {
                    poll(|| watched.load(Ordering::Relaxed) == 1);
                }
            });
        }
        Self(runs.clone())
    }
}

impl Drop for Awake {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Has so many `workers` look for jobs that are about to come.
pub fn prewake(workers: usize) {
    let start = Instant::now();
    rayon::spawn_broadcast(move |worker| {
        if worker.index() < workers {
            poll(|| start.elapsed() < PATIENCE);
        }
    });
}

fn poll(is_wanted: impl Fn() -> bool) {
    if POLLING.replace(true) {
        return;
    }
    let mut busy = Instant::now();
    while is_wanted() && busy.elapsed() < PATIENCE {
        match rayon::yield_now() {
            Some(Yield::Executed) => busy = Instant::now(),
            _ if give_way() => {}
            _ => break,
        }
    }
    POLLING.set(false);
}

/// Runs `worker` on up to so many `threads`. This one stays awake for the last of them, and is the only one to wait.
pub fn side_by_side(threads: usize, worker: &(dyn Fn() -> Result<()> + Sync)) -> Result<()> {
    let running = AtomicUsize::new(0);
    let failure = OnceLock::new();
    let work = || {
        running.fetch_add(1, Ordering::Relaxed);
        if let Err(error) = worker() {
            failure.get_or_init(|| error);
        }
        running.fetch_sub(1, Ordering::Relaxed);
    };
    rayon::in_place_scope(|scope| {
        (1..threads).for_each(|_| scope.spawn(|_| work()));
        work();
        let start = Instant::now();
        while running.load(Ordering::Relaxed) > 0 && start.elapsed() < PATIENCE && give_way() {}
    });
    failure.into_inner().map_or(Ok(()), Err)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;
    use crate::cpu::CpuPool;
    use crate::error::ensure;

    #[test]
    fn every_worker_has_run_by_the_end_and_a_failure_of_any_is_returned() {
        let cpu_pool = CpuPool::new(Some(3));
        for failing in 0..=4 {
            let started = AtomicUsize::new(0);
            let worker = || {
                ensure!(started.fetch_add(1, Ordering::Relaxed) != failing, OutOfMemory, "no room");
                Ok(())
            };
            let failure = cpu_pool.install(|| side_by_side(4, &worker)).err().map(|error| error.kind());
            assert_eq!((started.into_inner(), failure), (4, (failing < 4).then_some(ErrorKind::OutOfMemory)));
        }
    }
}
