//! The context in which a kernel runs: working memory, checkpoints, and a parallel loop over the pool's workers.

use std::iter::FromFn;
use std::sync::Arc;

use parking_lot::Mutex;

use super::memory::{PooledBuffer, WorkingMemory};
use super::number::Scalar;
use super::spin::{self, ActiveRun};
use super::thread_pool::CpuPool;
use super::work_queues::WorkQueues;
use super::workers::Workers;
use crate::backend::RunControl;
use crate::error::Result;
use crate::options::Priority;

#[derive(Clone, Copy)]
pub struct OpContext<'a> {
    pub cpu_pool: &'a CpuPool,
    pub memory: &'a Arc<WorkingMemory>,
    /// `None` outside a run, as while a model loads. Such work neither pauses nor stops.
    run: Option<&'a RunControl>,
    threading: Threading,
}

/// Where a kernel runs. On any thread but a worker, a call into rayon would start rayon's global pool.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Threading {
    /// The kernel and all its loops run on one thread.
    Serial,
    /// The kernel runs on a worker, which shares the loops with the other workers.
    Worker,
    /// The kernel runs on the caller's thread, which hands each loop to the workers.
    Caller,
}

/// The jobs that one thread takes in a parallel loop.
pub type Jobs<'a, J> = FromFn<&'a mut dyn FnMut() -> Option<J>>;
/// The body of a parallel loop. Each thread calls it once, so it can set up scratch memory before it takes jobs.
type LoopBody<'a, J> = &'a (dyn Fn(Jobs<J>) -> Result<()> + Sync);

impl<'a> OpContext<'a> {
    pub fn new(cpu_pool: &'a CpuPool, memory: &'a Arc<WorkingMemory>) -> Self {
        Self { cpu_pool, memory, run: None, threading: Threading::Serial }
    }

    pub fn in_run(self, run: &'a RunControl) -> Self {
        Self { run: Some(run), ..self }
    }

    /// Lets other runs go first if they should, and fails if this one is to stop.
    ///
    /// Each node and each job of a loop begins with a checkpoint. A kernel needs one of its own only where a job can take
    /// far longer than a pass over its memory.
    pub fn checkpoint(self) -> Result<()> {
        self.workers().yield_to_waiting_work();
        self.run.map_or(Ok(()), |run| self.cpu_pool.preemption().checkpoint(run))
    }

    /// Keeps the other workers spinning between the layers of a run. Only a worker may call this.
    pub fn stay_awake(self) -> ActiveRun {
        ActiveRun::new(&self.workers().runs)
    }

    pub fn is_on_worker(self) -> bool {
        self.threading == Threading::Worker
    }

    pub fn is_serial(self) -> bool {
        self.threading == Threading::Serial
    }

    /// Runs `work` on a worker, and waits for it.
    pub fn on_worker<R: Send>(self, work: impl FnOnce(Self) -> Result<R> + Send) -> Result<R> {
        if self.is_on_worker() {
            return work(self);
        }
        self.workers().install(|| work(Self { threading: Threading::Worker, ..self }))
    }

    /// Returns a context for a job whose loops should stay on the job's own thread.
    pub fn serial(self) -> Self {
        Self { threading: Threading::Serial, ..self }
    }

    /// Returns a context for a kernel that allocates on this thread, but runs its loops on the workers.
    pub fn with_workers(self) -> Self {
        Self { threading: Threading::Caller, ..self }
    }

    pub fn threads(self) -> usize {
        if self.is_serial() { 1 } else { self.cpu_pool.threads() }
    }

    /// See [`PooledBuffer::new`].
    pub fn allocate<T: Scalar>(self, shape: &[usize]) -> Result<PooledBuffer<T>> {
        PooledBuffer::new(self.memory, shape)
    }

    /// Distributes `jobs` over the threads, and waits until all are done.
    pub fn parallel_for<J: Send>(self, mut jobs: impl Iterator<Item = J>, body: LoopBody<J>) -> Result<()> {
        self.distribute(&mut || jobs.next(), body)?;
        // A run that is to stop has left jobs undone.
        self.run.map_or(Ok(()), RunControl::ensure_wanted)
    }

    fn workers(self) -> &'a Workers {
        self.cpu_pool.workers(self.run.map_or(Priority::Normal, |run| run.priority))
    }

    fn distribute<J: Send>(self, next_job: &mut dyn FnMut() -> Option<J>, body: LoopBody<J>) -> Result<()> {
        if self.threads() == 1 {
            return body(std::iter::from_fn(&mut || {
                self.checkpoint().ok()?;
                next_job()
            }));
        }
        let mut jobs = Vec::new();
        while let Some(job) = next_job() {
            jobs.push(Mutex::new(Some(job)));
        }
        self.distribute_indices(jobs.len(), &|mut indices| {
            body(std::iter::from_fn(&mut || {
                self.checkpoint().ok()?;
                jobs[indices.next()?].lock().take()
            }))
        })
    }

    fn distribute_indices(self, count: usize, body: LoopBody<usize>) -> Result<()> {
        let threads = count.min(self.threads());
        if threads <= 1 {
            let mut indices = 0..count;
            return body(std::iter::from_fn(&mut || indices.next()));
        }
        let queues = WorkQueues::new(count, threads);
        let work = || {
            let mut indices = queues.take(rayon::current_thread_index().unwrap_or(0));
            body(std::iter::from_fn(&mut || indices.next()))
        };
        self.on_worker(|_| spin::fork_join(threads, &work))
    }
}
