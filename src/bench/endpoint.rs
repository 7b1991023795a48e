//! Where requests go. Traffic reaches a model through this trait alone.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::Thread;
use std::time::Instant;

use crate::{Model, Priority, Residency, Result, Tensor};

/// A tensor for each input, by name.
pub type Request = Vec<(String, Tensor)>;

/// A request on its way, which gives the outputs in the model's order. The time at which it wakes its waker is taken
/// for the time of the answer. Dropping it cancels the request.
pub type Call = Pin<Box<dyn Future<Output = Result<Vec<Tensor>>> + Send>>;

#[derive(Clone, Copy, Default)]
pub struct Terms {
    pub priority: Option<Priority>,
    pub deadline: Option<Instant>,
    /// Whether to wait if the queue is full, and not be refused.
    pub wait_for_room: bool,
}

pub trait Endpoint: Send + Sync {
    /// Must not block.
    fn send(&self, request: &Request, terms: Terms) -> Call;

    /// Whether a request would now have to wait for the model to be paged in.
    fn is_parked(&self) -> bool;
}

impl Endpoint for Model {
    fn send(&self, request: &Request, terms: Terms) -> Call {
        let mut options = self.request().wait_for_room(terms.wait_for_room);
        options = terms.priority.into_iter().fold(options, |options, priority| options.priority(priority));
        options = terms.deadline.into_iter().fold(options, |options, deadline| options.deadline(deadline));
        let inference = options.infer(request.iter().map(|(name, tensor)| (name, tensor.clone())));
        Box::pin(async move { Ok(inference.await?.iter().map(|(_, tensor)| tensor.clone()).collect()) })
    }

    fn is_parked(&self) -> bool {
        self.stats().residency != Residency::Resident
    }
}

/// Blocks this thread until `call` has its answer.
pub fn wait<T>(call: impl Future<Output = T>) -> T {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let mut call = pin!(call);
    let waker = Waker::from(Arc::new(Unpark(std::thread::current())));
    loop {
        match call.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(answer) => return answer,
            Poll::Pending => std::thread::park(),
        }
    }
}
