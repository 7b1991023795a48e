//! When to try again after a failure, and when to give up.

use std::time::{Duration, Instant};

/// Failures this far apart are taken to be unrelated.
const QUIET_PERIOD: Duration = Duration::from_secs(300);
const MOST_DOUBLINGS: u32 = 6;

/// A run of failures of one model or one device.
#[derive(Clone, Copy, Debug, Default)]
pub struct Strikes {
    count: u32,
    latest: Option<Instant>,
}

impl Strikes {
    /// Counts a failure, and returns how long to wait before the next try; `None` once `limit` tries have been used.
    pub fn add(&mut self, now: Instant, limit: u32, first_delay: Duration) -> Option<Duration> {
        if self.latest.replace(now).is_some_and(|latest| now - latest >= QUIET_PERIOD) {
            self.count = 0;
        }
        let earlier = self.count;
        self.count = earlier.saturating_add(1);
        (earlier < limit).then(|| first_delay.saturating_mul(1 << earlier.min(MOST_DOUBLINGS)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DELAY: Duration = Duration::from_millis(1);

    #[test]
    fn delays_double_up_to_a_ceiling_and_end_at_the_limit() {
        let mut strikes = Strikes::default();
        let now = Instant::now();
        let delays: Vec<_> = std::iter::from_fn(|| strikes.add(now, 9, DELAY)).map(|delay| delay.as_millis()).collect();
        assert_eq!(delays, [1, 2, 4, 8, 16, 32, 64, 64, 64]);
    }

    #[test]
    fn a_quiet_period_starts_the_count_again() {
        let mut strikes = Strikes::default();
        let now = Instant::now();
        assert_eq!(strikes.add(now, 1, DELAY), Some(DELAY));
        assert_eq!(strikes.add(now + QUIET_PERIOD, 1, DELAY), Some(DELAY));
        assert_eq!(strikes.add(now + QUIET_PERIOD * 3 / 2, 1, DELAY), None);
    }
}
