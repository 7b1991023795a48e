//! Sends one source of traffic for one window, and tallies its answers.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::endpoint::Terms;
use super::fleet::Hosted;
use super::flight::{self, Departures, Landing, Sent};
use super::monitor::Live;
use super::plan::Traffic;
use super::schedule::{Popularity, Window, arrivals};
use super::tally::{Outcome, Tally};
use super::{check, spawn};
use crate::{ErrorKind, Result};

/// A sleep overshoots by about this much, so the end of a wait is spent awake.
const OVERSHOOT: Duration = Duration::from_micros(150);
/// A sender that is this far behind when the window ends gives up on the rest.
const CATCH_UP: Duration = Duration::from_secs(1);

pub struct Stream<'a> {
    pub traffic: &'a Traffic,
    /// Requests per second; `None` for a closed loop.
    pub rate: Option<f64>,
    /// Those that the traffic names, in its order.
    pub models: Vec<&'a Hosted>,
    pub window: Window,
    /// How long after the window, and after the last deadline, answers are still waited for.
    pub patience: Duration,
    pub seed: u64,
    pub live: &'a Live,
}

struct Sender<'a> {
    stream: &'a Stream<'a>,
    popularity: Popularity,
    random: Rng,
    departures: Departures,
}

impl Stream<'_> {
    /// A tally for each model.
    pub fn run(&self) -> Result<Vec<Tally>> {
        let (departures, mut answers) = flight::channel();
        let popularity = Popularity::new(self.traffic, self.models.iter().map(|model| model.copies.len()));
        let mut sender = Sender { stream: self, popularity, random: Rng::with_seed(self.seed), departures };
        let mut tallies: Vec<_> = self.models.iter().map(|_| Tally::new(self.window, self.traffic)).collect();
        let end = self.window.end;
        let mut in_window = || if Instant::now() < end { answers.next(end) } else { None };

        match self.rate {
            // Checking an answer must not hold up the next request, so each has a thread.
            Some(rate) => std::thread::scope(|scope| {
                spawn(scope, || sender.keep_pace(rate))?;
                std::iter::from_fn(in_window).for_each(|landing| self.record(landing, &mut tallies));
                Result::<()>::Ok(())
            })?,
            None => {
                (0..self.traffic.concurrency.unwrap_or(1)).for_each(|_| sender.send(Instant::now()));
                while let Some(landing) = in_window() {
                    sender.send(Instant::now());
                    self.record(landing, &mut tallies);
                }
            }
        }

        let limit = end + self.traffic.timeout.unwrap_or_default() + self.patience;
        while !answers.has_all(&sender.departures)
            && let Some(landing) = answers.next(limit)
        {
            self.record(landing, &mut tallies);
        }
        for sent in sender.departures.abandon() {
            tallies[sent.model].record(&sent, limit, Outcome::Unanswered);
        }
        Ok(tallies)
    }

    fn record(&self, Landing { sent, at, answer }: Landing, tallies: &mut [Tally]) {
        let model = self.models[sent.model];
        if answer.is_ok() { &self.live.answered } else { &self.live.lost }.fetch_add(1, Relaxed);
        let outcome = match (answer, model.copies[sent.copy].solo.get(sent.request)) {
            (Ok(_), None) => Outcome::Unchecked,
            (Ok(outputs), Some(solo)) => match check::deviation(&outputs, solo) {
                deviation if deviation <= model.tolerance => Outcome::Right,
                deviation => Outcome::Wrong(deviation),
            },
            (Err(error), _) if error.kind() == ErrorKind::Overloaded => Outcome::Refused,
            (Err(error), _) if error.kind() == ErrorKind::DeadlineExceeded => Outcome::Expired,
            (Err(error), _) => Outcome::Failed(error),
        };
        tallies[sent.model].record(&sent, at, outcome);
    }
}

