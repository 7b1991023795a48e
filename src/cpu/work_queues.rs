//! Distributes the jobs of a parallel loop over the workers, with work stealing.
//!
//! Each worker starts with the same contiguous part of every layer, so it mostly reads what its own core wrote in the
//! layer before. Fetching that data from another core can cost as much as the arithmetic.

use std::ops::Range;

use parking_lot::Mutex;

use crate::collections::CollectSmall;

/// One queue of job indices for each worker.
pub struct WorkQueues(Vec<WorkQueue>);

/// The alignment prevents false sharing.
#[repr(align(128))]
struct WorkQueue(Mutex<Range<usize>>);

impl WorkQueues {
    /// Splits `0..jobs` into `count` ranges, whose lengths differ by one at most.
    pub fn new(jobs: usize, count: usize) -> Self {
        let start = |queue: usize| queue * jobs / count;
        Self((0..count).map(|queue| WorkQueue(Mutex::new(start(queue)..start(queue + 1)))).collect_small())
    }

    /// Yields the jobs of `worker`'s own queue from the front, and then steals from the back of the other queues.
    pub fn take(&self, worker: usize) -> impl Iterator<Item = usize> {
        let mut distance = 0;
        std::iter::from_fn(move || {
            while distance < self.0.len() {
                let mut jobs = self.0[(worker + distance) % self.0.len()].0.lock();
                let job = if distance == 0 { jobs.next() } else { jobs.next_back() };
                if job.is_some() {
                    return job;
                }
                distance += 1;
            }
            None
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_worker_starts_with_its_own_queue_and_each_job_is_taken_once() {
        let queues = WorkQueues::new(8, 3);
        assert_eq!(Vec::from_iter(queues.take(2).take(1)), [5]);
        assert_eq!(Vec::from_iter(queues.take(4)), [2, 3, 4, 7, 6, 1, 0]);
        assert_eq!(queues.take(0).next(), None);
    }
}
