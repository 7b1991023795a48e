//! Predicts how long a model's batch will take, from the recent batches of about the same shape.
//!
//! Time grows with the number of rows in a known way, but not with any other axis: one text of 640 tokens can take a
//! hundred times as long as 32 texts of 20. So a request is shed only on the evidence of rows that are like its own.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

use crate::collections::SortedMap;
use crate::tensor::Tensor;

/// A prediction is the median of this many runs.
const SAMPLES: usize = 5;
/// A request is shed only on the evidence of this many runs, the latest of which is at most [`MAX_AGE`] old. So a slow
/// spell cannot shut a model out: requests run again once the evidence has expired.
const MIN_RELIABLE_SAMPLES: usize = 3;
const MAX_AGE: Duration = Duration::from_secs(2);
/// Beyond this many classes of rows, the one that ran least recently is forgotten.
const MAX_ROW_CLASSES: usize = 128;
/// An input this small may be a size, a scale or a number of steps, so its values may decide the time.
const MAX_SETTING_ELEMENTS: usize = 4;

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

/// A hash of all that decides the time of one row. Axes within about a tenth of each other give the same hash.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct RowClass(u64);

impl RowClass {
    pub fn with_axis(self, size: usize) -> Self {
        self.with(size_class(size as u64))
    }

    pub fn with_unbatched_input(self, input: &Tensor) -> Self {
        let class = input.shape().iter().fold(self, |class, &size| class.with_axis(size));
        if input.len() <= MAX_SETTING_ELEMENTS { class.with(input.as_bytes()) } else { class }
    }

    fn with(self, part: impl Hash) -> Self {
        let mut hasher = DefaultHasher::new();
        (self.0, part).hash(&mut hasher);
        Self(hasher.finish())
    }
}

/// What the time of a batch depends on.
#[derive(Clone, Copy, Debug)]
pub struct BatchShape {
    pub row_class: RowClass,
    /// The input elements of all rows.
    pub elements: u64,
}

/// How the time of a batch is guessed from that of a smaller one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BatchGrowth {
    /// More rows take no longer, which is nearly so on a GPU that is not yet full.
    Flat,
    /// Time grows with the rows, as on the CPU.
    Proportional,
}

#[derive(Default)]
pub struct LatencyModel {
    by_row_class: SortedMap<RowClass, RunsBySize>,
    /// The runs of all classes together, for a guess at a shape that has not run.
    all: RunsBySize,
}

/// A batch's size is its count of input elements.
#[derive(Default)]
struct RunsBySize {
    by_size_class: SortedMap<u32, RecentRuns>,
    latest: Option<Instant>,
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
    pub fn record(&mut self, shape: BatchShape, times: BatchTimes, now: Instant) {
        self.all.record(shape.elements, times, now);
        self.by_row_class.get_or_insert_with(shape.row_class, RunsBySize::default).record(shape.elements, times, now);
        if self.by_row_class.len() > MAX_ROW_CLASSES
            && let Some((&class, _)) = self.by_row_class.iter().min_by_key(|(_, runs)| runs.latest)
        {
            self.by_row_class.remove(&class);
        }
    }

    /// The best estimate from any earlier run.
    pub fn estimate(&self, shape: BatchShape) -> Option<BatchTimes> {
        self.best_table(shape).estimate(shape.elements, BatchGrowth::Flat, &|_| true)
    }

    /// The best estimate that enough recent runs bear out.
    pub fn recent_estimate(&self, shape: BatchShape, growth: BatchGrowth, now: Instant) -> Option<BatchTimes> {
        let from = |table: &RunsBySize| table.estimate(shape.elements, growth, &|runs| runs.is_reliable(now));
        from(self.best_table(shape)).or_else(|| from(&self.all))
    }

    /// A time that the batch will hardly beat, by enough recent runs of rows like its own.
    pub fn lower_bound(&self, shape: BatchShape, now: Instant) -> Option<BatchTimes> {
        self.by_row_class
            .get(&shape.row_class)?
            .estimate(shape.elements, BatchGrowth::Flat, &|runs| runs.is_reliable(now))
    }

    /// A total time that no [`lower_bound`](Self::lower_bound) exceeds.
    pub fn longest(&self) -> Duration {
        let all_runs = self.by_row_class.values().flat_map(|table| table.by_size_class.values());
        all_runs.map(|runs| runs.median.staging + runs.median.device + runs.median.readback).max().unwrap_or_default()
    }

    /// The time of an earlier batch of rows like these that was at least as large.
    pub fn upper_bound(&self, shape: BatchShape) -> Option<BatchTimes> {
        let table = self.by_row_class.get(&shape.row_class)?;
        table.by_size_class.range(size_class(shape.elements)..).next().map(|(_, runs)| runs.median)
    }

    fn best_table(&self, shape: BatchShape) -> &RunsBySize {
        let has_run = |table: &&RunsBySize| table.by_size_class.get(&size_class(shape.elements)).is_some();
        self.by_row_class.get(&shape.row_class).filter(has_run).unwrap_or(&self.all)
    }
}

