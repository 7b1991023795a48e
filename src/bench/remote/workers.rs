//! The client's threads. Each has connections of its own, and takes a request from its encoding to its decoded answer.

use std::sync::Arc;

use super::client::Client;
use crate::Result;
use crate::protocol::TaskThread;

pub struct Worker {
    /// Each request in flight holds a reference, so their count is the worker's load.
    pub client: Arc<Client>,
    pub thread: TaskThread,
}

/// There is always at least one worker.
pub struct Workers(Vec<Worker>);

impl Workers {
    pub fn start(client: &Client, count: usize) -> Result<Self> {
        let mut workers = Vec::new();
        for _ in 0..count.max(1) {
            workers
                .push(Worker { client: Arc::new(client.unconnected()), thread: TaskThread::start("vkserve-bench")? });
        }
        Ok(Self(workers))
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn first(&self) -> &Worker {
        &self.0[0]
    }

    /// Of equally busy workers this is the first, so a lone caller keeps one thread and one connection.
    pub fn least_busy(&self) -> &Worker {
        self.0.iter().min_by_key(|worker| Arc::strong_count(&worker.client)).unwrap_or(self.first())
    }
}
