//! How long a model's batches have lately taken, by their size.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

const SAMPLES: usize = 5;
/// Requests are dropped only on the word of this many runs, none of them much older than this. So a slow spell cannot
/// shut a model out: what it refuses is tried again.
const TRUSTED: usize = 3;
const FRESH: Duration = Duration::from_secs(2);

/// The parts of a batch's time. Waits at the gate are none: they say nothing of a request of another priority.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Times {
    pub staging: Duration,
    pub device: Duration,
    pub reading: Duration,
}

impl Times {
    fn scaled(self, factor: f64) -> Self {
        Self {
            staging: self.staging.mul_f64(factor),
            device: self.device.mul_f64(factor),
            reading: self.reading.mul_f64(factor),
        }
    }
}

/// A size is a count of input elements. Those within a tenth or so share an entry, which bounds the table.
#[derive(Default)]
pub struct Pace(BTreeMap<u32, Recent>);

struct Recent {
    size: u64,
    samples: [Times; SAMPLES],
    count: usize,
    median: Times,
    latest: Instant,
}

fn class(size: u64) -> u32 {
    ((size.max(1) as f64).log2() * 8.0) as u32
}

impl Pace {
    pub fn record(&mut self, size: u64, times: Times, now: Instant) {
        let first = || Recent { size, samples: Default::default(), count: 0, median: times, latest: now };
        let recent = self.0.entry(class(size)).or_insert_with(first);
        if now - recent.latest > FRESH {
            *recent = first();
        }
        recent.samples[recent.count % SAMPLES] = times;
        recent.count += 1;
        recent.latest = now;
        let median = |part: fn(&Times) -> Duration| {
            let mut parts = recent.samples.each_ref().map(part);
            let count = recent.count.min(SAMPLES);
            *parts[..count].select_nth_unstable((count - 1) / 2).1
        };
        recent.median = Times {
            staging: median(|it| it.staging),
            device: median(|it| it.device),
            reading: median(|it| it.reading),
        };
    }

    /// A best guess, from any earlier run.
    pub fn guess(&self, size: u64) -> Option<Times> {
        self.estimate(size, |_| true)
    }

    /// What enough recent runs bear out.
    pub fn trusted(&self, size: u64, now: Instant) -> Option<Times> {
        self.estimate(size, |recent| recent.count >= TRUSTED && now - recent.latest <= FRESH)
    }

    /// For a size that has not run this is on the low side: as fast as a smaller one, or in proportion to a larger.
    fn estimate(&self, size: u64, usable: impl Fn(&&Recent) -> bool) -> Option<Times> {
        let class = class(size);
        let smaller = self.0.range(..=class).rev().map(|entry| entry.1).find(&usable).map(|recent| recent.median);
        let larger = self.0.range(class..).map(|entry| entry.1).find(&usable);
        let larger = larger.map(|recent| recent.median.scaled((size as f64 / recent.size.max(1) as f64).min(1.0)));
        smaller.into_iter().chain(larger).max_by_key(|times| times.device)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on_device(millis: u64) -> Times {
        Times { device: Duration::from_millis(millis), ..Times::default() }
    }

    #[test]
    fn one_slow_run_changes_nothing_and_old_runs_refuse_no_request() {
        let mut pace = Pace::default();
        let now = Instant::now();
        pace.record(100, on_device(900), now);
        pace.record(100, on_device(4), now);
        assert_eq!((pace.guess(100), pace.trusted(100, now)), (Some(on_device(4)), None));
        pace.record(100, on_device(5), now);
        assert_eq!(pace.trusted(100, now), Some(on_device(5)));

        let later = now + 2 * FRESH;
        assert_eq!(pace.trusted(100, later), None);
        pace.record(100, on_device(1), later);
        assert_eq!((pace.guess(100), pace.trusted(100, later)), (Some(on_device(1)), None));
    }

    #[test]
    fn a_new_size_is_guessed_from_its_neighbours() {
        let mut pace = Pace::default();
        let now = Instant::now();
        pace.record(100, on_device(4), now);
        pace.record(3200, on_device(32), now);
        let guesses = [50, 200, 1600, 6400].map(|size| pace.guess(size).unwrap());
        assert_eq!(guesses, [2, 4, 16, 32].map(on_device));
    }
}