impl RunsBySize {
    fn record(&mut self, size: u64, times: BatchTimes, now: Instant) {
        self.latest = Some(now);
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

    /// A size that has not run gets the longer of two guesses: from a smaller size by `growth`, and in proportion to a
    /// larger one.
    fn estimate(&self, size: u64, growth: BatchGrowth, is_usable: &dyn Fn(&&RecentRuns) -> bool) -> Option<BatchTimes> {
        let class = size_class(size);
        let smaller = self.by_size_class.range(..=class).rev().map(|(_, runs)| runs).find(is_usable);
        let larger = self.by_size_class.range(class..).map(|(_, runs)| runs).find(is_usable);
        let ratio = |runs: &RecentRuns| size as f64 / runs.size.max(1) as f64;
        let from_smaller = smaller.map(|runs| match growth {
            BatchGrowth::Flat => runs.median,
            BatchGrowth::Proportional => runs.median.scaled(ratio(runs)),
        });
        let from_larger = larger.map(|runs| runs.median.scaled(ratio(runs).min(1.0)));
        from_smaller.into_iter().chain(from_larger).max_by_key(|times| times.device)
    }
}

impl RecentRuns {
    fn is_reliable(&self, now: Instant) -> bool {
        self.count >= MIN_RELIABLE_SAMPLES && now - self.latest <= MAX_AGE
    }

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

    fn rows(count: usize, length: usize) -> BatchShape {
        BatchShape { row_class: RowClass::default().with_axis(length), elements: (count * length) as u64 }
    }

    #[test]
    fn rows_of_another_length_give_a_guess_but_no_bound() {
        let mut model = LatencyModel::default();
        let now = Instant::now();
        (0..3).for_each(|_| model.record(rows(1, 640), on_device(900), now));
        let short = rows(32, 20);
        assert_eq!(model.recent_estimate(short, BatchGrowth::Flat, now), Some(on_device(900)));
        assert_eq!((model.lower_bound(short, now), model.upper_bound(short)), (None, None));
        assert_eq!(model.lower_bound(rows(2, 641), now), Some(on_device(900)));

        model.record(short, on_device(6), now);
        assert_eq!([short, rows(1, 640)].map(|shape| model.estimate(shape).unwrap()), [6, 900].map(on_device));
        assert_eq!(model.longest(), Duration::from_millis(900));
        assert_eq!([8, 64].map(|count| model.upper_bound(rows(count, 20))), [Some(on_device(6)), None]);
    }

    #[test]
    fn a_larger_batch_on_the_cpu_is_expected_to_take_longer_but_is_not_shed_for_it() {
        let mut model = LatencyModel::default();
        let now = Instant::now();
        (0..3).for_each(|_| model.record(rows(4, 32), on_device(250), now));
        let expected = |growth| model.recent_estimate(rows(32, 32), growth, now).unwrap();
        assert_eq!([BatchGrowth::Flat, BatchGrowth::Proportional].map(expected), [250, 2000].map(on_device));
        assert_eq!(model.lower_bound(rows(32, 32), now), Some(on_device(250)));
    }

    #[test]
    fn the_values_of_a_tiny_input_are_part_of_a_shape_and_the_classes_are_bounded() {
        let class = |values: Vec<i64>| RowClass::default().with_unbatched_input(&Tensor::vector(values));
        assert_eq!(class(vec![1; 9]), class(vec![2; 9]));
        let mut model = LatencyModel::default();
        let start = Instant::now();
        let shape = |steps| BatchShape { row_class: class(vec![steps as i64]), elements: 1 };
        for steps in 0..1000 {
            model.record(shape(steps), on_device(steps), start + Duration::from_millis(steps));
        }
        assert_eq!(model.by_row_class.len(), MAX_ROW_CLASSES);
        assert_eq!([0, 900].map(|steps| model.upper_bound(shape(steps))), [None, Some(on_device(900))]);
    }

    #[test]
    fn one_slow_run_changes_nothing_and_old_runs_refuse_no_request() {
        let mut model = LatencyModel::default();
        let now = Instant::now();
        model.record(rows(100, 1), on_device(900), now);
        model.record(rows(100, 1), on_device(4), now);
        assert_eq!((model.estimate(rows(100, 1)), model.lower_bound(rows(100, 1), now)), (Some(on_device(4)), None));
        model.record(rows(100, 1), on_device(5), now);
        assert_eq!(model.lower_bound(rows(100, 1), now), Some(on_device(5)));

        let later = now + 2 * MAX_AGE;
        assert_eq!(model.lower_bound(rows(100, 1), later), None);
        model.record(rows(100, 1), on_device(1), later);
        assert_eq!((model.estimate(rows(100, 1)), model.lower_bound(rows(100, 1), later)), (Some(on_device(1)), None));
    }

    #[test]
    fn a_new_size_is_estimated_from_its_neighbours() {
        let mut model = LatencyModel::default();
        let now = Instant::now();
        model.record(rows(100, 1), on_device(4), now);
        model.record(rows(3200, 1), on_device(32), now);
        let estimates = [50, 200, 1600, 6400].map(|size| model.estimate(rows(size, 1)).unwrap());
        assert_eq!(estimates, [2, 4, 16, 32].map(on_device));
    }
}
