//! The priority policy of a device: which waiting model may submit next, with aging so that none starves.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use crate::options::Priority;

/// What decides the order of two requests, or of two models' submissions.
#[derive(Clone, Copy, Debug)]
pub struct Urgency {
    pub priority: Priority,
    pub deadline: Option<Instant>,
    pub since: Instant,
}

impl Urgency {
    /// The lowest rank goes first: by priority, then by deadline, then by age.
    pub fn rank(self) -> impl Ord {
        (Reverse(self.priority), self.deadline.is_none(), self.deadline, self.since)
    }
}

/// A submission that has waited at the gate since `urgency.since`, or has been on the device since then.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    pub urgency: Urgency,
    pub expected_time: Duration,
}

#[derive(Clone, Copy, Debug)]
pub struct GateLimits {
    /// The most expected time in flight.
    pub max_in_flight: Duration,
    /// This many submissions may be in flight however long they are, so that a long one shuts no one out.
    pub min_submissions: u32,
    /// Work that has waited this long goes next, whatever its priority. Work in flight that has overrun by this much
    /// no longer holds others back.
    pub max_wait: Duration,
}

impl GateLimits {
    pub fn bounds_work_in_flight(self) -> bool {
        self.max_in_flight < Duration::MAX
    }
}

/// The index of the waiting work that goes next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    InOrder(usize),
    /// The work has waited for `max_wait`, and goes ahead of more urgent work.
    Aged(usize),
}

/// The waiting work that may be submitted now. Work waits for all work of a higher priority, and never for any of a
/// lower. Aged turns are spaced out from `last_aged`, so that many starved models cannot take over the device.
pub fn next_turn(
    waiting: impl Iterator<Item = Work> + Clone,
    in_flight: impl Iterator<Item = Work>,
    limits: GateLimits,
    last_aged: Option<Instant>,
    now: Instant,
) -> Option<Turn> {
    let (oldest, since) = waiting.clone().map(|work| work.urgency.since).enumerate().min_by_key(|&(_, since)| since)?;
    if now - since >= limits.max_wait && last_aged.is_none_or(|last| now - last >= limits.max_wait / 4) {
        return Some(Turn::Aged(oldest));
    }

    let (index, next) = waiting.enumerate().min_by_key(|(_, work)| work.urgency.rank())?;
    let cost = |work: Work| work.expected_time.min(limits.max_in_flight / limits.min_submissions);
    let mut load = cost(next);
    for work in in_flight {
        let has_overrun = now - work.urgency.since >= work.expected_time + limits.max_wait;
        if has_overrun || work.urgency.priority < next.urgency.priority {
            continue;
        }
        if work.urgency.priority > next.urgency.priority {
            return None;
        }
        load = load.saturating_add(cost(work));
    }
    (load <= limits.max_in_flight).then_some(Turn::InOrder(index))
}

#[cfg(test)]
mod tests {
    use super::*;
    use Priority::{High, Low, Normal};

    const MS: Duration = Duration::from_millis(1);
    const LIMITS: GateLimits =
        GateLimits { max_in_flight: Duration::from_millis(6), min_submissions: 2, max_wait: Duration::from_millis(20) };

    /// A priority, and in milliseconds the expected time, the age, and the time to the deadline.
    type Case = (Priority, u32, u32, Option<u32>);

    fn turn(waiting: &[Case], in_flight: &[Case], aged_ago: Option<u32>) -> Option<Turn> {
        let now = Instant::now() + 1000 * MS;
        let work = |&(priority, expected, age, left): &Case| Work {
            urgency: Urgency { priority, deadline: left.map(|left| now + left * MS), since: now - age * MS },
            expected_time: expected * MS,
        };
        let last_aged = aged_ago.map(|ago| now - ago * MS);
        next_turn(waiting.iter().map(work), in_flight.iter().map(work), LIMITS, last_aged, now)
    }

    #[test]
    fn priority_comes_before_deadline_and_deadline_before_age() {
        let waiting = [(Normal, 1, 9, None), (Normal, 1, 2, Some(9)), (Normal, 1, 1, Some(5)), (High, 1, 0, None)];
        for count in 1..=4 {
            assert_eq!(turn(&waiting[..count], &[], None), Some(Turn::InOrder(count - 1)));
        }
    }

    #[test]
    fn equal_priorities_share_the_device_and_work_waits_only_for_higher_ones() {
        let small = (Normal, 1, 0, None);
        let long = (Normal, 400, 0, None);
        assert_eq!(turn(&[small], &[small; 5], None), Some(Turn::InOrder(0)));
        assert_eq!(turn(&[small], &[small; 6], None), None);
        assert_eq!(turn(&[small], &[long], None), Some(Turn::InOrder(0)));
        assert_eq!(turn(&[(High, 1, 0, None)], &[long; 8], None), Some(Turn::InOrder(0)));
        assert_eq!(turn(&[(Low, 1, 0, None)], &[small], None), None);
    }

    #[test]
    fn no_one_starves_and_the_starved_do_not_take_over() {
        let starved = (Low, 1, 20, None);
        let urgent = (High, 3, 0, None);
        assert_eq!(turn(&[urgent, starved], &[urgent; 2], None), Some(Turn::Aged(1)));
        assert_eq!(turn(&[urgent, starved], &[], Some(1)), Some(Turn::InOrder(0)));
        assert_eq!(turn(&[urgent, starved], &[], Some(5)), Some(Turn::Aged(1)));
    }

    #[test]
    fn stuck_work_holds_no_one_back() {
        assert_eq!(turn(&[(Low, 1, 0, None)], &[(High, 1, 21, None)], None), Some(Turn::InOrder(0)));
    }
}
