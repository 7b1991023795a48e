//! The load generator: sends one source of traffic, as an open or a closed loop, and records the responses.

use std::num::NonZero;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::definition::Traffic;
use super::endpoint::SendOptions;
use super::in_flight::{Completion, CompletionQueue, RequestTracker, SentRequest};
use super::model_set::ModelUnderTest;
use super::monitor::LiveCounters;
use super::recorder::{RequestOutcome, RequestRecorder};
use super::schedule::{Destination, Popularity, TimeWindow, arrivals};
use super::{check, threads};
use crate::collections::CollectSmall;
use crate::{ErrorKind, Result};

/// A sleep overshoots by about this much, so the sender spins for the end of each wait.
const SLEEP_OVERSHOOT: Duration = Duration::from_micros(150);
/// A sender that has fallen behind keeps sending for at most this long after the window has ended.
const MAX_CATCH_UP: Duration = Duration::from_secs(1);
/// One thread sends at most this many requests a second, if the host has cores for more threads.
const MAX_RATE_PER_SENDER: f64 = 100_000.0;
const CORES_PER_SENDER: usize = 4;
/// An open loop collects its responses this often. Waking a thread for each would limit the rate, and slow the model.
const COLLECTION_PERIOD: Duration = Duration::from_millis(1);

pub struct LoadGenerator<'a> {
    pub traffic: &'a Traffic,
    /// Requests per second, or `None` for a closed loop.
    pub rate: Option<f64>,
    /// The models that the traffic names, in the same order.
    pub models: Vec<&'a ModelUnderTest>,
    pub window: TimeWindow,
    /// The time to wait for responses after the window and the last deadline have passed.
    pub drain_timeout: Duration,
    pub seed: u64,
    pub live: &'a LiveCounters,
}

struct RequestSender<'a> {
    generator: &'a LoadGenerator<'a>,
    popularity: &'a Popularity,
    random: Rng,
    tracker: RequestTracker,
}

impl LoadGenerator<'_> {
    /// Returns an empty recorder for each model, to pass to [`run`](Self::run).
    pub fn new_recorders(&self) -> Vec<RequestRecorder> {
        self.models.iter().map(|_| RequestRecorder::new(self.window, self.traffic)).collect_small()
    }

    /// Sends requests until the window ends, and then waits for the remaining responses.
    pub fn run(&self, recorders: &mut [RequestRecorder]) -> Result<()> {
        let mut completions = CompletionQueue::default();
        let copy_counts: Vec<_> = self.models.iter().map(|model| model.copies.len()).collect_small();
        let popularity = &Popularity::new(self.traffic, &copy_counts);
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        let mut senders = Vec::new();
        for index in 0..self.rate.map_or(1, |rate| sender_count(rate, cores)) {
            // The low bits of the seed tell the sources of traffic apart.
            let random = Rng::with_seed(self.seed ^ ((index as u64) << 32));
            senders.push(RequestSender { generator: self, popularity, random, tracker: completions.new_tracker() });
        }
        match self.rate {
            Some(rate) => self.run_open_loop(rate, &mut senders, &mut completions, recorders)?,
            None => self.run_closed_loop(&mut senders[0], &mut completions, recorders),
        }

        let sent_count = senders.iter().map(|sender| sender.tracker.sent_count()).sum();
        let drain_deadline = self.window.end + self.traffic.timeout.unwrap_or_default() + self.drain_timeout;
        while completions.completed_count() < sent_count
            && let Some(completion) = completions.next(drain_deadline)
        {
            self.record(completion, recorders);
        }
        for request in senders.into_iter().flat_map(|sender| sender.tracker.cancel_pending()) {
            recorders[request.model].record(&request, drain_deadline, RequestOutcome::Unanswered);
        }
        Ok(())
    }

    /// Checking a response must not delay the next request, so each sender has a thread of its own. Their arrivals add
    /// up to one Poisson process of `rate`.
    fn run_open_loop(
        &self,
        rate: f64,
        senders: &mut [RequestSender],
        completions: &mut CompletionQueue,
        recorders: &mut [RequestRecorder],
    ) -> Result<()> {
        let rate_per_sender = rate / senders.len() as f64;
        std::thread::scope(|scope| {
            let mut sending = Vec::new();
            for sender in senders {
                let send_all = move || {
                    sender.send_on_schedule(rate_per_sender);
                    Ok(())
                };
                sending.push(threads::spawn(scope, Box::new(send_all))?);
            }
            while Instant::now() < self.window.end {
                match completions.try_next() {
                    Some(completion) => self.record(completion, recorders),
                    None => std::thread::sleep(COLLECTION_PERIOD),
                }
            }
            threads::join_all(sending)
        })
    }

    fn run_closed_loop(
        &self,
        sender: &mut RequestSender,
        completions: &mut CompletionQueue,
        recorders: &mut [RequestRecorder],
    ) {
        for _ in 0..self.traffic.concurrency.unwrap_or(1) {
            sender.send(Instant::now());
        }
        while Instant::now() < self.window.end
            && let Some(completion) = completions.next(self.window.end)
        {
            sender.send(Instant::now());
            self.record(completion, recorders);
        }
    }

    fn record(&self, completion: Completion, recorders: &mut [RequestRecorder]) {
        let Completion { request, completed_at, response } = completion;
        let counter = if response.is_ok() { &self.live.answered } else { &self.live.errors };
        counter.fetch_add(1, Relaxed);
        let model = self.models[request.model];
        let reference = model.copies[request.copy].reference_outputs.get(request.pool_index);
        let outcome = match response {
            Ok(outputs) => match reference.map(|reference| check::deviation(&outputs, reference)) {
                None => RequestOutcome::Unchecked,
                Some(deviation) if deviation <= model.tolerance => RequestOutcome::Correct,
                Some(deviation) => RequestOutcome::Wrong { deviation },
            },
            Err(error) => match error.kind() {
                ErrorKind::Overloaded => RequestOutcome::Refused,
                ErrorKind::DeadlineExceeded => RequestOutcome::Expired,
                _ => RequestOutcome::Failed(error),
            },
        };
        recorders[request.model].record(&request, completed_at, outcome);
    }
}

