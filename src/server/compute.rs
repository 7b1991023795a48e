//! Keeps long work off the threads that serve connections.

use tokio::task::spawn_blocking;

use super::failure::{Result, failure};
use crate::protocol::AbortOnDrop;

/// Work on more bytes than this would hold up the other connections of its thread.
const HEAVY: usize = 256 << 10;

/// Does `work` on so many `bytes`: here if they are few, and else on another thread, unless its client goes first.
pub async fn compute<T: Send + 'static>(bytes: usize, work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    if bytes <= HEAVY {
        return Ok(work());
    }
    AbortOnDrop(spawn_blocking(work)).await.map_err(|failure| failure!(Internal, "a worker failed: {failure}"))
}
