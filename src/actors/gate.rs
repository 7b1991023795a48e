//! Where the models of a device take turns: plain data under a short lock, with no driver call inside.
//!
//! Submitted work cannot be recalled, so the gate bounds how much is in flight, and has long runs cut into slices
//! while others are about. An actor passes a free gate with no message, and whoever leaves wakes its successor.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::policy::{Rules, Turn, Urgency, Work, next_turn};
use crate::options::Priority;

const GPU: Rules = Rules { window: Duration::from_millis(6), patience: Duration::from_millis(20) };
/// The CPU's workers are shared in short turns anyway, so its gate keeps only the priorities.
const CPU: Rules = Rules { window: Duration::MAX, patience: Duration::from_millis(200) };
/// The length of a slice beside work of a higher priority, and beside work of the same.
const SLICES: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(8)];
const MOST_SLICES: f64 = 64.0;
/// How long a model is taken to be about after its last turn.
const ABOUT: Duration = Duration::from_secs(1);

pub struct Gate {
    rules: Rules,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// By actor, each of which has one piece of work at most.
    flying: Vec<(u64, Work)>,
    waiting: Vec<(u64, Work, Arc<Condvar>)>,
    last_mercy: Option<Instant>,
    /// For each priority, the last two actors that came, and when.
    seen: [[Option<(u64, Instant)>; 2]; Priority::ALL.len()],
}

/// An actor's place on the device, until it is dropped.
pub struct Pass {
    gate: Arc<Gate>,
    actor: u64,
}

impl Gate {
    pub fn new(is_gpu: bool, patience: Option<Duration>) -> Arc<Self> {
        let rules = if is_gpu { GPU } else { CPU };
        Arc::new(Self {
            rules: Rules { patience: patience.unwrap_or(rules.patience), ..rules },
            state: Mutex::default(),
        })
    }

    /// Waits for the actor's turn. Mercy bounds the wait.
    pub fn enter(self: &Arc<Self>, actor: u64, urgency: Urgency, expected: Duration) -> Pass {
        let mut state = self.state.lock();
        if let Err(work) = state.try_enter(actor, urgency, expected, self.rules) {
            let wake = Arc::new(Condvar::new());
            state.waiting.push((actor, work, wake.clone()));
            state.admit(self.rules);
            while state.waiting.iter().any(|waiter| waiter.0 == actor) {
                if wake.wait_for(&mut state, self.rules.patience / 4).timed_out() {
                    state.admit(self.rules);
                }
            }
        }
        Pass { gate: self.clone(), actor }
    }

    /// Enters if that takes no wait.
    pub fn try_enter(self: &Arc<Self>, actor: u64, urgency: Urgency, expected: Duration) -> Option<Pass> {
        let entered = self.state.lock().try_enter(actor, urgency, expected, self.rules).is_ok();
        entered.then(|| Pass { gate: self.clone(), actor })
    }

    /// Into how many slices a run should be cut: a power of two, so that its recording seldom changes. It is the nearest,
    /// since slices lengthen the very time that is expected of the next run.
    pub fn slices(&self, actor: u64, priority: Priority, expected: Duration) -> usize {
        if expected <= SLICES[0] || self.rules.window == Duration::MAX {
            return 1;
        }
        let seen = self.state.lock().seen;
        let about =
            |seen: &[Option<(u64, Instant)>]| seen.iter().flatten().any(|it| it.0 != actor && it.1.elapsed() < ABOUT);
        let company = [seen[priority as usize + 1..].as_flattened(), &seen[priority as usize]].map(about);
        let slice = SLICES.into_iter().zip(company).find_map(|(slice, is_about)| is_about.then_some(slice));
        slice.map_or(1, |slice| expected.div_duration_f64(slice).clamp(1.0, MOST_SLICES).log2().round().exp2() as usize)
    }

    /// How many actors wait.
    pub fn waiting(&self) -> usize {
        self.state.lock().waiting.len()
    }
}

impl State {
    fn try_enter(&mut self, actor: u64, urgency: Urgency, expected: Duration, rules: Rules) -> Result<(), Work> {
        let now = Instant::now();
        let seen = &mut self.seen[urgency.priority as usize];
        *seen = [Some((actor, now)), seen[0].filter(|latest| latest.0 != actor).or(seen[1])];

        let work = Work { urgency: Urgency { since: now, ..urgency }, expected };
        let waiting = self.waiting.iter().map(|it| it.1).chain([work]);
        let flying = self.flying.iter().map(|it| it.1);
        if next_turn(waiting, flying, rules, self.last_mercy, now) != Some(Turn::Due(self.waiting.len())) {
            return Err(work);
        }
        self.flying.push((actor, work));
        Ok(())
    }

    fn admit(&mut self, rules: Rules) {
        while !self.waiting.is_empty() {
            let waiting = self.waiting.iter().map(|it| it.1);
            let flying = self.flying.iter().map(|it| it.1);
            let now = Instant::now();
            let at = match next_turn(waiting, flying, rules, self.last_mercy, now) {
                None => return,
                Some(Turn::Due(at)) => at,
                Some(Turn::Mercy(at)) => {
                    self.last_mercy = Some(now);
                    at
                }
            };
            let (actor, mut work, wake) = self.waiting.swap_remove(at);
            work.urgency.since = now;
            self.flying.push((actor, work));
            wake.notify_one();
        }
    }
}

impl Pass {
    /// The work turns out to take this long.
    pub fn expect(&self, expected: Duration) {
        let mut state = self.gate.state.lock();
        state.flying.iter_mut().filter(|it| it.0 == self.actor).for_each(|it| it.1.expected = expected);
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        let mut state = self.gate.state.lock();
        state.flying.retain(|flight| flight.0 != self.actor);
        state.admit(self.gate.rules);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_run_is_sliced_only_while_others_are_about_and_finely_only_for_its_betters() {
        let gate = Gate::new(true, None);
        let long = Duration::from_millis(13);
        let slices = |actor, priority| {
            // A time to come, so that it is still recent however slowly this runs.
            gate.state.lock().seen[priority as usize][actor as usize] = Some((actor, Instant::now() + 100 * ABOUT));
            gate.slices(0, Priority::Normal, long)
        };
        let visits = [(0, Priority::Normal), (1, Priority::Low), (1, Priority::Normal), (1, Priority::High)];
        assert_eq!(visits.map(|(actor, priority)| slices(actor, priority)), [1, 1, 2, 16]);
        let micros = [1400, 1500, 2100, 2800, 2900, 9_000_000].map(Duration::from_micros);
        assert_eq!(micros.map(|expected| gate.slices(0, Priority::Normal, expected)), [1, 2, 2, 2, 4, 64]);
    }
}
