//! The trait through which the load generator sends requests to a model, whether in this process or on a server.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::Thread;
use std::time::Instant;

use crate::collections::CollectSmall;
use crate::{Model, Priority, Request, Residency, Result, Tensor};

/// A tensor for each input, by name.
pub type NamedInputs = Vec<(String, Tensor)>;

/// Resolves to a request's outputs, in the model's order. Latency is measured up to the moment at which the future
/// wakes its waker. Dropping the future cancels the request.
pub type ResponseFuture = Pin<Box<dyn Future<Output = Result<Vec<Tensor>>> + Send>>;

#[derive(Clone, Copy, Default)]
pub struct SendOptions {
    pub priority: Option<Priority>,
    pub deadline: Option<Instant>,
    /// If the queue is full, the request waits instead of being refused.
    pub wait_for_room: bool,
}

pub trait Endpoint: Send + Sync {
    /// Starts a request, without blocking.
    fn send(&self, request: &NamedInputs, options: SendOptions) -> ResponseFuture;

    /// Returns true if a request would now have to wait for the model to be paged in.
    fn is_parked(&self) -> bool;

    /// Sends one request with default options, and blocks until its outputs arrive.
    fn infer_blocking(&self, request: &NamedInputs) -> Result<Vec<Tensor>> {
        block_on(self.send(request, SendOptions::default()))
    }
}

pub fn request_options(model: &Model, options: SendOptions) -> Request {
    let request = model.request().wait_for_room(options.wait_for_room).priority(options.priority.unwrap_or_default());
    options.deadline.into_iter().fold(request, Request::deadline)
}

impl Endpoint for Model {
    fn send(&self, request: &NamedInputs, options: SendOptions) -> ResponseFuture {
        let inference =
            request_options(self, options).infer(request.iter().map(|(name, tensor)| (name, tensor.clone())));
        Box::pin(async move {
            let outputs = inference.await?;
            Ok(outputs.iter().map(|(_, tensor)| tensor.clone()).collect_small())
        })
    }

    fn is_parked(&self) -> bool {
        self.stats().residency != Residency::Resident
    }
}

struct UnparkThread(Thread);

impl Wake for UnparkThread {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Runs `future` to completion on this thread.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    let waker = Waker::from(Arc::new(UnparkThread(std::thread::current())));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => std::thread::park(),
        }
    }
}
