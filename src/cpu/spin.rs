//! Has the CPU pool's workers spin between one layer and the next, and before a copy. Waking one can take as long as either.
//!
//! Only a worker of the pool may call what is here.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use rayon::Yield;

use super::workers::is_yielding;
use crate::error::Result;
use crate::process::{Awaiting, Spin};

thread_local! {
    /// A spinning worker may pick up the next job that tells it to spin, and must not nest one spin in another.
    static IS_SPINNING: Cell<bool> = const { Cell::new(false) };
}

/// Counts one run on the pool. While that is the only run, the other workers spin for its jobs.
pub struct ActiveRun {
    runs: Arc<AtomicUsize>,
}

impl ActiveRun {
    pub fn new(runs: &Arc<AtomicUsize>) -> Self {
        let is_first = runs.fetch_add(1, Ordering::Relaxed) == 0;
        if is_first && rayon::current_num_threads() > 1 {
            let runs = runs.clone();
            let own_index = rayon::current_thread_index();
            rayon::spawn_broadcast(move |worker| {
                if Some(worker.index()) != own_index {
                    spin_for_jobs(&|| runs.load(Ordering::Relaxed) == 1);
                }
            });
        }
        Self { runs: runs.clone() }
    }
}

impl Drop for ActiveRun {
    fn drop(&mut self) {
        self.runs.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Has so many `workers` spin for jobs that are about to come.
pub fn prewake(workers: usize) {
    let limit = Spin::after(Instant::now(), Awaiting::CpuJob);
    rayon::spawn_broadcast(move |worker| {
        if worker.index() < workers {
            spin_for_jobs(&|| !limit.has_expired());
        }
    });
}

/// Runs jobs for as long as `is_wanted`, and as each comes soon after the last.
fn spin_for_jobs(is_wanted: &dyn Fn() -> bool) {
    if IS_SPINNING.replace(true) {
        return;
    }
    let mut spin = Spin::after(Instant::now(), Awaiting::CpuJob);
    while is_wanted() {
        if rayon::yield_now() == Some(Yield::Executed) {
            spin = Spin::after(Instant::now(), Awaiting::CpuJob);
        } else if !spin.again() {
            break;
        }
    }
    IS_SPINNING.set(false);
}

/// Runs `worker` on up to so many `threads`, this one included. This one then spins for the others to finish.
pub fn fork_join(threads: usize, worker: &(dyn Fn() -> Result<()> + Sync)) -> Result<()> {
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
        for _ in 1..threads {
            scope.spawn(|_| {
                // A yielding worker is looking for waiting work. The caller finishes the loop without it.
                if !is_yielding() {
                    work();
                }
            });
        }
        work();
        Spin::after(Instant::now(), Awaiting::CpuJob).until(|| running.load(Ordering::Relaxed) == 0);
    });
    failure.into_inner().map_or(Ok(()), Err)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;
    use crate::cpu::workers::Workers;
    use crate::error::ensure;

    #[test]
    fn every_worker_has_run_by_the_end_and_a_failure_of_any_is_returned() {
        let workers = Workers::new(3);
        for failing in 0..=4 {
            let started = AtomicUsize::new(0);
            let worker = || {
                ensure!(started.fetch_add(1, Ordering::Relaxed) != failing, OutOfMemory, "no room");
                Ok(())
            };
            let failure = workers.install(|| fork_join(4, &worker)).err().map(|error| error.kind());
            assert_eq!((started.into_inner(), failure), (4, (failing < 4).then_some(ErrorKind::OutOfMemory)));
        }
    }
}
