//! Records the outcomes and latencies of one model's requests in counters and HDR histograms, whose size does not grow
//! with the number of requests.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

use super::definition::Traffic;
use super::in_flight::SentRequest;
use super::report::{Latency, ModelReport, QuantilePoint, TimelinePoint};
use super::schedule::TimeWindow;
use crate::Error;
use crate::collections::CollectSmall;

/// The timeline divides a window into at most this many intervals, none shorter than `MIN_INTERVAL`.
const MAX_INTERVALS: u32 = 50;
const MIN_INTERVAL: Duration = Duration::from_millis(200);

pub enum RequestOutcome {
    Correct,
    /// The request got outputs, but has no reference outputs to compare them with.
    Unchecked,
    Wrong {
        deviation: f64,
    },
    Refused,
    Expired,
    Failed(Error),
    Unanswered,
}

/// Counts and latencies cover the requests that were due in the window, whenever they were answered. Rates cover the
/// answers that came in the window, whenever they were due, so a backlog that drains later does not pass for throughput.
pub struct RequestRecorder {
    window: TimeWindow,
    timeout: Option<Duration>,
    target: Option<Duration>,
    counts: ModelReport,
    /// The number of requests that were due in the window, and were answered correctly within the target.
    good_due_in_window: u64,
    /// The number of correct answers within the target that came in the window.
    good_answered_in_window: u64,
    last_answer: Instant,
    latency: TimeHistogram,
    parked_latency: TimeHistogram,
    expiry_delay: TimeHistogram,
    send_lag: TimeHistogram,
    /// The latencies of the answers that came in each interval of the timeline.
    intervals: Vec<TimeHistogram>,
}

struct TimeHistogram {
    nanoseconds: Histogram<u64>,
}

impl RequestRecorder {
    pub fn new(window: TimeWindow, traffic: &Traffic) -> Self {
        let interval_count = (window.duration().div_duration_f64(MIN_INTERVAL) as u32).clamp(1, MAX_INTERVALS);
        let priority = traffic.priority.unwrap_or_default().to_string();
        let target_ms = traffic.target().map(|target| target.as_secs_f64() * 1e3);
        Self {
            window,
            timeout: traffic.timeout,
            target: traffic.target(),
            counts: ModelReport { priority, target_ms, ..ModelReport::default() },
            good_due_in_window: 0,
            good_answered_in_window: 0,
            last_answer: window.end,
            latency: TimeHistogram::new(3),
            parked_latency: TimeHistogram::new(3),
            expiry_delay: TimeHistogram::new(3),
            send_lag: TimeHistogram::new(2),
            intervals: (0..interval_count).map(|_| TimeHistogram::new(2)).collect_small(),
        }
    }

    pub fn record(&mut self, request: &SentRequest, completed_at: Instant, outcome: RequestOutcome) {
        let latency = completed_at - request.due_at;
        let is_correct = matches!(outcome, RequestOutcome::Correct | RequestOutcome::Unchecked);
        let is_answered = is_correct || matches!(outcome, RequestOutcome::Wrong { .. });
        let is_good = is_correct && self.target.is_none_or(|target| latency <= target);
        if is_answered && self.window.contains(completed_at) {
            let fraction = (completed_at - self.window.start).div_duration_f64(self.window.duration());
            let count = self.intervals.len();
            let interval = (fraction * count as f64) as usize;
            self.intervals[interval.min(count - 1)].add(latency);
            self.good_answered_in_window += u64::from(is_good);
        }

        // Wrong answers and failures count during the warm-up too.
        let counts = &mut self.counts;
        match &outcome {
            RequestOutcome::Wrong { deviation } => {
                counts.wrong += 1;
                counts.first_fault.get_or_insert_with(|| format!("a relative error of {deviation:.1e}"));
            }
            RequestOutcome::Failed(error) => {
                counts.failed += 1;
                counts.first_fault.get_or_insert_with(|| error.to_string());
            }
            _ => {}
        }
        if !self.window.contains(request.due_at) {
            return;
        }

        counts.sent += 1;
        self.good_due_in_window += u64::from(is_good);
        self.send_lag.add(request.sent_at - request.due_at);
        if is_answered {
            counts.answered += 1;
            self.last_answer = self.last_answer.max(completed_at);
            self.latency.add(latency);
            if request.found_parked {
                self.parked_latency.add(latency);
            }
        }
        match outcome {
            RequestOutcome::Correct | RequestOutcome::Wrong { .. } => counts.checked += 1,
            RequestOutcome::Refused => counts.refused += 1,
            RequestOutcome::Expired => {
                counts.expired += 1;
                self.expiry_delay.add(latency.saturating_sub(self.timeout.unwrap_or_default()));
            }
            RequestOutcome::Unanswered => counts.unanswered += 1,
            RequestOutcome::Unchecked | RequestOutcome::Failed(_) => {}
        }
    }

    pub fn report(&self, phase: &str, name: &str) -> ModelReport {
        let mut report = self.counts.clone();
        report.phase = phase.to_owned();
        report.name = name.to_owned();
        let answers_in_window: u64 = self.intervals.iter().map(TimeHistogram::count).sum();
        if answers_in_window > 0 {
            let seconds = self.window.duration().as_secs_f64();
            report.throughput = answers_in_window as f64 / seconds;
            report.goodput = self.good_answered_in_window as f64 / seconds;
        } else {
            // One request takes longer than the window, so the rates are taken up to the last answer.
            let seconds = (self.last_answer - self.window.start).as_secs_f64();
            report.throughput = report.answered as f64 / seconds;
            report.goodput = self.good_due_in_window as f64 / seconds;
        }
        if report.sent > 0 {
            report.on_time = Some(self.good_due_in_window as f64 / report.sent as f64);
        }
        report.latency = self.latency.summary();
        report.parked = self.parked_latency.summary();
        report.expiry = self.expiry_delay.summary();
        report.lag = self.send_lag.summary();
        report.timeline = self.timeline();
        report.quantiles_ms = self.latency_curve();
        report
    }

