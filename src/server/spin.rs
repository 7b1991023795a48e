//! Has a server worker spin for an answer that is about to come, because waking it can take longer than the model does.

use std::cell::Cell;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use crate::process::{Awaiting, Spin};

thread_local! {
    /// How many quick answers this worker waits for.
    static AWAITED: Cell<usize> = const { Cell::new(0) };
    /// This worker's spin, if it has one. Each new request extends it.
    static SPIN: Cell<Option<Spin>> = const { Cell::new(None) };
}

/// Remembers whether a model's last answer came quickly enough to spin for.
#[derive(Default)]
pub struct SpinHint(AtomicBool);

/// Counts one answer in `AWAITED`.
struct AwaitedAnswer;

impl SpinHint {
    /// Waits for `answer`, on a runtime of one thread. The runtime goes on serving its other connections meanwhile.
    pub async fn wait<T>(&self, awaiting: Awaiting, answer: impl Future<Output = T>) -> T {
        let spin = Spin::after(Instant::now(), awaiting);
        let _awaited = self.0.load(Relaxed).then(|| AwaitedAnswer::new(spin));
        let answer = answer.await;
        self.0.store(!spin.has_expired(), Relaxed);
        answer
    }
}

impl AwaitedAnswer {
    fn new(spin: Spin) -> Self {
        AWAITED.set(AWAITED.get() + 1);
        if SPIN.replace(Some(spin)).is_none() {
            tokio::spawn(keep_runtime_awake());
        }
        Self
    }
}

impl Drop for AwaitedAnswer {
    fn drop(&mut self) {
        AWAITED.set(AWAITED.get() - 1);
    }
}

async fn keep_runtime_awake() {
    while AWAITED.get() > 0 && SPIN.get().is_some_and(Spin::again) {
        tokio::task::yield_now().await;
    }
    SPIN.set(None);
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};

    use futures_util::FutureExt;
    use tokio::runtime::Builder;

    use super::*;

    #[test]
    fn spinning_ends_by_itself_and_a_slow_answer_is_not_spun_for_again() {
        let hint = SpinHint(AtomicBool::new(true));
        Builder::new_current_thread().enable_time().build().unwrap().block_on(async {
            let slow = async {
                assert_eq!((AWAITED.get(), SPIN.get().is_some()), (1, true));
                while SPIN.get().is_some() {
                    tokio::time::sleep(Awaiting::QuickAnswer.window()).await;
                }
            };
            hint.wait(Awaiting::QuickAnswer, slow).await;
            assert_eq!(
                hint.wait(Awaiting::QuickAnswer, async { (AWAITED.get(), SPIN.get().is_some()) }).await,
                (0, false)
            );
        });
    }

    #[test]
    fn a_request_that_is_given_up_is_no_longer_awaited() {
        let hint = SpinHint(AtomicBool::new(true));
        let runtime = Builder::new_current_thread().build().unwrap();
        let _inside = runtime.enter();
        assert_eq!(hint.wait(Awaiting::QuickAnswer, pending::<()>()).now_or_never(), None);
        assert_eq!(hint.wait(Awaiting::QuickAnswer, ready(()).map(|()| AWAITED.get())).now_or_never(), Some(1));
    }
}
