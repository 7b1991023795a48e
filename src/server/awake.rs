//! Keeps a worker awake for an answer that is about to come, because waking it can take longer than the model does.

use std::cell::Cell;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::process::give_way;

/// An answer within this time is quick, and no worker polls for longer after its latest request.
const SOON: Duration = Duration::from_micros(400);

thread_local! {
    /// How many quick answers this worker waits for.
    static AWAITED: Cell<usize> = const { Cell::new(0) };
    /// When its polling ends at the latest, if it polls.
    static UNTIL: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Whether a model's last answer was quick.
#[derive(Default)]
pub struct SpinHint(AtomicBool);

/// Counts in `AWAITED`.
struct Awaited;

impl SpinHint {
    /// Waits for `answer`, on a runtime of one thread. That goes on serving its connections, and gives way to others.
    pub async fn wait<T>(&self, answer: impl Future<Output = T>) -> T {
        let start = Instant::now();
        let _awaited = self.0.load(Relaxed).then(|| Awaited::new(start + SOON));
        let answer = answer.await;
        self.0.store(start.elapsed() < SOON, Relaxed);
        answer
    }
}

impl Awaited {
    fn new(until: Instant) -> Self {
        AWAITED.set(AWAITED.get() + 1);
        if UNTIL.replace(Some(until)).is_none() {
            tokio::spawn(poll());
        }
        Self
    }
}

impl Drop for Awaited {
    fn drop(&mut self) {
        AWAITED.set(AWAITED.get() - 1);
    }
}

async fn poll() {
    while AWAITED.get() > 0 && UNTIL.get().is_some_and(|until| Instant::now() < until) && give_way() {
        tokio::task::yield_now().await;
    }
    UNTIL.set(None);
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};

    use futures_util::FutureExt;
    use tokio::runtime::Builder;

    use super::*;

    #[test]
    fn polling_ends_by_itself_and_a_slow_answer_is_not_polled_for_again() {
        let hint = SpinHint(AtomicBool::new(true));
        Builder::new_current_thread().enable_time().build().unwrap().block_on(async {
            let slow = async {
                assert_eq!((AWAITED.get(), UNTIL.get().is_some()), (1, true));
                while UNTIL.get().is_some() {
                    tokio::time::sleep(SOON).await;
                }
            };
            hint.wait(slow).await;
            assert_eq!(hint.wait(async { (AWAITED.get(), UNTIL.get()) }).await, (0, None));
        });
    }

    #[test]
    fn a_request_that_is_given_up_is_no_longer_awaited() {
        let hint = SpinHint(AtomicBool::new(true));
        let runtime = Builder::new_current_thread().build().unwrap();
        let _inside = runtime.enter();
        assert_eq!(hint.wait(pending::<()>()).now_or_never(), None);
        assert_eq!(hint.wait(ready(()).map(|()| AWAITED.get())).now_or_never(), Some(1));
    }
}
