//! Exponential back-off: when to restart a model or rebuild a device, and when to give up.

use std::time::{Duration, Instant};

/// Failures this far apart count as unrelated.
const QUIET_PERIOD: Duration = Duration::from_secs(300);
const MAX_DOUBLINGS: u32 = 6;

/// The consecutive failures of one model or one device.
#[derive(Clone, Copy, Debug, Default)]
pub struct Backoff {
    failures: u32,
    last_failure: Option<Instant>,
}

impl Backoff {
    /// Counts a failure, and returns the wait before the next try. Returns `None` once `limit` tries have been used.
    pub fn next_delay(&mut self, now: Instant, limit: u32, first_delay: Duration) -> Option<Duration> {
        if self.last_failure.is_some_and(|last| now - last >= QUIET_PERIOD) {
            self.failures = 0;
        }
        self.last_failure = Some(now);
        let earlier = self.failures;
        self.failures = earlier.saturating_add(1);
        (earlier < limit).then(|| first_delay.saturating_mul(1 << earlier.min(MAX_DOUBLINGS)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DELAY: Duration = Duration::from_millis(1);

    #[test]
    fn delays_double_up_to_a_ceiling_and_end_at_the_limit() {
        let mut backoff = Backoff::default();
        let now = Instant::now();
        let delays = std::iter::from_fn(|| backoff.next_delay(now, 9, DELAY));
        assert_eq!(Vec::from_iter(delays.map(|delay| delay.as_millis())), [1, 2, 4, 8, 16, 32, 64, 64, 64]);
    }

    #[test]
    fn a_quiet_period_starts_the_count_again() {
        let mut backoff = Backoff::default();
        let now = Instant::now();
        assert_eq!(backoff.next_delay(now, 1, DELAY), Some(DELAY));
        assert_eq!(backoff.next_delay(now + QUIET_PERIOD, 1, DELAY), Some(DELAY));
        assert_eq!(backoff.next_delay(now + QUIET_PERIOD * 3 / 2, 1, DELAY), None);
    }
}
