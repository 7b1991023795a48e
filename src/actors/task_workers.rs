//! The threads on which tasks tokenise text and decode pictures. They start on first use, and sleep while idle.
//!
//! These are not the CPU back end's workers, so that a GPU's requests never wait behind a long layer on the CPU.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::JoinHandle;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::threads::spawn_uncounted;
use crate::error::{Result, ensure};
use crate::options::Priority;
use crate::scheduler::engine_stopped;

/// The most bytes that all waiting jobs may be about. An empty queue takes a larger job.
const MAX_QUEUED_BYTES: usize = 1 << 30;

type Job = Box<dyn FnOnce() + Send>;

pub struct TaskWorkers {
    max_threads: usize,
    state: Mutex<WorkerState>,
    has_work: Condvar,
}

#[derive(Default)]
struct WorkerState {
    /// For each priority, the jobs with their bytes.
    queues: [VecDeque<(Job, usize)>; Priority::ALL.len()],
    queued_bytes: usize,
    threads: Vec<JoinHandle<()>>,
    is_stopped: bool,
}

impl TaskWorkers {
    pub fn new(max_threads: usize) -> Arc<Self> {
        Arc::new(Self { max_threads, state: Mutex::default(), has_work: Condvar::new() })
    }

    /// Queues a `job` that works on so many `bytes`. It must not panic. If the workers stop first, it is dropped.
    pub fn spawn(self: &Arc<Self>, priority: Priority, bytes: usize, job: Job) -> Result<()> {
        let mut state = self.state.lock();
        if state.is_stopped {
            return Err(engine_stopped());
        }
        let queued = state.queued_bytes;
        let has_room = queued == 0 || queued + bytes <= MAX_QUEUED_BYTES;
        ensure!(has_room, Overloaded, "{queued} bytes of text and pictures are waiting to be prepared");
        if !self.has_work.notify_one() && state.threads.len() < self.max_threads {
            let workers = self.clone();
            state.threads.push(spawn_uncounted("task", Box::new(move || workers.work()))?);
        }
        state.queued_bytes += bytes;
        state.queues[priority as usize].push_back((job, bytes));
        Ok(())
    }

    /// Drops the waiting jobs, and joins the threads.
    pub fn stop(&self) {
        let stopped = WorkerState { is_stopped: true, ..WorkerState::default() };
        let WorkerState { queues, threads, .. } = std::mem::replace(&mut *self.state.lock(), stopped);
        self.has_work.notify_all();
        drop(queues);
        for thread in threads {
            let _ = thread.join();
        }
    }

    fn work(&self) {
        let mut state = self.state.lock();
        while !state.is_stopped {
            match state.queues.iter_mut().rev().find_map(VecDeque::pop_front) {
                Some((job, bytes)) => {
                    state.queued_bytes -= bytes;
                    MutexGuard::unlocked(&mut state, job);
                }
                None => self.has_work.wait(&mut state),
            }
        }
    }
}
