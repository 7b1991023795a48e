//! Keeps the workers awake between one layer and the next, and before a copy. Waking one can take as long as either.
//!
//! Only a worker may call what is here. Every poll gives way to other threads, and ends by itself.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use rayon::Yield;
use rayon::iter::{IndexedParallelIterator, IntoParallelIterator, ParallelIterator};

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
        let (watched, own) = (runs.clone(), rayon::current_thread_index());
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
pub fn rouse(workers: usize) {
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

/// Runs `worker` on up to so many `threads`. This one stays awake for the last of them.
pub fn side_by_side(threads: usize, worker: &(dyn Fn() -> Result<()> + Sync)) -> Result<()> {
    let running = AtomicUsize::new(0);
    (0..threads).into_par_iter().with_max_len(1).try_for_each(|index| {
        running.fetch_add(1, Ordering::Relaxed);
        let outcome = worker();
        running.fetch_sub(1, Ordering::Relaxed);
        let start = Instant::now();
        while index == 0 && running.load(Ordering::Relaxed) > 0 && start.elapsed() < PATIENCE && give_way() {}
        outcome
    })
}
