//! An engine's CPU thread pool: a private rayon pool that starts on first use and is joined by `stop`.

use std::num::NonZero;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::JoinHandle;

use parking_lot::Mutex;
use rayon::iter::{IndexedParallelIterator, IntoParallelIterator, ParallelIterator};
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::budget::CpuBudget;
use super::spin::{self, ActiveRun};
use crate::collections::CollectSmall;
use crate::error::{Result, ensure, error};

/// Work of fewer operations than this is done by the time that a worker would have woken.
const MIN_PARALLEL_COST: usize = 1 << 16;

/// An engine's CPU threads and their memory budget. Clones share both.
#[derive(Clone)]
pub struct CpuPool {
    state: Arc<PoolState>,
    budget: Arc<CpuBudget>,
}

struct PoolState {
    threads: usize,
    /// Work of at least this many operations goes to the workers.
    min_parallel_cost: usize,
    stopped: AtomicBool,
    /// How many runs are on the workers.
    runs: Arc<AtomicUsize>,
    workers: Mutex<WorkerThreads>,
}

#[derive(Default)]
struct WorkerThreads {
    /// Work in progress holds a clone. The threads end when the last clone is dropped.
    pool: Option<Arc<ThreadPool>>,
    handles: Vec<JoinHandle<()>>,
}

impl CpuPool {
    /// Creates a pool of `threads` workers, by default one for each core. The workers start on first use.
    pub fn new(threads: Option<usize>) -> Self {
        Self::with_threshold(threads, MIN_PARALLEL_COST)
    }

    /// Creates a pool that parallelises work from `min_parallel_cost` operations on. With 0, small tests reach the
    /// parallel kernels.
    pub fn with_threshold(threads: Option<usize>, min_parallel_cost: usize) -> Self {
        let threads = threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, NonZero::get));
        let state = PoolState {
            threads: threads.max(1),
            min_parallel_cost,
            stopped: AtomicBool::new(false),
            runs: Arc::default(),
            workers: Mutex::default(),
        };
        Self { state: Arc::new(state), budget: CpuBudget::unlimited() }
    }

    /// Returns the same threads under another budget. By default there is no limit.
    pub fn with_budget(self, budget: Arc<CpuBudget>) -> Self {
        Self { budget, ..self }
    }

    pub fn budget_bytes(&self) -> u64 {
        self.budget.bytes()
    }

    pub(super) fn budget(&self) -> &Arc<CpuBudget> {
        &self.budget
    }

    /// Stops the workers and joins them. Later work fails with `Stopped`, as does a run in progress at its next node.
    pub fn stop(&self) {
        self.state.stopped.store(true, Ordering::SeqCst);
        let mut workers = std::mem::take(&mut *self.state.workers.lock());
        workers.join();
    }

    /// Distributes `jobs` over the workers, and waits for them.
    pub fn for_each<T: Send>(&self, jobs: Vec<T>, work: impl Fn(T) -> Result<()> + Send + Sync) -> Result<()> {
        let jobs: Vec<_> = jobs.into_iter().map(|job| Mutex::new(Some(job))).collect_small();
        self.for_each_index(jobs.len(), &|index| {
            let job = jobs[index].lock().take();
            job.map_or(Ok(()), &work)
        })
    }

    fn for_each_index(&self, count: usize, work: &(dyn Fn(usize) -> Result<()> + Sync)) -> Result<()> {
        self.install(|| (0..count).into_par_iter().try_for_each(work))
    }

    /// Replaces the contents of `out` with `make(0)` to `make(count - 1)`. A worker takes at least `grain` at a time.
    pub fn collect_into<T: Send>(
        &self,
        out: &mut Vec<T>,
        count: usize,
        grain: usize,
        make: &(dyn Fn(usize) -> T + Sync),
    ) -> Result<()> {
        self.install(|| {
            (0..count).into_par_iter().with_min_len(grain).map(make).collect_into_vec(out);
            Ok(())
        })
    }

    /// Wakes up to `workers` threads ahead of their work, unless a run has them already. Does not wait for them.
    pub fn prewake(&self, workers: usize) {
        if self.state.runs.load(Ordering::Relaxed) == 0
            && let Ok(pool) = self.pool()
        {
            pool.spawn(move || spin::prewake(workers));
        }
    }

    /// Keeps the other workers spinning between the layers of a run. Only a worker may call this.
    pub(super) fn stay_awake(&self) -> ActiveRun {
        ActiveRun::new(&self.state.runs)
    }

    pub(super) fn threads(&self) -> usize {
        self.state.threads
    }

    pub(super) fn is_worth_parallelizing(&self, cost: usize) -> bool {
        cost >= self.state.min_parallel_cost
    }

    pub(super) fn ensure_running(&self) -> Result<()> {
        ensure!(!self.state.stopped.load(Ordering::SeqCst), Stopped, "the CPU threads have been stopped");
        Ok(())
    }

    /// Runs `work` on a worker, and waits for it.
    pub(super) fn install<R: Send>(&self, work: impl FnOnce() -> Result<R> + Send) -> Result<R> {
        let mut work = Some(work);
        let mut result = None;
        self.install_erased(&mut || result = work.take().map(|work| work()))?;
        result.unwrap_or_else(|| Err(error!(Internal, "no worker ran the work")))
    }

    /// This is not generic, so that rayon's machinery is compiled only once.
    fn install_erased(&self, work: &mut (dyn FnMut() + Send)) -> Result<()> {
        self.pool()?.install(work);
        Ok(())
    }

    fn pool(&self) -> Result<Arc<ThreadPool>> {
        let mut workers = self.state.workers.lock();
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

impl WorkerThreads {
    fn join(&mut self) {
        self.pool = None;
        for handle in self.handles.drain(..) {
            // A kernel's panic has gone to the thread that asked for the work; a worker has none to report.
            let _ = handle.join();
        }
    }
}

impl Drop for WorkerThreads {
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
        cpu_pool.state.workers.lock().handles.len()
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
    fn prewoken_workers_take_work_and_can_be_stopped() {
        let cpu_pool = CpuPool::new(Some(3));
        let mut all = vec![7];
        [0, 2, 100].into_iter().for_each(|workers| cpu_pool.prewake(workers));
        assert_eq!(started(&cpu_pool), 3);
        cpu_pool.collect_into(&mut all, 5, 2, &|index| index).unwrap();
        assert_eq!(all, [0, 1, 2, 3, 4]);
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
