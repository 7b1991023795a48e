//! Decides when requests are due (Poisson arrivals) and which model each goes to (weights or a Zipf distribution).

use std::time::{Duration, Instant};

use fastrand::Rng;

use super::definition::Traffic;

/// The times of one run of a phase. Traffic flows from `warm_up_start`, and is measured from `start` until `end`.
#[derive(Clone, Copy)]
pub struct TimeWindow {
    pub warm_up_start: Instant,
    pub start: Instant,
    pub end: Instant,
}

impl TimeWindow {
    pub fn from_now(warm_up: Duration, duration: Duration) -> Self {
        let now = Instant::now();
        Self { warm_up_start: now, start: now + warm_up, end: now + warm_up + duration }
    }

    pub fn duration(&self) -> Duration {
        self.end - self.start
    }

    pub fn contains(&self, time: Instant) -> bool {
        (self.start..self.end).contains(&time)
    }
}

/// Yields the time at which each request is due, without end. Groups of `burst` requests arrive as a Poisson process.
pub fn arrivals(rate: f64, burst: usize, mut random: Rng) -> impl Iterator<Item = Duration> {
    let mut seconds = 0.0;
    let mut left_in_burst = 0;
    std::iter::repeat_with(move || {
        if left_in_burst == 0 {
            let exponential = -(1.0 - random.f64()).ln();
            seconds += exponential * burst as f64 / rate;
            left_in_burst = burst;
        }
        left_in_burst -= 1;
        Duration::from_secs_f64(seconds)
    })
}

/// One copy of one model.
#[derive(Clone, Copy)]
pub struct Destination {
    /// An index into the models of the traffic.
    pub model: usize,
    pub copy: usize,
}

/// The probability that each copy of each model gets a request.
pub struct Popularity {
    destinations: Vec<Destination>,
    /// For each destination, the sum of the weights up to and including its own.
    cumulative_weights: Vec<f64>,
}

impl Popularity {
    /// `copy_counts` has the number of copies of each of the traffic's models.
    pub fn new(traffic: &Traffic, copy_counts: &[usize]) -> Self {
        let mut destinations = Vec::new();
        let mut cumulative_weights = Vec::new();
        let mut sum = 0.0;
        for (model, &count) in copy_counts.iter().enumerate() {
            for copy in 0..count {
                destinations.push(Destination { model, copy });
                let rank = destinations.len() as f64;
                sum += match traffic.zipf {
                    Some(exponent) => rank.powf(-exponent),
                    None => traffic.weights.as_ref().map_or(1.0, |weights| weights[model]) / count as f64,
                };
                cumulative_weights.push(sum);
            }
        }
        Self { destinations, cumulative_weights }
    }

    pub fn draw(&self, random: &mut Rng) -> Destination {
        let last = self.destinations.len() - 1;
        let point = random.f64() * self.cumulative_weights[last];
        let index = self.cumulative_weights.partition_point(|&sum| sum <= point);
        self.destinations[index.min(last)]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DRAWS: usize = 100_000;

    #[test]
    fn arrivals_keep_the_rate_and_have_exponential_gaps() {
        for burst in [1, 4] {
            let times: Vec<_> = arrivals(2000.0, burst, Rng::with_seed(1)).take(DRAWS).collect();
            assert!((times[DRAWS - 1].as_secs_f64() / 50.0 - 1.0).abs() < 0.02);
            assert!(times.chunks(burst).all(|group| group[0] == group[burst - 1]));
            let mean = Duration::from_micros(500) * burst as u32;
            let long = times.windows(2).filter(|pair| pair[1] - pair[0] > mean).count();
            assert!(((long * burst) as f64 / DRAWS as f64 - (-1_f64).exp()).abs() < 0.01);
        }
    }

    #[track_caller]
    fn assert_shares(traffic: Traffic, copies: [usize; 2], expected: [((usize, usize), f64); 3]) {
        let popularity = Popularity::new(&traffic, &copies);
        let mut random = Rng::with_seed(1);
        let draws: Vec<_> = (0..DRAWS).map(|_| popularity.draw(&mut random)).collect();
        for (choice, share) in expected {
            let found = draws.iter().filter(|draw| (draw.model, draw.copy) == choice).count() as f64 / DRAWS as f64;
            assert!((found - share).abs() < 0.01, "{choice:?} got {found}");
        }
    }

    #[test]
    fn copies_share_their_models_weight() {
        let traffic = Traffic { weights: Some(vec![3.0, 1.0]), ..Traffic::default() };
        assert_shares(traffic, [1, 2], [((0, 0), 0.75), ((1, 0), 0.125), ((1, 1), 0.125)]);
    }

    #[test]
    fn zipf_ranks_every_copy_in_order() {
        let traffic = Traffic { zipf: Some(2.0), ..Traffic::default() };
        assert_shares(traffic, [2, 1], [((0, 0), 36.0 / 49.0), ((0, 1), 9.0 / 49.0), ((1, 0), 4.0 / 49.0)]);
    }
}
