//! One-shot replies: how an answer gets from one of the engine's threads to a caller on any thread or executor.

use std::sync::Arc;
use std::task::{Poll, Waker};

use parking_lot::Mutex;

use crate::error::{Error, Result, error};
use crate::process::catch_panic;

/// What every call gets once its engine has begun to shut down.
pub fn engine_stopped() -> Error {
    error!(Stopped, "the engine has shut down")
}

/// The place of one call's answer. One thread writes it, and one reads it.
pub struct Reply<T>(Mutex<ReplyState<T>>);

struct ReplyState<T> {
    answer: Option<Result<T>>,
    waker: Option<Waker>,
}

impl<T> Default for Reply<T> {
    fn default() -> Self {
        Self(Mutex::new(ReplyState { answer: None, waker: None }))
    }
}

impl<T> Reply<T> {
    /// Stores the answer, and wakes the reader.
    pub(super) fn send(&self, answer: Result<T>) {
        let mut state = self.0.lock();
        state.answer = Some(answer);
        let waker = state.waker.take();
        drop(state);
        if let Some(waker) = waker {
            // A waker is the application's code, and its panic must not cost other calls their answers.
            let _ = catch_panic(|| waker.wake());
        }
    }

    pub fn receive(&self) -> impl Future<Output = Result<T>> {
        std::future::poll_fn(|context| {
            let mut state = self.0.lock();
            if let Some(answer) = state.answer.take() {
                return Poll::Ready(answer);
            }
            state.waker = Some(context.waker().clone());
            Poll::Pending
        })
    }
}

/// The duty to answer a call. A promise that is dropped unfulfilled answers that the engine has stopped.
pub struct Promise<T>(Option<OnAnswer<T>>);

type OnAnswer<T> = Box<dyn FnOnce(Result<T>) + Send>;

impl<T: Send + 'static> Promise<T> {
    /// A promise whose answer goes to a caller.
    pub fn with_reply() -> (Self, Arc<Reply<T>>) {
        let reply = Arc::new(Reply::default());
        let sender = reply.clone();
        (Self::with_callback(move |answer| sender.send(answer)), reply)
    }

    /// A promise whose answer goes to `callback`, on the thread that fulfils it.
    pub fn with_callback(callback: impl FnOnce(Result<T>) + Send + 'static) -> Self {
        Self(Some(Box::new(callback)))
    }

    pub fn fulfil(mut self, answer: Result<T>) {
        if let Some(callback) = self.0.take() {
            callback(answer);
        }
    }
}

impl Promise<()> {
    /// Splits this promise into `count` parts, at least one. The last part to be fulfilled fulfils the whole, with
    /// the first error if there was one.
    pub fn split(self, count: usize) -> Vec<Self> {
        let joined = Arc::new(Mutex::new(Joined { whole: self, outcome: Ok(()) }));
        let part = |joined: Arc<Mutex<Joined>>| {
            Self::with_callback(move |answer| {
                let mut state = joined.lock();
                if state.outcome.is_ok() {
                    state.outcome = answer;
                }
                drop(state);
                if let Some(Joined { whole, outcome }) = Arc::into_inner(joined).map(Mutex::into_inner) {
                    whole.fulfil(outcome);
                }
            })
        };
        std::iter::repeat_n(joined, count).map(part).collect()
    }
}

/// What the parts of a split promise share.
struct Joined {
    whole: Promise<()>,
    outcome: Result<()>,
}

impl<T> Drop for Promise<T> {
    fn drop(&mut self) {
        if let Some(callback) = self.0.take() {
            callback(Err(engine_stopped()));
        }
    }
}