impl Sender<'_> {
    fn keep_pace(&mut self, rate: f64) {
        let Window { begin, end, .. } = self.stream.window;
        let offsets = arrivals(rate, self.stream.traffic.burst.unwrap_or(1), self.random.fork());
        for due in offsets.take_while(|&offset| offset < end - begin).map(|offset| begin + offset) {
            let now = Instant::now();
            if now > end + CATCH_UP {
                return;
            }
            std::thread::sleep(due.saturating_duration_since(now + OVERSHOOT));
            while Instant::now() < due {
                std::hint::spin_loop();
            }
            self.send(due);
        }
    }

    fn send(&mut self, due: Instant) {
        let Stream { traffic, rate, models, live, .. } = self.stream;
        let (model, copy) = self.popularity.draw(&mut self.random);
        let pool = &models[model].pool;
        let endpoint = &models[model].copies[copy].endpoint;
        let request = self.random.usize(..pool.len());
        let found_parked = live.parking.load(Relaxed) && endpoint.is_parked();
        let deadline = traffic.timeout.map(|timeout| due + timeout);
        let terms = Terms { priority: traffic.priority, deadline, wait_for_room: rate.is_none() };
        let sent = Sent { model, copy, request, due, sent: Instant::now(), found_parked };
        self.departures.launch(sent, endpoint.send(&pool[request], terms));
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
    use crate::bench::endpoint::{Call, Endpoint, Request};
    use crate::bench::fleet::Instance;
    use crate::{Error, Tensor};

    struct Fake<F>(F);

    impl<F: Fn(&Request) -> Call + Send + Sync> Endpoint for Fake<F> {
        fn send(&self, request: &Request, _: Terms) -> Call {
            self.0(request)
        }

        fn is_parked(&self) -> bool {
            false
        }
    }

    /// Runs traffic against a model that, alone, echoed each of its requests.
    fn run(traffic: Traffic, answer: impl Fn(&Request) -> Call + Send + Sync + 'static) -> ModelReport {
        let tensors = [1_f32, 2.0].map(Tensor::scalar);
        let copy = Instance { endpoint: Box::new(Fake(answer)), solo: tensors.clone().map(|it| vec![it]).into() };
        let pool = tensors.map(|tensor| vec![("x".to_owned(), tensor)]).into();
        let model = Hosted { pool, copies: vec![copy], tolerance: 1e-4 };
        let window = Window::from_now(Duration::ZERO, Duration::from_millis(300));
        let live = &Live::default();
        let rate = traffic.rate;
        let patience = Duration::from_millis(10);
        let stream = Stream { traffic: &traffic, rate, models: vec![&model], window, patience, seed: 1, live };
        stream.run().unwrap()[0].report("main", "fake")
    }

    fn open() -> Traffic {
        Traffic { rate: Some(1000.0), ..Traffic::default() }
    }

    #[test]
    fn every_request_is_counted_once_under_its_outcome() {
        let turns = Arc::new(AtomicU64::new(0));
        let turn = turns.clone();
        let report = run(open(), move |request| {
            let answer = match turn.fetch_add(1, Relaxed) % 5 {
                0 => Ok(vec![request[0].1.clone()]),
                1 => Ok(vec![Tensor::scalar(3.0 - request[0].1.as_slice::<f32>().unwrap()[0])]),
                2 => Err(Error::new(ErrorKind::Overloaded, "")),
                3 => Err(Error::new(ErrorKind::DeadlineExceeded, "")),
                _ => Err(Error::new(ErrorKind::DeviceLost, "")),
            };
            // Answers only when it is polled again.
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
        let open = silent(open());
        assert!(open.sent > 200 && open.unanswered == open.sent, "{open:?}");
    }

    #[test]
    fn a_stall_of_the_sender_counts_against_the_requests_that_were_due_in_it() {
        let first = std::sync::Once::new();
        let report = run(open(), move |request| {
            first.call_once(|| std::thread::sleep(Duration::from_millis(300)));
            Box::pin(std::future::ready(Ok(vec![request[0].1.clone()])))
        });
        // Each but the first was answered as it was sent. A slow machine only makes these larger.
        assert!(report.latency.p50_ms.unwrap() > 100.0 && report.lag.p50_ms.unwrap() > 100.0, "{report:?}");
        assert!(report.generator_fell_behind());
    }
}
