//! Maps a request's `priority` and `timeout` parameters to the engine's options, following Triton's queue policies.

use std::time::Duration;

use crate::Priority;
use crate::collections::SortedMap;

#[derive(Clone)]
pub struct Scheduling {
    /// The level that counts as normal.
    pub default_level: u64,
    /// The last level. A request for a later one gets the default level, as in Triton.
    pub levels: u64,
    /// The limit on the queue and the run together, for a request that sets none.
    pub timeout: Option<Duration>,
    pub default_queue: Option<QueueTimeout>,
    /// The levels that do not follow `default_queue`.
    pub queues: SortedMap<u64, Option<QueueTimeout>>,
}

/// Triton's limit on the time that a request waits for its run.
#[derive(Clone, Copy)]
pub struct QueueTimeout {
    pub limit: Duration,
    /// True if a request may shorten the limit. A request can never lengthen it.
    pub allows_override: bool,
}

/// The time limits of one request: on the whole of it, and on its wait in the queue.
pub struct Timeouts {
    pub total: Option<Duration>,
    pub queue: Option<Duration>,
}

impl Default for Scheduling {
    fn default() -> Self {
        Self { default_level: 2, levels: u64::MAX, timeout: None, default_queue: None, queues: SortedMap::new() }
    }
}

impl Scheduling {
    /// The protocol has any number of levels, of which 1 is the highest. The engine has three priorities.
    pub fn priority(&self, requested: u64) -> Priority {
        match self.level(requested) {
            level if level == self.default_level => Priority::Normal,
            level if level < self.default_level => Priority::High,
            _ => Priority::Low,
        }
    }

    pub fn timeouts(&self, requested_level: u64, requested: Option<Duration>) -> Timeouts {
        match *self.queues.get(&self.level(requested_level)).unwrap_or(&self.default_queue) {
            Some(QueueTimeout { limit, allows_override }) => {
                let shortened = requested.filter(|&requested| allows_override && requested < limit);
                Timeouts { total: None, queue: Some(shortened.unwrap_or(limit)) }
            }
            None => Timeouts { total: requested.or(self.timeout), queue: None },
        }
    }

    fn level(&self, requested: u64) -> u64 {
        if (1..=self.levels).contains(&requested) { requested } else { self.default_level }
    }
}
