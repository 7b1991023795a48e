//! Counts what became of one model's requests in one window. Its size does not grow with their number.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

use super::flight::Sent;
use super::plan::Traffic;
use super::report::{Latency, ModelReport, Moment};
use super::schedule::Window;
use crate::Error;

/// A window is cut into at most so many slices for its timeline, none shorter than `SHORTEST_SLICE`.
const SLICES: u32 = 50;
const SHORTEST_SLICE: Duration = Duration::from_millis(200);

pub enum Outcome {
    Right,
    Unchecked,
    /// With its relative error.
    Wrong(f64),
    Refused,
    Expired,
    Failed(Error),
    Unanswered,
}

/// Counts and latencies cover the requests that were due in the window, whenever they were answered. Rates cover the
/// answers that came in the window, whenever they were due: a backlog then does not pass for throughput.
pub struct Tally {
    window: Window,
    timeout: Option<Duration>,
    target: Option<Duration>,
    counts: ModelReport,
    on_time: u64,
    good_in_window: u64,
    last_answer: Instant,
    latency: Times,
    parked: Times,
    expiry: Times,
    lag: Times,
    slices: Vec<Times>,
}

#[derive(Clone)]
struct Times(Histogram<u64>);

impl Tally {
    pub fn new(window: Window, traffic: &Traffic) -> Self {
        let slices = (window.duration().div_duration_f64(SHORTEST_SLICE) as u32).clamp(1, SLICES);
        let priority = traffic.priority.unwrap_or_default().to_string();
        Self {
            window,
            timeout: traffic.timeout,
            target: traffic.target(),
            counts: ModelReport { priority, target_ms: traffic.target().map(milliseconds), ..ModelReport::default() },
            on_time: 0,
            good_in_window: 0,
            last_answer: window.end,
            latency: Times::new(3),
            parked: Times::new(3),
            expiry: Times::new(3),
            lag: Times::new(2),
            slices: vec![Times::new(2); slices as usize],
        }
    }

    pub fn record(&mut self, sent: &Sent, at: Instant, outcome: Outcome) {
        let latency = at - sent.due;
        let right = matches!(outcome, Outcome::Right | Outcome::Unchecked);
        let answered = right || matches!(outcome, Outcome::Wrong(_));
        let good = right && self.target.is_none_or(|target| latency <= target);
        if answered && self.window.contains(at) {
            let slice = (at - self.window.start).div_duration_f64(self.window.duration()) * self.slices.len() as f64;
            let slice = (slice as usize).min(self.slices.len() - 1);
            self.slices[slice].add(latency);
            self.good_in_window += u64::from(good);
        }

        // A fault counts in the warm-up too.
        let counts = &mut self.counts;
        match &outcome {
            Outcome::Wrong(deviation) => {
                counts.wrong += 1;
                counts.first_fault.get_or_insert_with(|| format!("a relative error of {deviation:.1e}"));
            }
            Outcome::Failed(error) => {
                counts.failed += 1;
                counts.first_fault.get_or_insert_with(|| error.to_string());
            }
            _ => {}
        }
        if !self.window.contains(sent.due) {
            return;
        }

        counts.sent += 1;
        self.on_time += u64::from(good);
        self.lag.add(sent.sent - sent.due);
        if answered {
            counts.answered += 1;
            self.last_answer = self.last_answer.max(at);
            self.latency.add(latency);
            if sent.found_parked {
                self.parked.add(latency);
            }
        }
        match outcome {
            Outcome::Right | Outcome::Wrong(_) => counts.checked += 1,
            Outcome::Refused => counts.refused += 1,
            Outcome::Expired => {
                counts.expired += 1;
                self.expiry.add(latency.saturating_sub(self.timeout.unwrap_or_default()));
            }
            Outcome::Unanswered => counts.unanswered += 1,
            Outcome::Unchecked | Outcome::Failed(_) => {}
        }
    }

