//! A model's requests as the server sees them.

use std::time::Duration;

use super::histogram::Histogram;

#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "server"), allow(dead_code))]
pub struct ResponseTotals {
    /// Invalid requests that never reached the engine.
    pub rejected: u64,
    /// The latencies of successful requests, each from its headers to its outputs.
    pub latency_seconds: Histogram,
    /// The exact sum of those latencies.
    pub latency_total: Duration,
    /// The time of the latest success, since the Unix epoch.
    pub last_success: Duration,
}

#[cfg(feature = "server")]
impl ResponseTotals {
    pub fn succeeded(&self) -> u64 {
        self.latency_seconds.counts().iter().sum()
    }
}

impl Default for ResponseTotals {
    fn default() -> Self {
        Self {
            rejected: 0,
            latency_seconds: Histogram::LATENCY,
            latency_total: Duration::ZERO,
            last_success: Duration::ZERO,
        }
    }
}
