//! The server's own counters: connections, and responses by status.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use tracing::{debug, error};

use super::api_error::{ApiError, ApiErrorKind};
use crate::process::is_repeat;
use crate::telemetry::snapshot::ProtocolSnapshot;

const STATUSES: [u16; 11] = [200, 400, 401, 403, 404, 405, 408, 413, 415, 500, 503];

#[derive(Clone, Copy)]
pub enum Protocol {
    Http,
    Grpc,
}

impl Protocol {
    fn name(self) -> &'static str {
        match self {
            Self::Http => "http",
            Self::Grpc => "grpc",
        }
    }
}

/// Both arrays are indexed by [`Protocol`].
#[derive(Default)]
pub struct TrafficCounters {
    responses: [[AtomicU64; STATUSES.len()]; 2],
    connections: [AtomicU64; 2],
}

impl TrafficCounters {
    /// Counts and logs the end of a call.
    pub fn record_response(&self, protocol: Protocol, path: &str, error: Option<&ApiError>) {
        let status = error.map_or(200, |error| error.kind.http_status());
        if let Some(index) = STATUSES.iter().position(|&known| known == status) {
            self.responses[protocol as usize][index].fetch_add(1, Relaxed);
        }
        let protocol = protocol.name();
        let is_our_fault = error.is_some_and(|error| error.kind == ApiErrorKind::Internal);
        let error = error.map(|error| error.message.as_str());
        if is_our_fault && !is_repeat((protocol, path, error)) {
            error!(protocol, path, status, error, "answered");
        } else {
            debug!(protocol, path, status, error, "answered");
        }
    }

    pub fn connections(&self, protocol: Protocol) -> &AtomicU64 {
        &self.connections[protocol as usize]
    }

    pub fn snapshot(&self, protocol: Protocol) -> ProtocolSnapshot {
        let mut responses = Vec::new();
        for (index, count) in self.responses[protocol as usize].iter().enumerate() {
            responses.push((STATUSES[index], count.load(Relaxed)));
        }
        ProtocolSnapshot { name: protocol.name(), connections: self.connections(protocol).load(Relaxed), responses }
    }
}
