//! An engine's CPU thread pool: the workers of each priority, and the memory budget of their runs.

use std::num::NonZero;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use rayon::iter::{IndexedParallelIterator, IntoParallelIterator, ParallelIterator};

use super::budget::CpuBudget;
use super::preemption::Preemption;
use super::spin;
use super::workers::{Workers, threads_stopped};
use crate::collections::CollectSmall;
use crate::error::Result;
use crate::options::Priority;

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
    workers: [Workers; Priority::ALL.len()],
    preemption: Preemption,
}

impl CpuPool {
    /// Creates a pool of `threads` workers for each priority, by default one for each core. The workers of a priority start
    /// on first use. Work that is no run, such as a load, goes to those of the normal priority.
    pub fn new(threads: Option<usize>) -> Self {
        Self::with_threshold(threads, MIN_PARALLEL_COST)
    }

    /// Creates a pool that parallelises work from `min_parallel_cost` operations on. With 0, small tests reach the
    /// parallel kernels.
    pub fn with_threshold(threads: Option<usize>, min_parallel_cost: usize) -> Self {
        let threads = threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, NonZero::get)).max(1);
        let state = PoolState {
            threads,
            min_parallel_cost,
            stopped: AtomicBool::new(false),
            workers: Priority::ALL.map(|_| Workers::new(threads)),
            preemption: Preemption::default(),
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

    pub fn budget(&self) -> &Arc<CpuBudget> {
        &self.budget
    }

    /// Stops the workers and joins them. Later work fails with `Stopped`, as does a run in progress at its next node.
    pub fn stop(&self) {
        self.state.stopped.store(true, Ordering::SeqCst);
        self.state.workers.iter().for_each(Workers::stop);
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
        self.workers(Priority::Normal).install(|| (0..count).into_par_iter().try_for_each(work))
    }

    /// Replaces the contents of `out` with `make(0)` to `make(count - 1)`. A worker takes at least `grain` at a time.
    pub fn collect_into<T: Send>(
        &self,
        out: &mut Vec<T>,
        count: usize,
        grain: usize,
        make: &(dyn Fn(usize) -> T + Sync),
    ) -> Result<()> {
        self.workers(Priority::Normal).install(|| {
            (0..count).into_par_iter().with_min_len(grain).map(make).collect_into_vec(out);
            Ok(())
        })
    }

    /// Wakes up to `count` threads ahead of their work, unless a run has them already. Does not wait for them.
    pub fn prewake(&self, count: usize) {
        let workers = self.workers(Priority::Normal);
        if workers.runs.load(Ordering::Relaxed) == 0
            && let Ok(pool) = workers.pool()
        {
            pool.spawn(move || spin::prewake(count));
        }
    }

    pub(super) fn workers(&self, priority: Priority) -> &Workers {
        &self.state.workers[priority as usize]
    }

    pub(super) fn preemption(&self) -> &Preemption {
        &self.state.preemption
    }

    pub fn threads(&self) -> usize {
        self.state.threads
    }

    pub(super) fn is_worth_parallelizing(&self, cost: usize) -> bool {
        cost >= self.state.min_parallel_cost
    }

    pub(super) fn ensure_running(&self) -> Result<()> {
        if self.state.stopped.load(Ordering::SeqCst) { Err(threads_stopped()) } else { Ok(()) }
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
        cpu_pool.state.workers.iter().map(Workers::started).sum()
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
        for workers in &cpu_pool.state.workers {
            workers.pool().unwrap().broadcast(|_| HELD.with(|held| held.set(token.clone()).unwrap()));
        }
        assert_eq!(Arc::strong_count(&token), 7);
        cpu_pool.stop();
        assert_eq!(Arc::strong_count(&token), 1);
        for len in [1, 100_000] {
            assert_eq!(negate(&cpu_pool, len).unwrap_err().kind(), ErrorKind::Stopped);
        }
    }
}
