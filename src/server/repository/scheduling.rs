//! How a model's configuration turns a request's `priority` and `timeout` into the engine's options.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::Priority;

#[derive(Clone)]
pub struct Scheduling {
    /// The level that counts as normal.
    pub default_level: u64,
    /// Triton gives a request for a level over this the default level.
    pub levels: u64,
    /// For the queue and the run together, if a request sets none.
    pub timeout: Option<Duration>,
    pub default_queue: Option<QueueTimeout>,
    /// The levels that do not follow `default_queue`.
    pub queues: BTreeMap<u64, Option<QueueTimeout>>,
}

/// Triton's limit on the time that a request waits for its run.
#[derive(Clone, Copy)]
pub struct QueueTimeout {
    pub limit: Duration,
    /// Whether a request may shorten the limit. None may lengthen it.
    pub allows_override: bool,
}

/// The limits of one request.
pub struct Timeouts {
    pub total: Option<Duration>,
    pub queue: Option<Duration>,
}

impl Default for Scheduling {
    fn default() -> Self {
        Self { default_level: 2, levels: u64::MAX, timeout: None, default_queue: None, queues: BTreeMap::new() }
    }
}

impl Scheduling {
    /// The protocol has any number of levels, of which 1 is the highest. The engine has three priorities.
    pub fn priority(&self, asked: u64) -> Priority {
        match self.level(asked) {
            level if level == self.default_level => Priority::Normal,
            level if level < self.default_level => Priority::High,
            _ => Priority::Low,
        }
    }

    pub fn timeouts(&self, asked_level: u64, asked: Option<Duration>) -> Timeouts {
        match *self.queues.get(&self.level(asked_level)).unwrap_or(&self.default_queue) {
            Some(QueueTimeout { limit, allows_override }) => {
                let shortened = asked.filter(|&asked| allows_override && asked < limit);
                Timeouts { total: None, queue: Some(shortened.unwrap_or(limit)) }
            }
            None => Timeouts { total: asked.or(self.timeout), queue: None },
        }
    }

    fn level(&self, asked: u64) -> u64 {
        if (1..=self.levels).contains(&asked) { asked } else { self.default_level }
    }
}
