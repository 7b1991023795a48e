//! The server's own counters, and their two views: `/metrics` and the status page.
//!
//! Both are made from a survey of the models that exist at that moment. So no recorder is needed, a model's series go
//! with it, and no request can add one.

mod metrics;
mod status;

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

pub use metrics::metrics;
use parking_lot::Mutex;
pub use status::{page, status};
use tracing::{debug, error};

use super::failure::{Failure, Fault};

/// The upper ends of the latency buckets, in seconds.
const BOUNDS: [f64; 18] =
    [0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0];
const STATUSES: [u16; 11] = [200, 400, 401, 403, 404, 405, 408, 413, 415, 500, 503];

#[derive(Clone, Copy)]
pub enum Protocol {
    Http,
    Grpc,
}

impl Protocol {
    const NAMES: [&str; 2] = ["http", "grpc"];
}

/// By protocol.
#[derive(Default)]
pub struct Traffic {
    responses: [[AtomicU64; STATUSES.len()]; 2],
    connections: [AtomicU64; 2],
}

impl Traffic {
    /// Counts and logs the end of a call.
    pub fn answered(&self, protocol: Protocol, path: &str, failure: Option<&Failure>) {
        let status = failure.map_or(200, |it| it.fault.status().0);
        let name = Protocol::NAMES[protocol as usize];
        let counters = STATUSES.iter().zip(&self.responses[protocol as usize]);
        counters.filter(|(known, _)| **known == status).for_each(|(_, count)| _ = count.fetch_add(1, Relaxed));
        let error = failure.map(|failure| failure.message.as_str());
        match failure.map(|failure| failure.fault) {
            Some(Fault::Internal) => error!(protocol = name, path, status, error, "answered"),
            _ => debug!(protocol = name, path, status, error, "answered"),
        }
    }

    pub fn connections(&self, protocol: Protocol) -> &AtomicU64 {
        &self.connections[protocol as usize]
    }
}

/// What the server has seen of one model's requests.
#[derive(Default)]
pub struct Tally(Mutex<Counts>);

#[derive(Clone, Default)]
pub struct Counts {
    /// Requests that were wrong before they reached the engine.
    pub refused: u64,
    /// The time of those that succeeded, each from its head to its outputs.
    pub time: Duration,
    /// When the last of them did, since 1970.
    pub latest: Duration,
    /// The last is for those over every bound.
    buckets: [u64; BOUNDS.len() + 1],
}

impl Tally {
    pub fn refuse(&self) {
        self.0.lock().refused += 1;
    }

    pub fn succeed(&self, time: Duration) {
        let bucket = BOUNDS.partition_point(|&bound| bound < time.as_secs_f64());
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let mut counts = self.0.lock();
        counts.buckets[bucket] += 1;
        counts.time += time;
        counts.latest = now;
    }

    pub fn read(&self) -> Counts {
        self.0.lock().clone()
    }
}

impl Counts {
    pub fn succeeded(&self) -> u64 {
        self.buckets.iter().sum()
    }
}

fn outcomes(requests: &crate::RequestCounts) -> [(&'static str, u64); 6] {
    [
        ("succeeded", requests.succeeded),
        ("invalid", requests.invalid),
        ("overloaded", requests.overloaded),
        ("expired", requests.expired),
        ("cancelled", requests.cancelled),
        ("failed", requests.failed),
    ]
}
