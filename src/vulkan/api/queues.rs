//! A device's queues, and the choice of one for each submission.
//!
//! A queue runs its submissions in order. So each submission takes the least busy queue, and the first queue is kept for
//! work of high priority.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use ash::vk;
use parking_lot::Mutex;

use crate::collections::CollectSmall;
use crate::options::Priority;

/// A device with fewer queues keeps none for work of high priority, so that other models can still overlap.
const MIN_QUEUES_TO_RESERVE: usize = 3;

pub(super) struct Queues(Vec<Arc<DeviceQueue>>);

struct DeviceQueue {
    raw: Mutex<vk::Queue>,
    submissions: AtomicUsize,
}

/// Counts a submission against its queue, until this is dropped.
pub(super) struct QueueLease(Arc<DeviceQueue>);

impl Queues {
    pub fn new(raw: impl Iterator<Item = vk::Queue>) -> Self {
        Self(raw.map(|raw| Arc::new(DeviceQueue { raw: Mutex::new(raw), submissions: 0.into() })).collect_small())
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// Of equally busy queues this takes the first, so a lone model stays on one.
    pub fn lease(&self, priority: Priority) -> QueueLease {
        let reserved = usize::from(priority < Priority::High && self.count() >= MIN_QUEUES_TO_RESERVE);
        let allowed = &self.0[reserved..];
        let queue = allowed.iter().min_by_key(|queue| queue.submissions.load(Ordering::Relaxed)).unwrap_or(&allowed[0]);
        queue.submissions.fetch_add(1, Ordering::Relaxed);
        QueueLease(queue.clone())
    }
}

impl QueueLease {
    /// This lock is held only for the duration of a submit.
    pub fn queue(&self) -> &Mutex<vk::Queue> {
        &self.0.raw
    }
}

impl Drop for QueueLease {
    fn drop(&mut self) {
        self.0.submissions.fetch_sub(1, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use ash::vk::Handle;

    use super::*;
    use Priority::{High, Low, Normal};

    fn queues(count: u64) -> Queues {
        Queues::new((0..count).map(vk::Queue::from_raw))
    }

    fn index(lease: &QueueLease) -> u64 {
        lease.queue().lock().as_raw()
    }

    #[test]
    fn urgent_work_has_a_queue_to_itself_and_other_work_takes_the_least_busy() {
        let queues = queues(3);
        let [first, second, third, urgent] = [Low, Normal, Low, High].map(|priority| queues.lease(priority));
        assert_eq!([&first, &second, &third, &urgent].map(index), [1, 2, 1, 0]);
        drop(second);
        assert_eq!(index(&queues.lease(High)), 2);
    }

    #[test]
    fn a_device_with_few_queues_reserves_none() {
        for (count, expected) in [(1, [0, 0]), (2, [0, 1])] {
            let queues = queues(count);
            assert_eq!([Low, Low].map(|priority| queues.lease(priority)).each_ref().map(index), expected);
        }
    }
}
