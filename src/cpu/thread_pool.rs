//! An engine's CPU threads: a rayon pool of our own, started on first use and joined by `stop`.

use std::num::NonZero;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::JoinHandle;

use parking_lot::Mutex;
use rayon::iter::{IndexedParallelIterator, IntoParallelIterator, ParallelExtend, ParallelIterator};
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::awake::{self, Awake};
use super::budget::CpuBudget;
use crate::error::{Result, ensure, error};

/// Work of fewer steps than this is done by the time that a worker would have woken.
const HEAVY: usize = 1 << 16;

/// An engine's CPU threads and their memory budget. Clones share them.
#[derive(Clone)]
pub struct CpuPool(Arc<Shared>, Arc<CpuBudget>);

struct Shared {
    threads: usize,
    /// The fewest steps that go to the workers.
    heavy: usize,
    stopped: AtomicBool,
    /// How many runs are on the workers.
    runs: Arc<AtomicUsize>,
    workers: Mutex<Workers>,
}

#[derive(Default)]
struct Workers {
    /// Work in progress holds a clone. The threads end when the last one goes.
    pool: Option<Arc<ThreadPool>>,
    handles: Vec<JoinHandle<()>>,
}

impl CpuPool {
    /// At most `threads` workers, by default one for each core. They start on first use.
    pub fn new(threads: Option<usize>) -> Self {
        Self::with_threshold(threads, HEAVY)
    }

    /// Sends work of `heavy` steps or more to the workers. With 0, small tests reach the kernels for large work.
    pub fn with_threshold(threads: Option<usize>, heavy: usize) -> Self {
        let threads = threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, NonZero::get)).max(1);
        let (stopped, runs, workers) = Default::default();
        Self(Arc::new(Shared { threads, heavy, stopped, runs, workers }), CpuBudget::unlimited())
    }

    /// The same threads under another budget. By default there is no limit.
    pub fn with_budget(self, budget: Arc<CpuBudget>) -> Self {
        Self(self.0, budget)
    }

    pub fn budget_bytes(&self) -> u64 {
        self.1.bytes()
    }

    pub(super) fn budget(&self) -> &Arc<CpuBudget> {
        &self.1
    }

    /// Stops the workers and joins them. Later work fails with `Stopped`, as does a run in progress at its next node.
    pub fn stop(&self) {
        self.0.stopped.store(true, Ordering::SeqCst);
        let mut workers = std::mem::take(&mut *self.0.workers.lock());
        workers.join();
    }

    /// Shares `jobs` among the workers, and waits for them.
    pub fn for_each<T: Send>(&self, jobs: Vec<T>, work: impl Fn(T) -> Result<()> + Send + Sync) -> Result<()> {
        self.install(|| jobs.into_par_iter().try_for_each(work))
    }

    /// Appends what the workers make of each index, in order. Each takes at least a `share` of them at a time.
    pub fn extend<T: Send>(
        &self,
        all: &mut Vec<T>,
        count: usize,
        share: usize,
        make: impl Fn(usize) -> T + Send + Sync,
    ) -> Result<()> {
        self.install(|| {
            all.par_extend((0..count).into_par_iter().with_min_len(share).map(make));
            Ok(())
        })
    }

    /// Wakes up to so many `workers` for a moment, unless a run has them already. It does not wait for them.
    pub fn prewake(&self, workers: usize) {
        if self.0.runs.load(Ordering::Relaxed) == 0
            && let Ok(pool) = self.pool()
        {
            pool.spawn(move || awake::prewake(workers));
        }
    }

    /// For a run that is on a worker.
    pub(super) fn stay_awake(&self) -> Awake {
        Awake::new(&self.0.runs)
    }

    pub(super) fn threads(&self) -> usize {
        self.0.threads
    }

    pub(super) fn is_heavy(&self, steps: usize) -> bool {
        steps >= self.0.heavy
    }

    pub(super) fn ensure_running(&self) -> Result<()> {
        ensure!(!self.0.stopped.load(Ordering::SeqCst), Stopped, "the CPU threads have been stopped");
        Ok(())
    }

    /// Runs `work` on a worker, and waits for it.
    pub(super) fn install<R: Send>(&self, work: impl FnOnce() -> Result<R> + Send) -> Result<R> {
        self.pool()?.install(work)
    }

    fn pool(&self) -> Result<Arc<ThreadPool>> {
        let mut workers = self.0.workers.lock();
        self.ensure_running()?;
        if let Some(pool) = &workers.pool {
            return Ok(pool.clone());
        }
        let builder = ThreadPoolBuilder::new().num_threads(self.threads()).spawn_handler(|worker| {
            let thread = std::thread::Builder::new().name(format!("vkserve-cpu-{}", worker.index()));
            workers.handles.push(thread.spawn(|| worker.run())?);
            Ok(())
        });
        let pool = builder.build().map_err(|cause| error!(OutOfMemory, "cannot start the CPU threads: {cause}"))?;
        Ok(workers.pool.insert(Arc::new(pool)).clone())
    }
}

impl Workers {
    fn join(&mut self) {
        self.pool = None;
        for handle in self.handles.drain(..) {
            // A kernel's panic has gone to the thread that asked for the work; a worker has none to report.
            let _ = handle.join();
        }
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.join();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::graph::{Op, Unary};
    use crate::{ErrorKind, Tensor};

    fn negate(cpu_pool: &CpuPool, len: usize) -> Result<Vec<Tensor>> {
        cpu_pool.evaluate(&Op::Unary(Unary::Neg), &[Some(Tensor::vector(vec![1.0_f32; len]))])
    }

    fn started(cpu_pool: &CpuPool) -> usize {
        cpu_pool.0.workers.lock().handles.len()
    }

    #[test]
    fn only_large_work_starts_the_workers() {
        let cpu_pool = CpuPool::new(Some(3));
        assert_eq!(negate(&cpu_pool, 100).unwrap(), [Tensor::vector(vec![-1.0_f32; 100])]);
        assert_eq!(started(&cpu_pool), 0);
        assert_eq!(negate(&cpu_pool, 100_000).unwrap(), [Tensor::vector(vec![-1.0_f32; 100_000])]);
        assert_eq!(started(&cpu_pool), 3);
    }

    #[test]
    fn roused_workers_take_work_and_can_be_stopped() {
        let cpu_pool = CpuPool::new(Some(3));
        let mut all = vec![7];
        [0, 2, 100].into_iter().for_each(|workers| cpu_pool.prewake(workers));
        assert_eq!(started(&cpu_pool), 3);
        cpu_pool.extend(&mut all, 5, 2, |index| index).unwrap();
        assert_eq!(all, [7, 0, 1, 2, 3, 4]);
        cpu_pool.prewake(3);
        cpu_pool.stop();
        cpu_pool.prewake(3);
        assert_eq!(started(&cpu_pool), 0);
    }

    #[test]
    fn stop_returns_after_the_workers_have_ended_and_refuses_later_work() {
        thread_local!(static HELD: std::cell::OnceCell<Arc<()>> = const { std::cell::OnceCell::new() });
        let cpu_pool = CpuPool::new(Some(2));
        let token = Arc::new(());
        cpu_pool.pool().unwrap().broadcast(|_| HELD.with(|held| held.set(token.clone()).unwrap()));
        assert_eq!(Arc::strong_count(&token), 3);
        cpu_pool.stop();
        assert_eq!(Arc::strong_count(&token), 1);
        for len in [1, 100_000] {
            assert_eq!(negate(&cpu_pool, len).unwrap_err().kind(), ErrorKind::Stopped);
        }
    }
}
