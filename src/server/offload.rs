//! Moves slow work off the threads that serve connections: parsing or compressing a large body, and the repository's loads.
//!
//! Results cross threads with their types erased, so that tokio's task machinery is compiled once and not for each caller.

use std::any::Any;

use futures_util::future::BoxFuture;
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;

use super::api_error::{Result, api_error};
use crate::protocol::AbortOnDrop;

/// Work on more bytes than this would delay the other connections of its thread.
const MAX_INLINE_BYTES: usize = 256 << 10;

type AnyOutput = Box<dyn Any + Send>;

/// Runs `work` inline if it handles few `bytes`, and otherwise on a blocking thread. Work that has not started when the
/// future is dropped is cancelled.
pub async fn run_cpu_work<T: Send + 'static>(bytes: usize, work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    if bytes <= MAX_INLINE_BYTES {
        return Ok(work());
    }
    downcast(run_blocking(Box::new(move || Box::new(work()))).await?)
}

async fn run_blocking(work: Box<dyn FnOnce() -> AnyOutput + Send>) -> Result<AnyOutput> {
    AbortOnDrop(spawn_blocking(work)).await.map_err(|error| api_error!(Internal, "a worker failed: {error}"))
}

/// Runs `work` as a task of another `runtime`. The task goes on if the returned future is dropped.
pub async fn run_detached<T: Send + 'static>(
    runtime: &Handle,
    work: impl Future<Output = T> + Send + 'static,
) -> Result<T> {
    let task: BoxFuture<AnyOutput> = Box::pin(async move { Box::new(work.await) as AnyOutput });
    downcast(runtime.spawn(task).await.map_err(|error| api_error!(Internal, "the repository failed: {error}"))?)
}

fn downcast<T: 'static>(output: AnyOutput) -> Result<T> {
    match output.downcast() {
        Ok(output) => Ok(*output),
        Err(_) => Err(api_error!(Internal, "a worker returned another type")),
    }
}
