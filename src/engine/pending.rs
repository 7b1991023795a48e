//! Calls that can be awaited on any executor, or waited for on any thread.

use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Instant;

use crate::error::{Result, error};
use crate::process::{Awaiting, OwnerProcess, Spin};

/// A call that has started. `.await` it on any executor, or [`wait`](Self::wait) for it on any thread.
#[must_use = "the call has started, but only its result tells whether it succeeded; a load is cancelled if dropped"]
pub struct Pending<T> {
    owner: OwnerProcess,
    /// `None` once the answer has been taken. The future only reads a reply slot, so it needs no runtime.
    answer: Option<Pin<Box<dyn Future<Output = Result<T>> + Send>>>,
}

impl<T> Pending<T> {
    pub(super) fn new(owner: OwnerProcess, answer: impl Future<Output = Result<T>> + Send + 'static) -> Self {
        Self { owner, answer: Some(Box::pin(answer)) }
    }

    /// Blocks this thread until the answer is there.
    pub fn wait(self) -> Result<T> {
        self.wait_expecting(None)
    }

    /// Blocks as [`wait`](Self::wait) does, but spins around the time at which the answer is `expected`.
    pub(super) fn wait_expecting(mut self, expected: Option<Instant>) -> Result<T> {
        self.owner.check()?;
        let signal = Arc::new(Signal::default());
        let waker = Waker::from(signal.clone());
        loop {
            match self.poll_answer(&mut Context::from_waker(&waker)) {
                Poll::Ready(answer) => return answer,
                Poll::Pending => signal.wait(expected),
            }
        }
    }

    fn poll_answer(&mut self, context: &mut Context<'_>) -> Poll<Result<T>> {
        let future = self.answer.as_mut().ok_or_else(|| error!(InvalidInput, "the answer has been taken already"))?;
        let answer = std::task::ready!(future.as_mut().poll(context));
        self.answer = None;
        Poll::Ready(answer)
    }
}

impl<T> Future for Pending<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        self.owner.check()?;
        self.poll_answer(context)
    }
}

impl<T> Drop for Pending<T> {
    fn drop(&mut self) {
        // Cancelling takes locks.
        std::mem::forget(self.answer.take_if(|_| self.owner.is_forked()));
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}

/// Wakes a blocked caller. Parking would instead give a C program's thread a handle in its thread-local storage, which
/// leak checkers report.
#[derive(Default)]
struct Signal {
    is_woken: Mutex<bool>,
    woken: Condvar,
}

impl Signal {
    fn lock(&self) -> MutexGuard<'_, bool> {
        self.is_woken.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait(&self, expected: Option<Instant>) {
        if let Some(expected) = expected {
            if let Some(sleep) = Awaiting::Answer.sleep_before(expected) {
                drop(self.woken.wait_timeout_while(self.lock(), sleep, |is_woken| !*is_woken));
            }
            Spin::after(expected, Awaiting::Answer).until(|| *self.lock());
        }
        let waited = self.woken.wait_while(self.lock(), |is_woken| !*is_woken);
        *waited.unwrap_or_else(PoisonError::into_inner) = false;
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        *self.lock() = true;
        self.woken.notify_one();
    }
}
