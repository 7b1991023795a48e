//! Tells a new warning from one that repeats, so that the log has each only once.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::panic::Location;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::lifecycle::lock;

/// A warning that has stayed away for this long counts as new again.
const FORGET_AFTER: Duration = Duration::from_secs(3600);
/// The most warnings that are remembered, in under 1 MiB. Any further warning counts as new each time.
const CAPACITY: usize = 16_384;

static RECENT: Mutex<RecentWarnings> = Mutex::new(RecentWarnings::new());

/// Returns true if this line of code has passed the same `key` within the last hour.
#[track_caller]
pub fn is_repeat(key: impl Hash) -> bool {
    let mut hasher = DefaultHasher::new();
    (Location::caller(), key).hash(&mut hasher);
    lock(&RECENT).is_repeat(hasher.finish(), Instant::now())
}

struct RecentWarnings {
    /// When each warning last occurred, by its hash.
    last_seen: BTreeMap<u64, Instant>,
}

impl RecentWarnings {
    const fn new() -> Self {
        Self { last_seen: BTreeMap::new() }
    }

    fn is_repeat(&mut self, hash: u64, now: Instant) -> bool {
        let is_recent = |seen: Instant| now.saturating_duration_since(seen) < FORGET_AFTER;
        if let Some(seen) = self.last_seen.get_mut(&hash) {
            return is_recent(std::mem::replace(seen, now));
        }
        if self.last_seen.len() == CAPACITY {
            self.last_seen.retain(|_, seen| is_recent(*seen));
        }
        if self.last_seen.len() < CAPACITY {
            self.last_seen.insert(hash, now);
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeat_has_the_same_key_and_comes_from_the_same_line() {
        assert_eq!(["a", "b", "a"].map(|key| is_repeat(key)), [false, false, true]);
        assert!(!is_repeat("a"));
    }

    #[test]
    fn a_warning_is_new_again_only_after_it_has_stayed_away() {
        let mut recent = RecentWarnings::new();
        let start = Instant::now();
        let repeats = [0, 1, 2, 3, 5, 6].map(|halves| recent.is_repeat(7, start + FORGET_AFTER / 2 * halves));
        assert_eq!(repeats, [false, true, true, true, false, true]);
    }

    #[test]
    fn a_full_memory_hides_no_warning_and_makes_room_as_warnings_stop() {
        let mut recent = RecentWarnings::new();
        let start = Instant::now();
        let extra = CAPACITY as u64;
        assert!((0..=extra).all(|hash| !recent.is_repeat(hash, start)));
        assert_eq!([0, extra].map(|hash| recent.is_repeat(hash, start)), [true, false]);
        assert_eq!(recent.last_seen.len(), CAPACITY);
        assert_eq!([extra, extra].map(|hash| recent.is_repeat(hash, start + FORGET_AFTER)), [false, true]);
        assert_eq!(recent.last_seen.len(), 1);
    }
}
