//! When requests are due, and which model each goes to. Plain functions of a random source.

use std::time::{Duration, Instant};

use fastrand::Rng;

use super::plan::Traffic;

/// The times of one run of a phase. Its traffic flows from `begin`, and is measured from `start` until `end`.
#[derive(Clone, Copy)]
pub struct Window {
    pub begin: Instant,
    pub start: Instant,
    pub end: Instant,
}

impl Window {
    pub fn from_now(warm_up: Duration, duration: Duration) -> Self {
        let begin = Instant::now();
        Self { begin, start: begin + warm_up, end: begin + warm_up + duration }
    }

    pub fn duration(&self) -> Duration {
        self.end - self.start
    }

    pub fn contains(&self, time: Instant) -> bool {
        (self.start..self.end).contains(&time)
    }
}

/// When each request is due, for ever: groups of `burst` arrive as a Poisson process.
pub fn arrivals(rate: f64, burst: usize, mut random: Rng) -> impl Iterator<Item = Duration> {
    let mut seconds = 0.0;
    let groups = std::iter::repeat_with(move || {
        seconds -= (1.0 - random.f64()).ln() * burst as f64 / rate;
        Duration::from_secs_f64(seconds)
    });
    groups.flat_map(move |due| std::iter::repeat_n(due, burst))
}

/// How likely each copy of each model is to get a request.
pub struct Popularity {
    /// A model's place in its traffic, a copy, and the sum of the shares up to and including that copy's.
    choices: Vec<(usize, usize, f64)>,
}

impl Popularity {
    /// `copies` has the number of copies of each of the traffic's models.
    pub fn new(traffic: &Traffic, copies: impl Iterator<Item = usize>) -> Self {
        let mut choices = Vec::new();
        let mut sum = 0.0;
        for (model, count) in copies.enumerate() {
            for copy in 0..count {
                sum += match traffic.zipf {
                    Some(exponent) => ((choices.len() + 1) as f64).powf(-exponent),
                    None => traffic.weights.as_ref().map_or(1.0, |weights| weights[model]) / count as f64,
                };
                choices.push((model, copy, sum));
            }
        }
        Self { choices }
    }

    /// A model and a copy.
    pub fn draw(&self, random: &mut Rng) -> (usize, usize) {
        let last = self.choices.len() - 1;
        let point = random.f64() * self.choices[last].2;
        let (model, copy, _) = self.choices[self.choices.partition_point(|choice| choice.2 <= point).min(last)];
        (model, copy)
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
        let popularity = Popularity::new(&traffic, copies.into_iter());
        let mut random = Rng::with_seed(1);
        let draws: Vec<_> = (0..DRAWS).map(|_| popularity.draw(&mut random)).collect();
        for (choice, share) in expected {
            let found = draws.iter().filter(|&&draw| draw == choice).count() as f64 / DRAWS as f64;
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
