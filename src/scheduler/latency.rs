//! Predicts how long a model's batch will take, from the recent batches of about the same size.

use std::time::{Duration, Instant};

use crate::collections::SortedMap;

/// A prediction is the median of this many runs.
const SAMPLES: usize = 5;
/// A request is shed only on the evidence of this many runs, the latest of which is at most [`MAX_AGE`] old. So a slow
/// spell cannot shut a model out: requests run again once the evidence has expired.
const MIN_RELIABLE_SAMPLES: usize = 3;
const MAX_AGE: Duration = Duration::from_secs(2);

/// The phases of a batch's time. The wait at the gate is left out, because it differs between priorities.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BatchTimes {
    pub staging: Duration,
    pub device: Duration,
    pub readback: Duration,
}

impl BatchTimes {
    fn scaled(self, factor: f64) -> Self {
        Self {
            staging: self.staging.mul_f64(factor),
            device: self.device.mul_f64(factor),
            readback: self.readback.mul_f64(factor),
        }
    }
}

/// A batch's size is its count of input elements.
#[derive(Default)]
pub struct LatencyModel {
    by_size_class: SortedMap<u32, RecentRuns>,
}

struct RecentRuns {
    size: u64,
    /// A ring buffer.
    samples: [BatchTimes; SAMPLES],
    count: usize,
    median: BatchTimes,
    latest: Instant,
}

/// Sizes within about a tenth of each other share a class, which bounds the table.
fn size_class(size: u64) -> u32 {
    ((size.max(1) as f64).log2() * 8.0) as u32
}

impl LatencyModel {
    pub fn record(&mut self, size: u64, times: BatchTimes, now: Instant) {
        let empty = || RecentRuns { size, samples: Default::default(), count: 0, median: times, latest: now };
        let runs = self.by_size_class.get_or_insert_with(size_class(size), empty);
        if now - runs.latest > MAX_AGE {
            *runs = empty();
        }
        runs.samples[runs.count % SAMPLES] = times;
        runs.count += 1;
        runs.latest = now;
        runs.median = BatchTimes {
            staging: runs.median_of(|times| times.staging),
            device: runs.median_of(|times| times.device),
            readback: runs.median_of(|times| times.readback),
        };
    }

    /// The best estimate from any earlier run.
    pub fn estimate(&self, size: u64) -> Option<BatchTimes> {
        self.estimate_from(size, &|_| true)
    }

    /// An estimate that enough recent runs bear out.
    pub fn reliable_estimate(&self, size: u64, now: Instant) -> Option<BatchTimes> {
        self.estimate_from(size, &|runs| runs.count >= MIN_RELIABLE_SAMPLES && now - runs.latest <= MAX_AGE)
    }

    /// For a size that has not run, this errs on the low side: as fast as a smaller one, or in proportion to a larger.
    fn estimate_from(&self, size: u64, is_usable: &dyn Fn(&&RecentRuns) -> bool) -> Option<BatchTimes> {
        let class = size_class(size);
        let smaller = self.by_size_class.range(..=class).rev().map(|(_, runs)| runs).find(is_usable);
        let larger = self.by_size_class.range(class..).map(|(_, runs)| runs).find(is_usable);
        let from_smaller = smaller.map(|runs| runs.median);
        let from_larger = larger.map(|runs| runs.median.scaled((size as f64 / runs.size.max(1) as f64).min(1.0)));
        from_smaller.into_iter().chain(from_larger).max_by_key(|times| times.device)
    }
}

impl RecentRuns {
    /// The lower median of one phase: the least time that at least half of the samples do not exceed.
    fn median_of(&self, phase: fn(&BatchTimes) -> Duration) -> Duration {
        let times = self.samples[..self.count.min(SAMPLES)].iter().map(phase);
        let covers_half = |time: &Duration| 2 * times.clone().filter(|other| other <= time).count() >= times.len();
        times.clone().filter(covers_half).min().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on_device(millis: u64) -> BatchTimes {
        BatchTimes { device: Duration::from_millis(millis), ..BatchTimes::default() }
    }

    #[test]
    fn one_slow_run_changes_nothing_and_old_runs_refuse_no_request() {
        let mut model = LatencyModel::default();
        let now = Instant::now();
        model.record(100, on_device(900), now);
        model.record(100, on_device(4), now);
        assert_eq!((model.estimate(100), model.reliable_estimate(100, now)), (Some(on_device(4)), None));
        model.record(100, on_device(5), now);
        assert_eq!(model.reliable_estimate(100, now), Some(on_device(5)));

        let later = now + 2 * MAX_AGE;
        assert_eq!(model.reliable_estimate(100, later), None);
        model.record(100, on_device(1), later);
        assert_eq!((model.estimate(100), model.reliable_estimate(100, later)), (Some(on_device(1)), None));
    }

    #[test]
    fn a_new_size_is_estimated_from_its_neighbours() {
        let mut model = LatencyModel::default();
        let now = Instant::now();
        model.record(100, on_device(4), now);
        model.record(3200, on_device(32), now);
        let estimates = [50, 200, 1600, 6400].map(|size| model.estimate(size).unwrap());
        assert_eq!(estimates, [2, 4, 16, 32].map(on_device));
    }
}
