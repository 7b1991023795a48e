//! A minimum transfer rate for clients, against slow-read and slow-write (Slowloris) attacks.

use std::time::Duration;

/// A client that keeps up this rate, in bytes a second, is never dropped.
const MIN_BYTES_PER_SECOND: u64 = 16 << 10;

/// A token bucket of time. Waiting for the client drains it, and each byte transferred refills it a little, up to the
/// client timeout. With a timeout of 30 s, a client that sends 8 KiB a second is dropped after a minute.
#[derive(Clone, Copy)]
pub struct SlowClientTimer {
    timeout: Duration,
    remaining: Duration,
}

impl SlowClientTimer {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, remaining: timeout }
    }

    /// How much longer the server will wait for the next bytes.
    pub fn remaining(self) -> Duration {
        self.remaining
    }

    pub fn reset(&mut self) {
        self.remaining = self.timeout;
    }

    pub fn record_wait(&mut self, waited: Duration) {
        self.remaining = self.remaining.saturating_sub(waited);
    }

    pub fn record_progress(&mut self, bytes: usize) {
        let earned = Duration::from_micros(bytes as u64 * 1_000_000 / MIN_BYTES_PER_SECOND);
        self.remaining = self.timeout.min(self.remaining + earned);
    }
}
