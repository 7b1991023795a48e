//! The spin-wait policy: for how long a thread polls before it sleeps, and when it does not poll at all.
//!
//! Waking a thread takes tens of microseconds, which is a good part of a short request. So a thread spins for a short
//! window when what it waits for is about to happen. Every spin yields to other threads, and ends by itself.
//!
//! A thread that yields to a busy one gets its core back a whole time slice later, whereas a sleeping thread would have
//! been woken at once. A thread that meets such contention backs off, and sleeps in place of spinning for a while.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// A yield that takes longer than this gave the core to a thread with real work.
const CONTENDED_YIELD: Duration = Duration::from_millis(1);
const MIN_BACKOFF: Duration = Duration::from_millis(20);
const MAX_BACKOFF: Duration = Duration::from_secs(5);
/// Spinning for this long in all without losing the core shows that the contention is over.
const UNCONTENDED_TIME: Duration = Duration::from_millis(10);

/// Everything that a thread may spin for.
#[derive(Clone, Copy)]
pub enum Awaiting {
    /// A model actor waits for a request, after an answer.
    NextRequest,
    /// A model actor waits for its GPU, around the expected finish.
    Fence,
    /// A caller of `wait` waits around the expected answer.
    Answer,
    /// A server worker waits for a model whose last answer came within the window.
    #[cfg(feature = "server")]
    QuickAnswer,
    /// A server worker waits for a GPU that has no other request, and whose last answer came within the window.
    #[cfg(feature = "server")]
    LoneAnswer,
    /// A worker of the CPU pool waits for the next layer's jobs, or for the other workers.
    CpuJob,
}

impl Awaiting {
    pub const fn window(self) -> Duration {
        Duration::from_micros(match self {
            Self::NextRequest | Self::Fence => 400,
            #[cfg(feature = "server")]
            Self::QuickAnswer => 400,
            #[cfg(feature = "server")]
            Self::LoneAnswer => 1000,
            Self::Answer => 250,
            Self::CpuJob => 300,
        })
    }

    /// How long to sleep before spinning for something that is `expected` at a known time, if a sleep is worth it.
    pub fn sleep_before(self, expected: Instant) -> Option<Duration> {
        let sleep = expected.saturating_duration_since(Instant::now() + self.window());
        (sleep > self.window()).then_some(sleep)
    }
}

/// One spin-wait.
#[derive(Clone, Copy)]
pub struct Spin {
    end: Instant,
}

impl Spin {
    /// A spin that ends one window after `time`.
    pub fn after(time: Instant, awaiting: Awaiting) -> Self {
        Self { end: time + awaiting.window() }
    }

    pub fn has_expired(self) -> bool {
        Instant::now() >= self.end
    }

    /// Yields once. Returns false if the thread should sleep instead of polling again.
    pub fn again(self) -> bool {
        !self.has_expired() && yield_unless_contended()
    }

    /// Polls `is_done`, and returns whether it came true before the spin ended.
    pub fn until(self, mut is_done: impl FnMut() -> bool) -> bool {
        while !is_done() {
            if !self.again() {
                return false;
            }
        }
        true
    }
}

thread_local! {
    static BACKOFF: Cell<Option<SpinBackoff>> = const { Cell::new(None) };
}

/// A thread's latest time without spinning.
#[derive(Clone, Copy)]
struct SpinBackoff {
    end: Instant,
    length: Duration,
    /// How long the thread has spun since `end`.
    spun: Duration,
}

impl SpinBackoff {
    /// Contention that outlasts the `last` back-off earns a longer one, so that probing for its end costs little.
    fn after(last: Option<Self>, now: Instant) -> Self {
        let length = match last {
            Some(last) if last.spun < UNCONTENDED_TIME => MAX_BACKOFF.min(4 * last.length),
            _ => MIN_BACKOFF,
        };
        Self { end: now + length, length, spun: Duration::ZERO }
    }
}

fn yield_unless_contended() -> bool {
    let start = Instant::now();
    let backoff = BACKOFF.get();
    if backoff.is_some_and(|backoff| start < backoff.end) {
        return false;
    }
    std::thread::yield_now();
    let now = Instant::now();
    if now - start > CONTENDED_YIELD {
        BACKOFF.set(Some(SpinBackoff::after(backoff, now)));
        return false;
    }
    BACKOFF.set(backoff.map(|backoff| SpinBackoff { spun: backoff.spun + (now - start), ..backoff }));
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    #[test]
    fn back_offs_grow_while_contention_lasts_and_start_over_once_it_has_gone() {
        let first = SpinBackoff::after(None, Instant::now());
        let next = |last: &SpinBackoff| Some(SpinBackoff::after(Some(*last), last.end));
        let backoffs = Vec::from_iter(std::iter::successors(Some(first), next).take(6));
        assert_eq!(Vec::from_iter(backoffs.iter().map(|it| it.length.as_millis())), [20, 80, 320, 1280, 5000, 5000]);
        let uncontended = SpinBackoff { spun: UNCONTENDED_TIME, ..backoffs[5] };
        assert_eq!(SpinBackoff::after(Some(uncontended), uncontended.end).length, MIN_BACKOFF);
    }

    #[test]
    fn time_without_spinning_does_not_show_that_contention_has_gone() {
        let first = SpinBackoff::after(None, Instant::now());
        assert_eq!(SpinBackoff::after(Some(first), first.end + MAX_BACKOFF).length, 4 * MIN_BACKOFF);
    }

    #[test]
    fn a_thread_that_backs_off_does_not_spin() {
        BACKOFF.set(Some(SpinBackoff::after(None, Instant::now() + HOUR)));
        assert!(!Spin::after(Instant::now() + HOUR, Awaiting::Answer).again());
    }

    #[test]
    fn a_spin_ends_by_itself() {
        assert!(!Spin::after(Instant::now(), Awaiting::Answer).until(|| false));
        assert!(Spin::after(Instant::now(), Awaiting::Answer).until(|| true));
    }

    #[test]
    fn a_thread_sleeps_only_if_the_expected_time_is_far_off() {
        assert_eq!(Awaiting::Fence.sleep_before(Instant::now() + Awaiting::Fence.window()), None);
        assert!(Awaiting::Fence.sleep_before(Instant::now() + HOUR).is_some_and(|sleep| sleep < HOUR));
    }
}
