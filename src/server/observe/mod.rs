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
use crate::stats::Histogram;
use crate::telemetry::snapshot::ProtocolSnapshot;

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

    pub fn snapshot(&self, protocol: Protocol) -> ProtocolSnapshot {
        let counts = self.responses[protocol as usize].iter().map(|count| count.load(Relaxed));
        ProtocolSnapshot {
            name: Protocol::NAMES[protocol as usize],
            connections: self.connections(protocol).load(Relaxed),
            responses: STATUSES.into_iter().zip(counts).collect(),
        }
    }

    pub fn connections(&self, protocol: Protocol) -> &AtomicU64 {
        &self.connections[protocol as usize]
    }
}

/// What the server has seen of one model's requests.
#[derive(Default)]
pub struct Tally(Mutex<Counts>);

#[derive(Clone)]
pub struct Counts {
    /// Requests that were wrong before they reached the engine.
    pub refused: u64,
    /// The time of those that succeeded, each from its head to its outputs.
    pub time: Duration,
    /// When the last of them did, since 1970.
    pub latest: Duration,
    pub seconds: Histogram,
}

impl Default for Counts {
    fn default() -> Self {
        Self { refused: 0, time: Duration::ZERO, latest: Duration::ZERO, seconds: Histogram::LATENCY }
    }
}

impl Tally {
    pub fn refuse(&self) {
        self.0.lock().refused += 1;
    }

    pub fn succeed(&self, time: Duration) {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let mut counts = self.0.lock();
        counts.seconds.record(time.as_secs_f64());
        counts.time += time;
        counts.latest = now;
    }

    pub fn read(&self) -> Counts {
        self.0.lock().clone()
    }
}

impl Counts {
    pub fn succeeded(&self) -> u64 {
        self.seconds.counts().iter().sum()
    }
}
