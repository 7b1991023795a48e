//! A thread with its own tokio runtime, so that tasks can be spawned whatever executor the caller is on.

use std::num::NonZero;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;
use tokio::task::{JoinError, JoinHandle};

use crate::Result;
use crate::error::error;

/// How many threads a server or a client gives to its connections: one for every two cores, and eight at most.
pub fn default_worker_count() -> usize {
    std::thread::available_parallelism().map_or(1, NonZero::get).div_ceil(2).min(8)
}

/// A thread that runs tasks. Dropping this value ends the tasks and the thread, without waiting for them.
pub struct TaskThread {
    pub handle: Handle,
    _running: oneshot::Sender<()>,
}

impl TaskThread {
    pub fn start(name: &str) -> Result<Self> {
        let no_thread = |cause| error!(OutOfMemory, "cannot start a thread: {cause}");
        let runtime = Builder::new_current_thread().enable_all().build().map_err(no_thread)?;
        let handle = runtime.handle().clone();
        let (running, dropped) = oneshot::channel();
        let work = move || drop(runtime.block_on(dropped));
        std::thread::Builder::new().name(name.into()).spawn(work).map_err(no_thread)?;
        Ok(Self { handle, _running: running })
    }
}

/// A task that is cancelled when this is dropped.
pub struct AbortOnDrop<T>(pub JoinHandle<T>);

impl<T> Future for AbortOnDrop<T> {
    type Output = Result<T, JoinError>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.0).poll(context)
    }
}

impl<T> Drop for AbortOnDrop<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}
