//! How long a client may keep the server waiting, while it sends a request or reads an answer.

use std::time::Duration;

/// The slowest client that is never dropped, in bytes a second.
const SLOWEST: u64 = 16 << 10;

/// Waiting uses the time up, and each byte that moves adds a little, up to the client timeout.
#[derive(Clone, Copy)]
pub struct Patience {
    timeout: Duration,
    left: Duration,
}

impl Patience {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, left: timeout }
    }

    pub fn left(self) -> Duration {
        self.left
    }

    pub fn reset(&mut self) {
        self.left = self.timeout;
    }

    pub fn spend(&mut self, waited: Duration) {
        self.left = self.left.saturating_sub(waited);
    }

    pub fn earn(&mut self, bytes: usize) {
        let earned = Duration::from_micros(bytes as u64 * 1_000_000 / SLOWEST);
        self.left = self.timeout.min(self.left + earned);
    }
}
