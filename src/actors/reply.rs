//! Reply slots that are written once, by whoever comes first.

use std::sync::Arc;
use std::task::{Poll, Waker};

use parking_lot::Mutex;

use crate::error::Result;
use crate::process::catch_panic;

/// Where one call's answer goes.
pub struct Reply<T>(Mutex<State<T>>);

enum State<T> {
    Open(Option<Waker>),
    Answered(Option<Result<T>>),
}

impl<T> Default for Reply<T> {
    fn default() -> Self {
        Self(Mutex::new(State::Open(None)))
    }
}

impl<T> Reply<T> {
    /// Stores `answer` unless there is one already, and says whether it did. If so, `first` has run before anyone can
    /// read the answer. Both `first` and the waker may run the host's code, and a panic there costs no call its answer.
    pub fn answer_with(&self, answer: Result<T>, first: impl FnOnce()) -> bool {
        let mut state = self.0.lock();
        let State::Open(waker) = &mut *state else { return false };
        let waker = waker.take();
        let _ = catch_panic(first);
        *state = State::Answered(Some(answer));
        drop(state);
        if let Some(waker) = waker {
            let _ = catch_panic(|| waker.wake());
        }
        true
    }

    /// Waits for the answer. A slot has one reader, which reads it once.
    pub fn read(&self) -> impl Future<Output = Result<T>> {
        std::future::poll_fn(|context| match &mut *self.0.lock() {
            State::Answered(answer) => answer.take().map_or(Poll::Pending, Poll::Ready),
            State::Open(waker) => {
                *waker = Some(context.waker().clone());
                Poll::Pending
            }
        })
    }
}

/// The duty to answer a call. If it is dropped unkept, the answer is that the engine has stopped.
pub struct Promise<T>(Option<Sequel<T>>);

type Sequel<T> = Box<dyn FnOnce(Result<T>) + Send>;

impl<T: Send + 'static> Promise<T> {
    pub fn new() -> (Self, Arc<Reply<T>>) {
        let reply = Arc::new(Reply::default());
        let slot = reply.clone();
        (Self(Some(Box::new(move |answer| _ = slot.answer_with(answer, || ())))), reply)
    }

    pub fn keep(mut self, answer: Result<T>) {
        if let Some(sequel) = self.0.take() {
            sequel(answer);
        }
    }
}

impl Promise<()> {
    /// `count` promises, at least one. Whoever keeps the last calls `then`, with the first error if there was one.
    pub fn all(count: usize, then: impl FnOnce(Result<()>) + Send + 'static) -> Vec<Self> {
        let joints = std::iter::repeat_n(Arc::new(Mutex::new((Ok(()), then))), count);
        let parts = joints.map(|joint| -> Sequel<()> {
            Box::new(move |answer| {
                if let (outcome @ Ok(()), _) = &mut *joint.lock() {
                    *outcome = answer;
                }
                if let Some((outcome, then)) = Arc::into_inner(joint).map(Mutex::into_inner) {
                    then(outcome);
                }
            })
        });
        parts.map(|part| Self(Some(part))).collect()
    }
}

impl<T> Drop for Promise<T> {
    fn drop(&mut self) {
        if let Some(sequel) = self.0.take() {
            sequel(Err(super::stopped()));
        }
    }
}