/// The number of threads that send an open loop of `rate` requests a second.
fn sender_count(rate: f64, cores: usize) -> usize {
    ((rate / MAX_RATE_PER_SENDER).ceil() as usize).min(cores / CORES_PER_SENDER).max(1)
}

impl RequestSender<'_> {
    /// Sends the requests of an open loop, each as close to its due time as possible.
    fn send_on_schedule(&mut self, rate: f64) {
        let TimeWindow { warm_up_start, end, .. } = self.generator.window;
        let burst = self.generator.traffic.burst.unwrap_or(1);
        for offset in arrivals(rate, burst, self.random.fork()) {
            let now = Instant::now();
            if offset >= end - warm_up_start || now > end + MAX_CATCH_UP {
                return;
            }
            let due_at = warm_up_start + offset;
            std::thread::sleep(due_at.saturating_duration_since(now + SLEEP_OVERSHOOT));
            while Instant::now() < due_at {
                std::hint::spin_loop();
            }
            self.send(due_at);
        }
    }

    fn send(&mut self, due_at: Instant) {
        let LoadGenerator { traffic, rate, models, live, .. } = self.generator;
        let Destination { model, copy } = self.popularity.draw(&mut self.random);
        let pool = &models[model].request_pool;
        let endpoint = &models[model].copies[copy].endpoint;
        let pool_index = self.random.usize(..pool.len());
        let found_parked = live.has_evictions.load(Relaxed) && endpoint.is_parked();
        let options = SendOptions {
            priority: traffic.priority,
            deadline: traffic.timeout.map(|timeout| due_at + timeout),
            wait_for_room: rate.is_none(),
        };
        let request = SentRequest { model, copy, pool_index, due_at, sent_at: Instant::now(), found_parked };
        self.tracker.track(request, endpoint.send(&pool[pool_index], options));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::AtomicU64;
    use std::task::{Poll, Waker};

    use parking_lot::Mutex;

    use super::*;
    use crate::bench::ModelReport;
    use crate::bench::endpoint::{Endpoint, NamedInputs, ResponseFuture};
    use crate::bench::model_set::ModelCopy;
    use crate::{Error, Tensor};

    struct FakeEndpoint<F>(F);

    impl<F: Fn(&NamedInputs) -> ResponseFuture + Send + Sync> Endpoint for FakeEndpoint<F> {
        fn send(&self, request: &NamedInputs, _: SendOptions) -> ResponseFuture {
            self.0(request)
        }

        fn is_parked(&self) -> bool {
            false
        }
    }

    /// Runs traffic against a model whose reference outputs echo its requests.
    fn run(traffic: Traffic, answer: impl Fn(&NamedInputs) -> ResponseFuture + Send + Sync + 'static) -> ModelReport {
        let tensors = [1_f32, 2.0].map(Tensor::scalar);
        let reference_outputs = tensors.clone().map(|tensor| vec![tensor]).into();
        let model = ModelUnderTest {
            name: "fake".into(),
            request_pool: tensors.map(|tensor| vec![("x".to_owned(), tensor)]).into(),
            copies: vec![ModelCopy { endpoint: Box::new(FakeEndpoint(answer)), reference_outputs }],
            tolerance: 1e-4,
        };
        let generator = LoadGenerator {
            traffic: &traffic,
            rate: traffic.rate,
            models: vec![&model],
            window: TimeWindow::from_now(Duration::ZERO, Duration::from_millis(300)),
            drain_timeout: Duration::from_millis(10),
            seed: 1,
            live: &LiveCounters::default(),
        };
        let mut recorders = generator.new_recorders();
        generator.run(&mut recorders).unwrap();
        recorders[0].report("main", "fake")
    }

    fn open_loop() -> Traffic {
        Traffic { rate: Some(1000.0), ..Traffic::default() }
    }

    #[test]
    fn every_request_is_counted_once_under_its_outcome() {
        let turns = Arc::new(AtomicU64::new(0));
        let turn = turns.clone();
        let report = run(open_loop(), move |request| {
            let answer = match turn.fetch_add(1, Relaxed) % 5 {
                0 => Ok(vec![request[0].1.clone()]),
                1 => Ok(vec![Tensor::scalar(3.0 - request[0].1.as_slice::<f32>().unwrap()[0])]),
                2 => Err(Error::new(ErrorKind::Overloaded, "")),
                3 => Err(Error::new(ErrorKind::DeadlineExceeded, "")),
                _ => Err(Error::new(ErrorKind::DeviceLost, "")),
            };
            // The future resolves only at its second poll.
            let mut answer = Some(answer);
            let mut polled = false;
            Box::pin(std::future::poll_fn(move |context| {
                if std::mem::replace(&mut polled, true) {
                    return Poll::Ready(answer.take().unwrap());
                }
                context.waker().wake_by_ref();
                Poll::Pending
            }))
        });
        let sent = turns.load(Relaxed);
        let counts = [report.answered - report.wrong, report.wrong, report.refused, report.expired, report.failed];
        assert_eq!(counts, [0, 1, 2, 3, 4].map(|turn| (sent + 4 - turn) / 5));
        assert!(sent >= 5 && report.sent == sent && report.checked == report.answered);
    }

    #[test]
    fn a_high_rate_gets_more_senders_but_leaves_most_cores_to_the_model() {
        assert_eq!([500.0, 100_000.0, 266_000.0, 1e7].map(|rate| sender_count(rate, 16)), [1, 1, 3, 4]);
        assert_eq!(sender_count(1e7, 2), 1);
    }

    #[test]
    fn without_answers_an_open_loop_goes_on_and_a_closed_one_waits() {
        let silent = |traffic| {
            let wakers = Mutex::new(Vec::<Arc<Mutex<Option<Waker>>>>::new());
            run(traffic, move |_| {
                let waker = Arc::<Mutex<_>>::default();
                wakers.lock().push(Arc::clone(&waker));
                Box::pin(std::future::poll_fn(move |context| {
                    *waker.lock() = Some(context.waker().clone());
                    Poll::Pending
                }))
            })
        };
        let closed = silent(Traffic { concurrency: Some(3), ..Traffic::default() });
        assert_eq!((closed.sent, closed.unanswered, closed.latency.p50_ms), (3, 3, None));
        let open = silent(open_loop());
        assert!(open.sent > 200 && open.unanswered == open.sent, "{open:?}");
    }

    #[test]
    fn a_stall_of_the_sender_counts_against_the_requests_that_were_due_in_it() {
        let first = std::sync::Once::new();
        let report = run(open_loop(), move |request| {
            first.call_once(|| std::thread::sleep(Duration::from_millis(300)));
            Box::pin(std::future::ready(Ok(vec![request[0].1.clone()])))
        });
        // Every request but the first was answered at once. A slow machine only makes these times larger.
        assert!(report.latency.p50_ms.unwrap() > 100.0 && report.lag.p50_ms.unwrap() > 100.0, "{report:?}");
        assert!(report.generator_fell_behind());
    }
}
