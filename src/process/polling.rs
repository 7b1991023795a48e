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
/// Polling for this long in all without losing the core shows that a crowd has gone.
const CALM: Duration = Duration::from_millis(10);

thread_local! {
    static REST: Cell<Option<Rest>> = const { Cell::new(None) };
}

/// A thread's latest time without polling.
#[derive(Clone, Copy)]
struct Rest {
    end: Instant,
    length: Duration,
    /// How long the thread has polled since.
    polled: Duration,
}

impl Rest {
    /// A crowd that is still there after the `last` rest earns a longer one, so that finding out costs little.
    fn after(last: Option<Self>, now: Instant) -> Self {
        let recent = last.filter(|last| last.polled < CALM);
        let length = recent.map_or(SHORTEST_REST, |last| LONGEST_REST.min(4 * last.length));
        Self { end: now + length, length, polled: Duration::ZERO }
    }
}

/// One turn of a polling loop. False if the thread should sleep instead.
pub fn give_way() -> bool {
    let start = Instant::now();
    let rest = REST.get();
    if rest.is_some_and(|rest| start < rest.end) {
        return false;
    }
    std::thread::yield_now();
    let now = Instant::now();
    let is_crowded = now - start > LONGEST_TURN;
    let counted = rest.map(|rest| Rest { polled: rest.polled + (now - start), ..rest });
    REST.set(if is_crowded { Some(Rest::after(rest, now)) } else { counted });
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
        assert_eq!(Rest::after(Some(Rest { polled: CALM, ..rests[5] }), rests[5].end).length, SHORTEST_REST);
    }

    #[test]
    fn time_without_polling_does_not_show_that_a_crowd_has_gone() {
        let first = Rest::after(None, Instant::now());
        assert_eq!(Rest::after(Some(first), first.end + LONGEST_REST).length, 4 * SHORTEST_REST);
    }

    #[test]
    fn a_resting_thread_does_not_poll() {
        REST.set(Some(Rest::after(None, Instant::now() + Duration::from_secs(3600))));
        assert!(!give_way());
    }
}
