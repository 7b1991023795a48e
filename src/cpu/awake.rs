//! Keeps the workers from falling asleep between one layer and the next. Waking one can take as long as a small layer.
//!
//! Only a worker may call what is here. Every poll gives way to other threads, and ends by itself.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use rayon::Yield;
use rayon::iter::{IndexedParallelIterator, IntoParallelIterator, ParallelIterator};

use crate::error::Result;

const PATIENCE: Duration = Duration::from_micros(300);

/// While this lives, the other workers look for jobs, unless they find none for a while.
pub struct Awake(#[expect(dead_code, reason = "the workers watch for its drop")] Arc<()>);

impl Awake {
    pub fn new() -> Self {
        let (token, own) = (Arc::new(()), rayon::current_thread_index());
        let watched = Arc::downgrade(&token);
        if rayon::current_num_threads() > 1 {
            rayon::spawn_broadcast(move |worker| {
                let mut busy = Instant::now();
                while Some(worker.index()) != own && watched.strong_count() > 0 && busy.elapsed() < PATIENCE {
                    match rayon::yield_now() {
                        Some(Yield::Executed) => busy = Instant::now(),
                        _ => std::thread::yield_now(),
                    }
                }
            });
        }
        Self(token)
    }
}

/// Runs `worker` on up to so many `threads`. This one stays awake for the last of them.
pub fn side_by_side(threads: usize, worker: &(dyn Fn() -> Result<()> + Sync)) -> Result<()> {
    let running = AtomicUsize::new(0);
    (0..threads).into_par_iter().with_max_len(1).try_for_each(|index| {
        running.fetch_add(1, Ordering::Relaxed);
        let outcome = worker();
        running.fetch_sub(1, Ordering::Relaxed);
        let start = Instant::now();
        while index == 0 && running.load(Ordering::Relaxed) > 0 && start.elapsed() < PATIENCE {
            std::thread::yield_now();
        }
        outcome
    })
}
