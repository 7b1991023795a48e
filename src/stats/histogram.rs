//! A histogram with fixed buckets, as Prometheus has them. Counts from several servers can be added bucket by bucket.

/// The upper bounds of the buckets for latencies, in seconds.
const LATENCY_BOUNDS: [f64; 18] =
    [0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0];
/// The upper bounds of the buckets for the rows of a batch.
const BATCH_SIZE_BOUNDS: [f64; 11] = [1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 128.0, 256.0, 512.0, 1024.0];

/// Counts values by bucket. A value on a bound belongs to the bucket that ends there.
#[derive(Clone, Copy, Debug)]
pub struct Histogram {
    bounds: &'static [f64],
    /// One count for each bound, and then one for the values above every bound.
    counts: [u64; LATENCY_BOUNDS.len() + 1],
    sum: f64,
}

impl Histogram {
    pub const LATENCY: Self = Self::new(&LATENCY_BOUNDS);
    pub const BATCH_SIZE: Self = Self::new(&BATCH_SIZE_BOUNDS);

    const fn new(bounds: &'static [f64]) -> Self {
        Self { bounds, counts: [0; LATENCY_BOUNDS.len() + 1], sum: 0.0 }
    }

    pub fn record(&mut self, value: f64) {
        self.counts[self.bounds.partition_point(|&bound| bound < value)] += 1;
        self.sum += value;
    }
}

#[cfg(feature = "server")]
impl Histogram {
    pub fn bounds(&self) -> &'static [f64] {
        self.bounds
    }

    /// The count of each bucket alone. The last bucket has no upper bound.
    pub fn counts(&self) -> &[u64] {
        &self.counts[..=self.bounds.len()]
    }

    pub fn sum(&self) -> f64 {
        self.sum
    }
}
