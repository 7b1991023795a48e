//! Counters in place of barriers. A barrier drains the whole device before the next kernel may start. With a counter
//! that kernel starts early, loads its weights, and goes on the moment that its inputs are ready.
//!
//! Each level of a plan has a counter, which the host sets to the level's number of workgroups. A workgroup waits until
//! the counter of the level before is 0, does its work, and then decrements its own level's.
//!
//! This relies on dispatches starting in order, which Vulkan does not promise. So a wait is bounded. A workgroup whose
//! wait runs out does no work, and marks its level as failed. So does any workgroup that follows a failed level. The
//! host then repeats the run with barriers.
//!
//! A level with a barrier on both sides takes no part, and after a failure computes on whatever its inputs hold. That
//! is harmless unless a kernel trusts them as indices, so such a kernel always checks the counter before it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};

use super::api::DeviceCaps;
use super::header::{LEVEL_SHIFT, MAX_LEVELS, SIGNALS, WAITS};
use crate::plan::Step;
use crate::process::log;

/// Counting costs each workgroup some time, so levels with more workgroups than this for each SM keep their barriers.
const MAX_WORKGROUPS_PER_SM: usize = 8;
/// A device on which this many runs have had to be repeated uses only barriers from then on.
const MAX_FAILURES: u32 = 3;

/// Which levels of a plan are joined by counters.
pub struct CounterPlan {
    /// For each level that takes part, the value at which its counter starts. That is 0 where a barrier follows, and
    /// for the made-up level before the first.
    pub counts: Vec<u32>,
    /// The counter code of each step, or 0 for a step that takes no part.
    pub codes: Vec<u32>,
}

/// A step, with what matters of its launch.
pub struct CountedStep<'a> {
    pub step: &'a Step,
    pub workgroups: usize,
    pub has_counter_build: bool,
}

impl CounterPlan {
    /// Returns `None` if no barrier would go.
    pub fn new(steps: &[CountedStep], caps: &DeviceCaps) -> Option<Self> {
        let limit = MAX_WORKGROUPS_PER_SM * caps.sm_count as usize;
        let workgroups = |level: &[CountedStep]| level.iter().map(|step| step.workgroups).sum::<usize>();
        let can_count =
            |level: &[CountedStep]| workgroups(level) <= limit && level.iter().all(|step| step.has_counter_build);

        let mut plan = Self { counts: vec![0], codes: Vec::new() };
        let mut levels = steps.chunk_by(|_, next| !next.step.barrier).peekable();
        let mut waits = false;
        while let Some(level) = levels.next() {
            let signals = can_count(level) && levels.peek().is_some_and(|next| can_count(next));
            let takes_part = |step: &CountedStep| waits || signals || step.step.kernel.trusts_indices();
            let code =
                (plan.counts.len() as u32) << LEVEL_SHIFT | (u32::from(waits) * WAITS) | (u32::from(signals) * SIGNALS);
            plan.codes.extend(level.iter().map(|step| if takes_part(step) { code } else { 0 }));
            if level.iter().any(takes_part) {
                plan.counts.push(if signals { workgroups(level) as u32 } else { 0 });
            }
            waits = signals;
        }
        let is_useful = plan.counts.iter().any(|&count| count > 0);
        (is_useful && plan.counts.len() <= MAX_LEVELS as usize).then_some(plan)
    }

    /// A failure anywhere reaches this level's counter.
    pub fn last_level(&self) -> u32 {
        self.counts.len() as u32 - 1
    }
}

/// Decides which of a device's runs may use counters. Waiting workgroups hold cores, so only a run that has the device
/// to itself does.
#[derive(Default)]
pub struct CounterPolicy {
    submissions: AtomicUsize,
    failures: AtomicU32,
}

/// Counts a submission as being on the device, until this is dropped.
pub struct OnDevice(Arc<CounterPolicy>);

impl CounterPolicy {
    pub fn allows_counters(&self) -> bool {
        self.submissions.load(Ordering::Relaxed) == 0 && self.why_disabled().is_none()
    }

    pub fn why_disabled(&self) -> Option<String> {
        let has_given_up = self.failures.load(Ordering::Relaxed) >= MAX_FAILURES;
        has_given_up.then(|| format!("no counters between kernels: their waits ran out in {MAX_FAILURES} runs"))
    }

    pub fn begin_submission(self: &Arc<Self>) -> OnDevice {
        self.submissions.fetch_add(1, Ordering::Relaxed);
        OnDevice(self.clone())
    }

    pub fn record_failure(&self) {
        if self.failures.fetch_add(1, Ordering::Relaxed) + 1 == MAX_FAILURES {
            log!(warn, "kernels have waited too long for each other, so this device goes back to barriers");
        }
    }
}

impl Drop for OnDevice {
    fn drop(&mut self) {
        self.0.submissions.fetch_sub(1, Ordering::Relaxed);
    }
}
