//! Priorities between the runs on the CPU: a run pauses at its next checkpoint while a more urgent one computes.
//!
//! A paused run keeps its threads, so each priority has workers of its own.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::backend::RunControl;
use crate::error::Result;
use crate::options::Priority;

/// A priority that has made no progress for this long gets an aged turn, in which it does not pause.
const MAX_WAIT: Duration = Duration::from_millis(200);
const AGED_TURN: Duration = Duration::from_millis(20);
/// A shorter time between two pauses does not count as progress.
const MIN_PROGRESS: Duration = Duration::from_millis(4);
/// How often a paused run checks that it is still wanted.
const POLL_INTERVAL: Duration = Duration::from_millis(2);

#[derive(Default)]
pub struct Preemption {
    /// The number of runs of each priority that compute or are paused. A run that waits for memory is not among them.
    runs: [AtomicUsize; Priority::ALL.len()],
    aging: Mutex<[Aging; Priority::ALL.len()]>,
    run_ended: Condvar,
}

/// Holds back every lower priority until it is dropped.
pub struct ComputingRun<'a> {
    preemption: &'a Preemption,
    priority: Priority,
}

/// Keeps one priority from starving.
#[derive(Default)]
struct Aging {
    starved_since: Option<Instant>,
    last_pause: Option<Instant>,
    turn_end: Option<Instant>,
}

impl Preemption {
    pub fn begin_run(&self, priority: Priority) -> ComputingRun<'_> {
        self.runs[priority as usize].fetch_add(1, Ordering::Relaxed);
        ComputingRun { preemption: self, priority }
    }

    /// Returns when `run` may go on, and fails if it is to stop.
    #[inline]
    pub fn checkpoint(&self, run: &RunControl) -> Result<()> {
        if self.is_outranked(run.priority) { self.pause(run) } else { run.ensure_wanted() }
    }

    #[inline]
    fn is_outranked(&self, priority: Priority) -> bool {
        self.runs[priority as usize + 1..].iter().any(|runs| runs.load(Ordering::Relaxed) > 0)
    }

    #[cold]
    fn pause(&self, run: &RunControl) -> Result<()> {
        run.mark_preempted();
        let mut aging = self.aging.lock();
        loop {
            run.ensure_wanted()?;
            if !self.is_outranked(run.priority) || !aging[run.priority as usize].must_pause(Instant::now()) {
                return Ok(());
            }
            self.run_ended.wait_for(&mut aging, POLL_INTERVAL);
            aging[run.priority as usize].last_pause = Some(Instant::now());
        }
    }
}

impl Drop for ComputingRun<'_> {
    fn drop(&mut self) {
        if self.preemption.runs[self.priority as usize].fetch_sub(1, Ordering::Relaxed) == 1 {
            // Under the lock, a run has either seen the new count or is waiting already.
            let _aging = self.preemption.aging.lock();
            self.preemption.run_ended.notify_all();
        }
    }
}

impl Aging {
    /// Says whether an outranked run pauses, or has an aged turn.
    fn must_pause(&mut self, now: Instant) -> bool {
        if self.turn_end.is_some_and(|end| now < end) {
            return false;
        }
        if self.last_pause.replace(now).is_some_and(|last| now - last >= MIN_PROGRESS) {
            self.starved_since = None;
        }
        if now - *self.starved_since.get_or_insert(now) < MAX_WAIT {
            return true;
        }
        self.turn_end = Some(now + AGED_TURN);
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The milliseconds, of those at which a run is outranked, at which it goes on all the same.
    fn aged_times(outranked_times: impl Iterator<Item = u32>) -> Vec<u32> {
        let start = Instant::now();
        let mut aging = Aging::default();
        outranked_times.filter(|&time| !aging.must_pause(start + time * Duration::from_millis(1))).collect()
    }

    #[test]
    fn a_starved_priority_gets_a_turn_even_if_urgent_runs_leave_short_gaps() {
        assert_eq!(aged_times(0..450), Vec::from_iter((200..220).chain(420..440)));
        assert_eq!(aged_times((0..230).step_by(3)), Vec::from_iter((201..221).step_by(3)));
    }

    #[test]
    fn a_priority_that_makes_progress_between_urgent_runs_always_pauses() {
        assert_eq!(aged_times((0..1000).filter(|time| time % 20 < 15)), [0; 0]);
    }

    #[test]
    fn a_run_pauses_only_for_a_higher_priority_and_only_while_that_computes() {
        let preemption = Preemption::default();
        let pauses = |priority| {
            let run = RunControl::new(priority, || Ok(()));
            run.abort();
            assert!(preemption.checkpoint(&run).is_err());
            run.was_preempted()
        };
        let normal = preemption.begin_run(Priority::Normal);
        assert_eq!(Priority::ALL.map(pauses), [true, false, false]);
        drop(normal);
        assert_eq!(Priority::ALL.map(pauses), [false; 3]);
    }

    #[test]
    fn a_paused_run_does_not_go_on_before_its_aged_turn() {
        let preemption = Preemption::default();
        let _urgent = preemption.begin_run(Priority::High);
        preemption.checkpoint(&RunControl::default()).unwrap();
        assert!(preemption.aging.lock()[Priority::Normal as usize].turn_end.is_some());
    }
}
