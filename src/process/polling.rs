//! Polling that gives way to other threads, and leaves off on a crowded host.
//!
//! A thread that yields to a busy one gets its core back a whole time slice later, where one that slept would have been
//! woken at once. So a thread that finds this happening stops polling for a while.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// A turn that takes longer went to a thread with real work.
const LONGEST_TURN: Duration = Duration::from_millis(1);
const SHORTEST_REST: Duration = Duration::from_millis(20);
const LONGEST_REST: Duration = Duration::from_secs(5);

thread_local! {
    static REST: Cell<Option<Rest>> = const { Cell::new(None) };
}

/// A thread's latest time without polling.
#[derive(Clone, Copy)]
struct Rest {
    end: Instant,
    length: Duration,
}

impl Rest {
    /// A crowd that is still there soon after the `last` rest earns a longer one, so that finding out costs little.
    fn after(last: Option<Self>, now: Instant) -> Self {
        let recent = last.filter(|last| now < last.end + last.length);
        let length = recent.map_or(SHORTEST_REST, |last| LONGEST_REST.min(4 * last.length));
        Self { end: now + length, length }
    }
}

/// One turn of a polling loop. False if the thread should sleep instead.
pub fn give_way() -> bool {
    let (start, rest) = (Instant::now(), REST.get());
    if rest.is_some_and(|rest| start < rest.end) {
        return false;
    }
    std::thread::yield_now();
    let now = Instant::now();
    let is_crowded = now - start > LONGEST_TURN;
    if is_crowded {
        REST.set(Some(Rest::after(rest, now)));
    }
    !is_crowded
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rests_grow_while_a_crowd_stays_and_start_over_once_it_has_gone() {
        let first = Rest::after(None, Instant::now());
        let rests =
            Vec::from_iter(std::iter::successors(Some(first), |&it| Some(Rest::after(Some(it), it.end))).take(6));
        assert_eq!(Vec::from_iter(rests.iter().map(|it| it.length.as_millis())), [20, 80, 320, 1280, 5000, 5000]);
        assert_eq!(Rest::after(Some(rests[5]), rests[5].end + LONGEST_REST).length, SHORTEST_REST);
    }

    #[test]
    fn a_resting_thread_does_not_poll() {
        REST.set(Some(Rest { end: Instant::now() + Duration::from_secs(3600), length: LONGEST_REST }));
        assert!(!give_way());
    }
}
