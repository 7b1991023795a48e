//! Calls that can be awaited on any executor, or waited for on any thread.

use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use crate::error::{Result, error};
use crate::process::{Origin, give_way};

/// Waking a thread takes tens of microseconds, so it polls for this long on either side of an expected answer.
const POLLED: Duration = Duration::from_micros(250);

/// A call that has started. `.await` it on any executor, or [`wait`](Self::wait) for it on any thread.
#[must_use = "the call has started, but only its result tells whether it succeeded; a load is cancelled if dropped"]
pub struct Pending<T> {
    origin: Origin,
    /// `None` once the answer has been taken. It only reads a reply slot, so it needs no runtime.
    answer: Option<Pin<Box<dyn Future<Output = Result<T>> + Send>>>,
}

impl<T> Pending<T> {
    pub(super) fn new(origin: Origin, answer: impl Future<Output = Result<T>> + Send + 'static) -> Self {
        Self { origin, answer: Some(Box::pin(answer)) }
    }

    /// Blocks this thread until the answer is there.
    pub fn wait(self) -> Result<T> {
        self.wait_expecting(None)
    }

    /// The same, but the thread is awake about the time at which the answer is `expected`.
    pub(super) fn wait_expecting(mut self, expected: Option<Instant>) -> Result<T> {
        self.origin.check()?;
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
        self.origin.check()?;
        self.poll_answer(context)
    }
}

impl<T> Drop for Pending<T> {
    fn drop(&mut self) {
        // Cancelling takes locks.
        std::mem::forget(self.answer.take_if(|_| self.origin.is_forked()));
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}

/// Parking would give a C host's thread a handle in its thread-local storage, which leak checkers report.
#[derive(Default)]
struct Signal(Mutex<bool>, Condvar);

impl Signal {
    fn wait(&self, expected: Option<Instant>) {
        let lock = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(expected) = expected {
            let sleep = expected.saturating_duration_since(Instant::now() + POLLED);
            if sleep > POLLED {
                drop(self.1.wait_timeout_while(lock(), sleep, |woken| !*woken));
            }
            while !*lock() && Instant::now() < expected + POLLED && give_way() {}
        }
        let woken = lock();
        *self.1.wait_while(woken, |woken| !*woken).unwrap_or_else(PoisonError::into_inner) = false;
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = true;
        self.1.notify_one();
    }
}