    fn timeline(&self) -> Vec<TimelinePoint> {
        let interval_seconds = self.window.duration().as_secs_f64() / self.intervals.len() as f64;
        let mut timeline = Vec::new();
        for (index, interval) in self.intervals.iter().enumerate() {
            timeline.push(TimelinePoint {
                seconds: (index as f64 + 0.5) * interval_seconds,
                throughput: interval.count() as f64 / interval_seconds,
                p99_ms: interval.quantile_ms(0.99),
            });
        }
        timeline
    }

    /// Returns the latency at quantiles that are evenly spaced on a logarithmic scale of the tail (29%, 50%, 65%, 75% and
    /// so on), as far as the number of answers can resolve.
    fn latency_curve(&self) -> Vec<QuantilePoint> {
        let mut curve = Vec::new();
        loop {
            let tail = 0.5_f64.powf((curve.len() + 1) as f64 / 2.0);
            let quantile = 1.0 - tail;
            match self.latency.quantile_ms(quantile) {
                Some(latency_ms) if tail * self.counts.answered as f64 >= 0.5 => curve.push((quantile, latency_ms)),
                _ => return curve,
            }
        }
    }
}

impl TimeHistogram {
    fn new(significant_digits: u8) -> Self {
        Self { nanoseconds: Histogram::new(significant_digits).expect("up to five digits are allowed") }
    }

    fn add(&mut self, time: Duration) {
        // The histogram grows to hold any time below a century.
        let _ = self.nanoseconds.record(time.as_nanos() as u64);
    }

    fn count(&self) -> u64 {
        self.nanoseconds.len()
    }

    fn quantile_ms(&self, quantile: f64) -> Option<f64> {
        (self.count() > 0).then(|| self.nanoseconds.value_at_quantile(quantile) as f64 / 1e6)
    }

    fn summary(&self) -> Latency {
        Latency {
            count: self.count(),
            p50_ms: self.quantile_ms(0.5),
            p99_ms: self.quantile_ms(0.99),
            p999_ms: self.quantile_ms(0.999),
            max_ms: self.quantile_ms(1.0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each request has the milliseconds at which it was due and answered. The window is from 1,000 to 3,000, and the
    /// timeout is 100. Requests that were due at an odd time found their model parked.
    fn report_of(requests: impl IntoIterator<Item = (u64, u64, RequestOutcome)>) -> ModelReport {
        let window = TimeWindow::from_now(Duration::from_secs(1), Duration::from_secs(2));
        let time = |milliseconds| window.warm_up_start + Duration::from_millis(milliseconds);
        let mut recorder =
            RequestRecorder::new(window, &Traffic { timeout: Some(Duration::from_millis(100)), ..Traffic::default() });
        for (due, at, outcome) in requests {
            let request = SentRequest {
                model: 0,
                copy: 0,
                pool_index: 0,
                due_at: time(due),
                sent_at: time(due),
                found_parked: due % 2 == 1,
            };
            recorder.record(&request, time(at), outcome);
        }
        recorder.report("main", "model")
    }

    fn rounded(latency: Latency) -> [f64; 4] {
        [latency.p50_ms, latency.p99_ms, latency.p999_ms, latency.max_ms].map(|time| time.unwrap().floor())
    }

    #[test]
    fn quantiles_and_goodput_follow_from_the_latencies() {
        let report = report_of((1..=1000).map(|latency| (1000, 1000 + latency, RequestOutcome::Unchecked)));
        assert_eq!(rounded(report.latency), [500.0, 990.0, 999.0, 1000.0]);
        assert_eq!((report.throughput, report.goodput, report.on_time), (500.0, 50.0, Some(0.1)));
    }

    #[test]
    fn a_backlog_has_latency_but_is_no_throughput_and_the_warm_up_has_neither() {
        let report = report_of([
            (0, 900, RequestOutcome::Correct),
            (2000, 2010, RequestOutcome::Correct),
            (2900, 3400, RequestOutcome::Correct),
        ]);
        assert_eq!((report.sent, report.throughput, rounded(report.latency)[3]), (2, 0.5, 500.0));
        assert_eq!(report_of([(1000, 5000, RequestOutcome::Correct)]).throughput, 0.25);
    }

    #[test]
    fn a_wrong_answer_is_no_goodput_and_counts_in_the_warm_up_too() {
        let report = report_of([
            (0, 10, RequestOutcome::Wrong { deviation: 1.0 }),
            (2000, 2010, RequestOutcome::Wrong { deviation: 1.0 }),
        ]);
        assert_eq!((report.wrong, report.goodput, report.on_time), (2, 0.0, Some(0.0)));
    }

    #[test]
    fn expired_and_parked_requests_have_times_of_their_own() {
        let expired = [(2000, 2020, RequestOutcome::Expired), (2000, 2107, RequestOutcome::Expired)];
        let report = report_of(
            expired.into_iter().chain([(2001, 2031, RequestOutcome::Correct), (2002, 2092, RequestOutcome::Correct)]),
        );
        assert_eq!((rounded(report.expiry), rounded(report.parked)), ([0.0, 7.0, 7.0, 7.0], [30.0; 4]));
    }
}