    pub fn report(&self, phase: &str, name: &str) -> ModelReport {
        let seconds = self.window.duration().as_secs_f64();
        let counts = &self.counts;
        let (answers, good, span) = match self.slices.iter().map(|slice| slice.0.len()).sum() {
            // The model is slower than the window is long.
            0 => (counts.answered, self.on_time, (self.last_answer - self.window.start).as_secs_f64()),
            answers => (answers, self.good_in_window, seconds),
        };
        let step = seconds / self.slices.len() as f64;
        let timeline = self.slices.iter().enumerate().map(|(index, slice)| Moment {
            seconds: (index as f64 + 0.5) * step,
            throughput: slice.0.len() as f64 / step,
            p99_ms: slice.at(0.99),
        });
        // Evenly spaced in the number of nines, for as many as the requests can tell.
        let tails = (1..).map(|step| 0.5_f64.powf(f64::from(step) / 2.0));
        let quantiles = tails.take_while(|tail| tail * counts.answered as f64 >= 0.5).map(|tail| 1.0 - tail);
        ModelReport {
            phase: phase.to_owned(),
            name: name.to_owned(),
            throughput: answers as f64 / span,
            goodput: good as f64 / span,
            on_time: (counts.sent > 0).then(|| self.on_time as f64 / counts.sent as f64),
            latency: self.latency.summary(),
            parked: self.parked.summary(),
            expiry: self.expiry.summary(),
            lag: self.lag.summary(),
            timeline: timeline.collect(),
            quantiles_ms: quantiles.filter_map(|quantile| Some((quantile, self.latency.at(quantile)?))).collect(),
            ..counts.clone()
        }
    }
}

impl Times {
    fn new(digits: u8) -> Self {
        Self(Histogram::new(digits).expect("up to five digits are allowed"))
    }

    fn add(&mut self, time: Duration) {
        // The histogram grows to hold any time below a century.
        let _ = self.0.record(time.as_nanos() as u64);
    }

    fn at(&self, quantile: f64) -> Option<f64> {
        (!self.0.is_empty()).then(|| self.0.value_at_quantile(quantile) as f64 / 1e6)
    }

    fn summary(&self) -> Latency {
        let [p50_ms, p99_ms, p999_ms, max_ms] = [0.5, 0.99, 0.999, 1.0].map(|quantile| self.at(quantile));
        Latency { count: self.0.len(), p50_ms, p99_ms, p999_ms, max_ms }
    }
}

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each request has the milliseconds at which it was due and answered. The window is from 1,000 to 3,000, and the
    /// timeout is 100. Those that were due at an odd time found their model parked.
    fn tally(requests: impl IntoIterator<Item = (u64, u64, Outcome)>) -> ModelReport {
        let window = Window::from_now(Duration::from_secs(1), Duration::from_secs(2));
        let time = |milliseconds| window.begin + Duration::from_millis(milliseconds);
        let mut tally =
            Tally::new(window, &Traffic { timeout: Some(Duration::from_millis(100)), ..Traffic::default() });
        for (due, at, outcome) in requests {
            let sent =
                Sent { model: 0, copy: 0, request: 0, due: time(due), sent: time(due), found_parked: due % 2 == 1 };
            tally.record(&sent, time(at), outcome);
        }
        tally.report("main", "model")
    }

    fn rounded(latency: Latency) -> [f64; 4] {
        [latency.p50_ms, latency.p99_ms, latency.p999_ms, latency.max_ms].map(|time| time.unwrap().floor())
    }

    #[test]
    fn quantiles_and_goodput_follow_from_the_latencies() {
        let report = tally((1..=1000).map(|latency| (1000, 1000 + latency, Outcome::Unchecked)));
        assert_eq!(rounded(report.latency), [500.0, 990.0, 999.0, 1000.0]);
        assert_eq!((report.throughput, report.goodput, report.on_time), (500.0, 50.0, Some(0.1)));
    }

    #[test]
    fn a_backlog_has_latency_but_is_no_throughput_and_the_warm_up_has_neither() {
        let report = tally([(0, 900, Outcome::Right), (2000, 2010, Outcome::Right), (2900, 3400, Outcome::Right)]);
        assert_eq!((report.sent, report.throughput, rounded(report.latency)[3]), (2, 0.5, 500.0));
        assert_eq!(tally([(1000, 5000, Outcome::Right)]).throughput, 0.25);
    }

    #[test]
    fn a_wrong_answer_is_no_goodput_and_counts_in_the_warm_up_too() {
        let report = tally([(0, 10, Outcome::Wrong(1.0)), (2000, 2010, Outcome::Wrong(1.0))]);
        assert_eq!((report.wrong, report.goodput, report.on_time), (2, 0.0, Some(0.0)));
    }

    #[test]
    fn expired_and_parked_requests_have_times_of_their_own() {
        let expired = [(2000, 2020, Outcome::Expired), (2000, 2107, Outcome::Expired)];
        let report = tally(expired.into_iter().chain([(2001, 2031, Outcome::Right), (2002, 2092, Outcome::Right)]));
        assert_eq!((rounded(report.expiry), rounded(report.parked)), ([0.0, 7.0, 7.0, 7.0], [30.0; 4]));
    }
}
