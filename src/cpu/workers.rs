//! The worker threads of one priority: a private rayon pool that starts on first use, and the work that waits for it.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::error::{Error, Result, error};

/// How long a run keeps a worker before it queues again, behind the other models. It does so between two nodes.
pub const TIME_SLICE: Duration = Duration::from_millis(4);
/// If no waiting work has started for this long, the workers are in long nodes, and take that work in between.
const MAX_WAIT: Duration = TIME_SLICE.saturating_mul(2);

thread_local! {
    static IS_YIELDING: Cell<bool> = const { Cell::new(false) };
}

pub struct Workers {
    count: usize,
    threads: Mutex<WorkerThreads>,
    /// How many runs are on the workers.
    pub runs: Arc<AtomicUsize>,
    /// How many calls of [`Self::install`] wait for a worker.
    waiting: AtomicUsize,
    /// When waiting work last started, or the first began to wait, in microseconds after `created`.
    waiting_since: AtomicU64,
    created: Instant,
}

#[derive(Default)]
struct WorkerThreads {
    /// Work in progress holds a clone. The threads end when the last clone is dropped.
    pool: Option<Arc<ThreadPool>>,
    handles: Vec<JoinHandle<()>>,
    is_stopped: bool,
}

impl Workers {
    pub fn new(count: usize) -> Self {
        Self {
            count,
            threads: Mutex::default(),
            runs: Arc::default(),
            waiting: AtomicUsize::new(0),
            waiting_since: AtomicU64::new(0),
            created: Instant::now(),
        }
    }

    /// Joins the threads. Later work fails with `Stopped`.
    pub fn stop(&self) {
        let stopped = WorkerThreads { pool: None, handles: Vec::new(), is_stopped: true };
        let threads = std::mem::replace(&mut *self.threads.lock(), stopped);
        drop(threads);
    }

    /// Runs `work` on a worker, and waits for it.
    pub fn install<R: Send>(&self, work: impl FnOnce() -> Result<R> + Send) -> Result<R> {
        let mut work = Some(work);
        let mut result = None;
        self.install_erased(&mut || result = work.take().map(|work| work()))?;
        result.unwrap_or_else(|| Err(error!(Internal, "no worker ran the work")))
    }

    /// Has the calling worker run one piece of work that has waited too long, if there is any.
    #[inline]
    pub fn yield_to_waiting_work(&self) {
        if self.waiting.load(Ordering::Acquire) > 0 && !is_yielding() && self.time_waited() >= MAX_WAIT {
            IS_YIELDING.set(true);
            // On a thread that is no worker, this does nothing.
            rayon::yield_now();
            IS_YIELDING.set(false);
        }
    }

    pub fn pool(&self) -> Result<Arc<ThreadPool>> {
        let mut threads = self.threads.lock();
        if threads.is_stopped {
            return Err(threads_stopped());
        }
        if let Some(pool) = &threads.pool {
            return Ok(pool.clone());
        }
        let builder = ThreadPoolBuilder::new().num_threads(self.count).spawn_handler(|worker| {
            let thread = std::thread::Builder::new().name(format!("vkserve-cpu-{}", worker.index()));
            threads.handles.push(thread.spawn(|| worker.run())?);
            Ok(())
        });
        let pool = builder.build().map_err(|cause| error!(OutOfMemory, "cannot start the CPU threads: {cause}"))?;
        Ok(threads.pool.insert(Arc::new(pool)).clone())
    }

    #[cfg(test)]
    pub fn started(&self) -> usize {
        self.threads.lock().handles.len()
    }

    /// This is not generic, so that rayon's machinery is compiled only once.
    fn install_erased(&self, work: &mut (dyn FnMut() + Send)) -> Result<()> {
        let pool = self.pool()?;
        if self.waiting.load(Ordering::Relaxed) == 0 {
            self.restart_wait();
        }
        self.waiting.fetch_add(1, Ordering::Release);
        pool.install(|| {
            self.restart_wait();
            self.waiting.fetch_sub(1, Ordering::Relaxed);
            work();
        });
        Ok(())
    }

    fn restart_wait(&self) {
        self.waiting_since.store(self.created.elapsed().as_micros() as u64, Ordering::Relaxed);
    }

    fn time_waited(&self) -> Duration {
        self.created.elapsed().saturating_sub(Duration::from_micros(self.waiting_since.load(Ordering::Relaxed)))
    }
}

/// Says whether this worker has interrupted a node of its own for other work.
pub fn is_yielding() -> bool {
    IS_YIELDING.get()
}

pub fn threads_stopped() -> Error {
    error!(Stopped, "the CPU threads have been stopped")
}

impl Drop for WorkerThreads {
    fn drop(&mut self) {
        self.pool = None;
        for handle in self.handles.drain(..) {
            // A kernel's panic has gone to the thread that asked for the work; a worker has none to report.
            let _ = handle.join();
        }
    }
}
