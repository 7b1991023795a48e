//! Whose turn it is on a device.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use crate::options::Priority;

/// What decides between two pieces of work.
#[derive(Clone, Copy, Debug)]
pub struct Urgency {
    pub priority: Priority,
    pub deadline: Option<Instant>,
    pub since: Instant,
}

impl Urgency {
    /// The least goes first: by priority, then by deadline, then by age.
    pub fn rank(self) -> impl Ord {
        (Reverse(self.priority), self.deadline.is_none(), self.deadline, self.since)
    }
}

/// Work that waits at the gate since `urgency.since`, or has been on the device since then.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    pub urgency: Urgency,
    pub expected: Duration,
}

#[derive(Clone, Copy, Debug)]
pub struct Rules {
    /// The most expected time in flight. No piece counts for more than half, so a long one shuts no one out.
    pub window: Duration,
    /// Whoever has waited this long goes ahead of everything, and work that is this late holds no one back.
    pub patience: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    Due(usize),
    /// Out of order.
    Mercy(usize),
}

/// The waiter that may enter now. Work waits for all of a higher priority, and never for any of a lower. Mercy is
/// spaced out from `last_mercy`, so that a crowd of starved waiters cannot become the rule.
pub fn next_turn(
    waiting: impl Iterator<Item = Work> + Clone,
    flying: impl Iterator<Item = Work>,
    rules: Rules,
    last_mercy: Option<Instant>,
    now: Instant,
) -> Option<Turn> {
    let (at, best) = waiting.clone().enumerate().min_by_key(|(_, work)| work.urgency.rank())?;
    let cost = |work: Work| work.expected.min(rules.window / 2);
    let counts = |work: &Work| {
        work.urgency.priority >= best.urgency.priority && now - work.urgency.since < work.expected + rules.patience
    };
    let load = flying.filter(counts).try_fold(cost(best), |load, work| {
        (work.urgency.priority == best.urgency.priority).then(|| load.saturating_add(cost(work)))
    });
    let (oldest, since) = waiting.map(|work| work.urgency.since).enumerate().min_by_key(|waiter| waiter.1)?;
    if now - since >= rules.patience && last_mercy.is_none_or(|last| now - last >= rules.patience / 4) {
        return Some(Turn::Mercy(oldest));
    }
    load.is_some_and(|load| load <= rules.window).then_some(Turn::Due(at))
}

#[cfg(test)]
mod tests {
    use super::*;
    use Priority::{High, Low, Normal};

    const MS: Duration = Duration::from_millis(1);
    const RULES: Rules = Rules { window: Duration::from_millis(6), patience: Duration::from_millis(20) };

    /// Each piece as its priority, its expected milliseconds, its age, and the time to its deadline.
    type Piece = (Priority, u32, u32, Option<u32>);

    fn turn(waiting: &[Piece], flying: &[Piece], mercy_ago: Option<u32>) -> Option<Turn> {
        let now = Instant::now() + 1000 * MS;
        let work = |&(priority, expected, age, left): &Piece| Work {
            urgency: Urgency { priority, deadline: left.map(|left| now + left * MS), since: now - age * MS },
            expected: expected * MS,
        };
        next_turn(waiting.iter().map(work), flying.iter().map(work), RULES, mercy_ago.map(|ago| now - ago * MS), now)
    }

    #[test]
    fn priority_comes_before_deadline_and_deadline_before_age() {
        let waiting = [(Normal, 1, 9, None), (Normal, 1, 2, Some(9)), (Normal, 1, 1, Some(5)), (High, 1, 0, None)];
        for count in 1..=4 {
            assert_eq!(turn(&waiting[..count], &[], None), Some(Turn::Due(count - 1)));
        }
    }

    #[test]
    fn equals_share_a_window_and_work_waits_only_for_its_betters() {
        let small = (Normal, 1, 0, None);
        let long = (Normal, 400, 0, None);
        assert_eq!(turn(&[small], &[small; 5], None), Some(Turn::Due(0)));
        assert_eq!(turn(&[small], &[small; 6], None), None);
        assert_eq!(turn(&[small], &[long], None), Some(Turn::Due(0)));
        assert_eq!(turn(&[(High, 1, 0, None)], &[long; 8], None), Some(Turn::Due(0)));
        assert_eq!(turn(&[(Low, 1, 0, None)], &[small], None), None);
    }

    #[test]
    fn no_one_starves_and_the_starved_do_not_take_over() {
        let starved = (Low, 1, 20, None);
        let urgent = (High, 3, 0, None);
        assert_eq!(turn(&[urgent, starved], &[urgent; 2], None), Some(Turn::Mercy(1)));
        assert_eq!(turn(&[urgent, starved], &[], Some(1)), Some(Turn::Due(0)));
        assert_eq!(turn(&[urgent, starved], &[], Some(5)), Some(Turn::Mercy(1)));
    }

    #[test]
    fn stuck_work_holds_no_one_back() {
        assert_eq!(turn(&[(Low, 1, 0, None)], &[(High, 1, 21, None)], None), Some(Turn::Due(0)));
    }
}
